//! How a loop ends.
//!
//! A task's future need not be `Send`, so it must be dropped on its loop; async-task aborts the
//! process otherwise. But another thread may be holding a task's runnable at any moment, halfway
//! through a wake-up. So the inbox stays open until the roster shows that no task is left, which
//! is when no waker can produce a runnable any more.

use super::handle::Message;
use super::sync::{Ordering, lock};
use super::turn::{next_from_inbox, next_woken_by_event, next_woken_by_task};
use super::{Driver, EventLoop, Local, Ready, panic, runnable};

impl Driver {
    /// Drops every task, fails every channel, and closes the selector. The loop must be entered.
    pub(crate) fn tear_down(self, outcome: Result<(), String>) {
        let local = self.local.clone();
        let (handle, shared) = (&local.handle, local.shared());
        shared.stopping.store(true, Ordering::Relaxed);
        handle.run_shutdown_hooks();
        local.tearing_down.set(true);
        drop_tasks(&local);
        // What slips in before this is a new task or a chore. Neither can be woken.
        shared
            .inbox
            .close()
            .for_each(|message| discard(&local, message));
        release_waiters(&local);
        for hook in &shared.family.config.on_thread_stop {
            panic::contain("a thread stop hook", || hook(handle));
        }
        drop(self);
        handle.end(outcome);
    }
}

fn drop_tasks(local: &Local) {
    local.wake_all_tasks();
    loop {
        while let Some(message) = next_woken_by_event(local)
            .or_else(|| next_woken_by_task(local))
            .or_else(|| next_from_inbox(local))
        {
            discard(local, message);
        }
        if lock(&local.shared().roster).parked.is_empty() {
            return;
        }
        // Another thread has won a task's runnable and is about to push it.
        std::thread::yield_now();
    }
}

fn discard(local: &Local, message: Message) {
    match message {
        Message::Run(task) => runnable::cancel(task),
        Message::Chore(chore) => panic::contain("a destructor", || chore(local)),
    }
    if let Some(probe) = &local.shared().probe {
        probe.leave();
    }
}

/// Tasks on other threads may be waiting for this loop's channels and timers. A channel now gives
/// them an error, and a sleep binds to the loop that polls it next.
fn release_waiters(local: &Local) {
    let mut woken: Vec<_> = local.timers.borrow_mut().drain().collect();
    let sources = local.sources.take();
    for (_, source) in &sources {
        (**source).as_ref().set(Ready::STOPPED, &mut woken);
    }
    woken.into_iter().for_each(panic::wake);
    panic::contain("a destructor", || drop(sources));
    local.shared().counters.queued.set(0);
    local.shared().counters.timers.set(0);
}

impl EventLoop {
    /// Makes the loop's current turn its last. A loop that has no thread ends at once.
    pub(crate) fn stop(&self) {
        if self.stop_if_never_started() {
            return;
        }
        self.shared.stopping.store(true, Ordering::Relaxed);
        // The message publishes the flag, and gets the loop out of its selector.
        let _ = self.send(Message::Chore(Box::new(|_| {})));
    }

    pub(crate) fn has_shutdown_hooks(&self) -> bool {
        !lock(&self.shared.shutdown_hooks).is_empty()
    }

    pub(crate) fn run_shutdown_hooks(&self) {
        let hooks = std::mem::take(&mut *lock(&self.shared.shutdown_hooks));
        hooks
            .into_iter()
            .for_each(|hook| panic::contain("a shutdown hook", hook));
    }

    /// The last step of every loop, whether or not it ever ran.
    pub(super) fn end(&self, outcome: Result<(), String>) {
        if let Err(cause) = &outcome {
            tracing::error!("event loop {} died: {cause}", self.name());
        }
        self.shared.remote.close();
        if self.shared.ended.set(outcome).is_ok() {
            self.shared.family.leave();
        }
    }
}
