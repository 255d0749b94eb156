//! Keys and certificates as people save them.

use std::fs;
use std::io::ErrorKind;

use futures_rustls::rustls::pki_types::pem::PemObject;
use futures_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use loopgroup::interop::rustls023::{Acceptor, Connector};

use crate::fixtures::*;
use crate::support::run;

const BOM: &str = "\u{feff}";
const ABSENT: &str = "no PEM section of that kind";

fn read(file: &str) -> String {
    fs::read_to_string(file).unwrap()
}

fn section(label: &str) -> Vec<u8> {
    format!("-----BEGIN {label}-----\nAAAA\n-----END {label}-----\n").into()
}

fn utf16(text: &str) -> Vec<u8> {
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

#[test]
fn byte_order_marks_and_joined_files_lose_no_section() {
    run(async {
        let (identity, other) = (Identity::new(), Identity::new());
        let (cert, stranger) = (read(&identity.cert), read(&other.cert));
        fs::write(&identity.key, [BOM, &read(&identity.key)].concat()).unwrap();
        fs::write(&identity.cert, [BOM, &cert, &stranger].concat()).unwrap();
        for roots in [
            [BOM, &cert, &stranger].concat(),
            [BOM, &stranger, BOM, &cert].concat().replace('\n', "\r\n"),
            [stranger.trim_end(), &cert].concat(),
            [stranger.trim_end(), BOM, &cert].concat(),
        ] {
            fs::write(&other.cert, roots).unwrap();
            let (connector, acceptor) = (other.connector(), identity.acceptor());
            let (client, _) = tls_pair(&connector, "localhost", &acceptor).await;
            client.unwrap();
        }
    });
}

/// Files that are as wrong for a key as for a certificate, made from a good one.
fn spoilt(good: &str) -> Vec<(Vec<u8>, &'static str)> {
    vec![
        (vec![], ABSENT),
        (utf16(good), ABSENT),
        (b"<html>Not found</html>".into(), ABSENT),
        (section("PUBLIC KEY"), ABSENT),
        (good[..good.len() / 2].into(), "no `-----END` line"),
        (good.replace('\n', " ").into(), "no `-----END` line"),
        (good.replace('\n', "\\n").into(), "line is malformed"),
        (good.replacen("\nM", "\n?", 1).into(), "base64"),
    ]
}

#[test]
fn an_unusable_key_is_refused_with_its_path_and_not_quoted() {
    let identity = Identity::new();
    let good = read(&identity.key);
    let der = PrivateKeyDer::from_pem_slice(good.as_bytes()).unwrap();
    let legacy = "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\
        DEK-Info: AES-128-CBC,00\n\nAAAA\n-----END RSA PRIVATE KEY-----\n";
    for (content, words) in spoilt(&good).into_iter().chain([
        (der.secret_der().into(), ABSENT),
        (section("ENCRYPTED PRIVATE KEY"), "unencrypted"),
        (legacy.into(), "unencrypted"),
        (section("PRIVATE KEY"), "does not support"),
        (read(&identity.cert).into(), ABSENT),
        (
            read(&Identity::new().key).into(),
            "not that of the first certificate",
        ),
    ]) {
        fs::write(&identity.key, content).unwrap();
        let error =
            Acceptor::from_pem_files(provider(), &identity.cert, &identity.key).unwrap_err();
        let message = error.to_string();
        assert_eq!(error.kind(), ErrorKind::InvalidData);
        assert!(
            message.contains(words) && message.contains(&identity.key),
            "{words}: {message}"
        );
        assert!(!message.contains(good.lines().nth(1).unwrap()) && !message.contains('['));
    }
    let error = Acceptor::from_pem_files(provider(), &identity.cert, &good).unwrap_err();
    let message = error.to_string();
    assert!(
        message.contains("in place of a path") && !message.contains("BEGIN"),
        "{message}"
    );
}

#[test]
fn an_unusable_certificate_is_refused_with_its_path() {
    let identity = Identity::new();
    let good = read(&identity.cert);
    let der = CertificateDer::from_pem_slice(good.as_bytes()).unwrap();
    for (content, words) in spoilt(&good).into_iter().chain([
        (der.to_vec(), ABSENT),
        (section("CERTIFICATE"), "damaged"),
        (read(&identity.key).into(), ABSENT),
    ]) {
        fs::write(&identity.cert, content).unwrap();
        for error in [
            Acceptor::from_pem_files(provider(), &identity.cert, &identity.key).unwrap_err(),
            Connector::from_pem_file(provider(), &identity.cert).unwrap_err(),
        ] {
            let message = error.to_string();
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            assert!(
                message.contains(words) && message.contains(&identity.cert),
                "{words}: {message}"
            );
        }
    }
}
