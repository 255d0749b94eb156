//! What the header timeout cuts, and what it spares.

use hyper::rt::Timer as _;
use loopgroup::interop::hyper1::Timer;

use super::*;

#[test]
fn a_client_that_never_finishes_its_first_request_times_out() {
    run(async {
        for opening in UNFINISHED {
            let (mut client, channel) = pair().await;
            client.write_all(opening).await.unwrap();
            let error = Http::new()
                .header_timeout(SOON)
                .serve(channel, hello())
                .await
                .unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
            assert_eq!(read_rest(client).await, b"");
        }
    });
}

#[test]
fn a_head_has_30_s_from_its_first_byte_however_the_rest_trickles() {
    loopgroup::block_on(async {
        let (mut client, channel) = loopgroup::net::UnixChannel::pair().unwrap();
        time::pause();
        let start = time::now();
        let served = spawn_local(serve(channel, hello()));
        for part in ["GET ", "/ HT"] {
            time::sleep(Duration::from_secs(20)).await;
            client.write_all(part.as_bytes()).await.unwrap();
        }
        let error = served.await.unwrap().unwrap_err();
        assert_eq!(
            error.to_string(),
            "the client sent no complete request head within 30s"
        );
        assert_eq!((time::now() - start).as_secs(), 50);
    });
}

#[test]
fn the_timeouts_spare_a_slow_response_and_then_start_again() {
    loopgroup::block_on(async {
        for (next, expected) in [
            (&b""[..], (Ok(()), 175)),
            (b"GET / HTTP/1.1\r\nhost", (Err(ErrorKind::TimedOut), 130)),
        ] {
            let (mut client, channel) = pair().await;
            client.write_all(&[GET, next].concat()).await.unwrap();
            channel.peek(&mut [0]).await.unwrap();
            time::pause();
            let start = time::now();
            let slow = get(async || time::sleep(Duration::from_secs(100)).await);
            let served = serve(channel, Router::new().route("/", slow)).await;
            let seconds = (time::now() - start).as_secs();
            assert_eq!((served.map_err(|it| it.kind()), seconds), expected);
            assert!(read_rest(client).await.starts_with(b"HTTP/1.1 200"));
            time::resume();
        }
    });
}

#[test]
fn hypers_own_builder_gets_its_header_timeout_from_the_timer() {
    loopgroup::block_on(async {
        let (_client, channel) = pair().await;
        time::pause();
        let start = time::now();
        let mut builder = hyper::server::conn::http1::Builder::new();
        let served = builder
            .timer(Timer::new())
            .serve_connection(Io::new(channel), service_fn(upgrade_to_echo));
        assert!(served.await.unwrap_err().is_timeout());
        assert_eq!((time::now() - start).as_secs(), 30);
    });
}

#[test]
fn the_timer_resets_a_sleep_in_place() {
    run(async {
        let timer = Timer::new();
        let mut sleep = timer.sleep(NEVER);
        assert!(futures::poll!(&mut sleep).is_pending());
        let place = std::ptr::from_ref(&*sleep);
        timer.reset(&mut sleep, timer.now() + SOON);
        assert!(std::ptr::addr_eq(place, &*sleep));
        sleep.await;
    });
}

#[test]
fn the_timeouts_spare_a_response_that_began_before_its_request_ended() {
    const SIZE: usize = 4 << 20;
    loopgroup::block_on(async {
        let (mut client, channel) = loopgroup::net::UnixChannel::pair().unwrap();
        let early = service_fn(async |request: Request<Incoming>| {
            spawn_local(request.into_body().collect());
            Ok::<_, Infallible>(Response::new(Full::new(Bytes::from(pattern(SIZE)))))
        });
        time::pause();
        spawn_local(serve(channel, early));
        let head = b"POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\n";
        client.write_all(head).await.unwrap();
        read_through(&mut client, "\r\n\r\n").await;
        client.write_all(b"x").await.unwrap();
        let mut body = vec![0; SIZE];
        for part in body.chunks_mut(SIZE / 16) {
            time::sleep(Duration::from_secs(20)).await;
            client.read_exact(part).await.unwrap();
        }
        assert!(body == pattern(SIZE));
    });
}

#[test]
fn a_client_that_is_still_taking_its_response_at_the_idle_timeout_gets_all_of_it() {
    const SIZE: usize = 150_000;
    loopgroup::block_on(async {
        let (mut client, channel) = loopgroup::net::UnixChannel::pair().unwrap();
        time::pause();
        let app = hello().route("/big", get(async || pattern(SIZE)));
        let http = Http::new().idle_timeout(Duration::from_secs(30));
        spawn_local(http.serve(channel, app));
        client
            .write_all(b"GET /big HTTP/1.1\r\n\r\n")
            .await
            .unwrap();
        read_through(&mut client, "\r\n\r\n").await;
        for _ in 0..3 {
            time::sleep(Duration::from_secs(20)).await;
            client.read_exact(&mut vec![0; SIZE / 3]).await.unwrap();
        }
        assert_eq!(read_rest(client).await, b"");
    });
}

#[test]
fn hypers_own_header_timeout_is_refused_with_what_to_set_instead() {
    for timeout in [Some(Duration::from_secs(30)), None] {
        let set = || Http::new().http1(|hyper| hyper.header_read_timeout(timeout));
        let payload = std::panic::catch_unwind(set).unwrap_err();
        assert!(
            payload
                .downcast_ref::<&str>()
                .unwrap()
                .contains("Http::idle_timeout")
        );
    }
}

#[test]
fn a_response_survives_the_idle_timeout_and_input_after_it() {
    // The answer to an offer to upgrade is not gathered.
    for request in [GET, UPGRADE] {
        loopgroup::block_on(async {
            let listener = loopgroup::net::TcpListener::bind("127.0.0.1:0")
                .await
                .unwrap();
            let mut client = dial_narrowly(listener.local_addr().unwrap(), request).await;
            let channel = listener.accept().await.unwrap().0;
            let app = Router::new().route("/", get(async || pattern(30_000)));
            let http = Http::new().idle_timeout(Duration::from_secs(5));
            let served = spawn_local(http.serve(channel, app));
            read_through(&mut client, "\r\n\r\n").await;
            time::pause();
            time::sleep(Duration::from_secs(20)).await;
            time::resume();
            client.write_all(GET).await.unwrap();
            assert!(read_rest(client).await == pattern(30_000));
            served.await.unwrap().unwrap();
        });
    }
}
