//! Our TLS stream against rustls's buffered connection, which the test feeds by hand.

use std::cell::Cell;
use std::io::{self, ErrorKind, Read, Write};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};
use std::task::{Context, Poll};
use std::time::Duration;

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::net::UnixChannel;
use loopgroup::pipeline::TestChannel;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::time;
use proptest::collection::vec;
use proptest::prelude::*;
use rustls::pki_types::{CertificateDer, pem::PemObject};
use rustls::{ClientConfig, ClientConnection, RootCertStore};

use crate::fixtures::*;
use crate::support::run;

static SERVER: LazyLock<(Acceptor, RootCertStore)> = LazyLock::new(|| {
    let (identity, mut roots) = (Identity::new(), RootCertStore::empty());
    roots
        .add(CertificateDer::from_pem_file(&identity.cert).unwrap())
        .unwrap();
    (identity.acceptor(), roots)
});

/// `fragment` is the client's largest record, which also splits its handshake messages.
fn client(is_tls13: bool, fragment: Option<usize>) -> ClientConnection {
    let version = [&rustls::version::TLS12, &rustls::version::TLS13][usize::from(is_tls13)];
    let config =
        ClientConfig::builder_with_provider(provider().into()).with_protocol_versions(&[version]);
    let mut config = config
        .unwrap()
        .with_root_certificates(SERVER.1.clone())
        .with_no_client_auth();
    config.max_fragment_size = fragment;
    let mut client =
        ClientConnection::new(Arc::new(config), "localhost".try_into().unwrap()).unwrap();
    client.set_buffer_limit(None);
    client
}

/// Echoes through a buffer of `room` bytes.
fn echo_server(room: usize, fragment: Option<usize>) -> TestChannel {
    let mut config = rustls::ServerConfig::clone(SERVER.0.config());
    config.max_fragment_size = fragment;
    let channel = TestChannel::new(async move |stream| {
        let (mut tls, mut buf) = (Acceptor::new(config).accept(stream).await?, vec![0; room]);
        assert_eq!(tls.server_name(), Some("localhost"));
        while let len @ 1.. = tls.read(&mut buf).await? {
            tls.write_all(&buf[..len]).await?;
            tls.flush().await?;
        }
        tls.close().await
    });
    channel.unwrap()
}

fn records_of(client: &mut ClientConnection) -> Vec<u8> {
    let mut records = Vec::new();
    while client.wants_write() {
        client.write_tls(&mut records).unwrap();
    }
    records
}

/// Gives the client what the server has sent, and adds the plaintext to `echoed`.
fn receive(
    client: &mut ClientConnection,
    mut records: &[u8],
    echoed: &mut Vec<u8>,
) -> Result<(), rustls::Error> {
    while !records.is_empty() {
        client.read_tls(&mut records).unwrap();
        client.process_new_packets()?;
        let _would_block = client.reader().read_to_end(echoed);
    }
    Ok(())
}

fn established(mut server: TestChannel) -> (ClientConnection, TestChannel) {
    let mut client = client(true, None);
    for _ in 0..2 {
        server.push(records_of(&mut client));
        receive(&mut client, &server.take(), &mut Vec::new()).unwrap();
    }
    (client, server)
}

