//! Any mio source, and the rule for operating on it.
//!
//! A source is registered once, for all the events that it will ever want. An operation is tried
//! while the cached readiness allows it, and `WouldBlock` is what clears that readiness. The
//! io_uring and simulated back ends follow this rule too.

use std::io;
use std::task::{Poll, Waker, ready};

use mio::event::Source;
use mio::{Interest, Token};

use super::selector::MioHandle;
use crate::sys::readiness::{ReaderSlot, Readiness, Ready, Snapshot};

/// One source's readiness, and the task that would wait for it.
#[derive(Clone, Copy)]
pub(crate) struct MioContext<'a> {
    pub(in crate::sys) waker: &'a Waker,
    pub(in crate::sys) readiness: &'a Readiness,
    pub(in crate::sys) reader: Option<&'a ReaderSlot>,
}

impl MioContext<'_> {
    /// Resolves when an operation is worth trying.
    #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
    pub(crate) fn poll_ready(self, wanted: Ready) -> Poll<io::Result<Snapshot>> {
        let seen = self.readiness.poll(wanted, self.waker, self.reader);
        seen.map(unless_stopped)
    }

    /// Repeats a nonblocking operation until it does not block. Each try is given the readiness that allowed it.
    #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
    pub(crate) fn poll_io<T>(
        self,
        wanted: Ready,
        mut operation: impl FnMut(Snapshot) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        // The first try stands apart, so that it does not pay for setting the loop up.
        let mut seen = ready!(self.poll_ready(wanted))?;
        let mut result = operation(seen);
        while let Err(error) = &result {
            std::hint::cold_path();
            match error.kind() {
                io::ErrorKind::WouldBlock => self.readiness.clear(wanted, seen),
                // A user's operation may be interrupted every time, and must not keep the thread.
                io::ErrorKind::Interrupted => {
                    self.waker.wake_by_ref();
                    return Poll::Pending;
                }
                _ => break,
            }
            seen = ready!(self.poll_ready(wanted))?;
            result = operation(seen);
        }
        Poll::Ready(result)
    }

    /// Tries an operation once, whatever the readiness, and clears `wanted` if it would block.
    pub(crate) fn try_io<T>(
        self,
        wanted: Ready,
        operation: impl FnOnce(Snapshot) -> io::Result<T>,
    ) -> io::Result<T> {
        let seen = unless_stopped(self.readiness.snapshot())?;
        operation(seen).inspect_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                self.readiness.clear(wanted, seen);
            }
        })
    }
}

/// The error is blank. The channel replaces it with one that says who stopped the source.
#[inline]
fn unless_stopped(seen: Snapshot) -> io::Result<Snapshot> {
    if seen.has(Ready::STOPPED) {
        std::hint::cold_path();
        Err(io::ErrorKind::Other.into())
    } else {
        Ok(seen)
    }
}

/// A source that is registered with mio.
pub(crate) struct MioSource<S> {
    source: S,
    token: u32,
}

impl<S: Source> MioSource<S> {
    pub(crate) fn register(
        mut source: S,
        interest: Interest,
        handle: &MioHandle,
        token: usize,
    ) -> io::Result<Self> {
        handle.with_registry(|registry| registry.register(&mut source, Token(token), interest))?;
        let token = token as u32;
        Ok(Self { source, token })
    }

    /// Returns the token that the source had.
    pub(in crate::sys) fn deregister(&mut self, handle: &MioHandle) -> usize {
        // This fails only for a source that the selector has already let go of.
        let _ = handle.with_registry(|registry| registry.deregister(&mut self.source));
        self.token()
    }
}

impl<S> MioSource<S> {
    #[inline]
    pub(in crate::sys) fn token(&self) -> usize {
        self.token as usize
    }

    #[inline]
    pub(crate) fn get_ref(&self) -> &S {
        &self.source
    }

    /// Has the poll(2) selector watch the source again, even if it let go of it at an error.
    #[cfg(unix)]
    pub(in crate::sys) fn rearm(&self, handle: &MioHandle, interest: Interest) -> io::Result<()>
    where
        S: std::os::fd::AsFd,
    {
        use std::os::fd::AsRawFd;

        let source = &mut mio::unix::SourceFd(&self.source.as_fd().as_raw_fd());
        let token = Token(self.token());
        handle.with_registry(|registry| {
            let rearmed = registry.reregister(source, token, interest);
            match rearmed.or_else(|_| registry.register(source, token, interest)) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
                result => result,
            }
        })
    }
}
