//! What a loop is told when it is made.

use std::sync::Arc;
use std::time::Duration;

use super::notices::Notices;
use super::task_info::TaskInfo;
use crate::sys::Backend;
use crate::sys::thread::CpuMask;

/// A loop's settings. `GroupBuilder` explains most of them.
#[derive(Clone)]
pub(crate) struct LoopConfig {
    pub(crate) name: String,
    pub(crate) index: usize,
    pub(crate) backend: Backend,
    pub(crate) io_ratio: u32,
    pub(crate) max_pending_tasks: Option<usize>,
    pub(crate) busy_poll: Duration,
    /// A loop that has one tracks which task it is polling, for the watchdog.
    pub(crate) stall_threshold: Option<Duration>,
    /// If the loop shares its thread with tokio: how reports name a task of tokio's.
    pub(crate) tokio_task: Option<TaskInfo>,
    /// Where the threads that work for this loop may run.
    pub(crate) cpu_mask: CpuMask,
    pub(crate) notices: Arc<Notices>,
}

impl LoopConfig {
    pub(crate) fn named(name: String) -> Self {
        Self {
            name,
            index: 0,
            backend: Backend::Mio,
            io_ratio: 50,
            max_pending_tasks: None,
            busy_poll: Duration::ZERO,
            stall_threshold: None,
            tokio_task: None,
            cpu_mask: CpuMask::of_this_thread(),
            notices: Arc::new(Notices::new(1)),
        }
    }
}
