//! Serving HTTP/2, where the deadline and the close are this crate's work and not hyper's.
//!
//! Tests in virtual time use Unix channels, since that clock would outrun TCP's acknowledgements.

use std::convert::Infallible;
use std::rc::Rc;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use futures::future::join_all;
use futures::{AsyncRead, AsyncReadExt, AsyncWriteExt, FutureExt};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::interop::hyper1::{Http, Io, serve};
use loopgroup::net::UnixChannel;
use loopgroup::task::spawn_local;
use loopgroup::time;

use crate::fixtures::*;
use crate::support::{isolated, on_log, run, text_of};

/// `GET`, `http` and `/` from HPACK's static table.
const GET_ROOT: &[u8] = &[0x82, 0x86, 0x84];
const POST_ROOT: &[u8] = &[0x83, 0x86, 0x84];

fn greeting() -> Vec<u8> {
    [PREFACE, &frame(SETTINGS, 0, 0, &[])].concat()
}

fn greeting_and_get() -> Vec<u8> {
    [
        greeting(),
        frame(HEADERS, END_STREAM | END_HEADERS, 1, GET_ROOT),
    ]
    .concat()
}

/// Openings that stop short of a request.
fn unfinished() -> [Vec<u8>; 3] {
    [
        PREFACE.to_vec(),
        greeting(),
        [greeting(), frame(HEADERS, END_STREAM, 1, GET_ROOT)].concat(),
    ]
}

/// Skips to the next frame of a kind, and returns its payload. This client never answers a ping.
async fn next_frame(client: &mut (impl AsyncRead + Unpin), kind: u8) -> Vec<u8> {
    loop {
        let mut head = [0; 9];
        client.read_exact(&mut head).await.unwrap();
        let mut payload = vec![0; u32::from_be_bytes([0, head[0], head[1], head[2]]) as usize];
        client.read_exact(&mut payload).await.unwrap();
        if head[3] == kind {
            return payload;
        }
    }
}

#[test]
fn streams_run_at_once_and_need_not_be_send() {
    run(async {
        let (client, channel) = pair().await;
        let all_here = Rc::new(async_lock::Barrier::new(20));
        let meet = service_fn(move |request: Request<Incoming>| {
            let all_here = all_here.clone();
            async move {
                all_here.wait().await;
                Ok::<_, Infallible>(Response::new(request.uri().path().to_owned()))
            }
        });
        spawn_local(serve(channel, meet));
        let mut sender = http2_client(client).await;
        let responses =
            join_all((0..20).map(|n| sender.send_request(request(&format!("/{n}"))))).await;
        for (n, response) in responses.into_iter().enumerate() {
            assert_eq!(text(response.unwrap()).await, format!("/{n}"));
        }
    });
}

#[test]
fn the_preface_may_be_split_anywhere() {
    run(async {
        let opening = greeting_and_get();
        for split in 1..=PREFACE.len() {
            let (mut client, channel) = pair().await;
            client.write_all(&opening[..split]).await.unwrap();
            channel.peek(&mut [0]).await.unwrap();
            let mut served = Box::pin(serve(channel, hello()));
            assert!(futures::poll!(&mut served).is_pending());
            spawn_local(served);
            client.write_all(&opening[split..]).await.unwrap();
            assert_eq!(next_frame(&mut client, DATA).await, b"hello");
        }
    });
}

#[test]
fn a_client_that_never_finishes_a_request_is_sent_away() {
    loopgroup::block_on(async {
        for opening in unfinished() {
            let (mut client, channel) = UnixChannel::pair().unwrap();
            client.write_all(&opening).await.unwrap();
            time::pause();
            let start = time::now();
            serve(channel, hello()).await.unwrap();
            assert_eq!((time::now() - start).as_secs(), 30);
            time::resume();
            next_frame(&mut client, GOAWAY).await;
            read_rest(client).await;
        }
    });
}

#[test]
fn the_idle_timeout_spares_a_slow_response_and_then_starts_again() {
    loopgroup::block_on(async {
        let (mut client, channel) = UnixChannel::pair().unwrap();
        client.write_all(&greeting_and_get()).await.unwrap();
        time::pause();
        let start = time::now();
        let slow = get(async || time::sleep(Duration::from_secs(100)).map(|()| "late").await);
        serve(channel, Router::new().route("/", slow))
            .await
            .unwrap();
        assert_eq!((time::now() - start).as_secs(), 175);
        assert_eq!(next_frame(&mut client, DATA).await, b"late");
    });
}

