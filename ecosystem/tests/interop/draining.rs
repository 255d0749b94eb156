//! Which of hyper's tasks one server's drain covers.

use std::convert::Infallible;
use std::io::{self, ErrorKind};

use axum::Router;
use axum::body::Body;
use axum::routing::get;
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::interop::hyper1::{Connector, Io, client_builder, serve};
use loopgroup::task::spawn_local;

use crate::fixtures::*;
use crate::support::run;

/// A body that ends when its task hears of a shutdown.
fn until_shutdown() -> Router {
    let last_word = || loopgroup::shutting_down().map(|()| io::Result::Ok("bye"));
    Router::new().route(
        "/",
        get(move || async move { Body::from_stream(last_word().into_stream()) }),
    )
}

#[test]
fn http2_streams_hear_of_their_own_servers_drain() {
    run(async {
        let group = patient_group(1);
        let start = async || {
            let server = listen(&group, async |channel| {
                serve(channel, until_shutdown()).await
            })
            .await;
            let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
            let response = sender.send_request(request("/")).await.unwrap();
            (server, spawn_local(text(response)))
        };
        let ((first, first_body), (second, second_body)) = (start().await, start().await);
        assert!(first.shutdown_gracefully().await.is_clean());
        assert_eq!(first_body.await.unwrap(), "bye");
        assert!(!second_body.is_finished());
        assert!(second.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_drain_that_times_out_drops_http2_streams_and_reports_their_connection_once() {
    run(async {
        let (begun, has_begun) = async_channel::unbounded();
        let stuck = get(move || {
            let (alive, is_alive) = async_channel::bounded::<()>(1);
            begun.try_send(is_alive).unwrap();
            std::future::pending::<()>().map(move |()| drop(alive))
        });
        let (group, app) = (patient_group(1), Router::new().route("/", stuck));
        let server = serve_app(&group, app).await;
        let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
        let _responses = ["/"; 2].map(|path| sender.send_request(request(path)));
        let streams = [has_begun.recv().await, has_begun.recv().await];
        let report = server.shutdown_within(SOON).await;
        assert_eq!(report.cut_tasks().count(), 1, "{report}");
        assert!(streams.into_iter().all(|it| it.unwrap().is_closed()));
    });
}

#[test]
fn a_drain_that_times_out_closes_an_upgraded_stream_whatever_its_task_does() {
    for is_reading in [true, false] {
        run(async {
            let (hand_over, upgrades) = async_channel::bounded(1);
            let upgrade = service_fn(move |request: Request<Incoming>| {
                hand_over.try_send(hyper::upgrade::on(request)).unwrap();
                async { Response::builder().status(101).body(String::new()) }
            });
            let group = patient_group(1);
            let server = listen(&group, async |channel| serve(channel, upgrade).await).await;
            let mut client = dial(server.local_addr(), UPGRADE).await;
            read_through(&mut client, "\r\n\r\n").await;
            let mut upgraded = Io::new(upgrades.recv().await.unwrap().await.unwrap());

            let drain = server.shutdown_within(SOON);
            if is_reading {
                let error = upgraded.read(&mut [0]).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::ConnectionAborted);
            }
            assert_eq!(drain.await.cut_tasks().count(), 1);
            assert_eq!(read_rest(client).await, b"");
            let error = upgraded.write(b"late").await.unwrap_err();
            assert!(error.to_string().contains("shutdown timeout"), "{error}");
        });
    }
}

#[test]
fn a_client_that_a_handler_uses_is_no_part_of_the_handlers_server() {
    for client_speaks_http2 in [false, true] {
        run(async {
            let group = patient_group(1);
            let backend = serve_app(&group, hello()).await;
            let url: hyper::Uri = format!("http://{}/", backend.local_addr()).parse().unwrap();
            let client = client_builder()
                .http2_only(client_speaks_http2)
                .build::<_, String>(Connector::new());
            let fetch = move || client.get(url.clone()).map(Result::unwrap);
            let forward = fetch.clone();
            let forward = service_fn(move |_| forward().map(Ok::<_, Infallible>));
            let proxy = listen(&group, async |channel| serve(channel, forward).await).await;

            let mut sender = http2_client(dial(proxy.local_addr(), b"").await).await;
            let response = sender.send_request(request("/")).await.unwrap();
            assert_eq!(text(response).await, "hello");
            assert!(proxy.shutdown_gracefully().await.is_clean());
            assert_eq!(text(fetch().await).await, "hello");
            assert_eq!(backend.metrics().accepted, 1);
        });
    }
}
