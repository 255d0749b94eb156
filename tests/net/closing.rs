//! `close_gracefully`, writing to a peer that has closed, and what a plain listener's channels start with.

use std::ffi::c_int;
use std::io::{ErrorKind, IoSlice, Read, Write};
use std::net::TcpStream;
use std::thread;

use futures::{AsyncWrite, AsyncWriteExt};
use loopgroup::net::{TcpListener, UnixChannel, close_gracefully};
use rustix::process::Signal;

use crate::fixtures::*;
use crate::support::{isolated, run};

#[test]
fn a_peer_with_unread_requests_gets_the_whole_reply_and_then_eof() {
    const REPLY: usize = 8 << 20;
    run(async {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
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

/// A Rust program ignores `SIGPIPE`, but one that embeds Rust code need not.
#[allow(unsafe_code)]
fn let_sigpipe_kill() {
    const SIG_DFL: usize = 0;
    unsafe extern "C" {
        fn signal(number: c_int, action: usize) -> usize;
    }
    // SAFETY: the default action runs no code of this process.
    unsafe { signal(Signal::PIPE.as_raw(), SIG_DFL) };
}

#[test]
fn a_write_to_a_closed_peer_raises_no_sigpipe() {
    async fn assert_breaks<C: AsyncWrite + Unpin>((mut near, far): (C, C)) {
        drop(far);
        // TCP takes writes until the reset comes, and reports that reset once.
        while near.write(b"x").await.is_ok() {}
        assert_fails(near.write(b"x").await, ErrorKind::BrokenPipe, &[]);
        for part in [&[0; 8][..], &[0; 4096]] {
            let written = near.write_vectored(&[IoSlice::new(part); 2]).await;
            assert_fails(written, ErrorKind::BrokenPipe, &[]);
        }
    }

    isolated(&[], || {
        let_sigpipe_kill();
        run(async {
            assert_breaks(UnixChannel::pair().unwrap()).await;
            assert_breaks(tcp_pair(ANY_PORT).await).await;
        });
    });
}

#[test]
fn a_listeners_channel_has_nodelay_on() {
    run(async {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let _client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        assert!(listener.accept().await.unwrap().0.nodelay().unwrap());
    });
}
