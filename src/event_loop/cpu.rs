//! The set of CPUs that a thread may run on.
//!
//! A new thread inherits its starter's set. Loops start lazily, perhaps from a pinned one, so each
//! is started under the set that its group was built under.

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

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
            tracing::warn!("cannot restore this thread's CPU mask: {error}");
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
