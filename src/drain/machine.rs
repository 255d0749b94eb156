//! The steps of a drain, and when each ends. It is handed the time, and does no I/O.
//!
//! | Step | Waits for | Has |
//! | --- | --- | --- |
//! | Connections | Listeners and handlers | The timeout |
//! | Handlers' tasks | What those have spawned | Up to a fifth of it |
//! | Tasks | All other tasks, and tokio's while they seem to have work | What is left of it, and at least a fifth |
//! | Settling | What was cut to be dropped, and tokio's tasks that use blocking jobs | Up to a fifth |
//! | Clean-ups | Each in turn | What is left, and at least their own time |
//! | Stop | The loops to end | What is left |

use std::time::{Duration, Instant};

use crate::event_loop::Cut;
use crate::event_loop::clock::after;

/// How often the loops are read. The end of the work is signalled, not polled for.
const TICK: Duration = Duration::from_millis(25);
/// A loop that is awake and has got nothing done for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// The longest wait, past the deadline, for loops that are slowly dropping what was cut.
const LONGEST_STOP: Duration = Duration::from_secs(2);
/// Nothing tells a user's task of tokio's from a library's, such as a pool's, which never ends. So they
/// are waited for until none has run for this long.
const QUIET_FOR_TOKIO: Duration = Duration::from_secs(1);
/// Tasks of tokio's that run for this long, with none ending, are taken for jobs that tick for ever.
const LONGEST_FOR_TOKIO: Duration = Duration::from_secs(3);
/// A paced drain tells its connections in this many batches.
const PACED_BATCHES: usize = 256;

/// `GroupBuilder` explains these.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DrainTimes {
    pub(crate) pace: Duration,
    pub(crate) timeout: Duration,
    pub(crate) quiet_period: Duration,
    pub(crate) clean_ups: Duration,
}

/// All the steps fit in the 30 s that Kubernetes allows by default.
impl Default for DrainTimes {
    fn default() -> Self {
        Self {
            pace: Duration::ZERO,
            timeout: Duration::from_secs(15),
            quiet_period: Duration::ZERO,
            clean_ups: Duration::from_secs(5),
        }
    }
}

impl DrainTimes {
    /// The time that a caller who names none gives the connections.
    pub(crate) fn total(&self) -> Duration {
        self.pace.saturating_add(self.timeout)
    }

    pub(crate) fn fifth(&self) -> Duration {
        self.timeout / 5
    }

    pub(super) fn batches(&self) -> usize {
        if self.pace.is_zero() {
            1
        } else {
            PACED_BATCHES
        }
    }

    /// The pace shrinks with a shorter total, so that the last connection still has time to finish.
    fn within(self, total: Duration) -> Self {
        let pace = match total < self.total() {
            true => total.mul_f64(self.pace.div_duration_f64(self.total()).min(0.999)),
            false => self.pace,
        };
        let timeout = total - pace;
        Self {
            pace,
            timeout,
            ..self
        }
    }
}

pub(super) struct DrainMachine {
    times: DrainTimes,
    /// `None` until the drain begins.
    progress: Option<DrainProgress>,
    /// For each loop, its latest `progress` and when it last showed a sign of life.
    loops: Vec<(u64, Instant)>,
}

struct DrainProgress {
    began: Instant,
    step: DrainStep,
    /// When the step was entered.
    since: Instant,
    /// A step that is owed a least time moves it later.
    deadline: Instant,
}

#[derive(Clone, Copy)]
enum DrainStep {
    Connections {
        told: usize,
        is_hurried: bool,
    },
    HandlersTasks,
    Tasks {
        quiet: Option<QuietSpell>,
    },
    Settling,
    /// When the latest clean-up has had its share, and the next starts anyway.
    CleanUps {
        share_ends: Instant,
    },
    Stop,
    Done,
}

/// A time in which none of our tasks has lived, and none of tokio's has ended.
#[derive(Clone, Copy)]
struct QuietSpell {
    since: Instant,
    /// The readings at its start.
    idle: u64,
    tokio_tasks: u64,
    /// Whether the end of a task of tokio's has started it.
    follows_tokio: bool,
    /// The latest reading of tokio's busy time, and when that last changed.
    tokio_ran: (Duration, Instant),
}

impl QuietSpell {
    fn renewed(earlier: Option<Self>, now: Instant, idle: u64, work: &WorkReading) -> Self {
        let ran_now = (work.tokio_busy_time, now);
        match earlier.filter(|earlier| earlier.idle == idle) {
            Some(earlier) if earlier.tokio_tasks <= work.tokio_tasks => {
                let has_run = earlier.tokio_ran.0 != work.tokio_busy_time;
                let tokio_ran = if has_run { ran_now } else { earlier.tokio_ran };
                Self {
                    tokio_ran,
                    ..earlier
                }
            }
            earlier => Self {
                since: now,
                idle,
                tokio_tasks: work.tokio_tasks,
                follows_tokio: earlier.is_some(),
                tokio_ran: ran_now,
            },
        }
    }

