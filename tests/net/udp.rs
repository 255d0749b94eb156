//! Datagrams.

use std::collections::HashSet;
use std::io::ErrorKind;
use std::net::{self, Ipv4Addr, Ipv6Addr};
use std::sync::Arc;

use futures::future::join_all;
use futures::join;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{Channel, UdpChannel};
use tokio_test::{assert_pending, task};

use crate::fixtures::*;
use crate::support::run;

async fn bind() -> UdpChannel {
    UdpChannel::bind(ANY_PORT).await.unwrap()
}

async fn receive(channel: &UdpChannel) -> Vec<u8> {
    let mut buf = [0; 64];
    let len = channel.recv(&mut buf).await.unwrap();
    buf[..len].to_vec()
}

#[test]
fn datagrams_keep_their_bounds_and_their_sender() {
    for addr in [ANY_PORT, "[::1]:0", "localhost:0"] {
        run(async {
            let (sender, receiver) = (
                UdpChannel::bind(addr).await.unwrap(),
                UdpChannel::bind(addr).await.unwrap(),
            );
            let (from, to) = (sender.local_addr().unwrap(), receiver.local_addr().unwrap());
            for datagram in [&b"a"[..], b"", b"too long", b"z"] {
                assert_eq!(sender.send_to(datagram, to).await.unwrap(), datagram.len());
            }
            next_turn().await;
            let mut buf = [0; 3];
            assert_eq!(receiver.peek_from(&mut buf).await.unwrap(), (1, from));
            for expected in [&b"a"[..], b"", b"too", b"z"] {
                let (len, sender) = receiver.recv_from(&mut buf).await.unwrap();
                assert_eq!((&buf[..len], sender), (expected, from));
            }
        });
    }
}

#[test]
fn a_connected_channel_hears_only_its_peer() {
    run(async {
        let (channel, peer, stranger) = (bind().await, bind().await, bind().await);
        channel.connect(peer.local_addr().unwrap()).await.unwrap();
        assert_eq!(channel.peer_addr().unwrap(), peer.local_addr().unwrap());
        stranger
            .send_to(b"stranger", channel.local_addr().unwrap())
            .await
            .unwrap();
        peer.send_to(b"peer", channel.local_addr().unwrap())
            .await
            .unwrap();
        assert_eq!(receive(&channel).await, b"peer");
        channel.send(b"back").await.unwrap();
        assert_eq!(receive(&peer).await, b"back");
    });
}

/// A channel that is connected to a port that refuses it, and the socket that holds that port.
async fn refused() -> (UdpChannel, UdpChannel) {
    let (channel, holder) = (bind().await, bind().await);
    holder.connect(holder.local_addr().unwrap()).await.unwrap();
    channel.connect(holder.local_addr().unwrap()).await.unwrap();
    let mut buf = [0; 8];
    let (received, _) = join!(channel.recv(&mut buf), channel.send(b"anyone?"));
    assert_fails(received, ErrorKind::ConnectionRefused, &[]);
    (channel, holder)
}

#[test]
fn a_closed_port_fails_a_waiting_recv() {
    run(refused());
}

#[test]
fn a_channel_goes_on_working_after_a_refusal() {
    run(async {
        let (channel, holder) = refused().await;
        holder.connect(channel.local_addr().unwrap()).await.unwrap();
        for _ in 0..2 {
            assert_eq!(join!(receive(&channel), holder.send(b"here")).0, b"here");
        }
    });
}

#[test]
fn many_tasks_on_many_threads_share_one_channel() {
    run(async {
        let (channel, loops) = (Arc::new(bind().await), group("sender", 3));
        let addr = channel.local_addr().unwrap();
        // Each task waits for a datagram after each that it sends, so no buffer overflows.
        let tasks = (0..20).map(|task| {
            let channel = channel.clone();
            loops.spawn(async move {
                let mut received = Vec::new();
                for number in 0..50 {
                    channel.send_to(&[task, number], addr).await.unwrap();
                    received.push(receive(&channel).await);
                }
                received
            })
        });
        let received: HashSet<_> = join_all(tasks)
            .await
            .into_iter()
            .flat_map(Result::unwrap)
            .collect();
        assert_eq!(received.len(), 20 * 50);
        until_quiet(&this_loop()).await;
    });
}

