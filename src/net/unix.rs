//! A connection over a Unix stream socket.

use std::io;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::path::Path;
use std::time::Duration;

use super::options::SocketOptions;
use super::registered::Registered;
use super::stream::StreamSocket;
use crate::event_loop::local;
use crate::io_error::Doing;
use crate::sys::unix;
use crate::time;

/// A connection over a Unix stream socket, on one loop. It reads, writes and closes as a
/// [`TcpChannel`](super::TcpChannel) does.
///
/// ```
/// use futures::{AsyncReadExt, AsyncWriteExt};
///
/// # loopgroup::block_on(async {
/// let (mut left, mut right) = loopgroup::net::UnixChannel::pair()?;
/// left.write_all(b"ping").await?;
/// let mut request = [0; 4];
/// right.read_exact(&mut request).await?;
/// assert_eq!(&request, b"ping");
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
pub struct UnixChannel {
    pub(crate) io: StreamSocket<UnixStream>,
}

stream_channel!(UnixChannel, UnixStream);

impl UnixChannel {
    /// Connects from the current loop. While the listener's backlog is full, it waits.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if nothing listens at `path`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the socket.
    pub async fn connect(path: impl AsRef<Path>) -> io::Result<Self> {
        Self::connect_with(path.as_ref(), &SocketOptions::default()).await
    }

    pub(crate) async fn connect_with(path: &Path, options: &SocketOptions) -> io::Result<Self> {
        /// No event tells when a full backlog has room again.
        const RETRY_PERIOD: Duration = Duration::from_millis(5);

        local::check("making a channel")?;
        let attempt = || Self::register(unix::connect(path, |socket| options.apply(socket))?);
        loop {
            match attempt() {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    time::sleep(RETRY_PERIOD).await
                }
                result => {
                    return result.doing(|| format!("cannot connect to {}", path.display()));
                }
            }
        }
    }

    /// Two channels on the current loop that are connected to each other.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if descriptors have run out.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (left, right) = UnixStream::pair()?;
        Ok((Self::from_std(left)?, Self::from_std(right)?))
    }

    /// Registers a connected socket with the current loop, and makes it nonblocking.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(stream: UnixStream) -> io::Result<Self> {
        stream.set_nonblocking(true)?;
        Self::register(stream)
    }

    pub(crate) fn register(stream: UnixStream) -> io::Result<Self> {
        Ok(Self {
            io: StreamSocket::new(Registered::socket(stream, None)?),
        })
    }

    /// The address at this end. A client's is usually unnamed.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().get_ref().local_addr()
    }

    /// The address at the other end.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().get_ref().peer_addr()
    }

    /// Who the peer was when the connection was made, as the kernel recorded it.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell. Linux, macOS and FreeBSD can.
    pub fn peer_credentials(&self) -> io::Result<PeerCredentials> {
        let (uid, gid, pid) = unix::peer_credentials(self)?;
        Ok(PeerCredentials { uid, gid, pid })
    }
}

/// Who is at the other end of a [`UnixChannel`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct PeerCredentials {
    /// The effective user id.
    pub uid: u32,
    /// The effective group id.
    pub gid: u32,
    /// The process id, on Linux and if the process is visible from here.
    pub pid: Option<u32>,
}
