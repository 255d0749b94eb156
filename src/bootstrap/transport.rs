//! What a server must know of TCP and of Unix sockets.

use std::io;

use mio::event::Source;
use socket2::SockRef;

use crate::net::{Channel, TcpChannel};

pub(super) trait Transport: Channel + Sized + 'static {
    type Listener: Source + Send + Sync + 'static;
    /// A connection that is not registered anywhere.
    type Accepted: Send + 'static;

    fn accept(listener: &Self::Listener) -> io::Result<Self::Accepted>;
    /// Makes it a channel of the current loop.
    fn adopt(accepted: Self::Accepted, nodelay: bool) -> io::Result<Self>;
    fn socket(&self) -> SockRef<'_>;
}

impl Transport for TcpChannel {
    type Listener = mio::net::TcpListener;
    type Accepted = (mio::net::TcpStream, std::net::SocketAddr);

    fn accept(listener: &Self::Listener) -> io::Result<Self::Accepted> {
        listener.accept()
    }

    fn adopt((stream, peer): Self::Accepted, nodelay: bool) -> io::Result<Self> {
        stream.set_nodelay(nodelay)?;
        Self::register(stream, peer)
    }

    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg(unix)]
impl Transport for crate::net::UnixChannel {
    type Listener = mio::net::UnixListener;
    type Accepted = mio::net::UnixStream;

    fn accept(listener: &Self::Listener) -> io::Result<Self::Accepted> {
        Ok(listener.accept()?.0)
    }

    fn adopt(stream: Self::Accepted, _: bool) -> io::Result<Self> {
        Self::register(stream)
    }

    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}
