//! Catching signals, and ending the process at a request to stop that nothing listens for.

mod stop;
#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::io;
use std::sync::{Mutex, PoisonError};

pub(super) use stop::StopState;
#[cfg(unix)]
use unix::install_stop_handler;
#[cfg(unix)]
pub(crate) use unix::{SignalPipe, consts, is_catchable, signal_name};
#[cfg(windows)]
use windows::install_stop_handler;
#[cfg(windows)]
pub(crate) use windows::{StopRequests, stop_requests};

static STOP: StopState = StopState::new();

/// How many guards exist. `None` until the handler has been installed, which is for good.
static GUARDS: Mutex<Option<usize>> = Mutex::new(None);

/// Keeps the next request to stop from ending the process.
#[derive(Debug)]
pub(crate) struct StopGuard(());

impl StopGuard {
    pub(crate) fn new() -> io::Result<Self> {
        let mut guards = GUARDS.lock().unwrap_or_else(PoisonError::into_inner);
        STOP.set_awaited(true);
        if guards.is_none() {
            install_stop_handler(&STOP).inspect_err(|_| STOP.set_awaited(false))?;
        }
        *guards.get_or_insert(0) += 1;
        Ok(Self(()))
    }
}

impl Drop for StopGuard {
    fn drop(&mut self) {
        let mut guards = GUARDS.lock().unwrap_or_else(PoisonError::into_inner);
        *guards = guards.map(|count| count - 1);
        if *guards == Some(0) {
            STOP.set_awaited(false);
        }
    }
}
