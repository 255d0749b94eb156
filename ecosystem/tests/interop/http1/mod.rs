//! Serving HTTP/1, and what happens before the version is known.

mod keep_alive;
mod timeouts;

use std::cell::Cell;
use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use axum::routing::get;
use axum::{Extension, Router};
use bytes::Bytes;
use futures::{AsyncReadExt, AsyncWriteExt, FutureExt};
use http_body_util::{BodyExt, Full};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::interop::hyper1::{Http, Io, serve};
use loopgroup::net::ChannelInfo;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::time;

use crate::fixtures::*;
use crate::support::run;

/// Openings that stop short of a request.
const UNFINISHED: [&[u8]; 4] = [
    b"",
    b"P",
    b"PRI * HTTP/2.0\r\n\r\nS",
    b"GET / HTTP/1.1\r\nhost: te",
];

fn patient() -> Http {
    Http::new().header_timeout(None)
}

#[test]
fn a_hyper_service_need_not_be_send() {
    run(async {
        let (mut client, channel) = pair().await;
        let hits = Rc::new(Cell::new(0));
        let count = service_fn(move |_| {
            let hits = hits.clone();
            async move {
                yield_now().await;
                hits.set(hits.get() + 1);
                Ok::<_, Infallible>(Response::new(format!("hit {}", hits.get())))
            }
        });
        let served = spawn_local(serve(channel, count));
        client.write_all(&GET.repeat(3)).await.unwrap();
        let replies = read_through(&mut client, "hit 3").await;
        assert_eq!(replies.matches("200 OK").count(), 3);
        drop(client);
        served.await.unwrap().unwrap();
    });
}

#[test]
fn serving_a_router_is_send() {
    run(async {
        let (mut client, channel) = pair().await;
        let here = channel.event_loop().clone();
        here.spawn(async move { serve(channel, hello()).await });
        client.write_all(GET).await.unwrap();
        assert!(
            read_through(&mut client, "hello")
                .await
                .starts_with("HTTP/1.1 200")
        );
    });
}

#[cfg(unix)]
#[test]
fn a_unix_channel_is_served() {
    run(async {
        let (mut client, channel) = loopgroup::net::UnixChannel::pair().unwrap();
        spawn_local(serve(channel, hello()));
        client.write_all(GET).await.unwrap();
        assert!(
            read_through(&mut client, "hello")
                .await
                .starts_with("HTTP/1.1 200")
        );
    });
}

#[test]
fn a_request_knows_its_peer() {
    run(async {
        let (mut client, channel) = pair().await;
        let peer = async |Extension(info): Extension<ChannelInfo>| {
            format!("{}!", info.peer_addr().unwrap())
        };
        spawn_local(serve(channel, Router::new().route("/", get(peer))));
        client.write_all(GET).await.unwrap();
        let expected = format!("\r\n{}!", client.local_addr().unwrap());
        assert!(read_through(&mut client, "!").await.ends_with(&expected));
    });
}

#[test]
fn the_channel_info_can_be_left_out() {
    run(async {
        let (mut client, channel) = pair().await;
        let show = async |request: axum::extract::Request| {
            format!("{:?}!", request.extensions().get::<ChannelInfo>())
        };
        let app = Router::new().route("/", get(show));
        spawn_local(Http::new().channel_info(false).serve(channel, app));
        client.write_all(GET).await.unwrap();
        assert!(read_through(&mut client, "!").await.ends_with("None!"));
    });
}

#[test]
fn an_offer_to_upgrade_to_h2c_is_answered_in_http1() {
    run(async {
        let (mut client, channel) = pair().await;
        spawn_local(serve(channel, hello()));
        let offer = b"GET / HTTP/1.1\r\nhost: test\r\nconnection: upgrade, http2-settings\r\n\
            upgrade: h2c\r\nhttp2-settings: \r\n\r\n";
        client.write_all(offer).await.unwrap();
        let response = read_through(&mut client, "hello").await;
        assert!(response.starts_with("HTTP/1.1 200"), "{response}");
    });
}

#[test]
fn a_request_that_starts_like_the_preface_is_http1() {
    run(async {
        let (mut client, channel) = pair().await;
        client.write_all(b"P").await.unwrap();
        channel.peek(&mut [0]).await.unwrap();
        let mut served = Box::pin(serve(channel, hello()));
        assert!(futures::poll!(&mut served).is_pending());
        spawn_local(served);
        client.write_all(b"UT / HTTP/1.1\r\n\r\n").await.unwrap();
        assert_eq!(
            read_through(&mut client, "\r\n").await,
            "HTTP/1.1 405 Method Not Allowed\r\n"
        );
    });
}

