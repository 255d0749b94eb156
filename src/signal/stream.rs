//! A stream of Unix signals.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use futures_core::Stream;

use crate::event_loop::local;
use crate::io_error::{Doing, invalid};
use crate::net::Registered;
use crate::sys::Socket;
use crate::sys::signal::{
    STOP_SIGNALS, SignalPipe, SignalSource, consts, is_catchable, signal_name,
};

/// A Unix signal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signal(i32);

impl Signal {
    /// `SIGHUP`: the terminal has gone, or by custom, "reload your configuration".
    pub const HANGUP: Self = Self(consts::SIGHUP);
    /// `SIGINT`: Ctrl-C.
    pub const INTERRUPT: Self = Self(consts::SIGINT);
    /// `SIGQUIT`: Ctrl-\.
    pub const QUIT: Self = Self(consts::SIGQUIT);
    /// `SIGTERM`: a request to end.
    pub const TERMINATE: Self = Self(consts::SIGTERM);
    /// `SIGCHLD`: a child process has ended or stopped.
    pub const CHILD: Self = Self(consts::SIGCHLD);
    /// `SIGUSR1`.
    pub const USER_1: Self = Self(consts::SIGUSR1);
    /// `SIGUSR2`.
    pub const USER_2: Self = Self(consts::SIGUSR2);

    /// The signal with this number.
    pub const fn from_raw(number: i32) -> Self {
        Self(number)
    }

    /// The signal's number.
    pub const fn as_raw(self) -> i32 {
        self.0
    }
}

impl fmt::Debug for Signal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match signal_name(self.0) {
            Some(name) => f.write_str(name),
            None => write!(f, "signal {}", self.0),
        }
    }
}

/// A [`Stream`] of the signals that the process receives. It ends when its loop stops.
///
/// Every stream gets every signal that it asked for, though repeats that come before it is polled
/// may count as one. A signal that has been caught once never gets its default action back: with
/// no stream left, it is ignored. The exceptions are `SIGINT` and `SIGTERM` after a call of
/// [`shutdown`](super::shutdown): once its future has resolved or been dropped, they end the process
/// as described there.
///
/// ```no_run
/// use loopgroup::signal::{Signal, Signals};
///
/// # loopgroup::block_on(async {
/// let mut hangups = Signals::new([Signal::HANGUP])?;
/// while hangups.recv().await.is_some() {
///     println!("reloading");
/// }
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
pub struct Signals(SignalSource<PipedSignals>);

impl Signals {
    /// Catches `signals` from this call on, through the current loop.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or for a signal that cannot be caught and
    /// survived, such as `SIGKILL` or `SIGSEGV`.
    pub fn new(signals: impl IntoIterator<Item = Signal>) -> io::Result<Self> {
        let signals: Vec<_> = signals.into_iter().collect();
        if let Some(signal) = signals.iter().find(|signal| !is_catchable(signal.0)) {
            return Err(invalid(format!("{signal:?} cannot be caught")));
        }
        local::check("`Signals::new`")?;
        let numbers = Vec::from_iter(signals.into_iter().map(Signal::as_raw));
        SignalSource::new(&numbers, || PipedSignals::new(&numbers)).map(Self)
    }

    /// Waits for the next signal. Returns `None` once the stream's loop has stopped.
    ///
    /// # Cancel safety
    ///
    /// No signal is lost if this future is dropped.
    pub async fn recv(&mut self) -> Option<Signal> {
        poll_fn(|cx| Pin::new(&mut *self).poll_next(cx)).await
    }
}

impl Stream for Signals {
    type Item = Signal;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Signal>> {
        Pin::new(&mut self.0)
            .poll_next(cx)
            .map(|number| number.map(Signal))
    }
}

impl fmt::Debug for Signals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Signals").finish_non_exhaustive()
    }
}

pub(super) fn stop_requests() -> io::Result<Signals> {
    Signals::new(STOP_SIGNALS.map(Signal))
}

/// The system's signals, whose handlers wake the current loop through a pipe.
struct PipedSignals {
    /// The reading end of `pipe`. A byte there says that signals may be pending.
    io: Registered<Socket<UnixStream>>,
    pipe: SignalPipe,
    received: VecDeque<i32>,
}

impl PipedSignals {
    fn new(signals: &[i32]) -> io::Result<Self> {
        let pipe = SignalPipe::new()?;
        let io = Registered::socket(pipe.reader()?, None)?;
        // Catching comes last, because a signal never gets its default action back.
        for &signal in signals {
            pipe.catch(signal)
                .doing(|| format!("cannot catch {:?}", Signal(signal)))?;
        }
        let received = VecDeque::new();
        Ok(Self { io, pipe, received })
    }
}

impl Stream for PipedSignals {
    type Item = i32;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<i32>> {
        let Self { io, pipe, received } = &mut *self;
        while received.is_empty() {
            let read = io.poll(cx, |reader, cx| reader.poll_read(cx, &mut [0]));
            if !matches!(ready!(read), Ok(1)) {
                break;
            }
            received.extend(pipe.pending());
        }
        Poll::Ready(received.pop_front())
    }
}
