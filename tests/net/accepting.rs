//! Who gets in, on which addresses, and how names are looked up.

use std::io::ErrorKind;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use futures::AsyncReadExt;
use loopgroup::net::{TcpChannel, TcpListener, UdpChannel, UnixChannel};
use loopgroup::{Bootstrap, ServerBootstrap};

use crate::fixtures::*;
use crate::support::run;

/// Connects to [`introduce`] from 127.0.0.`last`. None if the server resets the connection.
async fn knock(server: SocketAddr, last: u8) -> Option<TcpChannel> {
    let from = Bootstrap::new().local_addr(([127, 0, 0, last], 0).into());
    let greeted = async {
        let mut client = from.connect((Ipv4Addr::LOCALHOST, server.port())).await?;
        client.read_exact(&mut [0; 2]).await.map(|()| client)
    };
    let is_reset = |error: &std::io::Error| assert_eq!(error.kind(), ErrorKind::ConnectionReset);
    greeted.await.inspect_err(is_reset).ok()
}

#[test]
fn the_filter_runs_on_the_boss_and_what_it_refuses_reaches_no_worker() {
    run(async {
        let workers = group("worker", 1);
        let allow = |peer: SocketAddr| {
            assert!(this_loop().name().starts_with("boss"));
            assert!(peer.ip() != Ipv4Addr::new(127, 0, 0, 3), "as planned");
            peer.ip() == Ipv4Addr::LOCALHOST
        };
        let bootstrap = ServerBootstrap::new(&group("boss", 1), &workers).accept_filter(allow);
        let bootstrap = bootstrap.accept_filter(|_| true); // It must not undo the first.
        let bootstrap = bootstrap.child_handler(introduce::<TcpChannel>);
        let server = bootstrap.bind("[::ffff:127.0.0.1]:0").await.unwrap();
        assert!(knock(server.local_addr(), 2).await.is_none());
        assert!(knock(server.local_addr(), 3).await.is_none());
        assert_eq!(workers.metrics().tasks_spawned, 0);
        let _client = knock(server.local_addr(), 1).await.unwrap();
        let it = server.metrics();
        assert_eq!(
            (it.accepted, it.open, it.filtered, it.refused),
            (3, 1, 1, 1)
        );
    });
}

#[test]
fn each_address_has_its_own_limit_and_gets_its_places_back() {
    run(async {
        for reuse_port in [false, true] {
            let bootstrap = bootstrap(2)
                .max_connections_per_ip(2)
                .reuse_port(reuse_port);
            let bootstrap = bootstrap.child_handler(introduce::<TcpChannel>);
            let server = bootstrap.bind(ANY_PORT).await.unwrap();
            let addr = server.local_addr();
            for round in 1..=2 {
                let two = [knock(addr, 1).await.unwrap(), knock(addr, 1).await.unwrap()];
                assert!(knock(addr, 1).await.is_none() && knock(addr, 2).await.is_some());
                assert_eq!(server.metrics().over_ip_limit, round);
                drop(two);
                until(|| server.metrics().open == 0).await;
            }
        }
    });
}

#[test]
fn limits_that_cannot_work_are_refused() {
    run(async {
        let zero = bootstrap(1)
            .max_connections_per_ip(0)
            .child_handler(echo::<TcpChannel>);
        assert_fails(
            zero.bind(ANY_PORT).await,
            ErrorKind::InvalidInput,
            &["per_ip is 0"],
        );
        let long = bootstrap(1)
            .ipv6_prefix_len(129)
            .child_handler(echo::<TcpChannel>);
        assert_fails(
            long.bind(ANY_PORT).await,
            ErrorKind::InvalidInput,
            &["ipv6_prefix_len is 129"],
        );
        let (unix, folder) = (bootstrap(1).accept_filter(|_| true), Scratch::new());
        let bound = unix
            .child_handler(echo::<UnixChannel>)
            .bind(folder.file("socket"));
        assert_fails(bound.await, ErrorKind::InvalidInput, &["need TCP"]);
    });
}

fn addrs<const N: usize>(texts: [&str; N]) -> [SocketAddr; N] {
    texts.map(|text| text.parse().unwrap())
}

#[test]
fn bind_serves_each_address_on_one_port_and_passes_over_one_that_is_absent() {
    run(async {
        for reuse_port in [false, true] {
            let bootstrap = bootstrap(2)
                .reuse_port(reuse_port)
                .child_handler(echo::<TcpChannel>);
            let wanted = addrs(["192.0.2.1:0", "[::1]:0", "127.0.0.1:0", "[::1]:0"]);
            let server = bootstrap.bind(wanted).await.unwrap();
            let port = server.local_addr().port();
            let expected = [wanted[1], wanted[2]].map(|addr| SocketAddr::new(addr.ip(), port));
            assert_eq!(server.local_addrs(), expected);
            for addr in expected {
                assert_echoes(&mut connect(addr).await).await;
            }
            assert_eq!(server.metrics().accepted, 2);
            assert!(server.shutdown_gracefully().await.is_clean());
        }
    });
}

