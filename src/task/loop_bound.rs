//! Lets a task that was sent to a loop drive a future that cannot be sent.
//!
//! The future stays in a table of the loop that made it, and the task holds only its key.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use crate::event_loop::local;

/// `Send` whatever `F` is. It works because a task is polled and dropped on its own loop only.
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
