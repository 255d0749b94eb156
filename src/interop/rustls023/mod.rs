//! TLS through rustls 0.23. Needs the `rustls` feature.
//!
//! An [`Acceptor`] and a [`Connector`] turn a stream into a [`TlsStream`], within a time limit. Over
//! a channel the result is a channel too, so a pipeline or an HTTP server can run on it. Accept
//! in the child handler: the handshake then runs on the worker, and the boss only accepts.
//!
//! Records are decrypted and encrypted in the loop's buffers, so an idle stream holds only rustls's
//! state. Handshakes take turns on their loop, so a storm of them does not hold up its other connections.
//!
//! This feature chooses no crypto provider. Depend on rustls yourself, with the feature of the
//! provider that you want, and with `tls12` if you have peers that need it.
//!
//! ```no_run
//! use futures::AsyncWriteExt;
//! use loopgroup::interop::rustls023::Acceptor;
//! use loopgroup::net::TcpChannel;
//!
//! # let group = loopgroup::EventLoopGroup::new(1)?;
//! # let provider: loopgroup::interop::rustls023::rustls::crypto::CryptoProvider = (|| unimplemented!())();
//! // `provider` is one such as `rustls::crypto::ring::default_provider()`.
//! let tls = Acceptor::from_pem_files(provider, "cert.pem", "key.pem")?;
//! let bootstrap = loopgroup::ServerBootstrap::new(&group, &group)
//!     .child_handler(async move |channel: TcpChannel| {
//!         let mut stream = tls.accept(channel).await?;
//!         stream.write_all(b"hello\n").await?;
//!         stream.close().await
//!     });
//! # std::io::Result::Ok(())
//! ```

// `session` is the core: it turns records into plaintext and back, with no I/O. `stream` does its reads and writes,
// and `handshake` takes a new stream to where it can be used. `certificates` and `pem` are a server's keys.

mod certificates;
mod handshake;
mod pem;
mod session;
mod stream;

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};
use rustls::client::UnbufferedClientConnection;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::ServerName;
use rustls::server::UnbufferedServerConnection;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

#[doc(no_inline)]
pub use rustls;

pub use certificates::Certificates;
pub use stream::TlsStream;

use crate::io_error::{invalid, invalid_data};
use crate::net::Peekable;
use handshake::handshake;
use session::Side;

const DEFAULT_HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// The server's side of TLS. Clones are cheap.
#[derive(Clone, Debug)]
#[must_use = "an acceptor does nothing until it accepts"]
pub struct Acceptor {
    config: Arc<ServerConfig>,
    timeout: Duration,
}

impl Acceptor {
    /// An acceptor with `config`, and a handshake timeout of 10 s.
    pub fn new(config: impl Into<Arc<ServerConfig>>) -> Self {
        Self {
            config: config.into(),
            timeout: DEFAULT_HANDSHAKE_TIMEOUT,
        }
    }

    /// An acceptor with rustls's defaults, a certificate chain (the server's own first) and its
    /// private key. It asks clients for no certificate. The files are read now, which blocks.
    ///
    /// # Errors
    ///
    /// Fails, naming the file, if one cannot be read or lacks what it should hold, or if the key
    /// is not the certificate's. The message never quotes a file. A UTF-8 byte-order mark is allowed,
    /// and an encrypted key is not.
    pub fn from_pem_files(
        provider: impl Into<Arc<CryptoProvider>>,
        chain: impl AsRef<Path>,
        key: impl AsRef<Path>,
    ) -> io::Result<Self> {
        let certificates = Certificates::new(provider);
        certificates.load("*", chain, key)?;
        Self::from_certificates(&certificates)
    }

    /// An acceptor with rustls's defaults, which follows every change to `certificates`. It asks
    /// clients for no certificate.
    ///
    /// # Errors
    ///
    /// Fails if their crypto provider supports none of rustls's default versions of TLS.
    pub fn from_certificates(certificates: &Certificates) -> io::Result<Self> {
        let config = ServerConfig::builder_with_provider(certificates.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(unusable_provider)?
            .with_no_client_auth()
            .with_cert_resolver(Arc::new(certificates.clone()));
        Ok(Self::new(config))
    }

    /// The protocols to accept by ALPN, most preferred first, such as `["h2", "http/1.1"]`. A
    /// client that offers only others is refused.
    pub fn alpn(mut self, protocols: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Arc::make_mut(&mut self.config).alpn_protocols = to_vecs(protocols);
        self
    }

    /// How long the whole handshake may take, apart from its wait behind others on its loop.
    /// `None` turns the limit off.
    pub fn handshake_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into().unwrap_or(Duration::MAX);
        self
    }

    /// The rustls configuration, which quinn can use too.
    pub fn config(&self) -> &Arc<ServerConfig> {
        &self.config
    }

    /// Answers a client's handshake on `stream`. Early data is declined, so the client sends it again.
    ///
    /// # Errors
    ///
    /// Fails with `TimedOut` at the handshake timeout, and with `InvalidData`, which carries
    /// rustls's error, if the handshake is refused. Fails with `ConnectionAborted` if the client
    /// leaves, or a second after [`shutting_down`](crate::shutting_down) resolves, so that a silent
    /// client does not hold up a drain.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the stream.
    pub async fn accept<S>(&self, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let mut config = self.config.clone();
        if config.max_early_data_size > 0 {
            Arc::make_mut(&mut config).max_early_data_size = 0;
        }
        let tls = UnbufferedServerConnection::new(config)
            .map(|server| TlsStream::new(stream, Side::Server(server)))
            .map_err(unusable_config)?;
        handshake(tls, self.timeout).await
    }

