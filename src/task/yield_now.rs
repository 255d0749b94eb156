//! Going to the back of the queue.

use std::future::poll_fn;
use std::task::Poll;

/// Sends this task to the back of its loop's queue, so that [others](crate::EventLoop#fairness)
/// get their turn.
///
/// Call it now and then in a long computation. Channels and timers yield by themselves.
#[inline]
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
