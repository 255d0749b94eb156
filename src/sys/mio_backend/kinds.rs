//! How the kinds of socket differ: their mio types, the events that they ask for, and their quirks.

use std::io;
use std::net::{TcpListener, TcpStream, UdpSocket};

use mio::Interest;
use mio::event::Source;

use super::selector::EDGE_TRIGGERED;
use super::syscall::{self, AsOsSocket};
use crate::sys::readiness::{Readiness, Ready, Snapshot};

const BOTH: Interest = Interest::READABLE.add(Interest::WRITABLE);

/// One of the standard library's socket types, and mio's counterpart. A back end is given its sockets as
/// these types, in nonblocking mode.
pub(crate) trait SocketKind: Send + Sized + 'static {
    type Source: Source + AsOsSocket + Send + Sync;

    const INTEREST: Interest;
    /// What a new socket's readiness starts as. It can nearly always be written, and its first request has
    /// often arrived. A wrong guess costs one system call, and a right one saves a turn.
    const ASSUMED: Ready = Ready::READ.union(Ready::WRITE);

    fn into_source(self) -> Self::Source;
}

macro_rules! socket_kind {
    ($std:ty => $mio:ty, $interest:expr $(, assumed: $assumed:expr)?) => {
        impl SocketKind for $std {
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
socket_kind!(TcpStream => mio::net::TcpStream, BOTH.add(Interest::PRIORITY));
#[cfg(not(target_os = "linux"))]
socket_kind!(TcpStream => mio::net::TcpStream, BOTH);
socket_kind!(TcpListener => mio::net::TcpListener, Interest::READABLE);
socket_kind!(UdpSocket => mio::net::UdpSocket, if WRITES_ON_DEMAND { Interest::READABLE } else { BOTH });

/// Linux tells that a UDP socket is writable after each datagram that has left, which costs a turn. So that is
/// asked for only once a send has blocked.
const WRITES_ON_DEMAND: bool = EDGE_TRIGGERED && cfg!(target_os = "linux");

/// epoll(7) promises that a stream which gives less than was asked for is empty, and that more data
/// will bring a new event.
const SHORT_READ_EMPTIES: bool = EDGE_TRIGGERED && cfg!(target_os = "linux");

/// A connected socket's type.
pub(crate) trait StreamKind: SocketKind {
    /// Whether io_uring takes it on. A Unix stream would lose the descriptors that it carries, and
    /// could not be reset when its output is given up.
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    const SUITS_RING: bool = false;

    /// Whether written bytes wait on our side until the peer has room, where a reset destroys them.
    const HAS_SEND_QUEUE: bool = false;

    /// mio's `try_io`, which rearms a selector that is not edge-triggered if `call` would block.
    fn try_io<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T>;

    /// Copies input to `buf`, and leaves it to be read. It rearms as `try_io` does.
    fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize>;

    /// Reads once. After a short read it clears `READ`, which spares the next call a read that could only block.
    #[inline]
    fn read(
        socket: &Self::Source,
        readiness: &Readiness,
        seen: Snapshot,
        buf: &mut [u8],
    ) -> io::Result<usize> {
        let count = Self::try_io(socket, || syscall::read(socket, buf))?;
        // EOF and the data behind an urgent byte have had their event, and will get no other.
        let more_behind = seen.has(Ready::PEER_CLOSED | Ready::STOPS_SHORT);
        if SHORT_READ_EMPTIES && 0 < count && count < buf.len() && !more_behind {
            readiness.clear(Ready::READ, seen);
        }
        Ok(count)
    }
}

impl StreamKind for TcpStream {
    #[cfg(all(feature = "io-uring", target_os = "linux"))]
    const SUITS_RING: bool = true;
    const HAS_SEND_QUEUE: bool = true;

    #[inline]
    fn try_io<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        socket.try_io(call)
    }

    fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize> {
        socket.peek(buf)
    }
}

#[cfg(unix)]
mod unix {
    use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};

    use rustix::net::{RecvFlags, recv};

    use super::*;
    use crate::sys::mio_backend::{MioHandle, MioSource};

    // A read stops short at a message that carries descriptors, and no event tells of that.
    socket_kind!(UnixStream => mio::net::UnixStream, BOTH,
        assumed: Ready::READ.union(Ready::WRITE).union(Ready::STOPS_SHORT));
    socket_kind!(UnixListener => mio::net::UnixListener, Interest::READABLE);
    socket_kind!(UnixDatagram => mio::net::UnixDatagram, BOTH);

    impl StreamKind for UnixStream {
        #[inline]
        fn try_io<T>(socket: &Self::Source, call: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
            socket.try_io(call)
        }

        fn peek(socket: &Self::Source, buf: &mut [u8]) -> io::Result<usize> {
            socket.try_io(|| Ok(recv(socket, buf, RecvFlags::PEEK)?.0))
        }
    }

    impl<S: AsOsSocket> MioSource<S> {
        /// Has the selector go on watching a datagram socket whose operation has failed with `error`.
        ///
        /// The poll(2) selector lets go of a source at its first error, and mio then gives `NotFound`
        /// in place of `WouldBlock`. This undoes both, since a datagram socket outlives its errors.
        pub(in crate::sys) fn rearm_datagram<T>(
            &self,
            handle: &MioHandle,
            wanted: Ready,
            error: io::Error,
        ) -> io::Result<T> {
            match error.kind() {
                io::ErrorKind::NotFound if !EDGE_TRIGGERED => {
                    self.rearm(handle, BOTH).and(syscall::would_block())
                }
                io::ErrorKind::WouldBlock if WRITES_ON_DEMAND && wanted == Ready::WRITE => {
                    self.rearm(handle, BOTH).and(Err(error))
                }
                _ => Err(error),
            }
        }
    }
}
