//! What a connection says, and what it expects to hear.

use std::sync::{Arc, LazyLock};
use std::{fs, io};

use contestant::server::{GREETING, LARGE_BODY};
use rcgen::{CertificateParams, KeyPair, PKCS_ECDSA_P256_SHA256};
use rustls::client::Resumption;
use rustls::{ClientConfig, ClientConnection, RootCertStore};

#[derive(Clone, Copy)]
pub struct Protocol {
    /// With none, endless text is sent, and comes back as it is.
    pub script: Option<&'static Script>,
    pub tls: bool,
}

impl Protocol {
    pub const ECHO: Self = Self {
        script: None,
        tls: false,
    };
}

/// A request that is repeated, and its reply, in which a `?` stands for any byte.
#[derive(Default)]
pub struct Script {
    /// What a new connection sends first, and what the server's answer to that contains at its end.
    pub(super) opening: Option<(Vec<u8>, &'static [u8])>,
    pub(super) request: Vec<u8>,
    pub(super) reply: Vec<u8>,
}

const TEXT: &str = "content-type: text/plain; charset=utf-8\r\n";

impl Script {
    fn http(
        request: &str,
        upload: usize,
        headers: &str,
        body: &[u8],
        times: usize,
    ) -> &'static Self {
        let date = "date: ???, ?? ??? ???? ??:??:?? GMT";
        let head = format!(
            "HTTP/1.1 200 OK\r\n{headers}content-length: {}\r\n{date}\r\n\r\n",
            body.len()
        );
        let request = format!("{request}\r\nHost: localhost\r\n\r\n{}", "x".repeat(upload));
        Box::leak(Box::new(Self {
            opening: None,
            request: request.repeat(times).into(),
            reply: [head.as_bytes(), body].concat().repeat(times),
        }))
    }

    /// For plain hyper.
    pub fn hello() -> &'static Self {
        Self::http("GET / HTTP/1.1", 0, "", GREETING.as_bytes(), 1)
    }

    /// This and the next three are for the axum application.
    pub fn get(pipelined: usize) -> &'static Self {
        Self::http("GET / HTTP/1.1", 0, TEXT, GREETING.as_bytes(), pipelined)
    }

    pub fn download() -> &'static Self {
        let kind = "content-type: application/octet-stream\r\n";
        Self::http("GET /large HTTP/1.1", 0, kind, &vec![b'x'; LARGE_BODY], 1)
    }

    pub fn upload() -> &'static Self {
        let request = format!("POST /upload HTTP/1.1\r\nContent-Length: {LARGE_BODY}");
        Self::http(&request, LARGE_BODY, TEXT, GREETING.as_bytes(), 1)
    }

    /// One request over HTTP/2, and then silence.
    pub fn http2() -> &'static Self {
        let (settings, get) = (
            b"\0\0\0\x04\0\0\0\0\0",
            b"\0\0\x03\x01\x05\0\0\0\x01\x82\x86\x84",
        );
        let opening = [&b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"[..], settings, get].concat();
        Box::leak(Box::new(Self {
            opening: Some((opening, GREETING.as_bytes())),
            ..Self::default()
        }))
    }

    /// WebSocket messages of `len` bytes, `count` at a time. One in every seven characters of a text is not ASCII.
    pub fn websocket(is_text: bool, len: usize, count: usize) -> &'static Self {
        const MASK: [u8; 4] = [0x37, 0xFA, 0x21, 0x3D];
        let mut payload = "messag\u{e9}".repeat(len.div_ceil(8)).into_bytes();
        payload.truncate(len);
        let header = |masked: u8| match len {
            ..126 => vec![0x82 - u8::from(is_text), masked | len as u8],
            _ => [
                [0x82 - u8::from(is_text), masked | 126],
                (len as u16).to_be_bytes(),
            ]
            .concat(),
        };
        let masked = payload
            .iter()
            .zip(MASK.iter().cycle())
            .map(|(byte, mask)| byte ^ mask);
        let opening = "GET / HTTP/1.1\r\nHost: localhost\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
            Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
        Box::leak(Box::new(Self {
            opening: Some((opening.into(), b"\r\n\r\n")),
            request: [header(0x80), MASK.into(), masked.collect()]
                .concat()
                .repeat(count),
            reply: [header(0), payload].concat().repeat(count),
        }))
    }

    pub fn plain(&'static self) -> Protocol {
        Protocol {
            script: Some(self),
            tls: false,
        }
    }

    pub fn over_tls(&'static self) -> Protocol {
        Protocol {
            tls: true,
            ..self.plain()
        }
    }
}

/// It trusts a new P-256 certificate, which the first call saves for the servers. No session is resumed.
pub fn client_config() -> Arc<ClientConfig> {
    static CONFIG: LazyLock<Arc<ClientConfig>> = LazyLock::new(|| {
        let key = KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).expect("ring has P-256");
        let made = CertificateParams::new(["localhost".into()]).and_then(|it| it.self_signed(&key));
        let made = made.expect("the name is valid");
        let file = crate::roster::scratch().map(|folder| folder.join("identity.pem"));
        let saved = file.and_then(|file| fs::write(file, made.pem() + &key.serialize_pem()));
        saved.expect("the folder of the programs can be written");
        let mut roots = RootCertStore::empty();
        roots
            .add(made.der().clone())
            .expect("the certificate is valid");
        #[allow(deprecated, reason = "the examples use ring too")]
        let mut provider = rustls::crypto::ring::default_provider();
        provider
            .kx_groups
            .retain(|group| group.name() == rustls::NamedGroup::X25519);
        let mut config = ClientConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()
            .expect("ring has them")
            .with_root_certificates(roots)
            .with_no_client_auth();
        config.resumption = Resumption::disabled();
        config.into()
    });
    CONFIG.clone()
}

pub fn tls_client() -> io::Result<ClientConnection> {
    let name = "localhost".try_into().map_err(io::Error::other)?;
    ClientConnection::new(client_config(), name).map_err(io::Error::other)
}
