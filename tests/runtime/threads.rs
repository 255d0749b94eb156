//! The threads behind the loops: how they start, where they run, and how they can die.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc;
use std::{hint, thread};

use loopgroup::task::spawn_blocking;
use loopgroup::{EventLoop, State};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::fixtures::*;
use crate::support::{descriptors, eventually, isolated, run};

#[test]
fn selectors_open_at_construction_and_threads_start_on_first_use() {
    isolated(&[], || {
        let before = descriptors();
        let group = group(3);
        assert!(descriptors() >= before + 3);
        assert_eq!(threads_named("test-").len(), 0);
        let name = group.loops()[1].submit(|| thread::current().name().unwrap().to_owned());
        assert_eq!(run(name).unwrap(), "test-1");
        assert_eq!(threads_named("test-").len(), 1);
    });
}

#[test]
fn of_twenty_loops_only_the_two_that_are_used_ever_get_a_thread() {
    let started = Journal::new();
    let journal = started.clone();
    let group = builder(20).thread_factory(move |thread| {
        journal.note(thread.event_loop().index());
        thread.builder().spawn(|| thread.run()).map(drop)
    });
    let group = group.build().unwrap();
    for index in [3, 11, 3] {
        settle(&group.loops()[index]);
    }
    run(group.dump());
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(group.state(), State::Terminated);
    assert_eq!(started.entries(), [3, 11]);
}

#[test]
fn a_failing_factory_refuses_the_task_with_its_cause_and_is_tried_again() {
    let failed = AtomicBool::new(false);
    let group = builder(1).thread_factory(move |thread| {
        if !failed.swap(true, Ordering::Relaxed) {
            return Err(io::Error::new(ErrorKind::OutOfMemory, "no room"));
        }
        thread.builder().spawn(|| thread.run()).map(drop)
    });
    let (group, drops) = (group.build().unwrap(), Journal::new());
    let error = io::Error::from(run(group.spawn(hold(drops.witness()))).unwrap_err());
    assert_eq!(error.kind(), ErrorKind::OutOfMemory);
    assert_says(error, "test-0 cannot start its thread: no room");
    assert_eq!(drops.entries().len(), 1);
    assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
    assert!(run(group.shutdown_gracefully()).is_clean());
}

#[test]
fn a_thread_that_cannot_start_hangs_nothing() {
    for (builder, cause) in [
        (builder(1).thread_factory(|_| panic!("oops")), "oops"),
        (builder(1).thread_factory(|_| Ok(())), "without running it"),
        (builder(1).stack_size(usize::MAX / 2), "os error"),
    ] {
        let group = builder.build().unwrap();
        assert_says(group.execute(|| {}).unwrap_err(), cause);
        run(group.shutdown_gracefully());
        run(group.terminated()).unwrap();
    }
}

#[test]
fn a_loop_that_the_factory_drops_later_cancels_its_tasks() {
    let (keep, kept) = mpsc::channel();
    let group =
        builder(1).thread_factory(move |thread| keep.send(thread).map_err(io::Error::other));
    let group = group.build().unwrap();
    let task = group.submit(|| {});
    drop(kept);
    assert!(run(task).unwrap_err().is_cancelled());
    assert_eq!(group.metrics().tasks_live, 0);
    assert_says(run(group.shutdown_gracefully()), "without running it");
}

#[test]
fn the_stack_size_applies() {
    isolated(&[], || {
        let group = builder(1).stack_size(64 << 20).build().unwrap();
        let deep = group.submit(|| hint::black_box(&[hint::black_box(1u8); 8 << 20]).len());
        assert_eq!(run(deep).unwrap(), 8 << 20);
    });
}

#[test]
fn thread_hooks_run_on_the_loop_before_its_first_task_and_after_its_last() {
    let journal = Journal::new();
    let hook = |entry| {
        let journal = journal.clone();
        move |on: &EventLoop| journal.note(if on.in_event_loop() { entry } else { "off" })
    };
    let group = builder(2).on_thread_start(hook("start"));
    let group = group.on_thread_stop(|_| panic!("stops no other hook"));
    let group = group.on_thread_stop(hook("stop")).build().unwrap();
    group.loops()[0].spawn(hold(on_drop(journal.noting("drop"))));
    run(group.loops()[0].submit(journal.noting("task"))).unwrap();
    terminate(&group);
    assert_eq!(journal.entries(), ["start", "task", "drop", "stop"]);
}

