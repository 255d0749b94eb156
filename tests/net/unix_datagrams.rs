//! Unix datagram channels.

use std::io::ErrorKind;
use std::os::unix::net::UnixDatagram;
use std::{fs, process, thread};

use futures::join;
use loopgroup::net::UnixDatagramChannel;
use loopgroup::task::spawn_local;
use tokio_test::{assert_pending, task};

use crate::fixtures::*;
use crate::support::{isolated, run};

async fn assert_receives(channel: &UnixDatagramChannel, expected: &[u8]) {
    let mut buf = [0; 16];
    let len = channel.recv(&mut buf).await.unwrap();
    assert_eq!(&buf[..len], expected);
}

/// Fills the queue at `path` from sockets that are then closed, and returns how many it holds.
fn fill(path: &std::path::Path) -> usize {
    let send = |_: &usize| {
        let sender = UnixDatagram::unbound().unwrap();
        sender.set_nonblocking(true).unwrap();
        sender.send_to(b"filler", path).is_ok()
    };
    (0..100_000).take_while(send).count()
}

#[test]
fn a_pair_keeps_boundaries_and_cuts_what_does_not_fit() {
    run(async {
        let (left, right) = UnixDatagramChannel::pair().unwrap();
        assert_pending!(task::spawn(right.recv(&mut [0])).poll());
        for datagram in [&b"one"[..], b"", &[7; 100], b"last"] {
            assert_eq!(left.send(datagram).await.unwrap(), datagram.len());
        }
        for expected in [&b"one"[..], b"", &[7; 16], b"last"] {
            assert_receives(&right, expected).await;
        }
        assert!(left.local_addr().unwrap().is_unnamed());
        assert_ne!(left.id(), right.id());
        assert_eq!(this_loop().metrics().channels, 2);
    });
}

#[test]
fn a_bound_sender_can_be_answered_and_a_connected_one_refuses_others() {
    run(async {
        let scratch = Scratch::new();
        let paths = [scratch.file("server"), scratch.file("client")];
        let [server, client] = paths
            .each_ref()
            .map(|it| UnixDatagramChannel::bind(it).unwrap());
        client.connect(&paths[0]).unwrap();
        assert_eq!(client.peer_addr().unwrap().as_pathname(), Some(&*paths[0]));
        client.send(b"ping").await.unwrap();
        let (len, from) = server.recv_from(&mut [0; 8]).await.unwrap();
        assert_eq!((len, from.as_pathname()), (4, Some(&*paths[1])));
        server.send_to(b"pong", &paths[1]).await.unwrap();
        assert_receives(&client, b"pong").await;

        let stranger = UnixDatagramChannel::unbound().unwrap();
        assert_fails(
            stranger.send_to(b"?", &paths[1]).await,
            ErrorKind::PermissionDenied,
            &[],
        );
    });
}

#[test]
fn an_abstract_address_works_everywhere_that_a_path_does() {
    run(async {
        let name = format!("\0loopgroup-datagrams-{}", process::id());
        let server = UnixDatagramChannel::bind(&name).unwrap();
        let client = UnixDatagramChannel::unbound().unwrap();
        client.send_to(b"first", &name).await.unwrap();
        client.connect(&name).unwrap();
        client.send(b"second").await.unwrap();
        assert_receives(&server, b"first").await;
        assert_receives(&server, b"second").await;
    });
}

#[test]
fn only_the_file_that_bind_made_is_removed() {
    run(async {
        let scratch = Scratch::new();
        let path = scratch.file("socket");
        drop(UnixDatagramChannel::bind(&path).unwrap());
        assert!(!path.exists());

        let replaced = UnixDatagramChannel::bind(&path).unwrap();
        fs::remove_file(&path).unwrap();
        let adopted = UnixDatagramChannel::from_std(UnixDatagram::bind(&path).unwrap()).unwrap();
        drop((replaced, adopted));
        assert!(path.exists());
    });
}

