//! Sockets that are bound to a port: TCP listeners, and UDP.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use super::medium::{
    Arrival, Datagram, EndId, HostId, Medium, PortId, Protocol, as_seen_from, ip_of,
};
use super::notifier::Watcher;
use super::port_numbers::{PortNumbers, PortScope};
use super::trace::Event;
use crate::io_error::invalid;
use crate::sys::readiness::Ready;
use crate::sys::udp::Route;

/// What a socket asks for when it binds.
#[derive(Clone, Copy)]
pub(super) struct PortBinding {
    pub(super) host: HostId,
    pub(super) protocol: Protocol,
    pub(super) addr: SocketAddr,
    pub(super) only_v6: bool,
    /// `SO_REUSEPORT`.
    pub(super) is_shared: bool,
    pub(super) backlog: usize,
}

impl PortBinding {
    fn takes(&self, ip: IpAddr) -> bool {
        match self.addr.ip().to_canonical() {
            IpAddr::V4(own) if own.is_unspecified() => ip.is_ipv4(),
            IpAddr::V6(own) if own.is_unspecified() => ip.is_ipv6() || !self.only_v6,
            own => own == ip,
        }
    }

    fn port(&self) -> (HostId, Protocol, u16) {
        (self.host, self.protocol, self.addr.port())
    }

    /// `other` is on the same port.
    fn clashes_with(&self, other: &Self) -> bool {
        (self.takes(other.addr.ip()) || other.takes(self.addr.ip()))
            && !(self.is_shared && other.is_shared)
    }
}

pub(super) struct Port {
    pub(super) binding: PortBinding,
    pub(super) watcher: Watcher,
    /// A listener's connections, until they are accepted.
    pub(super) unaccepted: VecDeque<EndId>,
    /// The rest is for UDP.
    pub(super) peer: Option<SocketAddr>,
    datagrams: VecDeque<(Route, Vec<u8>)>,
    queued_bytes: usize,
    pub(super) overflows: u32,
    was_refused: bool,
}

#[derive(Default)]
pub(super) struct Ports {
    open: BTreeMap<PortId, Port>,
    numbers: PortNumbers,
}

impl Ports {
    /// Fails if the host has no such address, or if a listener or a UDP socket is in the way.
    fn check(&self, binding: &PortBinding) -> io::Result<()> {
        let ip = binding.addr.ip().to_canonical();
        if !ip.is_unspecified() && !ip.is_loopback() && ip != ip_of(binding.host) {
            let cause = format!("this simulated host's address is {}", ip_of(binding.host));
            return Err(io::Error::new(ErrorKind::AddrNotAvailable, cause));
        }
        let mut others = self
            .open
            .range((binding.port(), 0)..=(binding.port(), u64::MAX));
        match others.any(|(_, other)| other.binding.clashes_with(binding)) {
            true => Err(ErrorKind::AddrInUse.into()),
            false => Ok(()),
        }
    }

