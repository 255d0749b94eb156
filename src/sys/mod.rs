//! The back ends, and every call to the operating system. Nothing here knows of loops or tasks.
//!
//! [`Selector`] and [`Socket`] are the seam. Each is an enum with a variant for each back end, and
//! their methods are whole operations, such as "wait" or "read". How an operation comes about is
//! the back end's affair. With one variant, the enums cost nothing.

pub(crate) mod lookup;
mod mio_backend;
mod readiness;
mod selector;
pub(crate) mod signal;
mod socket;
pub(crate) mod tcp;
pub(crate) mod thread;
#[cfg(feature = "tokio-runtime")]
mod tokio_watch;
#[cfg(unix)]
pub(crate) mod unix;

use std::time::Instant;

pub(crate) use mio_backend::{EDGE_TRIGGERED, MioSource, Wait};
pub(crate) use readiness::{Readiness, Ready};
pub(crate) use selector::{IoContext, Selector, SelectorHandle};
pub(crate) use socket::{Attached, ListenerKind, Socket, SocketKind};
#[cfg(feature = "tokio-runtime")]
pub(crate) use tokio_watch::TokioWatch;

/// The system's monotonic clock.
#[inline]
pub(crate) fn now() -> Instant {
    Instant::now()
}
