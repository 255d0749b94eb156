//! A channel's identity, its loop and its socket.

use std::io::{self, ErrorKind, Write};
use std::net;

use futures::AsyncWriteExt;
use futures::executor::block_on as without_a_loop;
use loopgroup::Bootstrap;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{
    Channel, ChannelInfo, ReadHalf, SourceChannel, TcpChannel, TcpListener, UdpChannel,
    UnixChannel, UnixListener, WriteHalf, mio,
};

use crate::fixtures::*;
use crate::support::run;

const _: () = {
    const fn travels<T: Send + Sync + Unpin>() {}
    travels::<(
        TcpChannel,
        UnixChannel,
        UdpChannel,
        TcpListener,
        UnixListener,
    )>();
    travels::<(ReadHalf<TcpChannel>, WriteHalf<UnixChannel>, ChannelInfo)>();
    travels::<SourceChannel<mio::unix::pipe::Receiver>>();
};

#[test]
fn ids_grow_across_kinds_and_loops() {
    run(async {
        let scratch = Scratch::new();
        let (client, accepted) = tcp_pair(ANY_PORT).await;
        let elsewhere = group("elsewhere", 1);
        let ids = [
            client.id(),
            accepted.id(),
            elsewhere
                .spawn(UdpChannel::bind(ANY_PORT))
                .await
                .unwrap()
                .unwrap()
                .id(),
            TcpListener::bind(ANY_PORT).await.unwrap().id(),
            UnixListener::bind(scratch.file("socket")).unwrap().id(),
            UnixChannel::pair().unwrap().0.id(),
            ChannelInfo::new(None, None).unwrap().id(),
        ];
        assert!(
            ids.is_sorted_by(|earlier, later| earlier < later),
            "{ids:?}"
        );
    });
}

#[test]
fn attributes_hold_one_value_of_each_type() {
    run(async {
        let (channel, other) = tcp_pair(ANY_PORT).await;
        let attributes = channel.attributes();
        assert_eq!(attributes.remove::<u8>(), None);
        assert_eq!(attributes.insert(1_u8), None);
        assert_eq!(attributes.insert("name"), None);
        assert_eq!(attributes.insert(2_u8).as_deref(), Some(&1));
        assert_eq!(other.attributes().get::<u8>(), None);
        assert_eq!(attributes.remove::<u8>().as_deref(), Some(&2));
        assert_eq!(attributes.get::<u8>(), None);
        assert_eq!(
            channel.info().attributes().get::<&str>().as_deref(),
            Some(&"name")
        );
    });
}

#[test]
fn info_outlives_its_channel_and_does_not_keep_it_open() {
    run(async {
        let (client, accepted) = tcp_pair(ANY_PORT).await;
        let (info, id, addr) = (
            accepted.info().clone(),
            accepted.id(),
            client.local_addr().unwrap(),
        );
        assert_eq!(client.peer_addr(), accepted.local_addr().unwrap());
        drop(accepted);
        assert_eq!(rest(client).await, b"");
        assert_eq!(info.to_string(), format!("channel {id} with {addr}"));
    });
}

#[test]
fn blocking_std_sockets_become_channels() {
    run(async {
        let listener = TcpListener::from_std(net::TcpListener::bind(ANY_PORT).unwrap()).unwrap();
        assert!(SockRef::from(&listener).nonblocking().unwrap());
        let mut stream = net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        stream.write_all(b"early").unwrap();
        let client = TcpChannel::from_std(stream).unwrap();
        assert!(SockRef::from(&client).nonblocking().unwrap());
        let (mut accepted, peer) = listener.accept().await.unwrap();
        assert_eq!(peer, client.local_addr().unwrap());
        assert_reads(&mut accepted, b"early").await;

        assert_fails(
            TcpChannel::from_std(bound_socket().0.into()),
            ErrorKind::NotConnected,
            &[],
        );
    });
}

#[test]
fn options_are_reached_directly_and_through_socket2() {
    run(async {
        let (client, _accepted) = tcp_pair(ANY_PORT).await;
        assert!(client.nodelay().unwrap());
        client.set_nodelay(false).unwrap();
        assert!(!SockRef::from(&client).tcp_nodelay().unwrap());
        SockRef::from(&client).set_tcp_nodelay(true).unwrap();
        assert!(client.nodelay().unwrap());
    });
}

#[test]
fn dropping_the_writing_half_sends_eof_and_the_other_reads_on() {
    run(async {
        let (client, mut accepted) = tcp_pair(ANY_PORT).await;
        let (mut reader, writer) = client.into_split();
        drop(writer);
        assert_eq!(rest(&mut accepted).await, b"");
        accepted.write_all(b"reply").await.unwrap();
        assert_reads(&mut reader, b"reply").await;
        drop(reader);
        assert_eq!(this_loop().metrics().channels, 1);
    });
}

#[test]
fn making_a_channel_without_a_loop_says_what_to_do() {
    let ((_held, addr), scratch) = (bound_socket(), Scratch::new());
    let attempts: [io::Result<()>; 7] = [
        without_a_loop(TcpChannel::connect(addr)).map(drop),
        without_a_loop(Bootstrap::new().connect(addr)).map(drop),
        without_a_loop(TcpListener::bind(ANY_PORT)).map(drop),
        without_a_loop(UdpChannel::bind(ANY_PORT)).map(drop),
        without_a_loop(UnixChannel::connect(scratch.file("socket"))).map(drop),
        UnixListener::bind(scratch.file("socket")).map(drop),
        UnixChannel::pair().map(drop),
    ];
    for attempt in attempts {
        assert_fails(
            attempt,
            ErrorKind::Other,
            &["needs an event loop", "block_on"],
        );
    }
    assert!(!scratch.file("socket").exists());
}

#[test]
fn a_channel_that_outlives_block_on_names_it() {
    let (mut client, _accepted) = run(tcp_pair(ANY_PORT));
    assert_fails(
        run(client.write(b"x")),
        ErrorKind::Other,
        &["block_on", "stopped"],
    );
}

#[test]
fn another_executor_can_drive_a_channel() {
    let home = group("home", 1);
    let (mut client, accepted) = without_a_loop(home.spawn(tcp_pair(ANY_PORT))).unwrap();
    home.spawn(echo(accepted));
    for _ in 0..200 {
        without_a_loop(assert_echoes(&mut client));
    }
}