    /// Returns `from`, with a port chosen if it had none. Connections to different peers may have the same.
    pub(super) fn connect(
        &mut self,
        host: HostId,
        mut from: SocketAddr,
        to: SocketAddr,
    ) -> io::Result<SocketAddr> {
        self.check(&PortBinding {
            host,
            protocol: Protocol::Tcp,
            addr: from,
            only_v6: true,
            is_shared: false,
            backlog: 0,
        })?;
        let route = PortScope::Route(host, from.ip(), to);
        if from.port() == 0 {
            let scopes = [PortScope::Bound(host, Protocol::Tcp), route];
            from.set_port((self.numbers).choose(host, &scopes, ErrorKind::AddrNotAvailable)?);
        } else if self.numbers.is_taken(route, from.port()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        self.numbers.take(route, from.port());
        self.numbers.take(PortScope::Connected(host), from.port());
        Ok(from)
    }

    pub(super) fn disconnect(&mut self, host: HostId, from: SocketAddr, to: SocketAddr) {
        for scope in [
            PortScope::Route(host, from.ip(), to),
            PortScope::Connected(host),
        ] {
            self.numbers.give_back(scope, from.port());
        }
    }

    pub(super) fn bind(
        &mut self,
        mut binding: PortBinding,
        medium: &mut Medium,
    ) -> io::Result<PortId> {
        self.check(&binding)?;
        let (host, protocol, port) = binding.port();
        let bound = PortScope::Bound(host, protocol);
        if port == 0 {
            let scopes: &[_] = match protocol {
                Protocol::Tcp => &[bound, PortScope::Connected(host)],
                Protocol::Udp => &[bound],
            };
            (binding.addr).set_port(self.numbers.choose(host, scopes, ErrorKind::AddrInUse)?);
        }
        self.numbers.take(bound, binding.addr.port());
        match binding.protocol {
            Protocol::Tcp => medium.note(format_args!("listens on {}", binding.addr)),
            Protocol::Udp => medium.note(format_args!("binds UDP {}", binding.addr)),
        }
        let port = Port {
            binding,
            watcher: Watcher::default(),
            unaccepted: VecDeque::new(),
            peer: None,
            datagrams: VecDeque::new(),
            queued_bytes: 0,
            overflows: 0,
            was_refused: false,
        };
        let id = (binding.port(), medium.new_id());
        self.open.insert(id, port);
        Ok(id)
    }

    pub(super) fn unbind(&mut self, id: PortId) -> Option<Port> {
        let (host, protocol, number) = id.0;
        let port = self.open.remove(&id)?;
        self.numbers
            .give_back(PortScope::Bound(host, protocol), number);
        Some(port)
    }

    pub(super) fn of_host(&self, host: HostId) -> Vec<PortId> {
        Vec::from_iter(self.open.keys().filter(|id| id.0.0 == host).copied())
    }

    pub(super) fn get(&mut self, id: PortId) -> io::Result<&mut Port> {
        self.open.get_mut(&id).ok_or(ErrorKind::NotConnected.into())
    }

    /// The socket that gets what is sent to `addr`. Among those that share a port, `choose` picks by their number.
    pub(super) fn destination(
        &mut self,
        (host, protocol, addr): (HostId, Protocol, SocketAddr),
        choose: impl FnOnce(usize) -> usize,
    ) -> Option<&mut Port> {
        let port = (host, protocol, addr.port());
        let on_port = self.open.range_mut((port, 0)..=(port, u64::MAX));
        let mut candidates = Vec::from_iter(on_port.map(|(_, it)| it));
        candidates.retain(|it| it.binding.takes(addr.ip()));
        (!candidates.is_empty()).then(|| candidates.swap_remove(choose(candidates.len())))
    }

    // Datagrams.

    /// `to` is the connected peer if it is not given.
    pub(super) fn send(
        &mut self,
        sender: PortId,
        (bytes, to, source): (&[u8], Option<SocketAddr>, Option<IpAddr>),
        medium: &mut Medium,
    ) -> io::Result<usize> {
        let port = self.get(sender)?;
        port.take_refusal()?;
        let PortBinding { host, addr, .. } = port.binding;
        let (to_host, own_ip, to) =
            medium.find(host, to.or(port.peer).ok_or(ErrorKind::NotConnected)?)?;
        let longest = if to.is_ipv4() { 65_507 } else { 65_527 };
        if bytes.len() > longest {
            return Err(invalid(format!("a datagram holds at most {longest} bytes")));
        }
        let bound_ip = source.unwrap_or(addr.ip()).to_canonical();
        if bound_ip.is_loopback() && to_host != host {
            return Err(invalid("a socket on loopback cannot reach another host"));
        }
        let from_ip = if bound_ip.is_unspecified() {
            own_ip
        } else {
            bound_ip
        };
        let datagram = Datagram {
            sender,
            hosts: (host, to_host),
            from: (from_ip, addr.port()).into(),
            to,
            bytes: bytes.to_vec(),
        };

        let link = medium.link(datagram.hosts);
        let is_lost =
            medium.backlog(datagram.hosts) >= link.buffer || medium.random.chance(link.lose);
        let copies = match is_lost {
            true => 0,
            false => 1 + usize::from(medium.random.chance(link.double)),
        };
        medium.note(Event::Sends(medium.trace.payload(bytes), to, copies));
        for datagram in std::iter::repeat_n(datagram, copies) {
            let at = medium.transmit(datagram.hosts, bytes.len());
            medium.schedule(at, Arrival::Datagram(datagram.into()));
        }
        Ok(bytes.len())
    }

    pub(super) fn deliver(&mut self, datagram: Datagram, medium: &mut Medium) {
        let Datagram { hosts, from, .. } = datagram;
        if !medium.is_open(hosts) {
            return;
        }
        let is_peer =
            |peer: SocketAddr| (peer.ip().to_canonical(), peer.port()) == (from.ip(), from.port());
        // As with the kernel's hash, one peer always gets the same socket.
        let choose = |count| (hosts.0 + usize::from(from.port())) % count;
        let destination = self.destination((hosts.1, Protocol::Udp, datagram.to), choose);
        match destination.filter(|port| port.peer.is_none_or(is_peer)) {
            Some(port) if port.queued_bytes >= medium.link(hosts).buffer => {
                port.overflows = port.overflows.wrapping_add(1);
                medium.note_at(
                    hosts.1,
                    format_args!("has no room for a datagram from {from}"),
                );
            }
            Some(port) => {
                port.queued_bytes += datagram.bytes.len().max(1);
                let bound = port.binding.addr;
                let [peer, asked] = [from, datagram.to].map(|addr| as_seen_from(bound, addr));
                let local = bound.ip().is_unspecified().then_some(asked.ip());
                (port.datagrams).push_back((Route { peer, local }, datagram.bytes));
                port.watcher.tell(Ready::READ);
            }
            None if medium.is_open((hosts.1, hosts.0)) => {
                let at = medium.transmit((hosts.1, hosts.0), 0);
                medium.schedule(at, Arrival::Refusal(datagram.sender));
            }
            None => {}
        }
    }

    /// Tells `sender` that nothing took its datagram. Only a connected socket hears of that.
    pub(super) fn refuse(&mut self, sender: PortId) {
        if let Some(port) = self.open.get_mut(&sender).filter(|it| it.peer.is_some()) {
            port.was_refused = true;
            port.watcher.tell(Ready::READ | Ready::WRITE);
        }
    }
}

impl Port {
    fn take_refusal(&mut self) -> io::Result<()> {
        match std::mem::take(&mut self.was_refused) {
            true => Err(ErrorKind::ConnectionRefused.into()),
            false => Ok(()),
        }
    }

    pub(super) fn peek(&mut self, buf: &mut [u8]) -> io::Result<(usize, Route)> {
        self.take_refusal()?;
        let (from, bytes) = self.datagrams.front().ok_or(ErrorKind::WouldBlock)?;
        Ok((io::Read::read(&mut &bytes[..], buf)?, *from))
    }

    pub(super) fn receive(
        &mut self,
        buf: &mut [u8],
        medium: &mut Medium,
    ) -> io::Result<(usize, Route)> {
        let (len, from) = self.peek(buf)?;
        let taken = self.datagrams.pop_front();
        self.queued_bytes -= taken.map_or(0, |(_, bytes)| bytes.len().max(1));
        medium.note(Event::Receives(len, from.peer));
        Ok((len, from))
    }
}
