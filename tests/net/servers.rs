//! A server's settings, its handle and its failures.

mod panics;

use std::io::{self, ErrorKind};
use std::net::{self, Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::Duration;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::net::socket2::SockRef;
use loopgroup::{Bootstrap, ServerBootstrap, State, ThreadPerChannelGroup};
use tokio_test::{assert_pending, assert_ready, task};
use tracing::Level;

use crate::fixtures::*;
use crate::logs::Log;
use crate::support::{isolated, run};

fn echoing(workers: usize) -> ServerBootstrap<TcpChannel> {
    bootstrap(workers).child_handler(echo)
}

#[test]
fn a_bad_address_or_setting_is_named() {
    run(async {
        let (_held, taken) = bound_socket();
        assert_fails(
            echoing(1).bind(taken).await,
            ErrorKind::AddrInUse,
            &[&taken.to_string()],
        );
        for bad in [
            "",
            "7000",
            ":7000",
            "127.0.0.1",
            "127.0.0.1:70000",
            "localhost:http",
            "[::1]",
        ] {
            assert_fails(
                echoing(1).bind(bad).await,
                ErrorKind::InvalidInput,
                &[&format!("{bad:?}"), "HOST:PORT"],
            );
        }
        assert_fails(
            echoing(1).max_connections(0).bind(ANY_PORT).await,
            ErrorKind::InvalidInput,
            &["max_connections is 0"],
        );
        let refusing = echoing(1).listener_option(|_| Err(io::Error::other("no such option")));
        assert_fails(
            refusing.bind(ANY_PORT).await,
            ErrorKind::Other,
            &[ANY_PORT, "no such option"],
        );
    });
}

#[test]
fn a_group_that_has_shut_down_is_named() {
    run(async {
        let (live, gone) = (group("live", 1), group("gone", 1));
        gone.shutdown_gracefully().await;
        for (boss, workers) in [(&live, &gone), (&gone, &live)] {
            let bootstrap = ServerBootstrap::new(boss, workers).child_handler(echo::<TcpChannel>);
            assert_fails(
                bootstrap.bind(ANY_PORT).await,
                ErrorKind::Other,
                &["group gone"],
            );
        }
        assert_eq!(live.metrics().channels, 0);
    });
}

#[test]
fn it_binds_by_name_and_from_a_task_or_no_loop_at_all() {
    let home = group("home", 1);
    let from_task = run(home.spawn(echoing(1).bind("localhost:0"))).unwrap();
    let from_outside = futures::executor::block_on(echoing(1).bind(("localhost", 0)));
    for server in [from_task.unwrap(), from_outside.unwrap()] {
        run(async { assert_echoes(&mut connect(server.local_addr()).await).await });
        run(server.close());
    }
}

#[test]
fn children_get_their_options_and_share_their_attributes() {
    async fn describe(mut channel: TcpChannel) -> io::Result<()> {
        let visits = channel
            .attributes()
            .get::<AtomicU8>()
            .map_or(0, |visits| visits.fetch_add(1, Ordering::Relaxed));
        let (nodelay, keepalive) = (channel.nodelay()?, SockRef::from(&channel).keepalive()?);
        channel
            .write_all(&[nodelay.into(), keepalive.into(), visits])
            .await
    }

    run(async {
        let plain = bootstrap(2).child_handler(describe);
        let tuned = plain
            .clone()
            .child_nodelay(false)
            .child_option(|socket| socket.set_keepalive(false))
            .child_attribute(AtomicU8::new(7));
        for (bootstrap, expected) in [
            (&plain, [1, 1, 0]),
            (&tuned, [0, 0, 7]),
            (&tuned, [0, 0, 8]),
        ] {
            let server = bootstrap.bind(ANY_PORT).await.unwrap();
            assert_eq!(rest(connect(server.local_addr()).await).await, expected);
            server.close().await;
        }
    });
}

#[test]
fn the_backlog_is_above_128_unless_it_is_set() {
    run(async {
        let paused = bootstrap(1)
            .max_connections(1)
            .child_handler(introduce::<TcpChannel>);
        let roomy = paused.bind(ANY_PORT).await.unwrap();
        let _served = visit(roomy.local_addr()).await;
        for _ in 0..200 {
            connect(roomy.local_addr()).await;
        }

        let tight = paused.backlog(0).bind(ANY_PORT).await.unwrap();
        let _served = visit(tight.local_addr()).await;
        let impatient = Bootstrap::new().connect_timeout(Duration::from_millis(50));
        let mut queued = 0;
        while impatient.connect(tight.local_addr()).await.is_ok() {
            queued += 1;
            assert!(queued < 10);
        }
        futures::join!(roomy.close(), tight.close());
    });
}

#[test]
fn a_failing_handler_ends_its_own_connection_and_is_logged() {
    async fn obey(mut channel: TcpChannel) -> io::Result<()> {
        let mut order = [0];
        channel.read_exact(&mut order).await?;
        match &order {
            b"e" => Err(io::Error::other("asked to fail")),
            b"r" => Err(io::Error::new(ErrorKind::ConnectionReset, "asked to reset")),
            b"p" => panic!("asked to panic"),
            _ => echo(channel).await,
        }
    }

    let log = Log::start();
    run(async {
        let server = bootstrap(1)
            .max_connections(2)
            .child_handler(obey)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let mut bystander = connect(server.local_addr()).await;
        bystander.write_all(b"-").await.unwrap();
        for (order, words, level) in [
            (b"e", "asked to fail", Level::WARN),
            (b"r", "asked to reset", Level::DEBUG),
            (b"p", "asked to panic", Level::ERROR),
        ] {
            let mut client = connect(server.local_addr()).await;
            client.write_all(order).await.unwrap();
            assert_is_reset(&client).await;
            let (logged_at, line) = log.find(words).await;
            let named = client.local_addr().unwrap();
            assert!(
                logged_at == level && line.contains(&named.to_string()),
                "{logged_at} {line}"
            );
            assert_echoes(&mut bystander).await;
        }
        server.close().await;
    });
}

#[test]
fn a_handler_that_panics_before_its_future_exists_frees_its_place() {
    run(async {
        let handler = |_: TcpChannel| -> std::future::Ready<io::Result<()>> { panic!("no future") };
        let server = bootstrap(1)
            .max_connections(1)
            .child_handler(handler)
            .bind(ANY_PORT)
            .await
            .unwrap();
        for _ in 0..3 {
            assert_is_reset_on_arrival(server.local_addr()).await;
        }
        assert!(server.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_failing_child_option_refuses_the_connection_and_is_logged() {
    let log = Log::start();
    run(async {
        let server = echoing(1)
            .child_option(|_| Err(io::Error::other("a bad child option")))
            .bind(ANY_PORT)
            .await
            .unwrap();
        assert_eq!(rest(connect(server.local_addr()).await).await, b"");
        assert_eq!(log.find("a bad child option").await.0, Level::WARN);
        server.shutdown_gracefully().await;
        let metrics = server.metrics();
        assert_eq!((metrics.accepted, metrics.refused, metrics.open), (1, 1, 0));
    });
}

#[test]
fn closing_leaves_open_connections_alone() {
    run(async {
        let bootstrap = bootstrap(1).child_handler(introduce::<TcpChannel>);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let (mut client, _) = visit(server.local_addr()).await;
        let mut closed = task::spawn(server.closed());
        assert_pending!(closed.poll());
        server.clone().close();
        until(|| closed.is_woken()).await;
        assert_ready!(closed.poll());
        assert_echoes(&mut client).await;
        let metrics = server.metrics();
        assert_eq!(
            (
                metrics.accepted,
                metrics.open,
                metrics.refused,
                metrics.accept_errors
            ),
            (1, 1, 0, 0)
        );
        drop(client);
        until(|| server.metrics().open == 0).await;
    });
}

#[test]
fn a_port_can_be_bound_again_as_soon_as_its_server_has_closed() {
    isolated(&[], || {
        run(async {
            let (bootstrap, mut addr) = (
                bootstrap(2).child_handler(async |_: TcpChannel| Ok(())),
                private_addr(),
            );
            for round in 0..1000 {
                let server = bootstrap
                    .clone()
                    .reuse_port(round % 5 == 4)
                    .bind(addr)
                    .await
                    .unwrap();
                addr = server.local_addr();
                if round % 10 == 0 {
                    // The server closes first, which leaves its port in TIME_WAIT.
                    rest(connect(addr).await).await;
                }
                server.close().await;
            }
        });
    });
}

#[test]
fn a_listening_server_keeps_its_groups_alive_and_needs_no_handle() {
    run(async {
        let (boss, workers) = (group("boss", 1), group("worker", 1));
        let loops = [boss.next(), workers.next()];
        let bootstrap = ServerBootstrap::new(&boss, &workers).child_handler(echo::<TcpChannel>);
        let addr = bootstrap.bind(ANY_PORT).await.unwrap().local_addr();
        assert_echoes(&mut connect(addr).await).await;
        drop((bootstrap, workers));
        assert_echoes(&mut connect(addr).await).await;
        assert_eq!(loops[1].state(), State::Running);
        boss.shutdown_gracefully().await;
        until(|| loops.iter().all(|each| each.state() == State::Terminated)).await;
    });
}

#[test]
fn dropping_bind_halfway_leaves_no_server() {
    run(async {
        let boss = group("boss", 1);
        let (release, blocked) = std::sync::mpsc::channel::<()>();
        boss.execute(move || _ = blocked.recv()).unwrap();
        let bootstrap = ServerBootstrap::new(&boss, &boss).child_handler(echo::<TcpChannel>);
        assert_pending!(task::spawn(bootstrap.bind(ANY_PORT)).poll());
        drop(release);
        boss.submit(|| ()).await.unwrap();
        assert_eq!(boss.metrics().channels, 0);
        assert!(boss.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_successor_takes_over_a_listener_and_its_queued_clients() {
    run(async {
        let listener = net::TcpListener::bind(ANY_PORT).unwrap();
        let addr = listener.local_addr().unwrap();
        let old = echoing(1)
            .listen(listener.try_clone().unwrap())
            .await
            .unwrap();
        assert_eq!(old.local_addr(), addr);
        assert_echoes(&mut connect(addr).await).await;
        old.shutdown_gracefully().await;

        let mut queued = connect(addr).await;
        let new = echoing(1).listen(listener).await.unwrap();
        assert_echoes(&mut queued).await;
        assert_eq!((old.metrics().accepted, new.metrics().accepted), (1, 1));
        new.close().await;
    });
}

#[test]
fn a_socket_that_is_not_listening_is_refused() {
    assert_fails(
        run(echoing(1).listen(bound_socket().0.into())),
        ErrorKind::InvalidInput,
        &["not listening"],
    );
}

#[test]
fn the_unspecified_ipv6_address_serves_both_families() {
    run(async {
        let server = echoing(1).bind("[::]:0").await.unwrap();
        let port = server.local_addr().port();
        assert_echoes(&mut connect((Ipv6Addr::LOCALHOST, port).into()).await).await;
        assert_echoes(&mut connect((Ipv4Addr::LOCALHOST, port).into()).await).await;
        server.close().await;
    });
}

#[test]
fn a_listener_option_comes_before_bind_and_after_the_defaults() {
    run(async {
        let mapped = "[::ffff:127.0.0.1]:0";
        echoing(1).bind(mapped).await.unwrap().close().await;
        let only_v6 = echoing(1).listener_option(|socket| socket.set_only_v6(true));
        assert_fails(
            only_v6.bind(mapped).await,
            ErrorKind::InvalidInput,
            &[mapped],
        );
    });
}

#[test]
fn reuse_port_gives_each_worker_a_listener_and_the_boss_none() {
    run(async {
        let (boss, workers) = (group("boss", 1), group("worker", 3));
        let server = ServerBootstrap::new(&boss, &workers)
            .reuse_port(true)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        assert!(
            workers
                .loops()
                .iter()
                .all(|each| each.metrics().channels == 1)
        );
        let mut served = [false; 3];
        while served != [true; 3] {
            served[visit(server.local_addr()).await.1] = true;
        }
        assert_eq!(boss.state(), State::NotStarted);
        assert!(server.shutdown_gracefully().await.is_clean());
        assert_eq!(workers.metrics().channels, 0);
    });
}

#[test]
fn reuse_port_says_what_it_does_not_work_with() {
    run(async {
        let per_channel =
            ServerBootstrap::new(&group("boss", 1), &ThreadPerChannelGroup::new(1).unwrap());
        let per_channel = per_channel
            .reuse_port(true)
            .child_handler(echo::<TcpChannel>);
        assert_fails(
            per_channel.bind(ANY_PORT).await,
            ErrorKind::InvalidInput,
            &["reuse_port", "thread-per-channel"],
        );
        let bound = net::TcpListener::bind(ANY_PORT).unwrap();
        assert_fails(
            echoing(1).reuse_port(true).listen(bound).await,
            ErrorKind::InvalidInput,
            &["reuse_port", "already bound"],
        );
    });
}
