//! Cases in which an edge-triggered selector loses events, or gives them to the wrong source.

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::os::fd::AsFd;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::mio::Interest;
use loopgroup::net::mio::unix::pipe;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{SourceChannel, UnixChannel};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use tokio_test::{assert_pending, task};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn data_behind_a_tcp_urgent_byte_is_read() {
    for event_comes_first in [true, false] {
        run(async {
            let (mut near, mut far) = tcp_pair(ANY_PORT).await;
            far.write_all(b"ab").await.unwrap();
            SockRef::from(&far).send_out_of_band(b"!").unwrap();
            far.write_all(b"cd").await.unwrap();
            if event_comes_first {
                next_turn().await;
            }
            let mut buf = [0; 64];
            for expected in [b"ab", b"cd"] {
                let len = near.read(&mut buf).await.unwrap();
                assert_eq!(&buf[..len], expected);
            }
        });
    }
}

#[test]
fn data_behind_a_unix_message_with_descriptors_is_read() {
    run(async {
        let (mut near, mut far) = UnixChannel::pair().unwrap();
        let (passed, _) = pipe::new().unwrap();
        let descriptors = [passed.as_fd()];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        assert!(control.push(SendAncillaryMessage::ScmRights(&descriptors)));
        sendmsg(
            &far,
            &[IoSlice::new(b"ab")],
            &mut control,
            SendFlags::empty(),
        )
        .unwrap();
        far.write_all(b"cd").await.unwrap();
        next_turn().await;

        let mut buf = [0; 64];
        for expected in [b"ab", b"cd"] {
            let len = near.read(&mut buf).await.unwrap();
            assert_eq!(&buf[..len], expected);
        }
    });
}

#[test]
fn a_new_channel_hears_nothing_of_one_that_closed_in_the_same_batch() {
    let readable = |source| SourceChannel::new(source, Interest::READABLE).unwrap();
    run(async {
        let [(a_peer, a), (b_peer, b), (_c_peer, c)] = [(); 3].map(|()| pipe::new().unwrap());
        let (a, b) = (readable(a), readable(b));
        drop((a_peer, b_peer));
        a.readable().await.unwrap();
        drop(b);
        let c = readable(c);
        let mut waiting = task::spawn(c.readable());
        assert_pending!(waiting.poll());
        next_turn().await;
        assert!(!waiting.is_woken());
        assert_pending!(waiting.poll());
    });
}

#[test]
fn a_loop_still_wakes_while_other_threads_drop_its_channels() {
    run(async {
        let home = group("home", 1);
        for _ in 0..1000 {
            let pairs = home.submit(|| [(); 2].map(|()| UnixChannel::pair().unwrap()));
            drop(pairs.await.unwrap());
        }
        assert_eq!(home.metrics().channels, 0);
    });
}
