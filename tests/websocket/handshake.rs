//! Opening a WebSocket, on either side.

use std::io::ErrorKind;

use loopgroup::net::{TcpChannel, TcpListener};
use loopgroup::pipeline::TestChannel;
use loopgroup::task::spawn_local;
use loopgroup::websocket::http::{Response, StatusCode};
use loopgroup::websocket::{Handshake, Message, WebSocket};

use crate::fixtures::*;
use crate::support::{pattern, run, secs};

fn answer(settings: WebSocket, request: impl AsRef<[u8]>) -> String {
    let mut channel = server(settings);
    channel.push(request);
    String::from_utf8_lossy(&channel.take()).into()
}

#[test]
fn a_request_is_accepted_as_browsers_write_it_with_a_frame_in_the_same_packet() {
    let request = request("sec-websocket-PROTOCOL: soap, v1\r\nSec-WebSocket-Protocol: v2\r\n")
        .replace("Connection: Upgrade", "CONNECTION: keep-alive, Upgrade")
        .replace("websocket\r", "WebSocket\r");
    let answer = answer(
        WebSocket::new().protocols(["v3", "v2", "v1"]),
        [request.into_bytes(), frame(FIN | TEXT, "hi")].concat(),
    );
    for part in [
        "101 Switching",
        "accept: s3pPLMBiTxaQ9kYGzzhZRbK+xOo=\r\n",
        "protocol: v2\r\n",
    ] {
        assert!(answer.contains(part), "{answer}");
    }
    assert!(answer.ends_with("\x02hi"), "{answer}");
}

#[test]
fn a_request_that_is_not_valid_gets_a_status_that_says_so() {
    for (request, status) in [
        ("GET / HTTP/1.1\r\n\r\n".into(), 426),
        (request("").replace("GET", "POST"), 426),
        (request("").replace("13", "8"), 426),
        (request("").replace("dGhl", ""), 400),
        (request("no colon\r\n"), 400),
        (format!("\r\n{}", request("")), 400),
        ("\x16\x03\x01".into(), 400),
        (request(&format!("cookie: {}\r\n", "x".repeat(40_000))), 431),
    ] {
        let answer = answer(WebSocket::new(), &request);
        assert!(
            answer.starts_with(&format!("HTTP/1.1 {status} ")),
            "{answer}"
        );
    }
}

#[test]
fn the_first_offer_of_compression_that_is_valid_is_accepted() {
    for (offers, window) in [
        (
            "x-webkit-deflate-frame, permessage-deflate; client_max_window_bits",
            Some("takeover\r"),
        ),
        (
            "permessage-deflate; server_max_window_bits=7, permessage-deflate; server_max_window_bits=\"10\"",
            Some("bits=10\r"),
        ),
        ("permessage-deflate; unknown", None),
        (
            "permessage-deflate; server_no_context_takeover; server_no_context_takeover",
            None,
        ),
    ] {
        let answer = answer(
            WebSocket::new().deflate(true),
            request(&format!("Sec-WebSocket-Extensions: {offers}\r\n")),
        );
        assert!(
            window.map_or(!answer.contains("deflate"), |it| answer.contains(it)),
            "{answer}"
        );
    }
}

#[test]
fn a_server_sees_the_request_and_may_refuse_it_or_send_a_page() {
    for (request, end) in [
        (request("Origin: elsewhere\r\n"), "403 Forbidden"),
        ("GET /room HTTP/1.1\r\n\r\n".into(), "\r\n\r\npage"),
    ] {
        let channel = TestChannel::new(async |stream| {
            let handshake = WebSocket::new().read_request(stream).await?;
            assert_eq!(handshake.request().uri().path(), "/room");
            if !handshake.is_upgrade() {
                return handshake.respond(Response::new("page")).await;
            }
            assert_eq!(handshake.request().headers()["origin"], "elsewhere");
            handshake.refuse(StatusCode::FORBIDDEN).await
        });
        let mut channel = channel.unwrap();
        channel.push(request);
        assert!(String::from_utf8_lossy(&channel.take()).contains(end));
        channel.result().unwrap().unwrap();
    }
}

