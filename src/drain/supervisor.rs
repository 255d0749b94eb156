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

use super::machine::{DrainAction, DrainMachine, LoopReading, WorkReading};
use super::report::{LoopReport, ShutdownReport};
use super::shared::{Drain, MayBring};
use crate::event_loop::{Counters, Cut, EventLoop, LatchWait, TaskCounts, TaskInfo, cancel, local};
use crate::sync::lock;
use crate::sys;
use crate::task::NewTask;

/// The work that a drain waits for: a group's tasks, or a server's connections.
pub(crate) trait Workload: Send + Sync + 'static {
    fn drain(&self) -> &Arc<Drain>;
    /// The loops that the work is on. The list only ever grows.
    fn loops(&self) -> Vec<EventLoop>;
    /// Whether the calling task is a part of the work.
    fn includes_caller(&self) -> bool;
    /// Whether the connections whose tasks have this name are.
    fn includes(&self, connection: &TaskInfo) -> bool;
    /// The loops whose tasks it waits for once its connections have ended.
    fn loops_with_tasks(&self) -> Vec<EventLoop>;
    fn cut(&self, cut: Cut);
    /// Has the loops drop all that is left. May be called again.
    fn stop(&self);
    fn is_finished_on(&self, event_loop: &EventLoop) -> bool;
    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport;
}

/// Comes before anybody is told that the drain has begun, so that they find its deadline.
pub(crate) fn set_timeout(drain: &Drain, timeout: Duration) {
    with_machine(drain, |machine| machine.begin(sys::now(), timeout));
}

/// Begins the drain, or brings its deadline forward.
pub(crate) fn shut_down(work: Arc<dyn Workload>, timeout: Duration) -> Shutdown {
    let drain = work.drain();
    set_timeout(drain, timeout);
    drain.notices.begun.set();
    // What needs no waiting is done before the call returns.
    let reading = read(&*work);
    if timeout.is_zero() || !(reading.has_connections || reading.has_handlers_tasks) {
        drain.notices.tell_all();
    }
    if timeout.is_zero() {
        work.stop();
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
        match with_machine(drain, |machine| machine.step(sys::now(), &read(work))) {
            DrainAction::WaitUntil(next) => return Some(next),
            DrainAction::TellBatches(count) => drain.notices.batches.tell(count),
            DrainAction::Hurry(limit) => {
                let on = |it: EventLoop| it.shared.tasks.connections(|task| work.includes(task));
                let connections = work.loops().into_iter().flat_map(on);
                connections.for_each(|connection| connection.hurry(limit));
            }
            DrainAction::TellTasks => drain.notices.tell_all(),
            DrainAction::Cut(cut) => work.cut(cut),
            DrainAction::GiveUpOnTokio => task_loops(work).iter().for_each(note_tokios_work_as_cut),
            DrainAction::CleanUp => among_tokio(work, || drain.start_clean_up(&work.loops())),
            DrainAction::Stop => {
                drain.notices.tell_all();
                work.stop();
            }
            DrainAction::Report(elapsed) => publish_report(work, elapsed),
            DrainAction::Nothing => return None,
        }
    }
}

/// The loops hear of each new deadline.
fn with_machine<T>(drain: &Drain, change: impl FnOnce(&mut DrainMachine) -> T) -> T {
    let mut machine = lock(&drain.machine);
    let result = change(&mut machine);
    (machine.deadline()).inspect(|deadline| drain.notices.set_deadline(*deadline));
    result
}

/// Runs code that drops a user's values, whose destructors may look for tokio's runtime.
fn among_tokio(work: &dyn Workload, code: impl FnOnce()) {
    let tokio = work.loops().first().map(|it| it.shared.tokio.context());
    tokio.unwrap_or_default().enter(code);
}

/// The loops whose tasks the drain waits for.
fn task_loops(work: &dyn Workload) -> Vec<EventLoop> {
    let mut loops = work.loops_with_tasks();
    loops.extend(lock(&work.drain().main_loop).clone());
    loops
}

fn note_tokios_work_as_cut(event_loop: &EventLoop) {
    let shared = &event_loop.shared;
    if let (Some(tokio), 1..) = (&shared.config.tokio_task, shared.tokio.read().live_tasks) {
        (shared.tasks).note_cut(tokio.part_of_tokio("the work of tokio's tasks"));
    }
}

fn read(work: &dyn Workload) -> WorkReading {
    let read_loop = |event_loop: &EventLoop| LoopReading {
        finished: work.is_finished_on(event_loop),
        asleep: event_loop.is_idle(),
        progress: event_loop.shared.counters.progress(),
    };
    // In this order: a clean-up is pending before it leaves its list, and both pending work and
    // handlers end only after they have spawned what they bring.
    let drain = work.drain();
    let clean_ups = lock(&drain.clean_ups).len();
    let more_to_come = drain.expects(MayBring::Tasks) || drain.expects(MayBring::Connections);
    let has_connections = drain.has_connections();
    let loops = task_loops(work);
    let tokios = || loops.iter().map(|it| it.shared.tokio.read());
    WorkReading {
        has_connections,
        has_handlers_tasks: idle_generation(&loops, |counters| &counters.serving).is_none(),
        clean_ups,
        more_to_come,
        idle: idle_generation(&loops, |counters| &counters.foreground),
        tokio_tasks: tokios().map(|it| it.live_tasks).sum(),
        tokio_busy_time: tokios().map(|it| it.busy_time).sum(),
        is_tokio_saving: tokios().any(|it| it.live_tasks > 0 && it.blocking_threads > 0),
        loops: work.loops().iter().map(read_loop).collect(),
    }
}

/// If no such task is left, a number that changes whenever a new one arrives.
///
/// All the ends are read before all the spawns. If the sums agree, there was a moment between
/// the two at which no loop had a task, even one on its way from another loop.
fn idle_generation(loops: &[EventLoop], kind: fn(&Counters) -> &TaskCounts) -> Option<u64> {
    let counts = || loops.iter().map(|it| kind(&it.shared.counters));
    let ended: u64 = counts().map(TaskCounts::ended).sum();
    let spawned: u64 = counts().map(TaskCounts::spawned).sum();
    (spawned <= ended).then_some(spawned)
}

fn publish_report(work: &dyn Workload, elapsed: Duration) {
    let drain = work.drain();
    let loops = work.loops().into_iter();
    let leftovers = loops.map(|event_loop| work.leftovers(&event_loop));
    let report = ShutdownReport::new(drain.name.clone(), elapsed, leftovers);
    report.log();
    let _ = drain.report.set(report);
    let unstarted = std::mem::take(&mut *lock(&drain.clean_ups));
    among_tokio(work, || drop(unstarted));
    drain.reported.set();
}

/// The calling task awaits the end of the drain, which therefore must not wait for that task.
pub(crate) fn begin_waiting(work: &dyn Workload) {
    if cancel::running_task().is_some_and(|task| !task.is_background()) {
        lock(&work.drain().main_loop).take_if(|main_loop| main_loop.in_event_loop());
    }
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
        begin_waiting(&*self.work);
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
