//! The turn: its order, its fairness, and how a loop sleeps and wakes.

use std::cell::Cell;
use std::io::Write;
use std::os::unix::net::UnixStream;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};
use std::{hint, thread};

use futures::channel::oneshot;
use futures::future::{BoxFuture, select_all, try_join_all};
use futures::stream::FuturesUnordered;
use futures::{AsyncReadExt, FutureExt, StreamExt};
use loopgroup::net::UnixChannel;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{EventLoop, time};
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};
use rustix::process::{Signal, kill_process};

use crate::fixtures::*;
use crate::support::{PATIENCE, eventually, isolated, run};

fn spin(duration: Duration) {
    let start = Instant::now();
    while start.elapsed() < duration {
        hint::spin_loop();
    }
}

fn pair() -> (UnixChannel, UnixStream) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    (UnixChannel::from_std(ours).unwrap(), theirs)
}

#[test]
fn io_comes_before_timers_and_timers_before_the_inbox() {
    let journal = Journal::new();
    paused(async {
        let (mut channel, mut peer) = pair();
        let (io, timer) = (journal.noting("io"), journal.noting("timer"));
        spawn_local(time::sleep(HOUR).map(|()| timer()));
        spawn_local(async move { channel.read(&mut [0]).await.map(|_| io()) });
        yield_now().await;

        let (event_loop, inbox) = (current(), journal.noting("inbox"));
        let submitted = thread::spawn(move || event_loop.submit(inbox)).join();
        let mut advance = Box::pin(time::advance(HOUR));
        assert!(futures::poll!(&mut advance).is_pending());
        peer.write_all(b"x").unwrap();
        submitted.unwrap().await.unwrap();
    });
    assert_eq!(journal.entries(), ["io", "timer", "inbox"]);
}

#[test]
fn all_readiness_is_recorded_before_any_task_runs() {
    run(async {
        let mut pairs = [pair(), pair(), pair()];
        for (channel, peer) in &mut pairs {
            assert!(channel.read(&mut [0]).now_or_never().is_none());
            peer.write_all(b"x").unwrap();
        }
        pairs[0].0.read_exact(&mut [0]).await.unwrap();
        for (channel, _) in &mut pairs[1..] {
            assert_eq!(channel.read(&mut [0]).now_or_never().unwrap().unwrap(), 1);
        }
    });
}

/// With `culprit` on a loop, its echo and timers go on, and both kinds of timeout hold.
fn assert_starves_nothing(culprit: impl Fn() -> BoxFuture<'static, ()>) {
    let group = group(1);
    let addr = serve_echo(&group, &group);
    let endless = group.spawn(culprit());
    let limited = group.spawn(time::timeout(ms(10), culprit()));
    assert!(run(limited).unwrap().is_err());
    for _ in 0..3 {
        greet(addr);
        run(group.spawn(time::sleep(ms(10)))).unwrap();
    }
    assert!(!run(group.shutdown_within(ms(10))).is_clean());
    run(group.terminated()).unwrap();
    assert!(run(endless).unwrap_err().is_cancelled());
}

#[test]
fn a_task_that_yields_forever_starves_nothing() {
    assert_starves_nothing(|| {
        Box::pin(async {
            loop {
                yield_now().await;
            }
        })
    });
}

#[test]
fn a_task_that_respawns_itself_starves_nothing() {
    fn respawn() {
        spawn_local(async { respawn() });
    }
    assert_starves_nothing(|| {
        Box::pin(async {
            respawn();
            hold(()).await
        })
    });
}

#[test]
fn a_flood_of_remote_submissions_starves_nothing() {
    /// Keeps more in the inbox than one turn takes, until the loop stops.
    fn flood(event_loop: &EventLoop) {
        let backlog = Arc::new(());
        loop {
            while Arc::strong_count(&backlog) > 2000 {
                thread::yield_now();
            }
            let ticket = backlog.clone();
            let work = move || (spin(Duration::from_micros(5)), drop(ticket));
            if event_loop.submit(work).detach().is_err() {
                return;
            }
        }
    }
    assert_starves_nothing(|| {
        Box::pin(async {
            let event_loop = current();
            hold(thread::spawn(move || flood(&event_loop))).await;
        })
    });
}

