//! The order of stages and hooks, and what a context gives them.

use std::cell::Cell;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;
use std::sync::mpsc;

use futures::future::pending;
use loopgroup::codec::{ByteLinesCodec, LengthFieldCodec};
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Context, Emitter, Handler, Next, Outbound, Pipeline};
use loopgroup::{EventLoop, time};

use crate::fixtures::*;
use crate::support::run;

/// Passes on each word of a line.
struct Words;

impl Handler<String, String> for Words {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        for word in line.split_whitespace() {
            next.send(word.to_owned()).await?;
        }
        Ok(())
    }
}

/// Echoes, and passes on.
struct Tee;

impl Handler<String, String> for Tee {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        ctx: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        ctx.write(line.clone()).await?;
        next.send(line).await
    }
}

struct Wrap(&'static str);

impl Outbound<String> for Wrap {
    type In = String;

    fn on_write(&mut self, line: String, next: &mut Emitter<'_, String>) -> io::Result<()> {
        next.write(format!("{}({line})", self.0))
    }
}

#[test]
fn handlers_run_in_order_and_pass_on_any_number_of_messages() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).handler(log.recorder("a")).handler(Words);
        pipeline.handler(log.recorder("b")).run(echo).await
    });
    assert_eq!(log.take(), ["a active", "b active"]);
    channel.push("\nx y\n");
    assert_eq!(
        log.take(),
        ["a read ", "a read x y", "b read x", "b read y"]
    );
    assert_eq!(channel.take(), "x\ny\n");
    channel.push_eof();
    assert_eq!(log.take(), ["a inactive", "b inactive"]);
    assert_ended_well(&mut channel);
}

#[test]
fn outbound_stages_run_in_reverse_from_the_writers_position() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream)
            .handler(Tee)
            .outbound(Wrap("head"))
            .handler(Tee);
        pipeline.outbound(Wrap("tail")).run(echo).await
    });
    channel.push("x\n");
    assert_eq!(channel.take(), "x\nhead(x)\nhead(tail(x))\n");
}

#[test]
fn a_duplex_stage_changes_both_types_and_shares_state_between_its_sides() {
    #[derive(Clone, Default)]
    struct Numbers(Rc<Cell<u32>>);

    impl Handler<String, String> for Numbers {
        type Out = u32;

        async fn on_message(
            &mut self,
            line: String,
            ctx: &Context<String>,
            next: &mut impl Next<u32>,
        ) -> io::Result<()> {
            self.0.update(|requests| requests + 1);
            match line.parse() {
                Ok(number) => next.send(number).await,
                Err(_) => ctx.write("what?").await,
            }
        }
    }

    impl Outbound<String> for Numbers {
        type In = u64;

        fn on_write(&mut self, number: u64, next: &mut Emitter<'_, String>) -> io::Result<()> {
            next.write(format!("#{}: {number}", self.0.get()))
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).duplex(Numbers::default());
        pipeline
            .run(async |number, ctx| ctx.write(number * 2).await)
            .await
    });
    channel.push("21\nx\n4\n");
    assert_eq!(channel.take(), "#1: 42\nwhat?\n#3: 8\n");
}

#[test]
fn a_decoder_and_an_encoder_go_in_as_a_pair() {
    let (mut channel, _) = start(async |stream, _| {
        Pipeline::new(stream)
            .codec((ByteLinesCodec::new(80), LengthFieldCodec::new(80)))
            .run(async |line, ctx| ctx.write(line).await)
            .await
    });
    channel.push("abc\n");
    assert_eq!(channel.take(), "\0\0\0\x03abc");
}

#[test]
fn reading_pauses_while_a_handler_awaits_and_writing_goes_on() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .run(async |line, ctx| {
                ctx.write(format!("begin {line}")).await?;
                time::sleep(secs(1)).await;
                ctx.write(format!("end {line}")).await
            })
            .await
    });
    channel.push("1\n2\n");
    assert_eq!(channel.take(), "begin 1\n");
    channel.advance(secs(1));
    assert_eq!(channel.take(), "end 1\nbegin 2\n");
}

