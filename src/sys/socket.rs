//! What a channel asks of its back end: the operations on a socket.
//!
//! Each goes to the ring if the loop has one, to the simulation if the socket is simulated, and otherwise to the
//! system. Those that only UDP or Unix sockets have are in [`udp`](super::udp) and `unix`.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::task::Poll;

use mio::event::Source;
use socket2::SockRef;

use super::backing::{Backing, Unattached};
use super::mio_backend::{MioSource, SocketKind, StreamKind, syscall};
use super::readiness::{Ready, Snapshot};
use super::selector::{IoContext, SelectorHandle};
#[cfg(all(feature = "io-uring", target_os = "linux"))]
use super::uring_backend::UringStream;

/// On a loop that has a ring, returns what that back end's form of a stream's operation gives.
macro_rules! if_on_ring {
    ($socket:ident, $cx:ident, $($operation:tt)+) => {
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if K::SUITS_RING
            && let SelectorHandle::Uring(handle) = $cx.selector
        {
            let (source, cx) = (&*$socket.source, $cx.mio());
            return UringStream::<K> { source, cx, handle }.$($operation)+;
        }
    };
}

/// A listening socket's type.
pub(crate) trait ListenerKind: SocketKind {
    /// A connection that is attached to no selector yet.
    type Accepted: Send + 'static;

    fn poll_accept(listener: &Socket<Self>, cx: IoContext<'_>) -> Poll<io::Result<Self::Accepted>>;
}

/// What is attached to a selector, and must be detached before it is dropped.
pub(crate) trait Attached {
    /// Returns the token that it had.
    fn detach(&mut self, selector: &SelectorHandle) -> usize;
}

impl<S: Source> Attached for MioSource<S> {
    fn detach(&mut self, selector: &SelectorHandle) -> usize {
        self.deregister(selector.mio())
    }
}

/// A socket in the hands of a back end.
pub(crate) struct Socket<K: SocketKind> {
    /// io_uring's sockets are registered with mio too.
    pub(super) source: Backing<MioSource<K::Source>>,
}

impl<K: SocketKind> Attached for Socket<K> {
    fn detach(&mut self, selector: &SelectorHandle) -> usize {
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if let SelectorHandle::Uring(handle) = selector {
            handle.detach(self.source.token());
        }
        match &mut self.source {
            Backing::System(source) => source.detach(selector),
            #[cfg(feature = "sim")]
            Backing::Simulated(socket) => socket.detach(),
        }
    }
}

impl<K: SocketKind> Socket<K> {
    /// Has `selector` report the socket's events under `token`.
    pub(crate) fn attach(
        socket: Unattached<K>,
        selector: &SelectorHandle,
        token: usize,
    ) -> io::Result<Self> {
        let source = match (socket, selector) {
            #[cfg(feature = "sim")]
            (Backing::Simulated(mut socket), SelectorHandle::Sim(handle)) => {
                socket.attach(handle, token)?;
                Backing::Simulated(socket)
            }
            #[cfg(feature = "sim")]
            (Backing::Simulated(_), _) => return Err(super::not_simulated("a loop from outside")),
            #[cfg(feature = "sim")]
            (Backing::System(_), SelectorHandle::Sim(_)) => {
                return Err(super::not_simulated(
                    "a Unix socket, or one that loopgroup has not made,",
                ));
            }
            (Backing::System(socket), _) => {
                MioSource::register(socket.into_source(), K::INTEREST, selector.mio(), token)?
                    .into()
            }
        };
        Ok(Self { source })
    }

    /// The system's socket, if this [is one](Self::is_real).
    #[inline]
    pub(crate) fn get_ref(&self) -> &K::Source {
        self.source.get_ref()
    }

    /// The socket, real or simulated, for its options and its descriptor.
    #[inline]
    pub(crate) fn options(&self) -> &Backing<MioSource<K::Source>> {
        &self.source
    }

    /// Whether bytes may be moved through the descriptor.
    pub(crate) fn is_real(&self) -> bool {
        matches!(self.source, Backing::System(_))
    }

    /// For a TCP or UDP socket.
    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        self.source.local_addr()
    }

