//! A listening TCP socket.

use std::io;
use std::net::SocketAddr;

use super::registered::Registered;
use super::resolve::{Target, ToAddrs};
use super::tcp::TcpChannel;
use crate::sys::{Socket, Unattached, tcp};

/// A listening TCP socket whose connections stay on the loop that accepts them.
///
/// Most servers want a [`ServerBootstrap`](crate::ServerBootstrap), which spreads connections over
/// a group and survives accept errors. [`TcpChannel`] has an example of this type.
pub struct TcpListener {
    io: Registered<Socket<std::net::TcpListener>>,
}

socket_channel!(TcpListener);

impl TcpListener {
    /// Listens on the first address of `addr` that can be bound, with the system's largest backlog.
    /// The unspecified IPv6 address, `[::]`, takes IPv4 connections too, and shows their peers as
    /// mapped addresses, such as `::ffff:127.0.0.1`. `IpAddr::to_canonical` undoes that.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if no address can be bound.
    pub async fn bind(addr: impl ToAddrs) -> io::Result<Self> {
        let bind = |addr| tcp::listen_at(addr, tcp::LARGEST_BACKLOG, |_| Ok(()));
        Self::register(Target::of(addr).first_that_works("bind", bind).await?)
    }

    /// Registers a listening socket with the current loop, and makes it nonblocking.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Self::register(listener.into())
    }

    fn register(listener: Unattached<std::net::TcpListener>) -> io::Result<Self> {
        let local = listener.local_addr().ok();
        Ok(Self {
            io: Registered::socket(listener, local)?,
        })
    }

    /// Waits for a connection, and registers it with the current loop, with `TCP_NODELAY` on.
    ///
    /// # Errors
    ///
    /// Fails from the moment that the listener's group begins to shut down, so that an accept loop
    /// ends. Other errors, such as running out of descriptors, leave the listener usable.
    ///
    /// # Cancel safety
    ///
    /// No connection is lost if this future is dropped.
    pub async fn accept(&self) -> io::Result<(TcpChannel, SocketAddr)> {
        let (stream, peer) = self.io.accept().await?;
        stream.set_nodelay(true)?;
        let listener = self.io.info().local_addr();
        Ok((TcpChannel::register(stream, listener, peer)?, peer))
    }

    /// The address that is listened on, with the port that the system chose for port 0.
    ///
    /// # Errors
    ///
    /// Fails if the system cannot tell.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().local_addr()
    }
}
