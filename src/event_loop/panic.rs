//! Keeps a panic in user code from reaching the loop.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::task::Waker;

use super::local;

pub(crate) type Payload = Box<dyn Any + Send>;

#[inline]
pub(crate) fn catch<T>(code: impl FnOnce() -> T) -> Result<T, Payload> {
    // Whatever the code was working on is dropped or left alone afterwards, as with a thread.
    catch_unwind(AssertUnwindSafe(code))
}

/// Runs code whose panic nobody waits to hear of.
#[inline]
pub(crate) fn contain(culprit: impl std::fmt::Display, code: impl FnOnce()) {
    if let Err(payload) = catch(code) {
        dismiss(&culprit, payload);
    }
}

/// Reports a panic that has been caught, and drops it.
#[cold]
pub(crate) fn dismiss(culprit: &dyn std::fmt::Display, payload: Payload) {
    report(culprit, &payload);
    // The payload's own destructor may panic, and so may that panic's.
    if let Err(second) = catch(|| drop(payload)) {
        std::mem::forget(second);
    }
}

/// Any executor's waker may be handed to a channel or a timer.
#[inline]
pub(crate) fn wake(waker: Waker) {
    contain("a waker", || waker.wake());
}

/// Logs and counts a panic.
#[cold]
pub(crate) fn report(culprit: &dyn std::fmt::Display, payload: &Payload) {
    local::with(|local| local.shared().counters.panics.add(1));
    tracing::error!("{culprit} panicked: {}", message(payload));
}

pub(crate) fn message(payload: &Payload) -> &str {
    let text = payload.downcast_ref::<&str>().copied();
    text.or_else(|| payload.downcast_ref::<String>().map(String::as_str))
        .unwrap_or("(no message)")
}
