//! Idle events and timeouts, on virtual time.

use std::io::{self, ErrorKind};

use futures::future::pending;
use loopgroup::pipeline::{Context, Handler, Idle, Next};
use loopgroup::time;

use crate::fixtures::*;
use crate::metered::Metered;

/// Writes a line for each idle event and each error.
struct Announcer;

impl Handler<String, String> for Announcer {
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
        idle: Idle,
        ctx: &Context<String>,
        _: &mut impl Next<Self::Out>,
    ) -> io::Result<()> {
        ctx.write(format!("{idle:?}")).await
    }

    async fn on_error(&mut self, error: io::Error, ctx: &Context<String>) -> io::Result<()> {
        ctx.write(error.to_string()).await
    }
}

#[test]
fn each_kind_of_event_counts_from_its_own_activity_and_repeats() {
    // A byte is read at 3 s, and one is written at 6 s or never.
    let cases = [
        (Idle::Reader, "6", [13, 23]),
        (Idle::Writer, "3", [16, 26]),
        (Idle::Writer, "99", [10, 20]),
        (Idle::All, "3", [16, 26]),
        (Idle::All, "99", [13, 23]),
    ];
    for (kind, delay, expected) in cases {
        let (mut channel, log) = start(async move |stream, log| {
            let pipeline = lines(stream).idle_event(kind, secs(10));
            pipeline.handler(log.recorder("a")).run(echo_later).await
        });
        channel.advance(secs(3));
        channel.push(format!("{delay}\n"));
        let mut went_off = Vec::new();
        for second in 4..30 {
            channel.advance(secs(1));
            if log.take().contains(&format!("a idle {kind:?}")) {
                went_off.push(second);
            }
        }
        assert_eq!(went_off, expected, "{kind:?} with a reply after {delay} s");
    }
}

#[test]
fn kinds_have_periods_of_their_own() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream)
            .idle_event(Idle::Writer, secs(4))
            .idle_event(Idle::Reader, secs(9));
        pipeline.handler(Announcer).run(echo).await
    });
    channel.advance(secs(13));
    assert_eq!(channel.take(), "Writer\nWriter\nReader\nWriter\n");
}

#[test]
fn the_idle_timeout_is_put_off_by_any_byte_and_lets_handlers_say_goodbye() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .idle_timeout(secs(3600))
            .handler(Announcer)
            .run(echo)
            .await
    });
    for _ in 0..3 {
        channel.advance(secs(3599));
        channel.push("x");
    }
    channel.advance(secs(3599));
    assert!(!channel.is_closed());
    channel.advance(secs(1));
    assert_eq!(channel.take(), "nothing was read or written for 3600s\n");
    assert_ended_well(&mut channel);
}

#[test]
fn the_idle_timeout_goes_on_while_a_handler_awaits() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).idle_timeout(secs(10));
        pipeline
            .handler(log.recorder("a"))
            .run(async |_, _| pending().await)
            .await
    });
    channel.push("x\n");
    channel.advance(secs(10));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
    assert_eq!(
        log.take(),
        ["a active", "a read x", "a error TimedOut", "a inactive"]
    );
}

#[test]
fn a_peer_is_not_idle_because_the_handlers_were_slow() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .idle_event(Idle::Reader, secs(10))
            .handler(Announcer)
            .run(async |line, ctx| {
                time::sleep(secs(line.parse().unwrap())).await;
                ctx.write(line).await
            })
            .await
    });
    channel.push("60\n");
    channel.push("0\n");
    channel.advance(secs(60));
    assert_eq!(channel.take(), "60\n0\n");
}

#[test]
fn heartbeats_go_on_through_a_backlog_of_input() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .idle_event(Idle::Writer, secs(10))
            .handler(Announcer)
            .run(async |_, _| {
                time::sleep(secs(3)).await;
                Ok(())
            })
            .await
    });
    channel.push("x\n".repeat(100));
    channel.advance(secs(40));
    assert_eq!(channel.take(), "Writer\n".repeat(3));
}

#[test]
fn a_slow_handler_that_replies_is_not_followed_by_a_heartbeat() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .idle_event(Idle::Writer, secs(10))
            .handler(Announcer)
            .run(async |line, ctx| {
                time::sleep(secs(15)).await;
                ctx.write(line).await
            })
            .await
    });
    channel.push("x\n");
    channel.advance(secs(24));
    assert_eq!(channel.take(), "x\n");
}

#[test]
fn heartbeats_go_on_while_a_shutdown_waits_for_a_late_reply() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(stream)
            .idle_event(Idle::Writer, secs(2))
            .idle_event(Idle::Reader, secs(3));
        pipeline.handler(Announcer).run(echo_later).await
    });
    channel.push("5\n");
    channel.shutdown_gracefully();
    channel.advance(secs(5));
    assert_eq!(channel.take(), "Writer\nWriter\n5\n");
    assert_ended_well(&mut channel);
}

