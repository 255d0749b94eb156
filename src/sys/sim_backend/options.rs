//! The descriptor that a simulated socket opens when a program asks for one.

use std::io;
use std::net::SocketAddr;
use std::sync::OnceLock;

use socket2::{Domain, SockRef, Socket};

use crate::sync::{Mutex, lock};
use crate::sys::mio_backend::syscall::AsSockRef;

pub(super) type OpenSocket = fn(Domain) -> io::Result<Socket>;
type DeferredOption = Box<dyn FnOnce(&Socket) -> io::Result<()> + Send>;

/// A program that sets more options than this is changing them as it goes, and they must not pile up.
const MOST_DEFERRED: usize = 32;

/// A real socket that is neither bound nor connected, and only holds options.
pub(crate) struct OptionsSocket {
    domain: Domain,
    open: OpenSocket,
    /// The options that it is to have once it is opened.
    options: Mutex<Vec<DeferredOption>>,
    socket: OnceLock<Socket>,
}

impl OptionsSocket {
    pub(super) fn new(addr: SocketAddr, open: OpenSocket) -> Self {
        Self {
            domain: Domain::for_address(addr),
            open,
            options: Mutex::default(),
            socket: OnceLock::new(),
        }
    }

    pub(super) fn if_open(&self) -> Option<&Socket> {
        self.socket.get()
    }

    /// Panics if the system refuses, since `AsFd` cannot fail. That fails the run, which could not
    /// repeat if the program saw an error that the seed has not decided.
    pub(crate) fn open(&self) -> &Socket {
        let open = || -> io::Result<_> {
            let socket = (self.open)(self.domain)?;
            let options = std::mem::take(&mut *lock(&self.options));
            options.into_iter().try_for_each(|set| set(&socket))?;
            Ok(socket)
        };
        self.socket.get_or_init(|| {
            open().unwrap_or_else(|error| {
                panic!("cannot open a descriptor for a simulated socket's options: {error}")
            })
        })
    }

    pub(crate) fn set_option(&self, set: DeferredOption) -> io::Result<()> {
        if self.if_open().is_some() || lock(&self.options).len() == MOST_DEFERRED {
            return set(self.open());
        }
        let mut options = lock(&self.options);
        options.reserve_exact(1); // Most sockets have only one.
        options.push(set);
        Ok(())
    }
}

impl AsSockRef for OptionsSocket {
    fn sock_ref(&self) -> SockRef<'_> {
        self.open().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn options_that_are_set_again_and_again_do_not_pile_up() {
        let open = |domain| Socket::new(domain, socket2::Type::STREAM, None);
        let options = OptionsSocket::new(([127, 0, 0, 1], 0).into(), open);
        for _ in 0..1000 {
            let set = Box::new(|socket: &Socket| socket.set_tcp_nodelay(true));
            options.set_option(set).unwrap();
            assert!(lock(&options.options).len() <= MOST_DEFERRED);
        }
        assert!(options.open().tcp_nodelay().unwrap());
    }
}
