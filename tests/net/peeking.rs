//! Looking at a connection's first bytes.

use std::io::ErrorKind;
use std::time::Duration;

use futures::AsyncWriteExt;
use loopgroup::net::{Peekable, TcpChannel};
use loopgroup::pipeline::TestChannel;

use crate::fixtures::*;
use crate::support::{NEVER, run};

const LIMIT: Duration = Duration::from_secs(5);

/// Says how the look at four bytes went, and then echoes.
fn looking() -> TestChannel {
    let channel = TestChannel::new(async |stream| {
        let mut stream = Peekable::new(stream);
        let seen = stream
            .peek_until(LIMIT, |bytes| bytes.first_chunk::<4>().copied())
            .await;
        let seen = seen
            .map(|it| it.to_ascii_uppercase())
            .map_err(|it| it.kind());
        let told = seen.map_or_else(|kind| format!("{kind:?}").into_bytes(), Vec::from);
        stream.write_all(&told).await?;
        echo(stream).await
    });
    channel.unwrap()
}

#[test]
fn bytes_that_were_looked_at_are_read_again_however_the_look_ended() {
    let endings: [(fn(&mut TestChannel), _); 4] = [
        (|it| it.push("cde"), "ABCDabcde"),
        (|it| it.advance(LIMIT), "TimedOutab"),
        (TestChannel::push_eof, "ConnectionAbortedab"),
        (TestChannel::shutdown_gracefully, "ConnectionAbortedab"),
    ];
    for (end, expected) in endings {
        let mut channel = looking();
        channel.push("a");
        channel.push("b");
        assert_eq!(channel.take(), "");
        end(&mut channel);
        assert_eq!(channel.take(), expected);
    }
}

#[test]
fn a_peer_that_is_never_recognised_fills_no_more_than_the_limit() {
    run(async {
        let (mut client, server) = tcp_pair(ANY_PORT).await;
        loopgroup::task::spawn_local(async move { client.write_all(&pattern(1 << 20)).await });
        let mut server: Peekable<TcpChannel> = Peekable::new(server);
        let undecided = server.peek_until(NEVER, |_| None::<()>).await;
        assert_fails(undecided, ErrorKind::InvalidData, &["131072 bytes"]);
        assert!(rest(server).await == pattern(1 << 20));
    });
}
