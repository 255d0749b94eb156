//! Catching signals, and ending the process at a request to stop that nothing listens for.
//!
//! [`stop`] decides which requests end the process. `unix` and `windows` install the handlers that ask it.

mod stop;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;

#[cfg(feature = "sim")]
use super::sim_backend::{Process, SimSignals};
pub(super) use stop::StopState;
#[cfg(unix)]
use unix::install_stop_handler;
#[cfg(unix)]
pub(crate) use unix::{SignalPipe, consts, is_catchable, signal_name};
#[cfg(windows)]
use windows::install_stop_handler;

/// The numbers of `SIGINT` and `SIGTERM`, which a simulation has on Windows too.
pub(crate) const STOP_SIGNALS: [i32; 2] = [2, 15];

/// A stream that ends at the next request to stop.
#[cfg(windows)]
pub(crate) type StopRequests = SignalSource<futures_channel::mpsc::UnboundedReceiver<i32>>;

#[cfg(windows)]
pub(crate) fn stop_requests() -> io::Result<StopRequests> {
    SignalSource::new(&STOP_SIGNALS, || Ok(windows::subscribe()))
}

static STOP: StopState = StopState::new();

/// The numbers of the signals that the process receives: from `S`, or from a simulation.
pub(crate) enum SignalSource<S> {
    System(S),
    #[cfg(feature = "sim")]
    Simulated(SimSignals),
}

impl<S> SignalSource<S> {
    /// `catch` must catch the real `_signals`.
    pub(crate) fn new(_signals: &[i32], catch: impl FnOnce() -> io::Result<S>) -> io::Result<Self> {
        if_simulated!(sim => Ok(Self::Simulated(sim.slot.process.catch(_signals))));
        catch().map(Self::System)
    }
}

impl<S: Stream<Item = i32> + Unpin> Stream for SignalSource<S> {
    type Item = i32;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<i32>> {
        match &mut *self {
            Self::System(signals) => Pin::new(signals).poll_next(cx),
            #[cfg(feature = "sim")]
            Self::Simulated(signals) => signals.poll_next(cx.waker()).map(Some),
        }
    }
}

/// Keeps the next request to stop from ending the process.
pub(crate) enum StopGuard {
    System,
    #[cfg(feature = "sim")]
    Simulated(std::sync::Arc<Process>),
}

impl StopGuard {
    pub(crate) fn new() -> io::Result<Self> {
        if_simulated!(sim => {
            let process = sim.slot.process.clone();
            process.stop.add_guard(|| Ok(())).map(|()| Self::Simulated(process))
        });
        STOP.add_guard(|| install_stop_handler(&STOP))?;
        Ok(Self::System)
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        match self {
            Self::System => STOP.remove_guard(),
            #[cfg(feature = "sim")]
            Self::Simulated(process) => process.stop.remove_guard(),
        }
    }
}
