//! The seam, for a channel: every operation on a socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{SocketAddr, UdpSocket};
use std::task::{Poll, ready};

use mio::event::Source;
use socket2::SockRef;

use super::mio_backend::{MioDatagram, MioListener, MioSocket, MioSource, MioStream};
use super::readiness::Ready;
use super::selector::{IoContext, SelectorHandle};
#[cfg(all(feature = "io-uring", target_os = "linux"))]
use super::uring_backend::UringStream;

/// On a loop that has a ring, returns what that back end's form of a stream's operation gives.
macro_rules! if_on_ring {
    ($socket:ident, $cx:ident, $($operation:tt)+) => {
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if K::SUITS_RING
            && let (Self::Mio(source), SelectorHandle::Uring(handle)) = ($socket, $cx.selector)
        {
            let cx = $cx.mio();
            return UringStream::<K> { source, cx, handle }.$($operation)+;
        }
    };
}

/// One of the standard library's socket types. Sockets cross the seam as these, in nonblocking mode.
pub(crate) trait SocketKind: MioSocket {}

impl<K: MioSocket> SocketKind for K {}

/// A listening socket's type. Its `Accepted` is a connection that is attached to no selector yet.
pub(crate) trait ListenerKind: MioListener {}

impl<K: MioListener> ListenerKind for K {}

/// What is attached to a selector, and must be detached before it is dropped.
pub(crate) trait Attached {
    /// Returns the token that it had, and the output that the back end goes on sending, if any.
    fn detach(&mut self, selector: &SelectorHandle) -> (usize, Option<LastOutput>);
}

/// Resolves when that output has been sent or given up.
pub(crate) type LastOutput = futures_channel::oneshot::Receiver<()>;

impl<S: Source> Attached for MioSource<S> {
    fn detach(&mut self, selector: &SelectorHandle) -> (usize, Option<LastOutput>) {
        (self.deregister(selector.mio()), None)
    }
}

/// A socket in the hands of a back end. io_uring's are registered with mio too.
pub(crate) enum Socket<K: SocketKind> {
    Mio(MioSource<K::Source>),
}

impl<K: SocketKind> Attached for Socket<K> {
    fn detach(&mut self, selector: &SelectorHandle) -> (usize, Option<LastOutput>) {
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if let (Self::Mio(source), SelectorHandle::Uring(handle)) = (&mut *self, selector) {
            let output = handle.detach(source.token(), source.get_ref());
            return (source.deregister(selector.mio()), output);
        }
        match self {
            Self::Mio(source) => source.detach(selector),
        }
    }
}

impl<K: SocketKind> Socket<K> {
    /// What a new socket's readiness starts as.
    pub(crate) const ASSUMED: Ready = K::ASSUMED;

    /// Has `selector` report the socket's events under `token`.
    pub(crate) fn attach(socket: K, selector: &SelectorHandle, token: usize) -> io::Result<Self> {
        MioSource::register(socket.into_source(), K::INTEREST, selector.mio(), token).map(Self::Mio)
    }

    /// The system's socket, for its addresses, its options and its descriptor.
    #[inline]
    pub(crate) fn get_ref(&self) -> &K::Source {
        match self {
            Self::Mio(source) => source.get_ref(),
        }
    }
}

/// Streams.
impl<K: MioStream> Socket<K> {
    #[inline(always)]
    pub(crate) fn poll_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_read(buf));
        match self {
            Self::Mio(source) => K::poll_read(source, cx.mio(), buf),
        }
    }

    pub(crate) fn poll_read_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_read_vectored(bufs));
        match self {
            Self::Mio(source) => K::poll_read_vectored(source, cx.mio(), bufs),
        }
    }

    /// Fails with `WouldBlock` where `poll_read` would wait.
    pub(crate) fn try_read(&self, cx: IoContext<'_>, buf: &mut [u8]) -> io::Result<usize> {
        if_on_ring!(self, cx, try_read(buf));
        match self {
            Self::Mio(source) => K::try_read(source, cx.mio(), buf),
        }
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
        match self {
            Self::Mio(source) => source.poll_io(cx.mio(), Ready::READ, |it| K::peek(it, buf)),
        }
    }

    /// Resolves when `try_read` has input, EOF or an error to give.
    pub(crate) fn poll_readable(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if_on_ring!(self, cx, poll_readable());
        match self {
            Self::Mio(source) => K::poll_readable(source, cx.mio()),
        }
    }

    #[inline(always)]
    pub(crate) fn poll_write(&self, cx: IoContext<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_write(&[IoSlice::new(buf)]));
        match self {
            Self::Mio(source) => K::poll_write(source, cx.mio(), buf),
        }
    }

    #[inline]
    pub(crate) fn poll_write_vectored(
        &self,
        cx: IoContext<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if_on_ring!(self, cx, poll_write(bufs));
        match self {
            Self::Mio(source) => K::poll_write_vectored(source, cx.mio(), bufs),
        }
    }

    /// Fails with `WouldBlock` where `poll_write` would wait.
    pub(crate) fn try_write(&self, cx: IoContext<'_>, buf: &[u8]) -> io::Result<usize> {
        if_on_ring!(self, cx, try_write(buf));
        match self {
            Self::Mio(source) => K::try_write(source, cx.mio(), buf),
        }
    }

    /// Waits only while the last write was refused, and nothing has made room since.
    pub(crate) fn poll_writable(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Mio(_) => cx.mio().poll_ready(Ready::WRITE).map_ok(drop),
        }
    }

    /// Resolves when all that was written has been handed to the system.
    #[inline(always)]
    pub(crate) fn poll_flush(&self, _cx: IoContext<'_>) -> Poll<io::Result<()>> {
        if_on_ring!(self, _cx, poll_flush());
        match self {
            Self::Mio(_) => Poll::Ready(Ok(())),
        }
    }

    /// How much of what was written has not been handed to the system.
    pub(crate) fn unsent(&self, _cx: IoContext<'_>) -> usize {
        if_on_ring!(self, _cx, unsent());
        0
    }

    /// Forgets that output.
    pub(crate) fn drop_unsent(&self, _cx: IoContext<'_>) {
        if_on_ring!(self, _cx, drop_unsent());
    }

    /// Sends EOF behind all that was written.
    pub(crate) fn shut_down_writing(&self, _cx: IoContext<'_>) -> io::Result<()> {
        if_on_ring!(self, _cx, shut_down_writing());
        match self {
            Self::Mio(source) => K::shut_down_writing(source),
        }
    }

    /// Resolves when the peer will send no more. Unless the selector is
    /// [edge-triggered](super::EDGE_TRIGGERED), poll it again now and then.
    pub(crate) fn poll_peer_closed(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Mio(source) => K::poll_peer_closed(source, cx.mio()),
        }
    }
}