fn die_if_first(event_loop: &EventLoop) {
    assert!(event_loop.index() > 0, "no licence");
}

#[test]
fn a_loop_that_died_is_told_of_and_the_others_go_on() {
    let group = builder(2).on_thread_start(die_if_first).build().unwrap();
    let dead = &group.loops()[0];
    run(dead.submit(|| {})).unwrap_err();
    eventually("it ends", || dead.state() == State::Terminated);
    let cause = "event loop test-0 died: it panicked: no licence";
    let refusal = dead.execute(|| {}).unwrap_err();
    assert!(refusal.is_shut_down());
    assert_says(refusal, cause);
    settle(&group.loops()[1]);
    assert_eq!(group.state(), State::Running);

    let report = run(group.shutdown_gracefully());
    assert!(!report.is_clean());
    assert_says(report, cause);
    assert_says(run(group.terminated()).unwrap_err(), cause);
}

#[test]
fn a_group_whose_loops_have_all_died_has_terminated() {
    let group = builder(1).on_thread_start(die_if_first).build().unwrap();
    group.submit(|| {});
    assert_says(run(group.terminated()).unwrap_err(), "no licence");
    assert_eq!(group.state(), State::Terminated);
}

fn allowed_cpus() -> Vec<usize> {
    let mask = sched_getaffinity(None).unwrap();
    let cpus = 0..CpuSet::MAX_CPU;
    cpus.filter(|cpu| mask.is_set(*cpu)).collect()
}

#[test]
fn pinned_loops_go_round_their_cpus() {
    let cpus: Vec<_> = allowed_cpus().into_iter().take(2).collect();
    let group = builder(3).pin_to_cpus(cpus.clone()).build().unwrap();
    for (event_loop, cpu) in group.loops().iter().zip(cpus.iter().cycle()) {
        assert_eq!(run(event_loop.submit(allowed_cpus)).unwrap(), [*cpu]);
    }
}

#[test]
fn threads_that_a_pinned_boss_starts_may_run_on_every_core() {
    isolated(&[], || {
        let all = allowed_cpus();
        let boss = builder(1).pin_to_cpus([all[0]]).build().unwrap();
        let workers = group(1);
        let masks = boss.spawn(async move {
            let worker = workers.submit(allowed_cpus).await.unwrap();
            let job = spawn_blocking(allowed_cpus).await.unwrap();
            [worker, job, allowed_cpus()]
        });
        assert_eq!(run(masks).unwrap(), [&all, &all, &all[..1]]);
    });
}

#[test]
fn a_shutdown_does_not_wait_for_a_factory_and_stops_the_loop_that_it_starts() {
    let (entered, has_entered) = std::sync::mpsc::channel();
    let (release, released) = std::sync::mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let group = builder(1).thread_factory(move |thread| {
        entered.send(()).unwrap();
        let limit = crate::support::PATIENCE;
        released.lock().unwrap().recv_timeout(limit).unwrap();
        thread.builder().spawn(|| thread.run()).map(drop)
    });
    let group = group.build().unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| group.execute(|| {}));
        has_entered.recv().unwrap();
        group.shutdown_now();
        release.send(()).unwrap();
    });
    run(group.terminated()).unwrap();
}

#[test]
fn a_loop_that_is_stopped_while_its_factory_is_failing_terminates() {
    let (entered, has_entered) = mpsc::channel();
    let (release, released) = mpsc::channel::<()>();
    let released = std::sync::Mutex::new(released);
    let group = builder(1).thread_factory(move |_| {
        entered.send(()).unwrap();
        let _ = released.lock().unwrap().recv();
        Err(io::Error::other("no room"))
    });
    let group = group.build().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| assert_says(group.execute(|| {}).unwrap_err(), "no room"));
        has_entered.recv().unwrap();
        group.shutdown_now();
        assert!(group.execute(|| {}).unwrap_err().is_shut_down());
        drop(release);
    });
    run(group.terminated()).unwrap();
}
