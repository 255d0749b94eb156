//! A socket between being made and being attached to a selector.

use std::io;
use std::net::SocketAddr;
use std::ops::Deref;
use std::time::Duration;

use socket2::SockRef;

use super::mio_backend::syscall::AsOsSocket;
#[cfg(feature = "sim")]
use super::sim_backend::SimSocket;

/// One of the standard library's sockets. A simulated socket has a dummy there, which takes its
/// options and is neither bound nor connected.
pub(crate) struct Unattached<K> {
    pub(super) system: K,
    #[cfg(feature = "sim")]
    pub(super) simulated: Option<Box<SimSocket>>,
}

impl<K> From<K> for Unattached<K> {
    fn from(system: K) -> Self {
        Self {
            system,
            #[cfg(feature = "sim")]
            simulated: None,
        }
    }
}

impl<K: AsOsSocket> Unattached<K> {
    #[cfg(feature = "sim")]
    pub(super) fn simulated(dummy: impl Into<K>, socket: Box<SimSocket>) -> Self {
        Self {
            system: dummy.into(),
            simulated: Some(socket),
        }
    }

    pub(crate) fn local_addr(&self) -> io::Result<SocketAddr> {
        #[cfg(feature = "sim")]
        if let Some(socket) = &self.simulated {
            return socket.local_addr();
        }
        let addr = SockRef::from(&self.system).local_addr()?.as_socket();
        addr.ok_or(io::ErrorKind::InvalidInput.into())
    }

    pub(crate) fn reset_on_drop(&self) {
        #[cfg(feature = "sim")]
        self.simulated
            .iter()
            .for_each(|socket| socket.reset_on_drop());
        // This fails only on a connection that is over already.
        let _ = SockRef::from(&self.system).set_linger(Some(Duration::ZERO));
    }
}

impl<K> Deref for Unattached<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.system
    }
}
