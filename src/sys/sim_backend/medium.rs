//! What all sockets share: the clock, the hosts' addresses, the routes between them, and the packets
//! that are on their way.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::link::Link;
use super::random::Random;
use super::trace::{Event, Trace};

pub(crate) type HostId = usize;
pub(crate) const MOST_HOSTS: usize = 65_000;
const FIRST_IP: u32 = Ipv4Addr::new(10, 0, 0, 1).to_bits();

pub(crate) fn ip_of(host: HostId) -> IpAddr {
    Ipv4Addr::from_bits(FIRST_IP + host as u32).into()
}

/// One end of a connection. Side 0 is the one that connected.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct EndId {
    /// Where the connection is kept. A later one may have the same slot, but not the same serial.
    pub(super) slot: usize,
    pub(super) serial: u64,
    pub(super) side: usize,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Protocol {
    Tcp,
    Udp,
}

/// A listener or a datagram socket: its port, and a serial. So those on one port sort together.
pub(super) type PortId = ((HostId, Protocol, u16), u64);

/// Something that is due at a certain time.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Arrival {
    /// What this end has sent may have reached its peer.
    Segments(EndId),
    Datagram(Box<Datagram>),
    /// The report, like ICMP's, that no socket took a datagram which this one sent.
    Refusal(PortId),
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Datagram {
    pub(super) sender: PortId,
    pub(super) hosts: (HostId, HostId),
    pub(super) from: SocketAddr,
    pub(super) to: SocketAddr,
    pub(super) bytes: Vec<u8>,
}

pub(crate) struct NetworkHost {
    pub(crate) name: Arc<str>,
    /// Whether it answers packets, which it does with no process running too.
    pub(super) is_up: bool,
}

/// One direction between two hosts.
#[derive(Default)]
pub(crate) struct LinkState {
    pub(crate) link: Option<Link>,
    pub(crate) is_cut: bool,
    /// When all that has been sent will have left, under a limited bandwidth.
    free_at: Duration,
}

pub(crate) struct Medium {
    pub(crate) now: Duration,
    pub(crate) trace: Trace,
    pub(crate) hosts: Vec<NetworkHost>,
    pub(crate) routes: BTreeMap<(HostId, HostId), LinkState>,
    /// For routes that have none of their own.
    pub(crate) link: Link,
    pub(super) random: Random,
    /// Who the trace says is acting.
    pub(super) actor: Arc<str>,
    /// The earliest first, and among those of one time, the first that was scheduled.
    arrivals: BinaryHeap<Reverse<(Duration, u64, Arrival)>>,
    last_id: u64,
}

impl Medium {
    pub(super) fn new(random: Random, actor: Arc<str>) -> Self {
        Self {
            now: Duration::ZERO,
            trace: Trace::new(),
            hosts: Vec::new(),
            routes: BTreeMap::new(),
            link: Link::new(),
            random,
            actor,
            arrivals: BinaryHeap::new(),
            last_id: 0,
        }
    }

    pub(crate) fn note(&mut self, what: impl Into<Event>) {
        self.trace.record(self.now, self.actor.clone(), what.into());
    }

    /// Notes a fault or a user's own event, which a report shows though much has happened since.
    pub(crate) fn note_landmark(&mut self, what: fmt::Arguments<'_>) {
        self.note(what);
        self.trace.mark_last();
    }

    /// Notes an event of a host that none of its threads has caused.
    pub(super) fn note_at(&mut self, host: HostId, what: fmt::Arguments<'_>) {
        let actor = self.hosts[host].name.clone();
        self.trace.record(self.now, actor, what.into());
    }

    pub(super) fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    // Addresses.

    pub(crate) fn host_named(&self, name: &str) -> Option<HostId> {
        (self.hosts.iter()).position(|host| host.name.eq_ignore_ascii_case(name))
    }

