//! Sleeps, timeouts and intervals.

use std::future::{pending, ready};
use std::io;
use std::pin::Pin;
use std::time::{Duration, Instant};

use futures::future::{join_all, try_join_all};
use futures::{FutureExt, StreamExt};
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::time::{self, MissedTicks, Sleep, interval, sleep, sleep_until, timeout};
use tokio_test::{assert_pending, assert_ready, task};

use crate::fixtures::*;
use crate::support::{eventually, run};

const CENTURY: Duration = Duration::from_secs(100 * 365 * 24 * 3600);

#[test]
fn a_zero_duration_is_over_at_once() {
    let group = group(1);
    run(async {
        sleep(Duration::ZERO).await;
        assert!(timeout(Duration::ZERO, pending::<()>()).await.is_err());
        assert_eq!(timeout(Duration::ZERO, ready(7)).await, Ok(7));
        assert_eq!(group.schedule(Duration::ZERO, || 7).await.unwrap(), 7);
    });
}

#[test]
fn huge_durations_neither_overflow_nor_fire_nor_spin() {
    let group = group(1);
    let tasks = [CENTURY, Duration::MAX].map(|huge| {
        [
            group.spawn(sleep(huge)),
            group.spawn(timeout(huge, pending::<()>()).map(drop)),
            group.spawn(interval(huge).skip(1).into_future().map(drop)),
            group.schedule(huge, || {}),
            group.schedule_at_fixed_rate(huge, huge, || panic!("early")),
            group.schedule_at_fixed_rate(Duration::ZERO, huge, || {}),
            group.schedule_with_fixed_delay(Duration::ZERO, huge, || {}),
        ]
    });
    eventually("all wait", || group.metrics().timers == 14);
    at_rest("the loop sleeps", || group.metrics().turns);
    assert!(tasks.iter().flatten().all(|task| !task.is_finished()));
    terminate(&group);
}

#[test]
fn a_zero_period_is_refused() {
    let (group, zero) = (group(1), Duration::ZERO);
    for message in [
        panic_of(|| interval(zero)),
        panic_of(|| time::interval_at(Instant::now(), zero)),
        panic_of(|| group.schedule_at_fixed_rate(HOUR, zero, || {})),
        panic_of(|| group.schedule_with_fixed_delay(HOUR, zero, || {})),
    ] {
        assert_says(message, "the period is zero");
    }
}

#[test]
fn short_sleeps_are_never_early_and_take_a_few_turns_each() {
    let short = Duration::from_micros(300);
    run(async {
        for _ in 0..100 {
            let start = Instant::now();
            sleep(short).await;
            assert!(start.elapsed() >= short);
        }
        let turns = current().metrics().turns;
        assert!(turns <= 300, "{turns} turns");
    });
}

#[test]
fn equal_deadlines_fire_in_creation_order_not_polling_order() {
    let journal = Journal::new();
    paused(async {
        let deadline = time::now() + HOUR;
        let sleeps: Vec<_> = (0..3000).map(|n| (n, sleep_until(deadline))).collect();
        let tasks = sleeps.into_iter().rev().map(|(n, sleep)| {
            let note = journal.noting(n);
            spawn_local(sleep.map(|()| note()))
        });
        try_join_all(tasks).await.unwrap();
    });
    assert!(journal.entries().into_iter().eq(0..3000));
}

#[test]
fn a_reset_to_earlier_wakes_the_waiter_without_another_poll() {
    paused(async {
        let mut waiter = task::spawn(sleep(HOUR));
        assert_pending!(waiter.poll());
        waiter.enter(|_, mut sleep| sleep.reset(time::now() + ms(10)));
        time::advance(ms(9)).await;
        assert!(!waiter.is_woken());
        time::advance(ms(1)).await;
        assert!(waiter.is_woken());
        assert_ready!(waiter.poll());
    });
}

#[test]
fn a_reset_to_later_or_after_the_end_waits_again() {
    paused(async {
        let (start, mut sleep) = (time::now(), sleep(ms(10)));
        assert_pending!(futures::poll!(&mut sleep));
        for deadline in [start + ms(30), start + ms(50)] {
            sleep.reset(deadline);
            (&mut sleep).await;
            assert_eq!((time::now(), sleep.deadline()), (deadline, deadline));
        }
    });
}

#[test]
fn a_sleep_wakes_its_latest_waiter_and_keeps_no_waker() {
    paused(async {
        let (mut first, mut second, mut sleep) = (task::spawn(()), task::spawn(()), sleep(HOUR));
        assert_pending!(first.enter(|cx, _| Pin::new(&mut sleep).poll(cx)));
        assert_pending!(second.enter(|cx, _| Pin::new(&mut sleep).poll(cx)));
        assert_eq!((first.waker_ref_count(), second.waker_ref_count()), (1, 2));
        time::advance(HOUR).await;
        assert!(second.is_woken() && !first.is_woken());
        assert_eq!(second.waker_ref_count(), 1);

        sleep.reset(time::now() + HOUR);
        assert_pending!(first.enter(|cx, _| Pin::new(&mut sleep).poll(cx)));
        drop(sleep);
        assert_eq!(first.waker_ref_count(), 1);
    });
}

