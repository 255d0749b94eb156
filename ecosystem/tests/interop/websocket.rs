//! Our WebSocket beside tungstenite's, over TLS, and as an upgrade from an HTTP route.

use std::io;

use async_tungstenite::tungstenite::Message as Theirs;
use async_tungstenite::tungstenite::protocol::{Role, frame::coding::CloseCode};
use async_tungstenite::{WebSocketStream, accept_async, client_async};
use axum::extract::Request;
use axum::routing::any;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, StreamExt};
use hyper::client::conn::http2::SendRequest;
use hyper::upgrade::Upgraded;
use loopgroup::interop::hyper1::{Io, serve};
use loopgroup::net::{CloseReason, TcpChannel};
use loopgroup::pipeline::Context;
use loopgroup::task::spawn_local;
use loopgroup::websocket::{Message, WebSocket};
use loopgroup::{Server, ServerBootstrap};

use crate::fixtures::*;
use crate::support::{eventually, run};

async fn reply(message: Message, ctx: &Context<Message>) -> io::Result<()> {
    match message.as_text() {
        Some("fail") => Err(io::Error::other("out of cheese")),
        Some("panic") => panic!("as asked"),
        Some("flood") => loop {
            ctx.write(vec![0; 100_000]).await?;
        },
        Some("hang") => ctx.write(message).await.and(std::future::pending().await),
        _ => ctx.write(message).await,
    }
}

fn echo_app() -> axum::Router {
    let echo = async |request: Request| {
        WebSocket::new().upgrade(request, async |pipeline| pipeline.run(reply).await)
    };
    hello().route("/ws", any(echo))
}

async fn http1_websocket(server: &Server) -> WebSocketStream<TcpChannel> {
    let channel = dial(server.local_addr(), b"").await;
    client_async("ws://test/ws", channel).await.unwrap().0
}

async fn http2_websocket(sender: &mut SendRequest<String>) -> WebSocketStream<Io<Upgraded>> {
    // The server's settings have come by then.
    sender.send_request(request("/")).await.unwrap();
    let connect = hyper::Request::connect("http://test/ws")
        .extension(hyper::ext::Protocol::from_static("websocket"))
        .header("sec-websocket-version", "13");
    let response = sender.send_request(connect.body(String::new()).unwrap());
    let stream = hyper::upgrade::on(response.await.unwrap()).await.unwrap();
    WebSocketStream::from_raw_socket(Io::new(stream), Role::Client, None).await
}

/// The server echoes, counts the connection, and closes it with 1001 in a drain.
async fn assert_is_served(
    mut client: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    server: &Server,
) {
    for message in [Theirs::text("hello"), Theirs::binary(pattern(200_000))] {
        client.send(message.clone()).await.unwrap();
        assert!(client.next().await.unwrap().unwrap() == message);
    }
    assert_eq!(server.metrics().open, 1);
    let drain = server.shutdown_gracefully();
    let Some(Ok(Theirs::Close(Some(close)))) = client.next().await else {
        panic!("no Close came")
    };
    assert_eq!(close.code, CloseCode::Away);
    assert!(client.next().await.is_none());
    drop(client);
    assert!(drain.await.is_clean());
    assert_eq!(
        (
            server.metrics().open,
            server.metrics().closes(CloseReason::Shutdown)
        ),
        (0, 1)
    );
}

#[test]
fn a_websocket_is_served_over_tls() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let tls = identity.acceptor();
        let server = listen(&group, async move |channel| {
            let pipeline = WebSocket::new().accept(tls.accept(channel).await?).await?;
            pipeline
                .run(async |message, ctx| ctx.write(message).await)
                .await
        })
        .await;
        let stream = identity
            .connector()
            .connect("localhost", dial(server.local_addr(), b"").await)
            .await;
        assert_is_served(
            client_async("wss://test/", stream.unwrap())
                .await
                .unwrap()
                .0,
            &server,
        )
        .await;
    });
}

#[test]
fn a_route_hands_an_http1_connection_over_with_what_came_behind_the_request() {
    run(async {
        let group = patient_group(1);
        let server = serve_app(&group, echo_app()).await;
        let upgrade = b"GET /ws HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n\
            sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n\x81\x85\0\0\0\0early";
        let opening = [GET, b"GET /ws HTTP/1.1\r\n\r\n", upgrade].concat();
        let mut channel = dial(server.local_addr(), &opening).await;
        let answers = read_through(&mut channel, "early").await;
        assert!(
            ["200 OK", "426 ", "101 "]
                .map(|status| answers.find(status).unwrap())
                .is_sorted()
        );
        assert_is_served(
            WebSocketStream::from_raw_socket(channel, Role::Client, None).await,
            &server,
        )
        .await;
    });
}

