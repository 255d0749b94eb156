//! UDP: binding, and moving datagrams, one at a time or many in one call.
//!
//! Only Linux has the batches, and only there does a datagram tell which address it came to. Other
//! systems, and the simulation, move one at a time through the same methods.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::task::Poll;

use socket2::{Domain, Type};

use super::backing::Unattached;
use super::bindings::{self, Binding};
use super::mio_backend::syscall::{self, AsSockRef};
use super::readiness::Ready;
use super::selector::IoContext;
#[cfg(feature = "sim")]
use super::sim_backend::SimSocket;
use super::socket::Socket;

#[cfg(target_os = "linux")]
mod linux;

/// The greatest length of a datagram.
pub(crate) const LONGEST: usize = u16::MAX as usize;
/// A server asks for this much room, for bursts. Linux gives at most `net.core.rmem_max`.
const SERVERS_BUFFER: usize = 2 << 20;

/// The two ends of a datagram.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Route {
    pub(crate) peer: SocketAddr,
    /// Our end, if the socket has several addresses. With none, the system chooses.
    pub(crate) local: Option<IpAddr>,
}

impl Route {
    /// The route to `peer`. It is `known` if that has this peer, so that a reply leaves from the address that was asked.
    pub(crate) fn to(peer: SocketAddr, known: Option<Self>) -> Self {
        known.filter(|it| it.peer == peer).unwrap_or(peer.into())
    }
}

impl From<SocketAddr> for Route {
    fn from(peer: SocketAddr) -> Self {
        Self { peer, local: None }
    }
}

/// What one user of a socket has learnt from its batches so far.
#[derive(Debug, Default)]
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub struct Batching {
    /// The peer that the socket is connected to. Some systems refuse an address then, even that one.
    pub(crate) connected: Option<SocketAddr>,
    /// How many datagrams the last call received.
    received: usize,
    /// The size up to which the system can cut a buffer into datagrams.
    largest_segment: usize,
}

pub(crate) fn bind(addr: SocketAddr) -> io::Result<(Unattached<UdpSocket>, Binding)> {
    if_simulated!(sim => {
        let socket = SimSocket::unbound(&sim, addr, datagram_socket);
        let socket = socket.bind(addr, None, false, &|_| Ok(()))?;
        Ok((Unattached::Simulated(socket), Binding::default()))
    });
    let bind = || Ok((UdpSocket::bind(addr)?.into(), None));
    let (socket, binding) = match addr.port() {
        // A socket on port 0 is a client's, whose replies the next process must not take.
        0 => (bind()?.0, Binding::default()),
        _ => bindings::claim_or_bind(Type::DGRAM, &addr.into(), None, bind)?,
    };
    Ok((UdpSocket::from(socket).into(), binding))
}

/// Binds `count` sockets to `addr`, over which the system spreads the peers, or one where it cannot.
/// After a restart there are as many as before. `configure` is called before each is bound.
pub(crate) fn bind_for_server(
    addr: SocketAddr,
    count: usize,
    configure: impl Fn(&dyn AsSockRef) -> io::Result<()>,
) -> io::Result<Vec<(Unattached<UdpSocket>, Binding)>> {
    // The first does not offer to share until it is bound, so a port that is taken is still an error.
    let mut sockets = vec![bind_one(addr, false, &configure)?];
    let addr = sockets[0].0.local_addr()?;
    // A new socket would take a share of the last process's datagrams, and lose them if the restart failed.
    let count = if sockets[0].1.is_borrowed() { 1 } else { count };
    while cfg!(target_os = "linux")
        && (sockets.len() < count || bindings::has_unclaimed(Type::DGRAM, addr))
    {
        let_others_join(&sockets[0].0)?;
        match bind_one(addr, true, &configure) {
            // Only a socket's owner may share its port, and systemd owns those that it has passed.
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => break,
            bound => sockets.push(bound?),
        }
    }
    Ok(sockets)
}

fn let_others_join(bound: &Unattached<UdpSocket>) -> io::Result<()> {
    if_in_memory!(bound, share_port());
    bound.set_option(super::tcp::share_port)
}

/// A socket that `joins` shares its port with those that have it.
fn bind_one(
    addr: SocketAddr,
    joins: bool,
    configure: &dyn Fn(&dyn AsSockRef) -> io::Result<()>,
) -> io::Result<(Unattached<UdpSocket>, Binding)> {
    if_simulated!(sim => {
        let socket = SimSocket::unbound(&sim, addr, server_socket);
        let socket = socket.bind(addr, None, joins, configure)?;
        Ok((Unattached::Simulated(socket), Binding::default()))
    });
    let configure = |socket: &socket2::Socket| {
        if joins {
            super::tcp::share_port(socket)?;
        }
        configure(socket)
    };
    let bind = || {
        let socket = server_socket(Domain::for_address(addr))?;
        ask_for_local_addresses(&socket, addr);
        configure(&socket)?;
        socket.bind(&addr.into()).map(|()| (socket, None))
    };
    let (socket, binding) =
        bindings::claim_or_bind(Type::DGRAM, &addr.into(), Some(&configure), bind)?;
    Ok((UdpSocket::from(socket).into(), binding))
}

