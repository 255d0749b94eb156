//! The `gateway` example as an intermediary, between clients and an upstream that each test plays.

use async_tungstenite::tungstenite::Message;
use async_tungstenite::tungstenite::handshake::derive_accept_key;
use bytes::Bytes;
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt, StreamExt, join};
use http_body_util::{BodyExt, Full};
use hyper::ext::Protocol;
use hyper::{HeaderMap, Request};
use loopgroup::interop::hyper1::Io;
use loopgroup::net::{TcpChannel, TcpListener};
use rustix::process::Signal;

use crate::fixtures::*;
use crate::support::{Example, run};

const OK: &str = "HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";
const OFFER: &str = "GET / HTTP/1.1\r\nhost: a\r\nconnection: Upgrade\r\nupgrade: echo\r\n\r\n";
const SWITCH: &str = "HTTP/1.1 101 Go\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n";

/// The example, and the listener that it forwards to.
struct Gateway {
    example: Example,
    upstream: TcpListener,
}

impl Gateway {
    async fn start() -> Self {
        let upstream = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let example = Example::serve("gateway", &[&upstream.local_addr().unwrap().to_string()]);
        Self { example, upstream }
    }

    async fn dial(&self, request: &str) -> TcpChannel {
        dial(self.example.addr, request.as_bytes()).await
    }

    /// The gateway's next connection, and the first head on it.
    async fn accept(&self) -> (TcpChannel, String) {
        let mut server = self.upstream.accept().await.unwrap().0;
        let head = head(&mut server).await;
        (server, head)
    }

    /// Answers the next connection and closes it. Gives the head that it brought.
    async fn answer(&self, response: &str) -> String {
        let (mut server, head) = self.accept().await;
        send(
            &mut server,
            &response.replacen("\r\n", "\r\nconnection: close\r\n", 1),
        )
        .await;
        head
    }

    /// The heads that the upstream and the client get.
    async fn exchange(&self, request: &str, response: &str) -> (String, String) {
        let mut client = self.dial(request).await;
        (self.answer(response).await, head(&mut client).await)
    }

    /// The status of a request that the gateway answers itself.
    async fn own_answer(&self, request: &str) -> u16 {
        self.last_word(&mut self.dial(request).await).await
    }

    /// The status that a client gets, with no further connection to the upstream.
    async fn last_word(&self, client: &mut TcpChannel) -> u16 {
        futures::select_biased! {
            (_, head) = self.accept().fuse() => panic!("the upstream got {head:?}"),
            head = head(client).fuse() => status(&head),
        }
    }
}

async fn head(channel: &mut TcpChannel) -> String {
    read_through(channel, "\r\n\r\n").await
}

async fn send(channel: &mut TcpChannel, text: &str) {
    channel.write_all(text.as_bytes()).await.unwrap();
    channel.flush().await.unwrap();
}

fn status(head: &str) -> u16 {
    head[9..12].parse().unwrap()
}

/// All lines of a field, as one list.
fn field(head: &str, name: &str) -> String {
    let values = head
        .lines()
        .filter_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
    Vec::from_iter(values).join(", ")
}

fn with_fields(method: &str, fields: &str) -> String {
    format!("{method} / HTTP/1.1\r\nhost: a\r\n{fields}\r\n\r\n")
}

#[test]
fn a_transfer_coding_that_is_not_undone_is_refused_both_ways() {
    run(async {
        let gateway = Gateway::start().await;
        for (codings, refusal) in [
            ("gzip, chunked", 501),
            ("gzip\r\ntransfer-encoding: chunked", 501),
            ("chunked, chunked", 501),
            // A request that does not end in chunks has no length.
            ("gzip", 400),
            ("chunked,", 400),
        ] {
            let rest = format!("transfer-encoding: {codings}\r\n\r\n0");
            let request = with_fields("POST", &rest);
            assert_eq!(gateway.own_answer(&request).await, refusal, "{codings}");
            let response = format!("HTTP/1.1 200 OK\r\n{rest}\r\n\r\n");
            let (_, got) = gateway
                .exchange(&with_fields("GET", "a: b"), &response)
                .await;
            assert_eq!(status(&got), 502, "{codings}");
        }
    });
}

