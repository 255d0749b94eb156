//! What a server must know of TCP and of Unix sockets.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockRef;

use crate::net::{Channel, TcpChannel};
use crate::sys::{AsSockRef, ListenerKind, Unattached};

type AcceptedTcp = (Unattached<std::net::TcpStream>, SocketAddr);

/// A channel that a server with a listener can serve.
pub(super) trait ServerChannel: Channel + AsSockRef + Sized + 'static {
    type Listener: ListenerKind<Accepted = Self::Accepted>;
    /// A connection that is not registered anywhere.
    type Accepted: Send + 'static;

    /// The listener's address, if it is an IP one.
    fn address(listener: &Unattached<Self::Listener>) -> Option<SocketAddr>;
    /// Its socket and its peer, if it is a TCP connection.
    fn as_tcp(accepted: &Self::Accepted) -> Option<&AcceptedTcp>;
    fn accepted_socket(accepted: &Self::Accepted) -> SockRef<'_>;
    /// Takes a connection that was accepted elsewhere.
    fn as_accepted(socket: socket2::Socket) -> io::Result<Self::Accepted>;
    /// Makes it a channel of the current loop. `at` is its listener's address, and `stall` its stall timeout.
    fn adopt(
        accepted: Self::Accepted,
        at: Option<SocketAddr>,
        stall: Option<Duration>,
    ) -> io::Result<Self>;
}

impl ServerChannel for TcpChannel {
    type Listener = std::net::TcpListener;
    type Accepted = AcceptedTcp;

    fn address(listener: &Unattached<Self::Listener>) -> Option<SocketAddr> {
        listener.local_addr().ok()
    }

    fn as_tcp(accepted: &Self::Accepted) -> Option<&AcceptedTcp> {
        Some(accepted)
    }

    fn accepted_socket((stream, _): &Self::Accepted) -> SockRef<'_> {
        stream.into()
    }

    fn as_accepted(socket: socket2::Socket) -> io::Result<Self::Accepted> {
        let stream = std::net::TcpStream::from(socket);
        stream.peer_addr().map(|peer| (stream.into(), peer))
    }

    fn adopt(
        (stream, peer): Self::Accepted,
        at: Option<SocketAddr>,
        stall: Option<Duration>,
    ) -> io::Result<Self> {
        Self::register(stream, at, peer).inspect(|channel| channel.io.note_accepted(stall))
    }
}

#[cfg(unix)]
impl ServerChannel for crate::net::UnixChannel {
    type Listener = std::os::unix::net::UnixListener;
    type Accepted = std::os::unix::net::UnixStream;

    fn address(_: &Unattached<Self::Listener>) -> Option<SocketAddr> {
        None
    }

    fn as_tcp(_: &Self::Accepted) -> Option<&AcceptedTcp> {
        None
    }

    fn accepted_socket(stream: &Self::Accepted) -> SockRef<'_> {
        stream.into()
    }

    fn as_accepted(socket: socket2::Socket) -> io::Result<Self::Accepted> {
        Ok(socket.into())
    }

    fn adopt(
        stream: Self::Accepted,
        _: Option<SocketAddr>,
        stall: Option<Duration>,
    ) -> io::Result<Self> {
        Self::register(stream).inspect(|channel| channel.io.note_accepted(stall))
    }
}
