//! Servers that have no room for another connection.

use std::net;

use futures::AsyncWriteExt;
use futures::future::join_all;
use loopgroup::ServerBootstrap;
use loopgroup::net::TcpChannel;

use crate::fixtures::*;
use crate::logs::Log;
use crate::support::{hoard_descriptors, isolated, run, set_descriptor_limit};

#[test]
fn the_connection_limit_pauses_accepting_and_resumes_with_no_new_client() {
    run(async {
        let boss = group("boss", 1);
        let server = ServerBootstrap::new(&boss, &group("worker", 2))
            .max_connections(2)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let (_staying, mut leaving) = (
            visit(server.local_addr()).await,
            visit(server.local_addr()).await.0,
        );
        let mut waiting = Vec::new();
        for _ in 0..3 {
            waiting.push(connect(server.local_addr()).await);
        }
        for (accepted, mut next) in (2..).zip(waiting) {
            until_quiet(&boss.loops()[0]).await;
            assert_eq!(
                (server.metrics().accepted, server.metrics().open),
                (accepted, 2)
            );
            drop(leaving);
            introduction(&mut next).await;
            leaving = next;
        }
        // It is paused again, which must not hold up its closing.
        server.close().await;
    });
}

#[test]
fn reuse_port_listeners_share_one_limit() {
    run(async {
        let server = bootstrap(4)
            .reuse_port(true)
            .max_connections(1)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let client = async |_| {
            let (mut client, _) = visit(server.local_addr()).await;
            assert_eq!(server.metrics().open, 1);
            client.close().await.unwrap();
        };
        join_all((0..50).map(client)).await;
        assert!(server.shutdown_gracefully().await.is_clean());
        assert_eq!(server.metrics().accepted, 50);
    });
}

#[test]
fn a_server_out_of_descriptors_backs_off_and_then_serves_its_backlog() {
    isolated(&[], || {
        let log = Log::start();
        set_descriptor_limit(128);
        run(async {
            let boss = group("boss", 1);
            let server = ServerBootstrap::new(&boss, &group("worker", 1))
                .child_handler(introduce::<TcpChannel>)
                .bind(ANY_PORT)
                .await
                .unwrap();
            let (mut old, _) = visit(server.local_addr()).await;
            let sockets = [(); 10].map(|()| bound_socket().0);
            // An attempt to accept holds a descriptor while it lasts.
            boss.submit(|| ()).await.unwrap();
            let hoard = hoard_descriptors();
            let queued = sockets.map(|socket| {
                socket.connect(&server.local_addr().into()).unwrap();
                TcpChannel::from_std(net::TcpStream::from(socket)).unwrap()
            });

            until(|| server.metrics().accept_errors >= 5).await;
            until_quiet(&boss.loops()[0]).await;
            assert_echoes(&mut old).await;
            assert_eq!(server.metrics().accepted, 1);
            let warnings = log.lines("cannot accept");
            assert!(
                warnings.len() == 1 && warnings[0].1.contains("Too many open files"),
                "{warnings:?}"
            );

            drop(hoard);
            for mut client in queued {
                introduction(&mut client).await;
            }
            assert_eq!(server.metrics().refused, 0);
        });
    });
}

/// Clients that wait in the backlog of `server`, and hold no descriptor of this process.
fn queue_clients(server: net::SocketAddr, count: usize) {
    (0..count).for_each(|_| drop(net::TcpStream::connect(server).unwrap()));
}

#[test]
fn servers_leave_a_fifth_of_the_descriptors_free_and_resume_whoever_closes_some() {
    isolated(&[], || {
        let log = Log::start();
        set_descriptor_limit(200);
        run(async {
            let (boss, (leave, told)) = (group("boss", 1), async_channel::unbounded());
            let hold = async move |_channel: TcpChannel| told.recv().await.or(Ok(()));
            let bootstrap = ServerBootstrap::new(&boss, &boss).child_handler(hold);
            let first = bootstrap.bind(ANY_PORT).await.unwrap();
            let second = bootstrap.bind(ANY_PORT).await.unwrap();
            let accepted = || first.metrics().accepted + second.metrics().accepted;
            let files = [(); 20].map(|()| std::fs::File::open("/dev/null").unwrap());
            for (server, paused) in [(&first, 1), (&second, 2)] {
                queue_clients(server.local_addr(), 250);
                until(|| log.lines("pauses accepting").len() == paused).await;
            }
            let assert_room = async || {
                let free = boss.submit(|| hoard_descriptors().len()).await.unwrap();
                assert!(free >= 35, "{free} descriptors are free");
            };
            assert_room().await;

            let before = accepted();
            drop(files);
            until(|| accepted() >= before + 18).await;
            (0..30).for_each(|_| leave.try_send(()).unwrap());
            until(|| accepted() >= before + 45).await;
            assert_room().await;

            drop(leave);
            until(|| accepted() == 500).await;
            assert_eq!(
                first.metrics().accept_errors + second.metrics().accept_errors,
                0
            );
            assert_eq!(log.lines("pauses accepting").len(), 2);
        });
    });
}

#[test]
fn a_connection_limit_takes_the_place_of_the_descriptors_that_are_left_free() {
    isolated(&[], || {
        set_descriptor_limit(200);
        run(async {
            let hold = async |_channel: TcpChannel| std::future::pending().await;
            let bootstrap = bootstrap(1).max_connections(170).child_handler(hold);
            let server = bootstrap.bind(ANY_PORT).await.unwrap();
            queue_clients(server.local_addr(), 175);
            until(|| server.metrics().open == 170).await;
        });
    });
}
