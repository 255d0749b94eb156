//! Routes that run on another group.

use std::sync::mpsc;

use axum::Router;
use axum::routing::{MethodRouter, any, get};
use futures::AsyncWriteExt;
use futures::channel::oneshot;
use loopgroup::interop::hyper1::OffloadLayer;
use loopgroup::net::Channel;
use loopgroup::{EventLoop, EventLoopGroup, Server};

use crate::fixtures::*;
use crate::support::run;

const GET_HEAVY: &[u8] = b"GET /heavy HTTP/1.1\r\nhost: test\r\n\r\n";

async fn serve(workers: &EventLoopGroup, heavy: &EventLoopGroup, route: MethodRouter) -> Server {
    let app: Router = hello().route("/heavy", route.layer(OffloadLayer::new(heavy)));
    serve_app(workers, app).await
}

#[test]
fn a_route_that_blocks_holds_up_no_other_goes_to_the_freest_loop_and_is_drained() {
    run(async {
        let (workers, (begin, begun)) = (patient_group(1), async_channel::unbounded());
        let blocks = async move || {
            let (release, released) = mpsc::channel::<()>();
            begin.try_send(release).unwrap();
            let _ = released.recv();
            EventLoop::current().unwrap().name().to_owned()
        };
        // Only the layer has the group from here on.
        let server = serve(&workers, &named_group("heavy", 2), get(blocks)).await;
        let mut waiting = Vec::new();
        for name in ["heavy-0", "heavy-1"] {
            let client = dial(server.local_addr(), GET_HEAVY).await;
            waiting.push((client, begun.recv().await.unwrap(), name));
        }
        read_through(&mut dial(server.local_addr(), GET).await, "hello").await;
        let shutdown = workers.shutdown_gracefully();
        server.closed().await;
        for (mut client, held, name) in waiting {
            drop(held);
            read_through(&mut client, name).await;
        }
        assert!(shutdown.await.is_clean());
    });
}

#[test]
fn the_requests_body_can_be_read_on_the_other_group() {
    run(async {
        let shout = any(async |body: String| body.to_uppercase());
        let server = serve(&patient_group(1), &named_group("heavy", 1), shout).await;
        let head = b"PUT /heavy HTTP/1.1\r\nhost: test\r\ncontent-length: 4\r\nexpect: 100-continue\r\n\r\n";
        let mut client = dial(server.local_addr(), head).await;
        read_through(&mut client, "Continue\r\n\r\n").await;
        client.write_all(b"body").await.unwrap();
        read_through(&mut client, "BODY").await;
        server.close().await;
    });
}

#[test]
fn a_request_is_dropped_there_when_its_client_leaves() {
    run(async {
        let (begin, begun) = async_channel::unbounded();
        let waits = async move || {
            let (_alive, dropped) = oneshot::channel::<()>();
            begin.try_send(dropped).unwrap();
            std::future::pending::<()>().await
        };
        let server = serve(&patient_group(1), &named_group("heavy", 1), get(waits)).await;
        let client = dial(server.local_addr(), GET_HEAVY).await;
        let dropped = begun.recv().await.unwrap();
        client.info().abort();
        drop(client);
        dropped.await.unwrap_err();
        server.close().await;
    });
}

#[test]
fn a_panic_or_a_stopped_group_costs_one_connection() {
    async fn panics() {
        panic!("as asked");
    }

    run(async {
        let heavy = named_group("heavy", 1);
        let server = serve(&patient_group(1), &heavy, get(panics)).await;
        for _ in 0..2 {
            let client = dial(server.local_addr(), GET_HEAVY).await;
            assert_eq!(read_rest(client).await, b"");
            read_through(&mut dial(server.local_addr(), GET).await, "hello").await;
            heavy.shutdown_now().await;
        }
        server.close().await;
    });
}
