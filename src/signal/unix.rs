//! Ctrl-C and SIGTERM on Unix.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use futures_core::Stream;
use signal_hook::flag;

use super::{Signal, Signals};
use crate::event_loop::sync::lock;

const SIGNALS: [Signal; 2] = [Signal::INTERRUPT, Signal::TERMINATE];

static HANDLERS: Mutex<Option<Handlers>> = Mutex::new(None);

/// A handler cannot be uninstalled, so these stay, and act as the default would when `fatal` is set.
struct Handlers {
    fatal: Arc<AtomicBool>,
    claims: usize,
}

impl Handlers {
    fn install() -> io::Result<Self> {
        let fatal = Arc::new(AtomicBool::new(false));
        for signal in SIGNALS {
            // They run in this order, so the first signal only makes the second fatal.
            flag::register_conditional_default(signal.as_raw(), fatal.clone())?;
            flag::register(signal.as_raw(), fatal.clone())?;
        }
        Ok(Self { fatal, claims: 0 })
    }
}

/// The order of the fields matters. A signal can wake the stream's task while another thread is
/// still in the handler, and has yet to look at `fatal`. Dropping the stream waits for that thread,
/// so the claim goes second, or the first signal would count as the second.
#[derive(Debug)]
pub(super) struct Listener {
    signals: Signals,
    _claim: Claim,
}

impl Listener {
    pub(super) fn new() -> io::Result<Self> {
        Ok(Self {
            signals: Signals::new(SIGNALS)?,
            _claim: Claim::new()?,
        })
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.signals).poll_next(cx).map(drop)
    }
}

/// Keeps the next signal from ending the process.
#[derive(Debug)]
struct Claim(());

impl Claim {
    fn new() -> io::Result<Self> {
        let mut installed = lock(&HANDLERS);
        let handlers = match &mut *installed {
            Some(handlers) => handlers,
            None => installed.insert(Handlers::install()?),
        };
        handlers.claims += 1;
        handlers.fatal.store(false, Ordering::SeqCst);
        Ok(Self(()))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        if let Some(handlers) = &mut *lock(&HANDLERS) {
            handlers.claims -= 1;
            handlers
                .fatal
                .fetch_or(handlers.claims == 0, Ordering::SeqCst);
        }
    }
}
