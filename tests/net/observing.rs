//! What dumps, stalls and metrics tell of connections.

use std::io;
use std::sync::mpsc;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, CloseReason, TcpChannel};
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, ServerBootstrap, time};

use crate::fixtures::*;
use crate::support::{NEVER, PATIENCE, ms, run};

fn serving(client: &TcpChannel) -> String {
    format!("with {}, open for ", client.local_addr().unwrap())
}

#[test]
fn a_dump_names_the_peer_and_the_server_of_each_connection_until_it_ends() {
    run(async {
        let workers = group("worker", 1);
        let bootstrap = ServerBootstrap::new(&group("boss", 1), &workers);
        let bootstrap = bootstrap.child_handler(introduce::<TcpChannel>);
        let mut clients = Vec::new();
        for _ in 0..2 {
            let addr = bootstrap.bind(ANY_PORT).await.unwrap().local_addr();
            clients.extend([visit(addr).await.0, visit(addr).await.0]);
        }
        while !clients.is_empty() {
            until(|| workers.metrics().tasks_live == clients.len() as u64).await;
            let dump = workers.dump().await;
            let tasks = dump.loops()[0].tasks();
            assert_eq!(tasks.len(), clients.len(), "{dump}");
            for client in &clients {
                let task = (tasks.iter()).find(|it| it.work().unwrap().contains(&serving(client)));
                let name = format!("connection on {}", client.peer_addr());
                assert_eq!(task.unwrap().name(), Some(&*name));
                assert!(dump.to_string().contains(&serving(client)), "{dump}");
            }
            clients.remove(0);
        }
        assert!(workers.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_stall_in_a_handlers_first_poll_names_its_peer() {
    run(async {
        let (report, stalls) = async_channel::unbounded();
        let workers = EventLoopGroup::builder().size(1).stall_threshold(ms(5));
        let workers = workers.on_stall(move |stall| _ = report.try_send(stall.to_string()));
        let (begin, begun) = async_channel::unbounded();
        let handler = async move |_channel: TcpChannel| {
            let (release, released) = mpsc::channel::<()>();
            begin.try_send(release).unwrap();
            let _ = released.recv_timeout(PATIENCE);
            Ok(())
        };
        let bootstrap = ServerBootstrap::new(&group("boss", 1), &workers.build().unwrap());
        let bootstrap = bootstrap.child_handler(handler);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let client = connect(server.local_addr()).await;
        let _held = begun.recv().await.unwrap();
        while !stalls.recv().await.unwrap().contains(&serving(&client)) {}
        server.close().await;
    });
}

#[test]
fn each_close_is_counted_once_by_its_reason_on_the_loop_and_the_server() {
    use CloseReason::*;

    async fn obey(mut channel: TcpChannel) -> io::Result<()> {
        let mut order = [0];
        channel.read_exact(&mut order).await?;
        channel.write_all(&order).await?;
        match REASONS[usize::from(order[0])] {
            Finished => Ok(()),
            Aborted => {
                channel.info().abort();
                Ok(())
            }
            Panicked => panic!("as asked"),
            Failed => Err(io::Error::other("as asked")),
            PeerClosed | PeerReset | Cut => echo(channel).await,
            reason => {
                let limit = |which| if reason == which { ms(1) } else { NEVER };
                let pipeline = Pipeline::new(channel).codec(LinesCodec::new(8));
                let pipeline = pipeline.idle_timeout(limit(Idle)).max_age(limit(MaxAge));
                pipeline.run(async |line, ctx| ctx.write(line).await).await
            }
        }
    }

    const REASONS: [CloseReason; 10] = [
        Finished, PeerClosed, MaxAge, Idle, PeerReset, Aborted, Panicked, Failed, Shutdown, Cut,
    ];

    run(async {
        let workers = group("worker", 1);
        let bootstrap = ServerBootstrap::new(&workers, &workers).child_handler(obey);
        for (order, reason) in REASONS.into_iter().enumerate() {
            let server = bootstrap.bind(ANY_PORT).await.unwrap();
            let mut client = connect(server.local_addr()).await;
            client.write_all(&[order as u8]).await.unwrap();
            let _ = client.read(&mut [0]).await;
            match reason {
                PeerClosed => client.close().await.unwrap(),
                PeerReset => client.info().abort(),
                Shutdown => drop(server.shutdown_gracefully()),
                Cut => drop(server.shutdown_within(ms(0))),
                _ => {}
            }
            let _ = client.read(&mut [0]).await;
            drop(client);
            until(|| server.metrics().open == 0).await;
            let expected = REASONS.map(|it| u64::from(it == reason));
            let counted = REASONS.map(|it| server.metrics().closes(it));
            assert_eq!(counted, expected, "{reason:?}");
            server.close().await;
        }
        workers.shutdown_gracefully().await;
        assert_eq!(REASONS.map(|it| workers.metrics().closes(it)), [1; 10]);
    });
}

#[test]
fn cpu_time_counts_computing_and_not_blocking_and_outlasts_the_loop() {
    run(async {
        let workers = group("worker", 1);
        let compute = || while this_loop().metrics().cpu_time < ms(5) {};
        workers.submit(compute).await.unwrap();
        let held = block(&workers.next()).await;
        time::sleep(ms(100)).await;
        drop(held);
        workers.shutdown_gracefully().await;
        let metrics = workers.metrics();
        assert!(metrics.cpu_time >= ms(5), "{metrics:?}");
        assert!(metrics.cpu_time + ms(50) < metrics.busy_time, "{metrics:?}");
    });
}

#[test]
fn a_stall_in_a_handlers_first_lines_is_not_blamed_on_the_listener_of_the_same_loop() {
    run(async {
        let (report, stalls) = async_channel::unbounded();
        let both = EventLoopGroup::builder().size(1).stall_threshold(ms(5));
        let both = both.on_stall(move |stall| _ = report.try_send(stall.to_string()));
        let (both, (begin, begun)) = (both.build().unwrap(), async_channel::unbounded());
        let handler = move |_channel: TcpChannel| {
            let (release, released) = mpsc::channel::<()>();
            begin.try_send(release).unwrap();
            let _ = released.recv_timeout(PATIENCE);
            async { Ok(()) }
        };
        let bootstrap = ServerBootstrap::new(&both, &both).child_handler(handler);
        let server = bootstrap.bind(ANY_PORT).await.unwrap();
        let _client = connect(server.local_addr()).await;
        let _held = begun.recv().await.unwrap();
        while !stalls.recv().await.unwrap().contains("connection on") {}
    });
}
