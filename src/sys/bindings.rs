//! The process's bound sockets: those that it has inherited and `bind` may claim, and those that a
//! restart is to pass on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, Weak};

use socket2::{SockAddr, Socket, Type};

use super::handover;
use crate::sync::lock;

#[cfg(unix)]
use super::socket_file::SocketFile;
#[cfg(windows)]
use std::convert::Infallible as SocketFile;

static BINDINGS: LazyLock<Mutex<Bindings>> = LazyLock::new(|| {
    let activated = handover::activated_sockets().into_iter();
    let unclaimed = Vec::from_iter(activated.map(|socket| Inherited {
        asked: String::new(),
        socket,
        source: Source::Systemd,
    }));
    Mutex::new(Bindings {
        has_activated: !unclaimed.is_empty(),
        unclaimed,
        open: Vec::new(),
        may_restart: false,
    })
});

struct Bindings {
    unclaimed: Vec<Inherited>,
    open: Vec<Weak<Bound>>,
    has_activated: bool,
    may_restart: bool,
}

struct Inherited {
    /// The [`name`] that it was bound by, which for port 0 is not its own.
    asked: String,
    socket: Socket,
    source: Source,
}

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Systemd,
    /// The last process has passed the socket in a restart.
    Predecessor {
        made_file: bool,
    },
}

/// Held beside a bound socket. While it lives a restart passes the socket on, and its drop removes the socket's file.
#[derive(Clone, Default)]
pub(crate) struct Binding(Option<Arc<Bound>>);

pub(crate) struct Bound {
    /// Dropped before the socket: while that is open, no other file can have this one's inode.
    file: Option<SocketFile>,
    pub(crate) asked: String,
    /// A copy, if it has been inherited or may be passed on.
    pub(crate) socket: Option<Socket>,
    /// Whether the socket and its file belong to another process. No other data depends on it, so it is `Relaxed`.
    is_borrowed: AtomicBool,
}

impl Binding {
    pub(crate) fn may_be_inherited(&self) -> bool {
        self.0.is_some()
    }

    /// Whether another process serves on the socket: the last one, until this has taken over, or the next.
    pub(crate) fn is_borrowed(&self) -> bool {
        (self.0.as_ref()).is_some_and(|bound| bound.is_borrowed.load(Relaxed))
    }
}

impl Bound {
    pub(crate) fn has_file(&self) -> bool {
        self.file.is_some()
    }

    pub(crate) fn name(&self) -> String {
        self.socket.iter().flat_map(name_of).collect()
    }

    pub(crate) fn set_borrowed(&self, is_borrowed: bool) {
        self.is_borrowed.store(is_borrowed, Relaxed);
    }
}

#[cfg(unix)]
impl Drop for Bound {
    fn drop(&mut self) {
        if let Some(file) = self.file.take_if(|_| *self.is_borrowed.get_mut()) {
            file.leave();
        }
    }
}

/// Such as `stream 127.0.0.1:80`. Two releases must agree on it.
fn name(kind: Type, addr: &SockAddr) -> String {
    let kind = match kind {
        Type::STREAM => "stream",
        Type::DGRAM => "datagram",
        _ => "other",
    };
    #[cfg(unix)]
    if let Some(path) = addr.as_pathname() {
        return format!(
            "{kind} file {}",
            path.as_os_str().as_encoded_bytes().escape_ascii()
        );
    } else if let Some(name) = addr.as_abstract_namespace() {
        return format!("{kind} abstract {}", name.escape_ascii());
    }
    (addr.as_socket()).map_or_else(String::new, |addr| format!("{kind} {addr}"))
}

