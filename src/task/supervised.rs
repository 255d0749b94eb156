//! The wrapper around every task's future.
//!
//! async-task aborts the process when a future's or an output's destructor panics. So the future
//! is dropped here, inside a poll, and the output travels in a [`Contained`].

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::join_error::JoinError;
use crate::event_loop::{TaskInfo, TaskRecord};
use crate::panic::{self, Contained, Payload};

pin_project! {
    pub(super) struct Supervised<F, M> {
        #[pin]
        live: Option<Live<F>>,
        // Turns the future's output into the handle's.
        finish: M,
    }
}

pin_project! {
    /// The record has spare bit patterns, so an `Option` of both takes no word for its tag.
    struct Live<F> {
        #[pin]
        future: F,
        record: TaskRecord,
    }
}

impl<F, M> Supervised<F, M> {
    #[inline]
    pub(super) fn new(future: F, finish: M, record: TaskRecord) -> Self {
        Self {
            live: Some(Live { future, record }),
            finish,
        }
    }
}

impl<F, M, T> Future for Supervised<F, M>
where
    F: Future,
    M: Fn(F::Output) -> Result<T, JoinError>,
{
    type Output = Contained<Result<T, JoinError>>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut this = self.project();
        let live = this.live.as_mut().as_pin_mut();
        let live = live.expect("an ended task is not polled").project();
        let future = Some(live.future).filter(|_| live.record.begin_poll(cx.waker()));
        let mut outcome = match future.map(|future| panic::catch(|| future.poll(cx))) {
            Some(Ok(Poll::Pending)) => {
                live.record.wait(cx.waker());
                return Poll::Pending;
            }
            Some(Ok(Poll::Ready(output))) => (this.finish)(output),
            Some(Err(payload)) => {
                panic::report(&live.record.info, &payload);
                Err(JoinError::panicked(payload))
            }
            None => Err(JoinError::cancelled()),
        };
        let record = live.record.clone();
        if let Err(payload) = panic::catch(|| this.live.set(None)) {
            outcome = after_failed_drop(outcome, payload, &record.info);
        }
        record.end();
        Poll::Ready(Contained::new(outcome))
    }
}

/// The handle gets the task's first panic, even if that came from the future's destructor.
#[cold]
fn after_failed_drop<T>(
    outcome: Result<T, JoinError>,
    payload: Payload,
    task: &TaskInfo,
) -> Result<T, JoinError> {
    if outcome.as_ref().is_err_and(JoinError::is_panic) {
        panic::dismiss(task, payload);
        return outcome;
    }
    panic::report(task, &payload);
    drop(Contained::new(outcome));
    Err(JoinError::panicked(payload))
}

#[cfg(all(test, target_pointer_width = "64"))]
mod tests {
    use super::*;
    use crate::event_loop::TaskMeta;

    /// That is the most that takes the allocator's fastest path.
    #[test]
    fn a_local_task_with_a_future_of_two_words_fits_in_120_bytes() {
        /// async-task's header, and the thread id that it keeps beside a local future.
        const ASYNC_TASK: usize = 40 + 8;
        let ours = size_of::<TaskMeta>() + size_of::<Supervised<[u64; 2], ()>>();
        assert!(ASYNC_TASK + ours <= 120, "{ours} bytes");
    }
}
