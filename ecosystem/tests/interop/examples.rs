//! The examples, run as a user would.

use async_tungstenite::tungstenite::Message;
use async_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use bytes::Bytes;
use futures::channel::mpsc;
use futures::{AsyncWriteExt, StreamExt};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper::http::uri::PathAndQuery;
use loopgroup::interop::hyper1::{Connector, client_builder};
use quinn::ConnectionError;
use rustix::process::Signal;
use tonic_prost::ProstCodec;

use crate::fixtures::*;
use crate::reactors::assert_no_other_reactor;
use crate::support::{Example, Restarted, run};

#[test]
fn http_greets_and_echoes_in_both_versions() {
    let example = Example::serve("http", &[]);
    run(async {
        for http2 in [false, true] {
            let client = client_builder().http2_only(http2).build(Connector::new());
            let url = format!("http://{}", example.addr);
            assert_eq!(
                text(client.get(url.parse().unwrap()).await.unwrap()).await,
                "Hello, World!"
            );
            let sent = Bytes::from(pattern(3 << 20));
            let post = Request::post(url + "/echo")
                .body(Full::new(sent.clone()))
                .unwrap();
            assert!(
                client
                    .request(post)
                    .await
                    .unwrap()
                    .collect()
                    .await
                    .unwrap()
                    .to_bytes()
                    == sent
            );
        }
    });
    assert_no_other_reactor(example.pid());
    example.stop();
}

#[test]
fn http_closes_idle_connections_and_delivers_a_slow_answer_after_sigterm() {
    let mut example = Example::serve("http", &[]);
    run(async {
        let mut idle = dial(example.addr, GET).await;
        read_through(&mut idle, "World!").await;
        let slow = dial(example.addr, b"GET /slow HTTP/1.1\r\n\r\n").await;
        assert_eq!(example.line(), "a slow request has begun");
        example.signal(Signal::TERM);
        assert_eq!(read_rest(idle).await, b"");
        assert!(read_rest(slow).await.ends_with(b"Sorry for the wait."));
    });
    assert!(example.wait().0.success());
}

#[test]
fn http_moves_a_client_that_always_has_its_next_request_sent() {
    const SLOW: &[u8] = b"GET /slow HTTP/1.1\r\n\r\n";
    let mut example = Example::serve("http", &[]);
    run(async {
        let mut client = dial(example.addr, &SLOW.repeat(2)).await;
        assert_eq!(example.line(), "a slow request has begun");
        example.signal(Signal::USR2);
        while !example.line().starts_with("listening on") {}
        let _new = example.other_process(0);
        while !example.has_succeeded() {
            client.write_all(SLOW).await.unwrap();
            client.flush().await.unwrap();
            read_through(&mut client, "the wait.").await;
        }
        for _ in 0..2 {
            read_through(&mut client, "the wait.").await;
        }
    });
}

#[test]
fn http_keeps_its_connections_through_a_restart_and_finishes_a_request_in_hand() {
    let mut example = Example::serve("http", &[]);
    run(async {
        let mut idle = dial(example.addr, GET).await;
        read_through(&mut idle, "World!").await;
        let mut silent = dial(example.addr, b"").await;
        let mut half = dial(example.addr, &GET[..20]).await;
        let mut slow = dial(example.addr, b"GET /slow HTTP/1.1\r\n\r\n").await;
        assert_eq!(example.line(), "a slow request has begun");

        let _new = example.restart();
        read_through(&mut slow, "Sorry for the wait.").await;
        for (client, sent) in [
            (&mut idle, 0),
            (&mut silent, 0),
            (&mut half, 20),
            (&mut slow, 0),
        ] {
            client.write_all(&GET[sent..]).await.unwrap();
            assert!(!read_through(client, "World!").await.contains("close"));
        }
    });
}

#[test]
fn http_client_fetches_from_http() {
    let example = Example::serve("http", &[]);
    let output = Example::output("http_client", &[&format!("http://{}/", example.addr)]);
    assert_eq!(output, "HTTP/1.1 200 OK\nHello, World!");
    example.stop();
}

#[test]
fn http_client_fetches_from_https() {
    let identity = Identity::new();
    let example = Example::serve("https", &[&identity.cert, &identity.key]);
    let output = Example::output(
        "http_client",
        &[&format!("https://{}/", example.addr), &identity.cert],
    );
    assert_eq!(output, "HTTP/2.0 200 OK\nHello over HTTP/2.0!");
    assert_no_other_reactor(example.pid());
    example.stop();
}

#[test]
fn websocket_echoes_and_takes_leave() {
    let example = Example::serve("websocket", &[]);
    run(async {
        let channel = dial(example.addr, b"").await;
        let (mut socket, _) = async_tungstenite::client_async("ws://test/", channel)
            .await
            .unwrap();
        for message in [Message::text("hello"), Message::binary(pattern(200_000))] {
            socket.send(message.clone()).await.unwrap();
            assert!(socket.next().await.unwrap().unwrap() == message);
        }
        assert_no_other_reactor(example.pid());
        example.stop();
        let farewell = socket.next().await.unwrap().unwrap();
        assert!(matches!(farewell, Message::Close(Some(frame)) if frame.code == CloseCode::Away));
    });
}

