//! hyper-util's pooled client, on this crate's channels.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::Uri;
use hyper::body::Body;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{Builder, Client};

use super::{Executor, Io, Timer};
use crate::Bootstrap;
#[cfg(feature = "rustls")]
use crate::interop::rustls023;
use crate::io_error::invalid;
use crate::net::{Channel, TcpChannel};

/// A pooled client for `http` URLs. For `https` or other settings, see [`Connector`].
///
/// A connection lives on the loop whose request opened it. Clones share the pool and work on any
/// loop, but a client for each loop keeps requests from crossing threads. Each response has its
/// connection's [`ChannelInfo`](crate::net::ChannelInfo) among its extensions. Nothing limits the wait for a response, so
/// wrap requests in a [`timeout`](crate::time::timeout). It follows no redirects and uses no proxy.
///
/// Pooled connections are [background](crate::task::Builder::background) tasks. They go on through a
/// graceful shutdown for as long as other tasks of their group do, and one server's drain does not touch
/// them. If another group shares the client, its requests on those connections fail when they end, and
/// later ones open new connections.
///
/// # Panics
///
/// Its requests panic if they are polled on a thread that runs no loop.
pub fn client<B: Body<Data: Send> + Send>() -> Client<Connector, B> {
    client_builder().build(Connector::new())
}

/// hyper-util's builder, with the [`Executor`] and with a [`Timer`] for HTTP/2 and for the pool.
pub fn client_builder() -> Builder {
    let mut builder = Client::builder(Executor::new());
    builder.timer(Timer::new()).pool_timer(Timer::new());
    builder
}

/// Opens the connections of a pooled client.
///
/// It refuses `https` URLs until it is given a TLS connector, which needs the `rustls` feature.
/// ALPN then chooses the version.
///
/// An IPv6 address may have a zone, as in `http://[fe80::1%25eth0]/`. hyper-util copies the zone
/// into the `Host` header, so set that header yourself for a server that objects.
///
/// ```
/// use loopgroup::Bootstrap;
/// use loopgroup::interop::hyper1::{Connector, client_builder};
/// use std::time::Duration;
///
/// let bootstrap = Bootstrap::new().connect_timeout(Duration::from_secs(5));
/// let client = client_builder()
///     .pool_max_idle_per_host(4)
///     .build::<_, String>(Connector::new().bootstrap(bootstrap));
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a connector does nothing until a client is built with it"]
pub struct Connector {
    bootstrap: Bootstrap,
    #[cfg(feature = "rustls")]
    tls: Option<rustls023::Connector>,
}

impl Connector {
    /// Connects as [`TcpChannel::connect`] does.
    pub fn new() -> Self {
        Self::default()
    }

    /// Connects through `bootstrap`, with its timeout, options and [resolver](Bootstrap::resolver).
    pub fn bootstrap(mut self, bootstrap: Bootstrap) -> Self {
        self.bootstrap = bootstrap;
        self
    }

    /// Secures `https` URLs with `tls`. If that offers `h2` by ALPN and the server agrees, the
    /// client speaks HTTP/2. Needs the `rustls` feature.
    #[cfg(feature = "rustls")]
    pub fn rustls023(mut self, tls: rustls023::Connector) -> Self {
        self.tls = Some(tls);
        self
    }

    async fn connect(self, uri: Uri) -> io::Result<ClientStream> {
        match uri.scheme_str() {
            Some("http") => Ok(Io::new(Box::new(self.dial(&uri, 80).await?))),
            Some("https") => self.connect_tls(&uri).await,
            _ => Err(refusal(&uri, "the scheme is neither http nor https")),
        }
    }

    async fn connect_tls(&self, uri: &Uri) -> io::Result<ClientStream> {
        #[cfg(feature = "rustls")]
        if let Some(tls) = &self.tls {
            // A zone has a meaning only on this host, so no certificate names it.
            let (name, _zone) = host(uri)?;
            let stream = tls.connect(name, self.dial(uri, 443).await?).await?;
            return Ok(Io::new(Box::new(stream)));
        }
        Err(refusal(
            uri,
            "the connector has no TLS; give it some with `Connector::rustls023`",
        ))
    }

    async fn dial(&self, uri: &Uri, default_port: u16) -> io::Result<TcpChannel> {
        let port = port(uri)?.unwrap_or(default_port);
        let host = match host(uri)? {
            (ip, Some(zone)) => format!("{ip}%{zone}"),
            (host, None) => host.to_owned(),
        };
        self.bootstrap.connect((host, port)).await
    }
}

/// The host without the brackets of an IPv6 address, and that address's zone.
fn host(uri: &Uri) -> io::Result<(&str, Option<&str>)> {
    let host = uri.host().ok_or_else(|| refusal(uri, "it names no host"))?;
    let host = host.trim_matches(['[', ']']);
    let Some((ip, zone)) = host.split_once('%') else {
        return Ok((host, None));
    };
    // A URL spells the `%` as `%25`, but people also paste an address with its bare `%`.
    let decoded = zone.strip_prefix("25").filter(|zone| !zone.is_empty());
    Ok((ip, decoded.or(Some(zone))))
}

/// `Uri` accepts a malformed port, and then answers as if there were none.
fn port(uri: &Uri) -> io::Result<Option<u16>> {
    let authority = uri.authority().map_or("", |authority| authority.as_str());
    let host_and_port = authority.rsplit('@').next().unwrap_or(authority);
    let after_host = host_and_port.strip_prefix(uri.host().unwrap_or(""));
    match (uri.port_u16(), after_host) {
        (Some(port), _) => Ok(Some(port)),
        (None, Some("" | ":")) => Ok(None),
        // The text is left out: it is a password if the URL lacks its `@host`.
        (None, _) => Err(refusal(uri, "the port is not a number from 0 to 65535")),
    }
}

fn refusal(uri: &Uri, reason: &str) -> io::Error {
    // The rest of a URL may hold a password or a token.
    let (scheme, host) = (uri.scheme_str().unwrap_or(""), uri.host().unwrap_or(""));
    invalid(format!("cannot connect to {scheme}://{host}: {reason}"))
}

impl tower_service::Service<Uri> for Connector {
    type Response = ClientStream;
    type Error = io::Error;
    type Future = Pin<Box<dyn Future<Output = io::Result<ClientStream>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        Box::pin(self.clone().connect(uri))
    }
}

/// A connection that a [`Connector`] has opened, with or without TLS.
pub type ClientStream = Io<Box<dyn sealed::ClientChannel>>;

mod sealed {
    use futures_io::{AsyncRead, AsyncWrite};

    use super::*;

    pub trait ClientChannel:
        AsyncRead + AsyncWrite + Channel + std::fmt::Debug + Send + Sync + Unpin
    {
        fn is_http2(&self) -> bool;
    }

    impl ClientChannel for TcpChannel {
        fn is_http2(&self) -> bool {
            false
        }
    }

    #[cfg(feature = "rustls")]
    impl ClientChannel for rustls023::TlsStream<TcpChannel> {
        fn is_http2(&self) -> bool {
            self.get_ref().1.alpn_protocol() == Some(b"h2")
        }
    }
}

impl Connection for ClientStream {
    fn connected(&self) -> Connected {
        let connected = Connected::new().extra(self.info().clone());
        if self.get_ref().is_http2() {
            connected.negotiated_h2()
        } else {
            connected
        }
    }
}
