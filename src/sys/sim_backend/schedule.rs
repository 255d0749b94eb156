//! Who gets the baton next, and when the clock jumps.

use std::collections::BTreeMap;
use std::sync::{Arc, Condvar, PoisonError};
use std::time::Duration;

use super::medium::HostId;
use super::network::Network;
use super::notifier::Notifier;
use super::process::Process;
use crate::sync::{Mutex, lock};

/// A timer that is this far off stands for "never".
const NEVER: Duration = Duration::from_secs(1000 * 365 * 24 * 3600);

/// Where a real thread waits for the baton.
#[derive(Default)]
pub(super) struct Gate(Mutex<bool>, Condvar);

impl Gate {
    pub(super) fn open(&self) {
        *lock(&self.0) = true;
        self.1.notify_one();
    }

    pub(super) fn pass(&self) {
        let opened = self.1.wait_while(lock(&self.0), |is_open| !*is_open);
        *opened.unwrap_or_else(PoisonError::into_inner) = false;
    }

    /// Returns whether it opened within `limit` of real time.
    pub(super) fn pass_within(&self, limit: Duration) -> bool {
        let waited = (self.1).wait_timeout_while(lock(&self.0), limit, |is_open| !*is_open);
        std::mem::take(&mut waited.unwrap_or_else(PoisonError::into_inner).0)
    }
}

pub(super) type ThreadNumber = u64;

pub(super) struct ScheduledThread {
    pub(super) host: HostId,
    /// Its host's name and its own.
    pub(super) name: Arc<str>,
    pub(super) gate: Arc<Gate>,
    /// The thread can run once this is notified, or once the time is `wakes_at`.
    pub(super) notifier: Arc<Notifier>,
    pub(super) wakes_at: Duration,
}

#[derive(Default)]
pub(crate) struct HostState {
    pub(crate) process: Option<Arc<Process>>,
    pub(crate) is_paused: bool,
    /// Whether the last process ended because its `main` returned.
    pub(crate) has_returned: bool,
    /// Whether `main` has begun in any process.
    pub(crate) has_begun: bool,
}

/// When the baton goes back to the script.
#[derive(Clone, Copy)]
pub(crate) enum Goal {
    Time(Duration),
    Exit(HostId),
    AllExits,
}

/// Why a simulation cannot go on.
#[derive(Clone)]
pub(crate) struct Halt(pub(crate) FailureKind, pub(crate) String);

/// What kind of [`Failure`](crate::sim::Failure) it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum FailureKind {
    /// A host or the script has panicked.
    Panic,
    /// A host's `main` or the script has returned an error.
    Error,
    /// A process that was to [exit](crate::sim::Simulation::run_until_exit) has crashed or been killed.
    Killed,
    /// Everything waits, and no timer or packet is left.
    Deadlock,
    /// The [time limit](crate::sim::Simulation::set_time_limit) has come.
    TimeLimit,
    /// A thread has kept all others from running for [too long](crate::sim::Simulation::set_blocking_limit).
    Blocked,
    /// [Two runs](crate::sim::check_determinism) of one seed have differed.
    Nondeterminism,
}

pub(crate) struct Scheduler {
    pub(crate) hosts: Vec<HostState>,
    pub(crate) time_limit: Duration,
    pub(crate) halt: Option<Halt>,
    pub(super) goal: Goal,
    /// The threads of processes that have not ended.
    pub(super) threads: BTreeMap<ThreadNumber, ScheduledThread>,
    /// Only `choose` uses it. It is kept for its allocation.
    runnable: Vec<ThreadNumber>,
}

impl Scheduler {
    pub(super) fn new() -> Self {
        Self {
            hosts: Vec::new(),
            time_limit: Duration::from_secs(3600),
            halt: None,
            goal: Goal::AllExits,
            threads: BTreeMap::new(),
            runnable: Vec::new(),
        }
    }

    /// Lets time pass until a thread can run, and draws one of those that can. `None` is the script.
    pub(super) fn choose(&mut self, network: &mut Network) -> Option<ThreadNumber> {
        loop {
            network.deliver_due();
            let medium = &mut network.medium;
            if self.halt.is_some() || self.has_met_goal(medium.now) {
                return None;
            }
            self.runnable.clear();
            let mut next = medium.next_arrival().unwrap_or(NEVER);
            for (number, thread) in &self.threads {
                if self.hosts[thread.host].is_paused {
                    continue;
                }
                if thread.notifier.is_notified() || thread.wakes_at <= medium.now {
                    self.runnable.push(*number);
                    next = medium.now;
                }
                next = next.min(thread.wakes_at.max(medium.now));
            }
            medium.now = match self.goal {
                Goal::Time(goal) => next.min(NEVER).min(goal),
                _ if next < NEVER && next <= self.time_limit => next,
                _ if next < NEVER => {
                    let limit = self.time_limit;
                    let cause = format!(
                        "it would still run after {limit:?}, which `set_time_limit` can raise"
                    );
                    self.halt = Some(Halt(FailureKind::TimeLimit, cause));
                    return None;
                }
                _ => {
                    let cause = "deadlock: everything waits, and no timer or packet is left";
                    self.halt = Some(Halt(FailureKind::Deadlock, cause.into()));
                    return None;
                }
            };
            if !self.runnable.is_empty() {
                return Some(self.runnable[medium.random.below(self.runnable.len())]);
            }
        }
    }

    /// The state of the host of `process`, unless that has ended.
    pub(crate) fn host_running(&self, process: &Arc<Process>) -> Option<&HostState> {
        let host = self.hosts.get(process.host)?;
        Arc::ptr_eq(host.process.as_ref()?, process).then_some(host)
    }

    fn has_met_goal(&self, now: Duration) -> bool {
        match self.goal {
            Goal::Time(goal) => goal.min(NEVER) <= now,
            Goal::Exit(host) => self.hosts[host].process.is_none(),
            Goal::AllExits => self.hosts.iter().all(|host| host.process.is_none()),
        }
    }
}
