//! Has the compiler say in one error why a pipeline cannot go to `spawn`, and what to call instead.
//!
//! Left to itself, it gives an error for each `Rc` and `Cell` inside: some hundreds of lines.

use std::pin::Pin;
use std::task::{Context, Poll};

pin_project_lite::pin_project! {
    /// A pipeline's future.
    pub(super) struct NotSend<F> {
        #[pin]
        pub(super) future: F,
    }
}

impl<F: Future> Future for NotSend<F> {
    type Output = F::Output;

    #[inline(always)]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        self.project().future.poll(cx)
    }
}

#[diagnostic::on_unimplemented(
    note = "a pipeline stays on one loop: call `spawn_with` with an async closure in place of `spawn`, or call `task::spawn_local`"
)]
trait MovesBetweenLoops {}

// SAFETY: the trait is private and has no implementation, so this makes no type `Send`. It only
// replaces the automatic implementation, whose failure the compiler would explain field by field.
#[expect(unsafe_code)]
unsafe impl<F: MovesBetweenLoops> Send for NotSend<F> {}
