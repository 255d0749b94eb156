//! quinn on a loop.

use futures::future::join_all;
use loopgroup::interop::quinn011;
use loopgroup::task::spawn_local;
use loopgroup::time;
use quinn::ConnectionError;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn streams_carry_bytes_at_once() {
    run(async {
        let identity = Identity::new();
        let (client, server) = (identity.quic_endpoint(), identity.quic_endpoint());
        let connecting = client
            .connect(server.local_addr().unwrap(), "localhost")
            .unwrap();
        spawn_local(quic_echo(server));
        let (connection, sent) = (connecting.await.unwrap(), pattern(200_000));
        let echoes = join_all((0..4).map(|_| quic_exchange(&connection, &sent))).await;
        assert!(echoes.iter().all(|echo| *echo == sent));
    });
}

#[test]
fn drivers_work_through_a_shutdown_and_do_not_hold_it_up() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let server = identity.quic_endpoint();
        let addr = server.local_addr().unwrap();
        spawn_local(quic_echo(server));
        let late = group.spawn(async move {
            let connection = identity
                .quic_endpoint()
                .connect(addr, "localhost")
                .unwrap()
                .await
                .unwrap();
            loopgroup::shutting_down().await;
            (quic_exchange(&connection, b"late").await, connection)
        });
        assert!(group.shutdown_gracefully().await.is_clean());
        assert_eq!(late.await.unwrap().0, b"late");
    });
}

#[test]
fn a_connection_is_driven_by_its_endpoints_loop_wherever_it_was_opened() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let (client, server) = (identity.quic_endpoint(), identity.quic_endpoint());
        let addr = server.local_addr().unwrap();
        spawn_local(quic_echo(server));
        let opened = group.spawn(async move { client.connect(addr, "localhost").unwrap().await });
        let connection = opened.await.unwrap().unwrap();
        group.shutdown_gracefully().await;
        assert_eq!(quic_exchange(&connection, b"ping").await, b"ping");
    });
}

#[test]
fn a_silent_peer_times_out_on_the_loops_clock() {
    loopgroup::block_on(async {
        time::pause();
        let (silent, start) = (
            std::net::UdpSocket::bind("127.0.0.1:0").unwrap(),
            time::now(),
        );
        let connecting = Identity::new()
            .quic_endpoint()
            .connect(silent.local_addr().unwrap(), "localhost");
        assert_eq!(
            connecting.unwrap().await.unwrap_err(),
            ConnectionError::TimedOut
        );
        assert_eq!((time::now() - start).as_secs(), 30);
    });
}

#[test]
fn a_runtime_needs_a_loop_and_its_sockets_need_that_one() {
    assert!(
        quinn011::runtime()
            .unwrap_err()
            .to_string()
            .contains("making a runtime for quinn")
    );
    run(async {
        let group = patient_group(1);
        let elsewhere = group.submit(quinn011::runtime).await.unwrap().unwrap();
        let error = elsewhere
            .wrap_udp_socket(std::net::UdpSocket::bind("127.0.0.1:0").unwrap())
            .unwrap_err();
        assert!(error.to_string().contains(group.next().name()), "{error}");
    });
}

#[cfg(target_os = "linux")]
#[test]
fn a_lasting_receive_error_is_retried_at_leisure() {
    use std::io::IoSliceMut;
    use std::time::Duration;

    use loopgroup::net::socket2::{Domain, Socket, Type};

    loopgroup::block_on(async {
        // A TCP socket that is not connected is always readable, and always fails to receive.
        let broken = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        let runtime = quinn011::runtime().unwrap();
        let socket = runtime.wrap_udp_socket(broken.into()).unwrap();
        time::pause();
        let mut polls = 0;
        let receive = std::future::poll_fn(|cx| {
            polls += 1;
            assert!(polls < 200, "it spins");
            socket.poll_recv(
                cx,
                &mut [IoSliceMut::new(&mut [0; 64])],
                &mut [Default::default()],
            )
        });
        assert!(
            time::timeout(Duration::from_secs(10), receive)
                .await
                .is_err()
        );
        assert!(polls > 50, "it gave up after {polls} tries");
    });
}
