//! Very many tasks that wait on one channel, and waits that are given up.

use std::cell::Cell;
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Context, Wake, Waker};
use std::time::Duration;

use futures::AsyncReadExt;
use loopgroup::net::socket2::SockRef;
use loopgroup::net::{UdpChannel, UnixListener};
use loopgroup::{task, time};

use crate::fixtures::*;
use crate::support::run;

const WAITERS: u64 = 30_000;

/// Lets the current loop go idle, which may take a few polls for each waiter.
async fn assert_settles(after: &str) {
    let polls = || this_loop().metrics().polls;
    let start = polls();
    loop {
        let before = polls();
        time::sleep(Duration::from_millis(20)).await;
        let spent = polls() - start;
        assert!(spent <= 5 * WAITERS, "{spent} polls after {after}");
        if polls() - before < 10 && this_loop().metrics().queue_depth == 0 {
            return;
        }
    }
}

/// Each task calls `take` once, which waits for what one call of `give` provides.
async fn assert_all_are_served(take: impl AsyncFn() + 'static, give: impl Fn() + 'static) {
    let shared = Rc::new((take, give, Cell::new(0)));
    let spawn = |_| {
        let shared = shared.clone();
        task::spawn_local(async move {
            let (take, give, served) = &*shared;
            take().await;
            // The first is measured alone. After that, each provides for the next.
            if served.replace(served.get() + 1) > 0 {
                give();
            }
        })
    };
    let waiters: Vec<_> = (0..WAITERS).map(spawn).collect();
    let (_, give, served) = &*shared;
    assert_settles("the tasks began to wait").await;

    give();
    assert_settles("one event").await;
    until(|| served.get() == 1).await;

    give();
    for waiter in waiters {
        waiter.await.unwrap();
    }
    assert_eq!(served.get(), WAITERS);
}

#[test]
fn waiters_for_a_datagram_cost_polls_in_line_with_their_number() {
    run(async {
        let channel = UdpChannel::bind(ANY_PORT).await.unwrap();
        let peer = std::net::UdpSocket::bind(ANY_PORT).unwrap();
        peer.connect(channel.local_addr().unwrap()).unwrap();
        let take = async move || assert_eq!(channel.recv(&mut [0]).await.unwrap(), 1);
        assert_all_are_served(take, move || assert_eq!(peer.send(b"x").unwrap(), 1)).await;
    });
}

#[test]
fn waiters_for_a_connection_cost_polls_in_line_with_their_number() {
    run(async {
        let scratch = Scratch::new();
        let path = scratch.file("socket");
        let listener = UnixListener::bind(&path).unwrap();
        let take = async move || drop(listener.accept().await.unwrap());
        assert_all_are_served(take, move || drop(UnixStream::connect(&path).unwrap())).await;
    });
}

#[test]
fn waiters_for_a_byte_cost_polls_in_line_with_their_number() {
    run(async {
        let (near, far) = tcp_pair(ANY_PORT).await;
        let take = async move || (&near).read_exact(&mut [0]).await.unwrap();
        let give = move || assert_eq!(SockRef::from(&far).send(b"x").unwrap(), 1);
        assert_all_are_served(take, give).await;
    });
}

/// The waker of a task that has lost interest, which calls a function when it is woken.
struct Gone(fn());

impl Wake for Gone {
    fn wake(self: Arc<Self>) {
        self.0();
    }
}

/// While `wait` is given up over and over on a silent channel, earlier wakers keep being let go.
async fn assert_lets_go(wait: impl AsyncFn(), on_wake: fn()) {
    let abandon = || -> Weak<Gone> {
        let gone = Arc::new(Gone(on_wake));
        let waker = Waker::from(gone.clone());
        let polled = pin!(wait()).poll(&mut Context::from_waker(&waker));
        assert!(polled.is_pending());
        Arc::downgrade(&gone)
    };
    for _ in 0..2 {
        let earlier: Vec<_> = (0..100).map(|_| abandon()).collect();
        let kept = || earlier.iter().filter_map(Weak::upgrade).count();
        // The places for a channel's first waiters need not be swept.
        while kept() > 2 {
            (0..10).for_each(|_| drop(abandon()));
            time::sleep(Duration::from_millis(1)).await;
        }
    }
}

#[test]
fn wakers_of_abandoned_waits_for_a_datagram_do_not_pile_up() {
    run(async {
        let channel = UdpChannel::bind(ANY_PORT).await.unwrap();
        assert_lets_go(async || drop(channel.recv(&mut [0]).await), || {}).await;
    });
}

#[test]
fn wakers_of_abandoned_reads_do_not_pile_up() {
    run(async {
        let (near, _far) = tcp_pair(ANY_PORT).await;
        assert_lets_go(async || drop((&near).read(&mut [0]).await), || {}).await;
    });
}

#[test]
fn an_abandoned_waker_that_panics_does_not_take_a_later_waiter_with_it() {
    run(async {
        let (near, _far) = tcp_pair(ANY_PORT).await;
        let read = async || drop((&near).read(&mut [0]).await);
        assert_lets_go(read, || std::panic::resume_unwind(Box::new("in a waker"))).await;
    });
}
