//! How a loop ends.
//!
//! A task's future need not be `Send`, so it must be dropped on its loop; async-task aborts the
//! process otherwise. But another thread may be holding a task's runnable at any moment, halfway
//! through a wake-up. So the inbox stays open until the task list is empty, which is when no waker
//! can produce a runnable any more.

use std::time::Duration;

use super::cancel::{self, Cancellation};
use super::handle::{CALL_CULPRIT, Message};
use super::local::Local;
use crate::panic;
use crate::sys::{self, Ready};

/// How long tokio's blocking jobs get at the end of `block_on`, or of a loop that has died.
const JOBS_WITHOUT_DRAIN: Duration = Duration::from_secs(15);
/// What they get though a drain's time is up. tokio's idle threads take a moment to leave too.
const LEAST_FOR_JOBS: Duration = Duration::from_millis(200);

/// Drops every task and fails every channel. The loop must be entered.
pub(super) fn tear_down(local: &Local) {
    local.handle.refuse_work();
    local.handle.run_shutdown_hooks();
    local.tearing_down.set(true);
    drop_tasks(local);
    // What slips in before this is a new task or a call. Neither can be woken.
    for message in local.shared().inbox.close() {
        discard(local, message);
    }
    cancel::cancelling(|| local.shared().tokio.drop_tasks());
    drop_values(local);
    release_waiters(local);
    wait_for_tokios_jobs(local);
}

/// This comes last, since a job may itself wait for a task or a value to be dropped.
fn wait_for_tokios_jobs(local: &Local) {
    let (shared, began) = (local.shared(), sys::now());
    // A loop that waits is asleep, and no report may call it stuck.
    shared.inbox.fall_asleep();
    while let jobs @ 1.. = shared.tokio.read().blocking_threads {
        let deadline = local.handle.notices().deadline();
        let deadline = deadline.unwrap_or(began + JOBS_WITHOUT_DRAIN);
        if sys::now() >= deadline.max(began + LEAST_FOR_JOBS) {
            let name = local.handle.name();
            log!(
                warn,
                "event loop {name} ends with {jobs} of tokio's blocking jobs unfinished"
            );
            for task in (shared.config.tokio_task.iter()).flat_map(|it| vec![it; jobs]) {
                shared
                    .tasks
                    .note_cut(task.part_of_tokio("a blocking job of tokio's"));
            }
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    shared.inbox.mark_awake();
}

fn drop_tasks(local: &Local) {
    let tasks = &local.shared().tasks;
    tasks.wake_all();
    loop {
        while let Some(message) = (local.next_woken_by_event())
            .or_else(|| local.next_woken_by_task())
            .or_else(|| local.next_from_inbox())
        {
            discard(local, message);
        }
        if tasks.is_empty() {
            return;
        }
        // Another thread has won a task's runnable and is about to push it.
        std::thread::yield_now();
    }
}

/// Newest first, since a value may use those that were made before it.
fn drop_values(local: &Local) {
    let pop = || local.values.borrow_mut().pop();
    while let Some(value) = pop() {
        panic::contain("the destructor of a `LoopLocal` value", || drop(value));
    }
}

fn discard(local: &Local, message: Message) {
    match message {
        Message::Run(task) => cancel::cancel(task, Cancellation::LoopStopped),
        Message::Call(call) => panic::contain(CALL_CULPRIT, call),
    }
    if let Some(tracker) = &local.shared().poll_tracker {
        tracker.end();
    }
}

/// Tasks on other threads may be waiting for this loop's channels and timers. A channel now gives
/// them an error, and a sleep binds to the loop that polls it next.
fn release_waiters(local: &Local) {
    let mut woken: Vec<_> = local.timers.borrow_mut().drain().collect();
    woken.extend(local.retries.take());
    for source in local.sources.take().into_values() {
        source.record(Ready::STOPPED, &mut woken);
        panic::contain("a destructor", || drop(source));
    }
    woken.into_iter().for_each(panic::wake);
    local.shared().counters.queued.set(0);
    local.shared().counters.timers.set(0);
}