#[test]
fn connections_with_no_request_in_progress_do_not_hold_up_a_drain() {
    for whole_group in [true, false] {
        run(async {
            let group = patient_group(1);
            let server = listen(&group, async |channel| {
                patient().serve(channel, hello()).await
            })
            .await;
            let mut clients = Vec::new();
            for opening in UNFINISHED {
                clients.push(dial(server.local_addr(), opening).await);
            }
            for next in [&b""[..], b"GET / HT"] {
                let mut kept_alive = dial(server.local_addr(), &[GET, next].concat()).await;
                read_through(&mut kept_alive, "hello").await;
                clients.push(kept_alive);
            }
            assert_eq!(server.metrics().open, 6);

            let drain = if whole_group {
                group.shutdown_gracefully()
            } else {
                server.shutdown_gracefully()
            };
            assert!(drain.await.is_clean());
            for client in clients {
                assert_eq!(read_rest(client).await, b"");
            }
        });
    }
}

#[test]
fn a_request_in_progress_is_answered_in_a_drain() {
    run(async {
        let (begun, has_begun) = async_channel::bounded(1);
        let slow = get(move || async move {
            begun.send(()).await.unwrap();
            loopgroup::shutting_down().await;
            time::sleep(SOON).await;
            "done"
        });
        let (group, app) = (patient_group(1), Router::new().route("/", slow));
        let server = listen(&group, async |channel| patient().serve(channel, app).await).await;
        let client = dial(server.local_addr(), GET).await;
        has_begun.recv().await.unwrap();
        assert!(server.shutdown_gracefully().await.is_clean());
        let reply = String::from_utf8(read_rest(client).await).unwrap();
        assert!(
            reply.contains("connection: close") && reply.ends_with("done"),
            "{reply}"
        );
        group.shutdown_gracefully().await;
    });
}

#[test]
fn a_last_response_survives_input_that_nobody_reads() {
    run(async {
        let (group, app) = (
            patient_group(1),
            Router::new().route("/", get(async || pattern(30_000))),
        );
        let server = serve_app(&group, app).await;
        let mut client = dial_narrowly(
            server.local_addr(),
            b"GET / HTTP/1.1\r\nconnection: close\r\n\r\n",
        )
        .await;
        read_through(&mut client, "\r\n\r\n").await;
        // The turn in which the server wrote the response is over.
        group.submit(|| ()).await.unwrap();
        client.write_all(GET).await.unwrap();
        assert!(read_rest(client).await == pattern(30_000));
        group.shutdown_gracefully().await;
    });
}

/// On poll(2), mio's own sockets are larger.
#[cfg(not(mio_unsupported_force_poll_poll))]
#[test]
fn a_future_that_serves_http1_is_small() {
    run(async {
        let size = size_of_val(&serve(pair().await.0, hello()));
        assert!(size <= 512, "{size} bytes");
    });
}

async fn upgrade_to_echo(request: Request<Incoming>) -> hyper::http::Result<Response<String>> {
    spawn_local(async move {
        let upgraded = Io::new(hyper::upgrade::on(request).await.unwrap());
        let (input, mut output) = futures::AsyncReadExt::split(upgraded);
        futures::io::copy(input, &mut output).await.unwrap();
    });
    Response::builder()
        .status(101)
        .header("upgrade", "echo")
        .body(String::new())
}

#[test]
fn an_upgraded_connection_counts_until_it_is_dropped() {
    run(async {
        let group = patient_group(1);
        let server = listen(&group, async |channel| {
            serve(channel, service_fn(upgrade_to_echo)).await
        })
        .await;
        let upgrade = b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\nearly";
        let mut client = dial(server.local_addr(), upgrade).await;
        assert!(
            read_through(&mut client, "early")
                .await
                .starts_with("HTTP/1.1 101")
        );

        let mut drain = server.shutdown_gracefully();
        client.write_all(b"late").await.unwrap();
        assert_eq!(read_through(&mut client, "late").await, "late");
        assert_eq!(server.metrics().open, 1);
        assert!((&mut drain).now_or_never().is_none());
        drop(client);
        assert!(drain.await.is_clean());
    });
}

