//! What Unix sockets have beyond a stream: a file and credentials.

use std::io::ErrorKind;
use std::os::unix::net;
use std::path::Path;
use std::time::Duration;
use std::{fs, process};

use loopgroup::net::socket2::{Domain, SockAddr, Socket, Type};
use loopgroup::net::{UnixChannel, UnixListener};
use loopgroup::{Bootstrap, task};
use rustix::net::SocketAddrUnix;
use rustix::process::{getegid, geteuid};

use crate::fixtures::*;
use crate::support::run;

fn bound_at(path: &Path) -> Socket {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
    socket.bind(&SockAddr::unix(path).unwrap()).unwrap();
    socket
}

#[test]
fn a_bootstrap_deals_connections_round_and_removes_its_file() {
    run(async {
        let scratch = Scratch::new();
        let (path, bootstrap) = (
            scratch.file("socket"),
            bootstrap(2).child_handler(introduce::<UnixChannel>),
        );
        for _ in 0..2 {
            let server = bootstrap.bind(&path).await.unwrap();
            assert_eq!(server.local_addr().as_pathname(), Some(&*path));
            for worker in 0..2 {
                let mut client = Bootstrap::new().connect_unix(&path).await.unwrap();
                assert_eq!(client.peer_addr().unwrap().as_pathname(), Some(&*path));
                assert_eq!(introduction(&mut client).await, worker);
            }
            server.close().await;
            assert!(!path.exists());
        }
        assert_fails(
            bootstrap.reuse_port(true).bind(&path).await,
            ErrorKind::InvalidInput,
            &["reuse_port"],
        );
    });
}

#[test]
fn the_file_of_a_listener_that_the_caller_made_is_left() {
    run(async {
        let scratch = Scratch::new();
        let listener = net::UnixListener::bind(scratch.file("socket")).unwrap();
        drop(UnixListener::from_std(listener.try_clone().unwrap()).unwrap());
        let server = bootstrap(1)
            .child_handler(echo::<UnixChannel>)
            .listen(listener)
            .await
            .unwrap();
        let stream = net::UnixStream::connect(scratch.file("socket")).unwrap();
        assert_echoes(&mut UnixChannel::from_std(stream).unwrap()).await;
        server.close().await;
        assert!(scratch.file("socket").exists());
    });
}

#[test]
fn a_file_that_has_been_replaced_is_left() {
    run(async {
        let scratch = Scratch::new();
        let path = scratch.file("socket");
        let old = UnixListener::bind(&path).unwrap();
        fs::remove_file(&path).unwrap();
        let new = UnixListener::bind(&path).unwrap();
        drop(old);
        assert!(path.exists());
        drop(new);
        assert!(!path.exists());
    });
}

#[test]
fn bind_says_what_is_in_its_way_and_leaves_it() {
    run(async {
        let scratch = Scratch::new();
        drop(bound_at(&scratch.file("a")));
        let _live = UnixListener::bind(scratch.file("b")).unwrap();
        fs::write(scratch.file("c"), "notes").unwrap();
        let _datagrams = net::UnixDatagram::bind(scratch.file("d")).unwrap();
        for (name, obstacle) in [
            ("a", "stale"),
            ("b", "another server"),
            ("c", "not a socket"),
            ("d", "may be in use"),
        ] {
            let path = scratch.file(name);
            assert_fails(
                UnixListener::bind(&path),
                ErrorKind::AddrInUse,
                &[path.to_str().unwrap(), obstacle],
            );
            assert!(path.exists());
        }
    });
}

#[test]
fn a_path_that_cannot_name_a_socket_is_refused() {
    run(async {
        let scratch = Scratch::new();
        for path in [
            scratch.file(&"long".repeat(40)),
            scratch.file("cut\0short"),
            "".into(),
        ] {
            let named = path.to_str().unwrap().split('\0').next().unwrap();
            assert_fails(UnixListener::bind(&path), ErrorKind::InvalidInput, &[named]);
            assert_fails(
                UnixChannel::connect(&path).await,
                ErrorKind::InvalidInput,
                &[named],
            );
        }
        let missing = scratch.file("missing");
        assert_fails(
            UnixChannel::connect(&missing).await,
            ErrorKind::NotFound,
            &[missing.to_str().unwrap()],
        );
    });
}

#[test]
fn a_leading_nul_makes_an_abstract_address() {
    run(async {
        let name = format!("\0loopgroup-{}", process::id());
        let listener = UnixListener::bind(&name).unwrap();
        let _client = UnixChannel::connect(&name).await.unwrap();
        assert_eq!(
            listener
                .accept()
                .await
                .unwrap()
                .0
                .local_addr()
                .unwrap()
                .as_pathname(),
            None
        );
    });
}

/// A listener and a server each serve a client that is bound to the address which `name` gives.
fn assert_accepts_a_peer_at(name: impl Fn(&Path) -> SocketAddrUnix) {
    run(async {
        let scratch = Scratch::new();
        let client = |own: &str, server: &str| {
            let socket = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
            rustix::net::bind(&socket, &name(&scratch.file(own))).unwrap();
            let server = SockAddr::unix(scratch.file(server)).unwrap();
            socket.connect(&server).unwrap();
            UnixChannel::from_std(socket.into()).unwrap()
        };

        let listener = UnixListener::bind(scratch.file("listener")).unwrap();
        let mut first = client("first", "listener");
        let (accepted, peer) = listener.accept().await.unwrap();
        assert_ne!(peer.as_pathname(), Some(&*scratch.file("listener")));
        task::spawn_local(echo(accepted));
        assert_echoes(&mut first).await;

        let bootstrap = bootstrap(1).child_handler(echo::<UnixChannel>);
        let server = bootstrap.bind(scratch.file("server")).await.unwrap();
        assert_echoes(&mut client("second", "server")).await;
        assert_eq!(server.metrics().accept_errors, 0);
        server.close().await;
    });
}

fn padded(path: &Path, len: usize) -> String {
    format!("{:x<len$}", path.to_str().unwrap())
}

#[test]
fn a_peer_with_an_abstract_address_is_accepted() {
    for len in [0, 107] {
        assert_accepts_a_peer_at(|path| {
            SocketAddrUnix::new_abstract_name(padded(path, len).as_bytes()).unwrap()
        });
    }
}

#[test]
fn a_peer_whose_path_leaves_no_room_for_a_nul_is_accepted() {
    assert_accepts_a_peer_at(|path| SocketAddrUnix::new(padded(path, 108)).unwrap());
}

#[test]
fn connecting_waits_for_room_in_the_backlog() {
    run(async {
        let scratch = Scratch::new();
        let path = scratch.file("socket");
        let listener = bound_at(&path);
        listener.listen(0).unwrap();
        let _filler = UnixChannel::connect(&path).await.unwrap();
        let impatient = Bootstrap::new().connect_timeout(Duration::from_millis(20));
        assert_fails(
            impatient.connect_unix(&path).await,
            ErrorKind::TimedOut,
            &[path.to_str().unwrap(), "20ms"],
        );
        let (connected, _) = futures::join!(UnixChannel::connect(&path), async {
            listener.accept().unwrap()
        });
        connected.unwrap();
    });
}

#[test]
fn the_peers_credentials_are_known() {
    let peer = run(async { UnixChannel::pair().unwrap().0.peer_credentials().unwrap() });
    assert_eq!(
        (peer.uid, peer.gid, peer.pid),
        (geteuid().as_raw(), getegid().as_raw(), Some(process::id()))
    );
}