    /// Repeats an operation on a datagram socket until it does not block.
    pub(super) fn poll_datagram<T>(
        &self,
        cx: IoContext<'_>,
        wanted: Ready,
        mut operation: impl FnMut(Snapshot) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        cx.mio().poll_io(wanted, |seen| match operation(seen) {
            #[cfg(unix)]
            Err(error) if self.is_real() => {
                self.source.rearm_datagram(cx.selector.mio(), wanted, error)
            }
            result => result,
        })
    }
}

/// Streams.
impl<K: StreamKind> Socket<K> {
    #[inline]
    pub(crate) fn poll_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        (cx.mio()).poll_io(Ready::READ, |seen| self.read(cx, seen, buf, true))
    }

    /// Fails with `WouldBlock` where `poll_read` would wait.
    pub(crate) fn try_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> io::Result<usize> {
        (cx.mio()).try_io(Ready::READ, |seen| self.read(cx, seen, buf, false))
    }

    /// If `_may_yield`, the ring may fail with `Interrupted` to have the task polled again.
    #[inline]
    fn read(
        &self,
        cx: IoContext<'_>,
        seen: Snapshot,
        buf: &mut [u8],
        _may_yield: bool,
    ) -> io::Result<usize> {
        if_on_ring!(self, cx, read(seen, buf, _may_yield));
        if_in_memory!(self.source, read(buf));
        K::read(self.get_ref(), cx.readiness, seen, buf)
    }

    /// The system takes only so many buffers, so a short count does not show that the socket is empty.
    pub(crate) fn poll_read_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        cx.mio().poll_io(Ready::READ, |_| {
            if_on_ring!(self, cx, read_vectored(bufs));
            if_in_memory!(self.source, read_vectored(bufs));
            self.call(|socket| syscall::read_vectored(socket, bufs))
        })
    }

    /// Makes a system call through mio, which rearms a selector that is not edge-triggered if it would block.
    #[inline]
    fn call<T>(&self, call: impl FnOnce(&K::Source) -> io::Result<T>) -> io::Result<T> {
        K::try_io(self.get_ref(), || call(self.get_ref()))
    }

    /// Has `take` make its own system call, if there may be input and the system holds all of it.
    /// Otherwise this gives 0, and a read is called for.
    pub(crate) fn take_directly(
        &self,
        cx: IoContext<'_>,
        take: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        if !cx.readiness.snapshot().has(Ready::READ) {
            return Ok(0);
        }
        if_on_ring!(self, cx, take_directly(take));
        take()
    }

    /// As `poll_read`, but the input is left to be read.
    pub(crate) fn poll_peek(&self, cx: IoContext<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        cx.mio().poll_io(Ready::READ, |_| {
            if_on_ring!(self, cx, peek(buf));
            if_in_memory!(self.source, peek(buf));
            K::peek(self.get_ref(), buf)
        })
    }

    /// Resolves when `try_read` has input, EOF or an error to give.
    pub(crate) fn poll_readable(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        cx.mio().poll_io(Ready::READ, |seen| {
            if_on_ring!(self, cx, check_readable(seen));
            // A peek would take the error of a reset away from the read.
            if seen.has(Ready::PEER_CLOSED) {
                return Ok(());
            }
            // The cached readiness may be only a new socket's guess, so a peek confirms it.
            if_in_memory!(self.source, peek(&mut [0]).map(drop));
            K::peek(self.get_ref(), &mut [0]).map(drop)
        })
    }

    #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
    pub(crate) fn poll_write(&self, cx: IoContext<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        (cx.mio()).poll_io(Ready::WRITE, |seen| self.write(cx, seen, buf))
    }

    /// Fails with `WouldBlock` where `poll_write` would wait.
    pub(crate) fn try_write(&self, cx: IoContext<'_>, buf: &[u8]) -> io::Result<usize> {
        (cx.mio()).try_io(Ready::WRITE, |seen| self.write(cx, seen, buf))
    }

    #[inline]
    fn write(&self, _cx: IoContext<'_>, _seen: Snapshot, buf: &[u8]) -> io::Result<usize> {
        if_on_ring!(self, _cx, write(_seen, &[IoSlice::new(buf)]));
        if_in_memory!(self.source, write(buf));
        self.call(|socket| syscall::write(socket, buf))
    }

    #[inline]
    pub(crate) fn poll_write_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        cx.mio().poll_io(Ready::WRITE, |_seen| {
            if_on_ring!(self, cx, write(_seen, bufs));
            if_in_memory!(self.source, write_vectored(bufs));
            self.call(|socket| syscall::write_vectored(socket, bufs))
        })
    }

    /// Waits only while the last write was refused, and nothing has made room since.
    pub(crate) fn poll_writable(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        cx.mio().poll_ready(Ready::WRITE).map_ok(drop)
    }

    /// Resolves when all that was written has been handed to the system.
    #[inline]
    pub(crate) fn poll_flush(&self, _cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if_on_ring!(self, _cx, poll_flush());
        Poll::Ready(Ok(()))
    }

    /// Hands the system what the back end holds, now. Fails with `WouldBlock` if some is left.
    pub(crate) fn try_flush(&self, _cx: IoContext<'_>) -> io::Result<()> {
        if_on_ring!(self, _cx, try_flush());
        Ok(())
    }

    /// Has the back end take no more input from the system. Resolves when none is on its way, and adds what
    /// is held to `unread`. Until then, the caller must poll it again after each turn.
    pub(crate) fn poll_return_input(
        &self,
        _cx: IoContext<'_>,
        _unread: &mut Vec<u8>,
    ) -> Poll<io::Result<()>> {
        if_on_ring!(self, _cx, poll_return_input(_unread));
        Poll::Ready(Ok(()))
    }

    /// Whether a reset could destroy output, if the system's queue has this length.
    pub(crate) fn could_lose(&self, queued: usize, has_sent_eof: bool) -> bool {
        // In a real socket's queue, EOF counts as one byte.
        K::HAS_SEND_QUEUE && queued > usize::from(has_sent_eof && self.is_real())
    }

    /// Sends EOF behind all that was written.
    pub(crate) fn shut_down_writing(&self, _cx: IoContext<'_>) -> io::Result<()> {
        if_on_ring!(self, _cx, shut_down_writing());
        if_in_memory!(self.source, shut_down_writing());
        syscall::shut_down_writing(self.get_ref())
    }

    /// Has the peer get a reset when the socket is dropped, which must come next.
    pub(crate) fn reset(&self, _cx: IoContext<'_>) {
        self.source.reset_on_close();
        if_on_ring!(self, _cx, reset_if_receiving());
    }

    /// Resolves when the peer will send no more. Unless the selector is
    /// [edge-triggered](super::EDGE_TRIGGERED), poll it again now and then.
    pub(crate) fn poll_peer_closed(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if self.is_real() {
            // A selector that is not edge-triggered stops watching a source that has unread data.
            let _ = self.call::<()>(|_| syscall::would_block());
        }
        cx.mio().poll_ready(Ready::PEER_CLOSED).map_ok(drop)
    }
}

impl Socket<TcpStream> {
    /// Resolves when a connect that was in progress has succeeded or failed.
    pub(crate) fn poll_connect(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        cx.mio().poll_io(Ready::WRITE, |_| {
            if_in_memory!(self.source, connected());
            syscall::check_connected(self.get_ref())
        })
    }

    /// Has `send` make its own system call, until that does not block.
    pub(crate) fn poll_send_directly<T>(
        &self,
        cx: IoContext<'_>,
        mut send: impl FnMut(SockRef<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        (cx.mio()).poll_io(Ready::WRITE, |_| self.call(|socket| send(socket.into())))
    }
}

impl ListenerKind for TcpListener {
    type Accepted = (Unattached<TcpStream>, SocketAddr);

    fn poll_accept(listener: &Socket<Self>, cx: IoContext<'_>) -> Poll<io::Result<Self::Accepted>> {
        cx.mio().poll_io(Ready::READ, |_| {
            if_in_memory!(
                listener.source,
                accept(super::tcp::stream_socket).map(|(it, peer)| (Backing::Simulated(it), peer))
            );
            syscall::accept(listener.get_ref()).map(|(stream, peer)| (stream.into(), peer))
        })
    }
}
