use std::future::poll_fn;
use std::task::Poll;

/// Lets the loop's other ready tasks run before this one goes on.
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
