//! The part of a drain that the work itself holds on to.

use std::sync::{Arc, OnceLock};
use std::task::Wake;
use std::time::Duration;

use super::machine::DrainMachine;
use super::report::ShutdownReport;
use crate::event_loop::{EventLoop, Latch, LatchWait, TaskInfo};
use crate::panic::{self, Contained};
use crate::sync::{AtomicUsize, Mutex, Ordering, lock};
use crate::sys::thread::Unparker;

/// One group's or one server's graceful shutdown, from before it begins.
///
/// Waking it says that the work may be over.
pub(crate) struct Drain {
    /// Such as `group worker`, for messages.
    pub(crate) name: String,
    /// The timeout of a caller who names none.
    pub(crate) timeout: Duration,
    /// Set when the work should finish.
    pub(crate) begun: Arc<Latch>,
    /// The wait sets this drain's `begun` when the parent's is set.
    parent: Option<(Arc<Drain>, LatchWait)>,
    /// How many [`PendingWork`]s exist.
    pending: AtomicUsize,
    /// The clean-ups that have not been started, oldest first.
    clean_ups: Mutex<Vec<CleanUp>>,
    pub(super) machine: Mutex<DrainMachine>,
    pub(super) supervisor: Mutex<Option<Unparker>>,
    pub(super) report: OnceLock<ShutdownReport>,
    pub(super) reported: Arc<Latch>,
}

impl Drain {
    pub(crate) fn new(name: String, timeout: Duration, quiet_period: Duration) -> Self {
        Self {
            name,
            timeout,
            begun: Arc::default(),
            parent: None,
            pending: AtomicUsize::new(0),
            clean_ups: Mutex::default(),
            machine: Mutex::new(DrainMachine::new(quiet_period)),
            supervisor: Mutex::default(),
            report: OnceLock::new(),
            reported: Arc::default(),
        }
    }

    /// A drain for a part of this one's work. It may begin alone, and begins at the latest when
    /// this one does. Its pending work is pending for this one too.
    pub(crate) fn child(self: &Arc<Self>, name: String) -> Arc<Self> {
        let mut child = Self::new(name, self.timeout, Duration::ZERO);
        child.parent = Some((self.clone(), child.begun.follow(&self.begun)));
        Arc::new(child)
    }

    /// The drain is not over while the returned value lives.
    pub(crate) fn pending_work(self: &Arc<Self>) -> PendingWork {
        for drain in self.with_ancestors() {
            drain.pending.fetch_add(1, Ordering::Relaxed);
        }
        PendingWork(self.clone())
    }

    pub(super) fn has_pending_work(&self) -> bool {
        self.pending.load(Ordering::Acquire) > 0 // Pairs with the drop of a `PendingWork`.
    }

    pub(crate) fn add_clean_up(&self, clean_up: CleanUp) {
        lock(&self.clean_ups).push(clean_up);
    }

    pub(crate) fn clean_ups_left(&self) -> Vec<TaskInfo> {
        let clean_ups = lock(&self.clean_ups);
        clean_ups.iter().map(|it| it.task.clone()).collect()
    }

    /// Starts the newest clean-up on each loop. It is pending from when it leaves the list until its
    /// tasks are counted, so that no reading misses it.
    pub(super) fn start_clean_up(&self, loops: &[EventLoop]) {
        self.pending.fetch_add(1, Ordering::Relaxed); // The lock publishes it.
        let newest = lock(&self.clean_ups).pop();
        if let Some(clean_up) = newest {
            for event_loop in loops {
                panic::contain(&clean_up.task, || (clean_up.spawn)(event_loop));
            }
        }
        self.pending.fetch_sub(1, Ordering::Release); // Pairs with `has_pending_work`.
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
        self.wake_supervisor();
    }
}

/// Work for each loop that is put off until the drain has nothing else left.
pub(crate) struct CleanUp {
    task: TaskInfo,
    spawn: Contained<SpawnOn>,
}

type SpawnOn = Box<dyn Fn(&EventLoop) + Send>;

impl CleanUp {
    /// `spawn` starts a foreground task, and `task` names it in a report if it is never started.
    pub(crate) fn new(task: TaskInfo, spawn: impl Fn(&EventLoop) + Send + 'static) -> Self {
        let spawn = Contained::new(Box::new(spawn) as SpawnOn);
        Self { task, spawn }
    }
}

/// Stands for what may yet bring work: an open listener, or a shutdown hook that has not run.
pub(crate) struct PendingWork(Arc<Drain>);

impl Drop for PendingWork {
    fn drop(&mut self) {
        for drain in self.0.with_ancestors() {
            drain.pending.fetch_sub(1, Ordering::Release); // Pairs with `has_pending_work`.
            drain.wake_supervisor();
        }
    }
}
