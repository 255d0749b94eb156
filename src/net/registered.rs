//! A source that is registered with a loop. Every kind of channel is one of these.
//!
//! It is registered once, for all the events that it will ever want. An operation is tried while
//! the cached readiness allows it, and `WouldBlock` is what clears that readiness.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use mio::Interest;
use mio::event::Source;

use super::ChannelInfo;
use crate::event_loop::io_error::Doing;
use crate::event_loop::{EDGE_TRIGGERED, Readiness, Ready, Snapshot, budget, local};

/// What it proves when a read returns less than was asked for.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ShortRead {
    /// The source is empty, and more data will bring a new event.
    Drained,
    Nothing,
}

pub(crate) struct Registered<S: Source> {
    source: S,
    token: u32,
    info: ChannelInfo,
}

impl<S: Source> Registered<S> {
    /// Registers a socket with the current loop.
    ///
    /// It is assumed to be ready, since a new socket can nearly always be written, and its first
    /// request has often arrived. A wrong guess costs one system call, and a right one saves a turn.
    pub(crate) fn socket(
        source: S,
        interest: Interest,
        peer: Option<SocketAddr>,
    ) -> io::Result<Self> {
        Self::new(
            source,
            interest,
            ChannelInfo::assuming(Ready::READ | Ready::WRITE, peer)?,
        )
    }

    /// `info` must be new, and so of the current loop.
    pub(crate) fn new(mut source: S, interest: Interest, info: ChannelInfo) -> io::Result<Self> {
        let local = local::require("a channel");
        let token = local
            .register(&mut source, interest, info.0.clone())
            .doing(|| {
                format!(
                    "cannot register a channel with event loop {}",
                    info.event_loop().name()
                )
            })?;
        info.event_loop().shared.counters.channels.increment();
        Ok(Self {
            source,
            token: token as u32,
            info,
        })
    }

    #[inline]
    pub(crate) fn source(&self) -> &S {
        &self.source
    }

    #[inline]
    pub(crate) fn info(&self) -> &ChannelInfo {
        &self.info
    }

    #[inline]
    fn readiness(&self) -> &Readiness {
        &self.info.0.readiness
    }

    /// Resolves when an operation is worth trying and the task has the budget for it.
    #[inline(always)]
    pub(crate) fn poll_ready(&self, cx: &Context<'_>, wanted: Ready) -> Poll<io::Result<Snapshot>> {
        let event_loop = self.info.event_loop();
        if !event_loop.in_event_loop() {
            event_loop.shared.counters.off_loop_polls.increment();
        }
        let seen = ready!(self.readiness().poll(wanted, cx.waker()));
        ready!(budget::poll_spend(cx));
        Poll::Ready(self.unless_stopped(seen))
    }

    #[inline]
    fn unless_stopped(&self, seen: Snapshot) -> io::Result<Snapshot> {
        if seen.has(Ready::STOPPED) {
            Err(self.info.event_loop().stopped_error())
        } else {
            Ok(seen)
        }
    }

    /// Repeats a nonblocking operation until it does not block.
    #[inline(always)]
    pub(crate) fn poll_io<T>(
        &self,
        cx: &Context<'_>,
        wanted: Ready,
        mut operation: impl FnMut(&S) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.poll_seeing(cx, wanted, |_| operation(&self.source))
    }

