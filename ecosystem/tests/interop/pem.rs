//! Keys and certificates as people save them.

use std::fs;
use std::io::ErrorKind;

use futures::join;
use futures_rustls::rustls::pki_types::pem::PemObject;
use futures_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use loopgroup::interop::rustls023::{Acceptor, Connector};

use crate::fixtures::*;
use crate::support::run;

const BOM: &str = "\u{feff}";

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
            let (client, server) = pair().await;
            let (client, _) = join!(
                connector.connect("localhost", client),
                acceptor.accept(server)
            );
            client.unwrap();
        }
    });
}

/// Files that are as wrong for a key as for a certificate, made from a good one.
fn spoilt(good: &str) -> Vec<(Vec<u8>, &'static str)> {
    vec![
        (vec![], "is empty"),
        (format!("{BOM}\n").into(), "is empty"),
        (utf16(&format!("{BOM}{good}")), "UTF-16"),
        (utf16(good), "UTF-16"),
        (good[..good.len() / 2].into(), "cut short"),
        (
            good.replace('\n', "\\n").into(),
            "line breaks are written as",
        ),
        (good.replace('\n', " x").into(), "line is malformed"),
        (format!("  {good}").into(), "indented"),
        (good.replacen("\nM", "\n?", 1).into(), "not valid base64"),
        (b"<html>Not found</html>".into(), "is not PEM"),
        (b"LS0tLS1CRUdJTiBD".into(), "base64 -d"),
        (b"\x30\x82\x09\x00\x02\x01\x03".into(), "openssl pkcs12"),
        (b"\xfe\xed\xfe\xed\0\0\0\x02".into(), "Java keystore"),
        (b"ssh-ed25519 AAAA me@host".into(), "an SSH key"),
        (section("OPENSSH PRIVATE KEY"), "an OpenSSH key"),
        (section("CERTIFICATE REQUEST"), "signing request"),
        (section("NEW CERTIFICATE REQUEST"), "signing request"),
        (section("PUBLIC KEY"), "public key"),
        (section("X509 CRL"), "revocation list"),
        (section("EC PARAMETERS"), "only the parameters"),
        (section("SOMETHING"), "another kind"),
    ]
}

#[test]
fn an_unusable_key_is_named_for_what_it_is_and_not_quoted() {
    let identity = Identity::new();
    let good = read(&identity.key);
    let der = PrivateKeyDer::from_pem_slice(good.as_bytes()).unwrap();
    let legacy = "-----BEGIN RSA PRIVATE KEY-----\nProc-Type: 4,ENCRYPTED\n\
        DEK-Info: AES-128-CBC,00\n\nAAAA\n-----END RSA PRIVATE KEY-----\n";
    for (content, words) in spoilt(&good).into_iter().chain([
        (der.secret_der().into(), "openssl pkey -inform DER"),
        (section("ENCRYPTED PRIVATE KEY"), "an encrypted key"),
        (legacy.into(), "an encrypted key"),
        (section("DSA PRIVATE KEY"), "a DSA key"),
        (section("PRIVATE KEY"), "does not support"),
        (read(&identity.cert).into(), "swapped"),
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
        assert!(!message.contains(good.lines().nth(1).unwrap()) && !message.contains("[45, "));
    }
    let error = Acceptor::from_pem_files(provider(), &identity.cert, &good).unwrap_err();
    let message = error.to_string();
    assert!(
        message.contains("in place of a path") && !message.contains("BEGIN"),
        "{message}"
    );
}

#[test]
fn an_unusable_certificate_is_named_for_what_it_is() {
    let identity = Identity::new();
    let good = read(&identity.cert);
    let der = CertificateDer::from_pem_slice(good.as_bytes()).unwrap();
    for (content, words) in spoilt(&good).into_iter().chain([
        (der.to_vec(), "openssl x509 -inform DER"),
        (section("PKCS7"), "openssl pkcs7"),
        (section("TRUSTED CERTIFICATE"), "trust settings"),
        (section("CERTIFICATE"), "damaged"),
        (read(&identity.key).into(), "swapped"),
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
