//! UDP: binding, and moving many datagrams in one call.
//!
//! Only Linux has the batches, and only there does a datagram tell which address it came to. Other
//! systems, and the simulation, move one at a time through the same methods.

use std::io;
use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::task::Poll;

use socket2::{Domain, SockRef, Type};

use super::backing::Unattached;
use super::bindings::{self, Binding};
use super::mio_backend::syscall::AsSockRef;
use super::readiness::Ready;
use super::selector::IoContext;
#[cfg(feature = "sim")]
use super::sim_backend::SimSocket;
use super::socket::Socket;

#[cfg(target_os = "linux")]
mod linux;

/// No datagram is longer.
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
    /// The way to `peer`, which is the `known` one if that leads there.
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
        // It is a client's, whose replies the next process must not take.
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
            // Only its owner can join a socket, and that of an activated one is systemd.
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

impl Socket<UdpSocket> {
    /// Comes before the first receive of one datagram. A socket that `may_be_inherited` may have had a batching user.
    ///
    /// A datagram that has been merged loses its bounds if merging is turned off before it is read. So this is not done sooner.
    pub(crate) fn begin_single_receives(&self, _may_be_inherited: bool) {
        #[cfg(target_os = "linux")]
        if self.is_real() {
            self.ask_for_ipv4_addresses();
            if _may_be_inherited {
                linux::set_merging(self.get_ref(), false);
            }
        }
    }

    /// On an IPv6 socket only this tells where the reply to an IPv4 broadcast can leave from. It must not be on
    /// for QUIC, since quinn-udp has no room for it.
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

    /// A datagram longer than `buf` loses its tail.
    pub(crate) fn poll_receive_one(
        &self,
        cx: IoContext<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, Route)>> {
        if_in_memory!(self.source, poll_io(cx, READ), receive(buf));
        cfg_select! {
            target_os = "linux" => (self.source).poll_datagram(cx.mio(), Ready::READ, |socket| {
                socket.try_io(|| linux::receive_one(socket, buf))
            }),
            _ => self.poll_recv_from(cx, buf).map_ok(|(len, peer)| (len, peer.into())),
        }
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
        if_in_memory!(
            self.source,
            poll_io(cx, WRITE),
            send(first, target, route.local).map(|_| 1)
        );
        #[cfg(target_os = "linux")]
        if datagrams.len() > 1 || route.local.is_some() {
            return (self.source).poll_datagram(cx.mio(), Ready::WRITE, |socket| {
                socket.try_io(|| linux::send_many(socket, batching, datagrams))
            });
        }
        let sent = match target {
            Some(target) => self.poll_send_to(cx, first, target),
            None => self.poll_send(cx, first),
        };
        sent.map_ok(|_| 1)
    }

    /// Has `send` make its own system call, until that does not block.
    #[cfg(feature = "quinn")]
    pub(crate) fn poll_send_directly(
        &self,
        cx: IoContext<'_>,
        mut send: impl FnMut(&socket2::Socket) -> io::Result<()>,
    ) -> Poll<io::Result<()>> {
        (self.source).poll_datagram(cx.mio(), Ready::WRITE, |socket| {
            socket.try_io(|| send(&SockRef::from(socket)))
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
        (self.source).poll_datagram(cx.mio(), Ready::READ, |socket| {
            let seen = cx.readiness.snapshot();
            let count = socket.try_io(|| receive(&SockRef::from(socket)))?;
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
