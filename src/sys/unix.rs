//! Unix sockets: their addresses, their files and their peers.

use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::{UnixDatagram, UnixListener, UnixStream};
use std::path::Path;
use std::{fs, io};

use socket2::{Domain, SockAddr, Socket, Type};

use super::bindings::{self, Binding, Configure};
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
