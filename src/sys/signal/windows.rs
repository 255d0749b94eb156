//! Ctrl-C and Ctrl-Break on Windows, through ctrlc, which calls its handler on a thread of its own.
//!
//! Closing the console cannot start a drain. Windows ends the process when the console handler
//! returns, and ctrlc's returns as soon as it has woken that thread.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;
use std::{io, mem, panic, process};

use futures_channel::mpsc::{UnboundedReceiver, UnboundedSender, unbounded};

use super::stop::StopState;

/// `STATUS_CONTROL_C_EXIT`, with which Windows itself ends a process on Ctrl-C.
const INTERRUPTED: i32 = 0xC000_013A_u32 as i32;

/// A stream that ends at the next request to stop.
pub(super) fn subscribe() -> UnboundedReceiver<i32> {
    let (sender, receiver) = unbounded();
    let mut senders = senders();
    senders.retain(|sender| !sender.is_closed());
    senders.push(sender);
    receiver
}

fn senders() -> MutexGuard<'static, Vec<UnboundedSender<i32>>> {
    static SENDERS: Mutex<Vec<UnboundedSender<i32>>> = Mutex::new(Vec::new());
    SENDERS.lock().unwrap_or_else(PoisonError::into_inner)
}

pub(super) fn install_stop_handler(state: &'static StopState) -> io::Result<()> {
    let start = Instant::now();
    let handler = move || {
        if state.request(start.elapsed()) {
            process::exit(INTERRUPTED);
        }
        let senders = mem::take(&mut *senders());
        for sender in senders {
            // A waker that panics must not end ctrlc's thread, which the forced exit needs.
            let _ = panic::catch_unwind(panic::AssertUnwindSafe(|| drop(sender)));
        }
    };
    ctrlc::set_handler(handler).map_err(io::Error::other)
}
