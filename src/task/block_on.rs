//! Turning the calling thread into a loop.

use std::cell::Cell;
use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use super::spawn::Spec;
use crate::event_loop::cancel::{self, Cancellation};
use crate::event_loop::{Driver, TaskInfo, local};
use crate::panic;

/// Turns the calling thread into an event loop until `future` ends, and returns its output.
///
/// The loop then stops as [`shutdown_now`](crate::EventLoopGroup::shutdown_now) stops a group's:
/// its other tasks are dropped, and its channels fail from then on. Its name is `block_on`.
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
/// Panics if the calling thread already runs a loop, if the system cannot give it a selector, or
/// if `future` panics.
#[track_caller]
pub fn block_on<F: IntoFuture>(future: F) -> F::Output {
    local::forbid("`block_on`", "`.await` the future instead");
    let info = TaskInfo::here().named("block_on").in_background();
    let mut driver = match Driver::standalone("block_on") {
        Ok(driver) => driver,
        Err(error) => panic!("`block_on` cannot open a selector: {error}"),
    };
    let entered = driver.enter();
    let mut future = Some(future);
    let outcome = panic::catch(|| {
        let future = future.take().expect("it is taken once").into_future();
        boxed_if_large!(future: F::IntoFuture => drive(&mut driver, info, future))
    });
    driver.shut_down();
    drop(entered);
    outcome.unwrap_or_else(|payload| resume_unwind(payload))
}

/// The future may borrow, so it cannot be a task. A stand-in task takes its place in the queues
/// and lends it its waker, and the future is polled whenever the stand-in has been.
fn drive<F: Future>(driver: &mut Driver, info: TaskInfo, future: F) -> F::Output {
    let due = Rc::new(Cell::new(false));
    let raise = due.clone();
    let stand_in = poll_fn(move |_| {
        raise.set(true);
        Poll::<()>::Pending
    });
    let stand_in = Spec::runtime(info).spawn_local(&driver.local.handle, stand_in);
    let mut cx = Context::from_waker(stand_in.waker());
    let mut future = pin!(future);
    let mut output = Poll::Pending;
    loop {
        let turned = driver.wait_and_turn(|task| {
            if output.is_ready() {
                return cancel::cancel(task, Cancellation::LoopStopped);
            }
            cancel::run(task);
            if due.take() {
                output = future.as_mut().poll(&mut cx);
            }
        });
        turned.unwrap_or_else(|error| panic!("the selector of `block_on` failed: {error}"));
        if let Poll::Ready(output) = output {
            return output;
        }
    }
}
