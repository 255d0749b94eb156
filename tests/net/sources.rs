//! Any mio source as a channel.

use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::pin::pin;

use futures::{join, poll};
use loopgroup::net::SourceChannel;
use loopgroup::net::mio::event::Source;
use loopgroup::net::mio::unix::SourceFd;
use loopgroup::net::mio::unix::pipe::{self, Receiver, Sender};
use loopgroup::net::mio::{Interest, Registry, Token};
use tokio_test::{assert_pending, assert_ready_ok, task};

use crate::fixtures::*;
use crate::support::{descriptors, isolated, run};

fn pipe() -> (SourceChannel<Sender>, SourceChannel<Receiver>) {
    let (sender, receiver) = pipe::new().unwrap();
    (
        SourceChannel::new(sender, Interest::WRITABLE).unwrap(),
        SourceChannel::new(receiver, Interest::READABLE).unwrap(),
    )
}

#[test]
fn a_pipe_carries_more_than_it_holds_and_then_eof() {
    run(async {
        let ((sender, receiver), sent) = (pipe(), pattern(1 << 20));
        let mut unsent = &sent[..];
        let send = async move {
            while !unsent.is_empty() {
                unsent = &unsent[sender
                    .write_with(|mut pipe| pipe.write(unsent))
                    .await
                    .unwrap()..];
            }
        };
        let mut received = Vec::new();
        join!(
            send,
            receiver.read_with(|mut pipe| pipe.read_to_end(&mut received))
        )
        .1
        .unwrap();
        assert!(received == sent);
    });
}

#[test]
fn readiness_lasts_until_an_operation_would_block() {
    run(async {
        let (sender, receiver) = pipe();
        let read = || receiver.try_io(Interest::READABLE, |mut pipe| pipe.read(&mut [0; 8]));
        for _ in 0..2 {
            let mut readable = task::spawn(receiver.readable());
            assert_pending!(readable.poll());
            sender.writable().await.unwrap();
            sender.get_ref().write_all(b"x").unwrap();
            until(|| readable.is_woken()).await;
            assert_ready_ok!(readable.poll());
            assert_eq!(read().unwrap(), 1);
            assert_ready_ok!(task::spawn(receiver.readable()).poll());
            assert_fails(read(), ErrorKind::WouldBlock, &[]);
        }
    });
}

#[test]
fn a_bare_descriptor_gets_one_event_after_another() {
    run(async {
        let (near, mut far) = UnixStream::pair().unwrap();
        near.set_nonblocking(true).unwrap();
        let descriptor = near.as_raw_fd();
        let channel = SourceChannel::new(SourceFd(&descriptor), Interest::READABLE).unwrap();
        for _ in 0..3 {
            let mut read = pin!(channel.read_with(|_| (&near).read(&mut [0; 8])));
            assert!(poll!(&mut read).is_pending());
            far.write_all(b"x").unwrap();
            assert_eq!(read.await.unwrap(), 1);
        }
    });
}

#[test]
fn a_waiting_writer_hears_that_the_reader_has_gone() {
    run(async {
        let (sender, receiver) = pipe();
        let flood = sender.write_with(|mut pipe| io::copy(&mut io::repeat(0), &mut pipe));
        let leave = async move { receiver.readable().await };
        assert_fails(join!(flood, leave).0, ErrorKind::BrokenPipe, &[]);
    });
}

#[test]
fn a_direction_that_was_not_registered_is_an_error() {
    run(async {
        let (sender, receiver) = pipe();
        assert_fails(
            sender.readable().await,
            ErrorKind::InvalidInput,
            &["READABLE", "WRITABLE"],
        );
        assert_fails(
            receiver.writable().await,
            ErrorKind::InvalidInput,
            &["READABLE", "WRITABLE"],
        );
    });
}

/// Owns a descriptor, and remembers the token that it was offered.
struct Unwelcome<'a> {
    _owned: Receiver,
    offered: &'a mut Option<Token>,
}

impl Source for Unwelcome<'_> {
    fn register(&mut self, _: &Registry, token: Token, _: Interest) -> io::Result<()> {
        *self.offered = Some(token);
        Err(ErrorKind::PermissionDenied.into())
    }

    fn reregister(&mut self, _: &Registry, _: Token, _: Interest) -> io::Result<()> {
        unreachable!("it was never registered")
    }

    fn deregister(&mut self, _: &Registry) -> io::Result<()> {
        unreachable!("it was never registered")
    }
}

#[test]
fn ten_thousand_failed_registrations_leak_nothing() {
    isolated(&[], || {
        run(async {
            let refuse = || {
                let mut offered = None;
                let source = Unwelcome {
                    _owned: pipe::new().unwrap().1,
                    offered: &mut offered,
                };
                assert_fails(
                    SourceChannel::new(source, Interest::READABLE),
                    ErrorKind::PermissionDenied,
                    &["cannot register", "block_on"],
                );
                offered.unwrap()
            };
            let (token, open, blocks) = (refuse(), descriptors(), crate::cost::live_blocks());
            for _ in 0..10_000 {
                assert_eq!(refuse(), token);
            }
            assert_eq!((descriptors(), crate::cost::live_blocks()), (open, blocks));
            assert_eq!(this_loop().metrics().channels, 0);
        });
    });
}
