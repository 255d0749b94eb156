//! The calling thread as a loop.

use std::thread;

use futures::AsyncReadExt;
use loopgroup::net::UnixChannel;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{EventLoop, State, block_on};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn the_calling_thread_is_a_loop_until_the_future_ends() {
    let mut borrowed = None;
    let event_loop = block_on(async {
        borrowed = current().submit(|| thread::current().id()).await.ok();
        current()
    });
    assert_eq!(borrowed, Some(thread::current().id()));
    assert_eq!(EventLoop::current(), None);
    assert_eq!(event_loop.state(), State::Terminated);
    assert!(event_loop.execute(|| {}).unwrap_err().is_shut_down());
}

#[test]
fn at_the_end_hooks_run_and_other_tasks_are_dropped() {
    let journal = Journal::new();
    let tasks = block_on(async {
        current().on_shutdown(journal.noting("hook")).unwrap();
        let waiting = spawn_local(hold(on_drop(journal.noting("dropped"))));
        yield_now().await;
        [waiting, spawn_local(async { panic!("never polled") })]
    });
    assert_eq!(journal.entries(), ["hook", "dropped"]);
    for task in tasks {
        assert!(run(task).unwrap_err().is_cancelled());
    }
}

#[test]
fn later_io_on_its_channels_names_block_on() {
    let (mut channel, _peer) = block_on(async { UnixChannel::pair().unwrap() });
    assert_says(run(channel.read(&mut [0])).unwrap_err(), "block_on");
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_thread_usable() {
    let drops = Journal::new();
    let failing = async {
        spawn_local(hold(drops.witness()));
        yield_now().await;
        panic!("oops");
    };
    assert_eq!(panic_of(|| block_on(failing)), "oops");
    assert_eq!(drops.entries().len(), 1);
    assert_eq!(block_on(async { 7 }), 7);
}

#[test]
fn on_a_loops_thread_it_panics_and_names_its_caller() {
    let (nested, line) = (|| block_on(async {}), line!());
    let place = format!("{}:{line}", file!());
    let in_a_group = run(group(1).submit(nested)).unwrap_err();
    assert_says(&in_a_group, &place);
    assert_says(&in_a_group, "would block event loop test-0");
    assert_says(block_on(async { panic_of(nested) }), &place);
}
