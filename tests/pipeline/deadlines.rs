//! Deadlines fire on time whatever came before them, and count only real activity.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use futures::future::pending;
use loopgroup::codec::BytesCodec;
use loopgroup::pipeline::{Context, Emitter, Handler, Idle, Next, Outbound, Pipeline};
use loopgroup::{task, time};

use crate::fixtures::*;

/// Among these is the number of messages that just uses up a task's budget.
const BURSTS: Range<usize> = 440..540;

/// Sleeps for so many seconds in `on_active`, and in `on_error`.
struct Sleeper {
    on_active: u64,
    on_error: u64,
}

impl Handler<String, String> for Sleeper {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    async fn on_active(&mut self, _: &Context<String>) -> io::Result<()> {
        time::sleep(secs(self.on_active)).await;
        Ok(())
    }

    async fn on_error(&mut self, _: io::Error, _: &Context<String>) -> io::Result<()> {
        time::sleep(secs(self.on_error)).await;
        Ok(())
    }
}

#[test]
fn the_stall_timeout_fires_however_much_the_peer_sent_first() {
    for count in BURSTS {
        let (mut channel, _) = start(async |stream, _| {
            let pipeline = lines(stream).watermarks(0, 0).write_stall_timeout(secs(10));
            let answer_some = async |line: String, ctx: &Context<String>| match line.is_empty() {
                true => Ok(()),
                false => ctx.write(line).await,
            };
            pipeline.run(answer_some).await
        });
        channel.stall();
        channel.push("\n".repeat(count) + "a\nb\n");
        channel.advance(secs(9));
        assert!(!channel.is_closed(), "after {count} lines");
        channel.advance(secs(1));
        assert!(channel.is_closed(), "after {count} lines");
        assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn idle_events_and_the_idle_timeout_come_however_much_the_peer_sent_first() {
    for count in BURSTS {
        let (mut channel, log) = start(async |stream, log| {
            lines(stream)
                .idle_event(Idle::Reader, secs(7))
                .idle_event(Idle::Writer, secs(8))
                .idle_event(Idle::All, secs(9))
                .idle_timeout(secs(10))
                .handler(log.recorder("a"))
                .run(async |_, _| Ok(()))
                .await
        });
        channel.push("\n".repeat(count));
        channel.advance(secs(6));
        assert_eq!(log.take().len(), 1 + count);
        for event in ["idle Reader", "idle Writer", "idle All", "error TimedOut"] {
            channel.advance(secs(1));
            let heard = log.take().into_iter().next();
            assert_eq!(heard, Some(format!("a {event}")), "after {count} lines");
        }
    }
}

/// Lets the clock run within one poll, as a handler that blocks does, and then replies. Returns
/// the time from the reply to the timeout.
fn timeout_after_blocking(peer_reads: bool) -> Duration {
    let (sender, receiver) = std::sync::mpsc::channel();
    let (mut channel, _) = start(async move |stream, _| {
        let pipeline = match peer_reads {
            true => lines(stream).idle_timeout(secs(3600)),
            false => lines(stream).write_stall_timeout(secs(3600)),
        };
        let mut replied = time::now();
        let run = pipeline.run(async |line, ctx| {
            time::resume();
            let began = time::now();
            while replied <= began + Duration::from_millis(2) {
                replied = time::now();
            }
            task::spawn_local(async { time::pause() });
            ctx.write(line).await
        });
        let result = run.await;
        sender.send(time::now() - replied).unwrap();
        result
    });
    if !peer_reads {
        channel.stall();
    }
    channel.push("query\n");
    channel.advance(secs(3601));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
    receiver.recv().unwrap()
}

#[test]
fn the_idle_timeout_counts_from_the_reply_of_a_handler_that_blocked() {
    assert!(timeout_after_blocking(true) >= secs(3600));
}

#[test]
fn the_stall_timeout_counts_from_the_reply_of_a_handler_that_blocked() {
    assert!(timeout_after_blocking(false) >= secs(3600));
}

#[test]
fn deadlines_count_from_the_start_of_run() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).idle_timeout(secs(10));
        time::sleep(secs(60)).await;
        pipeline.run(echo).await
    });
    channel.advance(secs(69));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn a_write_that_a_stage_filters_out_is_not_activity() {
    struct Mute;

    impl Outbound<String> for Mute {
        type In = String;

        fn on_write(&mut self, _: String, _: &mut Emitter<'_, String>) -> io::Result<()> {
            Ok(())
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).idle_timeout(secs(10)).outbound(Mute);
        pipeline.run(echo_later).await
    });
    channel.push("3\n6\n9\n");
    channel.advance(secs(10));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn an_empty_write_is_not_activity() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = Pipeline::new(stream).idle_timeout(secs(10));
        let reply_with_nothing = async |_, ctx: &Context<Bytes>| {
            time::sleep(secs(9)).await;
            ctx.write("").await?;
            ctx.flush().await
        };
        let codec = BytesCodec::new();
        pipeline.codec(codec).run(reply_with_nothing).await
    });
    channel.push("x");
    channel.advance(secs(10));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn reader_idle_waits_for_a_backlog_and_counts_from_when_that_is_read() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .idle_event(Idle::Reader, secs(10))
            .handler(log.recorder("a"))
            .run(async |line, _| {
                time::sleep(secs(line.parse().unwrap())).await;
                Ok(())
            })
            .await
    });
    channel.push("60\n");
    channel.push("0\n");
    channel.advance(secs(69));
    assert_eq!(log.take(), ["a active", "a read 60", "a read 0"]);
    channel.advance(secs(1));
    assert_eq!(log.take(), ["a idle Reader"]);

    // With no backlog, the event that was held back comes as soon as the handler is free.
    channel.push("60\n");
    channel.advance(secs(59));
    assert_eq!(log.take(), ["a read 60"]);
    channel.advance(secs(1));
    assert_eq!(log.take(), ["a idle Reader"]);
}

