//! What a shutdown had to leave behind.

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use crate::event_loop::{EventLoop, TaskInfo};

/// Of the tasks that share a name on one loop, a log shows what this many serve.
const MOST_WORKS_SHOWN: usize = 20;

/// How a shutdown went. Its `Display` is written for a log:
///
/// ```text
/// group worker shut down in 15.0s, and left work undone:
///   event loop worker-0:
///     2 × task "connection on 127.0.0.1:7000" spawned at src/main.rs:21:14
///       channel 7 with 127.0.0.1:50412, open for 21.2s: POST /upload
///       channel 9 with 127.0.0.1:50418, open for 16.0s
///   event loop worker-1 is stuck:
///     1 × task that has not waited yet, and cannot be named
/// ```
#[derive(Clone)]
pub struct ShutdownReport {
    name: String,
    elapsed: Duration,
    loops: Vec<LoopReport>,
    tokio_tasks: u64,
    /// After a restart, how many connections have moved and how many have drained.
    restart: Option<(u64, u64)>,
}

impl ShutdownReport {
    pub(crate) fn new(
        name: String,
        elapsed: Duration,
        loops: impl Iterator<Item = LoopReport>,
    ) -> Self {
        let notable =
            |report: &LoopReport| report.stuck || !report.tasks.is_empty() || report.has_failed();
        let mut tokio_tasks = 0;
        let loops = loops.inspect(|report| tokio_tasks += report.tokio_tasks);
        Self {
            name,
            elapsed,
            loops: loops.filter(notable).collect(),
            tokio_tasks,
            restart: None,
        }
    }

    pub(crate) fn after_restart(self, restart: Option<(u64, u64)>) -> Self {
        Self { restart, ..self }
    }

    /// How many connections have moved to the next process. It is `None` unless a restart has ended [`run`](crate::run).
    pub fn moved_connections(&self) -> Option<u64> {
        Some(self.restart?.0)
    }

    /// How many connections a restart has left to close here, cut ones included. It is `None` after any other shutdown.
    pub fn drained_connections(&self) -> Option<u64> {
        Some(self.restart?.1)
    }

    /// Logs the report if anything was dropped.
    pub(crate) fn log(&self) {
        if !self.is_clean() {
            log!(warn, "{self}");
        } else if self.tokio_tasks > 0 {
            log!(info, "{self}");
        }
    }

    pub(crate) fn joined_with(mut self, other: Self) -> Self {
        self.loops.extend(other.loops);
        self.tokio_tasks += other.tokio_tasks;
        self
    }

    /// Whether every task that was waited for ended by itself, and so did tokio's blocking jobs, no clean-up
    /// failed, and no loop was stuck or had died. For tokio's tasks, see [`dropped_tokio_tasks`](Self::dropped_tokio_tasks).
    pub fn is_clean(&self) -> bool {
        self.loops.is_empty()
    }

    /// The time from the call that began the shutdown to this report.
    pub fn elapsed(&self) -> Duration {
        self.elapsed
    }

    /// The tasks that were dropped unfinished, or will be when their stuck loop comes back.
    /// Background tasks are not listed. tokio's blocking jobs that had not ended are, and so are
    /// connections that were reset because their peer took none of their last output.
    pub fn cut_tasks(&self) -> impl Iterator<Item = &TaskInfo> {
        self.loops.iter().flat_map(LoopReport::tasks)
    }

    /// The errors and panics of clean-ups, and of the hooks around [`run`](crate::run)'s drain.
    pub fn failures(&self) -> impl Iterator<Item = &str> {
        (self.loops.iter()).flat_map(|report| report.failures.iter().map(String::as_str))
    }

    /// How many of tokio's tasks were dropped with the loops. Libraries keep tasks that never end, so
    /// these spoil a clean shutdown only if others of them were still ending when the time ran out.
    pub fn dropped_tokio_tasks(&self) -> u64 {
        self.tokio_tasks
    }

    /// The loops that were caught in blocking code. Each ends when that code returns.
    pub fn stuck_loops(&self) -> impl Iterator<Item = &EventLoop> {
        self.loops
            .iter()
            .filter(|report| report.stuck)
            .map(LoopReport::event_loop)
    }

    /// The loops that had tasks cut or a failure, were stuck or had died.
    pub fn loops(&self) -> &[LoopReport] {
        &self.loops
    }
}

impl fmt::Display for ShutdownReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} shut down in {:.1?}", self.name, self.elapsed)?;
        if let Some((moved, drained)) = self.restart {
            write!(f, ", moved {moved} connections, drained {drained}")?;
        }
        if self.tokio_tasks > 0 {
            write!(f, ", dropped {} of tokio's tasks", self.tokio_tasks)?;
        }
        f.write_str(match (self.is_clean(), self.tokio_tasks) {
            (true, 0) => ", and nothing was cut",
            (true, _) => ", and nothing else was cut",
            (false, _) => ", and left work undone:",
        })?;
        self.loops
            .iter()
            .try_for_each(|report| write!(f, "\n{report}"))
    }
}

