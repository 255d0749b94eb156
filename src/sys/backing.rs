//! What stands behind a socket: the system's own, or a simulated one.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::time::Duration;

use socket2::{Domain, SockRef, Socket};

use super::mio_backend::MioSource;
use super::mio_backend::syscall::AsOsSocket;
#[cfg(feature = "sim")]
use super::sim_backend::SimSocket;

/// Without the `sim` feature, this is just an `S`.
///
/// Asking a simulated socket for its descriptor makes it open one. So loopgroup's own options go through
/// [`set_option`](Self::set_option), and only the user's through a `SockRef`.
pub(crate) enum Backing<S> {
    System(S),
    #[cfg(feature = "sim")]
    Simulated(Box<SimSocket>),
}

/// A socket between being made and being attached to a selector.
pub(crate) type Unattached<K> = Backing<K>;

impl<S> From<S> for Backing<S> {
    fn from(system: S) -> Self {
        Self::System(system)
    }
}

impl Backing<Socket> {
    /// A new socket of the family of `addr`. A simulated one calls `open` only if it needs a descriptor.
    pub(crate) fn open(
        addr: SocketAddr,
        open: fn(Domain) -> io::Result<Socket>,
    ) -> io::Result<Self> {
        if_simulated!(sim => Ok(Self::Simulated(SimSocket::unbound(&sim, addr, open))));
        open(Domain::for_address(addr)).map(Self::System)
    }
}

impl<S: AsOsSocket> Backing<S> {
    /// For a TCP or UDP socket.
    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        if_in_memory!(self, local_addr());
        let addr = SockRef::from(self).local_addr()?.as_socket();
        addr.ok_or(io::ErrorKind::InvalidInput.into())
    }

    /// Sets an option. A simulated socket puts that off until it has a descriptor.
    #[inline]
    pub(crate) fn set_option(
        &self,
        set: impl FnOnce(&Socket) -> io::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        if_in_memory!(self, options.set_option(Box::new(set)));
        set(&SockRef::from(self))
    }

    /// Has closing the socket reset its connection, and drop what the system has not delivered.
    pub(crate) fn reset_on_close(&self) {
        if_in_memory!(self, reset_on_close());
        // This fails only on a connection that is over already.
        let _ = SockRef::from(self).set_linger(Some(Duration::ZERO));
    }

    pub(crate) fn resets_on_close(&self) -> bool {
        if_in_memory!(self, resets_on_close());
        matches!(SockRef::from(self).linger(), Ok(Some(Duration::ZERO)))
    }
}

/// The system's socket. It panics for a simulated one, so callers must have dealt with that case.
impl<S> Deref for Backing<S> {
    type Target = S;

    #[inline]
    fn deref(&self) -> &S {
        match self {
            Self::System(system) => system,
            #[cfg(feature = "sim")]
            Self::Simulated(_) => unreachable!("a simulated socket makes no system calls"),
        }
    }
}

macro_rules! lend_descriptor {
    ($method:ident -> $borrowed:ty) => {
        impl<S: AsOsSocket> AsOsSocket for Backing<S> {
            #[inline]
            fn $method(&self) -> $borrowed {
                if_in_memory!(self, options.open().$method());
                (**self).$method()
            }
        }

        impl<S: AsOsSocket> AsOsSocket for MioSource<S> {
            #[inline]
            fn $method(&self) -> $borrowed {
                self.get_ref().$method()
            }
        }
    };
}

#[cfg(unix)]
lend_descriptor!(as_fd -> std::os::fd::BorrowedFd<'_>);
#[cfg(windows)]
lend_descriptor!(as_socket -> std::os::windows::io::BorrowedSocket<'_>);
