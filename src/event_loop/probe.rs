//! Lets a watchdog on another thread see which task a loop is polling.

use std::thread::Thread;

use super::TaskInfo;
use super::sync::{Mutex, lock};

#[derive(Default)]
pub(crate) struct Probe(Mutex<Watched>);

#[derive(Default)]
struct Watched {
    polls: u64,
    running: Option<TaskInfo>,
    /// A watchdog that has parked until the next poll.
    sleeper: Option<Thread>,
}

impl Probe {
    pub(super) fn enter(&self, task: &TaskInfo) {
        let mut watched = lock(&self.0);
        watched.polls += 1;
        watched.running = Some(task.clone());
        if let Some(watchdog) = watched.sleeper.take() {
            watchdog.unpark();
        }
    }

    pub(super) fn leave(&self) {
        lock(&self.0).running = None;
    }

    /// The number of the latest poll, and its task if that poll has not returned.
    pub(crate) fn sample(&self) -> (u64, Option<TaskInfo>) {
        let watched = lock(&self.0);
        (watched.polls, watched.running.clone())
    }

    /// Unparks the calling thread as soon as the latest poll is no longer number `polls`.
    pub(crate) fn unpark_after(&self, polls: u64) {
        let mut watched = lock(&self.0);
        if watched.polls == polls {
            watched.sleeper = Some(std::thread::current());
        } else {
            std::thread::current().unpark();
        }
    }
}