/// prost encodes a `String` as a message with one string field, which is what `demo.Text` is.
#[test]
fn grpc_answers_unary_and_streaming_calls() {
    let example = Example::serve("grpc", &[]);
    run(async {
        let client = client_builder().http2_only(true).build(Connector::new());
        let origin = format!("http://{}", example.addr).parse().unwrap();
        let mut grpc = tonic::client::Grpc::with_origin(client, origin);
        let codec = ProstCodec::<String, String>::default;

        let mut greet = async |name: &str| {
            let path = PathAndQuery::from_static("/demo.Greeter/Greet");
            grpc.unary(tonic::Request::new(name.into()), path, codec())
                .await
        };
        assert_eq!(greet("you").await.unwrap().into_inner(), "Hello, you!");
        assert_eq!(
            greet("").await.unwrap_err().code(),
            tonic::Code::InvalidArgument
        );

        let (say, said) = mpsc::unbounded();
        let path = PathAndQuery::from_static("/demo.Greeter/Shout");
        let mut replies = grpc
            .streaming(tonic::Request::new(said), path, codec())
            .await
            .unwrap()
            .into_inner();
        for word in ["one", "two"] {
            say.unbounded_send(word.to_owned()).unwrap();
            assert_eq!(replies.message().await.unwrap(), Some(word.to_uppercase()));
        }
        drop(say);
        assert_eq!(replies.message().await.unwrap(), None);
    });
    assert_no_other_reactor(example.pid());
    example.stop();
}

#[test]
fn quic_finishes_its_streams_through_two_restarts_and_a_shutdown() {
    let identity = Identity::new();
    let mut example = Example::serve("quic", &[&identity.cert, &identity.key]);
    let (addr, sent) = (example.addr, pattern(300_000));
    let begin_stream = async || {
        let connection = identity
            .quic_endpoint()
            .connect(addr, "localhost")
            .unwrap()
            .await
            .unwrap();
        let (mut send, mut receive) = connection.open_bi().await.unwrap();
        send.write_all(b"?").await.unwrap();
        receive.read_exact(&mut [0]).await.unwrap();
        (connection, send, receive)
    };
    let finish_stream = async |(connection, mut send, mut receive): (
        quinn::Connection,
        quinn::SendStream,
        quinn::RecvStream,
    )| {
        send.write_all(&sent).await.unwrap();
        send.finish().unwrap();
        assert!(receive.read_to_end(usize::MAX).await.unwrap() == sent);
        let closed = connection.closed().await;
        assert!(
            matches!(&closed, ConnectionError::ApplicationClosed(it) if it.error_code == 0u8.into()),
            "{closed}"
        );
    };
    run(async {
        assert_no_other_reactor(example.pid());
        let (oldest, mut newest) = (begin_stream().await, None::<Restarted>);
        for next in [Signal::USR2, Signal::USR2, Signal::TERM] {
            let idle = identity
                .quic_endpoint()
                .connect(addr, "localhost")
                .unwrap()
                .await
                .unwrap();
            quic_exchange(&idle, b"once").await;
            let pid = newest.as_ref().map_or(example.pid() as i32, |it| it.0);
            rustix::process::kill_process(rustix::process::Pid::from_raw(pid).unwrap(), next)
                .unwrap();
            // A process closes an idle connection once it drains.
            idle.closed().await;
            if next == Signal::USR2 {
                assert_eq!(example.line(), format!("listening on {addr}"));
                let replaced = newest.replace(example.other_process(pid));
                std::mem::forget(replaced);
            }
        }
        // Its packets must still get through the last process, though the one between has gone.
        finish_stream(oldest).await;
        assert!(example.wait().0.success());
    });
}

#[test]
fn postgres_pipelines_its_queries() {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let addr = listener.local_addr().unwrap().to_string();
    let server = std::thread::spawn(move || crate::mock_postgres::serve(listener.accept()?.0));
    assert_eq!(
        Example::output("postgres", &[&addr]),
        "BOSS\nWORKER\nCHANNEL\n"
    );
    server.join().unwrap().unwrap();
}

#[test]
#[cfg(not(mio_unsupported_force_poll_poll))]
fn hickory_finds_its_host_at_a_name_server_on_loopback() {
    use loopgroup::codec::BytesCodec;
    use loopgroup::net::{TcpListener, UdpChannel};
    use loopgroup::{pipeline::Pipeline, task};

    /// Any name has the IPv4 address 127.0.0.1, and no other record.
    fn answer(query: &[u8]) -> Vec<u8> {
        let end = 12 + query[12..].iter().position(|byte| *byte == 0).unwrap() + 5;
        let is_ipv4 = query[end - 4..end - 2] == [0, 1];
        let counts = [0x81, 0x80, 0, 1, 0, u8::from(is_ipv4), 0, 0, 0, 0];
        let record = [0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 60, 0, 4, 127, 0, 0, 1];
        let records = &record[..record.len() * usize::from(is_ipv4)];
        [&query[..2], &counts, &query[12..end], records].concat()
    }

    run(async {
        let socket = UdpChannel::bind("127.0.0.1:0").await.unwrap();
        let name_server = socket.local_addr().unwrap().to_string();
        let queries = Pipeline::datagrams(socket, BytesCodec::new());
        task::spawn_local(queries.run(async |query, ctx| ctx.write(answer(&query)).await));
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = listener.local_addr().unwrap();
        let target = format!("backend.test:{}", addr.port());
        let output =
            task::spawn_blocking(move || Example::output("hickory", &[&name_server, &target]));
        assert_eq!(output.await.unwrap(), format!("connected to {addr}\n"));
    });
}
