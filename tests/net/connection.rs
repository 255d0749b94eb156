//! What every connection has: counters, a reason for closing, and the system's timeouts.
//!
//! The endings themselves are run over every protocol in the `ecosystem` member.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use futures::io::{BufWriter, sink};
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt};
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{
    Channel, ChannelInfo, CloseReason, FileRegion, RateLimit, TcpChannel, Throttled, UnixChannel,
    WithInfo, send_file,
};
use loopgroup::task::spawn_local;
use loopgroup::{ServerBootstrap, time};

use crate::fixtures::*;
use crate::support::{ms, paused, run, secs};

async fn assert_ends_in_reset(channel: TcpChannel) {
    let read = futures::io::copy(channel, &mut sink()).await;
    assert_fails(read, ErrorKind::ConnectionReset, &[]);
}

#[test]
fn no_byte_is_missed_when_the_loop_and_another_thread_write_at_once() {
    const EACH: usize = 5000;

    async fn write_bytes(channel: Arc<TcpChannel>) {
        for _ in 0..EACH {
            (&*channel).write_all(b"x").await.unwrap();
        }
        (&*channel).flush().await.unwrap();
    }

    run(async {
        let (home, away) = (group("home", 1), group("away", 1));
        let (near, mut far) = home.spawn(tcp_pair(ANY_PORT)).await.unwrap();
        let near = Arc::new(near);
        let writers = [&home, &away].map(|it| it.spawn(write_bytes(near.clone())));
        far.read_exact(&mut vec![0; 2 * EACH]).await.unwrap();
        for writer in writers {
            writer.await.unwrap();
        }
        assert_eq!(near.info().bytes_written(), 2 * EACH as u64);
        assert_eq!(far.info().bytes_read(), 2 * EACH as u64);
    });
}

#[test]
fn bytes_age_and_queued_output_can_be_read_and_outlast_the_channel() {
    run(async {
        let (mut near, mut far) = tcp_pair(ANY_PORT).await;
        let (info, far_info) = (near.info().clone(), far.info().clone());
        near.write_all(b"ping").await.unwrap();
        assert_reads(&mut far, b"ping").await;
        let scratch = Scratch::new();
        std::fs::write(scratch.file("file"), b"a file").unwrap();
        let file = std::fs::File::open(scratch.file("file")).unwrap();
        send_file(&mut far, FileRegion::new(file, 0..6))
            .await
            .unwrap();
        assert_reads(&mut near, b"a file").await;
        assert_eq!((info.bytes_read(), info.bytes_written()), (6, 4));
        assert_eq!((far_info.bytes_read(), far_info.bytes_written()), (4, 6));

        let mut written = 4;
        while let Ok(count) = near.try_write(&[0; 1 << 16]) {
            written += count;
        }
        assert!((1..=written).contains(&info.queued_bytes().unwrap()));
        far.read_exact(&mut vec![0; written - 4]).await.unwrap();
        until(|| info.queued_bytes() == Some(0)).await;

        assert_eq!(info.close_reason(), None);
        near.close().await.unwrap();
        drop(near);
        assert_eq!(rest(far).await, b"");
        assert_eq!(info.close_reason(), Some(CloseReason::Finished));
        assert_eq!(far_info.close_reason(), Some(CloseReason::PeerClosed));
        assert_eq!(info.bytes_written(), written as u64);

        time::pause();
        let age = info.age();
        time::advance(secs(5)).await;
        assert_eq!(info.age() - age, secs(5));
    });
}

#[test]
fn an_abort_from_another_thread_fails_a_waiting_read_and_lets_no_eof_out() {
    run(async {
        let (mut near, far) = tcp_pair(ANY_PORT).await;
        let info = near.info().clone();
        let owner = spawn_local(async move { (near.read(&mut [0]).await, near.close().await) });
        next_turn().await;
        std::thread::spawn(move || info.abort());
        let (read, closed) = owner.await.unwrap();
        assert_fails(read, ErrorKind::ConnectionAborted, &["aborted"]);
        assert_fails(closed, ErrorKind::ConnectionAborted, &["aborted"]);
        assert_ends_in_reset(far).await;
    });
}

#[test]
fn a_write_that_is_given_up_ends_in_a_reset_whatever_it_waited_for() {
    run(async {
        let much = vec![0; 32 << 20];
        let (mut near, far) = tcp_pair(ANY_PORT).await;
        assert!(time::timeout(ms(5), near.write_all(&much)).await.is_err());
        drop(near);
        assert_ends_in_reset(far).await;

        let (near, far) = tcp_pair(ANY_PORT).await;
        let mut slow = Throttled::new(near).write_limit(RateLimit::new(1000));
        assert!(slow.write_all(&much).now_or_never().is_none());
        drop(slow);
        assert_ends_in_reset(far).await;

        let (near, far) = tcp_pair(ANY_PORT).await;
        let (_reader, mut writer) = near.into_split();
        assert!(time::timeout(ms(5), writer.write_all(&much)).await.is_err());
        drop((writer, _reader));
        assert_ends_in_reset(far).await;

        let (mut near, far) = tcp_pair(ANY_PORT).await;
        let endless = FileRegion::new(std::fs::File::open("/dev/zero").unwrap(), 0..1 << 40);
        assert!(
            time::timeout(ms(5), send_file(&mut near, endless))
                .await
                .is_err()
        );
        drop(near);
        assert_ends_in_reset(far).await;
    });
}

