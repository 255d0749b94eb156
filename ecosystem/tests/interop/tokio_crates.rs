//! Crates that need tokio's runtime, on loops that have it.

use std::convert::Infallible;
use std::future::pending;
use std::net::SocketAddr;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;

use async_tungstenite::tungstenite::Message;
use axum::Router;
use axum::extract::ws::{WebSocket, WebSocketUpgrade};
use axum::http::StatusCode;
use axum::http::uri::PathAndQuery;
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::routing::get;
use futures::{FutureExt, StreamExt, stream};
use loopgroup::interop::hyper1;
use loopgroup::{EventLoop, EventLoopGroup, shutting_down};
use rustix::process::{Signal, getpid, kill_process};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Notify, mpsc};
use tonic::transport::{self, server::TcpIncoming};
use tonic_prost::ProstCodec;
use tower::service_fn;
use tower_http::{services::ServeDir, timeout::TimeoutLayer};

use crate::fixtures::*;
use crate::reactors::assert_no_other_reactor;
use crate::support::{PATIENCE, isolated, run};

/// Its shutdown ends only when its tasks do.
pub(crate) fn tokio_group(size: usize) -> EventLoopGroup {
    let builder = EventLoopGroup::builder().size(size).with_tokio();
    builder.shutdown_timeout(NEVER).build().unwrap()
}

pub(crate) fn run_on_a_tokio_loop(test: impl AsyncFnOnce() + Send + 'static) {
    let group = tokio_group(1);
    run(group.spawn_with(test)).unwrap();
}

async fn fetch(addr: SocketAddr, path: &str) -> (u16, String) {
    let url = format!("http://{addr}{path}").parse().unwrap();
    let response = hyper1::client::<String>().get(url).await.unwrap();
    (response.status().as_u16(), text(response).await)
}

fn loop_name() -> String {
    EventLoop::current().unwrap().name().to_owned()
}

#[test]
fn tower_https_timeout_ends_a_stuck_handler() {
    run(async {
        let timeout = TimeoutLayer::with_status_code(StatusCode::GATEWAY_TIMEOUT, SOON);
        let app = Router::new().route("/", get(pending::<()>)).layer(timeout);
        let group = tokio_group(1);
        let server = serve_app(&group, app).await;
        assert_eq!(fetch(server.local_addr(), "/").await.0, 504);
    });
}

