//! Connecting: names, the race between addresses, and the bootstrap.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::time::Duration;

use futures::AsyncWriteExt;
use loopgroup::net::socket2::{SockRef, Socket};
use loopgroup::net::{TcpChannel, TcpListener, resolve};
use loopgroup::{Bootstrap, task, time};
use tokio_test::assert_pending;

use crate::fixtures::*;
use crate::support::{isolated, run};

async fn open_port() -> (TcpListener, SocketAddr) {
    let listener = TcpListener::bind(ANY_PORT).await.unwrap();
    let addr = listener.local_addr().unwrap();
    (listener, addr)
}

#[test]
fn a_closed_port_refuses_and_is_named() {
    let (_held, addr) = bound_socket();
    assert_fails(
        run(TcpChannel::connect(addr)),
        ErrorKind::ConnectionRefused,
        &[&addr.to_string()],
    );
}

#[test]
fn a_malformed_address_is_named() {
    assert_fails(
        run(TcpChannel::connect("localhost")),
        ErrorKind::InvalidInput,
        &["\"localhost\"", "HOST:PORT"],
    );
    assert_fails(
        run(TcpChannel::connect(Vec::new())),
        ErrorKind::InvalidInput,
        &["no address"],
    );
}

#[test]
fn a_name_is_connected_to_from_a_send_task() {
    run(async {
        let listener = TcpListener::bind("localhost:0").await.unwrap();
        let (addr, home) = (listener.local_addr().unwrap(), group("home", 1));
        let channel = home
            .spawn(TcpChannel::connect(format!("localhost:{}", addr.port())))
            .await
            .unwrap()
            .unwrap();
        assert_eq!(
            (channel.peer_addr(), channel.event_loop()),
            (addr, &home.loops()[0])
        );
    });
}

#[test]
fn a_name_waits_for_the_blocking_pool_and_a_number_does_not() {
    isolated(&[("BLOCKING_MAX_THREADS", "1")], || {
        run(async {
            let (release, blocked) = std::sync::mpsc::channel::<()>();
            task::spawn_blocking(move || blocked.recv());
            next_turn().await;
            assert_eq!(
                resolve(("::1", 80)).await.unwrap(),
                ["[::1]:80".parse().unwrap()]
            );
            let impatient = Bootstrap::new().connect_timeout(Duration::from_millis(20));
            assert_fails(
                impatient.connect("localhost:0").await,
                ErrorKind::TimedOut,
                &["cannot resolve localhost:0"],
            );
            drop(release);
            assert!(
                resolve("localhost:80")
                    .await
                    .unwrap()
                    .iter()
                    .all(|addr| addr.ip().is_loopback())
            );
        });
    });
}

#[test]
fn a_silent_address_has_a_head_start_and_then_loses() {
    run(async {
        let ((_silent, silent), (_open, open)) = (silent_port().await, open_port().await);
        let (channels, start) = (this_loop().metrics().channels, time::now());
        let winner = TcpChannel::connect([silent, open]).await.unwrap();
        assert_eq!(winner.peer_addr(), open);
        assert!(time::now() - start >= Duration::from_millis(250));
        assert_eq!(
            this_loop().metrics().channels,
            channels + 1,
            "the loser is still open"
        );
    });
}

#[test]
fn a_refusal_starts_the_next_attempt_and_a_success_starts_none() {
    run(async {
        let ((_closed, closed), (_open, open), (spare, unused)) =
            (bound_socket(), open_port().await, open_port().await);
        assert_eq!(
            TcpChannel::connect([closed, open, unused])
                .await
                .unwrap()
                .peer_addr(),
            open
        );
        assert_pending!(tokio_test::task::spawn(spare.accept()).poll());
    });
}

#[test]
fn the_error_lists_every_attempt() {
    run(async {
        let ((_first, first), (_second, second), (_silent, silent)) =
            (bound_socket(), bound_socket(), silent_port().await);
        let refused = [first, second].map(|addr| format!("{addr}: Connection refused"));
        assert_fails(
            TcpChannel::connect([first, second]).await,
            ErrorKind::ConnectionRefused,
            &[&refused[0], &refused[1]],
        );
        let impatient = Bootstrap::new().connect_timeout(Duration::from_millis(100));
        let timed_out = format!("{silent}: timed out after 100ms");
        assert_fails(
            impatient.connect([first, silent]).await,
            ErrorKind::TimedOut,
            &[&refused[0], &timed_out],
        );
    });
}

