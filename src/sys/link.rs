//! Reaching a stream socket without owning it.

use std::io;
use std::sync::Mutex;

use socket2::SockRef;

use super::backing::Backing;
use super::mio_backend::StreamKind;
use super::selector::SelectorHandle;
#[cfg(feature = "sim")]
use super::sim_backend::SimSendQueue;
use super::socket::Socket;
use crate::sync::lock;

/// Lets any thread ask about a socket for as long as that is open. A shared pointer to the socket
/// would do the same, and cost each connection 32 bytes more.
///
/// The socket's owner must [`close`](Self::close) the link first. `Registered`'s drop does.
#[derive(Default)]
pub(crate) struct SocketLink(Mutex<Option<LinkedSocket>>);

enum LinkedSocket {
    System {
        #[cfg(target_os = "linux")]
        descriptor: std::os::fd::RawFd,
        /// One more than the socket's token, by which the ring knows it. It is never zero, so that the
        /// `Option` around this needs no room of its own.
        _token: std::num::NonZeroU32,
    },
    #[cfg(feature = "sim")]
    Simulated(Box<SimSendQueue>),
}

impl SocketLink {
    pub(crate) fn open<K: StreamKind>(&self, socket: &Socket<K>) {
        *lock(&self.0) = Some(match &socket.source {
            Backing::System(source) => LinkedSocket::System {
                #[cfg(target_os = "linux")]
                descriptor: std::os::fd::AsRawFd::as_raw_fd(&*SockRef::from(source)),
                _token: std::num::NonZeroU32::MIN.saturating_add(source.token() as u32),
            },
            #[cfg(feature = "sim")]
            Backing::Simulated(socket) => LinkedSocket::Simulated(socket.send_queue()),
        });
    }

    pub(crate) fn close(&self) {
        *lock(&self.0) = None;
    }

    pub(crate) fn is_open(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// How many bytes of the socket's output the back end and the system hold, if the system tells.
    pub(crate) fn queued(&self, _selector: &SelectorHandle) -> Option<usize> {
        let linked = lock(&self.0);
        let linked = linked.as_ref()?;
        #[cfg(feature = "sim")]
        if let LinkedSocket::Simulated(simulated) = linked {
            return simulated.len();
        }
        let in_system = linked.with(|socket| Ok(super::tcp::send_queue(socket)));
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if let (SelectorHandle::Uring(ring), LinkedSocket::System { _token, .. }) =
            (_selector, linked)
        {
            return Some(in_system.ok()?? + ring.unsent(_token.get() as usize - 1));
        }
        in_system.ok()?
    }

    /// Calls `code` with the socket. That is only possible, and only needed, for a real one on Linux.
    pub(crate) fn with<T>(
        &self,
        code: impl FnOnce(&SockRef<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        match &*lock(&self.0) {
            Some(linked) => linked.with(code),
            None => Err(io::ErrorKind::NotConnected.into()),
        }
    }
}

impl LinkedSocket {
    #[cfg(target_os = "linux")]
    #[expect(
        unsafe_code,
        reason = "owning the socket would cost each connection 32 bytes"
    )]
    fn with<T>(&self, code: impl FnOnce(&SockRef<'_>) -> io::Result<T>) -> io::Result<T> {
        match self {
            Self::System { descriptor, .. } => {
                // SAFETY: `self` is only reached under the link's lock, and the socket's owner takes that
                // lock to remove `self` before it closes the descriptor. So that is open until this returns.
                let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(*descriptor) };
                code(&SockRef::from(&socket))
            }
            #[cfg(feature = "sim")]
            Self::Simulated(_) => Err(io::ErrorKind::Unsupported.into()),
        }
    }

    #[cfg(not(target_os = "linux"))]
    fn with<T>(&self, _: impl FnOnce(&SockRef<'_>) -> io::Result<T>) -> io::Result<T> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
