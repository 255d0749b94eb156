//! What other threads can learn of a loop's tasks, even while the loop is stuck.

use std::task::Waker;

use super::task_info::TaskInfo;
use crate::panic;
use crate::sync::{Mutex, lock};
use crate::table::Table;

/// A loop's live tasks, of which async-task keeps no list.
///
/// A task that has not been polled sits in a queue, where teardown finds it. Only a task that
/// returns `Pending` can be out of the loop's sight, so only then is it listed.
#[derive(Default)]
pub(crate) struct TaskList {
    listed: Mutex<Table<(Waker, TaskInfo)>>,
    /// The foreground tasks that teardown dropped unfinished.
    cut: Mutex<Vec<TaskInfo>>,
}

impl TaskList {
    pub(super) fn insert(&self, waker: Waker, task: TaskInfo) -> usize {
        lock(&self.listed).insert((waker, task))
    }

    pub(super) fn remove(&self, key: usize) {
        let _dropped_after_the_lock = lock(&self.listed).remove(key);
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.listed).is_empty()
    }

    pub(crate) fn wake_all(&self) {
        let listed = lock(&self.listed);
        let wakers: Vec<_> = listed.values().map(|(waker, _)| waker.clone()).collect();
        drop(listed);
        wakers.into_iter().for_each(Waker::wake);
    }

    /// The live tasks that have waited for something at least once.
    pub(crate) fn listed(&self) -> Vec<TaskInfo> {
        let listed = lock(&self.listed);
        listed.values().map(|(_, task)| task.clone()).collect()
    }

    pub(crate) fn note_cut(&self, task: TaskInfo) {
        lock(&self.cut).push(task);
    }

    pub(crate) fn take_cut(&self) -> Vec<TaskInfo> {
        std::mem::take(&mut lock(&self.cut))
    }
}

/// Which task a loop is polling. It costs each poll two locks, so a loop has one only on request.
#[derive(Default)]
pub(crate) struct PollTracker(Mutex<LatestPoll>);

#[derive(Default)]
struct LatestPoll {
    number: u64,
    running: Option<TaskInfo>,
    awaits_next: Option<Waker>,
}

impl PollTracker {
    pub(super) fn begin(&self, task: &TaskInfo) {
        let mut latest = lock(&self.0);
        latest.number += 1;
        latest.running = Some(task.clone());
        latest.awaits_next.take().into_iter().for_each(panic::wake);
    }

    pub(super) fn end(&self) {
        lock(&self.0).running = None;
    }

    /// The number of the latest poll, and its task if that poll has not returned.
    pub(crate) fn sample(&self) -> (u64, Option<TaskInfo>) {
        let latest = lock(&self.0);
        (latest.number, latest.running.clone())
    }

    /// Wakes `waker` as soon as the latest poll is no longer the one with this `number`.
    pub(crate) fn wake_after(&self, number: u64, waker: &Waker) {
        let mut latest = lock(&self.0);
        if latest.number == number {
            latest.awaits_next = Some(waker.clone());
        } else {
            waker.wake_by_ref();
        }
    }
}