#[test]
fn idle_events_that_write_nothing_do_not_put_off_the_close_timeout() {
    let (mut channel, _) = start(async |stream, _| {
        lines(stream)
            .idle_event(Idle::Writer, secs(1))
            .run(echo_later)
            .await
    });
    channel.push("99\n");
    channel.push_eof();
    channel.advance(secs(30));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
}

#[test]
fn the_stall_timeout_closes_a_peer_that_sends_and_does_not_read() {
    let (mut channel, _) =
        start(async |stream, _| lines(stream).write_stall_timeout(secs(10)).run(echo).await);
    channel.stall();
    channel.advance(secs(100));
    for _ in 0..10 {
        assert!(!channel.is_closed());
        channel.push("x\n");
        channel.advance(secs(1));
    }
    let error = failure(&mut channel);
    assert_eq!(error.kind(), ErrorKind::TimedOut);
    assert_eq!(error.to_string(), "the peer has taken no output for 10s");
}

#[test]
fn the_stall_timeout_ends_a_handler_that_waits_to_write() {
    let (mut channel, log) = start(async |stream, log| {
        let pipeline = lines(stream).watermarks(0, 0).write_stall_timeout(secs(10));
        pipeline.handler(log.recorder("a")).run(echo).await
    });
    channel.stall();
    channel.push("1\n2\n3\n");
    channel.advance(secs(10));
    assert_eq!(failure(&mut channel).kind(), ErrorKind::TimedOut);
    assert_eq!(
        log.take()[2..],
        ["a read 2", "a error TimedOut", "a inactive"]
    );
}

#[test]
fn a_slow_link_is_neither_idle_nor_stalled() {
    let (mut channel, _) = start(async |stream, _| {
        let pipeline = lines(Metered::new(stream))
            .idle_timeout(secs(2))
            .write_stall_timeout(secs(2));
        pipeline
            .run(async |_, ctx| ctx.write("x".repeat(100 * KIB)).await)
            .await
    });
    channel.push("\n");
    channel.advance(secs(101));
    assert_eq!(channel.take().len(), 100 * KIB + 1);
    assert!(!channel.is_closed());
}

/// The system takes megabytes at once, so the download goes on for long with no write.
#[test]
#[cfg(target_os = "linux")]
fn a_slow_download_from_a_socket_is_neither_idle_nor_stalled() {
    use std::io::Read;
    use std::time::Instant;

    use loopgroup::codec::BytesCodec;
    use loopgroup::net::TcpListener;
    use loopgroup::pipeline::Pipeline;
    use loopgroup::task;
    use socket2::{Domain, Socket, Type};

    const STEP: usize = 64 * KIB;
    let (download, began) = (bytes::Bytes::from(pattern(8 * MIB)), Instant::now());
    loopgroup::block_on(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        client.set_recv_buffer_size(STEP).unwrap();
        client
            .connect(&listener.local_addr().unwrap().into())
            .unwrap();
        client.set_nonblocking(true).unwrap();
        let (channel, _) = listener.accept().await.unwrap();

        // From here on this task never waits for a socket, so the clock does not jump by itself.
        time::pause();
        let pipeline = Pipeline::new(channel)
            .idle_timeout(secs(60))
            .write_stall_timeout(secs(60))
            .codec(BytesCodec::new());
        let handle = pipeline.handle();
        handle.try_write(download.clone()).unwrap();
        let server = task::spawn_local(pipeline.run(async |_, _| Ok(())));
        for expected in download.chunks(STEP) {
            let mut received = Vec::new();
            while received.len() < STEP {
                let missing = (STEP - received.len()) as u64;
                match (&mut client).take(missing).read_to_end(&mut received) {
                    Ok(_) => assert_eq!(received.len(), STEP, "the download was cut"),
                    Err(error) => assert_eq!(error.kind(), ErrorKind::WouldBlock),
                }
                assert!(began.elapsed() < crate::support::PATIENCE);
                task::yield_now().await;
            }
            assert!(received == expected);
            time::advance(secs(10)).await;
            assert!(!handle.is_closed(), "it was closed in mid-download");
        }
        assert_eq!(
            server.await.unwrap().unwrap_err().kind(),
            ErrorKind::TimedOut
        );
    });
}

#[test]
#[should_panic = "timeout or idle period is zero"]
fn a_period_of_zero_is_refused() {
    start(async |stream, _| lines(stream).idle_timeout(secs(0)).run(echo).await);
}
