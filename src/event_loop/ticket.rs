//! The record of a loop's live tasks, which async-task does not keep.
//!
//! A task that has not been polled sits in a queue, where teardown finds it. Only a task that
//! returns `Pending` can be out of the loop's sight, so only then is it entered in the roster.

use std::task::Waker;

use slab::Slab;

use super::sync::lock;
use super::{EventLoop, Local, TaskInfo, local, panic};

/// Behind a lock so that another thread can list the tasks of a loop that is stuck.
#[derive(Default)]
pub(super) struct Roster {
    pub(super) parked: Slab<(Waker, TaskInfo)>,
    /// The foreground tasks that teardown dropped unfinished.
    cut: Vec<TaskInfo>,
}

/// Travels inside a task, and keeps its loop's books as the task starts, waits and ends.
pub(crate) struct Ticket {
    pub(crate) info: TaskInfo,
    loop_id: usize,
    stage: Stage,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Counted against the limit on pending tasks.
    Pending,
    Unlisted,
    Listed(u32),
}

impl Ticket {
    #[inline]
    pub(super) fn new(info: TaskInfo, loop_id: usize, limited: bool) -> Self {
        Self {
            info,
            loop_id,
            stage: if limited {
                Stage::Pending
            } else {
                Stage::Unlisted
            },
        }
    }

    #[inline]
    pub(crate) fn start_poll(&mut self) {
        if self.stage == Stage::Pending {
            self.stage = Stage::Unlisted;
            self.on_own_loop(|local| local.shared().counters.pending.decrement());
        }
    }

    #[inline]
    pub(crate) fn park(&mut self, waker: &Waker) {
        if self.stage == Stage::Unlisted {
            self.enlist(waker);
        }
    }

    fn enlist(&mut self, waker: &Waker) {
        let entry = (waker.clone(), self.info.clone());
        if let Some(slot) = local::with(|local| lock(&local.shared().roster).parked.insert(entry)) {
            self.stage = Stage::Listed(slot as u32);
        }
    }

    /// Notes that the task is about to be dropped unfinished.
    pub(crate) fn interrupt(&self) {
        self.on_own_loop(|local| {
            if local.tearing_down.get() && !self.info.is_background() {
                lock(&local.shared().roster).cut.push(self.info.clone());
            }
        });
    }

    /// Notes that the task's future has been dropped.
    #[inline]
    pub(crate) fn end(&self) {
        self.on_own_loop(|local| {
            if let Stage::Listed(slot) = self.stage {
                let _dropped_after_the_lock =
                    lock(&local.shared().roster).parked.remove(slot as usize);
            }
            local
                .shared()
                .counters
                .tasks(self.info.is_background())
                .ended
                .add(1);
        });
    }

    /// A task that was refused at the last moment is dropped elsewhere, and was never counted.
    #[inline]
    fn on_own_loop(&self, code: impl FnOnce(&Local)) {
        if local::current_id() == self.loop_id {
            local::with(code);
        }
    }
}

impl Local {
    /// Wakes every task that waits.
    pub(crate) fn wake_all_tasks(&self) {
        let roster = lock(&self.shared().roster);
        let wakers: Vec<Waker> = roster
            .parked
            .iter()
            .map(|(_, (waker, _))| waker.clone())
            .collect();
        drop(roster);
        wakers.into_iter().for_each(panic::wake);
    }
}

impl EventLoop {
    /// The live tasks that have waited for something at least once.
    pub(crate) fn listed_tasks(&self) -> Vec<TaskInfo> {
        lock(&self.shared.roster)
            .parked
            .iter()
            .map(|(_, (_, info))| info.clone())
            .collect()
    }

    pub(crate) fn take_cut_tasks(&self) -> Vec<TaskInfo> {
        std::mem::take(&mut lock(&self.shared.roster).cut)
    }
}