impl Socket<std::net::TcpStream> {
    /// Resolves when a connect that was in progress has succeeded or failed.
    pub(crate) fn poll_connect(&self, cx: IoContext<'_>) -> Poll<io::Result<()>> {
        match self {
            Self::Mio(source) => source.poll_connect(cx.mio()),
        }
    }

    /// Has `send` make its own system call, behind all that was written, until that does not block.
    pub(crate) fn poll_send_directly<T>(
        &self,
        cx: IoContext<'_>,
        mut send: impl FnMut(SockRef<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        ready!(self.poll_flush(cx))?;
        match self {
            Self::Mio(source) => source.poll_io(cx.mio(), Ready::WRITE, |socket| {
                socket.try_io(|| send(socket.into()))
            }),
        }
    }
}

impl<K: ListenerKind> Socket<K> {
    pub(crate) fn poll_accept(&self, cx: IoContext<'_>) -> Poll<io::Result<K::Accepted>> {
        match self {
            Self::Mio(source) => K::poll_accept(source, cx.mio()),
        }
    }
}

/// Datagrams.
impl<K: MioDatagram> Socket<K> {
    /// The datagram goes to the connected peer.
    pub(crate) fn poll_send(&self, cx: IoContext<'_>, datagram: &[u8]) -> Poll<io::Result<usize>> {
        match self {
            Self::Mio(source) => {
                source.poll_datagram(cx.mio(), Ready::WRITE, |socket| K::send(socket, datagram))
            }
        }
    }

    /// A datagram longer than `buf` loses its tail.
    pub(crate) fn poll_recv_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, K::Addr)>> {
        match self {
            Self::Mio(source) => {
                source.poll_datagram(cx.mio(), Ready::READ, |socket| K::recv_from(socket, buf))
            }
        }
    }
}

#[cfg(unix)]
impl Socket<std::os::unix::net::UnixDatagram> {
    /// Fails with `WouldBlock` if the target's queue is full. No event tells when it has room again.
    pub(crate) fn try_send_to(
        &self,
        cx: IoContext<'_>,
        datagram: &[u8],
        target: &socket2::SockAddr,
    ) -> io::Result<usize> {
        match self {
            // One full target says nothing of this socket's readiness, so none is cleared.
            Self::Mio(source) => source.try_io(cx.mio(), Ready::NONE, |socket| {
                socket2::SockRef::from(socket).send_to(datagram, target)
            }),
        }
    }
}

impl Socket<UdpSocket> {
    pub(crate) fn poll_send_to(
        &self,
        cx: IoContext<'_>,
        datagram: &[u8],
        target: SocketAddr,
    ) -> Poll<io::Result<usize>> {
        match self {
            Self::Mio(source) => source.poll_datagram(cx.mio(), Ready::WRITE, |socket| {
                socket.send_to(datagram, target)
            }),
        }
    }

    /// As `poll_recv_from`, but the datagram is left to be received again.
    pub(crate) fn poll_peek_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        match self {
            Self::Mio(source) => source.poll_peek_from(cx.mio(), buf),
        }
    }

    /// For a caller that makes its own system calls, and so needs readiness.
    #[cfg(feature = "quinn")]
    pub(crate) fn as_mio(&self) -> &MioSource<mio::net::UdpSocket> {
        match self {
            Self::Mio(source) => source,
        }
    }
}
