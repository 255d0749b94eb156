//! Unix sockets: their addresses, files and peers, and the operations that only they have.

use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::task::Poll;
use std::{fs, io};

use socket2::{Domain, SockAddr, SockRef, Socket, Type};

use super::bindings::{self, Binding, Configure};
use super::mio_backend::{EDGE_TRIGGERED, SocketKind};
use super::readiness::Ready;
use super::selector::IoContext;
use super::socket::{self, ListenerKind};
use super::socket_file::SocketFile;
use super::tcp::{listen, stream_socket};
use crate::io_error::{Doing, invalid};

/// Connects at once, or fails with `WouldBlock` if the listener's backlog is full.
pub(crate) fn connect(
    path: &Path,
    configure: impl FnOnce(&Socket) -> io::Result<()>,
) -> io::Result<UnixStream> {
    let socket = stream_socket(Domain::UNIX)?;
    configure(&socket)?;
    socket.connect(&address(path)?)?;
    Ok(socket.into())
}

/// The peer's user, group and process, as far as the system tells.
pub(crate) fn peer_credentials(_socket: &impl AsFd) -> io::Result<(u32, u32, Option<u32>)> {
    cfg_select! {
        target_os = "linux" => {
            use nix::sys::socket::{getsockopt, sockopt};

            let peer = getsockopt(_socket, sockopt::PeerCredentials)?;
            // A process in another PID namespace shows as zero.
            let pid = u32::try_from(peer.pid()).ok().filter(|pid| *pid != 0);
            Ok((peer.uid(), peer.gid(), pid))
        }
        any(target_vendor = "apple", target_os = "freebsd") => {
            let (uid, gid) = nix::unistd::getpeereid(_socket)?;
            Ok((uid.as_raw(), gid.as_raw(), None))
        }
        _ => {
            let problem = "peer credentials are not supported on this system";
            Err(io::Error::new(io::ErrorKind::Unsupported, problem))
        }
    }
}

/// The system would make up a name for an empty path, and cut a file's path short at a NUL.
pub(crate) fn address(path: &Path) -> io::Result<SockAddr> {
    super::refuse_if_simulated("a Unix socket")?;
    let problem = match path.as_os_str().as_encoded_bytes() {
        [] => "the path is empty",
        [1..=u8::MAX, rest @ ..] if rest.contains(&0) => "the path has a NUL byte in it",
        _ => return SockAddr::unix(path),
    };
    Err(invalid(problem))
}

/// `configure` is called just before the socket is bound, or on the one that has been inherited.
pub(crate) fn listen_at(
    path: &Path,
    backlog: u32,
    configure: impl Fn(&Socket) -> io::Result<()>,
) -> io::Result<(UnixListener, Binding)> {
    let start = || {
        let (socket, binding) = bind(Type::STREAM, path, &configure)?;
        socket.set_nonblocking(true)?;
        listen(&socket, backlog)?;
        Ok((socket.into(), binding))
    };
    start().doing(|| format!("cannot bind {}", path.display()))
}

pub(crate) fn bind_datagram(path: &Path) -> io::Result<(UnixDatagram, Binding)> {
    let bound = bind(Type::DGRAM, path, &|_| Ok(()));
    let (socket, binding) = bound.doing(|| format!("cannot bind {}", path.display()))?;
    Ok((socket.into(), binding))
}

fn bind(kind: Type, path: &Path, configure: Configure<'_>) -> io::Result<(Socket, Binding)> {
    let addr = address(path)?;
    bindings::claim_or_bind(kind, &addr, Some(configure), || {
        let socket = Socket::new(Domain::UNIX, kind, None)?;
        configure(&socket)?;
        match socket.bind(&addr) {
            Ok(()) => Ok((socket, SocketFile::at(path))),
            Err(error) => Err(explain(error, kind, path, &addr)),
        }
    })
}

/// The system says "address in use" whatever is in the way.
fn explain(error: io::Error, kind: Type, path: &Path, addr: &SockAddr) -> io::Error {
    let Some(file) = fs::symlink_metadata(path)
        .ok()
        .filter(|_| error.kind() == io::ErrorKind::AddrInUse)
    else {
        return error;
    };
    let connect = || {
        let socket = Socket::new(Domain::UNIX, kind, None)?;
        socket.set_nonblocking(true)?;
        socket.connect(addr)
    };
    let obstacle = if file.file_type().is_socket() {
        match connect() {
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

impl ListenerKind for UnixListener {
    type Accepted = UnixStream;

    /// This avoids mio's `accept`, which drops a peer whose path fills all of `sun_path`.
    fn poll_accept(
        listener: &socket::Socket<Self>,
        cx: IoContext<'_>,
    ) -> Poll<io::Result<UnixStream>> {
        cx.mio().poll_io(Ready::READ, |_| {
            let accepted = SockRef::from(listener.get_ref()).accept();
            if !EDGE_TRIGGERED && accepted.is_err() {
                listener.source.rearm(cx.selector.mio(), Self::INTEREST)?;
            }
            let stream = UnixStream::from(accepted?.0);
            stream.set_nonblocking(true).map(|()| stream)
        })
    }
}

impl socket::Socket<UnixDatagram> {
    pub(crate) fn poll_send(&self, cx: IoContext<'_>, datagram: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_datagram(cx, Ready::WRITE, |_| self.get_ref().send(datagram))
    }

    /// Fails with `WouldBlock` if the target's queue is full. No event tells when it has room again.
    pub(crate) fn try_send_to(
        &self,
        cx: IoContext<'_>,
        datagram: &[u8],
        target: &SockAddr,
    ) -> io::Result<usize> {
        // One full target says nothing of this socket's readiness, so none is cleared.
        let socket = SockRef::from(self.get_ref());
        (cx.mio()).try_io(Ready::NONE, |_| socket.send_to(datagram, target))
    }

    pub(crate) fn poll_recv_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.poll_datagram(cx, Ready::READ, |_| self.get_ref().recv_from(buf))
    }
}