#[test]
fn a_response_held_back_by_flow_control_is_not_taken_for_idleness() {
    const SIZE: usize = 100_000;
    loopgroup::block_on(async {
        let (mut client, channel) = UnixChannel::pair().unwrap();
        client.write_all(&greeting_and_get()).await.unwrap();
        time::pause();
        let app = Router::new().route("/", get(async || pattern(SIZE)));
        let served = spawn_local(serve(channel, app));
        time::sleep(NEVER).await;
        time::resume();
        assert!(!served.is_finished());

        for stream in [0, 1] {
            let more = frame(WINDOW_UPDATE, 0, stream, &(SIZE as u32).to_be_bytes());
            client.write_all(&more).await.unwrap();
        }
        let mut body = Vec::new();
        while body.len() < SIZE {
            body.extend(next_frame(&mut client, DATA).await);
        }
        assert!(body == pattern(SIZE));
    });
}

#[test]
fn idle_clients_that_ignore_a_goaway_do_not_hold_up_a_drain() {
    run(async {
        let (group, http) = (patient_group(1), Http::new().header_timeout(NEVER));
        let server = listen(&group, async move |channel| {
            http.serve(channel, hello()).await
        })
        .await;
        let mut clients = Vec::new();
        for opening in unfinished().into_iter().chain([greeting_and_get()]) {
            let mut client = dial(server.local_addr(), &opening).await;
            next_frame(&mut client, SETTINGS).await;
            clients.push(client);
        }
        next_frame(&mut clients[3], DATA).await;
        assert!(group.shutdown_gracefully().await.is_clean());
        for mut client in clients {
            next_frame(&mut client, GOAWAY).await;
        }
    });
}

#[test]
fn a_request_in_progress_is_answered_long_after_the_goaway() {
    run(async {
        let (begun, has_begun) = async_channel::bounded(1);
        let slow = get(move || async move {
            begun.send(()).await.unwrap();
            loopgroup::shutting_down().await;
            time::pause();
            time::sleep(Duration::from_secs(60)).await;
            "done"
        });
        let (group, app) = (patient_group(1), Router::new().route("/", slow));
        let server = serve_app(&group, app).await;
        let mut client = dial(server.local_addr(), &greeting_and_get()).await;
        has_begun.recv().await.unwrap();
        assert!(group.shutdown_gracefully().await.is_clean());
        next_frame(&mut client, GOAWAY).await;
        assert_eq!(next_frame(&mut client, DATA).await, b"done");
    });
}

#[test]
fn a_last_response_survives_a_window_update_after_the_close() {
    run(async {
        let (group, app) = (
            patient_group(1),
            Router::new().route("/", get(async || pattern(16_000))),
        );
        let server = serve_app(&group, app).await;
        let opening = [greeting_and_get(), frame(GOAWAY, 0, 0, &[0; 8])].concat();
        let mut client = dial_narrowly(server.local_addr(), &opening).await;
        next_frame(&mut client, HEADERS).await;
        // The turn in which the server wrote the response is over.
        group.submit(|| ()).await.unwrap();
        client
            .write_all(&frame(WINDOW_UPDATE, 0, 0, &[0, 0, 0, 1]))
            .await
            .unwrap();
        assert!(next_frame(&mut client, DATA).await == pattern(16_000));
        group.shutdown_gracefully().await;
    });
}

#[test]
fn a_protocol_error_does_not_cost_the_client_an_earlier_response_or_the_goaway() {
    run(async {
        let group = patient_group(1);
        let app = Router::new().route("/", get(async || pattern(16_000)));
        let server = serve_app(&group, app).await;
        let mut client = dial_narrowly(server.local_addr(), &greeting_and_get()).await;
        next_frame(&mut client, HEADERS).await;
        // No data may be sent on stream 0. Each frame has a turn of the server's to itself.
        for _ in 0..2 {
            client.write_all(&frame(DATA, 0, 0, b"?")).await.unwrap();
            client.flush().await.unwrap();
            group
                .spawn(async { time::sleep(SOON).await })
                .await
                .unwrap();
        }
        assert!(next_frame(&mut client, DATA).await == pattern(16_000));
        assert_eq!(next_frame(&mut client, GOAWAY).await[4..8], [0, 0, 0, 1]);
        group.shutdown_gracefully().await;
    });
}

