//! Rate limits, on a paused clock unless they span loops.

use std::io::IoSlice;
use std::time::{Duration, Instant};

use futures::future::join_all;
use futures::io::{Sink, repeat, sink};
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt};
use loopgroup::net::{ChannelInfo, RateLimit, Throttled, WithInfo};
use loopgroup::task::spawn_local;
use loopgroup::time;

use crate::fixtures::*;
use crate::support::paused;
use crate::support::run;

fn channel<S>(stream: S) -> WithInfo<S> {
    WithInfo::new(stream, ChannelInfo::new(None, None).unwrap())
}

async fn millis(work: impl Future) -> u128 {
    let start = time::now();
    work.await;
    (time::now() - start).as_millis()
}

async fn write(limits: &[&RateLimit], len: usize) -> u128 {
    let add = |stream: Throttled<_>, limit: &&RateLimit| stream.write_limit((*limit).clone());
    let mut stream = limits.iter().fold(Throttled::new(channel(sink())), add);
    millis(async { stream.write_all(&vec![0; len]).await.unwrap() }).await
}

#[test]
fn reads_and_writes_go_at_the_rate_behind_one_burst_even_if_that_is_under_a_read() {
    paused(async {
        for (rate, expected) in [(1, 9000), (100, 9900), (1_000_000, 9900)] {
            let len = 10 * rate as usize;
            assert_eq!(write(&[&RateLimit::new(rate)], len).await, expected);
            let mut reader = Throttled::new(repeat(0)).read_limit(RateLimit::new(rate));
            assert_eq!(millis(reader.read_exact(&mut vec![0; len])).await, expected);
        }
        assert!(this_loop().metrics().throttle_waits > 0);
    });
}

#[test]
fn a_long_pause_earns_one_burst() {
    paused(async {
        let limit = RateLimit::with_burst(1000, 500);
        for _ in 0..2 {
            assert_eq!(write(&[&limit], 500).await, 0);
            assert_eq!(write(&[&limit], 1000).await, 1000);
            time::sleep(Duration::from_secs(3600)).await;
        }
    });
}

#[test]
fn streams_share_a_limit_evenly_and_one_with_a_lower_limit_leaves_its_share_to_the_others() {
    paused(async {
        let all = RateLimit::new(10_000);
        let only = [&all];
        let times = join_all((0..10).map(|_| write(&only, 10_000))).await;
        // The first has the burst, and so is one round ahead. The others end a turn apart.
        assert_eq!(times[0], 8100);
        assert!(times[1..].iter().copied().eq((9100..=9900).step_by(100)));
        let both = [&all, &RateLimit::with_burst(100, 100)];
        let (slow, fast) = futures::join!(write(&both, 1000), write(&only, 99_000));
        assert!(
            (9000..=10_000).contains(&slow) && (9900..=10_000).contains(&fast),
            "{slow} {fast}"
        );
    });
}

#[test]
fn what_is_not_used_goes_back_to_the_limit() {
    paused(async {
        let limit = RateLimit::with_burst(1000, 1000);
        let (near, _silent) = tcp_pair(ANY_PORT).await;
        let mut idle = Throttled::new(near).read_limit(limit.clone());
        assert!(idle.read(&mut [0; 1000]).now_or_never().is_none());
        assert_eq!(write(&[&limit], 1000).await, 0);
        for _ in 0..100 {
            assert!(write(&[&limit], 1000).now_or_never().is_none());
        }
        assert_eq!(write(&[&limit], 1000).await, 1000);
    });
}

#[test]
fn a_vectored_write_is_cut_to_the_share() {
    paused(async {
        let mut stream =
            Throttled::new(channel(Vec::new())).write_limit(RateLimit::with_burst(1, 3));
        let slices = [b"ab", b"cd", b"ef"].map(|bytes| IoSlice::new(bytes));
        assert_eq!(stream.write_vectored(&slices).await.unwrap(), 3);
        assert_eq!(stream.into_inner().into_inner(), b"abc");
    });
}

#[test]
fn a_limit_holds_across_loops_and_loses_no_byte() {
    let (group, limit, start) = (
        group("limited", 2),
        RateLimit::with_burst(2_000_000, 10_000),
        Instant::now(),
    );
    let transfer = |_| {
        let limit = limit.clone();
        group.spawn_with(async || {
            let (mut near, far) = tcp_pair(ANY_PORT).await;
            loopgroup::task::spawn_local(async move { near.write_all(&pattern(102_500)).await });
            rest(Throttled::new(far).read_limit(limit)).await == pattern(102_500)
        })
    };
    assert!(
        run(join_all((0..4).map(transfer)))
            .into_iter()
            .all(Result::unwrap)
    );
    assert!(start.elapsed() >= Duration::from_millis(190));
}

