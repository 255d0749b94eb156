//! HTTP's body and write-stall timeouts and its maximum age, on a test channel's clock.

use std::io::ErrorKind;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::extract::Request;
use http_body_util::BodyExt;
use hyper::Response;
use hyper::body::Incoming;
use hyper::service::service_fn;
use loopgroup::interop::hyper1::Http;
use loopgroup::pipeline::TestChannel;
use loopgroup::time;

use crate::fixtures::*;
use crate::support::run;

const LIMIT: Duration = Duration::from_secs(10);
const LONG: Duration = Duration::from_secs(100);

fn strict() -> Http {
    (Http::new().header_timeout(NEVER).idle_timeout(NEVER))
        .body_timeout(LIMIT)
        .write_stall_timeout(LIMIT)
}

/// `/late` waits before it reads the body and again behind that, and `/index.html` has a large answer.
async fn respond(request: Request<Incoming>) -> Result<Response<Body>, hyper::Error> {
    let path = request.uri().path().to_owned();
    let pause = || {
        time::sleep(if path == "/late" {
            LONG
        } else {
            Duration::ZERO
        })
    };
    pause().await;
    let len = request.collect().await?.to_bytes().len();
    pause().await;
    Ok(Response::new(match &*path {
        "/index.html" => pattern(1 << 20).into(),
        _ => format!("got {len}.").into(),
    }))
}

fn served(http: Http, opening: impl AsRef<[u8]>) -> TestChannel {
    let channel =
        TestChannel::new(async move |stream| http.serve(stream, service_fn(respond)).await);
    let mut channel = channel.unwrap();
    channel.push(opening);
    channel
}

fn has(bytes: &Bytes, text: &str) -> bool {
    String::from_utf8_lossy(bytes).contains(text)
}

/// Does `meanwhile` each second, until the connection is reset within one to two limits.
#[track_caller]
fn assert_is_cut(
    mut channel: TestChannel,
    word: &str,
    mut meanwhile: impl FnMut(&mut TestChannel),
) {
    let is_cut = |_: &_| {
        meanwhile(&mut channel);
        channel.advance(LIMIT / 10);
        channel.is_aborted()
    };
    let second = (1..=30).find(is_cut).expect("it was never cut");
    assert!((10..=20).contains(&second), "{second}");
    let error = channel.result().unwrap().unwrap_err();
    assert!(
        error.kind() == ErrorKind::TimedOut && error.to_string().contains(word),
        "{error}"
    );
    assert_eq!(channel.info().event_loop().metrics().stalled_peers, 1);
}

const SIZED: &str = "POST / HTTP/1.1\r\ncontent-length: 5\r\n\r\n";
const CHUNKED: &str = "POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\n\r\n";

#[test]
fn an_http1_body_that_stalls_is_cut_wherever_it_stops() {
    for opening in [
        SIZED.to_owned(),
        format!("{SIZED}abcde{SIZED}abcd"),
        format!("{CHUNKED}0\r\n\r\n{CHUNKED}5\r\nab"),
        format!("{CHUNKED}1\r\na\r\n"),
        format!("{CHUNKED}0\r\n"),
    ] {
        assert_is_cut(served(strict(), opening), "request's body", |_| {});
    }
}

#[test]
fn an_http1_body_that_moves_a_slow_service_and_an_idle_connection_are_spared() {
    let mut channel = served(strict(), SIZED);
    for _ in 0..5 {
        channel.advance(LIMIT * 9 / 10);
        channel.push("x");
    }
    channel.advance(LONG);
    assert!(has(&channel.take(), "got 5."));
    channel.push("POST /late HTTP/1.1\r\ncontent-length: 1000000\r\n\r\n");
    channel.push(pattern(1_000_000));
    channel.push(format!(
        "GET /late HTTP/1.1\r\n\r\n{CHUNKED}2\r\nab\r\n0\r\n\r\n"
    ));
    channel.advance(5 * LONG);
    let answers = channel.take();
    assert!(
        ["got 1000000.", "got 0.", "got 2."]
            .iter()
            .all(|it| has(&answers, it))
    );
    assert!(!channel.is_closed());
}

#[test]
fn by_default_a_body_may_stall_for_60_s_in_either_version() {
    for (http, is_cut) in [(Http::new(), true), (Http::new().body_timeout(None), false)] {
        let mut new = http2(http.clone(), 65_535);
        new.push(head(1, "/", false));
        for mut channel in [served(http, SIZED), new] {
            channel.advance(Duration::from_secs(59));
            assert!(!channel.is_closed());
            channel.advance(Duration::from_secs(17));
            assert_eq!(channel.is_aborted(), is_cut);
        }
    }
}

