//! A UDP socket.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};

use super::registered::Registered;
use super::resolve::{Target, ToAddrs};
use crate::sys::bindings::Binding;
use crate::sys::{self, Socket, Unattached, tcp};

/// A UDP socket on one loop. Any number of tasks may send and receive on it at once.
///
/// A datagram longer than the buffer that it is received in loses its tail; 65,535 bytes hold any.
/// Every method fails with the system's error, and the waiting ones also once the loop has stopped.
///
/// ```
/// use loopgroup::net::UdpChannel;
///
/// # loopgroup::block_on(async {
/// let server = UdpChannel::bind("127.0.0.1:0").await?;
/// let client = UdpChannel::bind("127.0.0.1:0").await?;
/// client.send_to(b"ping", server.local_addr()?).await?;
///
/// let mut buf = [0; 16];
/// let (len, from) = server.recv_from(&mut buf).await?;
/// assert_eq!((&buf[..len], from), (&b"ping"[..], client.local_addr()?));
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Cancel safety
///
/// A datagram is sent or received whole or not at all, so any of these futures may be dropped.
pub struct UdpChannel {
    pub(crate) io: Registered<Socket<UdpSocket>>,
    _binding: Binding,
}

datagram_channel!(UdpChannel, SocketAddr);

impl UdpChannel {
    /// Binds the first address of `addr` that this host has, on the current loop.
    ///
    /// A socket has one address, which its replies come from. To serve all the addresses of a name,
    /// bind a channel for each that [`resolve`](super::resolve) gives.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, if that address is in use, or if none can be bound.
    pub async fn bind(addr: impl ToAddrs) -> io::Result<Self> {
        let target = Target::of(addr);
        let (socket, binding) = target.first_that_works("bind", tcp::bind_udp).await?;
        Self::register(socket, binding)
    }

    /// Registers a socket with the current loop, and makes it nonblocking. This is the way to set
    /// options that must come before `bind`.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn from_std(socket: UdpSocket) -> io::Result<Self> {
        Self::register(socket.into(), Binding::default())
    }

    fn register(socket: Unattached<UdpSocket>, binding: Binding) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let local = socket.local_addr().ok();
        Ok(Self {
            io: Registered::socket(socket, local)?,
            _binding: binding,
        })
    }

    /// Fixes the peer for [`send`](Self::send) and [`recv`](Self::recv), and ignores all others.
    /// If nothing listens there, a later call fails with `ConnectionRefused`.
    pub async fn connect(&self, addr: impl ToAddrs) -> io::Result<()> {
        Target::of(addr)
            .first_that_works("connect to", |addr| self.io.source().connect(addr))
            .await
    }

    /// Sends one datagram to `target`. For a host name, [`resolve`](super::resolve) gives the address.
    pub async fn send_to(&self, datagram: &[u8], target: SocketAddr) -> io::Result<usize> {
        self.io
            .complete(|socket, cx| socket.poll_send_to(cx, datagram, target))
            .await
    }

    /// Like [`recv_from`](Self::recv_from), but leaves the datagram to be received.
    pub async fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.io
            .complete(|socket, cx| socket.poll_peek_from(cx, buf))
            .await
    }

    /// The bound address, with the port that the system chose for port 0.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().local_addr()
    }

    /// Allows or forbids sending to a broadcast address.
    pub fn set_broadcast(&self, allowed: bool) -> io::Result<()> {
        self.io.source().get_ref().set_broadcast(allowed)
    }

    /// Joins a multicast group on the interface with the given address, or on the system's choice
    /// if that is unspecified.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        sys::for_multicast(self.io.source().get_ref())?.join_multicast_v4(&group, &interface)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        self.io
            .source()
            .get_ref()
            .leave_multicast_v4(&group, &interface)
    }

    /// Joins a multicast group on the interface with the given index, or on the system's choice if
    /// that is zero.
    pub fn join_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        sys::for_multicast(self.io.source().get_ref())?.join_multicast_v6(&group, interface)
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        self.io
            .source()
            .get_ref()
            .leave_multicast_v6(&group, interface)
    }
}
