//! What a server must know of TCP and of Unix sockets.

use std::io;

use socket2::SockRef;

use crate::net::{Channel, TcpChannel};
use crate::sys::ListenerKind;

pub(super) trait ServerChannel: Channel + Sized + 'static {
    type Listener: ListenerKind<Accepted = Self::Accepted>;
    /// A connection that is not registered anywhere.
    type Accepted: Send + 'static;

    /// Makes it a channel of the current loop.
    fn adopt(accepted: Self::Accepted, nodelay: bool) -> io::Result<Self>;
    fn socket(&self) -> SockRef<'_>;
}

impl ServerChannel for TcpChannel {
    type Listener = std::net::TcpListener;
    type Accepted = (std::net::TcpStream, std::net::SocketAddr);

    fn adopt((stream, peer): Self::Accepted, nodelay: bool) -> io::Result<Self> {
        stream.set_nodelay(nodelay)?;
        Self::register(stream, peer)
    }

    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}

#[cfg(unix)]
impl ServerChannel for crate::net::UnixChannel {
    type Listener = std::os::unix::net::UnixListener;
    type Accepted = std::os::unix::net::UnixStream;

    fn adopt(stream: Self::Accepted, _: bool) -> io::Result<Self> {
        Self::register(stream)
    }

    fn socket(&self) -> SockRef<'_> {
        self.into()
    }
}
