//! A connection that speaks HTTP/1.1 over TLS, and the TLS settings of both sides.

use std::error::Error;
use std::io;
use std::time::Duration;

use futures_util::future::try_join;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use loopgroup::interop::rustls023::{Acceptor, Connector, TlsStream};
use loopgroup::net::TcpChannel;
use loopgroup::time::sleep;
use rustls::pki_types::PrivateKeyDer;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::client::{Ending, FLOOD, LONGEST_MESSAGE, Plan, expect_reset, in_time};
use crate::protocol::byte_at;
use crate::{PATIENCE, ensure};

const NAME: &str = "localhost";

/// An acceptor with a new key, and its certificate.
#[allow(deprecated, reason = "the soak needs no post-quantum key exchange")]
pub fn acceptor() -> Result<(Acceptor, Vec<u8>), Box<dyn Error + Send + Sync>> {
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new([NAME.to_owned()])?.self_signed(&key)?;
    let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
    let mut config = ServerConfig::builder()
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key)?;
    // A cache of sessions would look like a leak.
    config.ticketer = rustls::crypto::ring::Ticketer::new()?;
    let acceptor = Acceptor::new(config).handshake_timeout(PATIENCE);
    Ok((acceptor, certificate.der().to_vec()))
}

#[allow(deprecated, reason = "the soak needs no post-quantum key exchange")]
pub fn connector(certificate: &[u8]) -> io::Result<Connector> {
    let mut roots = RootCertStore::empty();
    roots.add(certificate.into()).map_err(io::Error::other)?;
    let config = ClientConfig::builder().with_root_certificates(roots);
    Ok(Connector::new(config.with_no_client_auth()).handshake_timeout(PATIENCE))
}

pub struct Https {
    pub id: u64,
    stream: TlsStream<TcpChannel>,
    /// How many bytes of bodies have been made, and how many of responses have been checked.
    made: u64,
    checked: u64,
}

impl Https {
    pub async fn open(id: u64, channel: TcpChannel, tls: &Connector) -> io::Result<Self> {
        Ok(Self {
            id,
            stream: in_time(tls.connect(NAME, channel)).await?,
            made: 0,
            checked: 0,
        })
    }

    /// A second round makes it a busy client, for which the server keeps hyper's connection a while.
    pub async fn exchange(&mut self) -> io::Result<()> {
        for _ in 0..fastrand::u8(1..=2) {
            let batch = self.batch(fastrand::u64(1..=4), LONGEST_MESSAGE, "");
            self.round(batch, Duration::ZERO).await?;
        }
        Ok(())
    }

    pub async fn end(mut self) -> io::Result<u64> {
        match Plan::of(self.id).ending {
            Ending::Close => {
                let last = self.batch(1, LONGEST_MESSAGE, "connection: close\r\n");
                self.round(last, Duration::ZERO).await?;
                self.expect_eof().await?;
            }
            // Half of them send no close_notify.
            Ending::HalfClose => {
                match fastrand::bool() {
                    true => in_time(self.stream.close()).await?,
                    false => in_time(self.stream.get_mut().0.close()).await?,
                }
                self.expect_eof().await?;
            }
            Ending::Reset => {
                let [requests, _] = self.batch(3, LONGEST_MESSAGE, "");
                self.send(&requests[..fastrand::usize(..=requests.len())])
                    .await?;
            }
            Ending::Panic => {
                self.send(b"GET /! HTTP/1.1\r\n\r\n").await?;
                expect_reset(&mut self.stream).await?;
            }
            Ending::SlowRead => {
                let flood = self.batch(8, FLOOD / 4, "");
                self.round(flood, Duration::from_millis(20)).await?;
                in_time(self.stream.close()).await?;
                self.expect_eof().await?;
            }
            Ending::Vanish => {
                let [request, _] = self.batch(1, LONGEST_MESSAGE, "");
                self.send(&request[..request.len() - 1]).await?;
                expect_reset(&mut self.stream).await?;
            }
        }
        Ok(self.checked)
    }

    /// Pipelined requests, and the responses that are due.
    fn batch(&mut self, count: u64, longest: u64, headers: &str) -> [Vec<u8>; 2] {
        let mut batch = [Vec::new(), Vec::new()];
        for _ in 0..count {
            let len = fastrand::u64(1..longest);
            for (bytes, line) in batch.iter_mut().zip(["POST / HTTP/1.1", "HTTP/1.1 200 OK"]) {
                bytes.extend(format!("{line}\r\n{headers}content-length: {len}\r\n\r\n").bytes());
                bytes.extend((self.made..self.made + len).map(|at| byte_at(self.id, at)));
            }
            self.made += len;
        }
        batch
    }

    /// Now and then the requests pause at some byte, for about as long as the server keeps hyper's connection.
    async fn round(
        &mut self,
        [requests, due]: [Vec<u8>; 2],
        read_pause: Duration,
    ) -> io::Result<()> {
        let pauses = fastrand::u8(..4) == 0 && Plan::of(self.id).ending != Ending::Vanish;
        let (mut input, mut output) = (&mut self.stream).split();
        let send = async {
            let (early, late) = requests.split_at(if pauses {
                fastrand::usize(..requests.len())
            } else {
                0
            });
            if pauses {
                in_time(output.write_all(early)).await?;
                in_time(output.flush()).await?;
                sleep(Duration::from_millis(fastrand::u64(..200))).await;
            }
            in_time(output.write_all(late)).await?;
            in_time(output.flush()).await
        };
        let check = async {
            for part in due.chunks(16 * 1024) {
                if !read_pause.is_zero() {
                    sleep(read_pause).await;
                }
                let (mut read, at) = (vec![0; part.len()], self.checked);
                in_time(input.read_exact(&mut read)).await?;
                ensure(
                    read == part,
                    format_args!("the {} bytes from {at} on are wrong", part.len()),
                )?;
                self.checked += part.len() as u64;
            }
            Ok(())
        };
        try_join(send, check).await.map(drop)
    }

    async fn send(&mut self, bytes: &[u8]) -> io::Result<()> {
        in_time(self.stream.write_all(bytes)).await?;
        in_time(self.stream.flush()).await
    }

    /// A read fails if no close_notify came before the EOF.
    async fn expect_eof(&mut self) -> io::Result<()> {
        let len = in_time(self.stream.read(&mut [0])).await?;
        ensure(len == 0, "a byte came in place of EOF")
    }
}
