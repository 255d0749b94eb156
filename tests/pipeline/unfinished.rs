//! Output that is given up never looks whole, and every close tells its reason.

use std::future::pending;
use std::io::{self, ErrorKind, Read};

use futures::SinkExt;
use loopgroup::codec::LinesCodec;
use loopgroup::net::CloseReason;
use loopgroup::pipeline::{
    ChannelHandle, Context, Emitter, Framed, Handler, Next, Outbound, TestChannel,
};
use loopgroup::{task, time};

use crate::batching::batches;
use crate::fixtures::*;

/// Logs the reason that `on_inactive` sees.
struct Reason(Log);

impl Handler<String, String> for Reason {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    fn on_inactive(&mut self, ctx: &Context<String>) {
        self.0.push(format!("{:?}", ctx.info().close_reason()));
    }
}

/// Does what each word of the line says, and writes the words that it does not know.
async fn obey(line: String, ctx: &Context<String>) -> io::Result<()> {
    for word in line.split(' ') {
        match word {
            "fail" => return Err(ErrorKind::PermissionDenied.into()),
            "hang" => pending().await,
            "close" => ctx.close(),
            "abort" => ctx.abort(),
            "flush" => ctx.flush().await?,
            "later" => echo_later("1000".to_owned(), ctx).await?,
            "panic" => panic!("as planned"),
            "flood" => loop {
                ctx.write("x".repeat(KIB)).await?;
            },
            _ => ctx.write(word).await?,
        }
    }
    Ok(())
}

/// An obedient pipeline, whose trailer is a comma.
fn obedient(idle_timeout: u64, max_age: u64) -> (TestChannel, ChannelHandle<String>, Log) {
    let build = move |stream, log| {
        let pipeline = lines(stream).idle_timeout(secs(idle_timeout));
        let pipeline = pipeline.max_age(secs(max_age)).close_timeout(secs(5));
        pipeline.handler(Reason(log)).outbound(batches(","))
    };
    start_with_handle(build, obey)
}

#[track_caller]
fn assert_ends(channel: &mut TestChannel, log: &Log, is_reset: bool, reason: CloseReason) {
    assert!(channel.result().is_some(), "it is still running");
    assert_eq!(channel.is_aborted(), is_reset);
    assert_eq!(log.take(), [format!("Some({reason:?})")]);
}

#[test]
fn an_error_in_mid_reply_delivers_what_was_written_and_resets_with_no_trailer() {
    for (input, output, is_reset) in [
        ("a\nb fail\n", "a,b\n", true),
        ("a\nb flush fail\n", "a,b\n", true),
        ("later\nfail\n", "", true),
        ("a\nfail\n", "a\n,\n", false),
        ("a close fail\n", "a\n,\n", false),
    ] {
        let (mut channel, _, log) = obedient(1000, 1000);
        channel.push(input);
        assert_eq!(channel.take(), output, "{input:?}");
        assert_ends(&mut channel, &log, is_reset, CloseReason::Failed);
    }
}

#[test]
fn a_bad_frame_behind_a_whole_reply_ends_in_good_order() {
    let (mut channel, _, log) = obedient(1000, 1000);
    channel.push(b"a\n\xFF\n");
    assert_eq!(channel.take(), "a\n,\n");
    assert_ends(&mut channel, &log, false, CloseReason::Failed);
}

#[test]
fn an_idle_timeout_resets_only_in_mid_reply() {
    for (input, output, is_reset) in [
        ("a\n", "a\n,\n", false),
        ("a\nhang\n", "a\n,\n", false),
        ("a hang\n", "a\n", true),
    ] {
        let (mut channel, _, log) = obedient(10, 1000);
        channel.push(input);
        channel.advance(secs(10));
        assert_eq!(channel.take(), output, "{input:?}");
        assert_ends(&mut channel, &log, is_reset, CloseReason::Idle);
    }
}

#[test]
fn a_reply_that_a_handles_close_interrupts_is_not_passed_off_as_whole() {
    let (mut channel, handle, _) = start_with_handle(|stream, _| lines(stream), obey);
    channel.stall();
    channel.push("flood\n");
    handle.close();
    assert!(!channel.is_closed());
    channel.resume();
    assert!(channel.take().len() > 64 * KIB && channel.is_aborted());
}

#[test]
fn each_way_of_closing_tells_its_reason() {
    type End = fn(&mut TestChannel);
    let ends: [(End, _, _); 7] = [
        (|it| it.push("close\n"), false, CloseReason::Finished),
        (TestChannel::push_eof, false, CloseReason::PeerClosed),
        (
            TestChannel::shutdown_gracefully,
            false,
            CloseReason::Shutdown,
        ),
        (|it| it.advance(secs(100)), false, CloseReason::MaxAge),
        (|it| it.push("abort\n"), true, CloseReason::Aborted),
        (TestChannel::reset, true, CloseReason::PeerReset),
        (
            |it| {
                it.stall();
                it.push("a hang\n");
                it.advance(secs(60));
            },
            true,
            CloseReason::Stalled,
        ),
    ];
    for (end, is_reset, reason) in ends {
        let (mut channel, _, log) = obedient(1000, 100);
        end(&mut channel);
        assert_ends(&mut channel, &log, is_reset, reason);
    }
}

