//! The group that gives each channel a thread.

use std::io::ErrorKind;
use std::sync::{Arc, Barrier};

use futures::AsyncWriteExt;
use futures::future::join_all;
use loopgroup::net::{TcpChannel, TcpListener};
use loopgroup::{Bootstrap, EventLoopGroup, ServerBootstrap, State, ThreadPerChannelGroup};

use crate::fixtures::*;
use crate::logs::Log;
use crate::support::{NEVER, run};

fn threads(name: &str, max: usize) -> ThreadPerChannelGroup {
    EventLoopGroup::builder()
        .name(name)
        .shutdown_timeout(NEVER)
        .build_thread_per_channel(max)
        .unwrap()
}

#[test]
fn handlers_may_block() {
    run(async {
        let (workers, everyone) = (threads("blocking", 3), Arc::new(Barrier::new(3)));
        let server = ServerBootstrap::new(&group("boss", 1), &workers)
            .child_handler(async move |channel: TcpChannel| {
                everyone.wait();
                introduce(channel).await
            })
            .bind(ANY_PORT)
            .await
            .unwrap();
        let visits = join_all([server.local_addr(); 3].map(visit)).await;
        let mut loops: Vec<_> = visits.into_iter().map(|(_, index)| index).collect();
        loops.sort();
        assert_eq!(loops, [0, 1, 2]);
        assert!(workers.shutdown_gracefully().await.is_clean());
        workers.terminated().await.unwrap();
        assert_eq!(workers.state(), State::Terminated);
        server.closed().await;
    });
}

#[test]
fn an_idle_loop_is_reused_before_the_group_grows() {
    run(async {
        let workers = threads("reused", 8);
        let server = ServerBootstrap::new(&group("boss", 1), &workers)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let _staying = visit(server.local_addr()).await;
        for _ in 0..5 {
            assert_eq!(visit(server.local_addr()).await.1, 1);
            until(|| workers.metrics().tasks_live == 1).await;
        }
        assert_eq!(workers.loops().len(), 2);
        server.close().await;
    });
}

#[test]
fn a_channel_past_the_maximum_is_refused_until_another_closes() {
    let log = Log::start();
    run(async {
        let server = ServerBootstrap::new(&group("boss", 1), &threads("crowded", 2))
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let (_staying, (mut leaving, index)) = (
            visit(server.local_addr()).await,
            visit(server.local_addr()).await,
        );
        assert_eq!(rest(connect(server.local_addr()).await).await, b"");
        assert!(
            log.find("group crowded is full")
                .await
                .1
                .contains("2 channels")
        );
        assert_eq!(server.metrics().refused, 1);

        leaving.close().await.unwrap();
        rest(leaving).await;
        assert_eq!(visit(server.local_addr()).await.1, index);
        server.close().await;
    });
}

#[test]
fn an_equal_connection_limit_makes_clients_wait_instead() {
    run(async {
        let server = ServerBootstrap::new(&group("boss", 1), &threads("patient", 2))
            .max_connections(2)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        join_all((0..50).map(async |_| drop(visit(server.local_addr()).await))).await;
        assert_eq!(
            (server.metrics().accepted, server.metrics().refused),
            (50, 0)
        );
        server.close().await;
    });
}

#[test]
fn clients_get_a_loop_each_or_an_error() {
    run(async {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let (addr, group) = (listener.local_addr().unwrap(), threads("dialers", 2));
        let dialer = Bootstrap::new().group(&group);
        let (first, second) = (
            dialer.connect(addr).await.unwrap(),
            dialer.connect(addr).await.unwrap(),
        );
        assert_ne!(first.event_loop(), second.event_loop());
        assert_fails(
            dialer.connect(addr).await,
            ErrorKind::QuotaExceeded,
            &["dialers", "2 channels"],
        );
        group.shutdown_now().await;
        assert_fails(
            dialer.connect(addr).await,
            ErrorKind::Other,
            &["dialers", "shutting down"],
        );
    });
}

#[test]
fn a_maximum_of_zero_is_refused() {
    assert_fails(
        ThreadPerChannelGroup::new(0),
        ErrorKind::InvalidInput,
        &["0"],
    );
}
