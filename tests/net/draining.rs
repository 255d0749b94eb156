//! Shutting down a server, alone or with its groups, while clients use it.

use std::io;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use futures::channel::oneshot;
use futures::future::{Either, join_all, select};
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt, join};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap, State, shutting_down, task};
use tokio_test::assert_pending;

use crate::fixtures::*;
use crate::support::{PATIENCE, descriptors, isolated, ms, run};

/// Answers one-byte requests, which it counts, and at a shutdown closes so that no reply is lost.
async fn answer(mut channel: TcpChannel) -> io::Result<()> {
    let (mut stop, mut request) = (shutting_down(), [0]);
    while let Either::Right((Ok(1), _)) = select(&mut stop, channel.read(&mut request)).await {
        if let Some(read) = channel.attributes().get::<Arc<AtomicUsize>>() {
            read.fetch_add(1, Ordering::Relaxed);
        }
        task::yield_now().await;
        channel.write_all(&request).await?;
    }
    channel.close().await?;
    futures::io::copy(channel, &mut futures::io::sink())
        .await
        .map(drop)
}

/// Keeps two requests in flight until the server ends the connection. Returns the replies.
async fn pester(mut client: TcpChannel, started: oneshot::Sender<()>) -> usize {
    let (mut replies, mut started) = (0, Some(started));
    let _ = client.write(b"?").await;
    loop {
        let _ = client.write(b"?").await;
        if client.read_exact(&mut [0]).await.is_err() {
            return replies;
        }
        replies += 1;
        started.take().map(|started| started.send(()));
    }
}

#[test]
fn a_thousand_shutdowns_amid_traffic_lose_no_reply() {
    for round in 0..1000 {
        run(async {
            // The group's own timeout only limits how long a late client is served before it is told.
            let workers = EventLoopGroup::builder().size(2).shutdown_timeout(ms(5));
            let (boss, workers, read) = (
                group("boss", 1),
                workers.build().unwrap(),
                Arc::new(AtomicUsize::new(0)),
            );
            let server = ServerBootstrap::new(&boss, &workers)
                .child_attribute(read.clone())
                .child_handler(answer)
                .bind(ANY_PORT)
                .await
                .unwrap();
            let (mut clients, mut starts) = (Vec::new(), Vec::new());
            for _ in 0..3 {
                let (started, start) = oneshot::channel();
                clients.push(task::spawn_local(pester(
                    connect(server.local_addr()).await,
                    started,
                )));
                starts.push(start);
            }
            // The first client is being served, and the others may be anywhere on their way.
            starts.remove(0).await.unwrap();
            let report = match round % 3 {
                0 => workers.shutdown_within(PATIENCE).await,
                1 => {
                    join!(
                        boss.shutdown_within(PATIENCE),
                        workers.shutdown_within(PATIENCE)
                    )
                    .1
                }
                _ => server.shutdown_within(PATIENCE).await,
            };
            assert_eq!(report.cut_tasks().count(), 0, "{report}");
            let replies: usize = join_all(clients)
                .await
                .into_iter()
                .map(Result::unwrap)
                .sum();
            assert_eq!(replies, read.load(Ordering::Relaxed), "round {round}");
        });
    }
}

#[test]
fn amid_connects_a_slow_request_completes_and_every_socket_is_served_or_closed() {
    async fn knock_until_refused(addr: SocketAddr) -> u64 {
        let mut served = 0;
        while let Ok(mut client) = TcpChannel::connect(addr).await {
            let mut reply = Vec::new();
            let _ = client.write(b"q").await;
            // The system drops a connection silently if its listener closes in mid-handshake, but
            // answers its first byte with a reset.
            let _ = client.read_to_end(&mut reply).await;
            served += u64::from(reply == b"q");
        }
        served
    }

    isolated(&[], || {
        run(async {
            // The loop opens a descriptor for its first timer.
            until_quiet(&this_loop()).await;
            let before = descriptors();
            let (boss, workers) = (group("boss", 1), group("worker", 2));
            let (finish, finished) = oneshot::channel::<()>();
            let finished = finished.shared();
            let server = ServerBootstrap::new(&boss, &workers)
                .child_handler(async move |mut channel: TcpChannel| {
                    let mut request = [0];
                    channel.read_exact(&mut request).await?;
                    if &request == b"s" {
                        finished.await.unwrap();
                    }
                    channel.write_all(&request).await
                })
                .bind(private_addr())
                .await
                .unwrap();
            let mut slow = connect(server.local_addr()).await;
            slow.write_all(b"s").await.unwrap();
            let crowd =
                task::spawn_local(join_all([server.local_addr(); 8].map(knock_until_refused)));
            until(|| server.metrics().accepted > 50).await;

            let mut shutdown = workers.shutdown_within(PATIENCE);
            let served: u64 = crowd.await.unwrap().iter().sum();
            assert_pending!(futures::poll!(&mut shutdown));
            finish.send(()).unwrap();
            assert_eq!(rest(slow).await, b"s");
            assert!(shutdown.await.is_clean());
            assert_eq!(server.metrics().accepted, served + 1);
            boss.shutdown_gracefully().await;
            until(|| descriptors() == before).await;
        });
    });
}

