//! The back ends, and every call to the operating system. Nothing here knows of loops or tasks.
//!
//! The rest of the crate sees a back end only through [`Selector`] and [`Socket`]. Their methods are whole
//! operations, such as "wait" or "read", and a back end that is not built costs them nothing.
//!
//! Read in this order:
//!
//! 1. [`readiness`] remembers what the selector has said about one source, and who waits to hear more.
//! 2. [`mio_backend`] is the default back end, and has the rule for when an operation is tried.
//! 3. [`selector`] and [`socket`] choose between the back ends. [`backing`] makes a socket real or simulated.
//! 4. [`tcp`], [`udp`] and `unix` make sockets, which [`bindings`] may instead find among the inherited ones.
//! 5. `uring_backend` and `sim_backend` are the other two back ends.
//!
//! The other files stand alone. Each wraps one service of the system's, such as threads, signals or lookups.

/// On a thread of a simulation, returns what `$simulated` gives.
macro_rules! if_simulated {
    ($sim:pat => $simulated:expr) => {
        #[cfg(feature = "sim")]
        if let Some($sim) = $crate::sys::sim_backend::SimThread::current() {
            return $simulated;
        }
    };
}

/// For a [`Backing`](backing::Backing) that is simulated, returns what its form of an operation gives.
macro_rules! if_in_memory {
    ($backing:expr, $($operation:tt)+) => {
        #[cfg(feature = "sim")]
        if let $crate::sys::backing::Backing::Simulated(simulated) = &$backing {
            std::hint::cold_path();
            return simulated.$($operation)+;
        }
    };
}

mod backend;
mod backing;
pub(crate) mod bindings;
pub(crate) mod blocking_pool;
pub(crate) mod descriptors;
pub(crate) mod handover;
mod link;
pub(crate) mod lookup;
mod mio_backend;
mod readiness;
mod selector;
pub(crate) mod signal;
#[cfg(feature = "sim")]
pub(crate) mod sim_backend;
mod socket;
#[cfg(unix)]
mod socket_file;
pub(crate) mod tcp;
pub(crate) mod thread;
#[cfg(feature = "tokio-runtime")]
mod tokio_watch;
pub(crate) mod udp;
#[cfg(unix)]
pub(crate) mod unix;
#[cfg(all(feature = "io-uring", target_os = "linux"))]
mod uring_backend;
pub(crate) mod zero_copy;

use std::io;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

pub use backend::Backend;
pub(crate) use backing::Unattached;
pub(crate) use link::SocketLink;
pub(crate) use mio_backend::syscall::AsSockRef;
pub(crate) use mio_backend::{EDGE_TRIGGERED, MioSource, SocketKind, StreamKind, Wait};
pub(crate) use readiness::{ReaderSlot, Readiness, Ready};
pub(crate) use selector::{IoContext, Selector, SelectorHandle};
pub(crate) use socket::{Attached, ListenerKind, Socket};
#[cfg(feature = "tokio-runtime")]
pub(crate) use tokio_watch::TokioWatch;

/// The system's monotonic clock, or the simulation's.
#[inline]
pub(crate) fn now() -> Instant {
    if_simulated!(sim => sim.now());
    Instant::now()
}

#[inline]
pub(crate) fn is_simulated() -> bool {
    if_simulated!(_ => true);
    false
}

/// Fails in a simulation, where `what` would reach the real system.
fn refuse_if_simulated(what: &str) -> io::Result<()> {
    match is_simulated() {
        true => Err(not_simulated(what)),
        false => Ok(()),
    }
}

/// The system's errors on a datagram socket tell of one datagram, perhaps an earlier one, and leave the
/// socket usable. Those of a simulated system have no code.
pub(crate) fn concerns_one_datagram(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionRefused, HostUnreachable, InvalidInput, Unsupported};
    let is_simulated_error = matches!(
        error.kind(),
        ConnectionRefused | HostUnreachable | InvalidInput | Unsupported
    );
    error.raw_os_error().is_some() || (is_simulated() && is_simulated_error)
}

fn not_simulated(what: &str) -> io::Error {
    let cause = format!("{what} cannot be used in a simulation");
    io::Error::new(io::ErrorKind::Unsupported, cause)
}

/// Hands out numbers from zero. A simulation counts for itself, so that its numbers are the same in
/// every run.
pub(crate) struct Serial(AtomicU64);

impl Serial {
    pub(crate) const fn new() -> Self {
        Self(AtomicU64::new(0))
    }

    pub(crate) fn next(&'static self) -> u64 {
        if_simulated!(sim => sim.next_serial(std::ptr::from_ref(self).addr()));
        self.0.fetch_add(1, Ordering::Relaxed) // No other data depends on it.
    }
}

/// A seed for another crate's generator, so that its choices repeat with the simulation's.
#[cfg(feature = "quinn")]
pub(crate) fn simulated_seed() -> Option<[u8; 32]> {
    if_simulated!(sim => Some(sim.draw_seed()));
    None
}
