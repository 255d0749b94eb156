//! Two uses of a latch that servers and pools have in common.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use crate::event_loop::{Latch, LatchWait};

/// Sets its latch when it is dropped. In an `Arc`, it thus tells when its last holder has ended.
pub(crate) struct SetOnDrop(pub(crate) Arc<Latch>);

impl Drop for SetOnDrop {
    fn drop(&mut self) {
        self.0.set();
    }
}

/// Awaits `future`, or gives `None` once `stop` has resolved. It looks at `stop` first.
pub(crate) async fn until<F: Future>(mut stop: LatchWait, future: F) -> Option<F::Output> {
    let mut future = pin!(future);
    poll_fn(|cx| match stop.poll_set(cx.waker()) {
        Poll::Ready(()) => Poll::Ready(None),
        Poll::Pending => future.as_mut().poll(cx).map(Some),
    })
    .await
}
