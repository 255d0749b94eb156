use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use super::*;

/// Serves one connection: echoes the line that it opens with, then hands over to `script`.
fn server(script: impl FnOnce(TcpStream) + Send + 'static) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        let line = read_lines(&mut stream, 1);
        stream.write_all(&line).unwrap();
        let mut open = stream.try_clone().unwrap();
        script(stream);
        let _reset = open.read(&mut [0; LINE]);
    });
    address
}

fn read_lines(stream: &mut TcpStream, count: usize) -> Vec<u8> {
    let mut lines = vec![0; count * LINE];
    stream.read_exact(&mut lines).unwrap();
    lines
}

#[test]
fn one_wrong_byte_fails_the_round() {
    let address = server(|mut stream| {
        let mut line = read_lines(&mut stream, 1);
        line[LINE / 2] ^= 1;
        stream.write_all(&line).unwrap();
    });
    let mut fleet = Fleet::open(address, 1).unwrap();
    let error = ping_pong(&mut fleet, LINE, |_| false).unwrap_err();
    assert!(error.to_string().starts_with("wrong reply"), "{error}");
}

#[test]
fn a_stale_reply_fails_the_round() {
    let address = server(|mut stream| {
        let first = read_lines(&mut stream, 1);
        stream.write_all(&first).unwrap();
        read_lines(&mut stream, 1);
        stream.write_all(&first).unwrap();
    });
    let mut fleet = Fleet::open(address, 1).unwrap();
    let error = ping_pong(&mut fleet, LINE, |sent| sent < 2).unwrap_err();
    assert!(error.to_string().starts_with("wrong reply"), "{error}");
}

#[test]
fn an_http_response_may_differ_only_in_its_date() {
    let right = String::from_utf8_lossy(&Script::hello().reply).replace('?', "7");
    let wrong = right.replace("World", "Wurld");
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (mut stream, _) = listener.accept().unwrap();
        for response in [right, wrong] {
            assert_ne!(stream.read(&mut [0; 1024]).unwrap(), 0);
            stream.write_all(response.as_bytes()).unwrap();
        }
    });
    let mut fleet = Fleet::speaking(Script::hello().plain(), address, 1).unwrap();
    let error = ping_pong(&mut fleet, LINE, |_| false).unwrap_err();
    assert!(error.to_string().starts_with("wrong reply"), "{error}");
}

#[test]
fn a_stall_counts_against_every_message_that_it_delays() {
    // Nothing is answered until the last of 100 messages, due a millisecond apart, has arrived.
    let address = server(|mut stream| {
        let lines = read_lines(&mut stream, 100);
        stream.write_all(&lines).unwrap();
    });
    let duration = Duration::from_micros(99_500);
    let schedule = Schedule {
        bytes: LINE,
        per_second: 1000,
        duration,
        flood: 0,
    };
    let latencies = paced(&mut Fleet::open(address, 1).unwrap(), &schedule).unwrap();
    assert_eq!(latencies.micros.len(), 100);
    for (rank, &micros) in latencies.micros.iter().enumerate() {
        assert!(
            micros >= rank as f64 * 1000.0,
            "rank {rank} took {micros} µs"
        );
    }
}
