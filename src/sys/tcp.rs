//! Making stream sockets and setting their options, before they are attached to a selector.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use socket2::{Domain, SockRef, Socket, TcpKeepalive, Type};

use super::backing::{Backing, Unattached};
use super::bindings::{self, Binding};
use super::mio_backend::syscall::AsSockRef;
use super::readiness::Ready;
#[cfg(feature = "sim")]
use super::sim_backend::SimSocket;
use crate::io_error::Doing;

/// Systems cut a backlog down to their own maximum.
pub(crate) const LARGEST_BACKLOG: u32 = i32::MAX as u32;

/// What the readiness of a socket that is still connecting starts as. Windows names the peer of
/// such a socket already, so there only an event shows that the attempt is over.
pub(crate) const ASSUMED_WHILE_CONNECTING: Ready = if cfg!(windows) {
    Ready::NONE
} else {
    Ready::READ.union(Ready::WRITE)
};

pub(crate) const DEFAULT_STALL_TIMEOUT: Duration = Duration::from_secs(60);
/// How long a connection is silent before its first keep-alive probe.
pub(crate) const DEFAULT_KEEP_ALIVE: Duration = Duration::from_secs(30);
const PROBE_INTERVAL: Duration = Duration::from_secs(10);
/// A peer has vanished after this many unanswered probes. `TCP_USER_TIMEOUT` replaces that count with a
/// time, which must then be long enough for `FEWEST_PROBES`.
const PROBES: u32 = 9;
#[cfg(target_os = "linux")]
const FEWEST_PROBES: u32 = 3;

/// The options of an accepted TCP socket.
#[derive(Clone, Copy)]
pub(crate) struct AcceptOptions {
    pub(crate) nodelay: bool,
    pub(crate) keep_alive: Option<Duration>,
    pub(crate) stall_timeout: Option<Duration>,
}

impl Default for AcceptOptions {
    fn default() -> Self {
        Self {
            nodelay: true,
            keep_alive: Some(DEFAULT_KEEP_ALIVE),
            stall_timeout: Some(DEFAULT_STALL_TIMEOUT),
        }
    }
}

impl AcceptOptions {
    /// Whether a connection takes these from a listener that had them before it began to listen.
    pub(crate) fn are_inherited() -> bool {
        cfg!(target_os = "linux") && !super::is_simulated() && !bindings::has_activated()
    }

    pub(crate) fn apply(&self, socket: &Socket) -> io::Result<()> {
        socket.set_tcp_nodelay(self.nodelay)?;
        set_keep_alive(socket, self.keep_alive)?;
        set_stall_timeout(socket, self.stall_timeout)
    }
}

/// Has the system probe a peer that has been silent for `idle`, in whole seconds and at most nine hours.
pub(crate) fn set_keep_alive(socket: &Socket, idle: Option<Duration>) -> io::Result<()> {
    let Some(idle) = idle else {
        return socket.set_keepalive(false);
    };
    let idle = idle.clamp(Duration::from_secs(1), Duration::from_hours(9));
    let probes = TcpKeepalive::new().with_time(idle).with_retries(PROBES);
    socket.set_tcp_keepalive(&probes.with_interval(PROBE_INTERVAL))
}

/// Has Linux end a connection whose peer takes none of the output in the system's queue. That covers
/// the times when no write waits, so that no timer of ours runs.
pub(crate) fn set_stall_timeout(_socket: &Socket, _limit: Option<Duration>) -> io::Result<()> {
    #[cfg(target_os = "linux")]
    {
        let mut least = DEFAULT_STALL_TIMEOUT;
        if _socket.keepalive()? {
            least = least.max(_socket.tcp_keepalive_time()? + FEWEST_PROBES * PROBE_INTERVAL);
        }
        // The system counts in milliseconds, and has 31 bits for them.
        let limit = _limit.filter(|limit| limit.as_millis() <= i32::MAX as u128);
        _socket.set_tcp_user_timeout(limit.map(|limit| limit.max(least)))?;
    }
    Ok(())
}

pub(crate) fn stream_socket(domain: Domain) -> io::Result<Socket> {
    cfg_select! {
        target_os = "linux" => Socket::new(domain, Type::STREAM.nonblocking(), None),
        _ => {
            let socket = Socket::new(domain, Type::STREAM, None)?;
            socket.set_nonblocking(true).map(|()| socket)
        }
    }
}

