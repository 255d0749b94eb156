//! A channel over any mio source.

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use mio::Interest;
use mio::event::Source;

use super::info::ChannelInfo;
use super::registered::Registered;
use crate::event_loop::local;
use crate::io_error::invalid;
use crate::sys::{EDGE_TRIGGERED, MioSource, Ready, SelectorHandle};

/// Any nonblocking [`mio::event::Source`], registered with one loop: a pipe, a serial port, a
/// netlink socket.
///
/// Readiness is a hint, and stays set until an operation made through this type returns
/// `WouldBlock`. [`read_with`](Self::read_with) and [`write_with`](Self::write_with) see to that.
/// mio's poll(2) and Windows selectors report some sources only once, so with those a waiting task
/// is also told every 25 ms that its source is ready.
///
/// ```
/// # #[cfg(unix)]
/// # loopgroup::block_on(async {
/// use loopgroup::net::SourceChannel;
/// use loopgroup::net::mio::{Interest, unix::pipe};
/// use std::io::{Read, Write};
///
/// let (sender, receiver) = pipe::new()?;
/// let sender = SourceChannel::new(sender, Interest::WRITABLE)?;
/// let receiver = SourceChannel::new(receiver, Interest::READABLE)?;
///
/// sender.write_with(|mut pipe| pipe.write(b"ping")).await?;
/// let mut buf = [0; 16];
/// let len = receiver.read_with(|mut pipe| pipe.read(&mut buf)).await?;
/// assert_eq!(&buf[..len], b"ping");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// Every waiting method fails once the channel's loop has stopped, and with `InvalidInput` for a
/// direction that the source was not registered for.
///
/// # Cancel safety
///
/// Any of these futures may be dropped: an operation has either run and been returned, or not run.
pub struct SourceChannel<S: Source> {
    io: Registered<MioSource<S>>,
    interest: Interest,
}

channel!(SourceChannel<S: Source>);

impl<S: Source> SourceChannel<S> {
    /// Registers `source` with the current loop. Dropping the channel deregisters and drops it.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if the selector refuses the source, as epoll
    /// does a regular file.
    pub fn new(source: S, interest: Interest) -> io::Result<Self> {
        let attach = |selector: &SelectorHandle, token| selector.register(source, interest, token);
        let io = Registered::new(ChannelInfo::new(None, None)?, attach)?;
        Ok(Self { io, interest })
    }

    /// The source.
    pub fn get_ref(&self) -> &S {
        self.io.source().get_ref()
    }

    /// Waits until a read is worth [trying](Self::try_io).
    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_readable(cx)).await
    }

    /// Waits until a write is worth [trying](Self::try_io).
    pub async fn writable(&self) -> io::Result<()> {
        poll_fn(|cx| self.poll_writable(cx)).await
    }

    /// [`readable`](Self::readable), for a hand-written future or an `AsyncRead`.
    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_with(cx, Interest::READABLE, |_| Ok(()))
    }

    /// [`writable`](Self::writable), for a hand-written future or an `AsyncWrite`.
    pub fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_with(cx, Interest::WRITABLE, |_| Ok(()))
    }

    /// Runs a nonblocking operation once. If it returns `WouldBlock`, the source counts as not
    /// ready for `interest` until its next event.
    pub fn try_io<T>(
        &self,
        interest: Interest,
        operation: impl FnOnce(&S) -> io::Result<T>,
    ) -> io::Result<T> {
        let wanted = self.flags(interest)?;
        (self.io).attempt(|source, cx| cx.mio().try_io(wanted, |_| operation(source.get_ref())))
    }

    /// Repeats a nonblocking read, each time the source is readable, until it does not block.
    pub async fn read_with<T>(&self, mut read: impl FnMut(&S) -> io::Result<T>) -> io::Result<T> {
        poll_fn(|cx| self.poll_with(cx, Interest::READABLE, &mut read)).await
    }

    /// Repeats a nonblocking write, each time the source is writable, until it does not block.
    pub async fn write_with<T>(&self, mut write: impl FnMut(&S) -> io::Result<T>) -> io::Result<T> {
        poll_fn(|cx| self.poll_with(cx, Interest::WRITABLE, &mut write)).await
    }

    fn poll_with<T>(
        &self,
        cx: &Context<'_>,
        interest: Interest,
        mut operation: impl FnMut(&S) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        let wanted = self.flags(interest)?;
        let polled = self.io.poll(cx, |source, cx| {
            cx.mio().poll_io(wanted, |_| operation(source.get_ref()))
        });
        if !EDGE_TRIGGERED && polled.is_pending() {
            self.assume_ready_later(wanted);
        }
        polled
    }

    /// The poll(2) selector reports a source once, until mio sees an operation on it block. mio
    /// sees none on a `SourceFd`, and rearming takes a `&mut S`. So readiness is assumed now and then.
    #[cold]
    fn assume_ready_later(&self, wanted: Ready) {
        struct AssumeReady(ChannelInfo, Ready);

        impl Wake for AssumeReady {
            fn wake(self: Arc<Self>) {
                self.0.announce(self.1);
            }
        }

        let info = self.io.info();
        let waker = Waker::from(Arc::new(AssumeReady(info.clone(), wanted)));
        local::run_on(info.event_loop().id(), move |_| local::retry_later(&waker));
    }

    fn flags(&self, wanted: Interest) -> io::Result<Ready> {
        if self.interest.add(wanted) != self.interest {
            let problem = format!(
                "cannot wait for {wanted:?} on a source registered for {:?}",
                self.interest
            );
            return Err(invalid(problem));
        }
        let when = |wanted, flag| if wanted { flag } else { Ready::NONE };
        Ok(when(wanted.is_readable(), Ready::READ) | when(wanted.is_writable(), Ready::WRITE))
    }
}
