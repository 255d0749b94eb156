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
        future: Option<F>,
        // Turns the future's output into the handle's.
        finish: M,
        record: TaskRecord,
    }
}

impl<F, M> Supervised<F, M> {
    #[inline]
    pub(super) fn new(future: F, finish: M, record: TaskRecord) -> Self {
        Self {
            future: Some(future),
            finish,
            record,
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
        let future = this
            .future
            .as_mut()
            .as_pin_mut()
            .filter(|_| this.record.begin_poll(cx.waker()));
        let mut outcome = match future.map(|future| panic::catch(|| future.poll(cx))) {
            Some(Ok(Poll::Pending)) => {
                this.record.wait(cx.waker());
                return Poll::Pending;
            }
            Some(Ok(Poll::Ready(output))) => (this.finish)(output),
            Some(Err(payload)) => {
                panic::report(&this.record.info, &payload);
                Err(JoinError::panicked(payload))
            }
            None => Err(JoinError::cancelled()),
        };
        if let Err(payload) = panic::catch(|| this.future.set(None)) {
            outcome = after_failed_drop(outcome, payload, &this.record.info);
        }
        this.record.end();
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
