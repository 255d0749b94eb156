//! A Unix datagram socket.

use std::io;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::Path;
use std::task::Poll;
use std::time::Duration;

use socket2::SockRef;

use super::registered::Registered;
use crate::event_loop::{EventLoop, TaskInfo, local};
use crate::io_error::Doing;
use crate::sys::Socket;
use crate::sys::bindings::Binding;
use crate::sys::unix;
use crate::task::NewTask;
use crate::time;

/// A Unix datagram socket on one loop. Any number of tasks may send and receive on it at once.
///
/// Unlike UDP it keeps datagrams in order, and a sender waits while the receiver's queue is full.
/// A datagram longer than the buffer that it is received in loses its tail. Every method fails
/// with the system's error, and the waiting ones also once the loop has stopped.
///
/// On Linux, a path that starts with a NUL byte is an abstract address, which has no file.
///
/// ```
/// use loopgroup::net::UnixDatagramChannel;
///
/// # loopgroup::block_on(async {
/// let path = std::env::temp_dir().join(format!("log-{}.sock", std::process::id()));
/// let server = UnixDatagramChannel::bind(&path)?;
/// UnixDatagramChannel::unbound()?.send_to(b"started", &path).await?;
///
/// let mut buf = [0; 16];
/// let (len, from) = server.recv_from(&mut buf).await?;
/// assert_eq!((&buf[..len], from.is_unnamed()), (&b"started"[..], true));
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancel safety
///
/// A datagram is sent or received whole or not at all, so any of these futures may be dropped.
pub struct UnixDatagramChannel {
    /// Dropped first: while the socket is open, no other file can have its file's inode.
    binding: Binding,
    io: Registered<Socket<UnixDatagram>>,
}

socket_channel!(UnixDatagramChannel);

impl UnixDatagramChannel {
    /// Binds `path`, on the current loop. Dropping the channel removes the socket file.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if `path` exists. The error then says whether
    /// a socket is bound there or the file is stale.
    pub fn bind(path: impl AsRef<Path>) -> io::Result<Self> {
        let (socket, binding) = unix::bind_datagram(path.as_ref())?;
        let mut channel = Self::from_std(socket)?;
        channel.binding = binding;
        Ok(channel)
    }

    /// A channel on the current loop that has no address. It can send, but cannot be answered.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if descriptors have run out.
    pub fn unbound() -> io::Result<Self> {
        Self::from_std(UnixDatagram::unbound()?)
    }

    /// Two channels on the current loop that are connected to each other.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, or if descriptors have run out.
    pub fn pair() -> io::Result<(Self, Self)> {
        let (left, right) = UnixDatagram::pair()?;
        Ok((Self::from_std(left)?, Self::from_std(right)?))
    }

    /// Registers a socket with the current loop, and makes it nonblocking. Its file is left in
    /// place.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(socket: UnixDatagram) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let io = Registered::socket(socket, None)?;
        Ok(Self {
            io,
            binding: Binding::default(),
        })
    }

    /// Fixes the peer for [`send`](Self::send) and [`recv`](Self::recv), and refuses all others.
    ///
    /// # Errors
    ///
    /// Fails if no datagram socket is bound at `path`.
    pub fn connect(&self, path: impl AsRef<Path>) -> io::Result<()> {
        let path = path.as_ref();
        unix::address(path)
            .and_then(|addr| SockRef::from(self).connect(&addr))
            .doing(|| format!("cannot connect to {}", path.display()))
    }

    /// Sends one datagram to the connected peer.
    pub async fn send(&self, datagram: &[u8]) -> io::Result<usize> {
        self.io
            .complete(|socket, cx| socket.poll_send(cx, datagram))
            .await
    }

    /// Receives one datagram from the connected peer, and returns its length.
    pub async fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buf).await?.0)
    }

    /// Receives one datagram, and returns its length and its sender.
    pub async fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.io
            .complete(|socket, cx| socket.poll_recv_from(cx, buf))
            .await
    }

    /// The connected peer.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().get_ref().peer_addr()
    }

    /// Sends one datagram to the socket at `target`.
    ///
    /// The system tells only a connected sender when a full queue has room again. So while the
    /// target's is full, this tries again after pauses that grow to 5 ms. For a steady flow to one
    /// peer, [`connect`](Self::connect) and [`send`](Self::send) are quicker.
    ///
    /// # Errors
    ///
    /// Fails if no datagram socket is bound at `target`, or if the datagram is too long.
    pub async fn send_to(&self, datagram: &[u8], target: impl AsRef<Path>) -> io::Result<usize> {
        const FIRST_PAUSE: Duration = Duration::from_micros(50);
        const LONGEST_PAUSE: Duration = Duration::from_millis(5);

        let (target, mut pause) = (unix::address(target.as_ref())?, FIRST_PAUSE);
        loop {
            let attempt = (self.io)
                .complete(|socket, cx| Poll::Ready(socket.try_send_to(cx, datagram, &target)));
            match attempt.await {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                result => return result,
            }
            sleep_anywhere(pause, self.event_loop()).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }

    /// The bound address. It is unnamed for an [`unbound`](Self::unbound) channel and for a pair.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().get_ref().local_addr()
    }
}

/// A thread that runs no loop has no timers, and borrows one of `lender`'s.
async fn sleep_anywhere(pause: Duration, lender: &EventLoop) {
    if local::with(|_| ()).is_some() {
        return time::sleep(pause).await;
    }
    let info = TaskInfo::here().named("datagram retry").in_background();
    let timer = NewTask::runtime(info).spawn_with(lender, async move || time::sleep(pause).await);
    // This fails only if the loop is stopping, which a later attempt to send reports.
    let _ = timer.await;
}
