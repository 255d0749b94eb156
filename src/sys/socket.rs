//! The seam, for a channel: every operation on a socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::task::Poll;

use mio::event::Source;
use socket2::SockRef;

use super::backing::{Backing, Unattached};
use super::mio_backend::{MioSocket, MioSource, MioStream, syscall};
use super::readiness::Ready;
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

/// One of the standard library's socket types. Sockets cross the seam as these, in nonblocking mode.
pub(crate) trait SocketKind: MioSocket {}

impl<K: MioSocket> SocketKind for K {}

/// A connected socket's type.
pub(crate) trait StreamKind: MioStream {}

impl<K: MioStream> StreamKind for K {}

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
    pub(crate) source: Backing<MioSource<K::Source>>,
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
    /// What a new socket's readiness starts as.
    pub(crate) const ASSUMED: Ready = K::ASSUMED;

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
}

/// Streams.
impl<K: MioStream> Socket<K> {
    #[inline]
    pub(crate) fn poll_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_read(buf));
        if_in_memory!(self.source, poll_io(cx, READ), read(buf));
        K::poll_read(&self.source, cx.mio(), buf)
    }

    pub(crate) fn poll_read_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_read_vectored(bufs));
        if_in_memory!(self.source, poll_io(cx, READ), read_vectored(bufs));
        K::poll_read_vectored(&self.source, cx.mio(), bufs)
    }

    /// Fails with `WouldBlock` where `poll_read` would wait.
    pub(crate) fn try_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> io::Result<usize> {
        if_on_ring!(self, cx, try_read(buf));
        if_in_memory!(self.source, try_io(cx, READ), read(buf));
        K::try_read(&self.source, cx.mio(), buf)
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
        if_on_ring!(self, cx, poll_peek(buf));
        if_in_memory!(self.source, poll_io(cx, READ), peek(buf));
        (self.source).poll_io(cx.mio(), Ready::READ, |it| K::peek(it, buf))
    }

    /// Resolves when `try_read` has input, EOF or an error to give.
    pub(crate) fn poll_readable(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if_on_ring!(self, cx, poll_readable());
        if_in_memory!(self.source, poll_io(cx, READ), readable());
        K::poll_readable(&self.source, cx.mio())
    }

    #[inline(always)]
    pub(crate) fn poll_write(&self, cx: IoContext<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_write(&[IoSlice::new(buf)]));
        if_in_memory!(self.source, poll_io(cx, WRITE), write(buf));
        K::poll_write(&self.source, cx.mio(), buf)
    }

    #[inline]
    pub(crate) fn poll_write_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_write(bufs));
        if_in_memory!(self.source, poll_io(cx, WRITE), write_vectored(bufs));
        K::poll_write_vectored(&self.source, cx.mio(), bufs)
    }

    /// Fails with `WouldBlock` where `poll_write` would wait.
    pub(crate) fn try_write(&self, cx: IoContext<'_>, buf: &[u8]) -> io::Result<usize> {
        if_on_ring!(self, cx, try_write(buf));
        if_in_memory!(self.source, try_io(cx, WRITE), write(buf));
        K::try_write(&self.source, cx.mio(), buf)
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
        K::shut_down_writing(&self.source)
    }

    /// Resolves when the peer will send no more. Unless the selector is
    /// [edge-triggered](super::EDGE_TRIGGERED), poll it again now and then.
    pub(crate) fn poll_peer_closed(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if !self.is_real() {
            return cx.mio().poll_ready(Ready::PEER_CLOSED).map_ok(drop);
        }
        K::poll_peer_closed(&self.source, cx.mio())
    }
}

impl Socket<TcpStream> {
    /// Resolves when a connect that was in progress has succeeded or failed.
    pub(crate) fn poll_connect(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if_in_memory!(self.source, poll_io(cx, WRITE), connected());
        self.source.poll_connect(cx.mio())
    }

    /// Has `send` make its own system call, until that does not block.
    pub(crate) fn poll_send_directly<T>(
        &self,
        cx: IoContext<'_>,
        mut send: impl FnMut(SockRef<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.source.poll_io(cx.mio(), Ready::WRITE, |socket| {
            socket.try_io(|| send(socket.into()))
        })
    }
}

impl ListenerKind for TcpListener {
    type Accepted = (Unattached<TcpStream>, SocketAddr);