#[test]
fn a_socket_that_is_always_ready_starves_nothing() {
    assert_starves_nothing(|| {
        Box::pin(async {
            let (mut at_eof, _) = pair();
            while at_eof.read(&mut [0]).await.is_ok() {}
        })
    });
}

/// Resolves at once, to a channel at its end, which is always ready.
async fn read_eof(mut at_eof: UnixChannel) -> UnixChannel {
    assert_eq!(at_eof.read(&mut [0]).await.unwrap(), 0);
    at_eof
}

#[test]
fn a_socket_of_another_loop_that_is_always_ready_starves_nothing() {
    let home = group(1);
    assert_starves_nothing(|| {
        let made = home.submit(|| pair().0);
        Box::pin(async {
            let mut at_eof = made.await.unwrap();
            loop {
                at_eof = read_eof(at_eof).await;
            }
        })
    });
}

#[test]
fn selecting_among_many_sockets_that_are_always_ready_starves_nothing() {
    isolated(&[], || {
        assert_starves_nothing(|| {
            Box::pin(async {
                let mut reads = Vec::from_iter((0..300).map(|_| read_eof(pair().0).boxed()));
                loop {
                    let (at_eof, _, others) = select_all(reads).await;
                    reads = others;
                    reads.push(read_eof(at_eof).boxed());
                }
            })
        });
    });
}

#[test]
fn an_unordered_set_of_many_sockets_that_are_always_ready_starves_nothing() {
    isolated(&[], || {
        assert_starves_nothing(|| {
            Box::pin(async {
                let mut reads = FuturesUnordered::from_iter((0..300).map(|_| read_eof(pair().0)));
                while let Some(at_eof) = reads.next().await {
                    reads.push(read_eof(at_eof));
                }
            })
        });
    });
}

#[test]
fn timers_that_are_always_due_starve_nothing() {
    assert_starves_nothing(|| {
        Box::pin(async {
            let past = time::now();
            loop {
                time::sleep_until(past).await;
            }
        })
    });
}

#[test]
fn retrying_refused_spawns_starves_nothing() {
    let stopped = group(1);
    terminate(&stopped);
    assert_starves_nothing(|| {
        let stopped = stopped.clone();
        Box::pin(async move { while stopped.spawn(async {}).await.is_err() {} })
    });
}

#[test]
fn slow_polls_behind_quick_ones_cannot_stretch_a_turn() {
    let group = builder(1).io_ratio(1).build().unwrap();
    for quick in [33, 65, 129, 257] {
        let turns = group.spawn(async move {
            let slow = async |_| {
                thread::sleep(Duration::from_micros(100));
                current().metrics().turns
            };
            let quick: Vec<_> = (0..quick).map(|_| spawn_local(async {})).collect();
            let slow: Vec<_> = (0..100).map(|n| spawn_local(slow(n))).collect();
            let turns = try_join_all(slow).await.unwrap();
            drop(quick);
            turns
        });
        let turns = run(turns).unwrap();
        let most = turns.chunk_by(|a, b| a == b).map(<[_]>::len).max().unwrap();
        // Four fit in the queue's 495 µs, and 32 more may run before the clock is read again.
        assert!(most <= 4 + 32, "{most} slow polls in one turn");
    }
}

/// The share of polls that go to tasks woken by timers, while both kinds have endless work.
fn share_of_events(io_ratio: u32) -> f64 {
    let group = builder(1).io_ratio(io_ratio).build().unwrap();
    let share = group.spawn_with(async || {
        let polls = Rc::new([Cell::new(0.0), Cell::new(0.0)]);
        let last_turn = current().metrics().turns + 200;
        let work = move |polls: &Cell<f64>| {
            polls.update(|polls| polls + 1.0);
            spin(Duration::from_micros(20));
            current().metrics().turns < last_turn
        };
        let tasks = (0..200).map(|n| {
            let polls = polls.clone();
            spawn_local(async move {
                while work(&polls[n % 2]) {
                    match n % 2 {
                        0 => time::sleep(Duration::from_nanos(1)).await,
                        _ => yield_now().await,
                    }
                }
            })
        });
        try_join_all(tasks).await.unwrap();
        polls[0].get() / (polls[0].get() + polls[1].get())
    });
    run(share).unwrap()
}

