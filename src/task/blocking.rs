//! Work that would stall a loop.

use std::panic::resume_unwind;

use super::spawn::{launch, refuse};
use super::supervised::Contained;
use super::{JoinHandle, Spec};
use crate::event_loop::{LoopId, TaskInfo, local, panic};

/// Runs a closure that blocks or computes for long on a thread outside the loops.
///
/// The job goes at once to the `blocking` crate's threads: up to 500, or as `BLOCKING_MAX_THREADS`
/// says. A task on the current loop waits for it, so a graceful shutdown does too, and reports it
/// if it is still running at the timeout. Dropping the handle only detaches that task. Once the
/// loop has dropped it, after an abort or at the timeout, a job that has not begun never does. One
/// that has runs to its end, and its result is dropped.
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
    match spec.admit(&local.handle) {
        Ok(ticket) => launch(&local.handle, ticket, unblock(job), Ok),
        Err(error) => refuse(job, error),
    }
}

/// Hands `job` to the pool now. The future passes its panic on to the awaiting task.
pub(crate) fn unblock<F, T>(job: F) -> impl Future<Output = T> + use<F, T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let hold = ClockHold::new();
    let cpus = local::with(|local| local.shared().family.cpu_mask);
    let job = Contained::new(job);
    let outcome = blocking::unblock(move || {
        // The pool is shared, and its threads inherit the mask of whoever started them.
        if let Some(cpus) = cpus {
            cpus.apply_to_this_thread();
        }
        Contained::new(panic::catch(job.into_inner()))
    });
    async move {
        let outcome = outcome.await.into_inner();
        drop(hold);
        outcome.unwrap_or_else(|payload| resume_unwind(payload))
    }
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
