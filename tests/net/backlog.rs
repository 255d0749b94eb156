//! Clients that have connected, and have no handler yet when their server stops listening.

use std::io;

use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap, ThreadPerChannelGroup, until_shutdown};

use crate::fixtures::*;
use crate::support::{NEVER, isolated, run};

/// Like a pipeline, it reads no request once it has been told.
async fn answer_one(mut channel: TcpChannel) -> io::Result<()> {
    let mut request = [0];
    match until_shutdown(channel.read(&mut request)).await {
        Some(Ok(1)) => channel.write_all(&request).await,
        _ => Ok(()),
    }
}

async fn ask(server: &Server, clients: usize) -> Vec<TcpChannel> {
    let ask = async |_| {
        let mut client = connect(server.local_addr()).await;
        client.write_all(b"?").await.unwrap();
        client.flush().await.unwrap();
        client
    };
    join_all((0..clients).map(ask)).await
}

async fn assert_answered(clients: Vec<TcpChannel>) {
    for client in clients {
        assert_eq!(rest(client).await, b"?");
    }
}

#[test]
fn the_backlog_is_served_however_the_listener_is_closed_and_within_the_limit() {
    let ways: [fn(&Server, &EventLoopGroup, &EventLoopGroup); 4] = [
        |server, _, _| drop(server.close()),
        |server, _, _| drop(server.shutdown_gracefully()),
        |_, boss, _| drop(boss.shutdown_gracefully()),
        |_, _, workers| drop(workers.shutdown_gracefully()),
    ];
    for (stop, limit) in ways.into_iter().flat_map(|way| [(way, 2), (way, 1000)]) {
        run(async {
            let (boss, workers) = (group("boss", 1), group("worker", 2));
            let bootstrap = ServerBootstrap::new(&boss, &workers).max_connections(limit);
            let bootstrap = bootstrap.child_handler(answer_one);
            let server = bootstrap.bind(ANY_PORT).await.unwrap();
            let held = block(&boss.next()).await;
            // That is more than one poll may accept.
            let clients = ask(&server, 100).await;
            stop(&server, &boss, &workers);
            drop(held);
            assert_answered(clients).await;
            assert!(workers.shutdown_gracefully().await.is_clean());
        });
    }
}

#[test]
fn a_client_that_comes_while_the_backlog_is_sent_to_the_workers_is_refused_and_not_reset() {
    isolated(&[], || {
        run(async {
            let (boss, workers) = (group("boss", 1), group("worker", 1));
            let listener = std::net::TcpListener::bind(private_addr()).unwrap();
            let addr = listener.local_addr().unwrap();
            let (report, late_connects) = std::sync::mpsc::channel();
            let connect_late = move |_| report.send(std::net::TcpStream::connect(addr)).is_ok();
            let bootstrap = ServerBootstrap::new(&boss, &workers).accept_filter(connect_late);
            let bootstrap = bootstrap.child_handler(answer_one);
            let server = bootstrap.listen(listener).await.unwrap();
            let held = block(&boss.next()).await;
            let clients = ask(&server, 1).await;
            drop((server.close(), held));
            assert_answered(clients).await;
            let late = late_connects.recv().unwrap();
            assert_fails(late, io::ErrorKind::ConnectionRefused, &[]);
        })
    });
}

#[test]
fn a_client_on_its_way_to_a_worker_is_served_too() {
    run(async {
        let (boss, workers) = (group("boss", 1), group("worker", 1));
        let bootstrap = ServerBootstrap::new(&boss, &workers).child_handler(answer_one);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let held = block(&workers.next()).await;
        let clients = ask(&server, 3).await;
        until(|| workers.metrics().tasks_live == 4).await;
        let shutdown = workers.shutdown_gracefully();
        drop(held);
        assert_answered(clients).await;
        assert!(shutdown.await.is_clean());
    });
}

#[test]
fn a_thread_per_channel_group_starts_threads_for_the_backlog() {
    run(async {
        let (boss, workers) = (group("boss", 1), ThreadPerChannelGroup::new(8).unwrap());
        let bootstrap = ServerBootstrap::new(&boss, &workers).child_handler(answer_one);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let held = block(&boss.next()).await;
        let clients = ask(&server, 3).await;
        let shutdown = workers.shutdown_within(NEVER);
        drop(held);
        assert_answered(clients).await;
        assert!(shutdown.await.is_clean());
    });
}

#[test]
fn a_backlog_that_waits_for_room_is_served_though_the_first_worker_has_died() {
    run(async {
        let workers = EventLoopGroup::builder().size(2).shutdown_timeout(NEVER);
        let workers = workers.on_thread_start(|it| assert_ne!(it.index(), 0));
        let (boss, workers) = (group("boss", 1), workers.build().unwrap());
        workers.loops()[0].submit(|| ()).await.unwrap_err();
        let bootstrap = ServerBootstrap::new(&boss, &workers).max_connections(1);
        let bootstrap = bootstrap.child_handler(answer_one);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let silent = connect(server.local_addr()).await;
        let clients = ask(&server, 3).await;
        server.close().await;
        drop(silent);
        assert_answered(clients).await;
    });
}