#[test]
fn a_request_without_one_valid_host_or_a_valid_target_is_refused() {
    run(async {
        let gateway = Gateway::start().await;
        let hosts = [
            "", "a b", "a,b c", "u@a", "a/b", "a:x", "a:1:2", ":80", "[a]", "[::1]x", "é",
        ];
        let invalid = hosts.map(|host| format!("GET / HTTP/1.1\r\nhost: {host}"));
        let others = [
            "GET / HTTP/1.1",
            "GET http://a/ HTTP/1.1",
            "GET / HTTP/1.1\r\nhost: a\r\nhost: a",
            "GET / HTTP/1.0\r\nhost: a\r\nhost: b",
            "GET http://a/ HTTP/1.1\r\nhost: a b",
            "GET http://u@a/ HTTP/1.1\r\nhost: a",
            "GET * HTTP/1.1\r\nhost: a",
            "GET a:80 HTTP/1.1\r\nhost: a",
        ];
        for request in invalid.iter().map(String::as_str).chain(others) {
            let status = gateway.own_answer(&format!("{request}\r\n\r\n")).await;
            assert_eq!(status, 400, "{request}");
        }
    });
}

#[test]
fn the_upstream_gets_one_host_and_a_path() {
    run(async {
        let gateway = Gateway::start().await;
        let own = gateway.upstream.local_addr().unwrap().to_string();
        for (request, line, host) in [
            (
                "GET /a?b HTTP/1.1\r\nhost: a.test:80",
                "GET /a?b",
                "a.test:80",
            ),
            ("GET / HTTP/1.1\r\nhost: [::1]", "GET /", "[::1]"),
            ("GET / HTTP/1.1\r\nhost: [::1]:80", "GET /", "[::1]:80"),
            (
                "GET / HTTP/1.1\r\nhost: a\r\nconnection: host",
                "GET /",
                "a",
            ),
            ("GET http://b HTTP/1.1\r\nhost: a", "GET /", "b"),
            ("GET http://b?c HTTP/1.1\r\nhost: a", "GET /?c", "b"),
            ("OPTIONS * HTTP/1.1\r\nhost: a", "OPTIONS *", "a"),
            ("GET / HTTP/1.0", "GET /", &own),
        ] {
            let (seen, _) = gateway.exchange(&format!("{request}\r\n\r\n"), OK).await;
            assert!(seen.starts_with(&format!("{line} HTTP/1.1\r\n")), "{seen}");
            assert_eq!(field(&seen, "host"), host);
        }
    });
}

#[test]
fn via_gains_the_version_that_was_received_and_one_hops_fields_stay_behind() {
    run(async {
        let gateway = Gateway::start().await;
        let fields = "via: 1.1 far\r\nconnection: é, Own\r\nown: 1\r\nkeep-alive: 1\r\nkept: 1";
        for (asked, answered) in [("1.1", "1.0"), ("1.0", "1.1")] {
            let request = format!("GET / HTTP/{asked}\r\nhost: a\r\n{fields}\r\n\r\n");
            let response = format!("HTTP/{answered} 204 None\r\n{fields}\r\n\r\n");
            let (seen, got) = gateway.exchange(&request, &response).await;
            for (head, version) in [(seen, asked), (got, answered)] {
                assert_eq!(field(&head, "via"), format!("1.1 far, {version} gateway"));
                let values = ["own", "keep-alive", "kept"].map(|name| field(&head, name));
                assert_eq!(values, ["", "", "1"]);
            }
        }
    });
}

