//! TLS: sessions, handshakes and their errors.

use std::io::ErrorKind;

use futures::{AsyncReadExt, AsyncWriteExt, join};
use loopgroup::interop::rustls023::{Acceptor, Connector};
use loopgroup::net::Channel;

use crate::fixtures::*;
use crate::support::run;

/// The header of a handshake record, and the first of the bytes that it announces.
const PARTIAL_HELLO: &[u8] = b"\x16\x03\x01\x02\x00\x01";

#[test]
fn a_session_carries_bytes_and_keeps_the_channels_identity() {
    run(async {
        let (identity, (client, server)) = (Identity::new(), pair().await);
        let ids = (client.id(), server.id());
        let (connector, acceptor) = (
            identity.connector().alpn(["a", "b"]),
            identity.acceptor().alpn(["b", "a"]),
        );
        let (client, server) = join!(
            connector.connect("localhost", client),
            acceptor.accept(server)
        );
        let (mut client, mut server) = (client.unwrap(), server.unwrap());
        assert_eq!((client.info().id(), server.info().id()), ids);
        assert_eq!(client.get_ref().1.alpn_protocol(), Some(&b"b"[..]));
        assert_eq!(
            (client.server_name(), server.server_name()),
            (None, Some("localhost"))
        );
        // That has no effect on the stream.
        assert_eq!(server.read(&mut []).await.unwrap(), 0);

        let (sent, mut received) = (pattern(1 << 20), Vec::new());
        let send = async {
            client.write_all(&sent).await.unwrap();
            client.close().await.unwrap();
        };
        join!(send, server.read_to_end(&mut received)).1.unwrap();
        assert!(received == sent);
    });
}

#[test]
fn a_client_that_never_finishes_its_handshake_times_out() {
    run(async {
        let tls = Identity::new().acceptor().handshake_timeout(SOON);
        for opening in [b"", PARTIAL_HELLO] {
            let (mut client, channel) = pair().await;
            client.write_all(opening).await.unwrap();
            let error = tls.accept(channel).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::TimedOut);
            assert_eq!(
                error.to_string(),
                "the TLS handshake did not finish within 20ms"
            );
            assert_eq!(read_rest(client).await, b"");
        }
    });
}

#[test]
fn a_server_that_never_answers_times_out_after_10_s() {
    loopgroup::block_on(async {
        let (identity, (client, _server)) = (Identity::new(), pair().await);
        let tls = Connector::from_pem_file(provider(), &identity.cert).unwrap();
        loopgroup::time::pause();
        let error = tls.connect("localhost", client).await.unwrap_err();
        assert_eq!(
            error.to_string(),
            "the TLS handshake did not finish within 10s"
        );
    });
}

#[test]
fn unfinished_handshakes_hold_up_neither_other_clients_nor_a_drain() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let tls = identity.acceptor();
        let server = listen(&group, async move |channel| {
            tls.accept(channel).await?.close().await
        })
        .await;
        let _stalled = [
            dial(server.local_addr(), b"").await,
            dial(server.local_addr(), PARTIAL_HELLO).await,
        ];
        let channel = dial(server.local_addr(), b"").await;
        assert_eq!(
            read_rest(
                identity
                    .connector()
                    .connect("localhost", channel)
                    .await
                    .unwrap()
            )
            .await,
            b""
        );
        assert!(server.shutdown_gracefully().await.is_clean());
    });
}

#[test]
fn a_handshake_that_has_begun_is_finished_in_a_drain() {
    run(async {
        let (group, identity) = (patient_group(1), Identity::new());
        let (tls, (begun, has_begun)) = (identity.acceptor(), async_channel::bounded(1));
        let server = listen(&group, async move |channel| {
            begun.send(()).await.unwrap();
            loopgroup::shutting_down().await;
            // The moment that the client has cannot run out, however slow the machine is.
            loopgroup::time::pause();
            let _holds_the_clock = loopgroup::task::spawn_local(async {
                loop {
                    loopgroup::task::yield_now().await;
                }
            });
            let accepted = tls.accept(channel).await;
            _holds_the_clock.abort();
            loopgroup::time::resume();
            accepted?.write_all(b"served").await
        })
        .await;
        let channel = dial(server.local_addr(), b"").await;
        has_begun.recv().await.unwrap();
        let drain = server.shutdown_gracefully();
        let mut client = identity
            .connector()
            .connect("localhost", channel)
            .await
            .unwrap();
        read_through(&mut client, "served").await;
        assert!(drain.await.is_clean());
    });
}

#[test]
fn a_handshake_that_must_fail_says_why() {
    run(async {
        let (identity, stranger) = (Identity::new(), Identity::new());
        let acceptor = identity.acceptor().alpn(["h2"]);
        for (connector, name, kind, reason) in [
            (
                stranger.connector(),
                "localhost",
                ErrorKind::InvalidData,
                "invalid peer certificate",
            ),
            (
                identity.connector(),
                "other.test",
                ErrorKind::InvalidData,
                "other.test",
            ),
            (
                identity.connector().alpn(["imap"]),
                "localhost",
                ErrorKind::InvalidData,
                "NoApplicationProtocol",
            ),
            (
                identity.connector(),
                "localhost:443",
                ErrorKind::InvalidInput,
                "\"localhost:443\"",
            ),
        ] {
            let (client, server) = tls_pair(&connector, name, &acceptor).await;
            let error = client.unwrap_err();
            // The oldest rustls that the library allows does not give the name.
            let message = error.to_string().replace("NotValidForName", name);
            assert!(
                error.kind() == kind && message.contains(reason),
                "{error:?}"
            );
            assert!(server.is_err());
        }
    });
}

#[test]
fn a_bad_pem_file_is_named() {
    let (identity, other) = (Identity::new(), Identity::new());
    let (cert, key, missing) = (
        &identity.cert,
        &identity.key,
        &format!("{}.missing", identity.cert),
    );
    for (chain, key, kind, named) in [
        (
            missing,
            key,
            ErrorKind::NotFound,
            format!("a certificate from {missing}"),
        ),
        (
            key,
            key,
            ErrorKind::InvalidData,
            format!("a certificate from {key}"),
        ),
        (
            cert,
            cert,
            ErrorKind::InvalidData,
            format!("private key from {cert}"),
        ),
        (
            cert,
            &other.key,
            ErrorKind::InvalidData,
            format!("with the key in {}", other.key),
        ),
    ] {
        let error = Acceptor::from_pem_files(provider(), chain, key).unwrap_err();
        assert!(
            error.kind() == kind && error.to_string().contains(&named),
            "{error:?}"
        );
    }
    std::fs::write(
        cert,
        "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n",
    )
    .unwrap();
    let error = Connector::from_pem_file(provider(), cert).unwrap_err();
    let expected = format!("none of the 1 certificates in {cert} can be used");
    assert!(error.to_string().starts_with(&expected), "{error}");
}
