//! Listing a group's live tasks.

use loopgroup::{LoopReport, task};

use crate::fixtures::*;
use crate::support::run;

fn names(report: &LoopReport) -> Vec<&str> {
    let mut names: Vec<_> = report
        .tasks()
        .iter()
        .map(|task| task.name().unwrap_or(""))
        .collect();
    names.sort_unstable();
    names
}

#[test]
fn every_live_task_is_listed_with_its_loop_name_and_location() {
    let group = builder(3).stall_threshold(HOUR).build().unwrap();
    let (loops, named) = (group.loops(), |name| task::Builder::new().name(name));
    settle(&loops[0]);
    named("reader").spawn(&loops[0], hold(()));
    named("janitor").background(true).spawn(&loops[1], hold(()));
    loops[1].spawn(hold(()));
    loops[1].schedule(HOUR, || {});
    let dump = run(group.dump());

    let listed: Vec<_> = dump.loops().iter().map(names).collect();
    assert_eq!(
        listed,
        [&["reader"][..], &["", "janitor", "scheduled closure"], &[]]
    );
    assert!(dump.loops().iter().map(LoopReport::event_loop).eq(loops));
    assert!(!dump.loops().iter().any(LoopReport::is_stuck));
    let mut tasks = dump.loops().iter().flat_map(LoopReport::tasks);
    assert!(tasks.all(|task| task.location().file() == file!()));
    assert_says(
        &dump,
        "tasks of group test:\n  event loop test-0:\n    1 × task \"reader\"",
    );
    assert_says(&dump, "1 × background task \"janitor\" spawned at");
    terminate(&group);
    let after = run(group.dump());
    assert!(
        after
            .loops()
            .iter()
            .all(|of| of.tasks().is_empty() && !of.is_stuck())
    );
}

#[test]
fn a_task_can_dump_its_own_group() {
    let group = builder(1).stall_threshold(HOUR).build().unwrap();
    let own = group.clone();
    let admin = task::Builder::new().name("admin");
    let dump = run(admin.spawn(&group.next(), async move { own.dump().await })).unwrap();
    assert_eq!(names(&dump.loops()[0]), ["admin"]);
}

#[test]
fn a_stuck_loop_is_marked_and_does_not_hang_the_dump() {
    let group = builder(1).stall_threshold(ms(20)).build().unwrap();
    let waiting = task::Builder::new()
        .name("waiting")
        .spawn(&group.next(), hold(()));
    let (_release, line) = (block(&group.next()), line!());
    for _ in 0..3 {
        let dump = run(group.dump());
        let report = &dump.loops()[0];
        assert!(report.is_stuck());
        assert_eq!(report.stuck_in().unwrap().location().line(), line);
        assert_eq!(names(report), ["waiting"]);
        assert_says(&dump, " 1 × task that has not waited yet");
    }
    waiting.abort();
}

#[test]
fn without_a_watchdog_a_stuck_loop_is_marked_too() {
    let group = group(1);
    let _release = block(&group.next());
    assert_says(run(group.dump()), "event loop test-0 is stuck:");
}

#[test]
fn a_task_that_began_during_the_dump_is_not_blamed() {
    let threshold = std::time::Duration::from_millis(1);
    let group = builder(1).stall_threshold(threshold).build().unwrap();
    let (entered, entries) = std::sync::mpsc::channel();
    let gates = [(); 2].map(|()| {
        let (entered, (gate, wait)) = (entered.clone(), std::sync::mpsc::channel::<()>());
        group.submit(move || entered.send(()).map(|()| wait.recv()));
        gate
    });
    entries.recv().unwrap();
    let dump = run(async {
        let mut dump = std::pin::pin!(group.dump());
        assert!(futures::poll!(&mut dump).is_pending());
        gates[0].send(()).unwrap();
        entries.recv().unwrap();
        dump.await
    });
    assert!(dump.loops()[0].is_stuck());
    assert!(dump.loops()[0].stuck_in().is_none(), "{dump}");
}
