//! The addresses that a channel's identity keeps.

use std::net::{Ipv6Addr, SocketAddr, SocketAddrV6};

use loopgroup::net::{Channel, ChannelInfo, TcpChannel, TcpListener};
use loopgroup::{EventLoopGroup, ServerBootstrap};

use crate::support::run;

#[test]
fn every_part_of_a_peers_address_is_kept() {
    let v6 = |flow, scope| Some(SocketAddrV6::new(Ipv6Addr::LOCALHOST, 80, flow, scope).into());
    let v4 = Some(SocketAddr::from(([127, 0, 0, 1], 80)));
    run(async {
        for peer in [None, v4, v6(0, 0), v6(7, 0), v6(0, 7)] {
            assert_eq!(ChannelInfo::new(None, peer).unwrap().peer_addr(), peer);
        }
    });
}

#[test]
fn both_ends_know_their_local_address_even_behind_a_wildcard_and_after_the_close() {
    let group = EventLoopGroup::new(1).unwrap();
    for bound in ["127.0.0.1:0", "0.0.0.0:0"] {
        let (sender, served) = async_channel::unbounded();
        let tell = async move |channel: TcpChannel| {
            sender.send(channel.info().clone()).await.unwrap();
            Ok(())
        };
        let bootstrap = ServerBootstrap::new(&group, &group).child_handler(tell);
        run(async {
            let server = bootstrap.bind(bound).await.unwrap();
            let listener = TcpListener::bind(bound).await.unwrap();
            assert_eq!(listener.info().local_addr(), listener.local_addr().ok());
            for is_served in [true, false] {
                let port = match is_served {
                    true => server.local_addr().port(),
                    false => listener.local_addr().unwrap().port(),
                };
                let client = TcpChannel::connect(("127.0.0.1", port)).await.unwrap();
                let accepted = match is_served {
                    true => served.recv().await.unwrap(),
                    false => listener.accept().await.unwrap().0.info().clone(),
                };
                assert_eq!(accepted.local_addr(), Some(client.peer_addr()));
                assert_eq!(accepted.peer_addr(), client.info().local_addr());
            }
        });
    }
}