    /// [Accepts](Self::accept) on a stream whose pipeline has just answered a STARTTLS command.
    ///
    /// ```no_run
    /// use loopgroup::interop::rustls023::Acceptor;
    /// use loopgroup::{codec::LinesCodec, net::TcpChannel, pipeline::Pipeline};
    ///
    /// async fn serve(channel: TcpChannel, tls: Acceptor) -> std::io::Result<()> {
    ///     let plain = Pipeline::new(channel).codec(LinesCodec::new(512)).run_until_switch(async |line, ctx| {
    ///         if line != "STARTTLS" {
    ///             return ctx.write("530 say STARTTLS first").await;
    ///         }
    ///         ctx.switch_protocol();
    ///         ctx.write("220 go ahead").await
    ///     });
    ///     let Some(switched) = plain.await? else { return Ok(()) };
    ///     let secure = Pipeline::new(tls.starttls(switched).await?).codec(LinesCodec::new(512));
    ///     secure.run(async |line, ctx| ctx.write(line).await).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails as `accept` does, and with `InvalidData` if anything came after the command without
    /// waiting for the answer. Anyone on the path could have put that there.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the stream.
    pub async fn starttls<S>(&self, stream: Peekable<S>) -> io::Result<TlsStream<Peekable<S>>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        self.accept(without_plaintext(stream)?).await
    }
}

/// The client's side of TLS. Clones are cheap, and share the sessions that can be resumed.
#[derive(Clone, Debug)]
#[must_use = "a connector does nothing until it connects"]
pub struct Connector {
    config: Arc<ClientConfig>,
    timeout: Duration,
}

impl Connector {
    /// A connector with `config`, and a handshake timeout of 10 s.
    pub fn new(config: impl Into<Arc<ClientConfig>>) -> Self {
        Self {
            config: config.into(),
            timeout: DEFAULT_HANDSHAKE_TIMEOUT,
        }
    }

    /// A connector with rustls's defaults that trusts the certificates in `roots` and no others.
    /// The file is read now, which blocks.
    ///
    /// # Errors
    ///
    /// Fails, naming the file, if it cannot be read or holds no usable certificate.
    pub fn from_pem_file(
        provider: impl Into<Arc<CryptoProvider>>,
        roots: impl AsRef<Path>,
    ) -> io::Result<Self> {
        let (file, mut roots) = (roots.as_ref(), RootCertStore::empty());
        // A system's bundle often has a few that rustls cannot use.
        let (_, unusable) = roots.add_parsable_certificates(pem::read_certificates(file)?);
        if roots.is_empty() {
            let problem = format!(
                "none of the {unusable} certificates in {} can be used: they are damaged, or not X.509; \
                 check them with `openssl x509 -text -in FILE`",
                file.display()
            );
            return Err(invalid_data(problem));
        }
        Ok(Self::new(
            ClientConfig::builder_with_provider(provider.into())
                .with_safe_default_protocol_versions()
                .map_err(unusable_provider)?
                .with_root_certificates(roots)
                .with_no_client_auth(),
        ))
    }

    /// The protocols to offer by ALPN, most preferred first.
    pub fn alpn(mut self, protocols: impl IntoIterator<Item: AsRef<[u8]>>) -> Self {
        Arc::make_mut(&mut self.config).alpn_protocols = to_vecs(protocols);
        self
    }

    /// How long the whole handshake may take, apart from its wait behind others on its loop.
    /// `None` turns the limit off.
    pub fn handshake_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        self.timeout = timeout.into().unwrap_or(Duration::MAX);
        self
    }

    /// The rustls configuration, which quinn can use too.
    pub fn config(&self) -> &Arc<ClientConfig> {
        &self.config
    }

    /// Starts a handshake on `stream`, with a server that must prove to be `name`: a host name or
    /// an IP address, without a port.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` if `name` is neither, with `TimedOut` at the handshake timeout,
    /// and with `InvalidData`, which carries rustls's error, if the handshake is refused.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the stream.
    pub async fn connect<S>(&self, name: &str, stream: S) -> io::Result<TlsStream<S>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let name = ServerName::try_from(name)
            .map_err(|_| invalid(format!("{name:?} is neither a host name nor an IP address")))?;
        let tls = UnbufferedClientConnection::new(self.config.clone(), name.to_owned())
            .map(|client| TlsStream::new(stream, Side::Client(client)))
            .map_err(unusable_config)?;
        handshake(tls, self.timeout).await
    }

    /// [Connects](Self::connect) on a stream whose pipeline has just read the server's consent to
    /// a STARTTLS command.
    ///
    /// # Errors
    ///
    /// Fails as `connect` does, and with `InvalidData` if anything came after that consent.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the stream.
    pub async fn starttls<S>(
        &self,
        name: &str,
        stream: Peekable<S>,
    ) -> io::Result<TlsStream<Peekable<S>>>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        self.connect(name, without_plaintext(stream)?).await
    }
}

/// Plaintext that arrives later than this check is read as a TLS record, and fails the handshake.
fn without_plaintext<S>(stream: Peekable<S>) -> io::Result<Peekable<S>> {
    match stream.unread().len() {
        0 => Ok(stream),
        len => Err(invalid_data(format!(
            "refusing to start TLS: {len} bytes of plaintext came after STARTTLS"
        ))),
    }
}

fn unusable_config(error: rustls::Error) -> io::Error {
    invalid(format!("cannot use this TLS configuration: {error}"))
}

fn to_vecs(protocols: impl IntoIterator<Item: AsRef<[u8]>>) -> Vec<Vec<u8>> {
    protocols
        .into_iter()
        .map(|name| name.as_ref().to_vec())
        .collect()
}

fn unusable_provider(error: rustls::Error) -> io::Error {
    invalid(format!("cannot use this crypto provider: {error}"))
}