#[test]
fn the_io_ratio_shifts_the_share() {
    let (low, high) = (share_of_events(10), share_of_events(90));
    assert!(low < 0.4 && high > 0.6, "at 10: {low:.2}, at 90: {high:.2}");
}

#[test]
fn no_round_trip_from_another_thread_stalls() {
    let (group, (reply, replies)) = (group(1), mpsc::channel());
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for trip in 0..100_000 {
        let reply = reply.clone();
        group.execute(move || reply.send(trip).unwrap()).unwrap();
        assert_eq!(replies.recv_timeout(PATIENCE), Ok(trip));
        spin(Duration::from_nanos(random.next_u64() % 4000));
    }
}

#[test]
fn waking_returns_though_the_waker_holds_a_mutex_that_the_tasks_need() {
    let (group, mutex) = (group(2), Arc::new(Mutex::new(0)));
    let start_one = |_| {
        let (mutex, (wake, woken)) = (mutex.clone(), oneshot::channel());
        (
            wake,
            group.spawn(woken.map(move |_| *mutex.lock().unwrap() += 1)),
        )
    };
    let (wakes, tasks): (Vec<_>, Vec<_>) = (0..10_000).map(start_one).unzip();
    group.loops().iter().for_each(settle);
    let held = mutex.lock().unwrap();
    wakes.into_iter().for_each(|wake| wake.send(()).unwrap());
    drop(held);
    run(try_join_all(tasks)).unwrap();
    assert_eq!(*mutex.lock().unwrap(), 10_000);
}

#[test]
fn an_idle_group_with_a_watchdog_makes_no_turn_and_no_context_switch() {
    isolated(&[], || {
        let group = builder(2).stall_threshold(ms(4)).build().unwrap();
        let _client = greet(serve_echo(&group, &group));
        group.spawn(time::sleep(HOUR));
        group.spawn(time::sleep(Duration::MAX));
        let (_, switches) = at_rest("the group's threads stay asleep", || {
            let threads = [threads_named("test-"), threads_named("loopgroup-watch")].concat();
            let lines = threads.iter().flat_map(|status| status.lines());
            let switches = lines.filter(|line| line.contains("ctxt_switches"));
            (
                group.metrics().turns,
                switches.map(String::from).collect::<Vec<_>>(),
            )
        });
        assert_eq!(switches.len(), 3 * 2, "three threads, two kinds of switch");
    });
}

#[test]
fn busy_polling_turns_without_sleeping() {
    let group = builder(1).busy_poll(HOUR).build().unwrap();
    settle(&group.next());
    let before = group.metrics();
    eventually("it turns", || group.metrics().turns > before.turns + 1000);
    run(group.spawn(time::sleep(ms(1)))).unwrap();
    assert_eq!(group.metrics().wake_ups, before.wake_ups);
    assert!(run(group.shutdown_gracefully()).is_clean());
}

#[test]
fn busy_polling_ends_when_the_work_does() {
    let group = builder(1).busy_poll(ms(5)).build().unwrap();
    group.spawn(time::sleep(HOUR));
    at_rest("it sleeps", || group.metrics().turns);
    assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
    terminate(&group);
}

#[test]
fn a_signal_that_interrupts_the_selector_does_not_stop_the_loop() {
    isolated(&[], || {
        let handled = Arc::new(AtomicBool::new(false));
        signal_hook::flag::register(Signal::USR1.as_raw(), handled.clone()).unwrap();
        let group = group(1);
        let (waiting, addr) = (group.spawn(time::sleep(HOUR)), serve_echo(&group, &group));
        // Linux gives a signal that is sent to a thread's id to that thread, if it can take it.
        let thread = run(group.submit(rustix::thread::gettid)).unwrap();
        let before = at_rest("it sleeps", || group.metrics().wake_ups);
        eventually("the selector is interrupted", || {
            kill_process(thread, Signal::USR1).unwrap();
            group.metrics().wake_ups >= before + 10
        });
        assert!(handled.load(Ordering::Relaxed) && !waiting.is_finished());
        greet(addr);
    });
}
