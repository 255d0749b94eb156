//! The peer that a channel's identity keeps.

use loopgroup::net::ChannelInfo;
use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use crate::support::run;

#[test]
fn every_part_of_a_peers_address_is_kept() {
    let v6 = |flow, scope| Some(SocketAddrV6::new(Ipv6Addr::LOCALHOST, 80, flow, scope).into());
    let v4 = Some(SocketAddr::from(([127, 0, 0, 1], 80)));
    run(async {
        for peer in [None, v4, v6(0, 0), v6(7, 0), v6(0, 7)] {
            assert_eq!(ChannelInfo::new(peer).unwrap().peer_addr(), peer);
        }
    });
}
