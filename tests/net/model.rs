//! The threading model, seen from a server's clients.

use std::collections::HashSet;
use std::rc::Rc;
use std::time::Duration;
use std::{process, thread};

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::chooser::LeastLoadedChooser;
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, ServerBootstrap, State, task, time};

use crate::fixtures::*;
use crate::support::{isolated, run, set_descriptor_limit, thread_names};

#[test]
fn a_channel_stays_on_one_worker_thread_and_its_future_need_not_be_send() {
    async fn name_the_thread(mut channel: TcpChannel) -> std::io::Result<()> {
        let first = Rc::new(thread::current());
        while channel.read(&mut [0]).await? > 0 {
            time::sleep(Duration::from_micros(10)).await;
            task::yield_now().await;
            assert!(thread::current().id() == first.id() && channel.event_loop().in_event_loop());
            channel.write_all(first.name().unwrap().as_bytes()).await?;
        }
        Ok(())
    }

    run(async {
        let server = bootstrap(3)
            .child_handler(name_the_thread)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let mut clients = Vec::new();
        for _ in 0..6 {
            clients.push(connect(server.local_addr()).await);
        }
        for _ in 0..20 {
            for (number, client) in clients.iter_mut().enumerate() {
                client.write_all(b"?").await.unwrap();
                assert_reads(client, format!("worker-{}", number % 3).as_bytes()).await;
            }
        }
        server.close().await;
    });
}

#[test]
fn connections_go_round_the_workers_in_order() {
    for size in [1, 3, 4] {
        run(async {
            let server = bootstrap(size)
                .child_handler(introduce::<TcpChannel>)
                .bind(ANY_PORT)
                .await
                .unwrap();
            for number in 0..3 * size {
                assert_eq!(visit(server.local_addr()).await.1, number % size);
            }
            server.close().await;
        });
    }
}

#[test]
fn connections_alternate_though_each_handler_spawns_on_the_group() {
    run(async {
        let workers = group("worker", 2);
        let server = ServerBootstrap::new(&group("boss", 1), &workers)
            .child_handler(async move |channel: TcpChannel| {
                workers.spawn(async {}).await?;
                introduce(channel).await
            })
            .bind(ANY_PORT)
            .await
            .unwrap();
        for number in 0..10 {
            assert_eq!(visit(server.local_addr()).await.1, number % 2);
        }
        server.close().await;
    });
}

#[test]
fn the_boss_runs_no_part_of_a_handler_and_holds_no_connection() {
    run(async {
        let (boss, workers) = (group("boss", 1), group("worker", 2));
        let on_a_worker = || assert!(this_loop().name().starts_with("worker"));
        let server = ServerBootstrap::new(&boss, &workers)
            .child_option(move |_| {
                on_a_worker();
                Ok(())
            })
            .child_handler(move |channel: TcpChannel| {
                on_a_worker();
                introduce(channel)
            })
            .bind(ANY_PORT)
            .await
            .unwrap();
        let spawned = boss.metrics().tasks_spawned;
        let mut clients = Vec::new();
        for _ in 0..8 {
            clients.push(visit(server.local_addr()).await);
        }
        assert_eq!(
            (boss.metrics().channels, workers.metrics().channels),
            (1, 8)
        );
        assert_eq!(boss.metrics().tasks_spawned, spawned);
        assert_eq!(
            boss.metrics().off_loop_polls + workers.metrics().off_loop_polls,
            0
        );
        server.close().await;
    });
}

#[test]
fn one_loop_can_be_boss_and_worker() {
    run(async {
        let both = group("both", 1);
        let server = ServerBootstrap::new(&both, &both)
            .child_handler(echo::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        assert_echoes(&mut connect(server.local_addr()).await).await;
        assert!(both.shutdown_gracefully().await.is_clean());
        server.closed().await;
    });
}

#[test]
fn each_port_has_one_boss_loop() {
    run(async {
        let boss = group("boss", 3);
        let bootstrap =
            ServerBootstrap::new(&boss, &group("worker", 3)).child_handler(introduce::<TcpChannel>);
        let servers = [
            bootstrap.bind(ANY_PORT).await.unwrap(),
            bootstrap.bind(ANY_PORT).await.unwrap(),
        ];
        for number in 0..6 {
            assert_eq!(visit(servers[number % 2].local_addr()).await.1, number % 3);
        }
        let listeners: Vec<_> = boss
            .loops()
            .iter()
            .map(|each| each.metrics().channels)
            .collect();
        assert_eq!(listeners, [1, 1, 0]);
        assert_eq!(boss.loops()[2].state(), State::NotStarted);
        boss.shutdown_gracefully().await;
    });
}

#[test]
fn the_least_loaded_chooser_evens_out_every_fourth_connection_staying() {
    run(async {
        let workers = EventLoopGroup::builder()
            .size(4)
            .chooser(LeastLoadedChooser::new)
            .build()
            .unwrap();
        let server = ServerBootstrap::new(&group("boss", 1), &workers)
            .child_handler(introduce::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let mut staying = Vec::new();
        for number in 0..80 {
            let (mut client, _) = visit(server.local_addr()).await;
            if number % 4 == 0 {
                staying.push(client);
            } else {
                client.close().await.unwrap();
                rest(client).await;
            }
        }
        let counts: Vec<_> = workers
            .loops()
            .iter()
            .map(|each| each.metrics().channels)
            .collect();
        assert_eq!(counts, [5; 4]);
        server.close().await;
    });
}

#[test]
fn a_thousand_loops_serve_a_connection_each() {
    isolated(&[], || {
        set_descriptor_limit(8000);
        run(async {
            let workers = group("worker", 1000);
            let server = ServerBootstrap::new(&group("boss", 1), &workers)
                .child_handler(introduce::<TcpChannel>)
                .bind(ANY_PORT)
                .await
                .unwrap();
            let mut clients = Vec::new();
            for _ in 0..1000 {
                clients.push(connect(server.local_addr()).await);
            }
            let mut loops = HashSet::new();
            for client in &mut clients {
                loops.insert(introduction(client).await);
                assert_echoes(client).await;
            }
            let threads = thread_names(process::id())
                .iter()
                .filter(|name| name.starts_with("worker-"))
                .count();
            assert_eq!((loops.len(), threads), (1000, 1000));
            drop(clients);
            assert!(workers.shutdown_gracefully().await.is_clean());
            workers.terminated().await.unwrap();
        });
    });
}
