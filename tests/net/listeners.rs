//! Listeners that are used without a bootstrap.

use std::io::ErrorKind;
use std::net::Ipv4Addr;
use std::rc::Rc;

use futures::future::join_all;
use loopgroup::net::{TcpChannel, TcpListener};
use loopgroup::task::spawn_local;
use tokio_test::{assert_pending, assert_ready_ok, task};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_connection_wakes_the_acceptor_and_a_dropped_accept_loses_none() {
    run(async {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        let mut abandoned = task::spawn(listener.accept());
        assert_pending!(abandoned.poll());
        let client = connect(listener.local_addr().unwrap()).await;
        until(|| abandoned.is_woken()).await;
        drop(abandoned);
        let (accepted, peer) = assert_ready_ok!(task::spawn(listener.accept()).poll());
        assert_eq!(
            [peer, accepted.peer_addr()],
            [client.local_addr().unwrap(); 2]
        );
        assert_eq!(accepted.event_loop(), listener.event_loop());
    });
}

#[test]
fn tasks_that_accept_on_one_listener_all_finish_without_spinning() {
    run(async {
        let listener = Rc::new(TcpListener::bind(ANY_PORT).await.unwrap());
        let acceptors = [listener.clone(), listener.clone()]
            .map(|listener| spawn_local(async move { listener.accept().await.unwrap().1 }));
        let mut clients = Vec::new();
        for _ in 0..2 {
            until_quiet(&this_loop()).await;
            clients.push(
                connect(listener.local_addr().unwrap())
                    .await
                    .local_addr()
                    .unwrap(),
            );
        }
        let peers: Vec<_> = join_all(acceptors)
            .await
            .into_iter()
            .map(Result::unwrap)
            .collect();
        assert!(clients.iter().all(|client| peers.contains(client)));
    });
}

/// More than mio's backlog of 128 wait, and more than one poll's budget.
#[test]
fn a_long_backlog_is_accepted_with_no_new_event() {
    run(async {
        let listener = TcpListener::bind(ANY_PORT).await.unwrap();
        for _ in 0..200 {
            connect(listener.local_addr().unwrap()).await;
        }
        next_turn().await;
        let other = spawn_local(async {});
        for _ in 0..200 {
            listener.accept().await.unwrap();
        }
        assert!(other.is_finished(), "the acceptor never yielded");
    });
}

#[test]
fn an_accept_loop_ends_when_its_group_shuts_down() {
    run(async {
        let home = group("home", 1);
        let listener = home
            .spawn(TcpListener::bind(ANY_PORT))
            .await
            .unwrap()
            .unwrap();
        let accepting = home.spawn(async move { listener.accept().await });
        assert!(home.shutdown_gracefully().await.is_clean());
        assert_fails(
            accepting.await.unwrap(),
            ErrorKind::Other,
            &["home-0", "shutting down"],
        );
    });
}

#[test]
fn bind_passes_over_addresses_that_this_host_lacks_or_lists_them_all() {
    run(async {
        let [first, second] = ["[2001:db8::1]:0", "[2001:db8::2]:0"].map(|it| it.parse().unwrap());
        let listener = TcpListener::bind([first, (Ipv4Addr::LOCALHOST, 0).into()])
            .await
            .unwrap();
        TcpChannel::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        assert_fails(
            TcpListener::bind([first, second]).await,
            ErrorKind::AddrNotAvailable,
            &[&format!("{first}: "), &format!("{second}: ")],
        );
    });
}
