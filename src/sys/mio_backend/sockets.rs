//! The operations on each kind of socket.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::task::Poll;

use mio::Interest;
use mio::event::Source;
use socket2::SockRef;

use super::selector::EDGE_TRIGGERED;
use super::source::{MioContext, MioSource};
use super::syscall::{self, AsOsSocket};
use crate::sys::readiness::{Ready, Snapshot};

const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// One of the standard library's socket types, and mio's counterpart.
pub(crate) trait MioSocket: Send + Sized + 'static {
    type Source: Source + AsOsSocket + Send + Sync;

    const INTEREST: Interest;
    /// A new socket can nearly always be written, and its first request has often arrived. A wrong
    /// guess costs one system call, and a right one saves a turn.
    const ASSUMED: Ready = Ready::READ.union(Ready::WRITE);

    fn into_source(self) -> Self::Source;
}

macro_rules! mio_socket {
    ($std:ty => $mio:ty, $interest:expr $(, assumed: $assumed:expr)?) => {
        impl MioSocket for $std {
            type Source = $mio;

            const INTEREST: Interest = $interest;
            $(const ASSUMED: Ready = $assumed;)?

            fn into_source(self) -> $mio {
                <$mio>::from_std(self)
            }
        }
    };
}

// The priority interest makes urgent data known, at which a read stops short.
#[cfg(target_os = "linux")]
mio_socket!(TcpStream => mio::net::TcpStream, BOTH.add(Interest::PRIORITY));
#[cfg(not(target_os = "linux"))]
mio_socket!(TcpStream => mio::net::TcpStream, BOTH);
mio_socket!(TcpListener => mio::net::TcpListener, Interest::READABLE);
mio_socket!(UdpSocket => mio::net::UdpSocket, if WRITES_ON_DEMAND { Interest::READABLE } else { BOTH });

/// Linux tells that a UDP socket is writable after each datagram that has left, which costs a turn. So that is
/// asked for only once a send has blocked.
const WRITES_ON_DEMAND: bool = EDGE_TRIGGERED && cfg!(target_os = "linux");

/// epoll(7) promises that a stream which gives less than was asked for is empty, and that more data
/// will bring a new event.
const SHORT_READ_EMPTIES: bool = EDGE_TRIGGERED && cfg!(target_os = "linux");

pub(crate) trait MioStream: MioSocket {
    /// Whether io_uring takes it on. A Unix stream would lose the descriptors that it carries, and
    /// could not be reset when its output is given up.
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    const SUITS_RING: bool = false;

    /// Whether written bytes wait on our side until the peer has room, where a reset destroys them.
    const HAS_SEND_QUEUE: bool = false;

    /// mio's `try_io`, which rearms a selector that is not edge-triggered if `call` would block.
    fn call<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T>;

    /// Copies input to `buf`, and leaves it to be read. It rearms as `call` does.
    fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize>;

    /// Spares the next call a read that could only block.
    #[inline]
    fn read(
        socket: &Self::Source,
        cx: MioContext<'_>,
        seen: Snapshot,
        buf: &mut [u8],
    ) -> io::Result<usize> {
        let count = Self::call(socket, || syscall::read(socket, buf))?;
        // EOF and the data behind an urgent byte have had their event, and will get no other.
        let more_behind = seen.has(Ready::PEER_CLOSED | Ready::STOPS_SHORT);
        if SHORT_READ_EMPTIES && 0 < count && count < buf.len() && !more_behind {
            cx.readiness.clear(Ready::READ, seen);
        }
        Ok(count)
    }

    #[inline]
    fn poll_read(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let socket = source.get_ref();
        source.poll_seeing(cx, Ready::READ, |seen| Self::read(socket, cx, seen, buf))
    }

    fn try_read(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        buf: &mut [u8],
    ) -> io::Result<usize> {
        let seen = cx.readiness.snapshot();
        source.try_io(cx, Ready::READ, |socket| Self::read(socket, cx, seen, buf))
    }

    /// The cached readiness may be only a new socket's guess, so a peek confirms it.
    fn poll_readable(source: &MioSource<Self::Source>, cx: MioContext<'_>) -> Poll<io::Result<()>> {
        source.poll_seeing(cx, Ready::READ, |seen| {
            // A peek would take the error of a reset away from the read.
            if seen.has(Ready::PEER_CLOSED) {
                return Ok(());
            }
            Self::peek(source.get_ref(), &mut [0]).map(drop)
        })
    }

    /// The system takes only so many buffers, so a short count proves nothing here.
    fn poll_read_vectored(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        source.poll_io(cx, Ready::READ, |socket| {
            Self::call(socket, || syscall::read_vectored(socket, bufs))
        })
    }

