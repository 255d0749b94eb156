//! Signals, delivered through a loop's own selector.

#[cfg(unix)]
mod stream;

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use futures_core::Stream;

use crate::sys::signal::StopGuard;
#[cfg(windows)]
use crate::sys::signal::{StopRequests, stop_requests};
#[cfg(unix)]
pub use stream::{Signal, Signals};
#[cfg(unix)]
use stream::{Signals as StopRequests, stop_requests};

/// Catches Ctrl-C and SIGTERM from this call on, and returns a future that resolves at the first.
///
/// One request to stop often arrives twice, as it does from timeout(1), so for a second after the
/// first signal no other ends the process. A later one does, even if every loop is stuck, so that a
/// drain can be cut short. So does the first, if the future has been dropped. The process dies of
/// the signal, or as PID 1, which cannot, exits with 128 plus the signal's number.
///
/// Each call waits for the next signal, which may be a copy of one that came before the call.
///
/// On Windows it catches Ctrl-C and Ctrl-Break. Closing the console ends the process with no drain.
///
/// ```no_run
/// # loopgroup::block_on(async {
/// let stop = loopgroup::signal::shutdown()?;
/// println!("ready");
/// stop.await;
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// Fails if the calling thread runs no loop, or if the handlers cannot be installed.
pub fn shutdown() -> io::Result<ShutdownSignal> {
    crate::event_loop::local::check("`signal::shutdown`")?;
    Ok(ShutdownSignal(Some((stop_requests()?, StopGuard::new()?))))
}

/// The future of [`shutdown`]. On Unix it also resolves if the loop that it was made on stops.
#[must_use = "dropping it lets the next signal end the process"]
pub struct ShutdownSignal(
    /// The order of the two matters. On Unix a signal can wake the task while another thread is still
    /// in the handler, and has yet to see that the signal is awaited. Dropping the requests waits for
    /// that thread, so the guard goes second, or the first signal would end the process.
    Option<(StopRequests, StopGuard)>,
);

impl fmt::Debug for ShutdownSignal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ShutdownSignal").finish_non_exhaustive()
    }
}

impl Future for ShutdownSignal {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some((requests, _)) = &mut self.0 {
            ready!(Pin::new(requests).poll_next(cx));
        }
        self.0 = None;
        Poll::Ready(())
    }
}

impl futures_core::FusedFuture for ShutdownSignal {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}

/// The signal that asks `run` for a restart.
pub(crate) struct RestartRequests(StopRequests);

impl RestartRequests {
    pub(crate) fn new(_signal: i32) -> io::Result<Self> {
        cfg_select! {
            unix => Signals::new([Signal::from_raw(_signal)]).map(Self),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    pub(crate) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        match Pin::new(&mut self.0).poll_next(cx) {
            Poll::Ready(Some(_)) => Poll::Ready(()),
            _ => Poll::Pending,
        }
    }
}