#[test]
fn a_task_that_is_aborted_resets_unless_it_had_closed_its_output() {
    run(async {
        for closes in [false, true] {
            let (mut near, mut far) = tcp_pair(ANY_PORT).await;
            let task = spawn_local(async move {
                near.write_all(b"so far").await?;
                if closes {
                    near.close().await?;
                }
                near.read(&mut [0]).await
            });
            assert_reads(&mut far, b"so far").await;
            next_turn().await;
            task.abort();
            assert!(task.await.is_err());
            match closes {
                true => assert_eq!(rest(far).await, b""),
                false => assert_is_reset(far).await,
            }
        }
    });
}

#[test]
fn a_linger_of_zero_still_resets() {
    run(async {
        let (mut near, far) = tcp_pair(ANY_PORT).await;
        near.write_all(b"half").await.unwrap();
        SockRef::from(&near)
            .set_linger(Some(Duration::ZERO))
            .unwrap();
        drop(near);
        assert_ends_in_reset(far).await;
    });
}

#[test]
fn a_reset_that_a_write_has_heard_of_is_no_eof_to_the_next_read() {
    run(async {
        let (mut near, far) = tcp_pair(ANY_PORT).await;
        far.info().abort();
        drop(far);
        near.closed().await;
        assert!(near.write_all(b"late").await.is_err());
        assert_is_reset(&near).await;
        assert_eq!(near.info().close_reason(), Some(CloseReason::PeerReset));
    });
}

#[test]
fn an_accepted_connection_stalls_after_a_minute_and_one_that_was_dialled_does_not() {
    async fn stalls_after(mut channel: impl AsyncWriteExt + Unpin) -> Option<Duration> {
        time::pause();
        let (began, much) = (time::now(), vec![0; 32 << 20]);
        let written = time::timeout(secs(600), channel.write_all(&much)).await;
        let took = time::now() - began;
        time::resume();
        assert_fails(
            written.ok()?,
            ErrorKind::TimedOut,
            &["taken no output for 60s"],
        );
        Some(took)
    }

    loopgroup::block_on(async {
        let (dialled, accepted) = tcp_pair(ANY_PORT).await;
        assert_eq!(stalls_after(&dialled).await, None);
        let took = stalls_after(&accepted).await.unwrap();
        assert!((secs(60)..secs(80)).contains(&took), "{took:?}");

        let scratch = Scratch::new();
        let listener = loopgroup::net::UnixListener::bind(scratch.file("socket")).unwrap();
        let _deaf = UnixChannel::connect(scratch.file("socket")).await.unwrap();
        assert!(
            stalls_after(listener.accept().await.unwrap().0)
                .await
                .is_some()
        );

        let (_deaf, accepted) = tcp_pair(ANY_PORT).await;
        accepted.info().set_write_stall_timeout(None);
        assert_eq!(stalls_after(&accepted).await, None);
        assert_eq!(SockRef::from(&accepted).tcp_user_timeout().unwrap(), None);
    });
}

#[test]
fn the_system_finds_vanished_and_deaf_peers_unless_that_is_turned_off() {
    /// Answers with the silence before a probe and the system's stall timeout, or 0 for none.
    async fn describe(mut channel: TcpChannel) -> io::Result<()> {
        let socket = SockRef::from(&channel);
        let idle = socket.tcp_keepalive_time()?.as_secs() * u64::from(socket.keepalive()?);
        let stall = socket.tcp_user_timeout()?.unwrap_or_default().as_secs();
        channel
            .write_all(format!("{idle} {stall}").as_bytes())
            .await
    }

    run(async {
        type Tune = fn(ServerBootstrap) -> ServerBootstrap;
        let settings: [(Tune, &str); 5] = [
            (|it| it, "30 60"),
            (|it| it.child_keep_alive(None), "0 60"),
            (|it| it.child_write_stall_timeout(None), "30 0"),
            // One lost probe must not end a connection, however short the stall timeout.
            (|it| it.child_write_stall_timeout(secs(1)), "30 60"),
            (|it| it.child_keep_alive(secs(300)), "300 330"),
        ];
        for (tune, expected) in settings {
            let bootstrap = tune(bootstrap(1)).child_handler(describe);
            // A listener from outside has a connection in its backlog, which inherits nothing.
            let inherited = std::net::TcpListener::bind(ANY_PORT).unwrap();
            let early = connect(inherited.local_addr().unwrap()).await;
            assert!(SockRef::from(&early).keepalive().unwrap());
            let servers = [
                bootstrap.bind(ANY_PORT).await,
                bootstrap.listen(inherited).await,
            ];
            let late = connect(servers[0].as_ref().unwrap().local_addr()).await;
            for client in [early, late] {
                assert_eq!(rest(client).await, expected.as_bytes());
            }
        }
    });
}

#[test]
fn a_stream_from_another_crate_gets_counters_and_a_stall_timeout_and_a_wrapped_channel_counts_once()
{
    paused(async {
        let (near, _far) = UnixChannel::pair().unwrap();
        let info = near.info().clone();
        let mut wrapped = WithInfo::new(BufWriter::new(near), info.clone());
        wrapped.write_all(b"once").await.unwrap();
        wrapped.flush().await.unwrap();
        assert_eq!(info.bytes_written(), 4);

        let mut foreign = WithInfo::new(wrapped, ChannelInfo::new(None, None).unwrap());
        foreign.write_all(b"twice").await.unwrap();
        assert_eq!(foreign.info().bytes_written(), 5);
        foreign.info().set_write_stall_timeout(secs(3));
        let written = foreign.write_all(&vec![0; 32 << 20]).await;
        assert_fails(written, ErrorKind::TimedOut, &["3s"]);
        assert_eq!(foreign.info().close_reason(), Some(CloseReason::Stalled));
    });
}
