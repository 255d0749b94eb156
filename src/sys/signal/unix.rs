//! Signals on Unix, through signal-hook, which lets several handlers share a signal.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Instant;
use std::{io, process};

use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use signal_hook::low_level;
pub(crate) use signal_hook::{consts, low_level::signal_name};

use super::stop::StopState;

/// signal-hook panics if it is asked to catch any other signal.
pub(crate) fn is_catchable(signal: i32) -> bool {
    (1..128).contains(&signal) && !consts::FORBIDDEN.contains(&signal)
}

/// Catches signals while it exists. The handlers write a byte to a socket pair for each.
///
/// The order of the fields matters. `delivery` drops its reading end before it removes its
/// handlers, and a handler that writes with no reader left raises `SIGPIPE`.
pub(crate) struct SignalPipe {
    delivery: SignalDelivery<Arc<UnixStream>, SignalOnly>,
    reader: Arc<UnixStream>,
}

impl SignalPipe {
    /// Catches nothing yet.
    pub(crate) fn new() -> io::Result<Self> {
        let (reader, writer) = UnixStream::pair()?;
        reader.set_nonblocking(true)?;
        // A handler must never wait for room, whatever the system makes of `MSG_DONTWAIT`.
        writer.set_nonblocking(true)?;
        let reader = Arc::new(reader);
        let delivery = SignalDelivery::with_pipe(reader.clone(), writer, SignalOnly, [0; 0])?;
        Ok(Self { delivery, reader })
    }

    /// A descriptor that becomes readable when a signal has come.
    pub(crate) fn reader(&self) -> io::Result<UnixStream> {
        self.reader.try_clone()
    }

    /// `signal` must be [catchable](is_catchable).
    pub(crate) fn catch(&self, signal: i32) -> io::Result<()> {
        self.delivery.handle().add_signal(signal)
    }

    /// Empties the socket, and gives the signals that have come since the last call.
    pub(crate) fn pending(&mut self) -> impl Iterator<Item = i32> {
        self.delivery.pending()
    }
}

/// The handler itself ends the process, because every loop may be stuck.
#[expect(unsafe_code, reason = "a signal handler has no safe wrapper")]
pub(super) fn install_stop_handler(state: &'static StopState) -> io::Result<()> {
    let start = Instant::now();
    for signal in [consts::SIGINT, consts::SIGTERM] {
        let handler = move || {
            if state.request(start.elapsed()) {
                end_process(signal);
            }
        };
        // SAFETY: the handler must be async-signal-safe, and must not panic. It uses atomics,
        // `clock_gettime`, `getpid`, and signal-hook's `exit` and `emulate_default_handler`, which
        // are made for handlers. `elapsed` saturates, and no uptime overflows a `Duration`.
        unsafe { low_level::register(signal, handler) }?;
    }
    Ok(())
}

/// Dies of `signal` where it can, since a shell stops its script only if a command died of Ctrl-C.
fn end_process(signal: i32) -> ! {
    // The kernel discards a signal that would kill PID 1, and signal-hook would then abort.
    if process::id() != 1 {
        let _ = low_level::emulate_default_handler(signal);
    }
    low_level::exit(128 + signal)
}
