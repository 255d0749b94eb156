//! A listening Unix stream socket.

use std::io;
use std::os::unix::net::SocketAddr;
use std::path::Path;

use super::registered::Registered;
use super::unix::UnixChannel;
use crate::sys::bindings::Binding;
use crate::sys::unix;
use crate::sys::{Socket, tcp};

/// A listening Unix stream socket whose connections stay on the loop that accepts them.
///
/// A [`ServerBootstrap`](crate::ServerBootstrap) spreads them over a group instead.
pub struct UnixListener {
    /// Dropped first: while the socket is open, no other file can have its file's inode.
    binding: Binding,
    io: Registered<Socket<std::os::unix::net::UnixListener>>,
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
        let (listener, binding) = unix::listen_at(path.as_ref(), tcp::LARGEST_BACKLOG, |_| Ok(()))?;
        let mut listener = Self::from_std(listener)?;
        listener.binding = binding;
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
        let io = Registered::socket(listener, None)?;
        Ok(Self {
            io,
            binding: Binding::default(),
        })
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
        let stream = self.io.accept().await?;
        // Some systems cannot name a peer that has gone. An empty path makes an unnamed address.
        let peer = (stream.peer_addr()).or_else(|_| SocketAddr::from_pathname(""))?;
        let channel = UnixChannel::register(stream)?;
        channel.io.note_accepted(Some(tcp::DEFAULT_STALL_TIMEOUT));
        Ok((channel, peer))
    }

    /// The address that is listened on.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().get_ref().local_addr()
    }
}
