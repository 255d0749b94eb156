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
    #[project = LiveFields]
    struct Live<F> {
        #[pin]
        future: F,
        record: TaskRecord,
    }
}

impl<F: Future> Live<F> {
    #[inline]
    fn of(slot: Pin<&mut Option<Self>>) -> LiveFields<'_, F> {
        slot.as_pin_mut()
            .expect("an ended task is not polled")
            .project()
    }

    /// As [`panic::poll_or_unwind`], but the record outlives the future. After an error, the task
    /// has been counted out.
    #[inline]
    fn poll_or_unwind(
        slot: Pin<&mut Option<Self>>,
        cx: &mut Context<'_>,
    ) -> Result<Poll<F::Output>, JoinError> {
        let mut saved = None;
        let poll = |slot: &mut Pin<&mut Option<Self>>| {
            let live = Self::of(slot.as_mut());
            let polled = live.future.poll(cx);
            if polled.is_pending() {
                live.record.wait(cx.waker());
            }
            polled
        };
        let drop_future = |slot: &mut Pin<&mut Option<Self>>| {
            saved = Some(Self::of(slot.as_mut()).record.clone());
            slot.set(None);
        };
        panic::catch(|| panic::drop_on_unwind(slot, poll, drop_future))
            .map_err(|payload| after_failed_poll(saved, payload))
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
        let mut outcome = if Live::of(this.live.as_mut()).record.begin_poll(cx.waker()) {
            match Live::poll_or_unwind(this.live.as_mut(), cx) {
                Ok(Poll::Pending) => return Poll::Pending,
                Ok(Poll::Ready(output)) => (this.finish)(output),
                Err(error) => return Poll::Ready(Contained::new(Err(error))),
            }
        } else {
            Err(JoinError::cancelled())
        };
        let record = Live::of(this.live.as_mut()).record.clone();
        if let Err(payload) = panic::catch(|| this.live.set(None)) {
            outcome = after_failed_drop(outcome, payload, &record.info);
        }
        record.end();
        Poll::Ready(Contained::new(outcome))
    }
}

#[cold]
fn after_failed_poll(record: Option<TaskRecord>, payload: Payload) -> JoinError {
    let record = record.expect("the unwinding has saved it");
    panic::report(&record.info, &payload);
    record.end();
    JoinError::panicked(payload)
}

/// A panic in the future's destructor takes the place of the task's output.
#[cold]
fn after_failed_drop<T>(
    outcome: Result<T, JoinError>,
    payload: Payload,
    task: &TaskInfo,
) -> Result<T, JoinError> {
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