#[test]
fn max_forwards_counts_down_for_options_and_trace_only() {
    run(async {
        let gateway = Gateway::start().await;
        let request = |method, hops| with_fields(method, &format!("max-forwards: {hops}"));
        for (method, hops, left) in [
            ("OPTIONS", "1", "0"),
            ("TRACE", "10", "9"),
            ("TRACE", "99999999999999999999999", "4294967294"),
            ("GET", "0", "0"),
        ] {
            let (seen, _) = gateway.exchange(&request(method, hops), OK).await;
            assert_eq!(field(&seen, "max-forwards"), left);
        }
        for (method, hops, status) in [
            ("OPTIONS", "0", 200),
            ("TRACE", "00", 501),
            ("OPTIONS", "-1", 400),
            ("TRACE", "1, 2", 400),
        ] {
            assert_eq!(gateway.own_answer(&request(method, hops)).await, status);
        }
    });
}

#[test]
fn te_is_passed_on_only_as_trailers_and_only_for_a_client_that_takes_them() {
    run(async {
        let gateway = Gateway::start().await;
        for (version, te, passed) in [
            ("1.1", "gzip, Trailers", ["trailers", "te"]),
            ("1.1", "gzip", ["", ""]),
            ("1.0", "trailers", ["", ""]),
        ] {
            let request =
                format!("GET / HTTP/{version}\r\nhost: a\r\nconnection: te\r\nte: {te}\r\n\r\n");
            let (seen, _) = gateway.exchange(&request, OK).await;
            assert_eq!(["te", "connection"].map(|name| field(&seen, name)), passed);
        }
    });
}

#[test]
fn trailers_pass_both_ways_without_one_hops_fields() {
    let rest = "connection: own\r\ntrailer: sum, own\r\ntransfer-encoding: Chunked\r\n\r\n\
                2\r\nhi\r\n0\r\nsum: 1\r\nown: 2\r\n\r\n";
    let passed = "2\r\nhi\r\n0\r\nsum: 1\r\n\r\n";
    run(async {
        let gateway = Gateway::start().await;
        let request = format!("GET / HTTP/1.1\r\nhost: a\r\nte: trailers\r\n{rest}");
        let mut client = gateway.dial(&request).await;
        let (mut server, _) = gateway.accept().await;
        assert_eq!(read_through(&mut server, "\r\n\r\n").await, passed);
        send(&mut server, &format!("HTTP/1.1 200 OK\r\n{rest}")).await;
        assert_eq!(field(&head(&mut client).await, "sum"), "");
        assert_eq!(read_through(&mut client, "\r\n\r\n").await, passed);
    });
}

#[test]
fn an_http2_request_with_a_length_keeps_its_trailers_and_gets_the_responses() {
    run(async {
        let gateway = Gateway::start().await;
        let trailers = HeaderMap::from_iter([("sum".parse().unwrap(), 1.into())]);
        let body = Full::new(Bytes::from("hi"));
        let request = Request::post("http://a/")
            .header("content-length", 2)
            .header("te", "trailers")
            .header("trailer", "sum")
            .header("cookie", "a=1")
            .header("cookie", "b=2")
            .body(body.with_trailers(std::future::ready(Some(Ok(trailers.clone())))));
        let mut client = http2_client(gateway.dial("").await).await;
        let response = client.send_request(request.unwrap());

        let (mut server, seen) = gateway.accept().await;
        let fields = ["host", "via", "te", "cookie", "content-length"].map(|it| field(&seen, it));
        assert_eq!(fields, ["a", "2 gateway", "trailers", "a=1; b=2", ""]);
        let chunks = read_through(&mut server, "\r\n\r\n").await;
        assert_eq!(chunks, "2\r\nhi\r\n0\r\nsum: 1\r\n\r\n");
        send(
            &mut server,
            "HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n",
        )
        .await;
        send(&mut server, &chunks).await;
        let body = response.await.unwrap().collect().await.unwrap();
        assert_eq!(body.trailers(), Some(&trailers));
    });
}

