//! A connection between requests: taking hyper's part of it apart, and telling its client that it closes.

use loopgroup::pipeline::TestChannel;
use proptest::collection::vec;
use proptest::prelude::*;

use super::*;

const MILLI: Duration = Duration::from_millis(1);

/// Answers with the request's body. `/slow` waits first, `/close` closes and `/stream` gives no length.
async fn respond(request: Request<Incoming>) -> hyper::http::Result<Response<axum::body::Body>> {
    let path = request.uri().path().to_owned();
    if path == "/slow" {
        time::sleep(300 * MILLI).await;
    }
    let body = request.collect().await.unwrap().to_bytes();
    let once = futures::stream::iter([io::Result::Ok(body.clone())]);
    match &*path {
        "/close" => Response::builder()
            .header("connection", "Close")
            .body(body.into()),
        "/stream" => Response::builder().body(axum::body::Body::from_stream(once)),
        _ => Response::builder().body(body.into()),
    }
}

fn served(http: Http) -> TestChannel {
    TestChannel::new(async move |stream| http.serve(stream, service_fn(respond)).await).unwrap()
}

fn connection_headers(channel: &mut TestChannel) -> Vec<String> {
    let output = String::from_utf8(channel.take().into())
        .unwrap()
        .to_lowercase();
    assert!(output.contains(" 200 ok"), "{output}");
    let values = output
        .lines()
        .filter_map(|line| line.strip_prefix("connection: "));
    values.map(Into::into).collect()
}

#[test]
fn a_client_that_was_just_active_gets_one_more_answer_in_a_drain() {
    for request in [GET, b"GET / HTTP/1.0\r\nconnection: keep-alive\r\n\r\n"] {
        for is_busy in [false, true] {
            let mut channel = served(Http::new());
            for _ in 0..=u8::from(is_busy) {
                channel.push(request);
                assert!(!connection_headers(&mut channel).contains(&"close".into()));
            }
            channel.shutdown_gracefully();
            channel.advance(900 * MILLI);
            channel.push(request);
            assert_eq!(connection_headers(&mut channel), ["close"]);
            channel.result().unwrap().unwrap();
        }
    }
}

#[test]
fn a_drain_closes_a_client_a_second_after_its_last_response() {
    for (idle, is_closed_at_once) in [(500, false), (1000, true)] {
        let mut channel = served(Http::new());
        channel.push(GET);
        channel.advance(idle * MILLI);
        channel.shutdown_gracefully();
        assert_eq!(channel.is_closed(), is_closed_at_once);
        channel.advance(500 * MILLI);
        channel.result().unwrap().unwrap();
    }
}

#[test]
fn a_short_drain_does_not_cut_a_client_that_was_just_active() {
    run(async {
        let group = patient_group(1);
        let server = serve_app(&group, hello()).await;
        let mut client = dial(server.local_addr(), GET).await;
        read_through(&mut client, "hello").await;
        assert!(server.shutdown_within(800 * MILLI).await.is_clean());
    });
}

#[test]
fn an_http10_client_is_promised_keep_alive_only_if_it_gets_it() {
    for (path, option) in [
        ("/", "keep-alive"),
        ("/close", "close"),
        ("/stream", "close"),
    ] {
        let mut channel = served(Http::new());
        channel.push(format!(
            "GET {path} HTTP/1.0\r\nconnection: keep-alive\r\n\r\n"
        ));
        assert_eq!(connection_headers(&mut channel), [option]);
        assert_eq!(channel.is_closed(), option == "close");
    }
}

#[test]
fn an_empty_line_behind_a_body_is_not_the_start_of_a_head() {
    let mut channel = served(Http::new());
    for _ in 0..2 {
        channel.push("POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\nhi\r\n");
        assert!(channel.take().ends_with(b"hi"));
        channel.advance(74_000 * MILLI);
    }
    channel.advance(1000 * MILLI);
    channel.result().unwrap().unwrap();
}

#[test]
fn an_upgrade_keeps_its_place_among_pipelined_requests_and_gets_what_follows() {
    let route = async |request: Request<Incoming>| {
        time::sleep(300 * MILLI).await;
        match request.uri().path() {
            "/" => upgrade_to_echo(request).await,
            path => Response::builder().body(format!("<{path}>")),
        }
    };
    let refused = b"GET /refused HTTP/1.1\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n";
    let input = [
        b"GET /plain HTTP/1.1\r\n\r\n",
        &refused[..],
        UPGRADE,
        &pattern(20_000),
    ]
    .concat();
    for (first, pause) in (1..180).step_by(7).flat_map(|len| [(len, 100), (len, 700)]) {
        let mut channel =
            TestChannel::new(async move |stream| serve(stream, service_fn(route)).await).unwrap();
        channel.push(&input[..first]);
        channel.advance(pause * MILLI);
        channel.stall();
        channel.push(&input[first..]);
        channel.advance(1000 * MILLI);
        channel.resume();
        channel.advance(100_000 * MILLI);
        let output = channel.take();
        let heads = String::from_utf8_lossy(output.strip_suffix(&pattern(20_000)[..]).unwrap());
        let places = ["</plain>", "</refused>", " 101 "].map(|it| heads.find(it).unwrap());
        assert!(places.is_sorted() && heads.ends_with("\r\n\r\n") && !channel.is_closed());
    }
}

