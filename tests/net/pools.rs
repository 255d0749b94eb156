//! The connection pool.

use std::cell::Cell;
use std::io::{self, ErrorKind, Write};
use std::net::{Shutdown, SocketAddr, TcpListener};
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures::StreamExt;
use futures::future::join_all;
use futures::{FutureExt, poll};
use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Framed;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{Pool, PoolBuilder, Reusable, block_on, time};

use crate::fixtures::*;
use crate::support::run;

const SECOND: Duration = Duration::from_secs(1);

/// A connection with its number, and a count of those that are open.
#[derive(Debug)]
struct Fake(usize, Rc<()>);

impl Reusable for Fake {
    fn poll_broken(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

/// A connect takes a second, on a paused clock. One to `down` then fails.
fn fake_pool() -> (PoolBuilder<&'static str, Fake>, impl Fn() -> usize) {
    time::pause();
    let (made, open) = (Cell::new(0), Rc::new(()));
    let counted = Rc::downgrade(&open);
    let pool = Pool::builder(async move |destination| {
        time::sleep(SECOND).await;
        match destination {
            "down" => Err(ErrorKind::ConnectionRefused.into()),
            _ => Ok(Fake(made.replace(made.get() + 1), open.clone())),
        }
    });
    (pool, move || counted.strong_count().saturating_sub(1))
}

#[test]
fn a_released_connection_is_reused_for_its_destination_and_a_dropped_one_never() {
    block_on(async {
        let (pool, open) = fake_pool();
        let pool = pool.build();
        pool.acquire("a").await.unwrap().release();
        let (other, again) = (
            pool.acquire("b").await.unwrap(),
            pool.acquire("a").await.unwrap(),
        );
        assert_eq!(
            [(other.0, other.is_reused()), (again.0, again.is_reused())],
            [(1, false), (0, true)]
        );
        drop(again);
        assert_eq!((open(), Rc::strong_count(&other.1)), (1, 2));
        pool.acquire("a").await.unwrap().release();
        let it = pool.metrics();
        assert_eq!((it.idle, it.in_use, it.connected, it.reused), (1, 1, 3, 1));
        assert_eq!(this_loop().metrics().pooled_idle, 1);
        drop((pool, other.into_inner()));
        assert_eq!((open(), this_loop().metrics().pooled_idle), (0, 0));
    });
}

#[test]
fn waiters_are_served_in_order_within_both_limits() {
    block_on(async {
        let (pool, open) = fake_pool();
        let (pool, turn) = (pool.max_connections(2).max_waiters(8).build(), Cell::new(0));
        let caller = async |number: u32| {
            let lease = pool.acquire("a").await?;
            assert!(turn.replace(number + 1) == number && open() <= 2);
            time::sleep(SECOND * (10 + number)).await;
            lease.release();
            io::Result::Ok(())
        };
        let mut results = join_all((0..11).map(caller)).await;
        assert_fails(
            results.pop().unwrap(),
            ErrorKind::ResourceBusy,
            &["\"a\"", "max_connections of 2", "max_waiters of 8"],
        );
        assert!(results.iter().all(Result::is_ok));
        let it = pool.metrics();
        assert_eq!(
            (it.connected, it.reused, it.failed, it.waiting),
            (2, 8, 1, 0)
        );
    });
}

#[test]
fn a_waiter_that_leaves_just_as_it_is_served_passes_the_connection_on() {
    block_on(async {
        let pool = fake_pool().0.max_connections(1).build();
        // Dropped before its wake-up is seen, and in the yield behind that.
        for polls in 0..2 {
            let held = pool.acquire("a").await.unwrap();
            let (mut first, mut second) = (Box::pin(pool.acquire("a")), pin!(pool.acquire("a")));
            assert!(poll!(&mut first).is_pending() && poll!(&mut second).is_pending());
            held.release();
            assert!((0..polls).all(|_| (&mut first).now_or_never().is_none()));
            drop(first);
            let lease = second.await.unwrap();
            assert_eq!((lease.0, pool.metrics().in_use), (0, 1));
            lease.release();
        }
    });
}

#[test]
fn when_connects_fail_each_waiter_gets_a_try_or_its_timeout() {
    block_on(async {
        let pool = fake_pool()
            .0
            .max_connections(1)
            .acquire_timeout(SECOND * 13 / 2)
            .build();
        let results = join_all((0..10).map(|_| pool.acquire("down"))).await;
        let kinds: Vec<_> = results
            .into_iter()
            .map(|it| it.unwrap_err().kind())
            .collect();
        assert_eq!(kinds[..6], [ErrorKind::ConnectionRefused; 6]);
        assert_eq!(kinds[6..], [ErrorKind::TimedOut; 4]);
        assert_eq!((pool.metrics().in_use, pool.metrics().failed), (0, 10));
        assert!(pool.acquire("down").await.is_err());
        assert_eq!(pool.metrics().in_use, 0);
    });
}

#[test]
fn a_connection_goes_at_its_idle_timeout_or_its_age_but_never_from_a_lease() {
    block_on(async {
        let (pool, open) = fake_pool();
        let pool = pool.idle_timeout(SECOND * 10).max_age(SECOND * 30).build();
        let mut numbers = Vec::new();
        for (held, unused) in [(0, 11), (0, 9), (9, 9), (0, 4), (40, 0), (0, 0)] {
            let lease = pool.acquire("a").await.unwrap();
            time::sleep(SECOND * held).await;
            numbers.push(lease.0);
            lease.release();
            time::sleep(SECOND * unused).await;
            assert!(held == 40 || (open() == 0) == matches!(unused, 11 | 4));
        }
        assert_eq!(numbers, [0, 1, 1, 1, 2, 3]);
    });
}

#[test]
fn by_default_connections_waiters_and_time_are_bounded() {
    block_on(async {
        let pool = fake_pool().0.build();
        let _held = join_all((0..1024).map(|_| pool.acquire("a"))).await;
        let mut waiters = Vec::from_iter((0..100_000).map(|_| Box::pin(pool.acquire("a"))));
        assert!(waiters.iter_mut().all(|it| it.now_or_never().is_none()));
        assert_fails(
            pool.acquire("a").await,
            ErrorKind::ResourceBusy,
            &["max_waiters of 100000"],
        );
        let words = ["\"a\"", "acquire_timeout of 60s", "max_connections of 1024"];
        assert_fails(waiters.remove(0).await, ErrorKind::TimedOut, &words);
    });
}

#[test]
fn a_caller_whose_connect_is_slow_takes_a_released_connection_before_those_that_wait() {
    block_on(async {
        let (pool, open) = fake_pool();
        let pool = pool.max_connections(2).build();
        let (held, start) = (pool.acquire("a").await.unwrap(), time::now());
        let (mut connecting, mut waiting) = (pin!(pool.acquire("a")), pin!(pool.acquire("a")));
        assert!(poll!(&mut connecting).is_pending() && poll!(&mut waiting).is_pending());
        held.release();
        assert!(poll!(&mut waiting).is_pending());
        let first = connecting.await.unwrap();
        assert_eq!((first.0, time::now()), (0, start));
        // The connect was not wasted, and no further one was needed.
        let second = waiting.await.unwrap();
        assert_eq!((second.0, time::now()), (1, start + SECOND));
        assert_eq!(
            (open(), pool.metrics().connected, pool.metrics().in_use),
            (2, 2, 2)
        );
    });
}

#[test]
fn a_connect_that_nobody_needs_ends_at_the_timeout_or_with_the_pool() {
    block_on(async {
        time::pause();
        for drops_the_pool in [false, true] {
            let (is_first, attempts) = (Cell::new(true), Rc::new(()));
            let counted = Rc::downgrade(&attempts);
            let connect = async move |()| {
                let _attempt = counted.upgrade();
                match is_first.replace(false) {
                    true => Ok(Fake(0, Rc::default())),
                    false => std::future::pending().await,
                }
            };
            let pool = Pool::builder(connect).acquire_timeout(SECOND * 5).build();
            let held = pool.acquire(()).await.unwrap();
            let (lease, ()) = futures::join!(pool.acquire(()), async { held.release() });
            assert!(lease.as_ref().unwrap().is_reused() && Rc::strong_count(&attempts) == 2);
            if drops_the_pool {
                drop(pool);
                time::sleep(SECOND).await;
            } else {
                time::sleep(SECOND * 6).await;
                assert_eq!(pool.metrics().in_use, 1);
            }
            assert_eq!(Rc::strong_count(&attempts), 1);
        }
    });
}

#[test]
fn connections_that_were_made_together_expire_apart() {
    for by_age in [false, true] {
        block_on(async {
            let ((pool, open), limit) = (fake_pool(), SECOND * 100);
            let pool = match by_age {
                true => pool.idle_timeout(None).max_age(limit).build(),
                false => pool.idle_timeout(limit).build(),
            };
            for lease in join_all((0..200).map(|_| pool.acquire("a"))).await {
                lease.unwrap().release();
            }
            for (seconds, left) in [(90, 200..=200), (5, 50..=150), (6, 0..=0)] {
                time::sleep(SECOND * seconds).await;
                assert!(left.contains(&open()), "{} are open", open());
            }
        });
    }
}

#[test]
fn many_waiters_cost_a_few_polls_each() {
    block_on(async {
        let pool = fake_pool().0.max_connections(4).build();
        let caller = |_| {
            let pool = pool.clone();
            spawn_local(async move { pool.acquire("a").await.unwrap().release() })
        };
        for caller in (0..20_000).map(caller).collect::<Vec<_>>() {
            caller.await.unwrap();
        }
        assert!(this_loop().metrics().polls < 10 * 20_000);
    });
}

#[test]
fn a_connection_that_is_leased_again_at_once_costs_no_task() {
    block_on(async {
        let pool = fake_pool().0.build();
        for _ in 0..1000 {
            pool.acquire("a").await.unwrap().release();
        }
        // The caller is polled once for each lease, after the turn that checks the connection.
        assert!(this_loop().metrics().polls < 1100);
    });
}

#[test]
fn a_destination_is_forgotten_with_its_last_connection() {
    block_on(async {
        time::pause();
        let (pool, key) = (
            Pool::builder(async |_| Ok(Fake(0, Rc::default()))),
            Rc::new(()),
        );
        let pool: Pool<Rc<()>, _> = pool.idle_timeout(SECOND).build();
        drop(pool.acquire(key.clone()).await.unwrap());
        assert_eq!(Rc::strong_count(&key), 1);
        pool.acquire(key.clone()).await.unwrap().release();
        time::sleep(SECOND * 2).await;
        assert_eq!(Rc::strong_count(&key), 1);
    });
}

fn tcp_pool() -> Pool<SocketAddr, TcpChannel> {
    Pool::builder(async |addr: SocketAddr| TcpChannel::connect(addr).await).build()
}

#[test]
fn a_connection_that_was_closed_or_sent_bytes_while_idle_is_not_handed_out() {
    run(async {
        let (listener, pool) = (TcpListener::bind(ANY_PORT).unwrap(), tcp_pool());
        let addr = listener.local_addr().unwrap();
        for (closes, is_noticed) in [(true, true), (false, true), (true, false), (false, false)] {
            let mut lease = pool.acquire(addr).await.unwrap();
            assert!(!lease.is_reused());
            let mut far = listener.accept().unwrap().0;
            // Enough exchanges for io_uring to read ahead.
            for _ in 0..5 {
                far.write_all(b"x").unwrap();
                assert_reads(&mut *lease, b"x").await;
            }
            lease.release();
            yield_now().await;
            match closes {
                true => far.shutdown(Shutdown::Write).unwrap(),
                false => far.write_all(b"408").unwrap(),
            }
            if is_noticed {
                until(|| pool.metrics().idle == 0).await;
            } else {
                // In this very turn.
                assert!(!pool.acquire(addr).await.unwrap().is_reused());
                listener.accept().unwrap();
            }
        }
    });
}

#[test]
fn a_shutdown_closes_idle_connections_and_lets_work_in_hand_acquire() {
    let (group, listener) = (group("pooling", 1), TcpListener::bind(ANY_PORT).unwrap());
    let (addr, (ready, is_ready)) = (listener.local_addr().unwrap(), async_channel::bounded(1));
    let work = group.spawn_with(async move || {
        let pool = tcp_pool();
        pool.acquire(addr).await.unwrap().release();
        ready.send(()).await.unwrap();
        loopgroup::shutting_down().await;
        until(|| pool.metrics().idle == 0).await;
        pool.acquire(addr).await.unwrap().release();
    });
    run(async {
        is_ready.recv().await.unwrap();
        assert!(group.shutdown_gracefully().await.is_clean());
        work.await.unwrap();
    });
}

#[test]
fn a_lease_that_outlives_its_loop_is_closed_by_its_release() {
    let (lease, _pool, open) = block_on(async {
        let (pool, open) = fake_pool();
        let pool = pool.build();
        (pool.acquire("a").await.unwrap(), pool, open)
    });
    assert_eq!(open(), 1);
    lease.release();
    assert_eq!(open(), 0);
}

#[test]
fn a_framed_connection_is_reused_unless_it_has_input_left_or_is_closed() {
    run(async {
        let connect = async |addr: SocketAddr| {
            Ok(Framed::new(
                TcpChannel::connect(addr).await?,
                LinesCodec::new(80),
            ))
        };
        let (listener, pool) = (
            TcpListener::bind(ANY_PORT).unwrap(),
            Pool::builder(connect).build(),
        );
        let addr = listener.local_addr().unwrap();
        for (reply, is_fit) in [("one\n", true), ("one\npart", false), ("one\ntwo\n", false)] {
            let mut lease = pool.acquire(addr).await.unwrap();
            let mut far = listener.accept().unwrap().0;
            far.write_all(reply.as_bytes()).unwrap();
            assert_eq!(lease.next().await.unwrap().unwrap(), "one");
            lease.release();
            if is_fit {
                let lease = pool.acquire(addr).await.unwrap();
                assert!(lease.is_reused());
                lease.release();
                far.shutdown(Shutdown::Both).unwrap();
            }
            until(|| pool.metrics().idle == 0).await;
        }
    });
}
