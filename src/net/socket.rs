//! Setting sockets up before they become channels.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use socket2::{Domain, Socket, Type};

use crate::event_loop::io_error::Doing;

/// Systems cut a backlog down to their own maximum.
pub(crate) const LARGEST_BACKLOG: u32 = i32::MAX as u32;

type SetOption = Arc<dyn Fn(&Socket) -> io::Result<()> + Send + Sync>;

/// Options that a user has asked for, in order.
#[derive(Clone, Default)]
pub(crate) struct Options(Vec<SetOption>);

impl Options {
    pub(crate) fn push(&mut self, set: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static) {
        self.0.push(Arc::new(set));
    }

    pub(crate) fn apply(&self, socket: &Socket) -> io::Result<()> {
        self.0
            .iter()
            .try_for_each(|set| set(socket))
            .doing(|| "cannot set a socket option".to_owned())
    }
}

pub(crate) fn stream_socket(domain: Domain) -> io::Result<Socket> {
    let socket = Socket::new(domain, Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    Ok(socket)
}

/// The system would make up a name for an empty path, and cut a file's path short at a NUL.
#[cfg(unix)]
pub(crate) fn unix_addr(path: &std::path::Path) -> io::Result<socket2::SockAddr> {
    let problem = match path.as_os_str().as_encoded_bytes() {
        [] => "the path is empty",
        [1..=u8::MAX, rest @ ..] if rest.contains(&0) => "the path has a NUL byte in it",
        _ => return socket2::SockAddr::unix(path),
    };
    Err(crate::event_loop::io_error::invalid(problem))
}

pub(crate) fn listen(socket: &Socket, backlog: u32) -> io::Result<()> {
    socket.listen(backlog.min(LARGEST_BACKLOG) as i32)
}

pub(crate) fn listen_tcp(
    addr: SocketAddr,
    backlog: u32,
    options: &Options,
) -> io::Result<std::net::TcpListener> {
    let socket = stream_socket(Domain::for_address(addr))?;
    // This lets a restarted server bind while old connections linger. On Windows it would let
    // another process take the port over.
    #[cfg(unix)]
    socket.set_reuse_address(true)?;
    if addr.is_ipv6() {
        // Systems differ in their default, and one that has no dual stack refuses.
        let _ = socket.set_only_v6(false);
    }
    options.apply(&socket)?;
    socket.bind(&addr.into())?;
    listen(&socket, backlog)?;
    Ok(socket.into())
}
