//! Turning the calling thread into a loop.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::panic::resume_unwind;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::spawn::NewTask;
use crate::event_loop::cancel::{self, Cancellation};
use crate::event_loop::{Driver, LoopConfig, TaskInfo, budget, local, run_until};
use crate::io_error::Doing;
use crate::panic;
use crate::sys::Backend;

/// Turns the calling thread into an event loop until `future` ends, and returns its output.
///
/// The loop then stops as [`shutdown_now`](crate::EventLoopGroup::shutdown_now) stops a group's:
/// its other tasks are dropped, and its channels fail from then on. Its name is `block_on`.
///
/// Inside a task of tokio's, as in a `#[tokio::test]`, this blocks that task's thread. tokio's channels and
/// locks then work only with the `tokio-runtime` feature, and its timers only if another thread drives them.
/// Its `yield_now` never returns, so use [ours](super::yield_now).
///
/// ```
/// let answer = loopgroup::block_on(async {
///     loopgroup::time::sleep(std::time::Duration::from_millis(1)).await;
///     42
/// });
/// assert_eq!(answer, 42);
/// ```
///
/// # Panics
///
/// Panics if the calling thread already runs a loop, if the system cannot give it a selector, if
/// `LOOPGROUP_BACKEND` names no available [`Backend`], or if `future` panics.
#[track_caller]
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    local::forbid("`block_on`", "`.await` the future instead");
    match try_block_on(None, None, future) {
        Ok(output) => output,
        Err(error) => panic!("{error}"),
    }
}

/// `tokio_task` is as in a [`LoopConfig`], and `backend` as in a builder. The calling thread must run no loop.
#[inline]
#[track_caller]
pub(crate) fn try_block_on<F: IntoFuture>(
    tokio_task: Option<TaskInfo>,
    backend: Option<Backend>,
    future: F,
) -> io::Result<F::Output> {
    let info = TaskInfo::here().named("block_on").in_background();
    let mut config = LoopConfig::named("block_on".to_owned());
    config.tokio_task = tokio_task;
    config.backend = backend.map_or_else(Backend::from_env, Ok)?;
    let mut driver =
        Driver::standalone(config).doing(|| "`block_on` cannot open a selector".to_owned())?;
    let (entered, event_loop) = (driver.enter(), driver.local.handle.clone());
    let mut future = Some(future);
    let outcome = event_loop.shared.tokio.context().enter(|| {
        let run = || {
            let future = future.take().expect("it is taken once").into_future();
            boxed_if_large!(future: F::IntoFuture => drive(&mut driver, info, future))
        };
        let outcome = panic::catch(|| budget::free_of_tokios(run));
        driver.shut_down();
        outcome
    });
    drop(entered);
    let driven = outcome.unwrap_or_else(|payload| resume_unwind(payload));
    driven.doing(|| "the selector of `block_on` failed".to_owned())
}

/// The future may borrow, so it cannot be a task. A placeholder task goes through the queues in its
/// place. The future is given that task's waker, and is polled right after each of that task's polls.
fn drive<F: Future>(driver: &mut Driver, info: TaskInfo, future: F) -> io::Result<F::Output> {
    let due = Rc::new(Cell::new(false));
    let raise = due.clone();
    let placeholder = poll_fn(move |_| {
        raise.set(true);
        Poll::<()>::Pending
    });
    let placeholder = NewTask::runtime(info).spawn_local(&driver.local.handle, placeholder);
    let mut cx = Context::from_waker(placeholder.waker());
    let mut future = pin!(Some(future));
    let (mut output, is_over) = (None, Cell::new(false));
    let poll = |task| {
        if is_over.get() {
            return cancel::cancel(task, Cancellation::LoopStopped);
        }
        let tag = task.metadata().tag;
        cancel::run(task);
        if due.take()
            && let Poll::Ready(outcome) =
                cancel::as_task(tag, || panic::poll_or_unwind(future.as_mut(), &mut cx))
        {
            output = Some(outcome.unwrap_or_else(|payload| resume_unwind(payload)));
            is_over.set(true);
        }
    };
    run_until(driver, || is_over.get(), poll)?;
    Ok(output.expect("the run ends when there is an output"))
}