fn name_of(socket: &Socket) -> io::Result<String> {
    Ok(name(socket.r#type()?, &socket.local_addr()?))
}

/// Finds the inherited socket that a bind to `addr` should get.
fn position(unclaimed: &[Inherited], kind: Type, addr: &SockAddr) -> Option<usize> {
    let is_at = |it: &Inherited, name: &str| name_of(&it.socket).is_ok_and(|own| own == name);
    let asked = name(kind, addr);
    let exact = (unclaimed.iter()).position(|it| it.asked == asked || is_at(it, &asked));
    exact.or_else(|| {
        // Given only a port, systemd listens on `[::]`, which takes IPv4 too.
        let addr = addr
            .as_socket()
            .filter(|it| it.ip() == Ipv4Addr::UNSPECIFIED)?;
        let both = name(
            kind,
            &SocketAddr::from((Ipv6Addr::UNSPECIFIED, addr.port())).into(),
        );
        (unclaimed.iter()).position(|it| it.source == Source::Systemd && is_at(it, &both))
    })
}

pub(super) type Configure<'a> = &'a dyn Fn(&Socket) -> io::Result<()>;

/// Gives the inherited socket that was asked for by `addr`, after `reconfigure`, or else the one that `bind` makes.
pub(super) fn claim_or_bind(
    kind: Type,
    addr: &SockAddr,
    reconfigure: Option<Configure<'_>>,
    bind: impl FnOnce() -> io::Result<(Socket, Option<SocketFile>)>,
) -> io::Result<(Socket, Binding)> {
    let (inherited, may_restart) = {
        let mut bindings = lock(&BINDINGS);
        let index = position(&bindings.unclaimed, kind, addr);
        let inherited = index.map(|index| bindings.unclaimed.remove(index));
        (inherited, bindings.may_restart)
    };
    let source = inherited.as_ref().map(|it| it.source);
    let (socket, file) = match inherited {
        None => bind()?,
        Some(Inherited { socket, .. }) => {
            socket.set_nonblocking(true)?;
            // Some options can only be set before a bind, and stay as they were.
            if let Some(Err(error)) = reconfigure.map(|configure| configure(&socket)) {
                log!(
                    debug,
                    "cannot set an option on inherited {}: {error}",
                    name(kind, addr)
                );
            }
            (socket, None)
        }
    };
    let is_borrowed = matches!(source, Some(Source::Predecessor { .. }));
    if !may_restart && !is_borrowed && file.is_none() {
        return Ok((socket, Binding(None)));
    }
    let bound = Bound {
        socket: (may_restart || is_borrowed)
            .then(|| socket.try_clone())
            .transpose()?,
        #[cfg(unix)]
        file: match source {
            Some(Source::Predecessor { made_file: true }) => {
                addr.as_pathname().and_then(SocketFile::at)
            }
            _ => file,
        },
        #[cfg(windows)]
        file,
        asked: name(kind, addr),
        is_borrowed: is_borrowed.into(),
    };
    Ok((socket, keep(bound)))
}

fn keep(bound: Bound) -> Binding {
    let (bound, open) = (Arc::new(bound), &mut lock(&BINDINGS).open);
    open.retain(|known| known.strong_count() > 0);
    open.push(Arc::downgrade(&bound));
    Binding(Some(bound))
}

/// Whether a socket at `addr` has been inherited, and not claimed yet.
pub(crate) fn has_unclaimed(kind: Type, addr: SocketAddr) -> bool {
    !super::is_simulated() && position(&lock(&BINDINGS).unclaimed, kind, &addr.into()).is_some()
}

/// The type of a socket between two processes. Windows has no restarts, and never makes one.
#[cfg(feature = "quinn")]
pub(crate) type Detour = cfg_select! {
    unix => std::os::unix::net::UnixDatagram,
    _ => std::net::UdpSocket,
};

/// The sockets on which this process forwards datagrams to the earlier processes that made one under `name`.
/// A restart passes them on, since those processes may outlast this one.
#[cfg(feature = "quinn")]
pub(crate) fn detours_to_earlier(name: &str) -> io::Result<Vec<(Detour, Binding)>> {
    let found = Vec::from_iter(
        lock(&BINDINGS)
            .unclaimed
            .extract_if(.., |it| it.asked == name),
    );
    let claim =
        |Inherited { socket, .. }| Ok((socket.try_clone()?.into(), keep_detour(name, socket)));
    found.into_iter().map(claim).collect()
}

#[cfg(feature = "quinn")]
fn keep_detour(name: &str, socket: Socket) -> Binding {
    keep(Bound {
        file: None,
        asked: name.to_owned(),
        socket: Some(socket),
        is_borrowed: false.into(),
    })
}

/// The socket on which the next process will forward datagrams to this one, if there may be a next.
#[cfg(feature = "quinn")]
pub(crate) fn detour_from_next(_name: &str) -> io::Result<Option<(Detour, Binding)>> {
    #[cfg(unix)]
    if !super::is_simulated() && lock(&BINDINGS).may_restart {
        let (ours, theirs) = Detour::pair()?;
        ours.set_nonblocking(true)?;
        theirs.set_nonblocking(true)?;
        return Ok(Some((ours, keep_detour(_name, theirs.into()))));
    }
    Ok(None)
}

/// Whether systemd has passed sockets, on which clients may have waited since before they had our options.
pub(super) fn has_activated() -> bool {
    lock(&BINDINGS).has_activated
}

/// Has each later binding keep a copy of its socket, for the next process.
pub(crate) fn prepare_for_restarts() {
    lock(&BINDINGS).may_restart = true;
}

/// The bindings that are alive, oldest first. That order tells apart those that were asked for by port 0.
pub(crate) fn open() -> Vec<Arc<Bound>> {
    Vec::from_iter(lock(&BINDINGS).open.iter().filter_map(Weak::upgrade))
}

pub(crate) fn inherit(asked: String, socket: Socket, made_file: bool) {
    let source = Source::Predecessor { made_file };
    lock(&BINDINGS).unclaimed.push(Inherited {
        asked,
        socket,
        source,
    });
}

/// Closes the last process's sockets that this one has not asked for.
pub(crate) fn close_unclaimed() {
    (lock(&BINDINGS).unclaimed).retain(|it| it.source == Source::Systemd);
}