    fn poll_accept(listener: &Socket<Self>, cx: IoContext<'_>) -> Poll<io::Result<Self::Accepted>> {
        if_in_memory!(
            listener.source,
            poll_io(cx, READ),
            accept(super::tcp::stream_socket)
                .map(|(socket, peer)| (Backing::Simulated(socket), peer))
        );
        let accepted = (listener.source).poll_io(cx.mio(), Ready::READ, syscall::accept);
        accepted.map_ok(|(stream, peer)| (stream.into(), peer))
    }
}

/// A datagram longer than the buffer that it is received in loses its tail.
impl Socket<UdpSocket> {
    pub(crate) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        if_in_memory!(self.source, set_peer(peer));
        self.get_ref().connect(peer)
    }

    /// The system's socket, to join or leave a multicast group. A simulated one may not.
    pub(crate) fn for_multicast(&self) -> io::Result<&mio::net::UdpSocket> {
        let socket = self.is_real().then(|| self.get_ref());
        socket.ok_or_else(|| super::not_simulated("multicast"))
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        if_in_memory!(self.source, peer_addr());
        self.get_ref().peer_addr()
    }

    /// The datagram goes to the connected peer.
    pub(crate) fn poll_send(&self, cx: IoContext<'_>, datagram: &[u8]) -> Poll<io::Result<usize>> {
        if_in_memory!(self.source, poll_io(cx, WRITE), send(datagram, None, None));
        (self.source).poll_datagram(cx.mio(), Ready::WRITE, |socket| socket.send(datagram))
    }

    pub(crate) fn poll_send_to(
        &self,
        cx: IoContext<'_>,
        datagram: &[u8],
        target: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        if_in_memory!(
            self.source,
            poll_io(cx, WRITE),
            send(datagram, Some(target), None)
        );
        (self.source).poll_datagram(cx.mio(), Ready::WRITE, |it| it.send_to(datagram, target))
    }

    pub(crate) fn poll_recv_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        if_in_memory!(
            self.source,
            poll_io(cx, READ),
            receive(buf).map(|(len, route)| (len, route.peer))
        );
        self.source.poll_datagram(cx.mio(), Ready::READ, |socket| {
            syscall::truncating(buf, |buf| socket.recv_from(buf))
        })
    }

    /// As `poll_recv_from`, but the datagram is left to be received again.
    pub(crate) fn poll_peek_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        if_in_memory!(self.source, poll_io(cx, READ), peek_from(buf));
        self.source.poll_datagram(cx.mio(), Ready::READ, |socket| {
            syscall::truncating(buf, |buf| socket.peek_from(buf))
        })
    }
}

#[cfg(unix)]
mod unix {
    use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

    use super::*;

    impl ListenerKind for UnixListener {
        type Accepted = UnixStream;

        fn poll_accept(listener: &Socket<Self>, cx: IoContext<'_>) -> Poll<io::Result<UnixStream>> {
            listener.source.poll_accept(cx.mio())
        }
    }

    impl Socket<UnixDatagram> {
        pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
            self.get_ref().peer_addr()
        }

        pub(crate) fn poll_send(
            &self,
            cx: IoContext<'_>,
            datagram: &[u8],
        ) -> Poll<io::Result<usize>> {
            (self.source).poll_datagram(cx.mio(), Ready::WRITE, |socket| socket.send(datagram))
        }

        /// Fails with `WouldBlock` if the target's queue is full. No event tells when it has room again.
        pub(crate) fn try_send_to(
            &self,
            cx: IoContext<'_>,
            datagram: &[u8],
            target: &socket2::SockAddr,
        ) -> io::Result<usize> {
            // One full target says nothing of this socket's readiness, so none is cleared.
            self.source.try_io(cx.mio(), Ready::NONE, |socket| {
                SockRef::from(socket).send_to(datagram, target)
            })
        }

        pub(crate) fn poll_recv_from(
            &self,
            cx: IoContext<'_>,
            buf: &mut [u8],
        ) -> Poll<io::Result<(usize, SocketAddr)>> {
            (self.source).poll_datagram(cx.mio(), Ready::READ, |socket| socket.recv_from(buf))
        }
    }
}
