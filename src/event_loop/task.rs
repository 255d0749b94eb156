//! A task's life on its loop: admitted, queued, polled, woken and ended.

use std::task::Waker;

use super::cancel::{self, Cancellation, Runnable};
use super::counters::TaskCounts;
use super::error::{Cause, SpawnError};
use super::handle::{EventLoop, Message};
use super::task_info::TaskInfo;
use super::{budget, directory, local};

/// Queues an admitted task for its first poll.
#[inline(always)]
pub(crate) fn launch(on: &EventLoop, task: Runnable, background: bool) -> Result<(), SpawnError> {
    let counts = on.shared.counters.tasks(background);
    if on.in_event_loop() {
        counts.spawned_here.add(1);
        local::with(|local| {
            local.task_queue.borrow_mut().push_back(task);
            local.sleeper.rouse();
        });
        return Ok(());
    }
    launch_remotely(on, task, counts)
}

#[inline(never)]
fn launch_remotely(on: &EventLoop, task: Runnable, counts: &TaskCounts) -> Result<(), SpawnError> {
    counts.spawned_remotely.increment();
    on.send(Message::Run(task)).map_err(|refused| {
        counts.spawned_remotely.decrement();
        refused.abandon();
        on.refusal(Cause::ShutDown)
    })
}

/// Queues a task that has been woken. This is a plain function because async-task would take an
/// extra reference to the task around a closure that captures anything.
#[inline(always)]
pub(crate) fn schedule(task: Runnable) {
    let event_loop = task.metadata().event_loop;
    if event_loop.is_current() {
        local::enqueue(task);
    } else {
        let sent = directory::send(event_loop, Message::Run(task));
        debug_assert!(
            sent.is_ok(),
            "an inbox closes only after every task that can be woken is gone"
        );
    }
}

/// Travels inside a task, and keeps its loop's counters and task list up to date.
///
/// It is kept small: a task of up to 120 bytes takes the allocator's fastest path.
#[derive(Clone)]
pub(crate) struct TaskRecord {
    pub(crate) info: TaskInfo,
    counted: Counted,
    /// The task's key in the task list, once it is listed.
    key: u32,
    /// Whether the loop has a poll tracker.
    tracked: bool,
}

/// Which of its loop's counts and lists a task is in.
#[derive(Clone, Copy, PartialEq)]
enum Counted {
    /// As live, and against the limit on pending tasks.
    AsPending,
    AsLive,
    /// As live, and in the task list.
    AsListed,
    /// The task never reached its loop.
    Nowhere,
}

impl TaskRecord {
    /// Decides whether the loop takes one more task, and starts its thread if need be.
    ///
    /// The runtime's own tasks are not `limited`: their number is bounded by other means.
    #[inline(always)]
    pub(crate) fn admit(on: &EventLoop, info: TaskInfo, limited: bool) -> Result<Self, SpawnError> {
        on.ensure_running()?;
        let shared = &on.shared;
        let limit = shared.config.max_pending_tasks.filter(|_| limited);
        if let Some(limit) = limit
            && shared.counters.pending.increment() >= limit as u64
        {
            shared.counters.pending.decrement();
            return Err(on.refusal(Cause::Full { limit }));
        }
        Ok(Self {
            info,
            counted: limit.map_or(Counted::AsLive, |_| Counted::AsPending),
            key: 0,
            tracked: shared.poll_tracker.is_some(),
        })
    }

    /// Returns whether the task's future is to be polled, rather than dropped unfinished.
    #[inline]
    pub(crate) fn begin_poll(&mut self, waker: &Waker) -> bool {
        let cancelled = cancel::take_reason();
        if cancelled.is_some() || self.counted == Counted::AsPending || self.tracked {
            self.note_poll(cancelled);
        }
        if cancelled.is_none() {
            budget::refill(waker);
        }
        cancelled.is_none()
    }

    fn note_poll(&mut self, cancelled: Option<Cancellation>) {
        if cancelled == Some(Cancellation::NeverArrived) {
            self.counted = Counted::Nowhere;
            return;
        }
        local::with(|local| {
            let shared = local.shared();
            if self.counted == Counted::AsPending {
                self.counted = Counted::AsLive;
                shared.counters.pending.decrement();
            }
            if let Some(tracker) = &shared.poll_tracker {
                tracker.begin(&self.info);
            }
            if local.tearing_down.get() && !self.info.is_background() {
                shared.tasks.note_cut(self.info.clone());
            }
        });
    }

    /// Notes that the task's future has returned `Pending`.
    #[inline]
    pub(crate) fn wait(&mut self, waker: &Waker) {
        if self.counted == Counted::AsLive {
            self.enlist(waker);
        }
    }

    fn enlist(&mut self, waker: &Waker) {
        local::with(|local| {
            let tasks = &local.shared().tasks;
            self.key = tasks.insert(waker.clone(), self.info.clone()) as u32;
            self.counted = Counted::AsListed;
        });
    }

    /// Notes that the task's future has been dropped.
    #[inline]
    pub(crate) fn end(&self) {
        if self.counted == Counted::Nowhere {
            return;
        }
        local::with(|local| {
            let shared = local.shared();
            if self.counted == Counted::AsListed {
                shared.tasks.remove(self.key as usize);
            }
            let counts = shared.counters.tasks(self.info.is_background());
            counts.ended.add(1);
        });
    }
}