#[test]
fn a_heartbeat_that_a_slow_hook_holds_back_comes_when_that_returns() {
    let (mut channel, log) = start(async |stream, log| {
        let slow = Sleeper {
            on_active: 15,
            on_error: 0,
        };
        let pipeline = lines(stream).idle_event(Idle::Writer, secs(10));
        let pipeline = pipeline.handler(log.recorder("a")).handler(slow);
        pipeline.run(echo).await
    });
    channel.advance(secs(15));
    assert_eq!(log.take(), ["a active", "a idle Writer"]);
}

#[test]
fn a_heartbeat_that_is_held_back_is_not_lost_to_a_shutdown() {
    let (mut channel, log) = start(async |stream, log| {
        lines(stream)
            .idle_event(Idle::Writer, secs(10))
            .handler(log.recorder("a"))
            .run(async |line, ctx| {
                echo_later(line, ctx).await?;
                ctx.closing().await;
                Ok(())
            })
            .await
    });
    channel.push("25\n");
    channel.advance(secs(15));
    channel.shutdown_gracefully();
    assert_eq!(log.take(), ["a active", "a read 25", "a idle Writer"]);
}

const HANGS_AT_ERRORS: Sleeper = Sleeper {
    on_active: 0,
    on_error: 1_000_000,
};

#[test]
fn the_last_error_hook_after_a_reset_has_the_close_timeout() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).close_timeout(secs(5));
        let pipeline = pipeline.handler(log.recorder("a")).handler(HANGS_AT_ERRORS);
        pipeline.run(echo).await
    });
    channel.reset();
    channel.advance(secs(4));
    assert_eq!(log.take(), ["a active", "a error ConnectionReset"]);
    channel.advance(secs(1));
    assert_eq!(log.take(), ["a inactive"]);
    assert_eq!(failure(&mut channel).kind(), ErrorKind::ConnectionReset);
}