#[test]
fn a_handshake_keeps_its_settings_unless_it_is_given_others() {
    for (own, chosen) in [
        (None, "v1"),
        (Some(WebSocket::new().protocols(["v2"])), "v2"),
    ] {
        let channel = TestChannel::new(async |stream| {
            let handshake = WebSocket::new().protocols(["v1"]).read_request(stream);
            let handshake = own
                .into_iter()
                .fold(handshake.await?, Handshake::with_settings);
            handshake.accept().await?.run(reply).await
        });
        let mut channel = channel.unwrap();
        channel.push(request("Sec-WebSocket-Protocol: v1, v2\r\n"));
        let answer = String::from_utf8_lossy(&channel.take()).into_owned();
        assert!(
            answer.contains(&format!("protocol: {chosen}\r\n")),
            "{answer}"
        );
    }
}

#[test]
fn a_client_has_30_s_for_its_request() {
    let mut channel = server(WebSocket::new());
    channel.push("GET / HT");
    channel.advance(secs(30));
    assert_eq!(
        channel.result().unwrap().unwrap_err().kind(),
        ErrorKind::TimedOut
    );
}

#[test]
fn a_client_says_why_it_cannot_open() {
    let switching = "HTTP/1.1 101 OK\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-accept: AA==\r\n\r\n";
    for (url, response, kind, word) in [
        ("http://a/", "", ErrorKind::InvalidInput, "ws://"),
        (
            "ws://me:secret@a/",
            "",
            ErrorKind::InvalidInput,
            "Authorization",
        ),
        (
            "ws://a",
            "HTTP/1.1 403 Forbidden\r\n\r\n",
            ErrorKind::ConnectionRefused,
            "403",
        ),
        ("ws://a?b", switching, ErrorKind::InvalidData, "key"),
    ] {
        let connect = async move |stream| WebSocket::new().connect(url, stream).await.map(drop);
        let mut channel = TestChannel::new(connect).unwrap();
        channel.push(response);
        let error = channel.result().unwrap().unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(word),
            "{error}"
        );
        assert!(response.is_empty() || channel.take().starts_with(b"GET /"));
    }
}

#[test]
fn the_two_sides_talk_and_close_in_order() {
    for deflate in [false, true] {
        run(async {
            let settings = WebSocket::new().deflate(deflate).protocols(["v1"]);
            let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
            let channel = TcpChannel::connect(listener.local_addr().unwrap())
                .await
                .unwrap();
            let accepting = settings.accept(listener.accept().await.unwrap().0);
            let server = spawn_local(async { accepting.await?.run(reply).await });

            let (client, response) = settings.connect("ws://test/", channel).await.unwrap();
            assert_eq!(response.headers()["sec-websocket-protocol"], "v1");
            let sent = [
                Message::from(""),
                "gr\u{fc}\u{df}e".repeat(100).into(),
                pattern(300_000).into(),
            ];
            let (handle, info, mut got) =
                (client.handle(), client.handle().info().clone(), Vec::new());
            sent.iter()
                .for_each(|message| handle.try_write(message.clone()).unwrap());
            let keep = async |message, ctx: &loopgroup::pipeline::Context<_>| {
                got.push(message);
                if got.len() == sent.len() {
                    ctx.close();
                }
                Ok(())
            };
            client.run(keep).await.unwrap();
            server.await.unwrap().unwrap();
            assert!(got == sent && (info.bytes_written() < 100_000) == deflate);
        });
    }
}

#[test]
fn a_client_can_read_the_response_that_refused_it() {
    let connect = async |stream| WebSocket::new().connect("ws://a", stream).await.map(drop);
    let mut channel = TestChannel::new(connect).unwrap();
    channel.push("HTTP/1.1 429 Too Many Requests\r\nRetry-After: 7\r\n\r\n");
    let error = channel.result().unwrap().unwrap_err();
    let refusal = error
        .downcast::<loopgroup::websocket::HandshakeRefused>()
        .unwrap();
    assert_eq!(refusal.response().headers()["retry-after"], "7");
}