#[test]
fn a_websocket_is_relayed_both_ways() {
    run(async {
        let gateway = Gateway::start().await;
        let client = async_tungstenite::client_async("ws://a/", gateway.dial("").await);
        let server = async {
            async_tungstenite::accept_async(gateway.upstream.accept().await.unwrap().0).await
        };
        let (client, server) = join!(client, server);
        let (mut one, mut other) = (client.unwrap().0, server.unwrap());
        for _ in 0..2 {
            let message = Message::binary(pattern(1 << 20));
            let (sent, got) = join!(one.send(message.clone()), other.next());
            assert!(sent.is_ok() && got.unwrap().unwrap() == message);
            (one, other) = (other, one);
        }
    });
}

#[test]
fn an_upgrade_keeps_the_bytes_behind_both_heads_and_passes_a_half_close_on() {
    run(async {
        let gateway = Gateway::start().await;
        let mut client = gateway.dial(&format!("{OFFER}early")).await;
        let (mut server, seen) = gateway.accept().await;
        send(&mut server, &format!("{SWITCH}first, ")).await;
        let got = head(&mut client).await;
        assert_eq!(status(&got), 101);
        for head in [seen, got] {
            let fields = ["connection", "upgrade", "via"].map(|name| field(&head, name));
            assert_eq!(fields, ["upgrade", "echo", "1.1 gateway"]);
        }
        client.close().await.unwrap();
        assert_eq!(read_rest(&mut server).await, b"early");
        send(&mut server, "last").await;
        drop(server);
        assert_eq!(read_rest(client).await, b"first, last");
        gateway.example.stop();
    });
}

#[test]
fn an_open_upgrade_does_not_fail_the_shutdown() {
    run(async {
        let gateway = Gateway::start().await;
        let mut client = gateway.dial(OFFER).await;
        let (mut server, _) = gateway.accept().await;
        send(&mut server, SWITCH).await;
        head(&mut client).await;
        gateway.example.signal(Signal::TERM);
        assert_eq!(
            join!(read_rest(client), read_rest(server)),
            (vec![], vec![])
        );
        assert!(gateway.example.wait().0.success());
    });
}

#[test]
fn an_offer_that_is_not_valid_or_would_carry_http_is_not_passed_on() {
    run(async {
        let gateway = Gateway::start().await;
        for request in [
            OFFER.replace("1.1", "1.0"),
            OFFER.replace("Upgrade", "keep-alive"),
            OFFER.replace("echo", "h2c"),
            OFFER.replace("echo", "TLS/1.2, HTTP/2.0"),
        ] {
            let (seen, got) = gateway.exchange(&request, SWITCH).await;
            assert_eq!((&*field(&seen, "upgrade"), status(&got)), ("", 502));
        }
    });
}

#[test]
fn a_switch_to_what_was_not_offered_is_refused_and_a_refusal_is_passed_on() {
    run(async {
        let gateway = Gateway::start().await;
        for protocol in ["h2c", "echo, other", ""] {
            let switch = SWITCH.replace("echo", protocol);
            assert_eq!(status(&gateway.exchange(OFFER, &switch).await.1), 502);
        }
        assert_eq!(status(&gateway.exchange(OFFER, OK).await.1), 200);
        let demand = "HTTP/1.1 426 No\r\nupgrade: other\r\ncontent-length: 0\r\n\r\n";
        let (_, got) = gateway.exchange(OFFER, demand).await;
        assert_eq!((status(&got), &*field(&got, "upgrade")), (426, "other"));
    });
}

fn extended_connect(protocol: &'static str) -> Request<String> {
    let request = Request::connect("http://a/chat").extension(Protocol::from_static(protocol));
    request.body(String::new()).unwrap()
}