#[test]
fn a_quiet_tunnel_outlasts_the_timeouts() {
    async fn tunnel(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        spawn_local(async move {
            let mut upgraded = Io::new(hyper::upgrade::on(request).await.unwrap());
            time::pause();
            time::sleep(Duration::from_secs(100)).await;
            time::resume();
            upgraded.write_all(b"still here").await.unwrap();
            upgraded.close().await.unwrap();
        });
        Ok(Response::default())
    }
    run(async {
        let group = patient_group(1);
        let server = listen(&group, async |channel| {
            serve(channel, service_fn(tunnel)).await
        })
        .await;
        let mut sender = http2_client(dial(server.local_addr(), b"").await).await;
        let connect = Request::connect("test:1").body(String::new()).unwrap();
        let response = sender.send_request(connect).await.unwrap();
        let mut upgraded = Io::new(hyper::upgrade::on(response).await.unwrap());
        assert_eq!(read_through(&mut upgraded, "here").await, "still here");
        group.shutdown_now().await;
    });
}

#[test]
fn hypers_settings_reach_the_client() {
    const MAX_CONCURRENT_STREAMS_7: [u8; 6] = [0, 3, 0, 0, 0, 7];
    run(async {
        let (mut client, channel) = pair().await;
        spawn_local(
            Http::new()
                .http2(|hyper| hyper.max_concurrent_streams(7))
                .serve(channel, hello()),
        );
        client.write_all(&greeting()).await.unwrap();
        let settings = next_frame(&mut client, SETTINGS).await;
        assert!(
            settings
                .chunks(6)
                .any(|setting| setting == MAX_CONCURRENT_STREAMS_7)
        );
    });
}

#[test]
fn an_extended_connect_opens_a_tunnel_with_no_settings() {
    async fn echo(request: Request<Incoming>) -> Result<Response<String>, Infallible> {
        let protocol = request.extensions().get::<hyper::ext::Protocol>();
        assert_eq!(protocol.unwrap().as_str(), "websocket");
        spawn_local(async move {
            let (input, mut output) = Io::new(hyper::upgrade::on(request).await.unwrap()).split();
            futures::io::copy(input, &mut output).await
        });
        Ok(Response::default())
    }
    const ENABLE_CONNECT_PROTOCOL: [u8; 6] = [0, 8, 0, 0, 0, 1];
    const CONNECT: &[u8] = b"\x02\x07CONNECT\x86\x84\x01\x01a\x00\x09:protocol\x09websocket";
    run(async {
        let (mut client, channel) = pair().await;
        spawn_local(serve(channel, service_fn(echo)));
        client.write_all(&greeting()).await.unwrap();
        let settings = next_frame(&mut client, SETTINGS).await;
        assert!(settings.chunks(6).any(|it| it == ENABLE_CONNECT_PROTOCOL));
        let frames = [
            frame(HEADERS, END_HEADERS, 1, CONNECT),
            frame(DATA, 0, 1, b"hi"),
        ];
        client.write_all(&frames.concat()).await.unwrap();
        assert_eq!(next_frame(&mut client, DATA).await, b"hi");
    });
}

/// A client whose request has been answered, while a task reads its body after `delay`.
async fn answered_upload(delay: Duration) -> (UnixChannel, async_channel::Receiver<Option<usize>>) {
    let (mut client, channel) = UnixChannel::pair().unwrap();
    let (report, received) = async_channel::bounded(1);
    let accept = service_fn(move |request: Request<Incoming>| {
        let report = report.clone();
        spawn_local(async move {
            time::sleep(delay).await;
            let body = request.into_body().collect().await;
            report.send(body.ok().map(|it| it.to_bytes().len())).await
        });
        async { Ok::<_, Infallible>(Response::new("accepted".to_owned())) }
    });
    spawn_local(serve(channel, accept));
    let opening = [greeting(), frame(HEADERS, END_HEADERS, 1, POST_ROOT)].concat();
    client.write_all(&opening).await.unwrap();
    next_frame(&mut client, DATA).await;
    (client, received)
}

