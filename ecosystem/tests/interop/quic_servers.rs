//! A QUIC server on several loops: its steering, its limits and how its connections end.

use std::collections::HashSet;
use std::io;
use std::net::{SocketAddr, UdpSocket};

use loopgroup::interop::quinn011::{QuicChannel, QuicSettings};
use loopgroup::net::{Channel, CloseReason, UdpChannel};
use loopgroup::task::spawn_local;
use loopgroup::{EventLoop, EventLoopGroup, Server, ServerBootstrap, time};
use quinn::{Connection, ConnectionError, EndpointConfig, ReadError, ReadToEndError};

use crate::fixtures::*;
use crate::support::{ms, run, until};

struct Rig {
    group: EventLoopGroup,
    identity: Identity,
}

impl Rig {
    fn new(loops: usize) -> Self {
        Self {
            group: patient_group(loops),
            identity: Identity::new(),
        }
    }

    fn settings(&self) -> QuicSettings {
        QuicSettings::new(
            EndpointConfig::default(),
            quic_config(&self.identity.acceptor()),
        )
        .handshake_timeout(NEVER)
    }

    fn with_keep_alives(&self) -> QuicSettings {
        let (mut config, mut transport) = (
            quic_config(&self.identity.acceptor()),
            quinn::TransportConfig::default(),
        );
        transport
            .keep_alive_interval(Some(ms(5)))
            .max_idle_timeout(None);
        config.transport_config(transport.into());
        QuicSettings::new(EndpointConfig::default(), config)
    }

    fn bootstrap(&self) -> ServerBootstrap {
        ServerBootstrap::new(&self.group, &self.group)
    }

    async fn serve(
        &self,
        handler: impl AsyncFnOnce(QuicChannel) -> io::Result<()> + Clone + Send + 'static,
    ) -> Server {
        self.bootstrap()
            .child_handler(handler)
            .bind("127.0.0.1:0", self.settings())
            .await
            .unwrap()
    }

    async fn connect(&self, addr: SocketAddr) -> Result<Connection, ConnectionError> {
        self.identity
            .quic_endpoint()
            .connect(addr, "localhost")
            .unwrap()
            .await
    }

    /// Sends a client's first packet from a socket that never answers, and returns the server's first byte.
    async fn hello_and_vanish(&self, addr: SocketAddr) -> u8 {
        let (tap, mut buf) = (UdpChannel::bind("127.0.0.1:0").await.unwrap(), [0; 2048]);
        let connecting = self
            .identity
            .quic_endpoint()
            .connect(tap.local_addr().unwrap(), "localhost");
        let len = tap.recv(&mut buf).await.unwrap();
        drop(connecting);
        tap.connect(addr).await.unwrap();
        tap.send(&buf[..len]).await.unwrap();
        while tap.recv_from(&mut buf).await.unwrap().1 != addr {}
        buf[0]
    }
}

async fn echo(connection: QuicChannel) -> io::Result<()> {
    connection.serve_streams(echo_stream).await
}

#[track_caller]
fn assert_closed_with(code: u8, error: ConnectionError) {
    assert!(
        matches!(&error, ConnectionError::ApplicationClosed(it) if it.error_code == code.into()),
        "{error}"
    );
}

#[track_caller]
fn assert_refused(connected: Result<Connection, ConnectionError>) {
    assert!(connected.unwrap_err().to_string().contains("refused"));
}

#[test]
fn connections_spread_over_the_loops_and_stay_on_theirs_when_the_client_moves() {
    run(async {
        let rig = Rig::new(3);
        let tell_loop = async |send: &mut quinn::SendStream, receive: &mut quinn::RecvStream| {
            send.write_all(&[EventLoop::current().unwrap().index() as u8])
                .await?;
            echo_stream(send, receive).await
        };
        let server = rig
            .serve(async move |connection| connection.serve_streams(tell_loop).await)
            .await;
        let mut loops = HashSet::new();
        while loops.len() < 3 {
            let client = rig.identity.quic_endpoint();
            let connection = client
                .connect(server.local_addr(), "localhost")
                .unwrap()
                .await
                .unwrap();
            let index = quic_exchange(&connection, b"").await[0];
            let moves = if loops.insert(index) { 8 } else { 0 };
            for _ in 0..moves {
                client
                    .rebind(UdpSocket::bind("127.0.0.1:0").unwrap())
                    .unwrap();
                let reply = quic_exchange(&connection, &pattern(100_000)).await;
                assert!(reply[0] == index && reply[1..] == pattern(100_000));
            }
        }
        assert!(server.metrics().datagrams.received > 1000);
    });
}

