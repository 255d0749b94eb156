//! Ctrl-C on Windows, where a console handler runs on a thread of its own.

use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::task::{Context, Poll};

use crate::event_loop::sync::lock;
use crate::event_loop::{Latch, LatchWait};

/// `STATUS_CONTROL_C_EXIT`, with which Windows itself ends a process on Ctrl-C.
const INTERRUPTED: i32 = 0xC000_013A_u32 as i32;

/// The latch that the current listeners share. `None` until the handler has been installed.
static LISTENERS: Mutex<Option<Weak<Latch>>> = Mutex::new(None);

#[derive(Debug)]
pub(super) struct Listener(LatchWait);

impl Listener {
    pub(super) fn new() -> io::Result<Self> {
        let mut listeners = lock(&LISTENERS);
        if listeners.is_none() {
            ctrlc::set_handler(on_signal).map_err(io::Error::other)?;
        }
        let latch = waiting(&listeners).unwrap_or_default();
        *listeners = Some(Arc::downgrade(&latch));
        Ok(Self(latch.wait()))
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_set(cx.waker())
    }
}

fn waiting(listeners: &Option<Weak<Latch>>) -> Option<Arc<Latch>> {
    listeners
        .as_ref()?
        .upgrade()
        .filter(|latch| !latch.is_set())
}

fn on_signal() {
    let latch = waiting(&lock(&LISTENERS));
    if !latch.is_some_and(|latch| latch.set()) {
        std::process::exit(INTERRUPTED);
    }
}
