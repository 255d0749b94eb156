//! Lets a task that was sent to a loop drive a future that cannot be sent.
//!
//! The future stays in a table of the thread that made it, and the task holds only its key.

use std::any::Any;
use std::cell::RefCell;
use std::marker::PhantomData;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};

use slab::Slab;

thread_local! {
    static RESIDENTS: RefCell<Slab<Rc<dyn Any>>> = const { RefCell::new(Slab::new()) };
}

/// `Send` whatever `F` is. It works because a task is polled and dropped on one thread only.
pub(super) struct Resident<F> {
    key: usize,
    future: PhantomData<fn() -> F>,
}

impl<F: Future + 'static> Resident<F> {
    pub(super) fn new(future: F) -> Self {
        let future = Rc::new(RefCell::new(Box::pin(future)));
        Self {
            key: RESIDENTS.with_borrow_mut(|table| table.insert(future)),
            future: PhantomData,
        }
    }
}

impl<F: Future + 'static> Future for Resident<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let entry = RESIDENTS.with_borrow(|table| table[self.key].clone());
        let future: &RefCell<Pin<Box<F>>> =
            entry.downcast_ref().expect("a task never changes threads");
        future.borrow_mut().as_mut().poll(cx)
    }
}

impl<F> Drop for Resident<F> {
    fn drop(&mut self) {
        let _dropped_after_the_borrow =
            RESIDENTS.try_with(|table| table.borrow_mut().remove(self.key));
    }
}
