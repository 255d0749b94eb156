//! The examples, each run as a process.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream, UdpSocket};
use std::thread;

use rustix::process::Signal;

use crate::fixtures::{ANY_PORT, bound_socket, pattern};
use crate::support::{Example, PATIENCE, resident_bytes};

const STOPS: [Signal; 2] = [Signal::INT, Signal::TERM];

fn stop(example: Example, signal: Signal) -> String {
    example.signal(signal);
    let (status, output) = example.wait();
    assert_eq!(status.code(), Some(0), "{status}: {output}");
    output
}

fn connect(example: &Example) -> TcpStream {
    let stream = TcpStream::connect(example.addr).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

fn exchange(mut stream: &TcpStream, request: &str, reply: &str) {
    stream.write_all(request.as_bytes()).unwrap();
    let mut read = vec![0; reply.len()];
    stream.read_exact(&mut read).unwrap();
    assert_eq!(read, reply.as_bytes());
}

fn rest(stream: &TcpStream) -> String {
    std::io::read_to_string(stream).unwrap()
}

#[test]
fn hello_shows_which_loop_served_each_client() {
    let output = Example::output("hello", &[]);
    for client in 1..=6 {
        assert!(
            output.contains(&format!(
                "client {client}: hello from worker-{}\n",
                (client - 1) % 3
            )),
            "{output}"
        );
    }
    assert_eq!(output.matches("nothing was cut").count(), 2, "{output}");
}

#[test]
fn echo_echoes_and_closes_its_connections_at_a_signal() {
    for signal in STOPS {
        let echo = Example::serve("echo", &[]);
        let client = connect(&echo);
        exchange(&client, "ping", "ping");
        stop(echo, signal);
        assert_eq!(rest(&client), "");
    }
}

#[test]
fn a_server_that_cannot_start_names_the_value() {
    let (_held, taken) = bound_socket();
    let taken = taken.to_string();
    for (addr, threads, named) in [
        (&*taken, "1", &*taken),
        ("nonsense", "1", "nonsense"),
        (ANY_PORT, "many", "LOOPGROUP_THREADS"),
        (ANY_PORT, "many", "many"),
    ] {
        let output = Example::command("echo")
            .arg(addr)
            .env("LOOPGROUP_THREADS", threads)
            .output()
            .unwrap();
        assert!(
            output.status.code() == Some(1)
                && String::from_utf8_lossy(&output.stderr).contains(named),
            "{output:?}"
        );
    }
}

#[test]
fn udp_echo_answers_the_sender() {
    for signal in STOPS {
        let (echo, client) = (
            Example::serve("udp_echo", &[]),
            UdpSocket::bind(ANY_PORT).unwrap(),
        );
        client.set_read_timeout(Some(PATIENCE)).unwrap();
        let mut buf = vec![0; 65_535];
        for len in [0, 4, 60_000] {
            client.send_to(&pattern(len), echo.addr).unwrap();
            assert_eq!(client.recv_from(&mut buf).unwrap(), (len, echo.addr));
            assert!(buf[..len] == pattern(len));
        }
        stop(echo, signal);
    }
}

#[test]
fn graceful_shutdown_says_goodbye_and_names_the_task_that_it_cut() {
    let drain = |signal| {
        let server = Example::serve("graceful_shutdown", &[]);
        let client = connect(&server);
        exchange(&client, "first\n", "done: first\n");
        let output = stop(server, signal);
        assert_eq!(rest(&client), "goodbye\n");
        assert!(
            output.starts_with("draining\n") && !output.contains("janitor"),
            "{output}"
        );
        assert!(
            output.contains("\"stubborn\" spawned at examples/graceful_shutdown.rs:"),
            "{output}"
        );
    };
    thread::scope(|scope| {
        STOPS
            .map(|signal| scope.spawn(move || drain(signal)))
            .map(|drain| drain.join().unwrap())
    });
}

#[test]
fn proxy_outlives_an_upstream_that_refuses() {
    let (_held, upstream) = bound_socket();
    for signal in STOPS {
        let proxy = Example::serve("proxy", &[&upstream.to_string()]);
        for _ in 0..2 {
            let read = TcpStream::connect(proxy.addr).and_then(std::io::read_to_string);
            crate::fixtures::assert_fails(read, std::io::ErrorKind::ConnectionReset, &[]);
        }
        stop(proxy, signal);
    }
}

const GIB: usize = 1 << 30;
/// Prime, so that a lost or repeated buffer cannot line up with it.
const PERIOD: usize = 65_537;

/// Two periods of noise, so that one period can be cut from any offset.
fn noise(mut state: u32) -> Vec<u8> {
    let next = |_| {
        state = state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
        (state >> 24) as u8
    };
    (0..PERIOD).map(next).collect::<Vec<_>>().repeat(2)
}

fn send(mut stream: &TcpStream, noise: &[u8]) {
    for sent in (0..GIB).step_by(PERIOD) {
        stream.write_all(&noise[..PERIOD.min(GIB - sent)]).unwrap();
    }
    stream.shutdown(Shutdown::Write).unwrap();
}

/// Checks a whole stream, and returns the proxy's resident size after each 64 MiB.
fn check(mut stream: &TcpStream, noise: &[u8], proxy: u32) -> Vec<usize> {
    let (mut buf, mut received, mut sizes) = (vec![0; PERIOD], 0, Vec::new());
    while let len @ 1.. = stream.read(&mut buf).unwrap() {
        assert!(
            buf[..len] == noise[received % PERIOD..][..len],
            "damaged after {received} bytes"
        );
        received += len;
        if received >> 26 > sizes.len() {
            sizes.push(resident_bytes(proxy));
        }
    }
    assert_eq!(received, GIB);
    sizes
}

#[test]
fn proxy_carries_a_gibibyte_each_way_intact_with_flat_memory() {
    let upstream = TcpListener::bind(ANY_PORT).unwrap();
    let proxy = Example::serve("proxy", &[&upstream.local_addr().unwrap().to_string()]);
    let (client, (server, _)) = (connect(&proxy), upstream.accept().unwrap());
    server.set_read_timeout(Some(PATIENCE)).unwrap();
    let (up, down, pid) = (noise(1), noise(2), proxy.pid());
    let before = resident_bytes(pid);
    let sizes = thread::scope(|scope| {
        for (stream, noise) in [(&client, &up), (&server, &down)] {
            stream.set_write_timeout(Some(PATIENCE)).unwrap();
            scope.spawn(move || send(stream, noise));
        }
        let uploaded = scope.spawn(|| check(&server, &up, pid));
        [check(&client, &down, pid), uploaded.join().unwrap()].concat()
    });
    // A sanitizer's own stacks and shadow memory would be counted too.
    let sanitized = std::env::var_os("LOOPGROUP_SANITIZER").is_some();
    assert!(
        sanitized || sizes.iter().all(|size| *size < before + (4 << 20)),
        "from {before} to {sizes:?}"
    );
    proxy.stop();
}
