//! Work that would stall a loop.

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::Pin;

use futures_channel::oneshot;

use super::join::JoinHandle;
use super::spawn::NewTask;
use crate::event_loop::{EventLoop, LoopId, TaskInfo, local};
use crate::panic::{self, Contained};
use crate::sys::blocking_pool::POOL;
use crate::sys::thread::CpuMask;

/// Runs a closure that blocks or computes for long on a thread outside the loops.
///
/// The job goes at once to a pool that the whole process shares. Its threads start on demand, up to
/// 500 or as `BLOCKING_MAX_THREADS` says (1 to 10,000), and leave after 10 idle seconds. If the
/// system gives no thread, the job waits until one is free or can be started. On a loop that has
/// a tokio runtime, the job runs in its context.
///
/// A task on the current loop waits for the job, so a graceful shutdown does too, and reports it if
/// it is still running at the timeout. Dropping the handle only detaches that task. Once the loop
/// has dropped the task, after an abort or at the timeout, a job that has not begun never does. One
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
    let new_task = NewTask::user(TaskInfo::here().named("blocking job"));
    let local = local::require("`spawn_blocking`");
    new_task.spawn_from(&local.handle, job, unblock, Ok)
}

/// Hands `job` to the pool now. The future passes its panic on to the awaiting task.
pub(crate) fn unblock<F, T>(job: F) -> impl Future<Output = T> + use<F, T>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let hold = ClockHold::new();
    let (done, mut outcome) = oneshot::channel();
    let (job, origin) = (Contained::new(job), EventLoop::current());
    if let Some(origin) = &origin {
        origin.shared.counters.blocking_queued.increment();
    }
    let tokio = origin.as_ref().map(|it| it.shared.tokio.context());
    let work = move || {
        let running = origin.map(RunningJob::begin);
        let wanted = Some(job).filter(|_| !done.is_canceled());
        // The panic is logged by the task that awaits the job, but that task may be gone.
        let tell = |payload: &_| panic::tell_observer(&"a blocking job", payload);
        let result =
            wanted.map(|job| Contained::new(panic::catch(job.into_inner()).inspect_err(tell)));
        drop(running);
        panic::contain("a waker", || _ = result.map(|result| done.send(result)));
    };
    POOL.submit(Box::new(|| tokio.unwrap_or_default().enter(work)));
    async move {
        let outcome = poll_fn(|cx| {
            let polled = Pin::new(&mut outcome).poll(cx);
            if polled.is_pending() && POOL.retry() {
                local::retry_later(cx.waker());
            }
            polled
        });
        let outcome = outcome
            .await
            .expect("the pool drops only a job for which it will never have a thread")
            .into_inner();
        drop(hold);
        outcome.unwrap_or_else(|payload| resume_unwind(payload))
    }
}

/// Counts a job as running, for the loop that it came from.
struct RunningJob(EventLoop);

impl RunningJob {
    fn begin(origin: EventLoop) -> Self {
        // The pool is shared, and its threads inherit the mask of whoever started them.
        let mask = &origin.shared.config.cpu_mask;
        // To ask costs a fraction of what it does to set.
        if CpuMask::of_this_thread() != *mask {
            mask.apply_to_this_thread();
        }
        origin.shared.counters.blocking_running.increment();
        origin.shared.counters.blocking_queued.decrement();
        Self(origin)
    }
}

impl Drop for RunningJob {
    fn drop(&mut self) {
        self.0.shared.counters.blocking_running.decrement();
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
        if let Some(event_loop) = self.0 {
            local::run_on(event_loop, |local| {
                local.clock.release();
                local.sleeper.rouse();
            });
        }
    }
}
