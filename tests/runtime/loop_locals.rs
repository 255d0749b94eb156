//! State for each loop, and calls on every loop.

use std::cell::Cell;
use std::error::Error;
use std::future::pending;
use std::io;
use std::rc::Rc;

use loopgroup::{EventLoopGroup, LoopLocal, shutting_down, time};

use crate::fixtures::*;
use crate::support::run;

async fn index() -> io::Result<usize> {
    time::sleep(ms(1)).await;
    Ok(current().index())
}

#[test]
fn each_loop_has_its_own_value_for_each_key() {
    let group = group(3);
    let indexes = run(LoopLocal::new(&group, index)).unwrap();
    let hits = run(LoopLocal::new(&group, async || {
        io::Result::Ok(Cell::new(0))
    }))
    .unwrap();
    run(group.loops()[1].submit(move || hits.get().set(7))).unwrap();
    let read = group.on_each_loop(async move || (*indexes.get(), hits.get().get()));
    assert_eq!(run(read).unwrap(), [(0, 0), (1, 7), (2, 0)]);
}

#[test]
fn there_is_no_value_outside_the_group() {
    let (owner, other) = (group(1), group(1));
    let key = run(LoopLocal::new(&owner, index)).unwrap();
    assert!(key.try_get().is_none());
    assert_says(
        panic_of(|| key.get()),
        "LoopLocal<usize> has no value on a thread",
    );
    let elsewhere = other.submit(move || panic_of(|| key.get()));
    assert_says(run(elsewhere).unwrap(), "no value on event loop test-0");
}

#[test]
fn a_failure_names_its_loop_and_keeps_its_cause() {
    let group = group(3);
    let refused = LoopLocal::new(&group, async || match current().index() {
        1 => Err(io::Error::new(
            io::ErrorKind::ConnectionRefused,
            "no database",
        )),
        _ => Ok(()),
    });
    let error = run(refused).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
    assert_says(&error, "event loop test-1: no database");
    assert_eq!(error.source().unwrap().to_string(), "no database");

    let unparsed = LoopLocal::new(&group, async || "x".parse::<u8>());
    assert_says(run(unparsed).unwrap_err(), "invalid digit");
    let panicked = LoopLocal::<()>::new(&group, async || -> io::Result<()> { panic!("no disk") });
    assert_says(run(panicked).unwrap_err(), "no disk");
    terminate(&group);
    assert_says(
        run(LoopLocal::new(&group, index)).unwrap_err(),
        "has shut down",
    );
}

/// A value that notes its clean-up and its drop.
fn add_noted(group: &EventLoopGroup, journal: &Journal<String>, name: &'static str) {
    let (dropped, cleaned) = (journal.clone(), journal.clone());
    let make = async move || io::Result::Ok(on_drop(dropped.noting(format!("drop {name}"))));
    let clean_up = async move |_: Rc<_>| {
        time::sleep(ms(5)).await;
        cleaned.note(format!("clean {name}"));
    };
    run(LoopLocal::with_clean_up(group, make, clean_up)).unwrap();
}

#[test]
fn clean_ups_follow_the_drain_of_every_loop_newest_first() {
    let (group, journal) = (group(2), Journal::new());
    add_noted(&group, &journal, "pool");
    add_noted(&group, &journal, "cache");
    let finished = journal.noting("task".to_owned());
    group.spawn(async {
        shutting_down().await;
        time::sleep(ms(30)).await;
        finished();
    });
    let report = run(group.shutdown_gracefully());
    assert!(report.is_clean(), "{report}");
    let cleaned = [
        "task",
        "clean cache",
        "clean cache",
        "clean pool",
        "clean pool",
    ];
    assert_eq!(journal.entries()[..5], cleaned);
    assert_eq!(journal.entries().len(), 9);
}

#[test]
fn a_shutdown_that_has_no_time_reports_its_clean_ups_and_drops_values_after_tasks() {
    let (group, journal) = (group(1), Journal::new());
    add_noted(&group, &journal, "pool");
    add_noted(&group, &journal, "cache");
    group.spawn(hold(on_drop(journal.noting("task".to_owned()))));
    let report = run(group.shutdown_within(ms(0)));
    assert_says(report, "clean-up of a LoopLocal");
    run(group.terminated()).unwrap();
    assert_eq!(journal.entries(), ["task", "drop cache", "drop pool"]);
}

#[test]
fn a_clean_up_is_cut_at_its_own_timeout() {
    let group = builder(1).clean_up_timeout(ms(50)).build().unwrap();
    run(LoopLocal::with_clean_up(&group, index, async |_| {
        pending().await
    }))
    .unwrap();
    let report = run(group.shutdown_within(ms(50)));
    let cut: Vec<_> = report.cut_tasks().map(|task| task.name()).collect();
    assert_eq!(cut, [Some("clean-up of a LoopLocal")]);
}

#[test]
fn values_are_cleaned_up_though_another_loop_failed_and_another_clean_up_panics() {
    let (group, journal) = (group(2), Journal::new());
    let (cleaned, make) = (journal.clone(), async || {
        index().await.and_then(|index| match index {
            0 => Err(io::Error::other("no database")),
            index => Ok(index),
        })
    });
    let clean_up = async move |index: Rc<usize>| cleaned.note(*index);
    run(LoopLocal::with_clean_up(&group, make, clean_up)).unwrap_err();
    run(LoopLocal::with_clean_up(&group, index, async |_| {
        panic!("no disk")
    }))
    .unwrap();
    run(group.shutdown_gracefully());
    assert_eq!(journal.entries(), [1]);
}

#[test]
fn a_call_on_every_loop_fails_only_once_all_have_ended() {
    let (group, journal) = (group(2), Journal::new());
    let slow = journal.clone();
    let calls = group.on_each_loop(async move || {
        assert!(current().index() > 0, "no licence");
        time::sleep(ms(20)).await;
        slow.note(());
    });
    assert!(run(calls).unwrap_err().is_panic());
    assert_eq!(journal.entries().len(), 1);
}

#[test]
fn a_quiet_period_leaves_time_for_the_clean_ups() {
    let group = builder(1).quiet_period(ms(4000)).shutdown_timeout(ms(4000));
    let (group, journal) = (group.build().unwrap(), Journal::new());
    let its_journal = journal.clone();
    let clean_up = async move |_| its_journal.note("cleaned up");
    run(LoopLocal::with_clean_up(&group, index, clean_up)).unwrap();
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(journal.entries(), ["cleaned up"]);
}

#[test]
fn a_shutdown_drops_a_set_up_that_has_not_returned() {
    let group = group(2);
    let made = LoopLocal::new(&group, pending::<io::Result<()>>);
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_says(run(made).unwrap_err(), "shutting down");
}
