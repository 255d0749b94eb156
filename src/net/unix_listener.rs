//! A listening Unix stream socket, and its file.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{fs, io};

use mio::Interest;
use socket2::{Domain, SockAddr};

use super::socket::{LARGEST_BACKLOG, Options, listen, stream_socket, unix_addr};
use super::{Registered, UnixChannel};
use crate::event_loop::io_error::Doing;

/// A listening Unix stream socket whose connections stay on the loop that accepts them.
///
/// A [`ServerBootstrap`](crate::ServerBootstrap) spreads them over a group instead.
pub struct UnixListener {
    /// Dropped first: while the socket is open, no other file can have this one's inode.
    file: Option<SocketFile>,
    io: Registered<mio::net::UnixListener>,
}

socket_channel!(UnixListener);

impl UnixListener {
    /// Listens at `path`, on the current loop. Dropping the listener removes the socket file.
    ///
    /// On Linux, a path that starts with a NUL byte is an abstract address, which has no file.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if `path` exists. The error then says whether
    /// a server is listening there or the file is stale; to find out, it connects once.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        let (listener, file) = listen_unix(path.as_ref(), LARGEST_BACKLOG, &Options::default())?;
        let mut listener = Self::from_std(listener)?;
        listener.file = file;
        Ok(listener)
    }

    /// Registers a listening socket with the current loop, and makes it nonblocking. Its file is
    /// left in place.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(listener: std::os::unix::net::UnixListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        let io = Registered::socket(
            mio::net::UnixListener::from_std(listener),
            Interest::READABLE,
            None,
        )?;
        Ok(Self { io, file: None })
    }

    /// Waits for a connection, and registers it with the current loop.
    ///
    /// # Errors
    ///
    /// As [`TcpListener::accept`](super::TcpListener::accept).
    ///
    /// # Cancel safety
    ///
    /// No connection is lost if this future is dropped.
    pub async fn accept(&self) -> io::Result<(UnixChannel, SocketAddr)> {
        let (stream, peer) = self.io.accept(mio::net::UnixListener::accept).await?;
        Ok((UnixChannel::register(stream)?, peer))
    }

    /// The address that is listened on.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().local_addr()
    }
}

pub(crate) fn listen_unix(
    path: &Path,
    backlog: u32,
    options: &Options,
) -> io::Result<(std::os::unix::net::UnixListener, Option<SocketFile>)> {
    let bind = || {
        let (socket, addr) = (stream_socket(Domain::UNIX)?, unix_addr(path)?);
        options.apply(&socket)?;
        socket
            .bind(&addr)
            .map_err(|error| explain(error, path, &addr))?;
        let file = SocketFile::at(path);
        listen(&socket, backlog)?;
        Ok((socket.into(), file))
    };
    bind().doing(|| format!("cannot bind {}", path.display()))
}

/// The system says "address in use" whatever is in the way.
fn explain(error: io::Error, path: &Path, addr: &SockAddr) -> io::Error {
    let Some(file) = fs::symlink_metadata(path)
        .ok()
        .filter(|_| error.kind() == io::ErrorKind::AddrInUse)
    else {
        return error;
    };
    let probe = || stream_socket(Domain::UNIX)?.connect(addr);
    let obstacle = if file.file_type().is_socket() {
        match probe() {
            Err(error) if error.kind() == io::ErrorKind::ConnectionRefused => {
                "it is a stale socket file that nothing listens on: remove it".to_owned()
            }
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => {
                format!("it is a socket that may be in use, and connecting to it fails: {error}")
            }
            _ => "another server is listening on it".to_owned(),
        }
    } else {
        "it exists, and is not a socket".to_owned()
    };
    io::Error::new(error.kind(), obstacle)
}

/// The file that binding made. Dropping this removes it, unless it has been replaced since.
pub(crate) struct SocketFile {
    path: PathBuf,
    identity: (u64, u64),
}

impl SocketFile {
    /// An abstract address has none.
    fn at(path: &Path) -> Option<Self> {
        Some(Self {
            path: std::path::absolute(path).ok()?,
            identity: identity(path)?,
        })
    }
}

fn identity(path: &Path) -> Option<(u64, u64)> {
    fs::symlink_metadata(path)
        .ok()
        .map(|file| (file.dev(), file.ino()))
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if identity(&self.path) == Some(self.identity)
            && let Err(error) = fs::remove_file(&self.path)
        {
            tracing::warn!("cannot remove socket file {}: {error}", self.path.display());
        }
    }
}
