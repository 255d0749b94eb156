//! Seeing a drain through.
//!
//! That takes a short-lived thread of its own, because every loop may be stuck. If the system gives
//! none, the loops that still turn and whoever awaits the shutdown take its steps between them.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::machine::{DrainAction, LoopReading, WorkReading};
use super::report::{LoopReport, ShutdownReport};
use super::shared::Drain;
use crate::event_loop::{EventLoop, LatchWait, TaskInfo, local};
use crate::sync::lock;
use crate::sys;
use crate::task::NewTask;

/// The work that a drain waits for: a group's tasks, or a server's connections.
pub(crate) trait Workload: Send + Sync + 'static {
    fn drain(&self) -> &Drain;
    /// The loops that the work is on. The list only ever grows.
    fn loops(&self) -> Vec<EventLoop>;
    /// Whether the calling task is a part of the work.
    fn includes_caller(&self) -> bool;
    /// If no work is left, a number that changes whenever new work arrives.
    fn idle_generation(&self) -> Option<u64>;
    /// Has the loops drop what is left. May be called again.
    fn cut(&self);
    fn is_finished_on(&self, event_loop: &EventLoop) -> bool;
    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport;
}

/// Begins the drain, or brings its deadline forward.
pub(crate) fn shut_down(work: Arc<dyn Workload>, timeout: Duration) -> Shutdown {
    let drain = work.drain();
    lock(&drain.machine).begin(sys::now(), timeout);
    drain.begun.set();
    if timeout.is_zero() {
        work.cut();
    }
    let supervised = start_supervisor(&work).inspect_err(|error| {
        let name = &drain.name;
        log!(
            warn,
            "{name} shuts down with no thread to supervise it: {error}"
        );
        enlist_loops(&work);
    });
    Shutdown {
        reported: drain.reported.wait(),
        supervised: supervised.is_ok(),
        work,
    }
}

fn start_supervisor(work: &Arc<dyn Workload>) -> std::io::Result<()> {
    let mut supervisor = lock(&work.drain().supervisor);
    if let Some(thread) = &*supervisor {
        thread.unpark();
        return Ok(());
    }
    let supervised = work.clone();
    let thread = sys::thread::spawn("loopgroup-stop", move || {
        while let Some(next) = step(&*supervised) {
            sys::thread::park(Some(next));
        }
    });
    *supervisor = Some(thread?);
    Ok(())
}

/// Has every running loop of the work, and the caller's, take the supervisor's steps.
fn enlist_loops(work: &Arc<dyn Workload>) {
    step(&**work);
    let info = TaskInfo::here().named("shutdown timer").in_background();
    let loops = work.loops().into_iter().chain(EventLoop::current());
    for event_loop in loops.filter(EventLoop::has_started) {
        let work = work.clone();
        NewTask::runtime(info.clone()).spawn(&event_loop, poll_fn(move |cx| poll_step(&*work, cx)));
    }
}

fn poll_step(work: &dyn Workload, cx: &Context<'_>) -> Poll<()> {
    if step(work).is_none() {
        return Poll::Ready(());
    }
    local::retry_later(cx.waker());
    Poll::Pending
}

/// Does what is due. Returns when to call again, unless the drain is over.
fn step(work: &dyn Workload) -> Option<Instant> {
    let drain = work.drain();
    loop {
        // Read under the lock, so that the machine gets readings in the order of their times.
        let mut machine = lock(&drain.machine);
        let action = machine.step(sys::now(), &read(work));
        drop(machine);
        match action {
            DrainAction::WaitUntil(next) => return Some(next),
            DrainAction::CleanUp => drain.start_clean_up(&work.loops()),
            DrainAction::Cut => work.cut(),
            DrainAction::Report(elapsed) => publish_report(work, elapsed),
            DrainAction::Nothing => return None,
        }
    }
}

fn read(work: &dyn Workload) -> WorkReading {
    let read_loop = |event_loop: &EventLoop| LoopReading {
        finished: work.is_finished_on(event_loop),
        asleep: event_loop.is_idle(),
        progress: event_loop.shared.counters.progress(),
    };
    // In this order: a clean-up is pending before it leaves its list, and pending work ends only
    // after it has spawned what it brings.
    WorkReading {
        has_clean_up: !work.drain().clean_ups_left().is_empty(),
        more_to_come: work.drain().has_pending_work(),
        idle: work.idle_generation(),
        loops: work.loops().iter().map(read_loop).collect(),
    }
}

fn publish_report(work: &dyn Workload, elapsed: Duration) {
    let drain = work.drain();
    let loops = work.loops().into_iter();
    let leftovers = loops.map(|event_loop| work.leftovers(&event_loop));
    let report = ShutdownReport::new(drain.name.clone(), elapsed, leftovers);
    if !report.is_clean() {
        log!(warn, "{report}");
    }
    let _ = drain.report.set(report);
    drain.reported.set();
}

pub(crate) fn refuse_to_wait_for_self(work: &dyn Workload) {
    assert!(
        !work.includes_caller(),
        "a task of {} awaits the end of its shutdown, which cannot come before that task's own: \
         start the shutdown without `.await`, or await it elsewhere",
        work.drain().name
    );
}

/// A shutdown that is under way. It resolves to the report, and goes on if it is dropped.
///
/// # Panics
///
/// Panics if it would wait for itself: when a group's shutdown is awaited on one of that group's
/// loops, or a server's by one of its handlers.
pub struct Shutdown {
    work: Arc<dyn Workload>,
    reported: LatchWait,
    supervised: bool,
}

impl Future for Shutdown {
    type Output = ShutdownReport;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<ShutdownReport> {
        refuse_to_wait_for_self(&*self.work);
        if !self.supervised {
            ready!(poll_step(&*self.work, cx));
        }
        ready!(self.reported.poll_set(cx.waker()));
        let report = self.work.drain().report.get();
        Poll::Ready(report.expect("it is set before the latch").clone())
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown")
            .field("of", &self.work.drain().name)
            .field("over", &self.reported.is_set())
            .finish()
    }
}