#[test]
fn an_answered_http2_stream_may_be_silent_only_if_it_is_grpc() {
    for (kind, is_cut) in [("application/grpc+proto", false), ("text/plain", true)] {
        let echo = move |request: Request<Incoming>| async move {
            Response::builder()
                .header("content-type", kind)
                .body(request.into_body())
        };
        let serve = async move |stream| strict().serve(stream, service_fn(echo)).await;
        let mut channel = TestChannel::new(serve).unwrap();
        channel.push([PREFACE, &frame(SETTINGS, 0, 0, &[]), &head(1, "/", false)].concat());
        channel.advance(LONG);
        assert_eq!(channel.is_aborted(), is_cut);
    }
}

// HTTP/2, frame by frame.

/// A POST's head, with a literal path.
fn head(stream: u32, path: &str, ends: bool) -> Vec<u8> {
    let fields = [&[0x83, 0x86, 0x04, path.len() as u8], path.as_bytes()].concat();
    frame(HEADERS, END_HEADERS | u8::from(ends), stream, &fields)
}

fn http2(http: Http, window: u32) -> TestChannel {
    let settings = frame(
        SETTINGS,
        0,
        0,
        &[[0, 4].as_slice(), &window.to_be_bytes()].concat(),
    );
    let mut channel = served(http, [PREFACE, &settings].concat());
    channel.push(frame(SETTINGS, 1, 0, &[]));
    channel
}

fn kinds(mut bytes: &[u8]) -> Vec<u8> {
    let next = || {
        let &[l0, l1, l2, kind] = bytes.first_chunk()?;
        bytes = &bytes[9 + u32::from_be_bytes([0, l0, l1, l2]) as usize..];
        Some(kind)
    };
    std::iter::from_fn(next).collect()
}

fn chatter(channel: &mut TestChannel) {
    channel.push(frame(PING, 0, 0, &[0; 8]));
}

#[test]
fn an_http2_body_that_stalls_is_cut_despite_pings_and_empty_frames() {
    let mut channel = http2(strict(), 65_535);
    channel.push([head(1, "/", false), frame(DATA, 0, 1, b"some")].concat());
    assert_is_cut(channel, "request's body", |channel| {
        chatter(channel);
        channel.push(frame(DATA, 0, 1, &[]));
    });
}

#[test]
fn an_http2_body_that_the_server_holds_back_is_spared() {
    for limit in [0, 1] {
        let narrow = strict().http2(|hyper| match limit {
            0 => hyper.initial_stream_window_size(1000),
            _ => hyper.initial_connection_window_size(65_535),
        });
        let mut channel = http2(narrow, 65_535);
        channel.push(head(1, "/late", false));
        for piece in pattern([1000, 65_535][limit]).chunks(16_000) {
            channel.push(frame(DATA, 0, 1, piece));
        }
        channel.advance(LONG + LIMIT / 2);
        channel.push(frame(DATA, 1, 1, b"x"));
        channel.advance(LONG);
        assert!(has(&channel.take(), ["got 1001.", "got 65536."][limit]));
    }
}

#[test]
fn an_http2_client_that_gives_no_window_is_cut_and_one_that_gives_little_is_not() {
    // The stream's window runs out, and then the connection's.
    for (window, starved) in [(0, 1), (1000, 1), (1 << 30, 0)] {
        let mut channel = http2(strict(), window);
        channel.push(head(1, "/index.html", true));
        for _ in 0..10 {
            channel.advance(LIMIT * 9 / 10);
            channel.push(frame(WINDOW_UPDATE, 0, starved, &[0, 0, 0, 1]));
        }
        assert_is_cut(channel, "of a response", chatter);
    }
}

#[test]
fn a_stalled_stream_sends_the_client_away_but_lets_the_others_finish() {
    let mut channel = http2(strict(), 65_535);
    channel.push([head(1, "/", false), head(3, "/late", true)].concat());
    channel.advance(2 * LIMIT);
    assert!(kinds(&channel.take()).contains(&GOAWAY) && !channel.is_closed());
    channel.advance(2 * LONG);
    assert!(has(&channel.take(), "got 0.") && channel.is_aborted());
}

