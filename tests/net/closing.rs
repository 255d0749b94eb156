//! `close_gracefully`, and what a plain listener's channels start with.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::thread;

use futures::AsyncWriteExt;
use loopgroup::net::{TcpListener, close_gracefully};

use crate::support::run;

#[test]
fn a_peer_with_unread_requests_gets_the_whole_reply_and_then_eof() {
    const REPLY: usize = 8 << 20;
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        client.write_all(b"never read").unwrap();
        let reader = thread::spawn(move || client.read_to_end(&mut Vec::new()));

        let (mut channel, _) = listener.accept().await.unwrap();
        channel.peek(&mut [0]).await.unwrap();
        channel.write_all(&vec![7; REPLY]).await.unwrap();
        close_gracefully(channel).await.unwrap();
        assert_eq!(reader.join().unwrap().unwrap(), REPLY);
    });
}

#[test]
fn a_listeners_channel_has_nodelay_on() {
    run(async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
    });
}
