//! Which port numbers are taken, and choosing an ephemeral one.

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, SocketAddr};

use super::medium::{HostId, Protocol};

/// Linux's default `ip_local_port_range`.
const FIRST: u16 = 32768;
const LAST: u16 = 60999;

/// A set of sockets whose ports a new one may have to avoid.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum PortScope {
    /// A host's listeners, or its UDP sockets.
    Bound(HostId, Protocol),
    /// All the connections that a host has made.
    Connected(HostId),
    /// Those from one of its addresses to one peer, which only their ports tell apart.
    Route(HostId, IpAddr, SocketAddr),
}

/// The maps are never iterated, so their order cannot change a run.
#[derive(Default)]
pub(super) struct PortNumbers {
    /// A bit for each port that is taken, in blocks of 64. A search looks at 443 blocks at most.
    blocks: HashMap<(PortScope, u16), u64>,
    /// How many sockets have a port, beyond the first.
    sharers: HashMap<(PortScope, u16), usize>,
    /// Where each host's next search begins, so that a port is used again as late as possible.
    next: HashMap<HostId, u16>,
}

impl PortNumbers {
    pub(super) fn is_taken(&self, scope: PortScope, port: u16) -> bool {
        self.taken_from(scope, port) & 1 == 1
    }

    /// The bits of `port` and of the rest of its block.
    fn taken_from(&self, scope: PortScope, port: u16) -> u64 {
        self.blocks.get(&(scope, port / 64)).unwrap_or(&0) >> (port % 64)
    }

    pub(super) fn take(&mut self, scope: PortScope, port: u16) {
        let block = self.blocks.entry((scope, port / 64)).or_default();
        let bit = 1 << (port % 64);
        match *block & bit {
            0 => *block |= bit,
            _ => *self.sharers.entry((scope, port)).or_default() += 1,
        }
    }

    pub(super) fn give_back(&mut self, scope: PortScope, port: u16) {
        if let Some(sharers @ 1..) = self.sharers.get_mut(&(scope, port)) {
            *sharers -= 1;
        } else if let Some(block) = self.blocks.get_mut(&(scope, port / 64)) {
            *block &= !(1 << (port % 64));
        }
    }

    /// An ephemeral port that is free in all of `scopes`. If there is none, the error is of this `kind`.
    pub(super) fn choose(
        &mut self,
        host: HostId,
        scopes: &[PortScope],
        kind: ErrorKind,
    ) -> io::Result<u16> {
        let next = self.next.get(&host).copied().unwrap_or(FIRST);
        let port = (self.first_free(next, scopes)).or_else(|| self.first_free(FIRST, scopes));
        let port = port.ok_or_else(|| {
            let cause = format!("this simulated host has no port left in {FIRST}-{LAST}");
            io::Error::new(kind, cause)
        })?;
        self.next.insert(host, port + 1);
        Ok(port)
    }

    fn first_free(&self, mut port: u16, scopes: &[PortScope]) -> Option<u16> {
        while port <= LAST {
            let taken = (scopes.iter()).fold(0, |taken, it| taken | self.taken_from(*it, port));
            match taken.trailing_ones() {
                0 => return Some(port),
                run => port += run as u16,
            }
        }
        None
    }
}