#[test]
fn the_idle_timeout_spares_an_upload_that_outlasts_its_response() {
    loopgroup::block_on(async {
        time::pause();
        let (mut client, received) = answered_upload(Duration::ZERO).await;
        for (pause, flags) in [(50, 0), (50, 0), (50, END_STREAM)] {
            time::sleep(Duration::from_secs(pause)).await;
            let part = frame(DATA, flags, 1, b"part");
            client.write_all(&part).await.unwrap();
        }
        assert_eq!(received.recv().await.unwrap(), Some(12));
        let ended = time::now();
        next_frame(&mut client, GOAWAY).await;
        assert_eq!((time::now() - ended).as_secs(), 75);
    });
}

#[test]
fn a_whole_upload_can_be_read_after_its_connection_has_closed() {
    loopgroup::block_on(async {
        time::pause();
        let (mut client, received) = answered_upload(NEVER).await;
        let all = frame(DATA, END_STREAM, 1, b"all");
        client.write_all(&all).await.unwrap();
        assert_eq!(received.recv().await.unwrap(), Some(3));
    });
}

#[test]
fn streams_that_end_early_leave_the_connection_idle() {
    const CONNECT: &[u8] = b"\x02\x07CONNECT\x01\x03a:1";
    const CANCEL: [u8; 4] = [0, 0, 0, 8];
    let head = |flags, block| frame(HEADERS, END_HEADERS | flags, 1, block);
    loopgroup::block_on(async {
        time::pause();
        for (what, frames) in [
            ("a body that nobody wants", head(0, POST_ROOT)),
            ("a malformed head", head(0, &[0x82])),
            ("a tunnel that is dropped", head(0, CONNECT)),
            (
                "a reset",
                [head(0, GET_ROOT), frame(RST_STREAM, 0, 1, &CANCEL)].concat(),
            ),
        ] {
            let (mut client, channel) = UnixChannel::pair().unwrap();
            client
                .write_all(&[greeting(), frames].concat())
                .await
                .unwrap();
            let empty = service_fn(async |_| Ok::<_, Infallible>(Response::<String>::default()));
            let served = time::timeout(Duration::from_secs(76), serve(channel, empty)).await;
            assert!(matches!(served, Ok(Ok(()))), "{what}: {served:?}");
        }
    });
}

#[test]
fn a_client_cannot_stay_by_leaving_answers_to_pings_unread() {
    loopgroup::block_on(async {
        let (mut client, channel) = UnixChannel::pair().unwrap();
        time::pause();
        let pings = [greeting(), frame(PING, 0, 0, &[0; 8]).repeat(100_000)].concat();
        spawn_local(async move { client.write_all(&pings).await });
        let served = time::timeout(Duration::from_secs(100), serve(channel, hello())).await;
        assert!(served.is_ok());
    });
}

#[test]
fn a_client_that_leaves_in_mid_request_is_reported() {
    run(async {
        let upload = [greeting(), frame(HEADERS, END_HEADERS, 1, GET_ROOT)].concat();
        for input in [&upload[..], &upload[..upload.len() - 1]] {
            let (mut client, channel) = pair().await;
            client.write_all(input).await.unwrap();
            client.close().await.unwrap();
            let app = Router::new().route("/", get(std::future::pending::<()>));
            let error = serve(channel, app).await.unwrap_err();
            assert_eq!(error.kind(), std::io::ErrorKind::ConnectionAborted);
        }
    });
}

#[test]
fn a_panic_in_a_stream_is_logged_with_the_peer_and_spares_the_connection() {
    isolated(&[], || {
        let (log, lines) = async_channel::unbounded();
        on_log(move |event| {
            if *event.metadata().level() == tracing::Level::ERROR {
                let _ = log.try_send(text_of(event));
            }
        });
        run(async {
            let (client, channel) = pair().await;
            let peer = client.local_addr().unwrap().to_string();
            let faulty = get(async || -> String { panic!("out of cheese") });
            let app = hello().route("/panic", faulty);
            let service = service_fn(move |request: Request<Incoming>| {
                assert!(request.uri().path() != "/in-call", "out of cheese");
                tower::ServiceExt::oneshot(app.clone(), request)
            });
            spawn_local(serve(channel, service));
            let mut sender = http2_client(client).await;
            for path in ["/panic", "/in-call"] {
                sender.send_request(request(path)).await.unwrap_err();
                let line = lines.recv().await.unwrap();
                assert!(
                    line.contains(&peer) && line.contains("out of cheese"),
                    "{line}"
                );
            }
            let response = sender.send_request(request("/")).await.unwrap();
            assert_eq!(text(response).await, "hello");
        });
    });
}