#[test]
#[should_panic(expected = "both must be at least 1")]
fn a_rate_of_zero_is_refused() {
    RateLimit::new(0);
}

#[test]
fn readers_that_find_little_or_nothing_book_no_more_than_that() {
    paused(async {
        let limit = RateLimit::new(10_000);
        let mut readers = Vec::new();
        for _ in 0..50 {
            let (near, mut far) = tcp_pair(ANY_PORT).await;
            far.write_all(b"x").await.unwrap();
            near.readable().await.unwrap();
            readers.push((Throttled::new(near).read_limit(limit.clone()), far));
        }
        write(&[&limit], 1000).await;
        for (reader, _) in &mut readers {
            assert_eq!(
                reader.read(&mut [0; 4096]).now_or_never().unwrap().unwrap(),
                1
            );
            assert!(reader.read(&mut [0; 4096]).now_or_never().is_none());
        }
        assert_eq!(write(&[&limit], 50).await, 10);
    });
}

#[test]
fn waiters_that_leave_the_middle_of_the_queue_let_nobody_exceed_the_rate() {
    paused(async {
        let limit = RateLimit::with_burst(100_000, 1000);
        let mut waiters = queue_up(&limit, 20);
        waiters.drain(..19);
        // The one that is left is never polled, and keeps its turn.
        assert_eq!(write(&[&limit], 1000).await, 20);
    });
}

/// Streams that have each asked to write 1,000 bytes.
fn queue_up(limit: &RateLimit, count: usize) -> Vec<Throttled<WithInfo<Sink>>> {
    let ask = |_| {
        let mut stream = Throttled::new(channel(sink())).write_limit(limit.clone());
        let _ = stream.write(&[0; 1000]).now_or_never();
        stream
    };
    (0..count).map(ask).collect()
}

#[test]
fn a_waiter_moves_up_when_those_before_it_are_dropped() {
    paused(async {
        for (is_reversed, kept) in [(false, 0), (true, 0), (false, 2), (true, 2)] {
            let limit = RateLimit::with_burst(1000, 1000);
            let mut ahead = queue_up(&limit, 150);
            let mut leaving = ahead.split_off(kept);
            if is_reversed {
                leaving.reverse();
            }
            let waiter = spawn_local(async move { write(&[&limit], 1000).await });
            time::sleep(Duration::from_millis(10)).await;
            drop(leaving);
            // The first had the burst, so only the second of those that are kept has a turn.
            assert_eq!(waiter.await.unwrap(), if kept == 0 { 1000 } else { 2000 });
        }
    });
}

#[test]
fn a_reader_that_is_dropped_still_pays_for_what_it_has_read() {
    paused(async {
        let limit = RateLimit::with_burst(1000, 1000);
        for _ in 0..5 {
            let mut reader = Throttled::new(repeat(0)).read_limit(limit.clone());
            reader.read_exact(&mut [0; 1000]).await.unwrap();
        }
        assert_eq!(write(&[&limit], 1000).await, 5000);
    });
}

#[test]
fn many_waiters_cost_a_few_polls_each_while_half_of_them_leave() {
    const WAITERS: u64 = 100_000;
    paused(async {
        let limit = RateLimit::with_burst(1000, 1);
        let writer = |_| {
            let limit = limit.clone();
            spawn_local(async move { write(&[&limit], 1).await })
        };
        let writers: Vec<_> = (0..WAITERS).map(writer).collect();
        time::sleep(Duration::from_micros(1)).await;
        writers.iter().step_by(2).for_each(|it| it.abort());
        let mut longest = 0;
        for writer in writers {
            longest = writer.await.unwrap_or(longest);
        }
        assert_eq!(longest, u128::from(WAITERS / 2));
        assert!(this_loop().metrics().polls < 8 * WAITERS);
    });
}

#[test]
fn many_writers_take_small_turns() {
    paused(async {
        let limit = RateLimit::new(1_000_000);
        let first_byte = async |_| {
            let mut stream = Throttled::new(channel(sink())).write_limit(limit.clone());
            millis(stream.write(&vec![0; 1 << 20])).await
        };
        // With 64 KiB for each, the last would wait 13 s.
        assert!(
            join_all((0..200).map(first_byte))
                .await
                .iter()
                .all(|ms| *ms < 1000)
        );
    });
}

#[test]
fn a_reader_under_its_limit_takes_a_whole_share_at_its_second_read() {
    paused(async {
        let mut reader = Throttled::new(repeat(0)).read_limit(RateLimit::new(1 << 30));
        let mut buf = vec![0; 100_000];
        assert_eq!(reader.read(&mut buf).await.unwrap(), 1024);
        assert_eq!(reader.read(&mut buf).await.unwrap(), 64 * 1024);
    });
}
