//! What needs tokio's runtime, and the way round each that the docs give.

use std::convert::Infallible;
use std::panic::AssertUnwindSafe;
use std::time::Duration;

use async_compat::CompatExt;
use async_tungstenite::WebSocketStream;
use async_tungstenite::tungstenite::handshake::server::create_response_with_body;
use async_tungstenite::tungstenite::{Message, protocol::Role};
use axum::body::Body;
use axum::extract::{ConnectInfo, Request};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Extension, Router};
use futures::{AsyncWriteExt, FutureExt, Stream, StreamExt, stream};
use http_body_util::BodyExt;
use loopgroup::interop::hyper1::{Io, serve};
use loopgroup::task::spawn_local;
use loopgroup::time;
use tower::{Layer, ServiceExt};

use crate::fixtures::*;
use crate::reactors::{assert_no_other_reactor, other_reactors};
use crate::support::{eventually, isolated, run};

async fn assert_needs_tokio<T>(future: impl Future<Output = T>) {
    let panic = AssertUnwindSafe(future)
        .catch_unwind()
        .await
        .err()
        .expect("it ran without tokio");
    let message = panic.downcast_ref::<String>().unwrap();
    assert!(message.contains("Tokio 1.x runtime"), "{message}");
}

#[test]
fn connect_info_comes_from_a_layer_instead_of_axums_serve() {
    run(async {
        // `axum::serve` is given one of these.
        assert_needs_tokio(tokio::net::TcpListener::bind("127.0.0.1:0")).await;

        let (mut client, channel) = pair().await;
        let peer = async |ConnectInfo(peer): ConnectInfo<std::net::SocketAddr>| format!("{peer}!");
        let app = Router::new().route("/", get(peer));
        let app = Extension(ConnectInfo(channel.peer_addr())).layer(app);
        spawn_local(serve(channel, app));
        client.write_all(GET).await.unwrap();
        let expected = format!("\r\n{}!", client.local_addr().unwrap());
        assert!(read_through(&mut client, "!").await.ends_with(&expected));
    });
}

async fn websocket(mut request: Request) -> Result<Response, StatusCode> {
    let response =
        create_response_with_body(&request, Body::empty).map_err(|_| StatusCode::BAD_REQUEST)?;
    let upgrade = hyper::upgrade::on(&mut request);
    let mut shutting_down = loopgroup::shutting_down();
    spawn_local(async move {
        let Ok(upgraded) = upgrade.await else { return };
        let mut socket =
            WebSocketStream::from_raw_socket(Io::new(upgraded), Role::Server, None).await;
        while let Some(Some(Ok(message))) = shutting_down.race(socket.next()).await {
            let _ = socket.send(message).await;
        }
        let _ = socket.close(None).await;
    });
    Ok(response)
}

#[test]
fn a_websocket_route_upgrades_through_hyper() {
    run(async {
        let app = Router::new().route("/", get(websocket));
        assert_eq!(
            app.clone().oneshot(request("/")).await.unwrap().status(),
            400
        );
        let (client, channel) = pair().await;
        let served = spawn_local(serve(channel, app));
        let (mut socket, _) = async_tungstenite::client_async("ws://test/", client)
            .await
            .unwrap();
        socket.send("hello".into()).await.unwrap();
        assert_eq!(
            socket.next().await.unwrap().unwrap(),
            Message::text("hello")
        );
        drop(socket);
        served.await.unwrap().unwrap();
    });
}

fn kept_alive(
    events: impl Stream<Item = Event> + Unpin,
) -> impl Stream<Item = Result<Event, Infallible>> {
    let events = events.take_until(loopgroup::shutting_down());
    stream::unfold(events, async |mut events| {
        let next = time::timeout(Duration::from_secs(15), events.next()).await;
        Some((Ok(next.unwrap_or(Some(Event::DEFAULT_KEEP_ALIVE))?), events))
    })
}

#[test]
fn server_sent_events_are_kept_alive_by_a_timeout() {
    loopgroup::block_on(async {
        let silence = stream::pending::<Result<Event, Infallible>>();
        assert_needs_tokio(async { Sse::new(silence).keep_alive(KeepAlive::new()) }).await;

        time::pause();
        let late = time::sleep(Duration::from_secs(40)).map(|()| Event::default().data("news"));
        let body = Sse::new(kept_alive(late.into_stream()))
            .into_response()
            .into_body();
        assert_eq!(
            body.collect().await.unwrap().to_bytes(),
            ":\n\n:\n\ndata: news\n\n"
        );
    });
}

#[test]
fn server_sent_events_and_websockets_do_not_hold_up_a_drain() {
    run(async {
        let events = get(async || Sse::new(kept_alive(stream::pending())));
        let app = Router::new()
            .route("/", events)
            .route("/ws", get(websocket));
        let group = patient_group();
        let server = listen(&group, async |channel| serve(channel, app).await).await;
        let mut listener = dial(server.local_addr(), GET).await;
        read_through(&mut listener, "\r\n\r\n").await;
        let channel = dial(server.local_addr(), b"").await;
        let connected = async_tungstenite::client_async("ws://test/ws", channel).await;
        let (mut socket, _) = connected.unwrap();
        assert!(server.shutdown_gracefully().await.is_clean());
        assert_eq!(read_rest(listener).await, b"0\r\n\r\n");
        assert!(socket.next().await.unwrap().unwrap().is_close());
    });
}

async fn time_limit(request: Request, next: Next) -> Result<Response, StatusCode> {
    let limited = time::timeout(Duration::from_secs(10), next.run(request));
    limited.await.map_err(|_| StatusCode::GATEWAY_TIMEOUT)
}

#[test]
fn a_middleware_stands_in_for_towers_timeout() {
    loopgroup::block_on(async {
        assert_needs_tokio(tower::timeout::Timeout::new(hello(), NEVER).oneshot(request("/")))
            .await;

        time::pause();
        let app = hello()
            .route("/stuck", get(std::future::pending::<()>))
            .layer(middleware::from_fn(time_limit));
        assert_eq!(
            app.clone().oneshot(request("/")).await.unwrap().status(),
            200
        );
        assert_eq!(app.oneshot(request("/stuck")).await.unwrap().status(), 504);
    });
}

#[test]
fn reqwest_runs_under_async_compat_at_the_cost_of_a_thread() {
    isolated(&[], || {
        run(async {
            let group = patient_group();
            let server = listen(&group, async |channel| serve(channel, hello()).await).await;
            let fetch = async || {
                let client = reqwest::Client::builder().no_proxy().build()?;
                client
                    .get(format!("http://{}/", server.local_addr()))
                    .send()
                    .await?
                    .text()
                    .await
            };
            assert_needs_tokio(fetch()).await;
            assert_no_other_reactor(std::process::id());

            assert_eq!(fetch().compat().await.unwrap(), "hello");
            eventually("the thread has its name", || {
                other_reactors(std::process::id()).len() == 1
            });
        });
    });
}