fn datagram_socket(domain: Domain) -> io::Result<socket2::Socket> {
    socket2::Socket::new(domain, Type::DGRAM, None)
}

fn server_socket(domain: Domain) -> io::Result<socket2::Socket> {
    let socket = datagram_socket(domain)?;
    if domain == Domain::IPV6 {
        // Systems differ in their default, and one that has no dual stack refuses.
        let _ = socket.set_only_v6(false);
    }
    if socket.recv_buffer_size()? < SERVERS_BUFFER {
        // Some systems refuse what is over their limit.
        let _ = socket.set_recv_buffer_size(SERVERS_BUFFER);
    }
    Ok(socket)
}

/// If the socket is bound to a wildcard, has each datagram tell which address it came to.
pub(crate) fn ask_for_local_addresses(_socket: &socket2::Socket, _bound: SocketAddr) {
    #[cfg(target_os = "linux")]
    if _bound.ip().to_canonical().is_unspecified() {
        linux::ask_for_local_addresses(_socket, _bound.is_ipv6());
    }
}

fn send_one(
    socket: &mio::net::UdpSocket,
    bytes: &[u8],
    to: Option<SocketAddr>,
) -> io::Result<usize> {
    to.map_or_else(|| socket.send(bytes), |to| socket.send_to(bytes, to))
}

/// One datagram at a time. One that is longer than the buffer that it is received in loses its tail.
impl Socket<UdpSocket> {
    pub(crate) fn connect(&self, peer: SocketAddr) -> io::Result<()> {
        if_in_memory!(self.source, set_peer(peer));
        self.get_ref().connect(peer)
    }

    /// The system's socket, to join or leave a multicast group. A simulated one may not.
    pub(crate) fn for_multicast(&self) -> io::Result<&mio::net::UdpSocket> {
        let socket = self.is_real().then(|| self.get_ref());
        socket.ok_or_else(|| super::not_simulated("multicast"))
    }

    pub(crate) fn peer_addr(&self) -> io::Result<SocketAddr> {
        if_in_memory!(self.source, peer_addr());
        self.get_ref().peer_addr()
    }

    /// With no `target`, the datagram goes to the connected peer.
    pub(crate) fn poll_send(
        &self,
        cx: IoContext<'_>,
        datagram: &[u8],
        target: Option<SocketAddr>,
    ) -> Poll<io::Result<usize>> {
        self.poll_datagram(cx, Ready::WRITE, |_| {
            if_in_memory!(self.source, send(datagram, target, None));
            send_one(self.get_ref(), datagram, target)
        })
    }

    pub(crate) fn poll_recv_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.poll_datagram(cx, Ready::READ, |_| {
            if_in_memory!(self.source, receive(buf).map(|(len, it)| (len, it.peer)));
            syscall::truncating(buf, |buf| self.get_ref().recv_from(buf))
        })
    }

    /// As `poll_recv_from`, but the datagram is left to be received again.
    pub(crate) fn poll_peek_from(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        self.poll_datagram(cx, Ready::READ, |_| {
            if_in_memory!(self.source, peek_from(buf));
            syscall::truncating(buf, |buf| self.get_ref().peek_from(buf))
        })
    }
}

/// Datagrams with both their addresses, and batches of them.
impl Socket<UdpSocket> {
    /// Must precede the first receive of a single datagram. It turns off the kernel's merging of datagrams,
    /// which an inherited socket's last user may have turned on.
    ///
    /// That cannot be done at the bind: a batching user would lose the bounds of datagrams that are merged already.
    pub(crate) fn begin_single_receives(&self, _may_be_inherited: bool) {
        #[cfg(target_os = "linux")]
        if self.is_real() {
            self.ask_for_ipv4_addresses();
            if _may_be_inherited {
                linux::set_merging(self.get_ref(), false);
            }
        }
    }

    /// Turns `IP_PKTINFO` on for a socket at `[::]`. Nothing else tells from which address to answer an IPv4 broadcast.
    /// It must not be on for QUIC, since quinn-udp has no room for its control message.
    #[cfg(target_os = "linux")]
    fn ask_for_ipv4_addresses(&self) {
        if self
            .local_addr()
            .is_ok_and(|addr| addr.ip() == std::net::Ipv6Addr::UNSPECIFIED)
        {
            linux::ask_for_local_addresses(self.get_ref(), false);
        }
    }