    #[inline(always)]
    fn poll_write(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        source.poll_io(cx, Ready::WRITE, |socket| {
            Self::call(socket, || syscall::write(socket, buf))
        })
    }

    #[inline]
    fn poll_write_vectored(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        source.poll_io(cx, Ready::WRITE, |socket| {
            Self::call(socket, || syscall::write_vectored(socket, bufs))
        })
    }

    fn try_write(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
        buf: &[u8],
    ) -> io::Result<usize> {
        source.try_io(cx, Ready::WRITE, |socket| {
            Self::call(socket, || syscall::write(socket, buf))
        })
    }

    fn shut_down_writing(source: &MioSource<Self::Source>) -> io::Result<()> {
        match SockRef::from(source.get_ref()).shutdown(Shutdown::Write) {
            Err(error) if error.kind() == io::ErrorKind::NotConnected => Ok(()),
            result => result,
        }
    }

    fn poll_peer_closed(
        source: &MioSource<Self::Source>,
        cx: MioContext<'_>,
    ) -> Poll<io::Result<()>> {
        // A selector that is not edge-triggered stops watching a source that has unread data.
        let _ = Self::call(source.get_ref(), would_block);
        cx.poll_ready(Ready::PEER_CLOSED).map_ok(drop)
    }
}

fn would_block() -> io::Result<()> {
    Err(io::ErrorKind::WouldBlock.into())
}

impl MioStream for TcpStream {
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    const SUITS_RING: bool = true;
    const HAS_SEND_QUEUE: bool = true;

    #[inline]
    fn call<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        socket.try_io(call)
    }

    fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize> {
        socket.peek(buf)
    }
}

impl MioSource<mio::net::TcpStream> {
    /// Only a connected socket has a peer. One that has neither peer nor error is still trying.
    pub(in crate::sys) fn poll_connect(&self, cx: MioContext<'_>) -> Poll<io::Result<()>> {
        self.poll_io(cx, Ready::WRITE, |stream| {
            let peer = stream.peer_addr();
            // Windows names the peer of a socket that has failed to connect, too.
            if (peer.is_err() || cfg!(windows))
                && let Some(error) = stream.take_error()?
            {
                return Err(error);
            }
            match peer {
                Err(error) if error.kind() == io::ErrorKind::NotConnected => {
                    stream.try_io(would_block)
                }
                peer => peer.map(drop),
            }
        })
    }
}

impl<S: Source + AsOsSocket> MioSource<S> {
    /// The poll(2) selector lets go of a source at its first error, and mio then gives `NotFound`
    /// in place of `WouldBlock`. This undoes both, since a datagram socket outlives its errors.
    pub(crate) fn poll_datagram<T>(
        &self,
        cx: MioContext<'_>,
        wanted: Ready,
        mut operation: impl FnMut(&S) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        self.poll_io(cx, wanted, |socket| {
            let result = operation(socket);
            #[cfg(unix)]
            match result.as_ref().map_err(io::Error::kind) {
                Err(io::ErrorKind::NotFound) if !EDGE_TRIGGERED => {
                    self.rearm(cx.handle, BOTH)?;
                    would_block()?;
                }
                Err(io::ErrorKind::WouldBlock) if WRITES_ON_DEMAND && wanted == Ready::WRITE => {
                    self.rearm(cx.handle, BOTH)?;
                }
                _ => {}
            }
            result
        })
    }
}

#[cfg(unix)]
mod unix {
    use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

    use rustix::net::{RecvFlags, recv};

    use super::*;

    // A read stops short at a message that carries descriptors, and no event tells of that.
    mio_socket!(UnixStream => mio::net::UnixStream, BOTH,
        assumed: Ready::READ.union(Ready::WRITE).union(Ready::STOPS_SHORT));
    mio_socket!(UnixListener => mio::net::UnixListener, Interest::READABLE);
    mio_socket!(UnixDatagram => mio::net::UnixDatagram, BOTH);

    impl MioStream for UnixStream {
        #[inline]
        fn call<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
            socket.try_io(call)
        }

        fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize> {
            socket.try_io(|| Ok(recv(socket, buf, RecvFlags::PEEK)?.0))
        }
    }

    impl MioSource<mio::net::UnixListener> {
        /// Not mio's `accept`, which drops a peer whose path fills all of `sun_path`.
        pub(in crate::sys) fn poll_accept(
            &self,
            cx: MioContext<'_>,
        ) -> Poll<io::Result<UnixStream>> {
            self.poll_io(cx, Ready::READ, |listener| {
                let accepted = SockRef::from(listener).accept();
                if !EDGE_TRIGGERED && accepted.is_err() {
                    self.rearm(cx.handle, UnixListener::INTEREST)?;
                }
                let stream = UnixStream::from(accepted?.0);
                stream.set_nonblocking(true).map(|()| stream)
            })
        }
    }
}