#[test]
fn a_drain_refuses_new_clients_and_closes_each_connection_behind_its_last_byte() {
    run(async {
        let (rig, sent) = (Rig::new(2), pattern(3_000_000));
        let server = rig.serve(echo).await;
        let (idle, busy) = (
            rig.connect(server.local_addr()).await.unwrap(),
            rig.connect(server.local_addr()).await.unwrap(),
        );
        quic_exchange(&idle, b"once").await;
        let (mut send, mut receive) = busy.open_bi().await.unwrap();
        send.write_all(b"?").await.unwrap();
        receive.read_exact(&mut [0]).await.unwrap();

        let shutdown = server.shutdown_gracefully();
        assert_closed_with(0, idle.closed().await);
        assert_refused(rig.connect(server.local_addr()).await);
        let write = async { send.write_all(&sent).await.map(|()| send.finish()) };
        assert!(
            futures::join!(write, receive.read_to_end(usize::MAX))
                .1
                .unwrap()
                == sent
        );
        assert_closed_with(0, busy.closed().await);
        assert!(shutdown.await.is_clean());
        assert_eq!(server.metrics().closes(CloseReason::Shutdown), 2);
        server.closed().await;
        UdpSocket::bind(server.local_addr()).unwrap();
    });
}

#[test]
fn a_stream_that_comes_late_in_a_drain_is_refused_while_the_others_finish() {
    run(async {
        let rig = Rig::new(1);
        let server = rig.serve(echo).await;
        let connection = rig.connect(server.local_addr()).await.unwrap();
        let (mut held, mut reply) = connection.open_bi().await.unwrap();
        held.write_all(b"?").await.unwrap();
        reply.read_exact(&mut [0]).await.unwrap();
        let shutdown = rig.group.shutdown_gracefully();
        let refusal = loop {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.finish().unwrap();
            if let Err(error) = receive.read_to_end(8).await {
                break error;
            }
            // The client has credit for 100, and the last call is under a second.
            time::sleep(ms(20)).await;
        };
        assert_eq!(refusal, ReadToEndError::Read(ReadError::Reset(2u8.into())));
        held.finish().unwrap();
        assert_eq!(reply.read_to_end(8).await.unwrap(), b"");
        assert_closed_with(0, connection.closed().await);
        assert!(shutdown.await.is_clean());
    });
}

#[test]
fn a_handler_that_writes_and_returns_has_its_bytes_delivered() {
    run(async {
        let rig = Rig::new(1);
        let server = rig
            .serve(async |connection| {
                Ok(connection
                    .open_uni()
                    .await?
                    .write_all(&pattern(1_000_000))
                    .await?)
            })
            .await;
        let connection = rig.connect(server.local_addr()).await.unwrap();
        let mut receive = connection.accept_uni().await.unwrap();
        assert!(receive.read_to_end(usize::MAX).await.unwrap() == pattern(1_000_000));
        assert_closed_with(0, connection.closed().await);
        assert!(
            connection.accept_uni().await.is_err(),
            "the peer has seen the probe"
        );
        until(|| server.metrics().closes(CloseReason::Finished) == 1).await;
    });
}

