//! The examples that show the runtime itself.

use std::io::{Read, Write};
use std::net::TcpStream;

use crate::fixtures::assert_says;
use crate::support::{Example, PATIENCE};

#[test]
fn scheduled_gets_its_answer_and_cancels_the_rest() {
    let output = Example::output("scheduled", &[]);
    assert_says(&output, "ms  fixed rate\n");
    assert_says(&output, "ms  fixed delay\n");
    assert_says(&output, "the answer is 42\n");
    assert_says(&output, "fixed rate: the task was cancelled\n");
    assert_says(&output, "fixed delay: the task was cancelled\n");
}

#[test]
fn stall_finds_the_planted_call() {
    let output = Example::output("stall", &[]);
    let culprit = "in task \"export\" spawned at examples/stall.rs";
    let finds_it = |line: &str| line.contains("worker-0 has been stuck") && line.contains(culprit);
    assert!(output.lines().any(finds_it), "{output}");
    assert_says(&output, "background task \"heartbeat\"");
    assert_says(&output, "nothing was cut");
}

fn ask(example: &Example, request: &[u8]) -> String {
    let mut client = TcpStream::connect(example.addr).unwrap();
    client.set_read_timeout(Some(PATIENCE)).unwrap();
    client.write_all(request).unwrap();
    let mut response = String::new();
    client.read_to_string(&mut response).unwrap();
    response
}

#[test]
fn metrics_serves_prometheus_text() {
    let example = Example::serve("metrics", &[]);
    let response = ask(
        &example,
        b"GET /metrics HTTP/1.1\r\nHost: localhost\r\n\r\n",
    );
    let (head, body) = response.split_once("\r\n\r\n").unwrap();
    assert_says(head, "HTTP/1.1 200 OK");
    assert_says(head, &format!("Content-Length: {}\r", body.len()));
    assert_says(body, "# TYPE loopgroup_polls_total counter\n");
    assert_says(body, "loopgroup_channels{loop=\"boss-0\"} 2\n");
    assert_says(body, "loopgroup_stalls_total{loop=\"worker-0\"} 0\n");
    for sample in body.lines().filter(|line| !line.starts_with('#')) {
        sample.split_once("} ").unwrap().1.parse::<f64>().unwrap();
    }
    example.stop();
}

#[test]
fn metrics_refuses_other_paths_and_long_requests_and_stops_despite_a_silent_client() {
    let example = Example::serve("metrics", &[]);
    let _silent = TcpStream::connect(example.addr).unwrap();
    assert_says(ask(&example, b"GET / HTTP/1.1\r\n\r\n"), "404 Not Found");
    assert_says(ask(&example, &[b'x'; 8192]), "must end within 8192 bytes");
    example.stop();
}
