//! When a drain cuts, and when it is over. It is handed the time, and does no I/O.

use std::time::{Duration, Instant};

use crate::event_loop::clock::after;

/// How often the loops are read. The end of the work is signalled, not polled for.
const TICK: Duration = Duration::from_millis(25);
/// A loop that is awake and has got nothing done for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// The longest wait, past the deadline, for loops that are slowly dropping what was cut.
const LONGEST_CUT: Duration = Duration::from_secs(2);

pub(super) struct DrainMachine {
    phase: DrainPhase,
    quiet_period: Duration,
    /// For each loop, its latest `progress` and when it last showed a sign of life.
    loops: Vec<(u64, Instant)>,
}

#[derive(Clone, Copy)]
enum DrainPhase {
    Running,
    Draining {
        began: Instant,
        deadline: Instant,
        /// While no work is left: the first `idle` reading, and when the quiet period ends.
        quiet: Option<(u64, Instant)>,
    },
    Cut {
        began: Instant,
        deadline: Instant,
        at: Instant,
    },
    Done,
}

/// The state of the work at one moment.
pub(super) struct WorkReading {
    /// Whether a clean-up waits for the other work to end.
    pub(super) has_clean_up: bool,
    /// Whether something, such as a listener, may yet bring work.
    pub(super) more_to_come: bool,
    /// If no work is left, a number that changes whenever new work arrives.
    pub(super) idle: Option<u64>,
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

#[derive(Debug, PartialEq)]
pub(super) enum DrainAction {
    /// Step again by then, or sooner if the reading may have changed.
    WaitUntil(Instant),
    /// Start one clean-up, and step again.
    CleanUp,
    /// Have the loops drop what is left, and step again.
    Cut,
    /// Publish the report. The drain took this long.
    Report(Duration),
    Nothing,
}

impl DrainMachine {
    pub(super) fn new(quiet_period: Duration) -> Self {
        Self {
            phase: DrainPhase::Running,
            quiet_period,
            loops: Vec::new(),
        }
    }

    /// Begins the drain, or brings its deadline forward.
    pub(super) fn begin(&mut self, now: Instant, timeout: Duration) {
        let asked = after(now, timeout);
        match &mut self.phase {
            DrainPhase::Running => {
                self.phase = DrainPhase::Draining {
                    began: now,
                    deadline: asked,
                    quiet: None,
                }
            }
            DrainPhase::Draining { deadline, .. } | DrainPhase::Cut { deadline, .. } => {
                *deadline = asked.min(*deadline)
            }
            DrainPhase::Done => {}
        }
    }

    pub(super) fn step(&mut self, now: Instant, reading: &WorkReading) -> DrainAction {
        self.note_progress(now, &reading.loops);
        match self.phase {
            DrainPhase::Running | DrainPhase::Done => DrainAction::Nothing,
            DrainPhase::Draining {
                began,
                deadline,
                quiet,
            } => {
                let quiet_period = match reading.has_clean_up {
                    // The clean-ups get at least as much time.
                    true => self
                        .quiet_period
                        .min(deadline.saturating_duration_since(now) / 2),
                    false => self.quiet_period,
                };
                let quiet = reading.idle.filter(|_| !reading.more_to_come).map(|idle| {
                    let unbroken = quiet.filter(|(earlier, _)| *earlier == idle);
                    unbroken.unwrap_or((idle, after(now, quiet_period)))
                });
                let end = quiet.map_or(deadline, |(_, enough)| enough.min(deadline));
                if end <= now && now < deadline && reading.has_clean_up {
                    self.quiet_period = Duration::ZERO;
                    return DrainAction::CleanUp;
                }
                if end <= now {
                    self.phase = DrainPhase::Cut {
                        began,
                        deadline,
                        at: now,
                    };
                    return DrainAction::Cut;
                }
                self.phase = DrainPhase::Draining {
                    began,
                    deadline,
                    quiet,
                };
                DrainAction::WaitUntil(end.min(now + TICK))
            }
            DrainPhase::Cut {
                began,
                deadline,
                at,
            } => {
                if self.is_worth_waiting(now, reading, now < deadline, now - at) {
                    return DrainAction::WaitUntil(now + TICK);
                }
                self.phase = DrainPhase::Done;
                DrainAction::Report(now - began)
            }
        }
    }

    /// Until the deadline, a slow destructor or stop hook has a right to its time.
    fn is_worth_waiting(
        &self,
        now: Instant,
        reading: &WorkReading,
        in_time: bool,
        since_cut: Duration,
    ) -> bool {
        let at_work = |(event_loop, (_, alive_at)): (&LoopReading, &(u64, Instant))| {
            !event_loop.finished && (in_time || now - *alive_at < STUCK_AFTER)
        };
        let listener_closing = reading.more_to_come && since_cut < STUCK_AFTER;
        (in_time || since_cut < LONGEST_CUT)
            && (listener_closing || reading.loops.iter().zip(&self.loops).any(at_work))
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

#[cfg(test)]
mod tests;
