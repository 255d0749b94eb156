//! A TCP connection.

use std::io;
use std::net::SocketAddr;

use mio::Interest;

use super::connect::Connector;
use super::registered::ShortRead;
use super::resolve::Target;
use super::{Registered, ToAddrs};
use crate::event_loop::{EDGE_TRIGGERED, Ready};

/// A TCP connection on one loop.
///
/// It implements `AsyncRead` and `AsyncWrite`, and so does a `&TcpChannel`. Dropping it closes the
/// socket. If unread input is left then, the system resets the connection, and the peer may lose
/// what it had not read yet: to be sure of a last reply, use [`close_gracefully`](super::close_gracefully).
///
/// ```
/// use futures::{AsyncReadExt, AsyncWriteExt};
/// use loopgroup::net::{TcpChannel, TcpListener};
///
/// # loopgroup::block_on(async {
/// let listener = TcpListener::bind("127.0.0.1:0").await?;
/// let mut client = TcpChannel::connect(listener.local_addr()?).await?;
/// client.write_all(b"ping").await?;
/// client.close().await?;
///
/// let (mut accepted, _) = listener.accept().await?;
/// let mut request = String::new();
/// accepted.read_to_string(&mut request).await?;
/// assert_eq!(request, "ping");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
pub struct TcpChannel {
    pub(crate) io: Registered<mio::net::TcpStream>,
}

/// epoll(7) promises this for stream sockets. The exception is urgent data, at which a read stops
/// early, and which the priority interest makes known.
const SHORT_READ: ShortRead = if EDGE_TRIGGERED && cfg!(target_os = "linux") {
    ShortRead::Drained
} else {
    ShortRead::Nothing
};
#[cfg(target_os = "linux")]
const INTEREST: Interest = Interest::READABLE
    .add(Interest::WRITABLE)
    .add(Interest::PRIORITY);
#[cfg(not(target_os = "linux"))]
const INTEREST: Interest = Interest::READABLE.add(Interest::WRITABLE);

stream_channel!(TcpChannel, SHORT_READ, super::unacknowledged::of);

impl TcpChannel {
    /// Connects from the current loop, with `TCP_NODELAY` on.
    ///
    /// If `addr` stands for several addresses they are raced: the families take turns, and each
    /// attempt gets 250 ms before the next starts beside it. [`Bootstrap`](crate::Bootstrap) adds
    /// a timeout, options and a choice of loop.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if no address can be reached. The error then
    /// lists what was tried.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the attempts that are under way.
    pub async fn connect(addr: impl ToAddrs) -> io::Result<Self> {
        Connector::new().connect(Target::of(addr)).await
    }

    /// Registers a connected socket with the current loop, and makes it nonblocking.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if the socket is not connected.
    pub fn from_std(stream: std::net::TcpStream) -> io::Result<Self> {
        let peer = stream.peer_addr()?;
        stream.set_nonblocking(true)?;
        Self::register(mio::net::TcpStream::from_std(stream), peer)
    }

    pub(crate) fn register(stream: mio::net::TcpStream, peer: SocketAddr) -> io::Result<Self> {
        Ok(Self {
            io: Registered::socket(stream, INTEREST, Some(peer))?,
        })
    }

    /// The address at this end.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().local_addr()
    }

    /// The address at the other end. It stays known after the peer has gone.
    pub fn peer_addr(&self) -> SocketAddr {
        self.io
            .info()
            .peer_addr()
            .expect("a TCP channel is registered with its peer")
    }

    /// Waits for input and copies it to `buf`, but leaves it to be read. Returns 0 at EOF.
    ///
    /// # Errors
    ///
    /// Fails as a read does.
    ///
    /// # Cancel safety
    ///
    /// Nothing is consumed, so nothing is lost if this future is dropped.
    pub async fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.io.io(Ready::READ, |stream| stream.peek(buf)).await
    }

    /// Whether `TCP_NODELAY` is on.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn nodelay(&self) -> io::Result<bool> {
        self.io.source().nodelay()
    }

    /// Sets `TCP_NODELAY`, which sends small writes at once instead of gathering them.
    ///
    /// # Errors
    ///
    /// Fails if the system refuses.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        self.io.source().set_nodelay(nodelay)
    }
}
