//! The seam, for a loop: waiting for events, and being woken.

use std::io;
use std::task::Waker;

use super::mio_backend::{MioContext, MioHandle, MioSelector, Wait};
use super::readiness::{Readiness, Ready};

/// The side of a back end that one thread owns.
pub(crate) enum Selector {
    Mio(MioSelector),
}

impl Selector {
    pub(crate) fn open() -> io::Result<(Self, SelectorHandle)> {
        let (selector, handle) = MioSelector::open()?;
        Ok((Self::Mio(selector), SelectorHandle::Mio(handle)))
    }

    /// For a caller that waits in its own way until the selector has events: returns the timeout
    /// that it must wait with.
    #[cfg(feature = "tokio-runtime")]
    pub(crate) fn prepare_wait(&mut self, wait: Wait) -> Option<std::time::Duration> {
        match self {
            Self::Mio(selector) => selector.prepare_wait(wait),
        }
    }

    /// Waits, and then passes the token and readiness of every source that has news to `record`.
    /// `sources` is how many are registered.
    #[inline]
    pub(crate) fn wait(
        &mut self,
        wait: Wait,
        sources: usize,
        record: impl FnMut(usize, Ready),
    ) -> io::Result<()> {
        match self {
            Self::Mio(selector) => selector.wait(wait, sources, record),
        }
    }
}

/// The side of a back end that any thread may use.
pub(crate) enum SelectorHandle {
    Mio(MioHandle),
}

impl SelectorHandle {
    /// Ends the selector's current wait, or else its next.
    pub(crate) fn wake(&self) -> io::Result<()> {
        self.mio().wake()
    }

    /// Lets go of every descriptor, so that a handle which outlives its selector holds none.
    pub(crate) fn close(&self) {
        self.mio().close();
    }

    /// Every back end takes mio's sources, since `SourceChannel` does.
    #[inline]
    pub(crate) fn mio(&self) -> &MioHandle {
        match self {
            Self::Mio(handle) => handle,
        }
    }
}

/// What an operation on a socket is lent.
#[derive(Clone, Copy)]
pub(crate) struct IoContext<'a> {
    /// Woken when an operation that was pending is worth polling again.
    pub(crate) waker: &'a Waker,
    /// Where the socket's events are recorded. Once it says `STOPPED`, operations fail.
    pub(crate) readiness: &'a Readiness,
    pub(crate) selector: &'a SelectorHandle,
}

impl<'a> IoContext<'a> {
    #[inline]
    pub(crate) fn mio(self) -> MioContext<'a> {
        MioContext {
            waker: self.waker,
            readiness: self.readiness,
            handle: self.selector.mio(),
        }
    }
}
