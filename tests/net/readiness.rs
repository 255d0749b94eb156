//! Cases in which an edge-triggered selector loses events, or gives them to the wrong source.

mod waiters;

use std::io::IoSlice;
use std::mem::MaybeUninit;
use std::net::UdpSocket;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{fs, thread};

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::mio::Interest;
use loopgroup::net::mio::unix::pipe;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{SourceChannel, UdpChannel, UnixChannel};
use loopgroup::time;
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::process::Signal;
use tokio_test::{assert_pending, task};

use crate::child::Child;
use crate::fixtures::*;
use crate::support::{eventually, run};

#[test]
fn data_behind_a_tcp_urgent_byte_is_read() {
    for event_comes_first in [true, false] {
        run(async {
            let (mut near, mut far) = tcp_pair(ANY_PORT).await;
            far.write_all(b"ab").await.unwrap();
            far.flush().await.unwrap();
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

/// Is sent a number of seconds, waits that long for another datagram, and says which came first.
async fn race_datagrams_against_timeouts() {
    let channel = UdpChannel::bind(ANY_PORT).await.unwrap();
    println!("address {}", channel.local_addr().unwrap());
    loop {
        let mut buf = [0];
        channel.recv(&mut buf).await.unwrap();
        let limit = Duration::from_secs(buf[0].into());
        let race = time::timeout(limit, channel.recv(&mut buf));
        println!("waiting on thread {}", rustix::thread::gettid());
        if race.await.is_ok() {
            println!("winner: the datagram");
        } else {
            channel.recv(&mut buf).await.unwrap();
            println!("winner: the timeout");
        }
    }
}

#[test]
fn after_an_interrupted_wait_a_timeout_does_not_beat_data_that_came_in_time() {
    let mut child = Child::start(|| run(race_datagrams_against_timeouts()));
    let socket = UdpSocket::bind(ANY_PORT).unwrap();
    socket.connect(child.expect("address ")).unwrap();
    // A round counts only if this process was quick enough to send before the deadline.
    for seconds in [1, 4, 16, 64] {
        let (start, limit) = (Instant::now(), Duration::from_secs(seconds.into()));
        socket.send(&[seconds]).unwrap();
        let status = format!("/proc/{}/status", child.expect("waiting on thread "));
        let is = |state| fs::read_to_string(&status).unwrap().contains(state);
        eventually("it waits", || is("(sleeping)"));
        child.signal(Signal::STOP);
        eventually("it stops", || is("(stopped)"));
        socket.send(b"x").unwrap();
        let in_time = start.elapsed() < limit;
        thread::sleep(limit);
        child.signal(Signal::CONT);
        let winner = child.expect("winner: ");
        if in_time {
            return assert_eq!(winner, "the datagram");
        }
    }
    panic!("no datagram was sent in time");
}
