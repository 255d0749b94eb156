//! Relays between channels, which splice where they can.

use std::io::ErrorKind;
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt, join};
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{BoxChannel, Channel, Peekable, RateLimit, TcpChannel, Throttled, relay};
use loopgroup::task::{JoinHandle, spawn_local};
use loopgroup::time;

use crate::fixtures::*;
use crate::support::{NEVER, descriptors, isolated, run, set_descriptor_limit};

const LEN: usize = 16 << 20;

/// The two outer ends of a relay, whose second inner end is wrapped.
async fn relayed(
    wrap: fn(TcpChannel) -> BoxChannel,
) -> (
    TcpChannel,
    TcpChannel,
    JoinHandle<std::io::Result<(u64, u64)>>,
) {
    let ((left, a), (b, right)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
    (left, right, spawn_local(relay(a, wrap(b))))
}

async fn pass(mut from: &TcpChannel, mut to: &TcpChannel, len: usize) {
    let (sent, mut received) = (pattern(len), vec![0; len]);
    let (written, read) = join!(from.write_all(&sent), to.read_exact(&mut received));
    assert!(written.and(read).is_ok() && received == sent);
}

#[test]
fn small_and_large_transfers_keep_their_order_and_only_plain_ones_are_spliced() {
    let wraps: [(fn(_) -> _, _); 3] = [
        (BoxChannel::new, true),
        (|it| BoxChannel::new(Peekable::new(it)), true),
        (
            |it| BoxChannel::new(Throttled::new(it).read_limit(RateLimit::new(u64::MAX))),
            false,
        ),
    ];
    run(async {
        for (wrap, is_plain) in wraps {
            let before = this_loop().metrics().zero_copy_bytes;
            let (mut left, mut right, relay) = relayed(wrap).await;
            for len in [1, 1, 1, 1, 1, LEN, 1, 1, LEN] {
                join!(pass(&left, &right, len), pass(&right, &left, len));
            }
            left.close().await.unwrap();
            assert_eq!(rest(&right).await, b"");
            pass(&right, &left, LEN).await;
            right.close().await.unwrap();
            let there = 2 * LEN as u64 + 7;
            assert_eq!(relay.await.unwrap().unwrap(), (there, there + LEN as u64));
            let spliced = (this_loop().metrics().zero_copy_bytes - before) as usize;
            assert!(
                if is_plain {
                    spliced > 3 * LEN
                } else {
                    spliced == 0
                },
                "{spliced}"
            );
        }
    });
}

#[test]
fn bytes_that_were_peeked_at_go_first() {
    run(async {
        let ((mut left, a), (b, right)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
        spawn_local(async move { left.write_all(&pattern(LEN)).await });
        let mut a = Peekable::new(a);
        a.peek_until(NEVER, |bytes| (bytes.len() > 100_000).then_some(()))
            .await
            .unwrap();
        spawn_local(relay(a, b));
        assert!(rest(right).await == pattern(LEN));
    });
}

#[test]
fn idle_relays_hold_no_pipe_and_ended_ones_leave_none() {
    isolated(&[], || {
        run(async {
            // The loop's first wait for a timer takes a descriptor.
            until_quiet(&this_loop()).await;
            let (before, mut all) = (descriptors(), Vec::new());
            for _ in 0..20 {
                let (left, right, relay) = relayed(BoxChannel::new).await;
                pass(&left, &right, 1 << 20).await;
                all.push((left, right, relay));
            }
            assert!(this_loop().metrics().zero_copy_bytes > 0);
            assert!(descriptors() <= before + 20 * 4 + 4);
            drop(all);
            until(|| descriptors() == before).await;
        });
    });
}

#[test]
fn a_relay_copies_when_there_is_no_descriptor_for_a_pipe() {
    isolated(&[], || {
        run(async {
            let (left, right, _relay) = relayed(BoxChannel::new).await;
            set_descriptor_limit(128);
            let _hoard = crate::support::hoard_descriptors();
            pass(&left, &right, LEN).await;
            assert_eq!(this_loop().metrics().zero_copy_bytes, 0);
        });
    });
}

#[test]
fn a_reset_behind_a_full_pipe_ends_the_relay_and_its_bytes_reach_no_other() {
    run(async {
        let (kept_left, kept_right, _kept) = relayed(BoxChannel::new).await;
        pass(&kept_left, &kept_right, LEN).await;
        let (mut left, right, relay) = relayed(BoxChannel::new).await;
        spawn_local(async move { left.write_all(&vec![0xff; 4 * LEN]).await });
        until_quiet(&this_loop()).await;
        right.info().abort();
        drop(right);
        assert!(relay.await.unwrap().is_err());
        pass(&kept_left, &kept_right, LEN).await;
    });
}

#[test]
fn urgent_data_does_not_stop_a_spliced_relay() {
    run(async {
        let (left, right, _relay) = relayed(BoxChannel::new).await;
        pass(&left, &right, LEN).await;
        SockRef::from(&left).send_out_of_band(b"!").unwrap();
        pass(&left, &right, LEN).await;
    });
}

#[test]
fn a_reset_is_passed_on_behind_what_came_before_it_and_so_is_a_drop() {
    run(async {
        for is_dropped in [false, true] {
            let (mut left, right, relay) = relayed(BoxChannel::new).await;
            pass(&right, &left, 4).await;
            match is_dropped {
                true => relay.abort(),
                false => {
                    (&right).write_all(b"half").await.unwrap();
                    (&right).flush().await.unwrap();
                    right.info().abort();
                    drop(right);
                    assert_reads(&mut left, b"half").await;
                }
            }
            assert_fails(left.read(&mut [0]).await, ErrorKind::ConnectionReset, &[]);
        }
    });
}

#[test]
fn an_answer_is_delivered_whole_to_a_slow_client_that_still_uploads() {
    const ANSWER: usize = 400_000;
    run(async {
        let (left, mut right, _relay) = relayed(BoxChannel::new).await;
        SockRef::from(&left).set_recv_buffer_size(64 << 10).unwrap();
        let (mut reader, mut writer) = left.into_split();
        spawn_local(async move {
            while writer.write_all(&[0; 100]).await.is_ok() {
                time::sleep(Duration::from_millis(1)).await;
            }
        });
        spawn_local(async move {
            right.write_all(&pattern(ANSWER)).await.unwrap();
            until(|| right.info().queued_bytes().unwrap_or(0) == 0).await;
        });
        let mut answer = vec![0; ANSWER];
        for part in answer.chunks_mut(ANSWER / 20) {
            time::sleep(Duration::from_millis(10)).await;
            reader.read_exact(part).await.unwrap();
        }
        assert!(answer == pattern(ANSWER));
    });
}

#[test]
fn an_idle_timeout_counts_from_the_last_byte() {
    run(async {
        let ((left, a), (b, right)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
        let limit = Duration::from_secs(10);
        time::pause();
        let start = time::now();
        let mut relay = relay(a, b).idle_timeout(limit);
        assert!(time::timeout(limit / 2, &mut relay).await.is_err());
        time::resume();
        futures::future::select(&mut relay, std::pin::pin!(pass(&left, &right, 1))).await;
        time::pause();
        assert_fails(relay.await, ErrorKind::TimedOut, &["nothing was relayed"]);
        assert!(time::now() - start >= limit * 3 / 2);
    });
}

#[test]
#[should_panic = "a relay's idle timeout is zero"]
fn an_idle_timeout_of_zero_is_refused() {
    run(async {
        let (a, b) = tcp_pair(ANY_PORT).await;
        drop(relay(a, b).idle_timeout(Duration::ZERO));
    });
}

#[test]
fn a_grace_period_counts_from_the_shutdown_and_leaves_the_drain_clean() {
    run(async {
        let workers = group("worker", 1);
        let ((left, a), (b, right)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
        let ((near, c), (d, far)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
        let short = workers.spawn(relay(a, b).shutdown_grace(Duration::ZERO));
        let long = workers.spawn(relay(c, d).shutdown_grace(NEVER));
        pass(&left, &right, 1).await;
        let drained = workers.shutdown_within(NEVER);
        assert_fails(
            short.await.unwrap(),
            ErrorKind::ConnectionAborted,
            &["shutdown"],
        );
        let cut = (&left).read(&mut [0]).await;
        assert_eq!(cut.unwrap_err().kind(), ErrorKind::ConnectionReset);
        pass(&near, &far, 1).await;
        drop((near, far));
        assert_eq!(long.await.unwrap().unwrap(), (1, 0));
        assert!(drained.await.is_clean());
    });
}

#[test]
fn a_reset_behind_a_half_close_is_passed_on_though_the_other_side_is_silent() {
    run(async {
        let (mut left, right, relay) = relayed(BoxChannel::new).await;
        left.close().await.unwrap();
        assert_eq!(rest(&right).await, b"");
        pass(&right, &left, 4).await;
        left.info().abort();
        drop(left);
        assert_fails(
            relay.await.unwrap(),
            ErrorKind::ConnectionReset,
            &["after its EOF"],
        );
        until(|| SockRef::from(&right).take_error().unwrap().is_some()).await;
    });
}

#[test]
fn a_reset_ends_a_relay_whose_other_side_never_reads() {
    loopgroup::block_on(async {
        let ((left, a), (b, _deaf)) = (tcp_pair(ANY_PORT).await, tcp_pair(ANY_PORT).await);
        let relay = spawn_local(relay(a, b));
        let flood =
            spawn_local(async move { futures::io::copy(futures::io::repeat(0), &mut &left).await });
        until_quiet(&this_loop()).await;
        flood.abort();
        until_quiet(&this_loop()).await;
        time::pause();
        assert!(time::timeout(NEVER, relay).await.unwrap().unwrap().is_err());
    });
}

#[test]
fn relays_whose_receivers_do_not_read_share_a_few_pipes_and_lose_nothing() {
    const RELAYS: usize = 20;
    isolated(&[], || {
        run(async {
            let mut ends = Vec::new();
            for _ in 0..RELAYS {
                ends.push(relayed(BoxChannel::new).await);
            }
            until_quiet(&this_loop()).await;
            let before = descriptors();
            let send = |(mut left, right, _): (TcpChannel, _, _)| {
                spawn_local(async move { left.write_all(&pattern(LEN)).await });
                right
            };
            let receivers = Vec::from_iter(ends.into_iter().map(send));
            until_quiet(&this_loop()).await;
            assert!((1..=16).contains(&(descriptors() - before)));
            for right in receivers.into_iter().rev() {
                assert!(rest(right).await == pattern(LEN));
            }
        });
    });
}
