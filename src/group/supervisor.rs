//! The short-lived thread that sees a shutdown through.
//!
//! It is a thread of its own because every loop may be stuck. It waits until its subject has
//! drained or the deadline has come, has the rest cut, waits for that, and publishes the report.

use std::sync::{Arc, OnceLock};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{LoopReport, Shutdown, ShutdownReport};
use crate::event_loop::clock::after;
use crate::event_loop::sync::{Mutex, lock};
use crate::event_loop::{EventLoop, Latch};

/// How often the loops' pulses are taken. The end of the work is signalled, not polled for.
const TICK: Duration = Duration::from_millis(25);
/// A loop that is awake and has got nothing done for this long is stuck.
const STUCK_AFTER: Duration = Duration::from_millis(250);
/// The longest wait, past the deadline, for loops that are slowly dropping what was cut.
const CUT_PATIENCE: Duration = Duration::from_secs(2);

/// Something that shuts down: a group or a server.
pub(crate) trait Subject: Send + Sync + 'static {
    fn progress(&self) -> &Progress;
    fn name(&self) -> String;
    fn loops(&self) -> Vec<EventLoop>;
    /// Whether the shutdown would wait for the calling task.
    fn includes_caller(&self) -> bool;
    fn quiet_period(&self) -> Duration;
    /// Names the thread to unpark whenever the answers below may have changed.
    fn supervised_by(&self, supervisor: Thread);
    /// If no work is left, a number that changes whenever new work arrives.
    fn drained(&self) -> Option<u64>;
    /// Has the loops drop what is left. May be called again.
    fn cut(&self);
    fn is_finished_on(&self, event_loop: &EventLoop) -> bool;
    /// Whether something, such as a listener, may yet bring work.
    fn is_fed(&self) -> bool;
    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport;
}

#[derive(Default)]
pub(crate) struct Progress {
    plan: Mutex<Option<Plan>>,
    pub(super) report: OnceLock<ShutdownReport>,
    pub(super) reported: Arc<Latch>,
}

impl Progress {
    /// A later call may bring it forward at any time.
    fn deadline(&self) -> Option<Instant> {
        lock(&self.plan).as_ref().map(|plan| plan.deadline)
    }
}

struct Plan {
    deadline: Instant,
    supervisor: Option<Thread>,
}

/// Starts the supervisor, or brings its deadline forward.
pub(crate) fn begin<S: Subject>(subject: &Arc<S>, timeout: Duration) -> Shutdown {
    let began = Instant::now();
    let deadline = after(began, timeout);
    if timeout.is_zero() {
        subject.cut();
    }
    let mut plan = lock(&subject.progress().plan);
    if let Some(plan) = &mut *plan {
        plan.deadline = plan.deadline.min(deadline);
        plan.supervisor.iter().for_each(Thread::unpark);
    } else {
        let supervised = subject.clone();
        let started = thread::Builder::new()
            .name("loopgroup-stop".to_owned())
            .spawn(move || supervise(&*supervised, began));
        *plan = Some(Plan {
            // Without a supervisor it is the caller who waits, and so it must be brief.
            deadline: if started.is_ok() { deadline } else { began },
            supervisor: started
                .as_ref()
                .ok()
                .map(|started| started.thread().clone()),
        });
        drop(plan);
        if let Err(error) = started {
            tracing::error!(
                "{} stops at once: no thread to keep its timeout: {error}",
                subject.name()
            );
            finish(&**subject, began, &mut Vec::new());
        }
    }
    Shutdown::of(subject.clone())
}

fn supervise(subject: &dyn Subject, began: Instant) {
    subject.supervised_by(thread::current());
    let mut pulses = Vec::new();
    wait_until_drained(subject, &mut pulses);
    finish(subject, began, &mut pulses);
}

fn wait_until_drained(subject: &dyn Subject, pulses: &mut Vec<Pulse>) {
    // The reading of `drained` that began the current quiet spell, and when that spell will do.
    let mut quiet: Option<(u64, Instant)> = None;
    loop {
        let now = take_pulses(subject, pulses);
        quiet = subject.drained().map(|reading| {
            quiet
                .filter(|(earlier, _)| *earlier == reading)
                .unwrap_or((reading, after(now, subject.quiet_period())))
        });
        let deadline = subject.progress().deadline().unwrap_or(now);
        let end = quiet.map_or(deadline, |(_, enough)| enough.min(deadline));
        if end <= now {
            return;
        }
        thread::park_timeout(TICK.min(end - now));
    }
}

fn finish(subject: &dyn Subject, began: Instant, pulses: &mut Vec<Pulse>) {
    subject.cut();
    let cut_at = Instant::now();
    loop {
        let now = take_pulses(subject, pulses);
        // Until the deadline a slow destructor or stop hook has a right to its time.
        let in_time = subject.progress().deadline().is_some_and(|at| now < at);
        let at_work = |pulse: &Pulse| {
            !subject.is_finished_on(&pulse.event_loop)
                && (in_time || now - pulse.changed < STUCK_AFTER)
        };
        let closing = subject.is_fed() && now - cut_at < STUCK_AFTER;
        let out_of_patience = !in_time && now - cut_at >= CUT_PATIENCE;
        if out_of_patience || !(closing || pulses.iter().any(at_work)) {
            break;
        }
        thread::park_timeout(TICK);
    }
    let loops = pulses
        .iter()
        .map(|pulse| subject.leftovers(&pulse.event_loop));
    let report = ShutdownReport::new(subject.name(), began.elapsed(), loops);
    if !report.is_clean() {
        tracing::warn!("{report}");
    }
    let _ = subject.progress().report.set(report);
    subject.progress().reported.set();
}

/// When a loop last showed a sign of life.
struct Pulse {
    event_loop: EventLoop,
    progress: u64,
    changed: Instant,
}

fn take_pulses(subject: &dyn Subject, pulses: &mut Vec<Pulse>) -> Instant {
    let now = Instant::now();
    let new = subject.loops().into_iter().skip(pulses.len());
    pulses.extend(new.map(|event_loop| Pulse {
        event_loop,
        progress: 0,
        changed: now,
    }));
    for pulse in pulses {
        let progress = pulse.event_loop.shared.counters.progress();
        if progress != pulse.progress || pulse.event_loop.is_idle() {
            (pulse.progress, pulse.changed) = (progress, now);
        }
    }
    now
}
