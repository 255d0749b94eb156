//! The budget that makes a task yield even though everything it awaits is ready.

use std::cell::Cell;
use std::task::{Context, Poll};

/// Operations that one poll of one task may complete.
const PER_POLL: u32 = 64;
/// Threads that run no loop have nobody to be fair to.
const UNLIMITED: u32 = u32::MAX;

thread_local! {
    static LEFT: Cell<u32> = const { Cell::new(UNLIMITED) };
}

#[inline]
pub(crate) fn refill() {
    LEFT.set(PER_POLL);
}

pub(super) fn lift() {
    LEFT.set(UNLIMITED);
}

#[inline]
pub(crate) fn is_spent() -> bool {
    LEFT.get() == 0
}

/// Pays for one operation, if the running task still can.
#[inline]
pub(crate) fn spend() -> bool {
    match LEFT.get() {
        0 => return false,
        UNLIMITED => {}
        left => LEFT.set(left - 1),
    }
    true
}

/// Pays for one operation, or sends the task to the back of the queue.
#[inline]
pub(crate) fn poll_spend(cx: &Context<'_>) -> Poll<()> {
    if spend() {
        return Poll::Ready(());
    }
    cx.waker().wake_by_ref();
    Poll::Pending
}