    /// When the drain stops waiting for the tasks that tokio still has.
    fn end_for_tokio(&self, times: &DrainTimes) -> Instant {
        let latest = after(self.since, LONGEST_FOR_TOKIO.min(times.fifth()));
        latest.min(after(self.tokio_ran.1, QUIET_FOR_TOKIO))
    }
}

/// The state of the work at one moment.
pub(super) struct WorkReading {
    /// Whether a listener is open, or a handler is running.
    pub(super) has_connections: bool,
    pub(super) has_handlers_tasks: bool,
    /// How many clean-ups have not been started.
    pub(super) clean_ups: usize,
    /// Whether something, such as a shutdown hook, may yet bring tasks.
    pub(super) more_to_come: bool,
    /// If no task is left, a number that changes whenever a new one arrives.
    pub(super) idle: Option<u64>,
    pub(super) tokio_tasks: u64,
    /// It grows whenever a task of tokio's runs.
    pub(super) tokio_busy_time: Duration,
    /// Whether tokio has both tasks and blocking jobs, so that a task may be writing a file.
    pub(super) is_tokio_saving: bool,
    pub(super) loops: Vec<LoopReading>,
}

#[derive(Clone, Copy)]
pub(super) struct LoopReading {
    /// Whether nothing on this loop is waited for any more.
    pub(super) finished: bool,
    pub(super) asleep: bool,
    /// A number that changes whenever the loop gets on with anything.
    pub(super) progress: u64,
}

/// After any but the first and the last, step again at once.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DrainAction {
    /// Step again by then, or sooner if the reading may have changed.
    WaitUntil(Instant),
    /// Tell the connections of the first so many batches.
    TellBatches(usize),
    /// Give up the peers that from now on take nothing for this long.
    Hurry(Duration),
    TellTasks,
    Cut(Cut),
    /// The time is up while tokio's tasks are still ending, so report that their work is lost.
    GiveUpOnTokio,
    /// Start one clean-up.
    CleanUp,
    /// Have the loops drop all that is left.
    Stop,
    /// Publish the report. The drain took this long.
    Report(Duration),
    Nothing,
}

impl DrainMachine {
    pub(super) fn new(times: DrainTimes) -> Self {
        Self {
            times,
            progress: None,
            loops: Vec::new(),
        }
    }

    /// Begins the drain, or brings its deadline forward. With no time at all it skips every step.
    pub(super) fn begin(&mut self, now: Instant, total: Duration) {
        let (asked, times) = (after(now, total), self.times.within(total));
        match &mut self.progress {
            Some(progress) if progress.deadline <= asked && !total.is_zero() => return,
            Some(progress) => progress.deadline = asked.min(progress.deadline),
            None => {
                let (told, is_hurried) = (0, false);
                self.progress = Some(DrainProgress {
                    began: now,
                    step: DrainStep::Connections { told, is_hurried },
                    since: now,
                    deadline: asked,
                });
            }
        }
        self.times = times;
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        Some(self.progress.as_ref()?.deadline)
    }

    pub(super) fn step(&mut self, now: Instant, reading: &WorkReading) -> DrainAction {
        self.note_progress(now, &reading.loops);
        let Some(progress) = &mut self.progress else {
            return DrainAction::Nothing;
        };
        let action = match progress.step {
            DrainStep::Done => DrainAction::Nothing,
            DrainStep::Stop if progress.waits_for_loops(now, reading, &self.loops) => {
                DrainAction::WaitUntil(now + TICK)
            }
            DrainStep::Stop => {
                progress.step = DrainStep::Done;
                DrainAction::Report(now - progress.began)
            }
            _ if self.times.total().is_zero() => progress.stop(now),
            _ => progress.advance(now, &self.times, reading),
        };
        match action {
            DrainAction::WaitUntil(at) => DrainAction::WaitUntil(at.min(now + TICK)),
            action => action,
        }
    }

    fn note_progress(&mut self, now: Instant, loops: &[LoopReading]) {
        self.loops.resize(loops.len(), (0, now));
        for (known, reading) in self.loops.iter_mut().zip(loops) {
            if reading.asleep || reading.progress != known.0 {
                *known = (reading.progress, now);
            }
        }
    }
}