#[test]
fn an_unfinished_head_does_not_spare_a_stalled_stream() {
    let mut channel = http2(strict(), 65_535);
    channel.push([head(1, "/", false), frame(HEADERS, END_STREAM, 3, &[0x83])].concat());
    assert_is_cut(channel, "request's body", |_| {});
}

#[test]
fn a_request_behind_the_last_goaway_does_not_spare_a_stalled_stream() {
    for is_in_one_read in [false, true] {
        let mut channel = http2(strict().max_age(LIMIT / 10), 65_535);
        channel.push(head(1, "/", false));
        channel.advance(LIMIT / 10);
        // The last GOAWAY waits for the answer to a ping.
        let output = channel.take();
        let ping = &output[output.len() - 17..];
        assert_eq!(kinds(ping), [PING]);
        let input = [frame(PING, 1, 0, &ping[9..]), head(3, "/", true)];
        match is_in_one_read {
            true => channel.push(input.concat()),
            false => input.iter().for_each(|frame| channel.push(frame)),
        }
        channel.advance(2 * LIMIT);
        assert!(channel.is_aborted());
    }
}

#[test]
fn the_shortest_timeout_does_not_make_an_http2_connection_spin() {
    let mut channel = http2(strict().body_timeout(Duration::from_nanos(1)), 65_535);
    channel.push(head(1, "/late", true));
    channel.advance(SOON);
    assert!(!channel.is_closed());
}

#[test]
fn a_client_that_does_not_read_is_cut_in_either_version() {
    let mut old = served(strict(), "");
    old.stall();
    old.push("GET /index.html HTTP/1.1\r\n\r\n");
    assert_is_cut(old, "taken no output", |_| {});

    let mut new = http2(strict(), 1 << 30);
    new.stall();
    new.push(
        [
            frame(WINDOW_UPDATE, 0, 0, &[1, 0, 0, 0]),
            head(1, "/index.html", true),
        ]
        .concat(),
    );
    assert_is_cut(new, "taken no output", chatter);
}

#[test]
fn over_tcp_a_client_that_does_not_read_is_reset() {
    run(async {
        let (group, http) = (patient_group(1), Http::new().write_stall_timeout(SOON));
        let endless = async |_| {
            let chunks = futures::stream::repeat_with(|| std::io::Result::Ok(vec![0; 1 << 16]));
            std::io::Result::Ok(Response::new(Body::from_stream(chunks)))
        };
        let server = listen(&group, async move |channel| {
            http.serve(channel, service_fn(endless)).await
        });
        let client = dial(server.await.local_addr(), GET).await;
        client.closed().await;
        assert_eq!(group.metrics().stalled_peers, 1);
    });
}

#[test]
fn at_its_age_an_http1_connection_answers_one_more_request_and_says_that_it_closes() {
    let mut channel = served(Http::new().max_age(LIMIT), GET);
    assert!(!has(&channel.take(), "connection: close"));
    channel.advance(2 * LIMIT);
    channel.push(GET);
    assert!(has(&channel.take(), "connection: close"));
    channel.result().unwrap().unwrap();
    assert_eq!(channel.info().event_loop().metrics().aged_out, 1);
}

#[test]
fn at_its_age_an_http2_connection_is_sent_away_and_finishes_its_requests() {
    let mut channel = http2(Http::new().max_age(LIMIT), 65_535);
    channel.push(head(1, "/late", true));
    channel.advance(LIMIT * 9 / 10);
    assert!(!kinds(&channel.take()).contains(&GOAWAY));
    channel.advance(LIMIT * 11 / 10);
    assert!(kinds(&channel.take()).contains(&GOAWAY));
    channel.advance(2 * LONG);
    assert!(has(&channel.take(), "got 0.") && !channel.is_aborted());
    channel.result().unwrap().unwrap();
}

#[test]
fn a_body_that_the_service_has_dropped_is_not_waited_for() {
    let ignore = async |request: Request<Incoming>| {
        drop(request);
        time::sleep(LONG).await;
        Ok::<_, hyper::Error>(Response::new(Body::from("done")))
    };
    let serve = async move |stream| strict().serve(stream, service_fn(ignore)).await;
    let mut channel = TestChannel::new(serve).unwrap();
    channel.push("POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 2\r\n\r\n");
    channel.advance(LIMIT / 10);
    channel.push("ab");
    channel.advance(LONG);
    assert!(!channel.is_aborted() && has(&channel.take(), "done"));
}