    /// From now on only [`poll_receive_many`](Self::poll_receive_many) may receive on the socket.
    pub(crate) fn begin_batching(&self) -> Batching {
        let mut batching = Batching::default();
        #[cfg(target_os = "linux")]
        if self.is_real() {
            self.ask_for_ipv4_addresses();
            linux::set_merging(self.get_ref(), true);
            batching.largest_segment = linux::largest_segment(self.get_ref());
        }
        (batching.connected, batching.received) = (self.peer_addr().ok(), 1);
        batching
    }

    /// Gives `each` the datagrams that one call receives, and returns their number.
    pub(crate) fn poll_receive_many(
        &self,
        cx: IoContext<'_>,
        _batching: &mut Batching,
        each: &mut dyn FnMut(&[u8], Route),
    ) -> Poll<io::Result<usize>> {
        #[cfg(target_os = "linux")]
        if self.is_real() {
            let (most, mut datagrams) = ((2 * _batching.received).min(linux::MOST_RECEIVED), 0);
            _batching.received = std::task::ready!(self.poll_batch(cx, most, |socket| {
                linux::receive_many(socket, most, &mut |bytes, route| {
                    datagrams += 1;
                    each(bytes, route);
                })
            }))?;
            return Poll::Ready(Ok(datagrams));
        }
        thread_local!(static BUFFER: std::cell::RefCell<Vec<u8>> = vec![0; LONGEST].into());
        BUFFER.with_borrow_mut(|buf| {
            let (len, route) = std::task::ready!(self.poll_receive_one(cx, buf))?;
            each(&buf[..len], route);
            Poll::Ready(Ok(1))
        })
    }

    /// As `poll_recv_from`, and also tells which of our addresses the datagram came to.
    pub(crate) fn poll_receive_one(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, Route)>> {
        self.poll_datagram(cx, Ready::READ, |_| {
            if_in_memory!(self.source, receive(buf));
            let socket = self.get_ref();
            cfg_select! {
                target_os = "linux" => socket.try_io(|| linux::receive_one(socket, buf)),
                _ => syscall::truncating(buf, |buf| socket.recv_from(buf)).map(|(len, peer)| (len, peer.into())),
            }
        })
    }

    /// Sends one or more from the front of `datagrams`, and returns how many. An error is the first one's.
    pub(crate) fn poll_send_many(
        &self,
        cx: IoContext<'_>,
        batching: &mut Batching,
        datagrams: &[(&[u8], Route)],
    ) -> Poll<io::Result<usize>> {
        let (first, route) = datagrams[0];
        let target = Some(route.peer).filter(|_| batching.connected != Some(route.peer));
        self.poll_datagram(cx, Ready::WRITE, |_| {
            if_in_memory!(self.source, send(first, target, route.local).map(|_| 1));
            let socket = self.get_ref();
            #[cfg(target_os = "linux")]
            if datagrams.len() > 1 || route.local.is_some() {
                return socket.try_io(|| linux::send_many(socket, batching, datagrams));
            }
            send_one(socket, first, target).map(|_| 1)
        })
    }

    /// Has `send` make its own system call, until that does not block.
    #[cfg(feature = "quinn")]
    pub(crate) fn poll_send_directly(
        &self,
        cx: IoContext<'_>,
        mut send: impl FnMut(&socket2::Socket) -> io::Result<()>,
    ) -> Poll<io::Result<()>> {
        self.poll_datagram(cx, Ready::WRITE, |_| {
            (self.get_ref()).try_io(|| send(&self.get_ref().sock_ref()))
        })
    }

    /// Has `receive` make its own system call, for up to `most` messages, until that does not block.
    #[cfg(any(target_os = "linux", feature = "quinn"))]
    pub(crate) fn poll_batch(
        &self,
        cx: IoContext<'_>,
        most: usize,
        mut receive: impl FnMut(&socket2::Socket) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        self.poll_datagram(cx, Ready::READ, |seen| {
            let socket = self.get_ref();
            let count = socket.try_io(|| receive(&socket.sock_ref()))?;
            // A short batch has emptied the socket, so the next call could only block.
            if super::EDGE_TRIGGERED && cfg!(target_os = "linux") && count < most {
                cx.readiness.clear(Ready::READ, seen);
            }
            Ok(count)
        })
    }

    /// How many datagrams the system has dropped on their way in, if it tells. The count wraps.
    pub(crate) fn overflows(&self) -> Option<u32> {
        if_in_memory!(self.source, overflows());
        cfg_select! {
            target_os = "linux" => linux::overflows(self.get_ref()),
            _ => None,
        }
    }
}
