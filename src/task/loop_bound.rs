//! The futures behind `spawn_with`, whose closure is sent to a loop and makes its future there.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use pin_project_lite::pin_project;

use crate::event_loop::local;

pin_project! {
    /// Calls a closure at its first poll, and is then the future that the closure returned.
    ///
    /// An async block would do the same, but would drop the future itself when a poll panics, and
    /// a second panic in that destructor would abort the process.
    #[project = DeferredFields]
    pub(crate) enum Deferred<M, F> {
        Waiting { make: Option<M> },
        Made { #[pin] future: F },
    }
}

impl<M: FnOnce() -> F, F> Deferred<M, F> {
    pub(crate) fn new(make: M) -> Self {
        Self::Waiting { make: Some(make) }
    }
}

impl<M: FnOnce() -> F, F: Future> Future for Deferred<M, F> {
    type Output = F::Output;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        loop {
            match self.as_mut().project() {
                DeferredFields::Made { future } => return future.poll(cx),
                DeferredFields::Waiting { make } => {
                    let future = make.take().expect("it is called once")();
                    self.set(Self::Made { future });
                }
            }
        }
    }
}

/// A future that stays in a table of the loop that made it, so that this key is `Send` whatever `F`
/// is. That works because a task is polled and dropped on its own loop only.
pub(super) struct LoopBound<F> {
    key: usize,
    future: PhantomData<fn() -> F>,
}

impl<F: Future + 'static> LoopBound<F> {
    pub(super) fn new(future: Pin<Box<F>>) -> Self {
        let futures = &local::require("a task").futures;
        Self {
            key: futures.borrow_mut().insert(Rc::new(RefCell::new(future))),
            future: PhantomData,
        }
    }
}

impl<F: Future + 'static> Future for LoopBound<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let entry = local::require("a task").futures.borrow()[self.key].clone();
        let future: &RefCell<Pin<Box<F>>> =
            entry.downcast_ref().expect("a task never changes loops");
        future.borrow_mut().as_mut().poll(cx)
    }
}

impl<F> Drop for LoopBound<F> {
    fn drop(&mut self) {
        let _dropped_after_the_borrow =
            local::with(|local| local.futures.borrow_mut().remove(self.key));
    }
}