#[test]
fn any_timeout_is_taken() {
    run(async {
        let ((_open, open), (_silent, silent)) = (open_port().await, silent_port().await);
        Bootstrap::new()
            .connect_timeout(Duration::MAX)
            .connect(open)
            .await
            .unwrap();
        let hasty = Bootstrap::new().connect_timeout(Duration::ZERO);
        assert_fails(
            hasty.connect(silent).await,
            ErrorKind::TimedOut,
            &[&silent.to_string()],
        );
    });
}

#[test]
fn a_connection_stays_on_the_callers_loop_unless_another_is_given() {
    run(async {
        let ((_open, addr), others) = (open_port().await, group("other", 2));
        assert!(
            Bootstrap::new()
                .connect(addr)
                .await
                .unwrap()
                .event_loop()
                .in_event_loop()
        );
        let fixed = Bootstrap::new().event_loop(&others.loops()[1]);
        assert_eq!(
            fixed.connect(addr).await.unwrap().event_loop(),
            &others.loops()[1]
        );
        let spread = Bootstrap::new().group(&others);
        for number in 0..4 {
            assert_eq!(
                spread.connect(addr).await.unwrap().event_loop(),
                &others.loops()[number % 2]
            );
        }
        others.shutdown_gracefully().await;
        assert_fails(fixed.connect(addr).await, ErrorKind::Other, &["other-1"]);
    });
}

#[test]
fn a_bootstrap_sets_options_attributes_and_the_local_address() {
    run(async {
        let ((listener, addr), local) = (open_port().await, Ipv4Addr::new(127, 0, 0, 2));
        let dialer = Bootstrap::new()
            .nodelay(false)
            .option(|socket| socket.set_keepalive(true))
            .attribute("label")
            .local_addr((local, 0).into());
        let channel = dialer.connect(addr).await.unwrap();
        assert!(!channel.nodelay().unwrap() && SockRef::from(&channel).keepalive().unwrap());
        assert_eq!(
            channel.attributes().get::<&str>().as_deref(),
            Some(&"label")
        );
        assert_eq!(listener.accept().await.unwrap().1.ip(), local);
    });
}

#[test]
fn a_bad_local_address_or_option_is_named() {
    run(async {
        let ((_open, addr), (_held, taken)) = (open_port().await, bound_socket());
        assert_fails(
            Bootstrap::new().local_addr(taken).connect(addr).await,
            ErrorKind::AddrInUse,
            &[&format!("cannot bind {taken}")],
        );
        let refusing = Bootstrap::new().option(|_| Err(io::Error::other("no such option")));
        assert_fails(
            refusing.connect(addr).await,
            ErrorKind::Other,
            &["no such option"],
        );
    });
}

#[test]
fn dropping_a_connect_closes_its_attempt_on_the_other_loop() {
    run(async {
        let ((_silent, silent), home) = (silent_port().await, group("home", 1));
        let mut connecting = tokio_test::task::spawn(Bootstrap::new().group(&home).connect(silent));
        assert_pending!(connecting.poll());
        home.submit(|| ()).await.unwrap();
        assert!(home.metrics().channels > 0);
        drop(connecting);
        until(|| home.metrics().channels == 0 && home.metrics().tasks_live == 0).await;
    });
}

/// Has `connect` return at once and leave the SYN to the first write, as it does for a server whose
/// cookie is known. A system that has Fast Open turned off refuses, and connects as usual.
#[allow(unsafe_code)]
fn use_fast_open(socket: &Socket) -> io::Result<()> {
    const IPPROTO_TCP: c_int = 6;
    const TCP_FASTOPEN_CONNECT: c_int = 30;
    const TCP_FASTOPEN_NO_COOKIE: c_int = 34;
    unsafe extern "C" {
        fn setsockopt(fd: c_int, level: c_int, name: c_int, value: &c_int, len: u32) -> c_int;
    }
    for option in [TCP_FASTOPEN_CONNECT, TCP_FASTOPEN_NO_COOKIE] {
        // SAFETY: the socket is open, and the value has the four bytes that the call is told of.
        unsafe { setsockopt(socket.as_raw_fd(), IPPROTO_TCP, option, &1, 4) };
    }
    Ok(())
}

#[test]
fn a_fast_open_connect_returns_and_its_first_write_opens_the_connection() {
    run(async {
        let (listener, addr) = open_port().await;
        let bootstrap = Bootstrap::new().option(use_fast_open);
        let mut client = bootstrap.connect(addr).await.unwrap();
        client.write_all(b"early").await.unwrap();
        let mut accepted = listener.accept().await.unwrap().0;
        assert_reads(&mut accepted, b"early").await;
        task::spawn_local(echo(accepted));
        assert_echoes(&mut client).await;
    });
}
