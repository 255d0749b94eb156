//! The examples, as processes.

use rustix::process::Signal;

use crate::fixtures::*;
use crate::support::Example;

#[test]
fn line_echo_takes_lines_of_8_kib_and_closes_on_a_longer_one() {
    let server = Example::serve("line_echo", &[]);
    let (mut client, mut other) = (Client::connect(server.addr), Client::connect(server.addr));
    assert_eq!(client.ask("hello\r"), "hello");
    let longest = "x".repeat(8 * KIB);
    assert_eq!(client.ask(&longest), longest);
    client.send(format!("before\n{longest}x\nafter\n"));
    assert_eq!(client.rest(), b"before\n");
    assert_eq!(other.ask("still here"), "still here");
    drop(client);
    server.stop();
    assert_eq!(other.rest(), b"");
}

/// A boss and a second worker add next to nothing to the figure that `tests/net/cost.rs` holds.
#[test]
#[cfg(all(target_os = "linux", not(mio_unsupported_force_poll_poll)))]
fn an_idle_line_echo_connection_takes_under_728_bytes() {
    use crate::support::{backend_bytes, isolated, resident_bytes, set_descriptor_limit};

    const CONNECTIONS: usize = 15_000;
    if std::env::var_os("LOOPGROUP_SANITIZER").is_some() {
        return;
    }
    isolated(&[("LOOPGROUP_THREADS", "2")], || {
        set_descriptor_limit((CONNECTIONS as u64 + 100) * 5 / 4);
        let server = Example::serve("line_echo", &[]);
        let connect = |_| {
            let mut client = Client::connect(server.addr);
            socket2::SockRef::from(client.socket())
                .set_linger(Some(secs(0)))
                .unwrap();
            assert_eq!(client.ask("hello"), "hello");
            client.0.into_inner()
        };
        // These start the threads, and have them take their buffers.
        let _first = Vec::from_iter((0..4).map(connect));
        let before = resident_bytes(server.pid());
        let idle = Vec::from_iter((0..CONNECTIONS).map(connect));
        let each = (resident_bytes(server.pid()) - before) / CONNECTIONS;
        println!("{each} bytes for each idle connection");
        assert!(
            each < 728 + backend_bytes(),
            "{each} bytes for each idle connection"
        );
        drop(idle);
        server.stop();
    });
}

#[cfg(feature = "websocket")]
#[test]
fn chat_carries_lines_between_members_on_different_loops() {
    let server = Example::serve("chat", &[]);
    let mut members: Vec<Client> = Vec::new();
    for name in ["a", "b", "c"] {
        let mut member = Client::connect(server.addr);
        assert_eq!(member.line(), "* what is your name?");
        assert_eq!(member.ask(name), format!("* welcome, {name}"));
        for earlier in &mut members {
            assert_eq!(earlier.line(), format!("* {name} has joined"));
        }
        members.push(member);
    }
    members[0].send("hi\n");
    members[1..]
        .iter_mut()
        .for_each(|member| assert_eq!(member.line(), "a: hi"));
    drop(members.remove(0));
    (members.iter_mut()).for_each(|member| assert_eq!(member.line(), "* a has left"));
    server.stop();
}

#[test]
fn kv_answers_pipelined_commands_in_order_and_shares_keys_between_loops() {
    let server = Example::serve("kv", &[]);
    let (mut one, mut two) = (Client::connect(server.addr), Client::connect(server.addr));
    let exchange = |client: &mut Client, commands: &str, replies: &str| {
        client.send(commands);
        assert_eq!(
            String::from_utf8(client.bytes(replies.len())).unwrap(),
            replies
        );
    };
    exchange(
        &mut one,
        "PING\r\n*1\r\n$4\r\nping\r\nGET k\r\n",
        "+PONG\r\n+PONG\r\n$-1\r\n",
    );
    exchange(
        &mut one,
        "*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$4\r\na\r\nb\r\n",
        "+OK\r\n",
    );
    exchange(&mut two, "GET k\r\n", "$4\r\na\r\nb\r\n");
    exchange(
        &mut two,
        "INCR k\r\n",
        "-ERR value is not an integer or out of range\r\n",
    );
    exchange(&mut two, "DEL k\r\nDEL k\r\n", ":1\r\n:0\r\n");
    exchange(
        &mut two,
        "FLY\r\n",
        "-ERR unknown command or wrong arguments: 'FLY'\r\n",
    );

    let increments: String = (0..16).map(|key| format!("INCR {key}\r\n")).collect();
    exchange(&mut one, &increments, &":1\r\n".repeat(16));
    exchange(&mut two, &increments, &":2\r\n".repeat(16));

    two.send("*1\r\n$4\r\nPING!!\r\n");
    assert_eq!(
        two.rest(),
        b"",
        "a word that overruns its count closes the connection"
    );
    drop(two);
    server.stop();
}

const HEARTBEAT: [u8; 4] = [0; 4];

fn call(id: u32, body: &str) -> Vec<u8> {
    let length = 4 + body.len() as u32;
    [&length.to_be_bytes(), &id.to_be_bytes(), body.as_bytes()].concat()
}

/// The next frame, with its length.
fn frame(client: &mut Client) -> Vec<u8> {
    let header = client.bytes(4);
    let body = client.bytes(u32::from_be_bytes(header[..].try_into().unwrap()) as usize);
    [header, body].concat()
}

/// The next frame that is no heartbeat.
fn reply(client: &mut Client) -> Vec<u8> {
    std::iter::repeat_with(|| frame(client))
        .find(|frame| *frame != HEARTBEAT)
        .unwrap()
}

#[test]
fn rpc_client_prints_the_reply_to_each_call() {
    let server = Example::serve("rpc_server", &[]);
    let output = Example::output("rpc_client", &[&server.addr.to_string(), "20", "0", "x"]);
    let mut replies = Vec::from_iter(output.lines());
    replies.sort();
    assert_eq!(
        replies[..2],
        ["call 1: worked for 20 ms", "call 2: worked for 0 ms"]
    );
    assert!(replies[2].starts_with("call 3: not a number"), "{output}");
    server.stop();
}

#[test]
fn rpc_server_finishes_a_call_through_sigterm() {
    let server = Example::serve("rpc_server", &[]);
    let mut client = Client::connect(server.addr);
    client.send([call(1, "300"), call(2, "0")].concat());
    assert_eq!(reply(&mut client), call(2, "worked for 0 ms"));
    server.signal(Signal::TERM);
    assert_eq!(reply(&mut client), call(1, "worked for 300 ms"));
    assert!(client.rest().iter().all(|byte| *byte == 0));
    assert!(server.wait().0.success());
}

#[test]
fn rpc_server_keeps_up_its_heartbeats_when_full_and_drops_a_client_that_has_none() {
    let server = Example::serve("rpc_server", &[]);
    let mut client = Client::connect(server.addr);
    client.send((1..=65).flat_map(|id| call(id, "3500")).collect::<Vec<_>>());
    assert_eq!(reply(&mut client), call(65, "busy with 64 calls"));
    assert_eq!(frame(&mut client), HEARTBEAT);
    // Its calls are left unanswered, so the connection must not look as if it had ended well.
    let mut rest = Vec::new();
    let error = std::io::Read::read_to_end(&mut client.0, &mut rest).unwrap_err();
    assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    assert!(rest.iter().all(|byte| *byte == 0));
    server.stop();
}