#[test]
fn a_websocket_over_http2_becomes_one_over_http1() {
    run(async {
        let gateway = Gateway::start().await;
        let mut client = http2_client(gateway.dial("").await).await;
        let response = client.send_request(extended_connect("websocket"));
        let (mut server, seen) = gateway.accept().await;
        assert!(seen.starts_with("GET /chat HTTP/1.1\r\n"), "{seen}");
        assert_eq!(field(&seen, "upgrade"), "websocket");
        let accept = derive_accept_key(field(&seen, "sec-websocket-key").as_bytes());
        let fields = format!("websocket\r\nsec-websocket-accept: {accept}");
        send(&mut server, &(SWITCH.replace("echo", &fields) + "down")).await;

        let response = response.await.unwrap();
        assert_eq!(response.status(), 200);
        let mut stream = Io::new(hyper::upgrade::on(response).await.unwrap());
        stream.write_all(b"up").await.unwrap();
        assert_eq!(read_through(&mut server, "up").await, "up");
        drop(server);
        let mut got = String::new();
        stream.read_to_string(&mut got).await.unwrap();
        assert_eq!(got, "down");

        // Neither of these is consent to a WebSocket.
        for answer in [OK, &SWITCH.replace("echo", &fields)] {
            let response = client.send_request(extended_connect("websocket"));
            gateway.answer(answer).await;
            assert_eq!(response.await.unwrap().status(), 502);
        }
    });
}

#[test]
fn any_other_connect_is_refused() {
    run(async {
        let gateway = Gateway::start().await;
        let target = gateway.upstream.local_addr().unwrap().to_string();
        let request = format!("CONNECT {target} HTTP/1.1\r\nhost: {target}\r\n\r\n");
        assert_eq!(gateway.own_answer(&request).await, 501);
        let mut client = http2_client(gateway.dial("").await).await;
        let plain = Request::connect(target).body(String::new()).unwrap();
        for request in [plain, extended_connect("connect-udp")] {
            assert_eq!(client.send_request(request).await.unwrap().status(), 501);
        }
    });
}

#[test]
fn an_idempotent_request_is_retried_once() {
    run(async {
        let gateway = Gateway::start().await;
        for method in ["GET", "DELETE"] {
            let mut client = gateway.dial(&with_fields(method, "a: b")).await;
            let (_, first) = gateway.accept().await;
            let (_, second) = gateway.accept().await;
            assert_eq!(first, second);
            assert_eq!(gateway.last_word(&mut client).await, 502);
        }
    });
}

#[test]
fn a_request_that_meets_a_stale_connection_is_retried_on_a_new_one() {
    run(async {
        let gateway = Gateway::start().await;
        let request = with_fields("GET", "a: b");
        let mut client = gateway.dial(&request).await;
        let (mut server, _) = gateway.accept().await;
        send(&mut server, OK).await;
        head(&mut client).await;

        send(&mut client, &request).await;
        head(&mut server).await;
        drop(server);
        gateway.answer(OK).await;
        assert_eq!(gateway.last_word(&mut client).await, 200);
    });
}

#[test]
fn a_body_that_the_client_garbles_is_not_blamed_on_the_upstream() {
    run(async {
        let gateway = Gateway::start().await;
        let request = with_fields("PUT", "transfer-encoding: chunked");
        let mut client = gateway.dial(&request).await;
        let (server, _) = gateway.accept().await;
        send(&mut client, "no size\r\n").await;
        assert_eq!(gateway.last_word(&mut client).await, 400);
        assert_eq!(read_rest(server).await, b"");
    });
}

#[test]
fn nothing_is_retried_that_is_not_idempotent_has_a_body_or_was_answered() {
    run(async {
        let gateway = Gateway::start().await;
        for (request, answer) in [
            (with_fields("POST", "content-length: 0"), ""),
            (with_fields("PUT", "content-length: 1") + "x", ""),
            (with_fields("GET", "a: b"), "not HTTP\r\n\r\n"),
        ] {
            let mut client = gateway.dial(&request).await;
            gateway.answer(answer).await;
            assert_eq!(gateway.last_word(&mut client).await, 502, "{request}");
        }
    });
}
