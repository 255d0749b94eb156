//! Work that would stall a loop.

use std::panic::resume_unwind;

use super::supervised::Contained;
use super::{JoinHandle, Spec};
use crate::event_loop::{LoopId, TaskInfo, local, panic};

/// Runs a closure that blocks or computes for long on a thread outside the loops.
///
/// The threads are the `blocking` crate's: up to 500, or as `BLOCKING_MAX_THREADS` says. A task on
/// the current loop waits for the job, so a graceful shutdown does too, and reports it if it is
/// still running at the timeout. A job that has begun cannot be aborted: it runs to its end, and
/// its result is dropped.
///
/// ```
/// # loopgroup::block_on(async {
/// let here = loopgroup::task::spawn_blocking(|| std::fs::canonicalize(".")).await??;
/// assert!(here.is_absolute());
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// Panics if the calling thread runs no loop. A panic in `job` becomes a
/// [`JoinError`](super::JoinError).
#[track_caller]
pub fn spawn_blocking<F, T>(job: F) -> JoinHandle<T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let spec = Spec::user(TaskInfo::here().named("blocking job"));
    let local = local::require("`spawn_blocking`");
    spec.spawn(&local.handle, unblock(job))
}

/// Runs `job` on the pool, and passes its panic on to the awaiting task.
pub(crate) async fn unblock<F, T>(job: F) -> T
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let _hold = ClockHold::new();
    let cpus = local::with(|local| local.shared().family.cpu_mask);
    let job = Contained::new(job);
    let outcome = blocking::unblock(move || {
        // The pool is shared, and its threads inherit the mask of whoever started them.
        if let Some(cpus) = cpus {
            cpus.apply_to_this_thread();
        }
        Contained::new(panic::catch(job.into_inner()))
    });
    outcome
        .await
        .into_inner()
        .unwrap_or_else(|payload| resume_unwind(payload))
}

/// Keeps a paused clock from jumping ahead of a job that takes real time.
struct ClockHold(Option<LoopId>);

impl ClockHold {
    fn new() -> Self {
        Self(local::with(|local| {
            local.clock.hold();
            local.handle.id()
        }))
    }
}

impl Drop for ClockHold {
    fn drop(&mut self) {
        if let Some(event_loop) = &self.0 {
            event_loop.with_local(|local| local.clock.release());
        }
    }
}