#[test]
fn a_bind_off_a_loop_fails_and_leaves_no_file() {
    let scratch = Scratch::new();
    assert!(UnixDatagramChannel::bind(scratch.file("socket")).is_err());
    assert!(!scratch.file("socket").exists());
}

/// Isolated, since a process that another test is starting would keep the stale socket open.
#[test]
fn errors_say_what_is_wrong_with_a_path() {
    isolated(&[], || {
        run(async {
            let scratch = Scratch::new();
            let _live = UnixDatagramChannel::bind(scratch.file("live")).unwrap();
            drop(UnixDatagram::bind(scratch.file("stale")).unwrap());
            fs::write(scratch.file("plain"), "").unwrap();
            for (name, words) in [
                ("live", "another server"),
                ("stale", "stale socket file"),
                ("plain", "not a socket"),
            ] {
                let bound = UnixDatagramChannel::bind(scratch.file(name));
                assert_fails(bound, ErrorKind::AddrInUse, &[name, words]);
                assert!(scratch.file(name).exists());
            }
            let (client, absent) = (
                UnixDatagramChannel::unbound().unwrap(),
                scratch.file("absent"),
            );
            assert_fails(client.connect(&absent), ErrorKind::NotFound, &["absent"]);
            assert_fails(
                client.send_to(b"?", &absent).await,
                ErrorKind::NotFound,
                &[],
            );
            assert_fails(
                client.send_to(b"?", "").await,
                ErrorKind::InvalidInput,
                &["empty"],
            );
        })
    });
}

#[test]
fn a_connected_sender_parks_while_the_queue_is_full() {
    run(async {
        let scratch = Scratch::new();
        let server = UnixDatagramChannel::bind(scratch.file("socket")).unwrap();
        let client = UnixDatagramChannel::unbound().unwrap();
        client.connect(scratch.file("socket")).unwrap();
        let queued = fill(&scratch.file("socket"));
        let sender = spawn_local(async move { client.send(b"last").await.unwrap() });
        until_quiet(&this_loop()).await;
        assert!(!sender.is_finished());
        for _ in 0..queued {
            assert_receives(&server, b"filler").await;
        }
        assert_receives(&server, b"last").await;
    });
}

#[test]
fn a_full_target_delays_only_the_datagrams_for_it() {
    run(async {
        let scratch = Scratch::new();
        let paths = [scratch.file("full"), scratch.file("free")];
        let [full, free] = paths
            .each_ref()
            .map(|it| UnixDatagramChannel::bind(it).unwrap());
        let (client, queued) = (UnixDatagramChannel::unbound().unwrap(), fill(&paths[0]));
        let mut delayed = Box::pin(client.send_to(b"last", &paths[0]));
        assert_pending!(futures::poll!(&mut delayed));
        client.send_to(b"other", &paths[1]).await.unwrap();
        assert_receives(&free, b"other").await;
        let receive = async {
            for _ in 0..queued {
                assert_receives(&full, b"filler").await;
            }
            assert_receives(&full, b"last").await;
        };
        assert_eq!(join!(delayed, receive).0.unwrap(), 4);
    });
}

#[test]
fn waits_on_a_plain_thread_fail_once_the_loop_has_stopped() {
    let (home, scratch) = (group("home", 1), Scratch::new());
    let _full = UnixDatagram::bind(scratch.file("full")).unwrap();
    fill(&scratch.file("full"));
    let channel = run(home.submit(UnixDatagramChannel::unbound))
        .unwrap()
        .unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            crate::support::eventually("it retries", || home.metrics().off_loop_polls > 4);
            home.shutdown_now();
        });
        let mut buf = [0];
        let (sent, received) = futures::executor::block_on(async {
            join!(
                channel.send_to(b"?", scratch.file("full")),
                channel.recv(&mut buf)
            )
        });
        for result in [sent, received] {
            assert_fails(result, ErrorKind::Other, &["home-0", "stopped"]);
        }
    });
}
