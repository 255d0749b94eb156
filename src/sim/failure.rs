//! What a user is told when a run goes wrong.

use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::event_loop::running_loops;
use crate::sys::SelectorHandle;
use crate::sys::sim_backend::{Halt, World};

const EVENTS_SHOWN: usize = 40;
const TASKS_SHOWN: usize = 20;

/// Why a simulation has failed. `Display` and `Debug` both give the whole report: the seed, the cause
/// and the last events, each with its virtual time, host and thread.
#[derive(Clone)]
pub struct Failure {
    seed: u64,
    kind: FailureKind,
    at: Duration,
    cause: String,
    events: Vec<String>,
    /// Whether a runner has found it, which can be told to run this seed alone.
    pub(super) can_replay: bool,
}

/// What kind of [`Failure`] it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureKind {
    /// A host or the script has panicked.
    Panic,
    /// A host's `main` or the script has returned an error.
    Error,
    /// Everything waits, and no timer or packet is left.
    Deadlock,
    /// The [time limit](super::Simulation::set_time_limit) has come.
    TimeLimit,
    /// A thread has kept all others from running for [too long](super::Simulation::set_patience).
    Blocked,
    /// [Two runs](super::check_determinism) of one seed have differed.
    Nondeterminism,
}

impl Failure {
    pub(super) fn new(seed: u64, world: &World, kind: FailureKind, cause: String) -> Self {
        let medium = &world.lock().network.medium;
        let failure = Self {
            seed,
            kind,
            at: medium.now,
            cause,
            events: Vec::new(),
            can_replay: false,
        };
        failure.after(medium.trace.events.iter())
    }

    /// Shows the last of `events` in place of its own.
    pub(super) fn after<'a>(mut self, events: impl DoubleEndedIterator<Item = &'a String>) -> Self {
        self.events = events.rev().take(EVENTS_SHOWN).cloned().collect();
        self.events.reverse();
        self
    }

    pub(super) fn of_halt(seed: u64, world: &World, halt: Halt) -> Self {
        let (kind, cause) = match halt {
            Halt::Panic(cause) => (FailureKind::Panic, cause),
            Halt::Error(cause) => (FailureKind::Error, cause),
            Halt::Blocked(cause) => {
                let advice = "Only one thread runs at a time, so it cannot wait on a real lock, channel or \
                    thread for another. If it is only slow, call `set_patience`.";
                (FailureKind::Blocked, format!("{cause}. {advice}"))
            }
            Halt::Deadlock => {
                let cause = "deadlock: everything waits, and no timer or packet is left";
                (
                    FailureKind::Deadlock,
                    format!("{cause}{}", waiting_tasks(world)),
                )
            }
            Halt::TimeLimit(limit) => {
                let cause =
                    format!("it would still run after {limit:?}, which `set_time_limit` can raise");
                (FailureKind::TimeLimit, cause + &waiting_tasks(world))
            }
        };
        Self::new(seed, world, kind, cause)
    }

    /// The seed of the run.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }
}

/// A line for each task of each running process.
fn waiting_tasks(world: &World) -> String {
    let mut text = String::new();
    for event_loop in running_loops() {
        let SelectorHandle::Sim(handle) = &event_loop.shared.selector else {
            continue;
        };
        let Some(is_paused) = world
            .lock()
            .scheduler
            .life_of(&handle.process)
            .map(|it| it.is_paused)
        else {
            continue;
        };
        let (host, name) = (&handle.process.name, event_loop.name());
        let note = if is_paused { " (paused)" } else { "" };
        let tasks = event_loop.shared.tasks.listed();
        for task in tasks.iter().take(TASKS_SHOWN) {
            text += &format!("\n  {host}/{name}{note}: {task}");
        }
        if tasks.len() > TASKS_SHOWN {
            text += &format!("\n  {host}/{name}: and {} more", tasks.len() - TASKS_SHOWN);
        }
    }
    text
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed, at, cause, ..
        } = self;
        write!(
            f,
            "seed {seed} failed at {:.6}s: {cause}\nThe last events:",
            at.as_secs_f64()
        )?;
        (self.events.iter()).try_for_each(|event| write!(f, "\n{event}"))?;
        if self.can_replay {
            write!(f, "\nRun it again with LOOPGROUP_SEED={seed}.")?;
        }
        Ok(())
    }
}

/// `unwrap` and `main` print an error with `Debug`, so this too is the report.
impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Error for Failure {}