#[test]
fn a_route_opens_a_websocket_over_http2() {
    run(async {
        let group = patient_group(1);
        let server = serve_app(&group, echo_app()).await;
        let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
        assert_is_served(http2_websocket(&mut sender).await, &server).await;
    });
}

#[test]
fn our_client_talks_to_tungstenite() {
    run(async {
        let (near, far) = pair().await;
        let server = spawn_local(async {
            let mut socket = accept_async(far).await.unwrap();
            socket.send(Theirs::binary(pattern(70_000))).await.unwrap();
            socket.map(Result::unwrap).collect::<Vec<_>>().await
        });
        let (client, _) = WebSocket::new().connect("ws://test/", near).await.unwrap();
        let reply = async |message, ctx: &Context<Message>| ctx.write_and_close(message);
        client.run(reply).await.unwrap();
        assert!(
            matches!(&server.await.unwrap()[..], [data, Theirs::Close(Some(_))] if *data == Theirs::binary(pattern(70_000)))
        );
    });
}

#[test]
fn an_upgraded_connection_keeps_its_place_and_is_counted_once_however_it_ends() {
    run(async {
        let (group, app) = (patient_group(1), echo_app());
        let bootstrap = ServerBootstrap::new(&group, &group).max_connections_per_ip(1);
        let bootstrap = bootstrap.child_handler(async |it: TcpChannel| serve(it, app).await);
        let server = bootstrap.bind("127.0.0.1:0").await.unwrap();
        for (last, reason) in [
            (Theirs::Close(None), CloseReason::PeerClosed),
            (Theirs::text("fail"), CloseReason::Failed),
            (Theirs::text("panic"), CloseReason::Panicked),
        ] {
            let mut client = http1_websocket(&server).await;
            // The second client's reset may come before its connect has returned.
            let second = async {
                let mut second = TcpChannel::connect(server.local_addr()).await?;
                second.read(&mut [0]).await
            };
            let refusal = second.await.unwrap_err();
            assert_eq!(refusal.kind(), io::ErrorKind::ConnectionReset);
            client.send(last).await.unwrap();
            while let Some(Ok(_)) = client.next().await {}
            drop(client);
            eventually("it has closed", || server.metrics().open == 0);
            assert_eq!(server.metrics().closes(reason), 1, "{reason}");
        }
        assert_eq!(server.metrics().over_ip_limit, 3);
    });
}

#[test]
#[cfg(feature = "sim")]
fn a_servers_drain_hurries_or_cuts_an_upgraded_connection_and_reports_it() {
    for (command, reason) in [("flood", CloseReason::Stalled), ("hang", CloseReason::Cut)] {
        let drain = async move || {
            let group = patient_group(1);
            let server = serve_app(&group, echo_app()).await;
            let mut client = http1_websocket(&server).await;
            client.send(Theirs::text(command)).await.unwrap();
            client.next().await.unwrap().unwrap();
            let report = server.shutdown_within(crate::support::secs(10)).await;
            let metrics = server.metrics();
            assert_eq!(
                (metrics.open, metrics.closes(reason)),
                (0, 1),
                "{metrics:?}"
            );
            assert!(!report.is_clean(), "{command}");
        };
        let mut sim = loopgroup::sim::Simulation::new(0);
        sim.set_blocking_limit(crate::support::PATIENCE);
        sim.add_host("host", move || loopgroup::block_on(drain()));
        sim.run_until_exit("host").unwrap();
    }
}

#[test]
fn a_close_over_http2_is_answered_and_leaves_the_connection_open() {
    run(async {
        let group = patient_group(1);
        let server = serve_app(&group, echo_app()).await;
        let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
        for _ in 0..2 {
            let mut client = http2_websocket(&mut sender).await;
            client.send(Theirs::Close(None)).await.unwrap();
            assert_eq!(client.next().await.unwrap().unwrap(), Theirs::Close(None));
        }
        assert_eq!(server.metrics().open, 1);
    });
}
