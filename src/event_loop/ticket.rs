//! The record of a loop's live tasks, which async-task does not keep.
//!
//! A task that has not been polled sits in a queue, where teardown finds it. Only a task that
//! returns `Pending` can be out of the loop's sight, so only then is it entered in the roster.

use std::task::Waker;

use slab::Slab;

use super::runnable::{self, Order};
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
///
/// It is kept small: a task of up to 120 bytes takes the allocator's fastest path.
pub(crate) struct Ticket {
    pub(crate) info: TaskInfo,
    stage: Stage,
    /// Its place in the roster, once it is listed.
    slot: u32,
    /// Whether a watchdog wants to know of each poll.
    watched: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Counted against the limit on pending tasks.
    Pending,
    Unlisted,
    Listed,
    /// The loop will never run it, so it is in none of the books.
    Disowned,
}

impl Ticket {
    #[inline(always)]
    pub(super) fn new(info: TaskInfo, limited: bool, watched: bool) -> Self {
        Self {
            info,
            stage: if limited {
                Stage::Pending
            } else {
                Stage::Unlisted
            },
            slot: 0,
            watched,
        }
    }

    /// Returns whether the task's future is to be polled, rather than dropped unfinished.
    #[inline]
    pub(crate) fn start_poll(&mut self) -> bool {
        let order = runnable::take_order();
        if order != Order::Poll || self.stage == Stage::Pending || self.watched {
            self.record_poll(order);
        }
        order == Order::Poll
    }

    fn record_poll(&mut self, order: Order) {
        if order == Order::Disown {
            self.stage = Stage::Disowned;
            return;
        }
        local::with(|local| {
            let shared = local.shared();
            if self.stage == Stage::Pending {
                self.stage = Stage::Unlisted;
                shared.counters.pending.decrement();
            }
            if let Some(probe) = &shared.probe {
                probe.enter(&self.info);
            }
            if local.tearing_down.get() && !self.info.is_background() {
                lock(&shared.roster).cut.push(self.info.clone());
            }
        });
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
            (self.stage, self.slot) = (Stage::Listed, slot as u32);
        }
    }

    /// Notes that the task's future has been dropped.
    #[inline]
    pub(crate) fn end(&self) {
        if self.stage == Stage::Disowned {
            return;
        }
        local::with(|local| {
            let shared = local.shared();
            if self.stage == Stage::Listed {
                let _dropped_after_the_lock =
                    lock(&shared.roster).parked.remove(self.slot as usize);
            }
            shared
                .counters
                .tasks(self.info.is_background())
                .ended
                .add(1);
        });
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