/// Begins to connect, and returns whether the socket can be used at once. With TCP Fast Open it can:
/// the handshake then waits for the first write.
pub(crate) fn connect(
    socket: Unattached<Socket>,
    local: Option<SocketAddr>,
    addr: SocketAddr,
) -> io::Result<(Unattached<TcpStream>, bool)> {
    #[cfg_attr(not(feature = "sim"), allow(clippy::infallible_destructuring_match))]
    let socket = match socket {
        Backing::System(socket) => socket,
        #[cfg(feature = "sim")]
        Backing::Simulated(it) => return Ok((Backing::Simulated(it.connect(local, addr)?), false)),
    };
    if let Some(local) = local {
        (socket.bind(&local.into())).doing(|| format!("cannot bind {local}"))?;
    }
    let in_progress = |error: &io::Error| {
        #[cfg(unix)]
        return error.raw_os_error() == Some(rustix::io::Errno::INPROGRESS.raw_os_error());
        #[cfg(windows)]
        return error.kind() == io::ErrorKind::WouldBlock;
    };
    let is_connected = match socket.connect(&addr.into()) {
        Err(error) if in_progress(&error) => false,
        result => result.map(|()| true)?,
    };
    Ok((TcpStream::from(socket).into(), is_connected))
}

pub(crate) fn listen(socket: &Socket, backlog: u32) -> io::Result<()> {
    socket.listen(backlog.min(LARGEST_BACKLOG) as i32)
}

/// `configure` is called just before the socket is bound, or on the one that has been inherited.
pub(crate) fn listen_at(
    addr: SocketAddr,
    backlog: u32,
    configure: impl Fn(&dyn AsSockRef) -> io::Result<()>,
) -> io::Result<(Unattached<TcpListener>, Binding)> {
    if_simulated!(sim => {
        let socket = SimSocket::unbound(&sim, addr, listening_socket);
        let socket = socket.bind(addr, Some(backlog), false, &configure)?;
        Ok((Backing::Simulated(socket), Binding::default()))
    });
    let bind = || {
        let socket = listening_socket(Domain::for_address(addr))?;
        configure(&socket)?;
        socket.bind(&addr.into()).map(|()| (socket, None))
    };
    let reconfigure = |socket: &Socket| configure(socket);
    let (socket, binding) =
        bindings::claim_or_bind(Type::STREAM, &addr.into(), Some(&reconfigure), bind)?;
    listen(&socket, backlog)?;
    Ok((TcpListener::from(socket).into(), binding))
}

fn listening_socket(domain: Domain) -> io::Result<Socket> {
    let socket = stream_socket(domain)?;
    // This lets a restarted server bind while old connections linger. On Windows it would let
    // another process take the port over.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    if domain == Domain::IPV6 {
        // Systems differ in their default, and one that has no dual stack refuses.
        let _ = socket.set_only_v6(false);
    }
    Ok(socket)
}

/// Whether a bind failed because this host has no such address, or none of its family.
pub(crate) fn is_absent_address(error: &io::Error) -> bool {
    let no_family = cfg_select! {
        unix => rustix::io::Errno::AFNOSUPPORT.raw_os_error(),
        _ => 10047, // WSAEAFNOSUPPORT
    };
    error.kind() == io::ErrorKind::AddrNotAvailable || error.raw_os_error() == Some(no_family)
}

/// Whether `socket` listens. A system that cannot tell says that it does.
pub(crate) fn is_listening(socket: &SockRef<'_>) -> io::Result<bool> {
    cfg_select! {
        any(target_os = "linux", target_os = "freebsd") => socket.is_listener(),
        _ => socket.r#type().map(|_| true),
    }
}

/// Has the system spread a port's connections over all its listeners.
pub(crate) fn share_port(_socket: &Socket) -> io::Result<()> {
    cfg_select! {
        target_os = "linux" => _socket.set_reuse_port(true),
        // Other systems let the port be shared, but give every connection to one listener.
        _ => Err(io::Error::new(io::ErrorKind::Unsupported, "reuse_port needs Linux")),
    }
}

/// How many bytes a TCP socket's peer has yet to acknowledge, or a Unix socket's has yet to read.
#[cfg(target_os = "linux")]
#[expect(unsafe_code, reason = "no crate has a safe wrapper for SIOCOUTQ")]
pub(super) fn send_queue(socket: &Socket) -> Option<usize> {
    use rustix::ioctl::{Getter, Opcode, ioctl};

    /// tcp(7) gives `TIOCOUTQ` as its synonym.
    const SIOCOUTQ: Opcode = nix::libc::TIOCOUTQ as Opcode;
    // SAFETY: on a TCP or Unix socket this request writes one `int` and has no other effect,
    // and the getter gives it room for one. The borrow keeps the descriptor open.
    let bytes = unsafe { ioctl(socket, Getter::<SIOCOUTQ, std::ffi::c_int>::new()) };
    bytes.ok()?.try_into().ok()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn send_queue(_: &Socket) -> Option<usize> {
    None
}
