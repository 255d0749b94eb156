//! The wrapper around every task's future.
//!
//! async-task aborts the process when a future's or an output's destructor panics. So the future
//! is dropped here, inside a poll, and the output travels in a [`Contained`].

use std::pin::Pin;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use super::JoinError;
use crate::event_loop::{Ticket, panic};

pin_project! {
    pub(super) struct Supervised<F, M> {
        #[pin]
        future: Option<F>,
        // Turns the future's output into the handle's.
        finish: M,
        ticket: Ticket,
    }
}

impl<F, M> Supervised<F, M> {
    #[inline]
    pub(super) fn new(future: F, finish: M, ticket: Ticket) -> Self {
        Self {
            future: Some(future),
            finish,
            ticket,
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
            .filter(|_| this.ticket.start_poll());
        let outcome = match future.map(|future| panic::catch(|| future.poll(cx))) {
            Some(Ok(Poll::Pending)) => {
                this.ticket.park(cx.waker());
                return Poll::Pending;
            }
            Some(Ok(Poll::Ready(output))) => (this.finish)(output),
            Some(Err(payload)) => {
                panic::report(&this.ticket.info, &payload);
                Err(JoinError::panicked(payload))
            }
            None => Err(JoinError::cancelled()),
        };
        panic::contain(&this.ticket.info, || this.future.set(None));
        this.ticket.end();
        Poll::Ready(Contained::new(outcome))
    }
}

/// A value whose destructor may panic without harm.
pub(super) struct Contained<T>(Option<T>);

impl<T> Contained<T> {
    #[inline]
    pub(super) fn new(value: T) -> Self {
        Self(Some(value))
    }

    #[inline]
    pub(super) fn into_inner(mut self) -> T {
        let value = self.0.take().expect("only this call and the drop empty it");
        std::mem::forget(self); // Empty, so this only saves the call of its destructor.
        value
    }
}

impl<T> Drop for Contained<T> {
    #[inline]
    fn drop(&mut self) {
        if let Some(value) = self.0.take() {
            panic::contain("the destructor of a task's unread output", || drop(value));
        }
    }
}
