//! How a loop ends.
//!
//! A task's future need not be `Send`, so it must be dropped on its loop; async-task aborts the
//! process otherwise. But another thread may be holding a task's runnable at any moment, halfway
//! through a wake-up. So the inbox stays open until the task list is empty, which is when no waker
//! can produce a runnable any more.

use super::cancel::{self, Cancellation};
use super::handle::{CALL_CULPRIT, Message};
use super::local::Local;
use crate::panic;
use crate::sys::Ready;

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
    cancel::cancelling(|| local.shared().tokio.shut_down());
    drop_values(local);
    release_waiters(local);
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
        (*source).as_ref().set(Ready::STOPPED, &mut woken);
        panic::contain("a destructor", || drop(source));
    }
    woken.into_iter().for_each(panic::wake);
    local.shared().counters.queued.set(0);
    local.shared().counters.timers.set(0);
}
