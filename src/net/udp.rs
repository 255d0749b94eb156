//! A UDP socket.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::{Arc, Once};

use socket2::SockRef;

use super::datagram_metrics::DatagramCounts;
use super::registered::Registered;
use super::resolve::{Target, ToAddrs};
use crate::sys::bindings::Binding;
use crate::sys::udp::{self, Batching, Route};
use crate::sys::{Socket, Unattached};

/// A UDP socket on one loop. Any number of tasks may send and receive on it at once.
///
/// Each call here moves one datagram. A [pipeline](crate::pipeline::Pipeline::datagrams) moves many at a
/// time, and a [server](crate::ServerBootstrap#udp) has a socket on every worker.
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
    /// A server shares it with its handler, so that the socket outlives the handler's failure.
    pub(crate) io: Arc<Registered<Socket<UdpSocket>>>,
    pub(crate) binding: Binding,
    pub(crate) counts: Arc<DatagramCounts>,
    first_receive: Once,
}

socket_channel!(UdpChannel);

impl UdpChannel {
    /// Binds the first address of `addr` that this host has, on the current loop.
    ///
    /// A socket has one address. A [server](crate::ServerBootstrap#udp) binds all the addresses of a name.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop, if that address is in use, or if none can be bound.
    pub async fn bind(addr: impl ToAddrs) -> io::Result<Self> {
        let target = Target::of(addr);
        let (socket, binding) = target.first_that_works("bind", udp::bind).await?;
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

    pub(crate) fn register(socket: Unattached<UdpSocket>, binding: Binding) -> io::Result<Self> {
        let local = socket.local_addr().ok();
        socket.set_option(move |socket| {
            local.inspect(|local| udp::ask_for_local_addresses(socket, *local));
            socket.set_nonblocking(true)
        })?;
        let io = Arc::new(Registered::socket(socket, local)?);
        let counts = DatagramCounts::attach_to(&io);
        Ok(Self {
            io,
            binding,
            counts,
            first_receive: Once::new(),
        })
    }

    /// Another handle to the same socket.
    pub(crate) fn share(&self) -> Self {
        Self {
            io: self.io.clone(),
            binding: self.binding.clone(),
            counts: self.counts.clone(),
            first_receive: Once::new(),
        }
    }

    /// Fixes the peer for [`send`](Self::send) and [`recv`](Self::recv), and ignores all others.
    /// If nothing listens there, a later call fails with `ConnectionRefused`.
    pub async fn connect(&self, addr: impl ToAddrs) -> io::Result<()> {
        Target::of(addr)
            .first_that_works("connect to", |addr| self.io.source().connect(addr))
            .await
    }

    /// Sends one datagram to the connected peer.
    pub async fn send(&self, datagram: &[u8]) -> io::Result<usize> {
        let send = (self.io).complete(|socket, cx| socket.poll_send(cx, datagram, None));
        self.counts.note_send(send.await)
    }

    /// Sends one datagram to `target`. For a host name, [`resolve`](super::resolve) gives the address.
    pub async fn send_to(&self, datagram: &[u8], target: SocketAddr) -> io::Result<usize> {
        let send = (self.io).complete(|socket, cx| socket.poll_send(cx, datagram, Some(target)));
        self.counts.note_send(send.await)
    }

    /// Like [`send_to`](Self::send_to), but the datagram leaves from `local`, which is an address of this
    /// host's. [`recv_from_to`](Self::recv_from_to) has an example.
    pub async fn send_from_to(
        &self,
        datagram: &[u8],
        local: IpAddr,
        peer: SocketAddr,
    ) -> io::Result<usize> {
        let local = Some(local).filter(|ip| *ip != self.bound_ip());
        let datagrams = [(datagram, Route { peer, local })];
        let mut batching = Batching::default();
        let send =
            (self.io).complete(|socket, cx| socket.poll_send_many(cx, &mut batching, &datagrams));
        self.counts.note_send(send.await).map(|_| datagram.len())
    }

    /// Receives one datagram from the connected peer, and returns its length.
    pub async fn recv(&self, buf: &mut [u8]) -> io::Result<usize> {
        Ok(self.recv_from(buf).await?.0)
    }

    /// Receives one datagram, and returns its length and its sender.
    pub async fn recv_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.prepare_to_receive();
        let receive = self
            .io
            .complete(|socket, cx| socket.poll_recv_from(cx, buf));
        receive.await.inspect(|_| self.counts.received.add(1))
    }

    /// Like [`recv_from`](Self::recv_from), and also returns the address of this host's that the datagram came to.
    ///
    /// A socket that is bound to `0.0.0.0` or `[::]` must reply from that address, or else the client may
    /// not see the reply. For a broadcast it is the interface's own. It is the bound address where there
    /// is no better one: for IPv6 multicast, and on systems other than Linux.
    ///
    /// ```
    /// async fn echo(socket: loopgroup::net::UdpChannel) -> std::io::Result<()> {
    ///     let mut buf = vec![0; 65_535];
    ///     while let Some(received) = loopgroup::until_shutdown(socket.recv_from_to(&mut buf)).await {
    ///         let (len, sender, asked) = received?;
    ///         socket.send_from_to(&buf[..len], asked, sender).await?;
    ///     }
    ///     Ok(())
    /// }
    /// ```
    pub async fn recv_from_to(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr, IpAddr)> {
        self.prepare_to_receive();
        let receive = (self.io).complete(|socket, cx| socket.poll_receive_one(cx, buf));
        let (len, route) = receive.await?;
        self.counts.received.add(1);
        Ok((len, route.peer, route.local.unwrap_or(self.bound_ip())))
    }

    fn prepare_to_receive(&self) {
        let begin = || (self.io.source()).begin_single_receives(self.binding.may_be_inherited());
        self.first_receive.call_once(begin);
    }

    fn bound_ip(&self) -> IpAddr {
        let bound = self.io.info().local_addr();
        bound.map_or(Ipv4Addr::UNSPECIFIED.into(), |addr| addr.ip())
    }

    /// The connected peer.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        self.io.source().peer_addr()
    }

    /// Like [`recv_from`](Self::recv_from), but leaves the datagram to be received.
    pub async fn peek_from(&self, buf: &mut [u8]) -> io::Result<(usize, SocketAddr)> {
        self.prepare_to_receive();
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
        SockRef::from(self).set_broadcast(allowed)
    }

    /// Joins a multicast group on the interface with the given address, or on the system's choice
    /// if that is unspecified.
    pub fn join_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        (self.io.source().for_multicast()?).join_multicast_v4(&group, &interface)
    }

    /// Undoes [`join_multicast_v4`](Self::join_multicast_v4).
    pub fn leave_multicast_v4(&self, group: Ipv4Addr, interface: Ipv4Addr) -> io::Result<()> {
        (self.io.source().for_multicast()?).leave_multicast_v4(&group, &interface)
    }

    /// Joins a multicast group on the interface with the given index, or on the system's choice if
    /// that is zero.
    pub fn join_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        (self.io.source().for_multicast()?).join_multicast_v6(&group, interface)
    }

    /// Undoes [`join_multicast_v6`](Self::join_multicast_v6).
    pub fn leave_multicast_v6(&self, group: Ipv6Addr, interface: u32) -> io::Result<()> {
        (self.io.source().for_multicast()?).leave_multicast_v6(&group, interface)
    }
}

impl Drop for UdpChannel {
    fn drop(&mut self) {
        self.counts.read_overflows();
    }
}
