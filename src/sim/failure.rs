//! What a user is told when a run goes wrong.

use std::collections::VecDeque;
use std::error::Error;
use std::fmt;
use std::time::Duration;

use crate::event_loop::EventLoop;
use crate::event_loop::directory::DIRECTORY;
use crate::sys::SelectorHandle;
use crate::sys::sim_backend::{FailureKind, Halt, World, ip_of};

const EVENTS_SHOWN: usize = 40;
const HOSTS_SHOWN: usize = 20;
const TASKS_SHOWN: usize = 20;

/// Why a simulation has failed. `Display` and `Debug` both give the whole report: the seed, the cause,
/// the hosts' addresses, the latest faults and [notes](super::note), and the last 40 events, each with its
/// virtual time, host and thread.
#[derive(Clone)]
pub struct Failure {
    seed: u64,
    kind: FailureKind,
    /// When the run failed. It is `None` for two runs that differ.
    at: Option<Duration>,
    cause: String,
    hosts: Box<str>,
    /// The faults and notes from before the events that are shown.
    landmarks: Box<[String]>,
    events: Box<[String]>,
    /// Whether a runner has found it, which can be told to run this seed alone.
    can_replay: bool,
}

impl Failure {
    pub(super) fn new(world: &World, kind: FailureKind, cause: String) -> Self {
        let medium = &world.lock().network.medium;
        let (trace, shown) = (&medium.trace, medium.hosts.iter().take(HOSTS_SHOWN));
        let hosts = (shown.enumerate()).map(|(host, it)| format!("{} is {}", it.name, ip_of(host)));
        Self {
            seed: world.seed,
            kind,
            at: Some(medium.now),
            cause,
            hosts: Vec::from_iter(hosts).join(", ").into(),
            landmarks: older_landmarks(&trace.landmarks, trace.count),
            events: trace.events().into(),
            can_replay: false,
        }
    }

    /// Two runs have differed after the events that are `alike`.
    pub(super) fn of_difference(world: &World, cause: String, alike: &[String]) -> Self {
        let landmarks = older_landmarks(&world.lock().network.medium.trace.landmarks, alike.len());
        Self {
            at: None,
            landmarks,
            events: alike.into(),
            ..Self::new(world, FailureKind::Nondeterminism, cause)
        }
    }

    pub(super) fn of_halt(world: &World, Halt(kind, mut cause): Halt) -> Self {
        if matches!(kind, FailureKind::Deadlock | FailureKind::TimeLimit) {
            cause += &waiting_tasks(world);
        }
        Self::new(world, kind, cause)
    }

    pub(super) fn replayable(mut self) -> Self {
        self.can_replay = true;
        self
    }

    /// The seed of the run.
    pub fn seed(&self) -> u64 {
        self.seed
    }

    /// What kind of failure it is.
    pub fn kind(&self) -> FailureKind {
        self.kind
    }

    /// The last 1,000 events or more, oldest first. Their wording may change.
    pub fn events(&self) -> &[String] {
        &self.events
    }
}

/// The faults and notes that are older than the events which a report shows. There have been `count` events.
fn older_landmarks(landmarks: &VecDeque<(usize, String)>, count: usize) -> Box<[String]> {
    let older = landmarks
        .iter()
        .filter(|(number, _)| number + EVENTS_SHOWN < count);
    older.map(|(_, event)| event.clone()).collect()
}

/// A line for each task of each running process.
fn waiting_tasks(world: &World) -> String {
    let mut text = String::new();
    let mut loops = Vec::from_iter(DIRECTORY.iter().flat_map(|shard| shard.read().clone()));
    loops.sort_by_key(EventLoop::id);
    for event_loop in loops {
        let SelectorHandle::Sim(handle) = &event_loop.shared.selector else {
            continue;
        };
        let is_paused = match world.lock().scheduler.host_running(&handle.process) {
            Some(host) => host.is_paused,
            None => continue,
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
        let seed = self.seed;
        write!(f, "seed {seed} failed")?;
        if let Some(at) = self.at {
            write!(f, " at {:.6}s", at.as_secs_f64())?;
        }
        write!(f, ": {}\nThe hosts: {}", self.cause, self.hosts)?;
        let last = &self.events[self.events.len().saturating_sub(EVENTS_SHOWN)..];
        for (heading, events) in [
            ("Earlier faults and notes", &self.landmarks[..]),
            ("The last events", last),
        ] {
            if !events.is_empty() {
                write!(f, "\n{heading}:\n{}", events.join("\n"))?;
            }
        }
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
