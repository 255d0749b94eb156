//! Going to the back of the queue.

use std::future::poll_fn;
use std::task::Poll;

/// Sends this task to the back of its loop's queue, so that [others](crate::EventLoop#fairness)
/// get their turn.
///
/// Call it now and then in a long computation. Channels and timers yield by themselves. With the
/// `tokio-runtime` feature it also lets the loop and its channels have their turn when a task of tokio's calls it.
#[inline]
pub async fn yield_now() {
    let mut yielded = false;
    poll_fn(|cx| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        // tokio polls a task that wakes itself again and again before it looks for events.
        #[cfg(feature = "tokio-runtime")]
        if crate::event_loop::cancel::running_task().is_none() && tokio::task::try_id().is_some() {
            return std::pin::pin!(tokio::task::yield_now()).poll(cx);
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