/// `main` prints its error with `Debug`, so this too is the message.
impl fmt::Debug for ShutdownReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// So that [`run`](crate::run) can return a report that is not clean.
impl std::error::Error for ShutdownReport {}

/// One loop's part of a [`ShutdownReport`] or a [`TaskDump`](crate::TaskDump).
#[derive(Clone, Debug)]
pub struct LoopReport {
    event_loop: EventLoop,
    tasks: Vec<TaskInfo>,
    failures: Vec<String>,
    stuck: bool,
    pub(crate) stuck_in: Option<TaskInfo>,
    /// Live tasks of a stuck loop that only its own thread could name.
    unlisted: u64,
    tokio_tasks: u64,
}

impl LoopReport {
    pub(crate) fn new(event_loop: &EventLoop, tasks: Vec<TaskInfo>) -> Self {
        Self {
            event_loop: event_loop.clone(),
            tasks,
            failures: Vec::new(),
            stuck: false,
            stuck_in: None,
            unlisted: 0,
            tokio_tasks: 0,
        }
    }

    /// Takes what a loop's shutdown has cut so far, and what has failed in it.
    pub(crate) fn of_shutdown(event_loop: &EventLoop, never_started: Vec<TaskInfo>) -> Self {
        let tasks = &event_loop.shared.tasks;
        Self {
            failures: tasks.take_failures(),
            ..Self::new(event_loop, [tasks.take_cut(), never_started].concat()).with_tokio_tasks()
        }
    }

    /// Whether something has gone wrong that more time would not have put right.
    pub(crate) fn has_failed(&self) -> bool {
        !self.failures.is_empty() || self.event_loop.cause_of_death().is_some()
    }

    /// Counts tokio's tasks on the loop: those that live, or that it dropped when it ended.
    pub(crate) fn with_tokio_tasks(mut self) -> Self {
        let tokio = self.event_loop.shared.tokio.read();
        self.tokio_tasks = tokio.live_tasks + tokio.dropped_tasks;
        self
    }

    /// Marks the loop as stuck with `live` tasks, of which `listed` are known.
    pub(crate) fn stuck(mut self, listed: Vec<TaskInfo>, live: u64) -> Self {
        let shared = &self.event_loop.shared;
        let running = (shared.poll_tracker.as_ref()).and_then(|tracker| tracker.sample().1);
        self.stuck = true;
        self.stuck_in = running.map(|task| shared.tasks.describe_running(task));
        self.unlisted = live.saturating_sub(listed.len() as u64);
        self.tasks.extend(listed);
        self
    }

    /// The loop.
    pub fn event_loop(&self) -> &EventLoop {
        &self.event_loop
    }

    /// Its tasks. Of a stuck loop's, only those that have waited at least once can be listed.
    pub fn tasks(&self) -> &[TaskInfo] {
        &self.tasks
    }

    /// Whether the loop failed to answer in time.
    pub fn is_stuck(&self) -> bool {
        self.stuck
    }

    /// The task that the loop is stuck in. Only a group with a
    /// [watchdog](crate::GroupBuilder::stall_threshold) keeps track of that. A dump names it only
    /// if one poll lasted for the whole of its wait.
    pub fn stuck_in(&self) -> Option<&TaskInfo> {
        self.stuck_in.as_ref()
    }
}

impl fmt::Display for LoopReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "  event loop {}", self.event_loop.name())?;
        match (self.event_loop.cause_of_death(), &self.stuck_in) {
            (Some(cause), _) => write!(f, " died: {cause}")?,
            (None, Some(task)) => write!(f, " is stuck in {task}")?,
            (None, None) if self.stuck => write!(f, " is stuck")?,
            (None, None) => {}
        }
        if self.tasks.len() + self.failures.len() > 0 || self.unlisted + self.tokio_tasks > 0 {
            f.write_str(":")?;
        }

        for failure in &self.failures {
            write!(f, "\n    {failure}")?;
        }
        let mut alike = BTreeMap::<String, Vec<&TaskInfo>>::new();
        for task in &self.tasks {
            let name = task.clone().doing(None).to_string();
            alike.entry(name).or_default().push(task);
        }
        for (name, tasks) in alike {
            write!(f, "\n    {} × {name}", tasks.len())?;
            let mut works: Vec<_> = tasks.iter().filter_map(|task| task.work()).collect();
            // Those that have a request in hand say the most.
            works.sort_by_key(|work| !work.contains(": "));
            for work in works.iter().take(MOST_WORKS_SHOWN) {
                write!(f, "\n      {work}")?;
            }
            if let more @ 1.. = works.len().saturating_sub(MOST_WORKS_SHOWN) {
                write!(f, "\n      and {more} more")?;
            }
        }
        if self.tokio_tasks > 0 {
            write!(f, "\n    {} × task of tokio's", self.tokio_tasks)?;
        }
        if let count @ 1.. = self.unlisted {
            write!(
                f,
                "\n    {count} × task that has not waited yet, and cannot be named"
            )?;
        }
        Ok(())
    }
}