/// A sleep of an hour that the current loop has polled.
async fn armed() -> Sleep {
    let mut sleep = sleep(HOUR);
    assert_pending!(futures::poll!(&mut sleep));
    sleep
}

#[test]
fn a_sleep_moves_to_the_loop_that_polls_it() {
    let group = group(2);
    let [first, second] = group.loops() else {
        unreachable!()
    };
    let mut sleep = run(first.spawn(armed())).unwrap();
    eventually("it is armed", || first.metrics().timers == 1);
    let release = block(first);
    sleep.reset(Instant::now() + ms(10));
    run(second.spawn(sleep)).unwrap();
    drop(release);
    eventually("the old timer goes", || first.metrics().timers == 0);
}

#[test]
fn a_sleep_can_be_reset_and_dropped_from_a_thread_with_no_loop() {
    let group = group(1);
    let waiting = group.submit(|| {
        [(); 2].map(|()| {
            let mut waiter = task::spawn(sleep(HOUR));
            assert_pending!(waiter.poll());
            waiter
        })
    });
    let [mut reset, dropped] = run(waiting).unwrap();
    reset.enter(|_, mut sleep| sleep.reset(Instant::now()));
    drop(dropped);
    eventually("the waiter wakes", || reset.is_woken());
    eventually("no timer is left", || group.metrics().timers == 0);
}

#[test]
fn a_sleep_outlives_the_loop_that_first_polled_it() {
    let mut sleep = run(armed());
    sleep.reset(Instant::now() + ms(1));
    run(&mut sleep);
    assert!(Instant::now() >= sleep.deadline());
}

#[test]
fn a_timeout_gives_whichever_comes_first() {
    paused(async {
        let start = time::now();
        assert_eq!(timeout(ms(20), sleep(ms(10))).await, Ok(()));
        assert_eq!(timeout(ms(10), sleep(ms(10))).await, Ok(()));
        let late = time::timeout_at(start + ms(50), sleep(HOUR)).await;
        assert_eq!(
            io::Error::from(late.unwrap_err()).kind(),
            io::ErrorKind::TimedOut
        );
        assert_eq!(time::now() - start, ms(50));
    });
}

#[test]
fn missed_ticks_do_what_was_chosen() {
    for (choice, expected) in [
        (MissedTicks::Burst, [35, 35, 35, 40]),
        (MissedTicks::Skip, [35, 40, 50, 60]),
        (MissedTicks::Delay, [35, 45, 55, 65]),
    ] {
        paused(async {
            let (start, mut ticks) = (time::now(), interval(ms(10)).missed_ticks(choice));
            assert_eq!(ticks.tick().await, start);
            time::advance(ms(35)).await;
            let seen: Vec<_> = ticks.take(4).map(|_| time::now() - start).collect().await;
            assert_eq!(seen, expected.map(ms), "{choice:?}");
        });
    }
}

#[test]
fn an_abandoned_tick_is_not_lost_and_a_reset_starts_a_new_period() {
    paused(async {
        let start = time::now();
        let mut ticks = time::interval_at(start + ms(10), ms(10));
        assert!(timeout(ms(4), ticks.tick()).await.is_err());
        assert_eq!(ticks.tick().await, start + ms(10));
        sleep(ms(7)).await;
        ticks.reset();
        assert_eq!(ticks.tick().await, start + ms(27));
    });
}

#[test]
fn one_task_can_await_more_sleeps_than_its_budget() {
    paused(async {
        let start = time::now();
        let overdue: Vec<_> = (0..500).map(|_| sleep_until(start)).collect();
        yield_now().await;
        join_all(overdue).await;
        assert_eq!(time::now(), start);
    });
}

#[test]
fn timers_keep_their_order_when_the_store_shrinks() {
    let fired = Journal::new();
    paused(async {
        let start = time::now();
        let burst = spawn_local(join_all((0..20_000).map(|_| sleep_until(start + ms(1)))));
        yield_now().await;
        let sleeper = |index: u64| {
            let (fired, due) = (
                fired.clone(),
                sleep_until(start + ms(2) - ms(1) / 2000 * index as u32),
            );
            spawn_local(due.map(move |()| fired.note(index)))
        };
        let sleepers: Vec<_> = (0..2000).map(sleeper).collect();
        burst.abort();
        // The store shrinks at the end of this turn, when all of the others are due.
        let _ = burst.await;
        time::advance(ms(5)).await;
        try_join_all(sleepers).await.unwrap();
    });
    assert!(fired.entries().into_iter().eq((0..2000).rev()));
}
