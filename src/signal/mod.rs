//! Signals, delivered through a loop's own selector.

#[cfg(unix)]
mod stream;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

#[cfg(unix)]
pub use stream::{Signal, Signals};
#[cfg(unix)]
use unix::Listener;
#[cfg(windows)]
use windows::Listener;

/// Catches Ctrl-C and SIGTERM from this call on, and returns a future that resolves at the first.
///
/// A second signal ends the process at once, so that a drain can be cut short. So does the first,
/// if the future has been dropped. On Windows it catches Ctrl-C, Ctrl-Break and the console's close.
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
    Ok(ShutdownSignal(Some(Listener::new()?)))
}

/// The future of [`shutdown`]. On Unix it also resolves if the loop that it was made on stops.
#[derive(Debug)]
#[must_use = "dropping it lets the next signal end the process"]
pub struct ShutdownSignal(Option<Listener>);

impl Future for ShutdownSignal {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(listener) = &mut self.0 {
            std::task::ready!(listener.poll(cx));
            self.0 = None;
        }
        Poll::Ready(())
    }
}

impl futures_core::FusedFuture for ShutdownSignal {
    fn is_terminated(&self) -> bool {
        self.0.is_none()
    }
}