impl DrainProgress {
    fn advance(&mut self, now: Instant, times: &DrainTimes, work: &WorkReading) -> DrainAction {
        let idle = work.idle.filter(|_| !work.more_to_come);
        // A step that cuts nothing when it ends may run a little past the deadline.
        let soft_end =
            after(self.since, times.fifth()).min(after(self.deadline, times.fifth() / 10));
        match &mut self.step {
            DrainStep::Connections { .. } if !work.has_connections || self.deadline <= now => {
                self.enter(now, DrainStep::HandlersTasks);
                match work.has_connections {
                    true => DrainAction::Cut(Cut::Connections),
                    false => DrainAction::TellBatches(usize::MAX),
                }
            }
            DrainStep::Connections { told, is_hurried } => {
                let batch_at = |batch: usize| {
                    after(self.began, times.pace / PACED_BATCHES as u32 * batch as u32)
                };
                let due = (*told..PACED_BATCHES).find(|batch| batch_at(*batch) > now);
                let due = due.unwrap_or(PACED_BATCHES);
                let time_left = self.deadline - now;
                if std::mem::replace(told, due) < due {
                    DrainAction::TellBatches(due)
                } else if !*is_hurried && time_left <= times.fifth() {
                    *is_hurried = true;
                    DrainAction::Hurry(time_left / 2)
                } else if due < PACED_BATCHES {
                    DrainAction::WaitUntil(self.deadline.min(batch_at(due)))
                } else {
                    DrainAction::WaitUntil(self.deadline)
                }
            }
            DrainStep::HandlersTasks if work.has_handlers_tasks && now < soft_end => {
                DrainAction::WaitUntil(soft_end)
            }
            DrainStep::HandlersTasks => {
                self.enter(now, DrainStep::Tasks { quiet: None });
                self.deadline = self.deadline.max(after(now, times.fifth()));
                DrainAction::TellTasks
            }
            DrainStep::Tasks { quiet } => {
                *quiet = idle.map(|idle| QuietSpell::renewed(*quiet, now, idle, work));
                let for_tokio = |it: QuietSpell| match work.tokio_tasks {
                    0 => it.since,
                    _ => it.end_for_tokio(times),
                };
                let enough = quiet.map(|it| after(it.since, times.quiet_period).max(for_tokio(it)));
                let end = enough.map_or(self.deadline, |enough| enough.min(self.deadline));
                if now < end {
                    return DrainAction::WaitUntil(end);
                }
                let is_tokio_at_work =
                    quiet.is_some_and(|it| it.follows_tokio && now < for_tokio(it));
                self.enter(now, DrainStep::Settling);
                match (idle, work.clean_ups) {
                    _ if is_tokio_at_work => DrainAction::GiveUpOnTokio,
                    (Some(_), _) => self.advance(now, times, work),
                    (None, 0) => self.stop(now),
                    (None, _) => DrainAction::Cut(Cut::Tasks),
                }
            }
            DrainStep::Settling if (idle.is_none() || work.is_tokio_saving) && now < soft_end => {
                DrainAction::WaitUntil(soft_end)
            }
            DrainStep::Settling if work.clean_ups == 0 => self.stop(now),
            DrainStep::Settling => {
                self.deadline = self.deadline.max(after(now, times.clean_ups));
                self.start_clean_up(now, work)
            }
            DrainStep::CleanUps { share_ends } => {
                let share_ends = self.deadline.min(*share_ends);
                if idle.is_none() && now < share_ends {
                    DrainAction::WaitUntil(share_ends)
                } else if work.clean_ups > 0 && now < self.deadline {
                    self.start_clean_up(now, work)
                } else {
                    self.stop(now)
                }
            }
            DrainStep::Stop | DrainStep::Done => unreachable!("`step` takes these itself"),
        }
    }

    fn enter(&mut self, now: Instant, step: DrainStep) {
        (self.step, self.since) = (step, now);
    }

    /// One that hangs holds up the next only for its share of the time.
    fn start_clean_up(&mut self, now: Instant, work: &WorkReading) -> DrainAction {
        let share_ends = now + (self.deadline - now) / work.clean_ups as u32;
        self.enter(now, DrainStep::CleanUps { share_ends });
        DrainAction::CleanUp
    }

    fn stop(&mut self, now: Instant) -> DrainAction {
        self.enter(now, DrainStep::Stop);
        DrainAction::Stop
    }

    /// Until the deadline, a slow destructor or stop hook has a right to its time.
    fn waits_for_loops(&self, now: Instant, work: &WorkReading, lives: &[(u64, Instant)]) -> bool {
        let (in_time, since_stop) = (now < self.deadline, now - self.since);
        let at_work = |(event_loop, (_, alive_at)): (&LoopReading, &(u64, Instant))| {
            !event_loop.finished && (in_time || now - *alive_at < STUCK_AFTER)
        };
        let listener_closing = work.more_to_come && since_stop < STUCK_AFTER;
        (in_time || now - self.since.max(self.deadline) < LONGEST_STOP)
            && (listener_closing || work.loops.iter().zip(lives).any(at_work))
    }
}

#[cfg(test)]
mod tests;
