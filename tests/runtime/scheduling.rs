//! Closures that run later.

use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::channel::mpsc;
use loopgroup::time::{self, now};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_closure_scheduled_from_another_thread_runs_on_the_loop_after_its_delay() {
    let (group, start) = (group(1), Instant::now());
    let (ran_on, after) =
        run(group.schedule(ms(10), move || (current(), start.elapsed()))).unwrap();
    assert!(ran_on == group.next() && after >= ms(10));
}

#[test]
fn the_delay_counts_from_the_call() {
    paused(async {
        let (start, later) = (now(), current().schedule(ms(10), now));
        time::advance(ms(4)).await;
        assert_eq!(later.await.unwrap() - start, ms(10));
    });
}

#[test]
fn after_a_late_run_a_fixed_rate_catches_up_and_a_fixed_delay_does_not() {
    paused(async {
        let (start, rate, delay) = (now(), Journal::new(), Journal::new());
        let note = |journal: Journal<Duration>| move || journal.note(now() - start);
        let tasks = [
            current().schedule_at_fixed_rate(ms(5), ms(10), note(rate.clone())),
            current().schedule_with_fixed_delay(ms(5), ms(10), note(delay.clone())),
        ];
        time::sleep(ms(6)).await;
        time::advance(ms(22)).await;
        time::sleep(ms(12)).await;
        for task in tasks {
            task.abort();
            assert!(task.await.unwrap_err().is_cancelled());
        }
        time::sleep(HOUR).await;
        assert_eq!(rate.entries(), [5, 28, 28, 35].map(ms));
        assert_eq!(delay.entries(), [5, 28, 38].map(ms));
    });
}

#[test]
fn a_panic_ends_the_repetition() {
    let group = group(1);
    let task = group.schedule_at_fixed_rate(Duration::ZERO, ms(1), || panic!("oops"));
    assert!(run(task).unwrap_err().is_panic());
    assert_eq!(group.metrics().panics, 1);
}

#[test]
fn a_closure_that_can_never_catch_up_can_still_be_aborted() {
    let (group, (mut ran, mut runs)) = (group(1), mpsc::channel(0));
    let tiny = Duration::from_nanos(1);
    let task = group.schedule_at_fixed_rate(tiny, tiny, move || drop(ran.try_send(())));
    run(runs.next());
    task.abort();
    assert!(run(task).unwrap_err().is_cancelled());
}

#[test]
fn scheduled_closures_are_cancelled_as_soon_as_the_shutdown_begins() {
    let group = group(1);
    let keeps_it_draining = group.spawn(hold(()));
    let once = group.schedule(HOUR, || {});
    let repeated = group.schedule_with_fixed_delay(Duration::ZERO, ms(1), || {});
    settle(&group.next());
    let shutdown = group.shutdown_gracefully();
    for task in [once, repeated, group.schedule(Duration::ZERO, || {})] {
        assert!(run(task).unwrap_err().is_cancelled());
    }
    keeps_it_draining.abort();
    assert!(run(shutdown).is_clean());
}
