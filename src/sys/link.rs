//! Reaching a stream socket without owning it.

use std::io;
use std::sync::Mutex;

use socket2::SockRef;

use super::selector::SelectorHandle;
#[cfg(feature = "sim")]
use super::sim_backend::SimSendQueue;
use super::socket::{Socket, StreamKind};
use crate::sync::lock;

/// Lets any thread ask about a socket for as long as that is open. A shared pointer to the socket
/// would do the same, and cost each connection 32 bytes more.
///
/// The socket's owner must [`close`](Self::close) the link first. `Registered`'s drop does.
#[derive(Default)]
pub(crate) struct SocketLink(Mutex<Option<LinkedSocket>>);

struct LinkedSocket {
    #[cfg(target_os = "linux")]
    descriptor: std::os::fd::RawFd,
    /// One more than the socket's token, so that the `Option` needs no room of its own.
    _token: std::num::NonZeroU32,
    #[cfg(feature = "sim")]
    simulated: Option<Box<SimSendQueue>>,
}

impl SocketLink {
    pub(crate) fn open<K: StreamKind>(&self, socket: &Socket<K>) {
        *lock(&self.0) = Some(LinkedSocket {
            #[cfg(target_os = "linux")]
            descriptor: std::os::fd::AsRawFd::as_raw_fd(&*SockRef::from(socket.get_ref())),
            _token: std::num::NonZeroU32::MIN.saturating_add(socket.source.token() as u32),
            #[cfg(feature = "sim")]
            simulated: socket.simulated.as_ref().and_then(|it| it.send_queue()),
        });
    }

    pub(crate) fn close(&self) {
        *lock(&self.0) = None;
    }

    pub(crate) fn is_open(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// What the back end and the system hold of the socket's output, if the system tells.
    pub(crate) fn queued(&self, _selector: &SelectorHandle) -> Option<usize> {
        let linked = lock(&self.0);
        let linked = linked.as_ref()?;
        #[cfg(feature = "sim")]
        if let Some(simulated) = &linked.simulated {
            return simulated.len();
        }
        let in_system = linked.with(|socket| Ok(super::tcp::send_queue(socket)));
        #[cfg(all(feature = "io-uring", target_os = "linux"))]
        if let SelectorHandle::Uring(ring) = _selector {
            return Some(in_system.ok()?? + ring.unsent(linked._token.get() as usize - 1));
        }
        in_system.ok()?
    }

    /// Calls `code` with the socket. That is only possible, and only needed, on Linux.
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
        // SAFETY: `self` is only reached under the link's lock, and the socket's owner takes that
        // lock to remove `self` before it closes the descriptor. So that is open until this returns.
        let socket = unsafe { std::os::fd::BorrowedFd::borrow_raw(self.descriptor) };
        code(&SockRef::from(&socket))
    }

    #[cfg(not(target_os = "linux"))]
    fn with<T>(&self, _: impl FnOnce(&SockRef<'_>) -> io::Result<T>) -> io::Result<T> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
