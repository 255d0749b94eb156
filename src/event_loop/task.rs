//! A task's life on its loop: admitted, queued, polled, woken and ended.

use std::sync::Arc;
use std::task::Waker;

use super::cancel::{self, Cancellation, Runnable};
use super::counters::TaskCounts;
use super::error::{Cause, SpawnError};
use super::handle::{EventLoop, Message};
use super::role::TaskTag;
use super::task_info::TaskInfo;
use super::task_list::{ListKey, TaskConnection};
use super::{budget, directory, local};

/// Queues an admitted task for its first poll.
#[inline]
pub(crate) fn launch(on: &EventLoop, task: Runnable, tag: TaskTag) -> Result<(), SpawnError> {
    if !on.in_event_loop() {
        return launch_remotely(on, task, tag);
    }
    count(on, tag, |counts| counts.spawned_here.add(1));
    local::enqueue(task);
    Ok(())
}

#[inline(never)]
fn launch_remotely(on: &EventLoop, task: Runnable, tag: TaskTag) -> Result<(), SpawnError> {
    count(on, tag, |counts| _ = counts.spawned_remotely.increment());
    on.send(Message::Run(task)).map_err(|refused| {
        count(on, tag, |counts| counts.spawned_remotely.decrement());
        refused.abandon();
        on.refusal(Cause::ShutDown)
    })
}

/// Changes each of the loop's counts that `task` is in.
#[inline]
fn count(on: &EventLoop, task: TaskTag, change: impl Fn(&TaskCounts)) {
    change(on.shared.counters.tasks(task.is_background()));
    if is_serving(task) {
        change(&on.shared.counters.serving);
    }
}

#[inline]
fn is_serving(task: TaskTag) -> bool {
    task.role().serves() && !task.is_background()
}

/// Queues a task that has been woken. This is a plain function because async-task would take an
/// extra reference to the task around a closure that captures anything.
#[inline]
pub(crate) fn schedule(task: Runnable) {
    if task.metadata().event_loop.is_current() {
        local::enqueue(task);
    } else {
        schedule_remotely(task);
    }
}

#[inline(never)]
fn schedule_remotely(task: Runnable) {
    let sent = directory::send(task.metadata().event_loop, Message::Run(task));
    debug_assert!(
        sent.is_ok(),
        "an inbox closes only after every task that can be woken is gone"
    );
}

/// Travels inside a task, and keeps its loop's counters and task list up to date.
///
/// It is kept small: a task of up to 120 bytes takes the allocator's fastest path.
#[derive(Clone)]
pub(crate) struct TaskRecord {
    pub(crate) info: TaskInfo,
    counted: Counted,
    /// The task's slot in the task list, once it is listed.
    slot: u32,
    /// Whether the loop has a poll tracker.
    tracked: bool,
    is_serving: bool,
}

/// Which of its loop's counts and lists a task is in.
#[derive(Clone, Copy, PartialEq)]
enum Counted {
    /// As live, and against the limit on pending tasks.
    AsPending,
    AsLive,
    /// As live, and in the task list.
    AsListed,
    /// The same, with the connection that it serves.
    AsListedWithConnection,
    /// The task never reached its loop.
    Nowhere,
}

impl TaskRecord {
    /// Decides whether the loop takes one more task, and starts its thread if need be.
    ///
    /// The runtime's own tasks are not `limited`: their number is bounded by other means.
    #[inline]
    pub(crate) fn admit(
        on: &EventLoop,
        info: TaskInfo,
        tag: TaskTag,
        limited: bool,
    ) -> Result<Self, SpawnError> {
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
            slot: 0,
            tracked: shared.poll_tracker.is_some(),
            is_serving: is_serving(tag),
        })
    }

    /// Returns whether the task's future is to be polled, rather than dropped unfinished.
    #[inline]
    pub(crate) fn begin_poll(&mut self, waker: &Waker) -> bool {
        let cancelled = cancel::take_reason();
        if cancelled.is_some() || self.counted == Counted::AsPending || self.tracked {
            self.note_poll(cancelled, waker);
        }
        if cancelled.is_none() {
            budget::refill(waker);
        }
        cancelled.is_none()
    }

    fn note_poll(&mut self, cancelled: Option<Cancellation>, waker: &Waker) {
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
                tracker.begin(&self.info, waker.data().addr());
            }
            let is_cut = local.tearing_down.get() || cancelled == Some(Cancellation::OutOfTime);
            if is_cut && !self.info.is_background() {
                let described = self.list_key().and_then(|key| shared.tasks.described(key));
                (shared.tasks).note_cut(described.unwrap_or_else(|| self.info.clone()));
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
        local::with(|local| self.list(&local.handle, waker, None));
    }

    /// Enters the task in its loop's list, and returns its key there.
    pub(crate) fn list(
        &mut self,
        on: &EventLoop,
        waker: &Waker,
        connection: Option<Arc<dyn TaskConnection>>,
    ) -> ListKey {
        let key = (on.shared.tasks).insert(waker.clone(), &self.info, connection);
        self.slot = key.slot as u32;
        self.counted = match key.name {
            Some(_) => Counted::AsListedWithConnection,
            None => Counted::AsListed,
        };
        key
    }

    #[inline]
    fn list_key(&self) -> Option<ListKey> {
        let name = match self.counted {
            Counted::AsListed => None,
            Counted::AsListedWithConnection => Some(self.info.id()),
            _ => return None,
        };
        let slot = self.slot as usize;
        Some(ListKey { name, slot })
    }

    /// Notes that the task's future has been dropped.
    #[inline]
    pub(crate) fn end(&self) {
        if self.counted == Counted::Nowhere {
            return;
        }
        local::with(|local| {
            let shared = local.shared();
            if let Some(key) = self.list_key() {
                shared.tasks.remove(key);
            }
            let counts = shared.counters.tasks(self.info.is_background());
            counts.ended.add(1);
            if self.is_serving {
                shared.counters.serving.ended.add(1);
            }
        });
    }
}

/// Adds to what dumps and stalls say of the task that made this, until it is dropped.
#[cfg(feature = "hyper")]
pub(crate) struct TaskNote(EventLoop, usize);

#[cfg(feature = "hyper")]
impl TaskNote {
    pub(crate) fn add(note: impl std::fmt::Display + Send + Sync + 'static) -> Option<Self> {
        let (event_loop, task) = (EventLoop::current()?, budget::address_of_running_task()?);
        event_loop.shared.tasks.set_note(task, Some(Arc::new(note)));
        Some(Self(event_loop, task))
    }
}

#[cfg(feature = "hyper")]
impl Drop for TaskNote {
    fn drop(&mut self) {
        self.0.shared.tasks.set_note(self.1, None);
    }
}
