//! What the loops of one group have in common: their settings, and the progress of their shutdown.

use std::io;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::sync::{AtomicUsize, Ordering};
use super::{CpuMask, EventLoop, Latch, LoopThread};

pub(crate) type ThreadFactory = Box<dyn Fn(LoopThread) -> io::Result<()> + Send + Sync>;
pub(crate) type ThreadHook = Box<dyn Fn(&EventLoop) + Send + Sync>;

pub(crate) struct Config {
    pub(crate) name: String,
    pub(crate) stack_size: Option<usize>,
    pub(crate) thread_factory: Option<ThreadFactory>,
    pub(crate) on_thread_start: Vec<ThreadHook>,
    pub(crate) on_thread_stop: Vec<ThreadHook>,
    /// Loop `i` is pinned to `cpus[i % cpus.len()]`. Empty for no pinning.
    pub(crate) cpus: Vec<usize>,
    pub(crate) io_ratio: u32,
    pub(crate) max_pending_tasks: Option<usize>,
    pub(crate) busy_poll: Duration,
    pub(crate) stall_threshold: Option<Duration>,
}

impl Config {
    pub(crate) fn named(name: String) -> Self {
        Self {
            name,
            stack_size: None,
            thread_factory: None,
            on_thread_start: Vec::new(),
            on_thread_stop: Vec::new(),
            cpus: Vec::new(),
            io_ratio: 50,
            max_pending_tasks: None,
            busy_poll: Duration::ZERO,
            stall_threshold: None,
        }
    }
}

pub(crate) struct Family {
    pub(crate) config: Config,
    pub(crate) cpu_mask: CpuMask,
    pub(crate) shutting_down: Arc<Latch>,
    pub(crate) terminated: Arc<Latch>,
    /// The thread that keeps the shutdown's deadline.
    pub(crate) supervisor: OnceLock<Thread>,
    /// Loops that have not ended, plus one for as long as the group may add another.
    members: AtomicUsize,
}

impl Family {
    pub(crate) fn new(config: Config) -> Arc<Self> {
        Arc::new(Self {
            config,
            cpu_mask: CpuMask::of_this_thread(),
            shutting_down: Arc::default(),
            terminated: Arc::default(),
            supervisor: OnceLock::new(),
            members: AtomicUsize::new(1),
        })
    }

    pub(super) fn join(&self) {
        self.members.fetch_add(1, Ordering::Relaxed);
    }

    pub(crate) fn leave(&self) {
        // AcqRel: the last to leave publishes what all the others did before they left.
        if self.members.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.terminated.set();
        }
        self.tell_supervisor();
    }

    /// Has the supervisor look again at whether the shutdown is complete.
    pub(crate) fn tell_supervisor(&self) {
        if let Some(supervisor) = self.supervisor.get() {
            supervisor.unpark();
        }
    }
}