#[test]
fn a_context_reaches_the_channels_id_peer_loop_and_attributes() {
    let (group, server) = serve(1, async |channel: TcpChannel| {
        let id = channel.id();
        channel.attributes().insert("guest");
        lines(channel)
            .run(async |_, ctx| {
                let info = ctx.info();
                assert_eq!(info.id(), id);
                assert!(info.event_loop().in_event_loop());
                assert_eq!(Some(info.event_loop()), EventLoop::current().as_ref());
                let role = info.attributes().get::<&str>().unwrap();
                ctx.write(format!("{role} at {}", info.peer_addr().unwrap()))
                    .await
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    let addr = client.socket().local_addr().unwrap();
    assert_eq!(client.ask("who"), format!("guest at {addr}"));
    stop(&group);
}

#[test]
fn local_tasks_reply_later_in_any_order() {
    let (mut channel, _) = start(async |stream, _| lines(stream).run(echo_later).await);
    channel.push("3\n1\n2\n");
    channel.advance(secs(3));
    assert_eq!(channel.take(), "1\n2\n3\n");
}

#[test]
fn closing_on_the_first_of_three_frames_repeats_none_and_ends_with_inactive() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a"))
            .run(async |line, ctx| {
                ctx.write(line).await?;
                ctx.close();
                assert_eq!(
                    ctx.write("late").await.unwrap_err().kind(),
                    io::ErrorKind::BrokenPipe
                );
                Ok(())
            })
            .await
    });
    channel.push("1\n2\n3\n");
    channel.push_eof();
    assert_eq!(channel.take(), "1\n");
    assert_ended_well(&mut channel);
    drop(channel);
    assert_eq!(log.take(), ["a active", "a read 1", "a inactive"]);
}

#[test]
fn inactive_comes_once_and_last_when_a_stage_panics() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(log.recorder("a"))
            .run(async |_, _| panic!("on purpose"))
            .await
    });
    let panic = catch_unwind(AssertUnwindSafe(|| channel.push("x\n"))).unwrap_err();
    assert_eq!(panic.downcast_ref(), Some(&"on purpose"));
    assert!(channel.is_closed());
    drop(channel);
    assert_eq!(log.take(), ["a active", "a read x", "a inactive"]);
}

#[test]
fn inactive_comes_once_and_last_when_the_task_is_cut() {
    let (log, (reached, in_hand)) = (Log::default(), mpsc::channel());
    let its_log = log.clone();
    let (group, server) = serve(1, async move |channel: TcpChannel| {
        lines(channel)
            .handler(its_log.recorder("a"))
            .run(async |_, _| {
                reached.send(()).unwrap();
                pending().await
            })
            .await
    });
    let mut client = Client::connect(server.local_addr());
    client.send("x\n");
    in_hand.recv().unwrap();
    group.shutdown_now();
    run(group.terminated()).unwrap();
    assert_eq!(log.take(), ["a active", "a read x", "a inactive"]);
    let error = io::Read::read(&mut client.0, &mut [0]).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
}

#[test]
fn a_panic_in_one_inactive_hook_does_not_skip_the_next() {
    struct Clumsy;

    impl Handler<String, String> for Clumsy {
        type Out = String;

        async fn on_message(
            &mut self,
            _: String,
            _: &Context<String>,
            _: &mut impl Next<String>,
        ) -> io::Result<()> {
            Ok(())
        }

        fn on_inactive(&mut self, _: &Context<String>) {
            panic!("on purpose");
        }
    }

    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .handler(Clumsy)
            .handler(log.recorder("a"))
            .run(echo)
            .await
    });
    channel.push_eof();
    assert_eq!(log.take(), ["a active", "a inactive"]);
    assert_ended_well(&mut channel);
}

#[test]
fn a_pipeline_that_never_ran_calls_no_hook() {
    let (mut channel, log) = start(async |stream, log| {
        drop(lines(stream).handler(log.recorder("a")).run(echo));
        Ok(())
    });
    assert_ended_well(&mut channel);
    assert!(log.take().is_empty());
}

#[test]
fn stages_are_dropped_with_the_pipeline_though_a_handle_lives_on() {
    struct Holds(#[expect(dead_code)] Rc<()>);

    impl Outbound<String> for Holds {
        type In = String;

        fn on_write(&mut self, line: String, next: &mut Emitter<'_, String>) -> io::Result<()> {
            next.write(line)
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        let token = Rc::new(());
        let pipeline = lines(stream).outbound(Holds(token.clone()));
        let handle = pipeline.handle();
        pipeline.run(echo).await?;
        assert!(handle.is_closed());
        assert_eq!(Rc::strong_count(&token), 1);
        Ok(())
    });
    channel.push_eof();
    assert_ended_well(&mut channel);
}