#[test]
fn tower_https_serve_dir_sends_a_file() {
    run(async {
        let files = ServeDir::new(env!("CARGO_MANIFEST_DIR"));
        let group = tokio_group(1);
        let server = serve_app(&group, Router::new().fallback_service(files)).await;
        let manifest = fetch(server.local_addr(), "/Cargo.toml").await;
        assert_eq!(manifest, (200, include_str!("../../Cargo.toml").into()));
        assert_eq!(fetch(server.local_addr(), "/missing").await.0, 404);
        assert!(group.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn axums_websocket_stays_on_its_loop_and_a_drain_waits_for_it() {
    let talk = async |upgrade: WebSocketUpgrade| {
        let (home, drain) = (thread::current().id(), shutting_down());
        upgrade.on_upgrade(async move |mut socket: WebSocket| {
            assert_eq!(thread::current().id(), home);
            drain.await;
            socket.send("last words?".into()).await.unwrap();
            let answer = socket.recv().await.unwrap().unwrap();
            socket.send(answer).await.unwrap();
        })
    };
    run(async {
        let group = tokio_group(2);
        let server = serve_app(&group, Router::new().route("/", get(talk))).await;
        let channel = dial(server.local_addr(), b"").await;
        let connected = async_tungstenite::client_async("ws://test/", channel).await;
        let (mut socket, _) = connected.unwrap();

        let drained = group.shutdown_gracefully();
        let question = socket.next().await.unwrap().unwrap();
        assert_eq!(question, Message::text("last words?"));
        socket.send("bye".into()).await.unwrap();
        assert_eq!(socket.next().await.unwrap().unwrap(), Message::text("bye"));
        drop(socket);
        assert!(drained.await.is_clean());
    });
}

#[test]
fn axums_sse_is_kept_alive_until_its_servers_drain() {
    let events = async || {
        let silence = stream::pending::<Result<Event, Infallible>>();
        let keep_alive = KeepAlive::new().interval(SOON).text("still here");
        Sse::new(silence.take_until(shutting_down())).keep_alive(keep_alive)
    };
    run(async {
        let group = tokio_group(1);
        let server = serve_app(&group, Router::new().route("/", get(events))).await;
        let mut client = dial(server.local_addr(), GET).await;
        for _ in 0..2 {
            read_through(&mut client, ": still here\n\n").await;
        }
        let (report, rest) = futures::join!(server.shutdown_gracefully(), read_rest(client));
        assert!(report.is_clean(), "{report}");
        assert!(rest.ends_with(b"\r\n0\r\n\r\n"));
    });
}

#[test]
fn axums_serve_answers_a_request_in_flight_through_a_drain() {
    run(async {
        let begun = Arc::new(Notify::new());
        let has_begun = begun.clone();
        let answer = async move || {
            begun.notify_one();
            shutting_down().await;
            tokio::time::sleep(SOON).await;
            loop_name()
        };
        let group = tokio_group(1);
        let listener = group.spawn(tokio::net::TcpListener::bind("127.0.0.1:0"));
        let listener = listener.await.unwrap().unwrap();
        let addr = listener.local_addr().unwrap();
        let served = group.spawn(async {
            let server = axum::serve(listener, Router::new().route("/", get(answer)));
            server.with_graceful_shutdown(shutting_down()).await
        });

        let drain = has_begun.notified().then(|()| group.shutdown_gracefully());
        let (response, report) = futures::join!(fetch(addr, "/"), drain);
        assert_eq!(response, (200, group.loops()[0].name().to_owned()));
        assert!(report.is_clean(), "{report}");
        served.await.unwrap().unwrap();
    });
}

#[test]
fn reqwest_needs_with_tokio_and_then_starts_no_thread() {
    isolated(&[], || {
        run(async {
            let (plain, group) = (patient_group(1), tokio_group(2));
            let server = serve_app(&plain, hello()).await;
            let url = format!("http://{}/", server.local_addr());
            let client = reqwest::Client::builder().no_proxy().build().unwrap();
            let fetch = async move || client.get(url).send().await?.text().await;

            let refusal = plain.spawn_with(fetch.clone()).await.unwrap_err();
            let refusal = refusal.to_string();
            assert!(refusal.contains("there is no reactor running"), "{refusal}");

            for body in group.on_each_loop(fetch).await.unwrap() {
                assert_eq!(body.unwrap(), "hello");
            }
            assert_no_other_reactor(std::process::id());
            assert!(group.shutdown_gracefully().await.is_clean());
        });
    });
}

#[test]
fn tonics_transport_serves_calls_and_enforces_their_timeouts() {
    let codec = ProstCodec::<String, String>::default;
    let greet = async |request: tonic::Request<String>| match request.get_ref().as_str() {
        "nobody" => pending().await,
        name => Ok(tonic::Response::new(format!("{name} on {}", loop_name()))),
    };
    let service = service_fn(
        move |request: hyper::Request<tonic::body::Body>| async move {
            let mut grpc = tonic::server::Grpc::new(codec());
            Ok::<_, Infallible>(grpc.unary(service_fn(greet), request).await)
        },
    );
    run_on_a_tokio_loop(async move || {
        let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).unwrap();
        let url = format!("http://{}", incoming.local_addr().unwrap());
        tokio::spawn(transport::Server::builder().serve_with_incoming(service, incoming));

        let endpoint = transport::Channel::from_shared(url).unwrap();
        let mut client = tonic::client::Grpc::new(endpoint.connect().await.unwrap());
        let mut call = async |name: &str, timeout| {
            let mut request = tonic::Request::new(name.to_owned());
            request.set_timeout(timeout);
            client.ready().await.unwrap();
            let path = PathAndQuery::from_static("/demo.Greeter/Greet");
            client.unary(request, path, codec()).await
        };
        let reply = call("you", NEVER).await.unwrap().into_inner();
        assert_eq!(reply, format!("you on {}", loop_name()));
        let status = call("nobody", SOON).await.unwrap_err();
        assert_eq!(status.message(), "Timeout expired");
    });
}

#[test]
fn tokios_fs_writes_and_reads_back() {
    run_on_a_tokio_loop(async || {
        let path = format!("{}/fs-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
        let written = pattern(3 << 20);
        let mut file = tokio::fs::File::create(&path).await.unwrap();
        file.write_all(&written).await.unwrap();
        file.flush().await.unwrap();
        assert!(tokio::fs::read(&path).await.unwrap() == written);
        tokio::fs::remove_file(&path).await.unwrap();
    });
}

#[test]
fn tokios_process_pipes_through_a_child_and_reaps_it() {
    run_on_a_tokio_loop(async || {
        let mut command = tokio::process::Command::new("sh");
        command.args(["-c", "cat; exit 3"]);
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();

        // More than a pipe holds, so that both directions have to wait.
        let (mut input, sent) = (child.stdin.take().unwrap(), pattern(1 << 20));
        let feed = async {
            input.write_all(&sent).await.unwrap();
            drop(input);
        };
        let output = futures::join!(feed, child.wait_with_output()).1.unwrap();
        assert_eq!(output.status.code(), Some(3));
        assert!(output.stdout == sent);
    });
}

#[test]
fn tokios_signal_reaches_every_loop() {
    isolated(&[], || {
        run(async {
            let group = tokio_group(2);
            let (listening, mut ready) = mpsc::unbounded_channel();
            let heard = group.on_each_loop(async move || {
                let mut signals = signal(SignalKind::user_defined1()).unwrap();
                listening.send(()).unwrap();
                signals.recv().await
            });
            let send = async {
                for _ in group.loops() {
                    ready.recv().await.unwrap();
                }
                kill_process(getpid(), Signal::USR1).unwrap();
            };
            assert_eq!(futures::join!(heard, send).0.unwrap(), [Some(()); 2]);
        });
    });
}

#[test]
fn tokios_join_set_runs_its_tasks_on_the_loop_and_aborts_them() {
    run_on_a_tokio_loop(async || {
        let mut set = tokio::task::JoinSet::new();
        set.spawn(pending());
        set.spawn(loopgroup::time::sleep(SOON).map(|()| loop_name()));
        assert_eq!(set.join_next().await.unwrap().unwrap(), loop_name());
        set.abort_all();
        assert!(set.join_next().await.unwrap().unwrap_err().is_cancelled());
    });
}

#[tokio::test]
async fn a_tokio_test_starts_queries_and_drains_a_group() {
    let test = async {
        let group = tokio_group(2);
        let spawned = async || tokio::spawn(async { loop_name() }).await.unwrap();
        let server = serve_app(&group, Router::new().route("/", get(spawned))).await;

        let client = reqwest::Client::builder().no_proxy().build().unwrap();
        let response = client.get(format!("http://{}/", server.local_addr()));
        let name = response.send().await.unwrap().text().await.unwrap();
        assert!(group.loops().iter().any(|it| it.name() == name), "{name}");
        assert!(group.shutdown_gracefully().await.is_clean());
    };
    tokio::time::timeout(PATIENCE, test).await.unwrap();
}

#[test]
fn a_handlers_first_lines_run_in_the_tokio_runtime_of_its_own_loop() {
    run(async {
        let (group, (report, mut reports)) = (tokio_group(2), mpsc::unbounded_channel());
        let handler = move |_: loopgroup::net::TcpChannel| {
            let (here, there) = (loop_name(), tokio::spawn(async { loop_name() }));
            async move {
                report
                    .send((here, there.await?))
                    .map_err(std::io::Error::other)
            }
        };
        let bootstrap = loopgroup::ServerBootstrap::new(&group, &group).reuse_port(true);
        let server = bootstrap
            .child_handler(handler)
            .bind("127.0.0.1:0")
            .await
            .unwrap();
        for _ in 0..32 {
            let _client = std::net::TcpStream::connect(server.local_addr()).unwrap();
            let (here, there) = reports.recv().await.unwrap();
            assert_eq!(here, there);
        }
    });
}