    #[inline(always)]
    fn poll_seeing<T>(
        &self,
        cx: &Context<'_>,
        wanted: Ready,
        mut operation: impl FnMut(Snapshot) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        loop {
            let seen = ready!(self.poll_ready(cx, wanted))?;
            match operation(seen) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.would_block(wanted, seen)
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return Poll::Ready(result),
            }
        }
    }

    /// Where the selector needs it, mio has just rearmed the source.
    #[inline]
    fn would_block(&self, wanted: Ready, seen: Snapshot) {
        self.readiness().clear(wanted, seen);
        self.info.event_loop().repeat_wake_up();
    }

    /// The poll(2) selector lets go of a source at its first error, and mio then gives `NotFound`
    /// in place of `WouldBlock`. This undoes both, for a socket that outlives its errors.
    #[cfg(unix)]
    pub(crate) fn revive(&self, error: io::Error, interest: Interest) -> io::Error
    where
        S: std::os::fd::AsRawFd,
    {
        if EDGE_TRIGGERED || error.kind() != io::ErrorKind::NotFound {
            return error;
        }
        let source = &mut mio::unix::SourceFd(&self.source.as_raw_fd());
        match self
            .info
            .event_loop()
            .restore(source, self.token as usize, interest)
        {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => error,
            _ => io::ErrorKind::WouldBlock.into(),
        }
    }

    pub(crate) async fn io<T>(
        &self,
        wanted: Ready,
        mut operation: impl FnMut(&S) -> io::Result<T>,
    ) -> io::Result<T> {
        poll_fn(|cx| self.poll_io(cx, wanted, &mut operation)).await
    }

    /// Tries an operation once, and notes it if it would block.
    pub(crate) fn try_io<T>(
        &self,
        wanted: Ready,
        operation: impl FnOnce(&S) -> io::Result<T>,
    ) -> io::Result<T> {
        let seen = self.unless_stopped(self.readiness().snapshot())?;
        operation(&self.source).inspect_err(|error| {
            if error.kind() == io::ErrorKind::WouldBlock {
                self.would_block(wanted, seen);
            }
        })
    }

    /// Reads into `room` bytes, and spares the next call a read that could only block.
    #[inline(always)]
    pub(crate) fn poll_read(
        &self,
        cx: &Context<'_>,
        short_read: ShortRead,
        room: usize,
        mut read: impl FnMut(&S) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.poll_seeing(cx, Ready::READ, |seen| {
            let count = read(&self.source)?;
            // EOF and the data behind an urgent byte have had their event, and will get no other.
            let more_behind = seen.has(Ready::PEER_CLOSED | Ready::URGENT);
            if short_read == ShortRead::Drained && 0 < count && count < room && !more_behind {
                self.readiness().clear(Ready::READ, seen);
            }
            Ok(count)
        })
    }

    /// Accepts a connection, unless the listener's group is shutting down.
    pub(crate) async fn accept<T>(&self, accept: fn(&S) -> io::Result<T>) -> io::Result<T> {
        // The connection could not be registered, and would be lost.
        local::check("making a channel")?;
        let event_loop = self.info.event_loop();
        let mut shutdown = event_loop.shared.family.shutting_down.wait();
        poll_fn(|cx| {
            if shutdown.poll_set(cx.waker()).is_pending() {
                return self.poll_io(cx, Ready::READ, accept);
            }
            ready!(budget::poll_spend(cx));
            let name = event_loop.name();
            Poll::Ready(Err(io::Error::other(format!(
                "the listener is closed: event loop {name} is shutting down"
            ))))
        })
        .await
    }

    /// `rearm` has a selector that is not edge-triggered look at the source again.
    pub(crate) async fn peer_closed(&self, rearm: impl Fn() -> io::Result<()>) {
        const REARM_PERIOD: Duration = Duration::from_millis(100);
        let closed = || poll_fn(|cx| self.poll_ready(cx, Ready::PEER_CLOSED).map(drop));
        if EDGE_TRIGGERED {
            return closed().await;
        }
        // Such a selector stops watching a source that has unread data.
        while crate::time::timeout(REARM_PERIOD, closed()).await.is_err() {
            let _ = rearm();
            self.info.event_loop().repeat_wake_up();
        }
    }
}

impl<S: Source> Drop for Registered<S> {
    fn drop(&mut self) {
        let event_loop = self.info.event_loop();
        event_loop.deregister(&mut self.source, self.token as usize);
        // Before the socket closes, so that a peer which reconnects at once finds the place free.
        event_loop.shared.counters.channels.decrement();
        // A clone of the info may live on, and must not keep the wakers.
        let mut waiters = Vec::new();
        self.readiness().set(Ready::STOPPED, &mut waiters);
    }
}
