//! Handlers that hold messages back, and pass them on when the channel is idle or its input ends.

use std::io::{self, ErrorKind};

use futures::AsyncReadExt;
use loopgroup::codec::{Decoder, LinesCodec, bytes::BytesMut};
use loopgroup::pipeline::{Context, Ending, Handler, Idle, Next, Pipeline, TestChannel};

use crate::fixtures::*;

/// Joins lines in twos.
struct Pairs {
    held: Option<String>,
    log: Log,
}

fn pairs(log: &Log) -> Pairs {
    Pairs {
        held: None,
        log: log.clone(),
    }
}

impl Pairs {
    async fn release(&mut self, next: &mut impl Next<String>) -> io::Result<()> {
        match self.held.take() {
            Some(line) => next.send(line).await,
            None => Ok(()),
        }
    }
}

impl Handler<String, String> for Pairs {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        ctx: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        match (line.as_str(), self.held.take()) {
            ("switch", held) => {
                self.held = held;
                ctx.switch_protocol();
            }
            ("close", _) => ctx.close(),
            (_, Some(first)) => next.send(first + &line).await?,
            (_, None) => self.held = Some(line),
        }
        Ok(())
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        self.release(next).await
    }

    async fn on_end(
        &mut self,
        ending: Ending,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        self.log.push(format!("{ending:?}"));
        self.release(next).await
    }
}

fn in_fours() -> (TestChannel, Log) {
    start(async |stream, log| {
        let pipeline = lines(stream)
            .idle_event(Idle::Reader, secs(1))
            .handler(pairs(&log))
            .handler(pairs(&log));
        pipeline.run_until_switch(echo).await.map(drop)
    })
}

#[test]
fn an_idle_event_can_pass_messages_on() {
    let (mut channel, _) = in_fours();
    channel.push("a\nb\nc\n");
    assert_eq!(channel.take(), "");
    channel.advance(secs(1));
    assert_eq!(channel.take(), "abc\n");
}

#[test]
fn what_is_held_back_is_answered_however_the_input_ends() {
    let endings: [(_, fn(&mut TestChannel)); 3] = [
        ("Eof", TestChannel::push_eof),
        ("Shutdown", TestChannel::shutdown_gracefully),
        ("Switch", |channel| channel.push("switch\n")),
    ];
    for (name, end) in endings {
        let (mut channel, log) = in_fours();
        channel.push("a\nb\nc\nd\ne\n");
        end(&mut channel);
        assert_eq!(channel.take(), "abcd\ne\n");
        assert_eq!(log.take(), [name, name]);
        assert_ended_well(&mut channel);
    }
}

#[test]
fn input_that_cannot_be_decoded_is_an_ending_if_its_error_is_taken() {
    struct Stuck;

    impl Decoder for Stuck {
        type Item = String;

        fn decode(&mut self, _: &mut BytesMut) -> io::Result<Option<String>> {
            Err(ErrorKind::InvalidData.into())
        }
    }

    let (mut channel, log) = start(async |stream, log| {
        let boxed: Box<dyn Decoder<Item = String>> = Box::new(Stuck);
        Pipeline::new(Box::new(stream))
            .codec((boxed, LinesCodec::new(80)))
            .handler(Log::default().recorder("lenient").taking_errors())
            .handler(pairs(&log))
            .run(echo)
            .await
    });
    channel.push("?");
    assert_ended_well(&mut channel);
    assert_eq!(log.take(), ["BadInput"]);
}

#[test]
fn a_channel_that_takes_no_more_replies_has_no_ending() {
    let endings: [fn(&mut TestChannel); 3] = [
        |channel| channel.push("close\n"),
        |channel| channel.push("x".repeat(KIB)),
        TestChannel::reset,
    ];
    for end in endings {
        let (mut channel, log) = in_fours();
        channel.push("a\n");
        end(&mut channel);
        assert!(channel.is_closed());
        assert!(log.take().is_empty());
    }
}

#[test]
fn an_error_at_the_end_is_returned_and_later_handlers_still_get_their_turn() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).handler(pairs(&log)).handler(pairs(&log));
        pipeline.run(async |_, _| Err(io::Error::other("no"))).await
    });
    channel.push("a\nb\nc\n");
    channel.push_eof();
    assert_eq!(failure(&mut channel).to_string(), "no");
    assert_eq!(log.take(), ["Eof", "Eof"]);
}

#[test]
fn an_ending_that_never_returns_meets_the_idle_timeout() {
    let (mut channel, _) = start(async |stream, log| {
        let pipeline = lines(stream).idle_timeout(secs(5)).handler(pairs(&log));
        pipeline
            .run(async |_, _| std::future::pending().await)
            .await
    });
    channel.push("a\n");
    channel.push_eof();
    assert!(!channel.is_closed());
    channel.advance(secs(5));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

/// Runs a closure at the end, and fails at every other event.
struct AtTheEnd<F>(F);

impl<F: AsyncFnMut(&Context<String>) -> io::Result<()>> Handler<String, String> for AtTheEnd<F> {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        _: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        Err(io::Error::other("too idle"))
    }

    async fn on_end(
        &mut self,
        _: Ending,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        (self.0)(ctx).await
    }
}

