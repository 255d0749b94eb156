//! The addresses at a channel's two ends, in three words.

use std::net::{IpAddr, SocketAddr};
use std::sync::OnceLock;

/// The first 64 local addresses that connections have had. A machine has few, so a connection
/// keeps only an index into this table.
static LOCAL_IPS: [OnceLock<IpAddr>; 64] = [const { OnceLock::new() }; 64];

pub(super) enum Addresses {
    Unknown,
    Plain {
        peer_ip: IpAddr,
        peer_port: u16,
        /// A place in `LOCAL_IPS`.
        local_ip: u8,
        local_port: u16,
    },
    /// Only one end, an IPv6 scope or flow label, or a local address that the table has no room for.
    Other(Box<[Option<SocketAddr>; 2]>),
}

impl Addresses {
    pub(super) fn new(local: Option<SocketAddr>, peer: Option<SocketAddr>) -> Self {
        if local.is_none() && peer.is_none() {
            return Self::Unknown;
        }
        let plain = local
            .zip(peer)
            .and_then(|(local, peer)| Self::plain(local, peer));
        plain.unwrap_or_else(|| Self::Other(Box::new([local, peer])))
    }

    fn plain(local: SocketAddr, peer: SocketAddr) -> Option<Self> {
        let is_plain = |addr: SocketAddr| addr == SocketAddr::new(addr.ip(), addr.port());
        if !is_plain(local) || !is_plain(peer) {
            return None;
        }
        let holds_it = |slot: &OnceLock<_>| *slot.get_or_init(|| local.ip()) == local.ip();
        Some(Self::Plain {
            peer_ip: peer.ip(),
            peer_port: peer.port(),
            local_ip: LOCAL_IPS.iter().position(holds_it)? as u8,
            local_port: local.port(),
        })
    }

    pub(super) fn local(&self) -> Option<SocketAddr> {
        match *self {
            Self::Unknown => None,
            Self::Plain {
                local_ip,
                local_port,
                ..
            } => Some((*LOCAL_IPS[usize::from(local_ip)].get()?, local_port).into()),
            Self::Other(ref both) => both[0],
        }
    }

    pub(super) fn peer(&self) -> Option<SocketAddr> {
        match *self {
            Self::Unknown => None,
            Self::Plain {
                peer_ip, peer_port, ..
            } => Some((peer_ip, peer_port).into()),
            Self::Other(ref both) => both[1],
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pair_comes_back_as_it_was_even_when_the_table_is_full() {
        assert_eq!(size_of::<Addresses>(), 3 * size_of::<u64>());
        let some = ["[::1]:1", "[fe80::1%3]:2", "10.0.0.1:3"].map(|addr| addr.parse().ok());
        let many = (0..=255).map(|last| Some(([10, 1, 1, last], 4).into()));
        for local in many.chain(some).chain([None]) {
            for peer in some.into_iter().chain([None]) {
                let addresses = Addresses::new(local, peer);
                assert_eq!((addresses.local(), addresses.peer()), (local, peer));
            }
        }
    }
}
