//! Keeping connections clear of work that holds up a loop.

use std::io;
use std::sync::mpsc;

use futures::AsyncWriteExt;
use loopgroup::chooser::LeastLoadedChooser;
use loopgroup::codec::LinesCodec;
use loopgroup::net::{CloseReason, TcpChannel};
use loopgroup::pipeline::Pipeline;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap, time};

use crate::fixtures::*;
use crate::support::{ms, run};

#[test]
fn new_connections_pass_over_a_stuck_loop_and_a_dead_one_and_come_back_later() {
    let builder = || {
        let builder = EventLoopGroup::builder().size(3);
        builder.on_thread_start(|it| assert_ne!(it.index(), 0))
    };
    for workers in [builder(), builder().chooser(LeastLoadedChooser::new)] {
        run(async {
            let workers = workers.build().unwrap();
            workers.loops()[0].submit(|| ()).await.unwrap_err();
            let bootstrap = ServerBootstrap::new(&group("boss", 1), &workers);
            let bootstrap = bootstrap.child_handler(introduce::<TcpChannel>);
            let addr = bootstrap.bind(ANY_PORT).await.unwrap().local_addr();
            let held = block(&workers.loops()[1]).await;
            // A loop counts as stuck after 25 ms, and no event tells of that.
            time::sleep(ms(30)).await;
            // The last loop has not started, so not even a busy machine can make it look stuck.
            assert!((0..9).all(|_| workers.reserve().event_loop().index() == 2));
            let (_client, index) = visit(addr).await;
            assert_eq!(index, 2);
            drop(held);
            while visit(addr).await.1 != 1 {}
            workers.shutdown_now();
        });
    }
}

/// Answers each line with what `work` makes of it on `heavy`.
async fn serve(
    workers: &EventLoopGroup,
    heavy: &EventLoopGroup,
    work: impl FnOnce(String) -> io::Result<String> + Clone + Send + 'static,
) -> Server {
    let heavy = heavy.clone();
    let handler = async move |channel: TcpChannel| {
        let lines = Pipeline::new(channel).codec(LinesCodec::new(64));
        let results = lines.offload(&heavy, work);
        results.run(async |line, ctx| ctx.write(line).await).await
    };
    let bootstrap = ServerBootstrap::new(workers, workers).child_handler(handler);
    bootstrap.bind(ANY_PORT).await.unwrap()
}

async fn send(server: &Server, lines: &str) -> TcpChannel {
    let mut client = connect(server.local_addr()).await;
    client.write_all(lines.as_bytes()).await.unwrap();
    client
}

#[test]
fn offloaded_work_holds_up_no_other_connection_keeps_its_order_and_is_drained() {
    run(async {
        let (workers, heavy) = (group("worker", 1), group("heavy", 2));
        let (begin, begun) = async_channel::unbounded();
        let work = move |line: String| {
            if line == "slow" {
                let (release, released) = mpsc::channel::<()>();
                begin.try_send(release).unwrap();
                let _ = released.recv();
            }
            assert!(this_loop().name().starts_with("heavy"));
            Ok(line.to_uppercase())
        };
        let server = serve(&workers, &heavy, work).await;
        let mut slow = send(&server, "slow\na\nb\n").await;
        let held = begun.recv().await.unwrap();
        let mut quick = send(&server, "c\n").await;
        assert_reads(&mut quick, b"C\n").await;
        drop(held);
        assert_reads(&mut slow, b"SLOW\nA\nB\n").await;

        slow.write_all(b"slow\n").await.unwrap();
        let held = begun.recv().await.unwrap();
        let shutdown = workers.shutdown_gracefully();
        assert_eq!(rest(quick).await, b"");
        drop(held);
        assert_eq!(rest(slow).await, b"SLOW\n");
        assert!(shutdown.await.is_clean());
    });
}

#[test]
fn an_error_a_panic_or_a_stopped_group_costs_one_connection() {
    run(async {
        let (workers, heavy) = (group("worker", 1), group("heavy", 1));
        let work = |line: String| match &*line {
            "error" => Err(io::Error::other("as asked")),
            "panic" => panic!("as asked"),
            _ => Ok(line),
        };
        let server = serve(&workers, &heavy, work).await;
        assert_eq!(rest(send(&server, "error\n").await).await, b"");
        assert_eq!(rest(send(&server, "panic\n").await).await, b"");
        assert_reads(&mut send(&server, "fine\n").await, b"fine\n").await;
        heavy.shutdown_now().await;
        assert_eq!(rest(send(&server, "fine\n").await).await, b"");
        server.shutdown_gracefully().await;
        assert_eq!(server.metrics().closes(CloseReason::Failed), 3);
        assert_eq!(workers.metrics().panics, 0);
    });
}
