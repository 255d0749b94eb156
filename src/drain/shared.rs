//! The part of a drain that the work itself holds on to.

use std::sync::{Arc, OnceLock, Weak};
use std::task::Wake;
use std::time::Duration;

use super::machine::{DrainMachine, DrainTimes};
use super::report::ShutdownReport;
use crate::event_loop::{EventLoop, Latch, LatchWait, Notices, TaskInfo};
use crate::panic::{self, Contained, Payload};
use crate::sync::{AtomicUsize, Mutex, Ordering, lock};
use crate::sys::{self, thread::Unparker};
use crate::task::ScopeTasks;

/// One group's or one server's graceful shutdown, from before it begins.
///
/// Waking it says that a step may be over.
pub(crate) struct Drain {
    /// Such as `group worker`, for messages.
    pub(crate) name: String,
    pub(crate) times: DrainTimes,
    pub(crate) notices: Arc<Notices>,
    /// The waits pass the parent's notices on to this drain's.
    parent: Option<(Arc<Drain>, Vec<LatchWait>)>,
    /// How many [`PendingWork`]s exist, by their kind.
    pending: [AtomicUsize; 2],
    /// The handlers of each server.
    handlers: Mutex<Vec<Weak<ScopeTasks>>>,
    /// The loop of `run`, whose tasks count as the work's own.
    pub(crate) main_loop: Mutex<Option<EventLoop>>,
    /// The clean-ups that have not been started, oldest first.
    pub(super) clean_ups: Mutex<Vec<CleanUp>>,
    pub(super) machine: Mutex<DrainMachine>,
    pub(super) supervisor: Mutex<Option<Unparker>>,
    pub(super) report: OnceLock<ShutdownReport>,
    pub(super) reported: Arc<Latch>,
}

/// What a [`PendingWork`] may yet bring.
#[derive(Clone, Copy)]
pub(crate) enum MayBring {
    Connections,
    Tasks,
}

impl Drain {
    pub(crate) fn new(name: String, times: DrainTimes) -> Self {
        Self {
            name,
            times,
            notices: Arc::new(Notices::new(times.batches())),
            parent: None,
            pending: Default::default(),
            handlers: Mutex::default(),
            main_loop: Mutex::default(),
            clean_ups: Mutex::default(),
            machine: Mutex::new(DrainMachine::new(times)),
            supervisor: Mutex::default(),
            report: OnceLock::new(),
            reported: Arc::default(),
        }
    }

    /// The drain of one of this group's servers, and the tally of its handlers. It may begin alone, and
    /// begins at the latest when this one does. Its work is this one's too.
    pub(crate) fn for_server(self: &Arc<Self>, name: String) -> (Arc<Self>, Arc<ScopeTasks>) {
        let quiet_period = Duration::ZERO;
        let times = DrainTimes {
            quiet_period,
            ..self.times
        };
        let mut child = Self::new(name, times);
        let (ours, theirs) = (&self.notices, &child.notices);
        let mut links = vec![theirs.begun.follow(&ours.begun)];
        links.extend(theirs.batches.follow(&ours.batches));
        child.parent = Some((self.clone(), links));
        let child = Arc::new(child);
        let members = ScopeTasks::new(child.clone().into());
        for drain in child.with_ancestors() {
            let mut handlers = lock(&drain.handlers);
            handlers.retain(|known| known.strong_count() > 0);
            handlers.push(Arc::downgrade(&members));
        }
        (child, members)
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.notices.begun.is_set()
    }

    /// A fifth of the timeout, or of the time that the step has left if that is less.
    pub(crate) fn fifth_of_time_left(&self) -> Duration {
        let deadlines = self.with_ancestors().filter_map(|it| it.notices.deadline());
        let fifths = deadlines.map(|end| end.saturating_duration_since(sys::now()) / 5);
        fifths.fold(self.times.fifth(), Duration::min)
    }

    /// The step that waits for such work is not over while the returned value lives.
    pub(crate) fn pending_work(self: &Arc<Self>, kind: MayBring) -> PendingWork {
        for drain in self.with_ancestors() {
            drain.pending[kind as usize].fetch_add(1, Ordering::Relaxed);
        }
        PendingWork(self.clone(), kind)
    }