#[test]
fn each_way_to_fail_has_its_kind_of_error() {
    async fn outcome(input: &[u8]) -> io::Result<()> {
        let (mut client, channel) = pair().await;
        client.write_all(input).await.unwrap();
        client.close().await.unwrap();
        let failing = service_fn(async |_| Err::<Response<String>, _>("out of cheese"));
        Http::new()
            .http1(|hyper| hyper.half_close(true))
            .serve(channel, failing)
            .await
    }
    run(async {
        outcome(b"").await.unwrap();
        assert_eq!(
            outcome(b"\x16\x03\x01 hello").await.unwrap_err().kind(),
            ErrorKind::InvalidData
        );
        assert_eq!(
            outcome(b"GET / HT").await.unwrap_err().kind(),
            ErrorKind::ConnectionAborted
        );
        let error = outcome(GET).await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Other && error.to_string().ends_with("out of cheese"),
            "{error}"
        );
    });
}

#[test]
fn a_half_close_drops_the_request_unless_it_is_allowed() {
    run(async {
        for allowed in [false, true] {
            let (mut client, channel) = pair().await;
            client.write_all(GET).await.unwrap();
            client.close().await.unwrap();
            let wait = if allowed { SOON } else { NEVER };
            let app = Router::new().route("/", get(move || time::sleep(wait)));
            let http = Http::new().http1(|hyper| hyper.half_close(allowed));
            assert_eq!(http.serve(channel, app).await.is_ok(), allowed);
            assert_eq!(read_rest(client).await.is_empty(), !allowed);
        }
    });
}

#[test]
fn dropping_the_future_leaves_an_upgraded_connection_open() {
    run(async {
        let (mut client, channel) = pair().await;
        let served = spawn_local(serve(channel, service_fn(upgrade_to_echo)));
        client.write_all(UPGRADE).await.unwrap();
        read_through(&mut client, "\r\n\r\n").await;
        served.abort();
        served.await.unwrap_err();
        client.write_all(b"late").await.unwrap();
        read_through(&mut client, "late").await;
    });
}

#[test]
fn axums_connect_info_needs_no_layer() {
    use axum::extract::ConnectInfo;

    run(async {
        let (mut client, channel) = pair().await;
        let peer = async |ConnectInfo(peer): ConnectInfo<std::net::SocketAddr>| format!("{peer}!");
        let app = Router::new().route("/", get(peer));
        spawn_local(serve(channel, app));
        client.write_all(GET).await.unwrap();
        let expected = format!("\r\n{}!", client.local_addr().unwrap());
        assert!(read_through(&mut client, "!").await.ends_with(&expected));
    });
}

#[test]
fn a_service_that_fails_does_not_cost_the_client_an_earlier_response() {
    const LEN: usize = 256 << 10;
    run(async {
        let listener = loopgroup::net::TcpListener::bind("127.0.0.1:0")
            .await
            .unwrap();
        let requests = [GET, b"GET /fail HTTP/1.1\r\n\r\n"].concat();
        let mut client = dial_narrowly(listener.local_addr().unwrap(), &requests).await;
        let channel = listener.accept().await.unwrap().0;
        let (failing, mut failures) = futures::channel::mpsc::unbounded();
        let service = service_fn(move |request: Request<Incoming>| {
            std::future::ready(match request.uri().path() {
                "/" => Ok(Response::new(Full::new(Bytes::from(pattern(LEN))))),
                _ => Err(io::Error::other(format!(
                    "{:?}",
                    failing.unbounded_send(())
                ))),
            })
        });
        let served = spawn_local(serve(channel, service));
        futures::StreamExt::next(&mut failures).await;
        client.write_all(GET).await.unwrap();
        assert!(read_rest(client).await.ends_with(&pattern(LEN)));
        assert_eq!(served.await.unwrap().unwrap_err().kind(), ErrorKind::Other);
    });
}

#[test]
fn pipelined_responses_are_gathered_but_none_waits_for_a_later_one() {
    use loopgroup::net::Channel;

    run(async {
        let (mut client, server) = pair().await;
        // Each response tells how much of the earlier ones the client could have read by then.
        let watched = loopgroup::net::socket2::SockRef::from(&client)
            .try_clone()
            .unwrap();
        let arrived = move || rustix::io::ioctl_fionread(&watched).unwrap();
        let arrived = std::sync::Arc::new(arrived);
        let app = Router::new()
            .route(
                "/",
                get(move || async move { format!("saw {}!", arrived()) }),
            )
            .route("/never", get(std::future::pending::<()>));
        let info = server.info().clone();
        spawn_local(serve(server, app));
        let never = b"GET /never HTTP/1.1\r\n\r\n";
        client
            .write_all(&[&GET.repeat(8)[..], never].concat())
            .await
            .unwrap();
        for _ in 0..8 {
            assert!(read_through(&mut client, "!").await.ends_with("saw 0!"));
        }
        assert_eq!(info.bytes_written(), client.info().bytes_read());
    });
}
