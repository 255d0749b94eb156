//! The back ends, and every call to the operating system. Nothing here knows of loops or tasks.
//!
//! [`Selector`] and [`Socket`] are the seam. Their methods are whole operations, such as "wait" or
//! "read", and how an operation comes about is the back end's affair. Both are enums, which cost
//! nothing in a build with one back end.

mod backend;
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
#[cfg(all(feature = "io-uring", target_os = "linux"))]
mod uring_backend;
pub(crate) mod zero_copy;

use std::time::Instant;

pub use backend::Backend;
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