proptest! {
    #![proptest_config(crate::support::seeded(48))]

    #[test]
    fn the_same_bytes_come_back_however_records_are_split_and_joined(
        is_tls13: bool,
        fragments in [proptest::option::of(64..3000usize), proptest::option::of(64..3000usize)],
        room in prop_oneof![50..100usize, 1000..100_000usize],
        writes in vec((prop_oneof![0..30usize, 0..70_000usize], 0..4u8), 0..6),
        pieces in vec(prop_oneof![1..8usize, 1..600usize, 1..90_000usize], 0..200),
    ) {
        let (mut client, mut server) = (client(is_tls13, fragments[0]), echo_server(room, fragments[1]));
        let (mut pieces, mut echoed) = (pieces.into_iter(), Vec::new());
        let mut exchange = |client: &mut ClientConnection| {
            let records = records_of(client);
            let mut rest = &records[..];
            while !rest.is_empty() {
                let len = pieces.next().unwrap_or(usize::MAX).min(rest.len());
                // The server then has records left over.
                if len % 3 == 0 { server.stall() } else { server.resume() }
                server.push(rest.split_off(..len).unwrap());
            }
            server.resume();
            receive(client, &server.take(), &mut echoed).unwrap();
        };
        while client.is_handshaking() {
            exchange(&mut client);
        }
        let sent = pattern(writes.iter().map(|(len, _)| len).sum());
        let mut rest = &sent[..];
        for (len, then) in writes {
            client.writer().write_all(rest.split_off(..len).unwrap()).unwrap();
            match then {
                0 if is_tls13 => client.refresh_traffic_keys().unwrap(),
                1 => exchange(&mut client),
                _ => {}
            }
        }
        client.send_close_notify();
        exchange(&mut client);
        prop_assert!(echoed == sent && client.process_new_packets().unwrap().peer_has_closed());
        server.result().unwrap().unwrap();
    }
}

#[test]
fn a_key_update_is_answered_while_the_stream_is_idle() {
    for is_full in [false, true] {
        let (mut client, mut server) = established(echo_server(100, None));
        if is_full {
            server.stall();
        }
        client.refresh_traffic_keys().unwrap();
        server.push(records_of(&mut client));
        server.resume();
        let (answer, mut echoed) = (server.take(), Vec::new());
        receive(&mut client, &answer, &mut echoed).unwrap();
        assert!(!answer.is_empty() && echoed.is_empty());
    }
}

/// Has the server write to a full stream after it has read a byte, and then get a key update and a byte.
/// Returns what the client can read once the stream has room.
fn update_keys_behind_a_write(server: TestChannel) -> Vec<u8> {
    let ((mut client, mut server), mut received) = (established(server), Vec::new());
    server.stall();
    for updates in [false, true] {
        if updates {
            client.refresh_traffic_keys().unwrap();
        }
        client.writer().write_all(b"x").unwrap();
        server.push(records_of(&mut client));
    }
    server.advance(2 * SOON);
    server.resume();
    receive(&mut client, &server.take(), &mut received).unwrap();
    server.result().expect("the writer still waits").unwrap();
    received
}

#[test]
fn the_answer_to_a_key_update_stays_ahead_of_a_write_in_tiny_records() {
    let mut config = rustls::ServerConfig::clone(SERVER.0.config());
    config.max_fragment_size = Some(64);
    let server = TestChannel::new(async |stream| {
        let mut tls = Acceptor::new(config).accept(stream).await?;
        for part in [&b"first"[..], &pattern(70_000)] {
            tls.read_exact(&mut [0]).await?;
            tls.write_all(part).await?;
        }
        tls.close().await
    });
    assert!(update_keys_behind_a_write(server.unwrap())[5..] == pattern(70_000));
}

#[test]
fn a_reader_that_answers_a_key_update_does_not_take_the_writers_wake_up() {
    let server = TestChannel::new(async |stream| {
        // Its flush waits, with no record left in the TLS stream.
        let mut tls = SERVER.0.accept(futures::io::BufWriter::new(stream)).await?;
        tls.read_exact(&mut [0]).await?;
        let (mut input, mut output) = tls.split();
        spawn_local(async move {
            time::sleep(SOON).await;
            input.read_to_end(&mut Vec::new()).await
        });
        output.write_all(b"first").await?;
        output.flush().await
    });
    assert_eq!(update_keys_behind_a_write(server.unwrap()), b"first");
}

/// Fails every other read and write with `Interrupted`.
struct Interrupting<S>(S, [bool; 2]);