#[test]
fn a_handler_that_is_stuck_in_a_write_or_a_flush_meets_the_close_timeout() {
    type End = fn(&mut TestChannel, &ChannelHandle<String>);
    let ends: [End; 3] = [
        |channel, _| channel.shutdown_gracefully(),
        |channel, _| channel.advance(secs(10)),
        |_, handle| drop(handle.close()),
    ];
    for (end, input) in ends
        .iter()
        .flat_map(|end| [(end, "flood\n"), (end, "a flush\n")])
    {
        let build = |stream, log| {
            let pipeline = lines(stream).write_stall_timeout(None).max_age(secs(10));
            pipeline.close_timeout(secs(5)).handler(Reason(log))
        };
        let (mut channel, handle, log) = start_with_handle(build, obey);
        channel.stall();
        channel.push(input);
        end(&mut channel, &handle);
        channel.advance(secs(3));
        assert!(!channel.is_closed());
        channel.advance(secs(2));
        assert!(
            channel.result().is_some() && channel.is_aborted(),
            "{input:?}"
        );
        assert_eq!(log.take().len(), 1);
    }
}

#[test]
fn a_late_reply_that_never_comes_ends_in_a_reset() {
    let (mut channel, _, log) = obedient(1000, 1000);
    channel.push("a later\n");
    channel.push_eof();
    channel.advance(secs(5));
    assert_eq!(channel.take(), "a\n");
    assert_ends(&mut channel, &log, true, CloseReason::Failed);
}

#[test]
fn a_stage_that_fails_at_a_flush_resets() {
    let (mut channel, _) =
        start(async |stream, _| lines(stream).outbound(batches("\n")).run(obey).await);
    channel.push("a b\n");
    assert_eq!((channel.take(), channel.is_aborted()), ("".into(), true));
}

/// Passes words on in twos.
struct Twos(Option<String>);

impl Outbound<String> for Twos {
    type In = String;

    fn on_write(&mut self, word: String, next: &mut Emitter<'_, String>) -> io::Result<()> {
        match self.0.replace(word) {
            Some(first) => next.write(first + &self.0.take().unwrap()),
            None => Ok(()),
        }
    }

    fn on_flush(&mut self, next: &mut Emitter<'_, String>) -> io::Result<()> {
        self.0.take().map_or(Ok(()), |word| next.write(word))
    }
}

#[test]
fn a_refused_write_resets_if_a_held_message_is_lost_with_it_but_not_if_one_was_filtered_out() {
    for holds in [true, false] {
        let (mut channel, _) = start(async move |stream, _| {
            let filter = |word: String, next: &mut Emitter<'_, String>| match &*word {
                "secret" => Ok(()),
                _ => next.write(word),
            };
            let pipeline = match holds {
                true => lines(stream).outbound(Twos(None)).boxed(),
                false => lines(stream).outbound_fn(filter).boxed(),
            };
            let careless = async |line: String, ctx: &Context<String>| {
                ctx.write_and_flush(line).await?;
                ctx.write("secret").await?;
                assert!(ctx.write("two\nlines").await.is_err());
                Ok(())
            };
            pipeline.run(careless).await
        });
        channel.push("a\n");
        assert_eq!(
            (channel.take(), channel.is_aborted()),
            ("a\n".into(), holds)
        );
    }
}

#[test]
fn a_panic_resets() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).handler(Reason(log)).outbound(batches(","));
        assert!(task::spawn_local(pipeline.run(obey)).await.is_err());
        Ok(())
    });
    channel.push("a flush panic\n");
    assert_eq!(channel.take(), "a\n");
    assert_ends(&mut channel, &log, true, CloseReason::Panicked);
}

#[test]
fn a_dropped_run_resets_unless_it_was_between_messages() {
    for (input, reason) in [
        ("a\n", CloseReason::Finished),
        ("hang\n", CloseReason::Cut),
        ("later\n", CloseReason::Cut),
    ] {
        let (mut channel, log) = start(async |stream, log| {
            let run = lines(stream).handler(Reason(log)).run(obey);
            assert!(time::timeout(secs(1), run).await.is_err());
            Ok(())
        });
        channel.push(input);
        channel.advance(secs(1));
        assert_ends(&mut channel, &log, reason == CloseReason::Cut, reason);
    }
}

#[test]
fn a_framed_that_is_dropped_with_output_unflushed_resets() {
    for flushes in [false, true] {
        let (mut channel, _) = start(async move |stream, _| {
            let mut framed = Framed::new(stream, LinesCodec::new(80));
            framed.send("one".to_owned()).await?;
            framed.feed("two".to_owned()).await?;
            if flushes {
                framed.flush().await
            } else {
                Ok(())
            }
        });
        assert_eq!(channel.take(), if flushes { "one\ntwo\n" } else { "one\n" });
        assert_eq!(channel.is_aborted(), !flushes);
    }
}

#[test]
fn a_tcp_peer_gets_all_of_an_unfinished_reply_and_then_a_reset() {
    let (group, server) = serve(1, async |channel| {
        let fail = async |_, ctx: &Context<String>| {
            ctx.write("x".repeat(8 * MIB - 1)).await?;
            Err(ErrorKind::PermissionDenied.into())
        };
        lines(channel).run(fail).await
    });
    let mut client = Client::connect(server.local_addr());
    client.send("go\n");
    let mut received = Vec::new();
    let error = client.0.read_to_end(&mut received).unwrap_err();
    assert_eq!(
        (received.len(), error.kind()),
        (8 * MIB, ErrorKind::ConnectionReset)
    );
    stop(&group);
}