    /// Where a packet from `host` to `addr` goes: that host, and its source and its destination.
    pub(super) fn find(
        &self,
        host: HostId,
        addr: SocketAddr,
    ) -> io::Result<(HostId, IpAddr, SocketAddr)> {
        let ip = addr.ip().to_canonical();
        if ip.is_loopback() || ip.is_unspecified() {
            let own = match ip {
                IpAddr::V4(_) => Ipv4Addr::LOCALHOST.into(),
                IpAddr::V6(_) => Ipv6Addr::LOCALHOST.into(),
            };
            let to = if ip.is_loopback() { ip } else { own };
            return Ok((host, own, (to, addr.port()).into()));
        }
        let other = match ip {
            IpAddr::V4(ip) => ip.to_bits().checked_sub(FIRST_IP).map(|it| it as HostId),
            IpAddr::V6(_) => None,
        };
        match other.filter(|other| *other < self.hosts.len()) {
            Some(other) => Ok((other, ip_of(host), (ip, addr.port()).into())),
            None => Err(io::Error::new(
                io::ErrorKind::HostUnreachable,
                format!(
                    "no simulated host has the address {ip}, and there is no broadcast or multicast"
                ),
            )),
        }
    }

    // Routes.

    pub(super) fn link(&self, hosts: (HostId, HostId)) -> Link {
        match self.routes.get(&hosts).and_then(|route| route.link.clone()) {
            Some(link) => link,
            None if hosts.0 == hosts.1 => self.link.loopback(),
            None => self.link.clone(),
        }
    }

    pub(super) fn is_open(&self, hosts: (HostId, HostId)) -> bool {
        self.hosts[hosts.1].is_up && !self.routes.get(&hosts).is_some_and(|route| route.is_cut)
    }

    /// How many bytes wait for the route's bandwidth.
    pub(super) fn backlog(&self, hosts: (HostId, HostId)) -> usize {
        let free_at = self.routes.get(&hosts).map(|route| route.free_at);
        let wait = free_at.unwrap_or_default().saturating_sub(self.now);
        (wait.as_secs_f64() * self.link(hosts).bandwidth.unwrap_or(0) as f64) as usize
    }

    /// Puts `len` bytes on a route, and returns when they will arrive.
    pub(super) fn transmit(&mut self, hosts: (HostId, HostId), len: usize) -> Duration {
        let (link, mut left_at) = (self.link(hosts), self.now);
        if let Some(bandwidth) = link.bandwidth {
            let route = self.routes.entry(hosts).or_default();
            let sending = Duration::from_nanos(len as u64 * 1_000_000_000 / bandwidth);
            left_at = left_at.max(route.free_at) + sending;
            route.free_at = left_at;
        }
        left_at.saturating_add(self.random.duration(link.delay))
    }

    /// All of `len`, or now and then a part that is not empty.
    pub(super) fn portion(&mut self, hosts: (HostId, HostId), len: usize) -> usize {
        let split = self.link(hosts).split;
        match len > 1 && self.random.chance(split) {
            true => 1 + self.random.below(len - 1),
            false => len,
        }
    }

    // Packets on their way.

    pub(super) fn schedule(&mut self, at: Duration, arrival: Arrival) {
        let order = self.new_id();
        self.arrivals.push(Reverse((at, order, arrival)));
    }

    pub(super) fn next_arrival(&self) -> Option<Duration> {
        self.arrivals.peek().map(|Reverse((at, ..))| *at)
    }

    pub(super) fn pop_due(&mut self) -> Option<Arrival> {
        self.next_arrival().filter(|at| *at <= self.now)?;
        self.arrivals.pop().map(|Reverse((.., arrival))| arrival)
    }
}

/// `addr` as a socket shows it that is bound to `bound`: an IPv6 one shows IPv4 addresses mapped.
pub(super) fn as_seen_from(bound: SocketAddr, addr: SocketAddr) -> SocketAddr {
    match addr {
        SocketAddr::V4(addr) if bound.is_ipv6() => (addr.ip().to_ipv6_mapped(), addr.port()).into(),
        _ => addr,
    }
}
