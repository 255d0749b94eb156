//! What a server's acceptors, connections and handle share: the count of open connections, the
//! limit on it, and the server's own shutdown.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Waker};
use std::thread::Thread;
use std::time::Duration;

use super::ServerMetrics;
use crate::event_loop::sync::lock;
use crate::event_loop::{EventLoop, Latch, LatchWait, Local, TaskInfo, local};
use crate::group::supervisor::{self, Progress, Subject};
use crate::group::{Lifecycle, LoopReport, Shutdown};
use crate::task::current_scope;

pub(super) struct ServerState {
    pub(super) address: String,
    /// How each connection's task is named.
    pub(super) task_info: TaskInfo,
    pub(super) workers: Arc<Lifecycle>,
    /// Set to make the acceptors end.
    pub(super) closing: Arc<Latch>,
    /// Set once they all have, and their sockets are closed.
    pub(super) closed: Arc<Latch>,
    /// What `shutting_down()` awaits in a handler. It follows the workers' shutdown.
    pub(super) draining: Arc<Latch>,
    _follows_workers: LatchWait,
    pub(super) accept_errors: AtomicU64,
    max_connections: usize,
    tally: Mutex<Tally>,
    cutting: AtomicBool,
    supervisor: OnceLock<Thread>,
    progress: Progress,
}

#[derive(Default)]
struct Tally {
    accepted: u64,
    refused: u64,
    /// Open connections, plus acceptors that are in the middle of accepting one.
    permits: usize,
    /// Acceptors that wait for a permit.
    paused: Vec<Waker>,
    /// By the index of the worker.
    workers: Vec<WorkerTally>,
}

#[derive(Clone, Copy, Default)]
struct WorkerTally {
    open: usize,
    cut: usize,
}

impl Tally {
    fn worker(&mut self, index: usize) -> &mut WorkerTally {
        if self.workers.len() <= index {
            self.workers.resize(index + 1, WorkerTally::default());
        }
        &mut self.workers[index]
    }
}

impl ServerState {
    pub(super) fn new(
        address: String,
        handler: TaskInfo,
        workers: &Arc<Lifecycle>,
        max_connections: usize,
    ) -> Arc<Self> {
        let draining = Arc::new(Latch::default());
        Arc::new(Self {
            task_info: handler.named(format!("connection on {address}")),
            address,
            workers: workers.clone(),
            closing: Arc::default(),
            closed: Arc::default(),
            _follows_workers: draining.follow(&workers.family.shutting_down),
            draining,
            accept_errors: AtomicU64::new(0),
            max_connections,
            tally: Mutex::default(),
            cutting: AtomicBool::new(false),
            supervisor: OnceLock::new(),
            progress: Progress::default(),
        })
    }

    /// Resolves when there is room for one more connection.
    pub(super) fn poll_permit(self: &Arc<Self>, waker: &Waker) -> Poll<Permit> {
        let mut tally = lock(&self.tally);
        if tally.permits < self.max_connections {
            tally.permits += 1;
            return Poll::Ready(Permit {
                server: self.clone(),
                stage: Stage::Accepting,
            });
        }
        if !tally.paused.iter().any(|known| known.will_wake(waker)) {
            tally.paused.push(waker.clone());
        }
        Poll::Pending
    }

    pub(super) fn count_accepted(&self) {
        lock(&self.tally).accepted += 1;
    }

    pub(super) fn refuse(&self, reason: &dyn std::fmt::Display) {
        lock(&self.tally).refused += 1;
        tracing::warn!(
            "the server on {} closes a connection unserved: {reason}",
            self.address
        );
    }

    pub(super) fn metrics(&self) -> ServerMetrics {
        let tally = lock(&self.tally);
        ServerMetrics {
            accepted: tally.accepted,
            open: tally.workers.iter().map(|worker| worker.open as u64).sum(),
            refused: tally.refused,
            accept_errors: self.accept_errors.load(Ordering::Relaxed),
        }
    }