#[test]
fn a_server_drains_alone_while_its_groups_go_on() {
    run(async {
        let workers = group("worker", 2);
        let bootstrap = ServerBootstrap::new(&workers, &workers).child_handler(answer);
        let (leaving, staying) = (
            bootstrap.bind(ANY_PORT).await.unwrap(),
            bootstrap.bind(ANY_PORT).await.unwrap(),
        );
        let (mut told, mut untold) = (
            connect(leaving.local_addr()).await,
            connect(staying.local_addr()).await,
        );
        assert_echoes(&mut told).await;
        let unrelated = workers.spawn(async { shutting_down().await });

        let mut shutdown = leaving.shutdown_within(PATIENCE);
        assert_eq!(rest(&told).await, b"");
        leaving.closed().await;
        assert_pending!(futures::poll!(&mut shutdown));
        drop(told);
        let report = shutdown.await;
        assert!(
            report.is_clean()
                && report
                    .to_string()
                    .contains(&leaving.local_addr().to_string()),
            "{report}"
        );

        assert_echoes(&mut untold).await;
        assert!(workers.state() == State::Running && !unrelated.is_finished());
        assert!(leaving.shutdown_gracefully().await.is_clean());
        workers.shutdown_now();
    });
}

#[test]
fn a_drain_that_times_out_cuts_its_own_handlers_and_says_where_they_came_from() {
    for timeout in [Duration::ZERO, Duration::from_millis(20)] {
        run(async {
            let (bootstrap, line) = (bootstrap(2).child_handler(introduce::<TcpChannel>), line!());
            let (leaving, staying) = (
                bootstrap.bind(ANY_PORT).await.unwrap(),
                bootstrap.bind(ANY_PORT).await.unwrap(),
            );
            let cut = join_all([leaving.local_addr(); 3].map(visit)).await;
            let (mut spared, _) = visit(staying.local_addr()).await;

            let report = leaving.shutdown_within(timeout).await;
            let name = format!("connection on {}", leaving.local_addr());
            assert_eq!(report.cut_tasks().count(), 3, "{report}");
            for task in report.cut_tasks() {
                assert_eq!(
                    (task.name(), task.location().file()),
                    (Some(&*name), file!())
                );
                assert!(task.location().line().abs_diff(line) <= 1);
            }
            for (client, _) in cut {
                assert_is_reset(client).await;
            }
            assert_echoes(&mut spared).await;
            staying.close().await;
        });
    }
}

#[test]
fn a_drain_reports_handlers_that_their_group_cut_first() {
    run(async {
        let workers = group("worker", 1);
        let server = ServerBootstrap::new(&workers, &workers)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let _client = visit(server.local_addr()).await;
        let (drain, _) = join!(server.shutdown_within(PATIENCE), workers.shutdown_now());
        assert_eq!(drain.cut_tasks().count(), 1, "{drain}");
    });
}

#[test]
fn a_drain_does_not_wait_for_a_blocked_worker() {
    run(async {
        let workers = group("worker", 1);
        let server = ServerBootstrap::new(&group("boss", 1), &workers)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let (client, _) = visit(server.local_addr()).await;
        let (release, blocked) = mpsc::channel::<()>();
        workers.execute(move || _ = blocked.recv()).unwrap();
        let report = server.shutdown_within(Duration::ZERO).await;
        assert_eq!(
            report.stuck_loops().collect::<Vec<_>>(),
            [&workers.loops()[0]],
            "{report}"
        );
        drop(release);
        assert_is_reset(client).await;
    });
}

#[test]
fn a_handler_may_start_its_servers_drain_but_not_await_it() {
    run(async {
        let (workers, own) = (group("worker", 1), Arc::new(OnceLock::<Server>::new()));
        let handle = own.clone();
        let server = ServerBootstrap::new(&workers, &workers)
            .child_handler(async move |_: TcpChannel| {
                handle.get().unwrap().shutdown_within(PATIENCE).await;
                Ok(())
            })
            .bind(ANY_PORT)
            .await
            .unwrap();
        own.set(server.clone()).unwrap();
        assert_is_reset_on_arrival(server.local_addr()).await;
        server.closed().await;
        assert!(server.shutdown_gracefully().await.is_clean());
        assert_eq!(workers.metrics().panics, 1);
    });
}