#[test]
fn the_last_error_hook_after_a_timeout_has_the_close_timeout() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).idle_timeout(secs(100)).close_timeout(secs(5));
        let pipeline = pipeline.handler(HANGS_AT_ERRORS);
        pipeline.run(async |_, _| pending().await).await
    });
    channel.push("x\n");
    channel.advance(secs(104));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    let error = failure(&mut channel);
    assert_eq!(error.to_string(), "nothing was read or written for 100s");
}

/// A Unix socket says "writable" only when three quarters of its buffer have been read.
#[test]
#[cfg(target_os = "linux")]
fn a_slow_reader_on_a_unix_socket_is_not_stalled() {
    use std::io::Read;
    use std::os::unix::net::UnixStream;

    use loopgroup::net::UnixChannel;

    const STEP: usize = 8 * KIB;
    let download = Bytes::from(pattern(MIB));
    let (ours, mut peer) = UnixStream::pair().unwrap();
    peer.set_nonblocking(true).unwrap();
    loopgroup::block_on(async {
        // This task never waits for a socket, so the clock does not jump by itself.
        time::pause();
        let pipeline = Pipeline::new(UnixChannel::from_std(ours).unwrap())
            .write_stall_timeout(secs(10))
            .codec(BytesCodec::new());
        let handle = pipeline.handle();
        handle.try_write(download.clone()).unwrap();
        let server = task::spawn_local(pipeline.run(async |_, _| Ok(())));
        for expected in download[..MIB / 2].chunks(STEP) {
            time::advance(secs(1)).await;
            assert!(!handle.is_closed(), "it was closed in mid-download");
            let mut received = [0; STEP];
            peer.read_exact(&mut received).unwrap();
            assert!(received == expected);
        }
        let error = server.await.unwrap().unwrap_err();
        assert_eq!(error.to_string(), "the peer has taken no output for 10s");
    });
}

#[test]
fn closing_resolves_at_a_timeout_while_the_handlers_can_still_say_goodbye() {
    struct Goodbye;

    impl Handler<String, String> for Goodbye {
        type Out = String;

        async fn on_message(
            &mut self,
            _: String,
            _: &Context<String>,
            _: &mut impl Next<String>,
        ) -> io::Result<()> {
            Ok(())
        }

        async fn on_error(&mut self, _: io::Error, ctx: &Context<String>) -> io::Result<()> {
            ctx.closing().await;
            ctx.write("bye").await
        }
    }

    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream).idle_timeout(secs(10));
        pipeline.handler(Goodbye).run(echo).await
    });
    channel.advance(secs(10));
    assert_eq!(channel.take(), "bye\n");
    assert_ended_well(&mut channel);
}

#[test]
fn input_that_is_read_past_a_handler_or_discarded_is_activity() {
    for is_closing in [false, true] {
        let (mut channel, _) = start(async move |stream, _| {
            let wait = async |_, ctx: &Context<String>| {
                if is_closing {
                    ctx.write("stuck").await?;
                    ctx.close();
                }
                ctx.closing().await;
                Ok(())
            };
            lines(stream).idle_timeout(secs(3)).run(wait).await
        });
        channel.stall();
        for _ in 0..5 {
            channel.push("more\n");
            channel.advance(secs(2));
            assert!(!channel.is_closed());
        }
        channel.advance(secs(1));
        assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
    }
}

#[test]
fn after_the_idle_timeout_on_error_has_the_whole_close_timeout() {
    let (mut channel, _) = start(async |stream, _| {
        let sleeper = Sleeper {
            on_active: 0,
            on_error: 5,
        };
        let pipeline = lines(stream).handler(sleeper).idle_timeout(secs(1));
        pipeline.close_timeout(secs(10)).run(echo).await
    });
    channel.advance(secs(5));
    assert!(!channel.is_closed());
    channel.advance(secs(2));
    assert_ended_well(&mut channel);
}
