//! Each of a loop's metrics. Panics and stalls are counted in the tests of those.

use std::thread;

use futures::{AsyncReadExt, FutureExt};
use loopgroup::net::UnixChannel;
use loopgroup::task::{self, spawn_local, yield_now};
use loopgroup::{EventLoop, Metrics, time};

use crate::fixtures::*;
use crate::support::{eventually, run};

#[test]
fn an_unused_group_has_counted_nothing() {
    assert_eq!(group(2).metrics(), Metrics::default());
}

#[test]
fn tasks_count_as_live_until_they_end_and_as_spawned_for_good() {
    let group = group(1);
    let counts = || (group.metrics().tasks_live, group.metrics().tasks_spawned);
    let background = task::Builder::new().background(true);
    background.spawn(&group.next(), hold(()));
    let local = run(group.submit(|| spawn_local(hold(())))).unwrap();
    assert_eq!(counts(), (2, 3));
    local.abort();
    run(local).unwrap_err();
    assert_eq!(counts(), (1, 3));
    terminate(&group);
    group.spawn(async {});
    assert_eq!(counts(), (0, 3));
}

#[test]
fn every_poll_is_counted_and_the_group_has_the_sum() {
    let group = group(2);
    for yields in [4, 9] {
        group.spawn(async move {
            for _ in 0..yields {
                yield_now().await;
            }
        });
    }
    eventually("both end", || group.metrics().polls >= 15);
    terminate(&group);
    let each: Vec<_> = group.loops().iter().map(EventLoop::metrics).collect();
    assert_eq!([each[0].polls, each[1].polls], [5, 10]);
    assert_eq!(group.metrics().turns, each[0].turns + each[1].turns);
    assert_eq!(group.metrics(), each.into_iter().sum());
}

#[test]
fn the_queue_of_a_stuck_loop_can_be_read() {
    let group = group(1);
    let release = block(&group.next());
    (0..5).for_each(|_| group.execute(|| {}).unwrap());
    assert_eq!(group.metrics().queue_depth, 5);
    drop(release);
    eventually("it drains", || group.metrics().queue_depth == 0);
}

#[test]
fn tasks_that_a_turn_leaves_over_count_as_queued() {
    let group = group(1);
    for _ in 0..3 {
        group.spawn(async {
            loop {
                yield_now().await;
            }
        });
    }
    settle(&group.next());
    eventually("it shows", || group.metrics().queue_depth == 3);
    terminate(&group);
    assert_eq!(group.metrics().queue_depth, 0);
}

#[test]
fn channels_and_their_polls_from_other_threads_are_counted() {
    let group = group(1);
    let made = group.spawn(async {
        let (mut near, far) = UnixChannel::pair().unwrap();
        assert!(near.read(&mut [0]).now_or_never().is_none());
        (near, far)
    });
    let (mut near, far) = run(made).unwrap();
    let counts = || (group.metrics().channels, group.metrics().off_loop_polls);
    assert_eq!(counts(), (2, 0));
    assert!(near.read(&mut [0]).now_or_never().is_none());
    drop(far);
    assert_eq!(counts(), (1, 1));
}

#[test]
fn timers_count_while_they_are_armed() {
    let group = group(1);
    let sleepers = [(); 3].map(|()| group.spawn(time::sleep(HOUR)));
    eventually("all are armed", || group.metrics().timers == 3);
    sleepers.iter().for_each(|task| task.abort());
    eventually("all are gone", || group.metrics().timers == 0);
}

#[test]
fn a_sleeping_loop_is_woken_once_and_a_busy_one_not_at_all() {
    let group = group(1);
    settle(&group.next());
    let before = at_rest("it sleeps", || group.metrics().wake_ups);
    let release = block(&group.next());
    (0..100).for_each(|_| group.execute(|| {}).unwrap());
    let last = group.submit(|| current().metrics().wake_ups);
    drop(release);
    assert_eq!(run(last).unwrap(), before + 1);
}

#[test]
fn busy_time_counts_polls_and_not_sleep() {
    let (group, start) = (group(1), std::time::Instant::now());
    run(group.submit(|| thread::sleep(ms(20)))).unwrap();
    let busy = at_rest("it sleeps", || group.metrics().busy_time);
    settle(&group.next());
    terminate(&group);
    assert!(busy >= ms(20));
    assert!(group.metrics().busy_time <= start.elapsed() - ms(200));
}
