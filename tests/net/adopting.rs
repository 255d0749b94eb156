//! Taking a channel off its loop, and having a server adopt its socket.

use std::io::ErrorKind;

use futures::AsyncWriteExt;
use loopgroup::net::{Channel, CloseReason, TcpChannel, UnixChannel};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_channel_leaves_its_loop_with_its_unread_input_and_a_server_goes_on_with_it() {
    run(async {
        let server = bootstrap(1)
            .child_handler(echo::<TcpChannel>)
            .bind(ANY_PORT)
            .await
            .unwrap();
        let (mut client, mut channel) = tcp_pair(ANY_PORT).await;
        // On io_uring, these have the ring take the input that follows.
        for _ in 0..8 {
            client.write_all(b"warm").await.unwrap();
            assert_reads(&mut channel, b"warm").await;
        }
        client.write_all(b"unread ").await.unwrap();
        channel.readable().await.unwrap();
        channel.write_all(b"written ").await.unwrap();

        let info = channel.info().clone();
        let (socket, unread) = channel.into_std().await.unwrap();
        assert_eq!(info.close_reason(), Some(CloseReason::Moved));
        server
            .adopt(socket, [b"put back ", &unread[..]].concat())
            .unwrap();
        client.write_all(b"later").await.unwrap();
        client.close().await.unwrap();
        assert_eq!(rest(client).await, b"written put back unread later");
        assert_eq!(server.metrics().accepted, 1);
    });
}

#[test]
fn input_that_came_with_a_socket_is_there_for_each_way_of_reading() {
    run(async {
        let handler = async |mut channel: UnixChannel| {
            let mut seen = [0; 4];
            channel.readable().await?;
            assert_eq!(channel.peek(&mut seen[..2]).await?, 2);
            assert_eq!(channel.try_read(&mut seen[2..])?, 2);
            let (socket, unread) = channel.into_std().await?;
            channel = UnixChannel::from_std(socket)?;
            channel.write_all(&[&seen[..], &unread].concat()).await
        };
        let scratch = Scratch::new();
        let server = bootstrap(1)
            .child_handler(handler)
            .bind(scratch.file("s"))
            .await
            .unwrap();
        let (client, channel) = UnixChannel::pair().unwrap();
        server
            .adopt(channel.into_std().await.unwrap().0, b"abcde".into())
            .unwrap();
        assert_eq!(rest(client).await, b"ababcde");

        server.close().await;
        let socket = std::os::unix::net::UnixStream::pair().unwrap().0;
        assert_fails(
            server.adopt(socket, Vec::new()),
            ErrorKind::Other,
            &["stopped listening"],
        );
    });
}