fn ending_with(
    end: impl AsyncFnMut(&Context<String>) -> io::Result<()> + 'static,
) -> (TestChannel, Log) {
    start(async |stream, log| {
        let pipeline = lines(stream)
            .close_timeout(secs(5))
            .handler(log.recorder("first"));
        pipeline.handler(AtTheEnd(end)).run(echo_later).await
    })
}

#[track_caller]
fn assert_times_out_blaming(channel: &mut TestChannel, culprit: &str) {
    channel.advance(secs(4));
    assert!(channel.result().is_none());
    channel.advance(secs(1));
    let error = failure(channel);
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert!(error.to_string().contains(culprit), "{error}");
}

#[test]
fn a_goodbye_that_the_peer_never_takes_meets_the_close_timeout() {
    let (mut channel, _) = ending_with(async |ctx| {
        ctx.write("bye").await?;
        ctx.flush().await
    });
    channel.stall();
    channel.push_eof();
    assert_times_out_blaming(&mut channel, "the peer");
}

#[test]
fn an_ending_that_never_returns_meets_the_close_timeout() {
    for closes_first in [false, true] {
        let (mut channel, log) = ending_with(async move |ctx| {
            if closes_first {
                ctx.close();
            }
            std::future::pending().await
        });
        channel.push_eof();
        assert_times_out_blaming(&mut channel, "a handler");
        assert!(log.take().contains(&"first error TimedOut".to_owned()));
    }
}

#[test]
fn an_ending_may_take_long_while_its_bytes_go_out() {
    let (mut channel, _) = ending_with(async |ctx| {
        for _ in 0..3 {
            loopgroup::time::sleep(secs(4)).await;
            ctx.write("bye").await?;
        }
        Ok(())
    });
    channel.push_eof();
    channel.advance(secs(12));
    assert_eq!(channel.take(), "bye\nbye\nbye\n");
    assert_ended_well(&mut channel);
}

#[test]
fn the_last_bytes_of_an_ending_restart_the_close_timeout() {
    let (mut channel, _) = ending_with(async |ctx| {
        ctx.write("bye").await?;
        ctx.flush().await
    });
    channel.stall();
    channel.push("6\n");
    channel.push_eof();
    channel.advance(secs(4));
    channel.resume();
    channel.advance(secs(2));
    assert_eq!(channel.take(), "bye\n6\n");
    assert_ended_well(&mut channel);
}

#[test]
fn an_ending_can_wait_and_then_switch_protocol_with_no_input_lost() {
    let (mut channel, log) = start(async |stream, log| {
        let switcher = AtTheEnd(async |ctx: &Context<String>| {
            ctx.write("over").await?;
            ctx.flush().await?;
            loopgroup::time::sleep(secs(1)).await;
            ctx.switch_protocol();
            Ok(())
        });
        let switched = lines(stream)
            .handler(switcher)
            .run_until_switch(echo)
            .await?;
        let mut rest = String::new();
        switched
            .expect("no switch")
            .read_to_string(&mut rest)
            .await?;
        log.push(rest);
        Ok(())
    });
    channel.push("a");
    channel.shutdown_gracefully();
    channel.push("b");
    channel.advance(secs(1));
    channel.push_eof();
    assert_eq!(log.take(), ["ab"]);
}

#[test]
fn an_ending_that_has_waited_for_the_peer_is_too_late_to_switch() {
    let (mut channel, _) = start(async |stream, _| {
        let switcher = AtTheEnd(async |ctx: &Context<String>| {
            ctx.write("over").await?;
            ctx.flush().await?;
            ctx.switch_protocol();
            Ok(())
        });
        let pipeline = lines(stream).handler(switcher);
        assert!(pipeline.run_until_switch(echo).await?.is_none());
        Ok(())
    });
    channel.stall();
    channel.shutdown_gracefully();
    channel.push("discarded");
    channel.resume();
    channel.push_eof();
    assert_eq!(channel.take(), "over\n");
    assert_ended_well(&mut channel);
}

#[test]
fn a_long_goodbye_reaches_a_peer_that_sends_everything_before_it_reads() {
    const SIZE: usize = 32 * MIB;
    let (group, server) = serve(1, async |channel| {
        let goodbye = AtTheEnd(async |ctx: &Context<String>| {
            ctx.write("x".repeat(SIZE)).await?;
            ctx.flush().await
        });
        lines(channel).handler(goodbye).run(echo).await
    });
    let mut client = Client::connect(server.local_addr());
    assert_eq!(client.ask("here"), "here");
    let _stopping = group.shutdown_gracefully();
    assert_eq!(client.bytes(1), b"x");
    client.send(vec![b'\n'; SIZE]);
    assert_eq!(client.rest().len(), SIZE);
    drop(client);
    stop(&group);
}

#[test]
fn an_error_at_an_idle_event_does_not_keep_it_from_later_handlers() {
    let (mut channel, _) = start(async |stream, log| {
        lines(stream)
            .idle_event(Idle::Reader, secs(1))
            .handler(AtTheEnd(async |_: &Context<String>| Ok(())))
            .handler(log.recorder("lenient").taking_errors())
            .handler(pairs(&log))
            .run(echo)
            .await
    });
    channel.push("a\n");
    channel.advance(secs(1));
    assert_eq!(channel.take(), "a\n");
}
