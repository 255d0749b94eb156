//! What a loop asks of its back end: to wait for events, and to be woken.

use std::io;
use std::task::Waker;

use super::backend::Backend;
use super::mio_backend::{MioContext, MioHandle, MioSelector, MioSource, Wait};
use super::readiness::{ReaderSlot, Readiness, Ready};
#[cfg(feature = "sim")]
use super::sim_backend::{SimHandle, SimSelector};
#[cfg(all(feature = "io-uring", target_os = "linux"))]
use super::uring_backend::{UringHandle, UringSelector};

/// The side of a back end that one thread owns.
pub(crate) enum Selector {
    Mio(MioSelector),
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    Uring(Box<UringSelector>),
    #[cfg(feature = "sim")]
    Sim(SimSelector),
}

impl Selector {
    /// A loop that `waits_itself` blocks nowhere but in [`wait`](Self::wait). Any other waits in tokio.
    pub(crate) fn open(backend: Backend, waits_itself: bool) -> io::Result<(Self, SelectorHandle)> {
        if !waits_itself {
            super::refuse_if_simulated("`with_tokio`")?;
        }
        if_simulated!(sim => {
            let (selector, handle) = SimSelector::open(&sim);
            Ok((Self::Sim(selector), SelectorHandle::Sim(handle)))
        });
        match backend {
            Backend::Mio => {
                let (selector, handle) = MioSelector::open()?;
                Ok((Self::Mio(selector), SelectorHandle::Mio(handle)))
            }
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Backend::IoUring => {
                let (selector, handle) = UringSelector::open(waits_itself)?;
                Ok((Self::Uring(selector.into()), SelectorHandle::Uring(handle)))
            }
            #[cfg(not(all(feature = "io-uring", target_os = "linux")))]
            Backend::IoUring => Err(super::backend::not_built()),
        }
    }

    /// For a caller that waits in its own way until the selector has events: returns the timeout
    /// that it must wait with.
    #[cfg(feature = "tokio-runtime")]
    pub(crate) fn prepare_wait(&mut self, wait: Wait) -> Option<std::time::Duration> {
        match self {
            Self::Mio(selector) => selector.prepare_wait(wait),
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Self::Uring(selector) => {
                let wait = selector.fall_asleep(wait);
                selector.mio.prepare_wait(wait)
            }
            #[cfg(feature = "sim")]
            Self::Sim(_) => unreachable!("a simulation refuses tokio"),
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
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Self::Uring(selector) => selector.wait(wait, sources, record),
            #[cfg(feature = "sim")]
            Self::Sim(selector) => selector.wait(wait, record),
        }
    }

    /// Sends the output that the back end has accepted and still holds. It may block for that.
    /// Returns whether all of it went.
    pub(crate) fn finish(self) -> bool {
        match self {
            Self::Mio(_) => true,
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Self::Uring(selector) => selector.finish(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => true,
        }
    }

    /// In a simulation, a poll takes time, and another thread may run before the next.
    #[inline]
    pub(crate) fn after_poll(&self) {
        #[cfg(feature = "sim")]
        if let Self::Sim(selector) = self {
            selector.after_poll();
        }
    }
}

/// The side of a back end that any thread may use.
pub(crate) enum SelectorHandle {
    Mio(MioHandle),
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    Uring(UringHandle),
    #[cfg(feature = "sim")]
    Sim(SimHandle),
}

impl SelectorHandle {
    /// Ends the selector's current wait, or else its next.
    pub(crate) fn wake(&self) -> io::Result<()> {
        #[cfg(feature = "sim")]
        if let Self::Sim(handle) = self {
            handle.notifier.notify();
        }
        self.mio().wake()
    }

    /// Whether the calling thread is in the process, real or simulated, that opened it.
    pub(crate) fn is_of_this_process(&self) -> bool {
        #[cfg(feature = "sim")]
        if let Self::Sim(handle) = self {
            return handle.is_of_this_process();
        }
        !super::is_simulated()
    }

    /// Lets go of every descriptor, so that a handle which outlives its selector holds none.
    pub(crate) fn close(&self) {
        match self {
            Self::Mio(handle) => handle.close(),
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Self::Uring(handle) => handle.close(),
            #[cfg(feature = "sim")]
            Self::Sim(_) => {}
        }
    }

    /// Registers a source whose owner makes its own system calls.
    pub(crate) fn register<S: mio::event::Source>(
        &self,
        source: S,
        interest: mio::Interest,
        token: usize,
    ) -> io::Result<MioSource<S>> {
        super::refuse_if_simulated("`SourceChannel`")?;
        MioSource::register(source, interest, self.mio(), token)
    }

    /// Every back end takes mio's sources, since `SourceChannel` does.
    #[inline]
    pub(crate) fn mio(&self) -> &MioHandle {
        match self {
            Self::Mio(handle) => handle,
            #[cfg(all(feature = "io-uring", target_os = "linux"))]
            Self::Uring(handle) => handle.mio(),
            #[cfg(feature = "sim")]
            Self::Sim(handle) => &handle.mio,
        }
    }
}

/// What an operation on a socket needs from its task and its loop.
#[derive(Clone, Copy)]
pub(crate) struct IoContext<'a> {
    /// Woken when an operation that was pending is worth polling again.
    pub(crate) waker: &'a Waker,
    /// Where the socket's events are recorded. Once it says `STOPPED`, operations fail.
    pub(crate) readiness: &'a Readiness,
    /// `None` on any thread but the loop's.
    pub(crate) reader: Option<&'a ReaderSlot>,
    #[cfg_attr(
        windows,
        expect(dead_code, reason = "only Unix rearms a source or has a ring")
    )]
    pub(crate) selector: &'a SelectorHandle,
}

impl<'a> IoContext<'a> {
    #[inline]
    pub(crate) fn mio(self) -> MioContext<'a> {
        MioContext {
            waker: self.waker,
            readiness: self.readiness,
            reader: self.reader,
        }
    }
}