impl<S: Unpin> Interrupting<S> {
    fn attempt(&mut self, direction: usize) -> io::Result<Pin<&mut S>> {
        self.1[direction] ^= true;
        match self.1[direction] {
            true => Err(ErrorKind::Interrupted.into()),
            false => Ok(Pin::new(&mut self.0)),
        }
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for Interrupting<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let read = self.attempt(0)?.poll_read(cx, buf);
        self.1[0] = read.is_pending();
        read
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Interrupting<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.attempt(1)?.poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(cx)
    }
}

#[test]
fn a_handshake_goes_on_after_an_interruption() {
    let accept = async |stream| {
        SERVER
            .0
            .accept(Interrupting(stream, [false; 2]))
            .await
            .map(drop)
    };
    let (_, mut server) = established(TestChannel::new(accept).unwrap());
    server.result().unwrap().unwrap();
}

#[test]
fn what_came_before_a_damaged_record_is_read_and_the_peer_gets_an_alert() {
    let (mut client, read) = (client(true, None), Rc::new(Cell::new(0)));
    let count = read.clone();
    let server = TestChannel::new(async move |stream| {
        let (mut tls, mut all) = (SERVER.0.accept(stream).await?, Vec::new());
        let ended = tls.read_to_end(&mut all).await;
        count.set(all.len());
        ended.map(drop)
    });
    let mut server = server.unwrap();
    server.push(records_of(&mut client));
    receive(&mut client, &server.take(), &mut Vec::new()).unwrap();
    server.push(records_of(&mut client));
    for text in ["good", "bad"] {
        client.writer().write_all(text.as_bytes()).unwrap();
    }
    let mut records = records_of(&mut client);
    *records.last_mut().unwrap() ^= 1;
    server.push(records);
    assert_eq!(
        server.result().unwrap().unwrap_err().kind(),
        ErrorKind::InvalidData
    );
    let alert = receive(&mut client, &server.take(), &mut Vec::new()).unwrap_err();
    assert!(
        read.get() == 4 && matches!(alert, rustls::Error::AlertReceived(_)),
        "{alert}"
    );
}

#[test]
fn a_handshake_message_in_endless_tiny_records_is_refused() {
    let mut server = echo_server(100, None);
    server.push(b"\x16\x03\x01\x00\x04\x01\x00\xff\x00");
    server.push(b"\x16\x03\x01\x00\x01\x00".repeat(12_000));
    let error = server.result().unwrap().unwrap_err();
    assert!(error.to_string().contains("64 KiB"), "{error}");
}

#[test]
fn a_storm_of_handshakes_holds_up_no_other_task_and_none_times_out_in_the_queue() {
    const STORM: usize = 200;
    run(async {
        let (hello, failures) = (records_of(&mut client(true, None)), Rc::new(Cell::new(0)));
        let mut clients = Vec::new();
        let mut servers = Vec::new();
        for _ in 0..STORM {
            let (mut client, server) = UnixChannel::pair().unwrap();
            client.write_all(&hello).await.unwrap();
            client.flush().await.unwrap();
            server.readable().await.unwrap();
            clients.push(client);
            servers.push(server);
        }
        time::pause();
        let infos: Vec<_> = servers
            .iter()
            .map(|it| loopgroup::net::Channel::info(it).clone())
            .collect();
        let count = || infos.iter().filter(|info| info.bytes_written() > 0).count();
        for server in servers {
            let (tls, failed) = (
                SERVER.0.clone().handshake_timeout(Duration::from_secs(10)),
                failures.clone(),
            );
            spawn_local(async move {
                tls.accept(server).await.unwrap_err();
                failed.set(failed.get() + 1);
            });
        }
        yield_now().await;
        assert!(
            count() <= 2,
            "{} handshakes ran ahead of this task",
            count()
        );

        // Those that have had their turn wait for their clients, and time out. The rest get theirs.
        time::advance(Duration::from_secs(60)).await;
        assert!(failures.get() < STORM / 2);
        for client in &mut clients {
            client.read_exact(&mut [0]).await.unwrap();
        }
        assert!(failures.get() < STORM / 2, "{} timed out", failures.get());
    });
}
