//! Finding the task that blocks a loop.

use std::sync::mpsc::{self, Receiver};
use std::time::Instant;

use loopgroup::{GroupBuilder, Stall, task, time};

use crate::fixtures::*;
use crate::support::{PATIENCE, eventually, isolated, run};

fn watched(size: usize) -> (GroupBuilder, Receiver<Stall>) {
    let (report, stalls) = mpsc::channel();
    let builder = builder(size).stall_threshold(ms(10));
    (
        builder.on_stall(move |stall| drop(report.send(stall.clone()))),
        stalls,
    )
}

#[test]
fn a_poll_is_reported_while_it_is_stuck_and_again_each_time_that_has_doubled() {
    let (builder, stalls) = watched(2);
    let (group, start) = (builder.build().unwrap(), Instant::now());
    let (_release, line) = (block(&group.loops()[1]), line!());
    let mut at_least = ms(10);
    for _ in 0..3 {
        let stall = stalls.recv_timeout(PATIENCE).unwrap();
        assert_eq!(stall.event_loop(), &group.loops()[1]);
        assert!((at_least..=start.elapsed()).contains(&stall.elapsed()));
        assert_says(&stall, "event loop test-1 has been stuck for");
        assert_says(&stall, &format!("in task spawned at {}:{line}", file!()));
        at_least = 2 * stall.elapsed();
    }
    assert_eq!(group.metrics().stalls, 1);
}

#[test]
fn a_watchdog_that_has_gone_to_sleep_sees_the_next_stall() {
    let (builder, stalls) = watched(1);
    let group = builder.build().unwrap();
    for name in ["first", "second"] {
        let (release, released) = mpsc::channel::<()>();
        let named = task::Builder::new().name(name);
        let stuck = named.spawn(&group.next(), async move { released.recv() });
        while stalls.recv_timeout(PATIENCE).unwrap().task().name() != Some(name) {}
        release.send(()).unwrap();
        run(stuck).unwrap().unwrap();
        std::thread::sleep(ms(30));
    }
}

#[test]
fn a_long_wait_is_no_stall() {
    let (builder, stalls) = watched(1);
    let group = builder.build().unwrap();
    let waiting = group.spawn(time::sleep(HOUR));
    settle(&group.next());
    // On a loaded machine any poll can be held up, so only the time after the last is judged.
    at_rest("no more is reported", || group.metrics().stalls);
    stalls.try_iter().for_each(drop);
    assert!(stalls.recv_timeout(ms(100)).is_err());
    waiting.abort();
}

#[test]
fn without_a_callback_stalls_are_logged() {
    isolated(&[], || {
        let (log, group) = (capture_log(), builder(1).stall_threshold(ms(5)));
        let group = group.build().unwrap();
        let _release = block(&group.next());
        eventually("a stall is logged", || !log.entries().is_empty());
        assert_says(&log.entries()[0], "test-0 has been stuck");
    });
}

#[test]
fn the_watchdog_outlives_a_panic_in_its_callback() {
    let (report, stalls) = mpsc::channel();
    let group = builder(1).stall_threshold(ms(5)).on_stall(move |_| {
        let _ = report.send(());
        panic!("oops");
    });
    let group = group.build().unwrap();
    let _release = block(&group.next());
    (0..2).for_each(|_| stalls.recv_timeout(PATIENCE).unwrap());
}

#[test]
fn loops_that_a_group_adds_later_are_watched() {
    let (builder, stalls) = watched(0);
    let group = builder.build_thread_per_channel(2).unwrap();
    let places = [group.reserve().unwrap(), group.reserve().unwrap()];
    let _release = block(places[1].event_loop());
    assert_eq!(
        stalls.recv_timeout(PATIENCE).unwrap().event_loop().index(),
        1
    );
}
