//! What a shutdown cuts, and what it says of that.

use std::future::pending;
use std::sync::{Mutex, mpsc};
use std::time::Duration;

use loopgroup::{State, task};
use tokio_test::assert_pending;

use crate::fixtures::*;
use crate::support::{eventually, run};

#[test]
fn an_idle_group_does_not_wait_for_its_timeout() {
    let group = group(2);
    settle(&group.next());
    let report = run(group.shutdown_within(Duration::MAX));
    assert!(report.is_clean() && report.loops().is_empty());
    let elapsed = report.elapsed();
    let expected = format!("group test shut down in {elapsed:.1?}, and nothing was cut");
    assert_eq!(report.to_string(), expected);
    assert_eq!(run(group.shutdown_now()).to_string(), expected);
}

#[test]
fn at_the_timeout_tasks_are_dropped_on_their_loop_and_named() {
    let group = builder(2).shutdown_timeout(ms(30)).build().unwrap();
    let (event_loop, drops) = (&group.loops()[1], Journal::new());
    let named = || task::Builder::new().name("upload");
    let (_, line) = (
        [(); 2].map(|()| named().spawn(event_loop, hold(drops.witness()))),
        line!(),
    );
    let thread = thread_of(event_loop);
    let report = run(group.shutdown_gracefully());
    run(group.terminated()).unwrap();

    assert!(report.elapsed() >= ms(30) && !report.is_clean());
    assert_eq!(drops.entries(), [thread; 2]);
    assert_eq!(report.loops()[0].event_loop(), event_loop);
    let cut: Vec<_> = report.cut_tasks().collect();
    let place = cut[0].location();
    assert_eq!(
        (cut.len(), cut[0].name(), place.file()),
        (2, Some("upload"), file!())
    );
    assert!(place.line().abs_diff(line) <= 1);
    assert_says(&report, "and left work undone:\n  event loop test-1");
    assert_says(
        &report,
        &format!(":\n    2 × task \"upload\" spawned at {place}"),
    );
}

#[test]
fn every_way_to_spawn_records_its_caller() {
    let (group, named) = (group(1), task::Builder::new);
    let event_loop = group.next();
    group.spawn(pending::<()>());
    group.spawn_with(async || pending::<()>().await);
    named().spawn(&event_loop, pending::<()>());
    named().spawn_with(&event_loop, async || pending::<()>().await);
    group.submit(|| drop(task::spawn_local(pending::<()>())));
    group.submit(move || drop(named().spawn_local(pending::<()>())));
    settle(&event_loop);
    let report = run(group.shutdown_now());
    let files: Vec<_> = report
        .cut_tasks()
        .map(|task| task.location().file())
        .collect();
    assert_eq!(files, [file!(); 6]);
}

#[test]
fn a_stuck_loop_is_reported_and_not_waited_for() {
    let group = group(2);
    let [stuck, healthy] = group.loops() else {
        unreachable!()
    };
    let waiting = task::Builder::new().name("waiting").spawn(stuck, hold(()));
    settle(healthy);
    let release = block(stuck);
    let queued = stuck.spawn(hold(()));
    let report = run(group.shutdown_within(ms(100)));
    assert!(report.stuck_loops().eq([stuck]));
    assert_says(&report, "test-0 is stuck:\n    1 × task \"waiting\"");
    assert_says(&report, "2 × task that has not waited yet");
    assert_eq!(group.state(), State::ShutDown);
    assert_eq!(healthy.state(), State::Terminated);

    let mut terminated = tokio_test::task::spawn(group.terminated());
    assert_pending!(terminated.poll());
    drop(release);
    run(group.terminated()).unwrap();
    assert!(run(waiting).unwrap_err().is_cancelled());
    assert!(run(queued).unwrap_err().is_cancelled());
}

#[test]
fn with_a_watchdog_the_report_names_the_task_that_is_stuck() {
    let group = builder(1).stall_threshold(HOUR).build().unwrap();
    let (_release, line) = (block(&group.next()), line!());
    let report = run(group.shutdown_now());
    assert_eq!(
        report.loops()[0].stuck_in().unwrap().location().line(),
        line
    );
    assert_says(report, &format!("is stuck in task spawned at {}", file!()));
}

#[test]
fn a_later_call_ends_the_wait_for_a_loop_that_is_stuck_in_its_teardown() {
    let (group, (_release, released)) = (group(1), mpsc::channel::<()>());
    let slow_to_drop = on_drop(move || released.recv().unwrap_or(()));
    let background = task::Builder::new().background(true);
    background.spawn(&group.next(), hold(slow_to_drop));
    let shutdown = group.shutdown_within(Duration::MAX);
    eventually("it stops", || group.state() == State::ShutDown);
    group.shutdown_now();
    assert_eq!(run(shutdown).stuck_loops().count(), 1);
}

#[test]
fn a_task_that_has_been_dropped_is_not_blamed_for_a_stuck_stop_hook() {
    let (_release, released) = mpsc::channel::<()>();
    let (released, hooked) = (Mutex::new(released), Journal::new());
    let journal = hooked.clone();
    let group = builder(1).stall_threshold(HOUR).on_thread_stop(move |_| {
        journal.note(());
        let _ = released.lock().unwrap().recv();
    });
    let group = group.build().unwrap();
    let background = task::Builder::new().background(true);
    background.spawn(&group.next(), hold(()));
    settle(&group.next());
    group.shutdown_gracefully();
    eventually("the hook runs", || !hooked.entries().is_empty());
    let report = run(group.shutdown_now());
    assert!(report.loops()[0].stuck_in().is_none(), "{report}");
}