#[test]
fn a_stream_whose_handler_fails_or_panics_is_reset_and_its_connection_goes_on() {
    run(async {
        let rig = Rig::new(1);
        let faulty = async |send: &mut quinn::SendStream, receive: &mut quinn::RecvStream| {
            let request = receive.read_to_end(8).await.map_err(io::Error::other)?;
            send.write_all(b"part").await?;
            assert!(request != b"panic", "as planned");
            match &request[..] {
                b"fail" => Err(io::ErrorKind::InvalidData.into()),
                b"reset" => Ok(send.reset(1u8.into())?),
                _ => Ok(()),
            }
        };
        let server = rig
            .serve(async move |connection| connection.serve_streams(faulty).await)
            .await;
        let connection = rig.connect(server.local_addr()).await.unwrap();
        for fault in ["fail", "panic", "reset"] {
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(fault.as_bytes()).await.unwrap();
            send.finish().unwrap();
            assert_eq!(
                receive.read_to_end(8).await,
                Err(ReadToEndError::Read(ReadError::Reset(1u8.into())))
            );
            assert_eq!(quic_exchange(&connection, b"").await, b"part");
        }
        assert!(server.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_connection_that_is_given_up_ends_no_stream() {
    use CloseReason::{Aborted, Cut, Failed, Panicked};
    for reason in [Failed, Panicked, Aborted, Cut] {
        run(async {
            let rig = Rig::new(1);
            let server = rig
                .serve(async move |connection| {
                    let (mut send, mut receive) = connection.accept_bi().await?;
                    send.write_all(b"part").await?;
                    receive.read_to_end(8).await.map_err(io::Error::other)?;
                    match reason {
                        Failed => return Err(io::ErrorKind::InvalidData.into()),
                        Panicked => panic!("as planned"),
                        Aborted => connection.info().abort(),
                        _ => {}
                    }
                    connection.accept_bi().await.map(drop).map_err(Into::into)
                })
                .await;
            let connection = rig.connect(server.local_addr()).await.unwrap();
            let (mut send, mut receive) = connection.open_bi().await.unwrap();
            send.write_all(b"?").await.unwrap();
            receive.read_exact(&mut [0; 4]).await.unwrap();
            send.finish().unwrap();
            if reason == Cut {
                assert!(!server.shutdown_within(ms(200)).await.is_clean());
            }
            assert!(receive.read_to_end(8).await.is_err(), "{reason}");
            assert_closed_with(1, connection.closed().await);
            until(|| server.metrics().closes(reason) == 1).await;
        });
    }
}

#[test]
fn handshakes_have_a_timeout() {
    run(async {
        let rig = Rig::new(1);
        let bootstrap = rig.bootstrap().child_handler(echo);
        let server = bootstrap
            .bind("127.0.0.1:0", rig.settings().handshake_timeout(SOON))
            .await
            .unwrap();
        rig.hello_and_vanish(server.local_addr()).await;
        until(|| server.metrics().closes(CloseReason::Stalled) == 1).await;
        assert_eq!(server.metrics().open, 0);
        let error = bootstrap
            .bind("127.0.0.1:0", rig.settings().max_handshakes(0))
            .await
            .unwrap_err();
        assert!(error.to_string().contains("max_handshakes"), "{error}");
    });
}

#[test]
fn clients_with_unproved_addresses_cannot_use_up_the_limit_on_handshakes() {
    const RETRY: u8 = 0xb0;
    run(async {
        let rig = Rig::new(1);
        let bootstrap = rig.bootstrap().child_handler(echo);
        let server = bootstrap
            .bind("127.0.0.1:0", rig.settings().max_handshakes(8))
            .await
            .unwrap();
        for sent in 0..10 {
            let answer = rig.hello_and_vanish(server.local_addr()).await;
            assert_eq!(answer & RETRY == RETRY, sent >= 2);
        }
        let connection = rig.connect(server.local_addr()).await.unwrap();
        assert_eq!(quic_exchange(&connection, b"in").await, b"in");
    });
}

#[test]
fn a_client_is_refused_while_the_limit_of_handshakes_is_under_way() {
    run(async {
        let rig = Rig::new(1);
        let bootstrap = rig.bootstrap().child_handler(echo);
        let server = bootstrap
            .bind("127.0.0.1:0", rig.settings().max_handshakes(1))
            .await
            .unwrap();
        // This passes on what it takes to prove an address, and nothing after that.
        let (proxy, addr) = (
            UdpChannel::bind("127.0.0.1:0").await.unwrap(),
            server.local_addr(),
        );
        let _stuck = rig
            .identity
            .quic_endpoint()
            .connect(proxy.local_addr().unwrap(), "localhost");
        spawn_local(async move {
            let (mut buf, mut client) = ([0; 2048], addr);
            loop {
                let (len, from) = proxy.recv_from(&mut buf).await.unwrap();
                if from != addr {
                    client = from;
                    proxy.send_to(&buf[..len], addr).await.unwrap();
                } else if buf[0] & 0xb0 == 0xb0 {
                    proxy.send_to(&buf[..len], client).await.unwrap();
                }
            }
        });
        until(|| server.metrics().open == 1).await;
        assert_refused(rig.connect(addr).await);
        assert_eq!(server.metrics().refused, 1);
    });
}

#[test]
fn the_bootstraps_limits_filters_and_attributes_apply() {
    run(async {
        let rig = Rig::new(2);
        let greet = async |connection: QuicChannel| {
            assert_eq!(
                connection.info().peer_addr(),
                Some(connection.remote_address())
            );
            assert_eq!(*connection.info().attributes().get::<u8>().unwrap(), 7);
            echo(connection).await
        };
        let bootstrap = rig.bootstrap().child_attribute(7u8).child_handler(greet);
        for limited in [
            bootstrap.clone().max_connections(1),
            bootstrap.clone().max_connections_per_ip(1),
        ] {
            let server = limited.bind("127.0.0.1:0", rig.settings()).await.unwrap();
            let first = rig.connect(server.local_addr()).await.unwrap();
            assert_refused(rig.connect(server.local_addr()).await);
            first.close(0u8.into(), b"");
            until(|| server.metrics().open == 0).await;
            let next = rig.connect(server.local_addr()).await.unwrap();
            assert_eq!(quic_exchange(&next, b"in").await, b"in");
            assert_eq!(server.metrics().refused + server.metrics().over_ip_limit, 1);
        }
        let server = bootstrap
            .accept_filter(|_| false)
            .bind("127.0.0.1:0", rig.settings())
            .await
            .unwrap();
        assert_refused(rig.connect(server.local_addr()).await);
        assert_eq!(server.metrics().filtered, 1);
    });
}

#[test]
fn an_idle_client_that_has_vanished_does_not_hold_up_a_drain() {
    run(async {
        let rig = Rig::new(1);
        let server = rig
            .bootstrap()
            .child_handler(echo)
            .bind("127.0.0.1:0", rig.with_keep_alives())
            .await
            .unwrap();
        let (clients, addr, rig) = (
            patient_group(1),
            server.local_addr(),
            std::sync::Arc::new(rig),
        );
        let connected = clients.spawn({
            let rig = rig.clone();
            async move { rig.connect(addr).await.unwrap() }
        });
        let _connection = connected.await.unwrap();
        until(|| server.metrics().datagrams.received > 10).await;
        clients.shutdown_gracefully().await;
        assert!(server.shutdown_gracefully().await.is_clean());
        assert_eq!(server.metrics().closes(CloseReason::Shutdown), 1);
    });
}

#[test]
fn keep_alives_do_not_keep_a_finished_connection_open() {
    run(async {
        let rig = Rig::new(1);
        let write = async |connection: QuicChannel| {
            Ok(connection.open_uni().await?.write_all(b"all").await?)
        };
        let server = rig
            .bootstrap()
            .child_handler(write)
            .bind("127.0.0.1:0", rig.with_keep_alives())
            .await
            .unwrap();
        let connection = rig.connect(server.local_addr()).await.unwrap();
        assert_closed_with(0, connection.closed().await);
    });
}

#[test]
fn a_stream_of_the_servers_own_is_reset_unless_it_is_whole() {
    run(async {
        let rig = Rig::new(1);
        let send_both = async |connection: QuicChannel| {
            let half = async |send: &mut quinn::SendStream| {
                send.write_all(b"half").await?;
                Err::<(), _>(io::ErrorKind::InvalidData.into())
            };
            connection.send_stream(half).await.unwrap_err();
            connection
                .send_stream(async |send| Ok(send.write_all(b"whole").await?))
                .await
        };
        let connection = rig
            .connect(rig.serve(send_both).await.local_addr())
            .await
            .unwrap();
        let read = async || connection.accept_uni().await.unwrap().read_to_end(8).await;
        assert_eq!(
            read().await,
            Err(ReadToEndError::Read(ReadError::Reset(1u8.into())))
        );
        assert_eq!(read().await.unwrap(), b"whole");
    });
}

#[test]
fn a_server_on_both_families_answers_from_the_address_that_was_asked() {
    run(async {
        let rig = Rig::new(2);
        let server = rig
            .bootstrap()
            .child_handler(echo)
            .bind("[::]:0", rig.settings())
            .await
            .unwrap();
        let connection = rig
            .connect(([127, 0, 0, 2], server.local_addr().port()).into())
            .await
            .unwrap();
        assert!(quic_exchange(&connection, &pattern(200_000)).await == pattern(200_000));
    });
}

#[test]
fn a_handshake_whose_client_has_vanished_does_not_hold_up_a_drain() {
    run(async {
        let rig = Rig::new(1);
        let server = rig.serve(echo).await;
        rig.hello_and_vanish(server.local_addr()).await;
        assert!(
            server
                .shutdown_within(crate::support::secs(20))
                .await
                .is_clean()
        );
    });
}

#[test]
fn a_connection_that_the_client_closes_is_counted_so() {
    run(async {
        let rig = Rig::new(1);
        let server = rig.serve(echo).await;
        let connection = rig.connect(server.local_addr()).await.unwrap();
        quic_exchange(&connection, b"once").await;
        connection.close(0u8.into(), b"");
        until(|| server.metrics().open == 0).await;
        assert_eq!(server.metrics().closes(CloseReason::PeerClosed), 1);
    });
}