#[test]
fn a_finished_response_does_not_wait_for_a_continue_or_its_body() {
    let mut channel = served(Http::new());
    channel.push(
        [
            GET,
            b"POST / HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: 2\r\n\r\n",
        ]
        .concat(),
    );
    let output = channel.take();
    assert!(
        output.starts_with(b"HTTP/1.1 200") && output.ends_with(b"HTTP/1.1 100 Continue\r\n\r\n")
    );
    channel.advance(5000 * MILLI);
    channel.push("hi");
    assert!(channel.take().ends_with(b"\r\n\r\nhi"));
}

#[test]
fn the_rest_of_a_body_that_outlasts_its_response_is_never_taken_for_a_request() {
    let (called, calls) = async_channel::unbounded();
    let keep = move |request: Request<Incoming>| {
        called.try_send(request).unwrap();
        async { Response::builder().body(String::new()) }
    };
    let mut channel =
        TestChannel::new(async |stream| serve(stream, service_fn(keep)).await).unwrap();
    channel.push(format!(
        "POST / HTTP/1.1\r\ncontent-length: {}\r\n\r\n",
        GET.len()
    ));
    channel.advance(5000 * MILLI);
    channel.push(GET);
    channel.advance(5000 * MILLI);
    let body = calls.try_recv().unwrap().frame().now_or_never().flatten();
    assert!(body.unwrap().unwrap().into_data().unwrap() == GET && calls.is_empty());
}

proptest! {
    #![proptest_config(crate::support::seeded(64))]

    #[test]
    fn requests_are_answered_in_order_wherever_their_bytes_pause(
        requests in vec((any::<bool>(), any::<bool>(), prop_oneof![0..20usize, 0..40_000usize]), 1..8),
        pieces in vec((prop_oneof![1..60usize, 1..30_000usize], prop_oneof![Just(0u32), 99..102u32, 0..400u32], 0..8u8), 0..40),
        puts_flushes_off: bool,
    ) {
        let body = |index: usize, len| format!("<{index}{}>", "x".repeat(len));
        let mut input = Vec::new();
        for (index, &(is_slow, is_chunked, len)) in requests.iter().enumerate() {
            let (path, body) = (if is_slow { "/slow" } else { "/" }, body(index, len));
            input.extend(format!("POST {path} HTTP/1.1\r\n").bytes());
            input.extend(match is_chunked {
                true => format!("transfer-encoding: chunked\r\n\r\n{:x}\r\n{body}\r\n0\r\n\r\n", body.len()),
                false => format!("content-length: {}\r\n\r\n{body}", body.len()),
            }.bytes());
        }
        let mut channel = served(Http::new().http1(|hyper| hyper.pipeline_flush(puts_flushes_off)));
        let mut rest = &input[..];
        for (len, pause, reading) in pieces {
            if reading == 0 { channel.stall() } else { channel.resume() }
            channel.push(rest.split_off(..len.min(rest.len())).unwrap());
            channel.advance(pause * MILLI);
        }
        channel.resume();
        channel.push(rest);
        channel.advance(5000 * MILLI);
        let output = String::from_utf8(channel.take().into()).unwrap();
        let bodies = output.split("HTTP/1.1 200 OK").skip(1).map(|it| it.split_once("\r\n\r\n").unwrap().1);
        prop_assert!(bodies.eq(requests.iter().enumerate().map(|(index, it)| body(index, it.2))));
        prop_assert!(!channel.is_closed());
    }
}

/// The look for a client that has left once took each 8 KiB ahead of hyper, whose reads then never grew.
#[test]
fn a_large_body_reaches_the_service_in_large_pieces() {
    let largest_piece = async |request: Request<Incoming>| {
        let (mut body, mut largest) = (request.into_body(), 0);
        while let Some(frame) = body.frame().await {
            largest = largest.max(frame?.into_data().unwrap().len());
        }
        Ok::<_, hyper::Error>(Response::new(format!("{}", largest >= 32 << 10)))
    };
    let serving = async move |stream| serve(stream, service_fn(largest_piece)).await;
    let mut channel = TestChannel::new(serving).unwrap();
    channel.push(
        [
            &b"POST / HTTP/1.1\r\ncontent-length: 1048576\r\n\r\n"[..],
            &[0; 1 << 20],
        ]
        .concat(),
    );
    assert!(channel.take().ends_with(b"true"));
}
