//! Servers that have no room for another connection.

use std::net;

use futures::AsyncWriteExt;
use futures::future::join_all;
use loopgroup::ServerBootstrap;
use loopgroup::net::TcpChannel;

use crate::fixtures::*;
use crate::logs::Log;
use crate::support::{isolated, run, set_descriptor_limit};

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
            let hoard = crate::support::hoard_descriptors();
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