#[test]
fn binding_fails_whole_if_one_address_is_in_use() {
    run(async {
        let bootstrap = bootstrap(1).child_handler(echo::<TcpChannel>);
        let first = bootstrap
            .bind(addrs(["[::1]:0", "127.0.0.1:0"]))
            .await
            .unwrap();
        let taken = first.local_addr();
        let both = [([127, 0, 0, 77], taken.port()).into(), taken];
        assert_fails(
            bootstrap.bind(both).await,
            ErrorKind::AddrInUse,
            &[&format!("tried {taken}")],
        );
        let none = bootstrap.bind("192.0.2.1:0").await;
        assert_fails(none, ErrorKind::AddrNotAvailable, &["192.0.2.1"]);
        let wildcards = bootstrap.bind(addrs(["[::]:0", "0.0.0.0:0"])).await;
        assert_eq!(wildcards.unwrap().local_addrs().len(), 2);
    });
}

#[test]
fn a_listener_accepts_on_each_address_in_turn() {
    run(async {
        let wanted = addrs(["[::1]:0", "127.0.0.1:0"]);
        let listener = TcpListener::bind(wanted).await.unwrap();
        let port = listener.local_addr().unwrap().port();
        let mut clients = Vec::new();
        for addr in wanted.repeat(10) {
            clients.push(connect((addr.ip(), port).into()).await);
        }
        let mut reached = Vec::new();
        for _ in 0..10 {
            let (channel, _) = listener.accept().await.unwrap();
            reached.push(channel.local_addr().unwrap().ip());
        }
        assert!(wanted.iter().all(|addr| reached.contains(&addr.ip())));
    });
}

#[test]
fn a_second_socket_does_not_fall_back_to_the_other_family() {
    run(async {
        let both = |taken: SocketAddr| [taken, (Ipv4Addr::LOCALHOST, taken.port()).into()];
        let tcp = TcpListener::bind("[::1]:0").await.unwrap();
        let second = TcpListener::bind(both(tcp.local_addr().unwrap())).await;
        assert_fails(second, ErrorKind::AddrInUse, &["[::1]"]);
        let udp = UdpChannel::bind("[::1]:0").await.unwrap();
        let second = UdpChannel::bind(both(udp.local_addr().unwrap())).await;
        assert_fails(second, ErrorKind::AddrInUse, &["[::1]"]);
    });
}

#[test]
fn a_resolver_is_asked_for_names_only_and_within_the_timeout() {
    run(async {
        let server = bootstrap(1)
            .child_handler(echo::<TcpChannel>)
            .bind(ANY_PORT);
        let (addr, (_held, closed)) = (server.await.unwrap().local_addr(), bound_socket());
        let client = Bootstrap::new().resolver(move |host, port| async move {
            match (&*host, port) {
                ("known", 7) => Ok(vec![closed, addr]),
                ("empty", _) => Ok(Vec::new()),
                ("slow", _) => std::future::pending().await,
                _ => Err(ErrorKind::NotFound.into()),
            }
        });
        assert_eq!(client.connect("known:7").await.unwrap().peer_addr(), addr);
        client.connect(addr.to_string()).await.unwrap();
        assert_fails(
            client.connect("localhost:7").await,
            ErrorKind::NotFound,
            &["localhost:7"],
        );
        assert_fails(
            client.connect("empty:7").await,
            ErrorKind::InvalidInput,
            &["no address"],
        );
        let hasty = client.connect_timeout(Duration::from_millis(1));
        assert_fails(
            hasty.connect("slow:7").await,
            ErrorKind::TimedOut,
            &["cannot resolve"],
        );
    });
}

#[test]
fn addresses_that_share_a_limit_take_turns() {
    run(async {
        let (seen, heard) = async_channel::unbounded();
        let note = async move |channel: TcpChannel| {
            seen.send(channel.local_addr()?).await.unwrap();
            rest(channel).await;
            Ok(())
        };
        let bootstrap = bootstrap(1).max_connections(1).child_handler(note);
        let server = bootstrap
            .bind(addrs(["127.0.0.1:0", "[::1]:0"]))
            .await
            .unwrap();
        let addrs = server.local_addrs();
        let first = connect(addrs[0]).await;
        heard.recv().await.unwrap();
        for addr in [addrs[0], addrs[1]].repeat(10) {
            connect(addr).await;
        }
        drop(first);
        let next: Vec<_> = futures::StreamExt::collect(futures::StreamExt::take(heard, 10)).await;
        assert!(addrs.iter().all(|addr| next.contains(addr)), "{next:?}");
    });
}