    pub(super) fn shut_down(self: &Arc<Self>, timeout: Duration) -> Shutdown {
        self.closing.set();
        self.draining.set();
        supervisor::begin(self, timeout)
    }

    pub(super) fn tell_supervisor(&self) {
        self.supervisor.get().into_iter().for_each(Thread::unpark);
    }

    fn on(&self, worker: &EventLoop) -> WorkerTally {
        *lock(&self.tally).worker(worker.index())
    }
}

impl Subject for ServerState {
    fn progress(&self) -> &Progress {
        &self.progress
    }

    fn name(&self) -> String {
        format!("the server on {}", self.address)
    }

    fn loops(&self) -> Vec<EventLoop> {
        self.workers.loops()
    }

    fn includes_caller(&self) -> bool {
        current_scope().is_some_and(|scope| Arc::ptr_eq(&scope, &self.draining))
    }

    fn quiet_period(&self) -> Duration {
        Duration::ZERO
    }

    fn supervised_by(&self, supervisor: Thread) {
        let _ = self.supervisor.set(supervisor);
    }

    fn drained(&self) -> Option<u64> {
        (self.closed.is_set() && lock(&self.tally).permits == 0).then_some(0)
    }

    /// A connection looks at the flag whenever it is polled. Waking a loop's other tasks as well
    /// does them no harm, and spares each connection an entry in a list.
    fn cut(&self) {
        self.cutting.store(true, Ordering::Relaxed); // The wake-ups publish it.
        for worker in self
            .loops()
            .iter()
            .filter(|worker| !self.is_finished_on(worker))
        {
            worker.id().with_local(Local::wake_all_tasks);
        }
    }

    fn is_finished_on(&self, worker: &EventLoop) -> bool {
        self.on(worker).open == 0
    }

    fn is_fed(&self) -> bool {
        !self.closed.is_set()
    }

    fn leftovers(&self, worker: &EventLoop) -> LoopReport {
        let WorkerTally { open, cut } = self.on(worker);
        let tasks = |count| vec![self.task_info.clone(); count];
        let report = LoopReport::new(worker, tasks(cut));
        if open == 0 {
            report
        } else {
            report.stuck(tasks(open), open as u64)
        }
    }
}

/// One connection's place under the server's limit.
pub(super) struct Permit {
    pub(super) server: Arc<ServerState>,
    stage: Stage,
}

/// The numbers are the worker's index.
#[derive(Clone, Copy)]
enum Stage {
    Accepting,
    Serving(u32),
    Served(u32),
}

impl Permit {
    pub(super) fn assign(&mut self, worker: &EventLoop) {
        lock(&self.server.tally).worker(worker.index()).open += 1;
        self.stage = Stage::Serving(worker.index() as u32);
    }

    /// Notes that the handler has returned.
    pub(super) fn finish(&mut self) {
        if let Stage::Serving(worker) = self.stage {
            self.stage = Stage::Served(worker);
        }
    }

    /// Whether the server's shutdown has run out of time.
    #[inline]
    pub(super) fn is_revoked(&self) -> bool {
        self.server.cutting.load(Ordering::Relaxed)
    }

    /// Whether a shutdown, the server's or its workers', is why the handler did not return.
    fn is_cut(&self) -> bool {
        let loop_stops = || local::with(|local| local.handle.is_stopping()) == Some(true);
        matches!(self.stage, Stage::Serving(_)) && (self.is_revoked() || loop_stops())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut tally = lock(&self.server.tally);
        tally.permits -= 1;
        if let Stage::Serving(worker) | Stage::Served(worker) = self.stage {
            let worker = tally.worker(worker as usize);
            worker.open -= 1;
            worker.cut += usize::from(self.is_cut());
        }
        let (paused, last) = (std::mem::take(&mut tally.paused), tally.permits == 0);
        drop(tally);
        paused.into_iter().for_each(Waker::wake);
        if last {
            self.server.tell_supervisor();
        }
    }
}
