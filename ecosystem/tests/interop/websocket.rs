//! Our WebSocket beside tungstenite's, over TLS, and as an upgrade from an HTTP route.

use async_tungstenite::tungstenite::Message as Theirs;
use async_tungstenite::tungstenite::protocol::{Role, frame::coding::CloseCode};
use async_tungstenite::{WebSocketStream, accept_async, client_async};
use axum::extract::Request;
use axum::routing::any;
use futures::{AsyncRead, AsyncWrite, StreamExt};
use loopgroup::interop::hyper1::{Io, serve};
use loopgroup::net::CloseReason;
use loopgroup::pipeline::Context;
use loopgroup::task::spawn_local;
use loopgroup::websocket::{Message, WebSocket};
use loopgroup::{EventLoopGroup, Server};

use crate::fixtures::*;
use crate::support::run;

async fn echo_route(group: &EventLoopGroup) -> Server {
    let echo = async |request: Request| {
        WebSocket::new().upgrade(request, async |pipeline| {
            pipeline
                .run(async |message, ctx| ctx.write(message).await)
                .await
        })
    };
    let app = hello().route("/ws", any(echo));
    listen(group, async |channel| serve(channel, app).await).await
}

/// The server echoes, counts the connection, and closes it with 1001 in a drain.
async fn assert_is_served(
    mut client: WebSocketStream<impl AsyncRead + AsyncWrite + Unpin>,
    server: &Server,
) {
    for message in [Theirs::text("hello"), Theirs::binary(payload(200_000))] {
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
        let (group, identity) = (patient_group(), Identity::new());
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
        let group = patient_group();
        let server = echo_route(&group).await;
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
        let group = patient_group();
        let server = echo_route(&group).await;
        let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
        // The server's settings have come by then.
        sender.send_request(request("/")).await.unwrap();
        let connect = hyper::Request::connect("http://test/ws")
            .extension(hyper::ext::Protocol::from_static("websocket"))
            .header("sec-websocket-version", "13");
        let response = sender
            .send_request(connect.body(String::new()).unwrap())
            .await
            .unwrap();
        let stream = Io::new(hyper::upgrade::on(response).await.unwrap());
        assert_is_served(
            WebSocketStream::from_raw_socket(stream, Role::Client, None).await,
            &server,
        )
        .await;
    });
}

#[test]
fn our_client_talks_to_tungstenite() {
    run(async {
        let (near, far) = pair().await;
        let server = spawn_local(async {
            let mut socket = accept_async(far).await.unwrap();
            socket.send(Theirs::binary(payload(70_000))).await.unwrap();
            socket.map(Result::unwrap).collect::<Vec<_>>().await
        });
        let (client, _) = WebSocket::new().connect("ws://test/", near).await.unwrap();
        let reply = async |message, ctx: &Context<Message>| ctx.write_and_close(message);
        client.run(reply).await.unwrap();
        assert!(
            matches!(&server.await.unwrap()[..], [data, Theirs::Close(Some(_))] if *data == Theirs::binary(payload(70_000)))
        );
    });
}
