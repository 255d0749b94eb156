//! A TCP connection.

use std::io;
use std::net::{SocketAddr, TcpStream};

use socket2::SockRef;

use super::addresses::Addresses;
use super::channel::PlainTcp;
use super::connect::TcpConnector;
use super::registered::Registered;
use super::resolve::{Target, ToAddrs};
use super::stream::StreamSocket;
use crate::sys::{SocketKind, Unattached};

/// A TCP connection on one loop.
///
/// It implements `AsyncRead` and `AsyncWrite`, and so does a `&TcpChannel`. Dropping it delivers what
/// was written and then closes it, unless the output is [not whole](super#how-a-connection-ends).
///
/// On [io_uring](crate::Backend::IoUring) small writes are buffered, so flush before you block the
/// thread, exit the process or use the descriptor yourself.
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
///
/// With [`readable`](Self::readable) and [`try_read`](Self::try_read), a task holds no buffer
/// while it waits:
///
/// ```
/// use loopgroup::net::{TcpChannel, TcpListener};
/// use std::io::{self, ErrorKind};
///
/// async fn next_chunk(channel: &TcpChannel) -> io::Result<Vec<u8>> {
///     loop {
///         channel.readable().await?;
///         let mut buf = [0; 4096];
///         match channel.try_read(&mut buf) {
///             Err(error) if error.kind() == ErrorKind::WouldBlock => {}
///             result => return Ok(buf[..result?].to_vec()),
///         }
///     }
/// }
///
/// # loopgroup::block_on(async {
/// let listener = TcpListener::bind("127.0.0.1:0").await?;
/// let client = TcpChannel::connect(listener.local_addr()?).await?;
/// client.writable().await?;
/// assert_eq!(client.try_write(b"ping")?, 4);
/// assert_eq!(next_chunk(&listener.accept().await?.0).await?, b"ping");
/// # io::Result::Ok(()) })?;
/// # io::Result::Ok(())
/// ```
pub struct TcpChannel {
    pub(crate) io: StreamSocket<TcpStream>,
}

stream_channel!(TcpChannel, TcpStream, plain: TcpChannel::plain);

impl TcpChannel {
    /// Connects from the current loop, with `TCP_NODELAY` and keep-alive probes on.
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
        let io = TcpConnector::new().connect(Target::of(addr)).await?;
        Ok(Self { io })
    }

    /// Registers a connected socket with the current loop, and makes it nonblocking.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if the socket is not connected.
    pub fn from_std(stream: TcpStream) -> io::Result<Self> {
        let peer = stream.peer_addr()?;
        stream.set_nonblocking(true)?;
        Self::register(stream.into(), None, peer)
    }

    /// `listener` is the address at which the socket was accepted. Unless that is a wildcard, it is the
    /// socket's local address too, which spares a system call.
    pub(crate) fn register(
        stream: Unattached<TcpStream>,
        listener: Option<SocketAddr>,
        peer: SocketAddr,
    ) -> io::Result<Self> {
        let exact = listener.filter(|addr| !addr.ip().to_canonical().is_unspecified());
        let addresses = Addresses::new(exact.or_else(|| stream.local_addr().ok()), Some(peer));
        let io = Registered::socket_assuming(stream, TcpStream::ASSUMED, addresses)?;
        let io = StreamSocket::new(io);
        Ok(Self { io })
    }

    fn plain(&self) -> Option<PlainTcp<'_>> {
        self.io.source().is_real().then_some(PlainTcp(&self.io))
    }

    /// The address at this end, or the one that a [PROXY header](super::Peekable::read_proxy_header)
    /// has named.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        let known = self.io.info().local_addr();
        known.map_or_else(|| self.io.source().local_addr(), Ok)
    }

    /// The [address at the other end](super::ChannelInfo::peer_addr). It stays known after the peer has gone.
    pub fn peer_addr(&self) -> SocketAddr {
        let peer = self.io.info().peer_addr();
        peer.expect("a TCP channel is registered with its peer")
    }

    /// Whether `TCP_NODELAY` is on.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn nodelay(&self) -> io::Result<bool> {
        SockRef::from(self).tcp_nodelay()
    }

    /// Sets `TCP_NODELAY`, which sends small writes at once instead of gathering them.
    ///
    /// # Errors
    ///
    /// Fails if the system refuses.
    pub fn set_nodelay(&self, nodelay: bool) -> io::Result<()> {
        (self.io.source().options()).set_option(move |socket| socket.set_tcp_nodelay(nodelay))
    }
}