    pub(super) fn expects(&self, kind: MayBring) -> bool {
        // Pairs with the drop of a `PendingWork`.
        self.pending[kind as usize].load(Ordering::Acquire) > 0
    }

    /// In this order, since a listener closes only after its last connection has been counted.
    pub(super) fn has_connections(&self) -> bool {
        self.expects(MayBring::Connections) || {
            let servers = Vec::from_iter(lock(&self.handlers).iter().filter_map(Weak::upgrade));
            servers.iter().any(|handlers| !handlers.is_empty())
        }
    }

    pub(crate) fn add_clean_up(&self, clean_up: CleanUp) {
        lock(&self.clean_ups).push(clean_up);
    }

    pub(crate) fn clean_ups_left(&self) -> Vec<TaskInfo> {
        let clean_ups = lock(&self.clean_ups);
        clean_ups.iter().map(|it| it.task.clone()).collect()
    }

    /// Starts the newest clean-up. It is pending from when it leaves the list, so that no reading misses it.
    pub(super) fn start_clean_up(self: &Arc<Self>, loops: &[EventLoop]) {
        let pending = self.pending_work(MayBring::Tasks); // The lock publishes it.
        let newest = lock(&self.clean_ups).pop();
        // The user's `Clone` and `Drop` run here.
        if let Some(CleanUp { task, start }) = newest
            && let Err(payload) = panic::catch(|| start.into_inner()(loops, pending))
        {
            let failure = failure_by_panic(&task, payload);
            (loops.first()).inspect(|first| first.shared.tasks.note_failure(failure));
        }
    }

    /// Has the supervisor take another reading, if there is a supervisor.
    pub(crate) fn wake_supervisor(&self) {
        lock(&self.supervisor).iter().for_each(Unparker::unpark);
    }

    fn with_ancestors(&self) -> impl Iterator<Item = &Self> {
        std::iter::successors(Some(self), |drain| Some(&drain.parent.as_ref()?.0))
    }
}

impl Wake for Drain {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let begun = self.with_ancestors().filter(|drain| drain.has_begun());
        begun.for_each(Self::wake_supervisor);
    }
}

/// Work that is put off until the drain has nothing else left.
pub(crate) struct CleanUp {
    task: TaskInfo,
    start: Contained<StartCleanUp>,
}

type StartCleanUp = Box<dyn FnOnce(&[EventLoop], PendingWork) + Send>;

impl CleanUp {
    /// `start` spawns foreground tasks on the loops, or else keeps the pending work until it is done.
    /// `task` names it in a report if it is never started.
    pub(crate) fn new(
        task: TaskInfo,
        start: impl FnOnce(&[EventLoop], PendingWork) + Send + 'static,
    ) -> Self {
        let start = Contained::new(Box::new(start) as StartCleanUp);
        Self { task, start }
    }
}

/// Stands for what may yet bring work: an open listener, or a shutdown hook that has not run.
pub(crate) struct PendingWork(Arc<Drain>, MayBring);

impl Drop for PendingWork {
    fn drop(&mut self) {
        for drain in self.0.with_ancestors() {
            drain.pending[self.1 as usize].fetch_sub(1, Ordering::Release); // Pairs with `expects`.
            drain.wake_supervisor();
        }
    }
}

/// Awaits a user's clean-up or hook, and has the report tell of its error or its panic.
pub(crate) async fn report_failure(
    task: TaskInfo,
    work: impl Future<Output = std::io::Result<()>>,
) {
    let mut work = std::pin::pin!(Some(work));
    let failure = match std::future::poll_fn(|cx| panic::poll_or_unwind(work.as_mut(), cx)).await {
        Ok(Ok(())) => return,
        Ok(Err(error)) => format!("{task} failed: {error}"),
        Err(payload) => failure_by_panic(&task, payload),
    };
    EventLoop::current().inspect(|here| here.shared.tasks.note_failure(failure));
}

fn failure_by_panic(task: &TaskInfo, payload: Payload) -> String {
    let failure = format!("{task} panicked: {}", panic::message(&payload));
    panic::dismiss(task, payload);
    failure
}
