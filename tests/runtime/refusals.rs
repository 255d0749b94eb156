//! Work that a loop refuses is never lost in silence.

use std::time::Instant;

use futures::task::SpawnExt;
use loopgroup::task::{Builder, JoinSet};
use loopgroup::{EventLoop, EventLoopGroup, LoopLocal};

use crate::fixtures::*;
use crate::support::{isolated, run};

fn stopped_group() -> EventLoopGroup {
    let group = group(1);
    terminate(&group);
    group
}

#[test]
fn a_refusal_that_nobody_reads_is_logged_with_its_task_and_cause() {
    isolated(&[], || {
        let log = capture_log();
        let ways: [fn(&EventLoop); _] = [
            |on| drop(Builder::new().name("audit").spawn(on, async {})),
            |on| drop(on.spawn_with(async || {})),
            |on| drop(on.schedule(HOUR, || {})),
            |on| _ = on.execute(|| {}),
            |on| _ = on.dispatch(|| {}),
            |on| drop(JoinSet::new().spawn_on(async {}, on)),
        ];
        for (earlier, lose_a_task) in ways.into_iter().enumerate() {
            let group = stopped_group();
            lose_a_task(&group.next());
            let entries = log.entries();
            assert_eq!(entries.len(), earlier + 1);
            assert_says(&entries[earlier], &format!("spawned at {}", file!()));
            assert_says(&entries[earlier], "event loop test-0 has shut down");
            assert_eq!(group.metrics().tasks_refused, 1);
        }
        assert_says(&log.entries()[0], "\"audit\"");

        SpawnExt::spawn(&stopped_group(), async {}).unwrap_err();
        assert_eq!(log.entries().len(), ways.len() + 1);
    });
}

#[test]
fn a_refusal_that_the_program_has_read_is_only_counted() {
    isolated(&[], || {
        let (log, group) = (capture_log(), stopped_group());
        run(group.spawn(async {})).unwrap_err();
        group.spawn(async {}).detach().unwrap_err();
        let mut set = JoinSet::from_iter([group.spawn(async {})]);
        run(set.join_next()).unwrap().unwrap_err();
        assert_eq!((log.entries(), group.metrics().tasks_refused), (vec![], 3));
    });
}

#[test]
fn a_full_loop_does_not_flood_the_log() {
    isolated(&[], || {
        let (log, group) = (capture_log(), builder(1).max_pending_tasks(1));
        let group = group.build().unwrap();
        let (_release, began) = (block(&group.next()), Instant::now());
        (0..=1000).for_each(|_| drop(group.spawn(async {})));
        assert_eq!(group.metrics().tasks_refused, 1000);
        assert_says(&log.entries()[0], "is full");
        assert!(log.entries().len() as u64 <= 1 + began.elapsed().as_secs() / 10);
    });
}

#[test]
fn the_runtimes_own_tasks_are_refused_in_silence() {
    isolated(&[], || {
        let group = builder(2).on_thread_start(|on| assert_eq!(on.index(), 1));
        let group = group.build().unwrap();
        let make = async || std::io::Result::Ok(());
        run(LoopLocal::with_clean_up(&group, make, async |_| {})).unwrap_err();
        let (log, refused) = (capture_log(), group.metrics().tasks_refused);
        // Both of these spawn on the dead loop.
        run(group.dump());
        run(group.shutdown_gracefully());
        assert_eq!(group.metrics().tasks_refused, refused);
        assert!(!log.entries().concat().contains("will never run"));
    });
}