#[test]
fn broadcast_works_once_it_is_allowed() {
    run(async {
        let (sender, receiver) = (
            bind().await,
            UdpChannel::bind("127.255.255.255:0").await.unwrap(),
        );
        let everyone = receiver.local_addr().unwrap();
        assert_fails(
            sender.send_to(b"all", everyone).await,
            ErrorKind::PermissionDenied,
            &[],
        );
        sender.set_broadcast(true).unwrap();
        sender.send_to(b"all", everyone).await.unwrap();
        assert_eq!(receive(&receiver).await, b"all");
    });
}

#[test]
fn multicast_reaches_a_member_until_it_leaves() {
    const GROUP: Ipv4Addr = Ipv4Addr::new(239, 255, 76, 71);
    run(async {
        let (sender, member) = (bind().await, UdpChannel::bind((GROUP, 0)).await.unwrap());
        SockRef::from(&sender)
            .set_multicast_if_v4(&Ipv4Addr::LOCALHOST)
            .unwrap();
        SockRef::from(&sender).set_multicast_ttl_v4(0).unwrap();
        SockRef::from(&member).set_multicast_all_v4(false).unwrap();
        let group = member.local_addr().unwrap();

        member
            .join_multicast_v4(GROUP, Ipv4Addr::LOCALHOST)
            .unwrap();
        sender.send_to(b"members", group).await.unwrap();
        assert_eq!(receive(&member).await, b"members");

        member
            .leave_multicast_v4(GROUP, Ipv4Addr::LOCALHOST)
            .unwrap();
        sender.send_to(b"members", group).await.unwrap();
        next_turn().await;
        assert_pending!(task::spawn(receive(&member)).poll());
    });
}

/// The loopback interface carries no IPv6 multicast, so only the membership can be seen.
#[test]
fn an_ipv6_group_is_joined_once_and_left_once() {
    const GROUP: Ipv6Addr = Ipv6Addr::new(0xff01, 0, 0, 0, 0, 0, 0x76, 0x71);
    const LOOPBACK: u32 = 1;
    run(async {
        let member = UdpChannel::bind((Ipv6Addr::LOCALHOST, 0)).await.unwrap();
        member.join_multicast_v6(GROUP, LOOPBACK).unwrap();
        assert_fails(
            member.join_multicast_v6(GROUP, LOOPBACK),
            ErrorKind::AddrInUse,
            &[],
        );
        member.leave_multicast_v6(GROUP, LOOPBACK).unwrap();
        assert_fails(
            member.leave_multicast_v6(GROUP, LOOPBACK),
            ErrorKind::AddrNotAvailable,
            &[],
        );
    });
}

#[test]
fn a_port_in_use_is_named_and_a_std_socket_is_adopted() {
    run(async {
        let socket = net::UdpSocket::bind(ANY_PORT).unwrap();
        let addr = socket.local_addr().unwrap();
        assert_fails(
            UdpChannel::bind(addr).await,
            ErrorKind::AddrInUse,
            &[&addr.to_string()],
        );
        let channel = UdpChannel::from_std(socket).unwrap();
        assert_eq!(
            join!(receive(&channel), channel.send_to(b"self", addr)).0,
            b"self"
        );
    });
}

#[test]
fn only_a_udp_channel_has_datagram_metrics() {
    run(async {
        let channel = bind().await;
        let addr = channel.local_addr().unwrap();
        channel.send_to(b"self", addr).await.unwrap();
        receive(&channel).await;
        let counted = channel.info().datagram_metrics().unwrap();
        assert_eq!((counted.sent, counted.received), (1, 1));
        assert_eq!(tcp_pair(ANY_PORT).await.0.info().datagram_metrics(), None);
    });
}
