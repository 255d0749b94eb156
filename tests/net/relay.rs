//! `relay`, between channels of different kinds and other streams.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures::io::BufWriter;
use futures::{AsyncRead, AsyncWrite, AsyncWriteExt, join};
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{Channel, ChannelInfo, TcpChannel, UnixChannel, WithInfo, relay};
use loopgroup::task::{JoinHandle, spawn_local};

use crate::fixtures::*;
use crate::support::run;

fn buffered(channel: UnixChannel) -> WithInfo<BufWriter<UnixChannel>> {
    let info = channel.info().clone();
    WithInfo::new(BufWriter::new(channel), info)
}

/// A client, the relay that it talks through, and the server.
async fn relayed() -> (TcpChannel, JoinHandle<io::Result<(u64, u64)>>, UnixChannel) {
    let ((client, front), (back, server)) =
        (tcp_pair(ANY_PORT).await, UnixChannel::pair().unwrap());
    (client, spawn_local(relay(front, back)), server)
}

#[test]
fn half_close_is_passed_on_and_both_directions_are_counted() {
    run(async {
        let (mut client, relay, mut server) = relayed().await;
        client.write_all(b"request").await.unwrap();
        client.close().await.unwrap();
        assert_eq!(rest(&server).await, b"request");
        let reply = pattern(1 << 20);
        let answer = async {
            server.write_all(&reply).await.unwrap();
            server.close().await.unwrap();
        };
        assert!(join!(rest(client), answer).0 == reply);
        assert_eq!(relay.await.unwrap().unwrap(), (7, 1 << 20));
    });
}

#[test]
fn a_buffering_stream_is_flushed_whenever_its_source_pauses() {
    run(async {
        let ((mut client, front), (back, server)) =
            (UnixChannel::pair().unwrap(), UnixChannel::pair().unwrap());
        spawn_local(relay(buffered(front), buffered(back)));
        spawn_local(echo(server));
        assert_echoes(&mut client).await;
    });
}

#[test]
fn a_buffering_stream_is_flushed_when_its_source_fails() {
    run(async {
        let ((client, front), (mut back, mut server)) =
            (UnixChannel::pair().unwrap(), UnixChannel::pair().unwrap());
        // Closing over unread input resets the connection.
        back.write_all(b"unread").await.unwrap();
        back.flush().await.unwrap();
        server.write_all(b"last words").await.unwrap();
        server.info().abort();
        drop(server);
        back.closed().await;
        assert_fails(
            relay(buffered(front), back).await,
            ErrorKind::ConnectionReset,
            &[],
        );
        assert_eq!(rest(client).await, b"last words");
    });
}

/// Neither end reads until it has written everything.
#[test]
fn an_early_answer_reaches_a_client_that_is_still_uploading() {
    run(async {
        let ((mut client, front), (back, mut server)) =
            (UnixChannel::pair().unwrap(), UnixChannel::pair().unwrap());
        let relay = spawn_local(relay(front, back));
        SockRef::from(&server)
            .shutdown(std::net::Shutdown::Read)
            .unwrap();
        let bulk = pattern(2 << 20);
        let answer = async {
            server.write_all(&bulk).await.unwrap();
            server.close().await.unwrap();
        };
        let upload = async {
            client.write_all(&bulk).await.unwrap();
            rest(&client).await
        };
        assert!(join!(upload, answer).0 == bulk);
        assert_fails(relay.await.unwrap(), ErrorKind::BrokenPipe, &[]);
    });
}

#[test]
fn it_ends_when_a_client_vanishes_with_both_directions_full() {
    run(async {
        let (client, relay, server) = relayed().await;
        let server = spawn_local(echo(server));
        let flood =
            spawn_local(
                async move { futures::io::copy(futures::io::repeat(0), &mut &client).await },
            );
        until_quiet(&this_loop()).await;
        flood.abort();
        assert!(relay.await.unwrap().is_err());
        let _ = server.await.unwrap();
    });
}

/// Has input for ever, and takes no output.
struct Babbler;

impl AsyncRead for Babbler {
    fn poll_read(
        self: Pin<&mut Self>,
        _: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(buf.len()))
    }
}

impl AsyncWrite for Babbler {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, _: &[u8]) -> Poll<io::Result<usize>> {
        Poll::Ready(Ok(0))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[test]
fn it_ends_when_neither_stream_takes_anything() {
    let babbler = || WithInfo::new(Babbler, ChannelInfo::new(None, None).unwrap());
    assert_fails(
        run(async { relay(babbler(), babbler()).await }),
        ErrorKind::WriteZero,
        &[],
    );
}
