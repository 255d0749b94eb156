//! Starting threads, and the CPUs that they may run on.

use std::io;
use std::thread::{Builder, Thread};

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// Starts one of the runtime's own threads.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<Thread> {
    let started = Builder::new().name(name.to_owned()).spawn(run)?;
    Ok(started.thread().clone())
}

/// The CPUs that the calling thread may be pinned to.
pub(crate) fn available_cpus() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().into_iter().flatten();
    cores.map(|core| core.id).collect()
}

/// Returns whether the calling thread is now pinned to `cpu`.
pub(crate) fn pin_to(cpu: usize) -> bool {
    core_affinity::set_for_current(core_affinity::CoreId { id: cpu })
}

/// The set of CPUs that a thread may run on.
///
/// A new thread inherits its starter's set. Threads start on demand, perhaps from a pinned one, so
/// each is given the set that its group was built under.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CpuMask {
    #[cfg(target_os = "linux")]
    cpus: Option<CpuSet>,
}

impl CpuMask {
    pub(crate) fn of_this_thread() -> Self {
        Self {
            #[cfg(target_os = "linux")]
            cpus: sched_getaffinity(None).ok(),
        }
    }

    pub(crate) fn apply_to_this_thread(&self) {
        #[cfg(target_os = "linux")]
        if let Some(Err(error)) = self.cpus.map(|cpus| sched_setaffinity(None, &cpus)) {
            log!(warn, "cannot restore this thread's CPU mask: {error}");
        }
    }

    /// Runs `code` under this mask, so that the threads which it starts inherit it.
    pub(crate) fn lend_to_this_thread<T>(&self, code: impl FnOnce() -> T) -> T {
        let own = Self::of_this_thread();
        if own == *self {
            return code();
        }
        self.apply_to_this_thread();
        let result = code();
        own.apply_to_this_thread();
        result
    }
}
