//! Servers, clients and certificates that several topics use.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;
use std::{fs, io};

use axum::Router;
use axum::routing::get;
use futures::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use hyper::client::conn::http2::SendRequest;
use hyper::{Request, Response};
use loopgroup::interop::hyper1::{Executor, Io, serve};
use loopgroup::interop::quinn011;
use loopgroup::interop::rustls023::{Acceptor, Connector, TlsStream, rustls};
use loopgroup::net::{TcpChannel, TcpListener, UdpChannel};
use loopgroup::task::spawn_local;
use loopgroup::{EventLoopGroup, Server, ServerBootstrap};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{Endpoint, EndpointConfig};

pub(crate) use crate::support::{NEVER, patient_group, pattern};

/// For a timeout that a test waits out, with nothing that has to happen before it.
pub(crate) const SOON: Duration = Duration::from_millis(20);

pub(crate) const GET: &[u8] = b"GET / HTTP/1.1\r\nhost: test\r\n\r\n";
pub(crate) const UPGRADE: &[u8] = b"GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: echo\r\n\r\n";
pub(crate) const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub(crate) async fn listen<H>(group: &EventLoopGroup, handler: H) -> Server
where
    H: AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
{
    ServerBootstrap::new(group, group)
        .child_handler(handler)
        .bind("127.0.0.1:0")
        .await
        .unwrap()
}

pub(crate) async fn serve_app(group: &EventLoopGroup, app: Router) -> Server {
    listen(group, async |channel| serve(channel, app).await).await
}

pub(crate) fn named_group(name: &str, size: usize) -> EventLoopGroup {
    let builder = EventLoopGroup::builder().name(name).size(size);
    builder.build().unwrap()
}

/// Both ends of a connection, on the current loop.
pub(crate) async fn pair() -> (TcpChannel, TcpChannel) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = TcpChannel::connect(listener.local_addr().unwrap())
        .await
        .unwrap();
    (client, listener.accept().await.unwrap().0)
}

/// What the client and the server get from a handshake on a new connection.
pub(crate) async fn tls_pair(
    connector: &Connector,
    name: &str,
    acceptor: &Acceptor,
) -> (
    io::Result<TlsStream<TcpChannel>>,
    io::Result<TlsStream<TcpChannel>>,
) {
    let (client, server) = pair().await;
    futures::join!(connector.connect(name, client), acceptor.accept(server))
}

pub(crate) async fn dial(addr: SocketAddr, opening: &[u8]) -> TcpChannel {
    let mut channel = TcpChannel::connect(addr).await.unwrap();
    channel.write_all(opening).await.unwrap();
    channel.flush().await.unwrap();
    channel
}

/// A client with so small a window that most of a response waits in the server's socket.
pub(crate) async fn dial_narrowly(addr: SocketAddr, opening: &[u8]) -> TcpChannel {
    let bootstrap = loopgroup::Bootstrap::new().option(|socket| socket.set_recv_buffer_size(4096));
    let mut channel = bootstrap.connect(addr).await.unwrap();
    channel.write_all(opening).await.unwrap();
    channel
}

pub(crate) async fn read_through(stream: &mut (impl AsyncRead + Unpin), end: &str) -> String {
    let mut seen = Vec::new();
    while !seen.ends_with(end.as_bytes()) {
        let mut byte = [0];
        let read = stream.read_exact(&mut byte).await;
        read.unwrap_or_else(|error| panic!("{error} after {:?}", String::from_utf8_lossy(&seen)));
        seen.extend(byte);
    }
    String::from_utf8_lossy(&seen).into()
}

/// What arrives until the peer closes or resets the connection.
pub(crate) async fn read_rest(mut stream: impl AsyncRead + Unpin) -> Vec<u8> {
    let mut rest = Vec::new();
    if let Err(error) = stream.read_to_end(&mut rest).await {
        assert_eq!(error.kind(), io::ErrorKind::ConnectionReset);
    }
    rest
}

pub(crate) fn hello() -> Router {
    Router::new().route("/", get(async || "hello"))
}

pub(crate) fn request(path: &str) -> Request<String> {
    Request::get(format!("http://test{path}"))
        .body(String::new())
        .unwrap()
}

pub(crate) async fn text(response: Response<Incoming>) -> String {
    String::from_utf8(response.collect().await.unwrap().to_bytes().into()).unwrap()
}

pub(crate) async fn http2_client<B>(channel: TcpChannel) -> SendRequest<B>
where
    B: Body<Data: Send, Error: Into<axum::BoxError>> + Unpin + 'static,
{
    let handshake = hyper::client::conn::http2::handshake(Executor::new(), Io::new(channel));
    let (sender, connection) = handshake.await.unwrap();
    spawn_local(connection);
    sender
}

/// The messages of an error and all its causes.
pub(crate) fn causes(error: &dyn std::error::Error) -> String {
    match error.source() {
        Some(cause) => format!("{error}: {}", causes(cause)),
        None => error.to_string(),
    }
}

#[allow(deprecated, reason = "the tests need no post-quantum key exchange")]
pub(crate) fn provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}

/// A new self-signed certificate for 127.0.0.1 and `localhost`, in files that last as long as this.
pub(crate) struct Identity {
    folder: PathBuf,
    pub(crate) cert: String,
    pub(crate) key: String,
}

impl Identity {
    pub(crate) fn new() -> Self {
        Self::named("localhost")
    }

    /// With another name in place of `localhost`.
    pub(crate) fn named(server_name: &str) -> Self {
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let name = format!(
            "identity-{}-{}",
            std::process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let folder = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join(name);
        let [cert, key] =
            ["cert.pem", "key.pem"].map(|file| folder.join(file).display().to_string());
        let made =
            rcgen::generate_simple_self_signed(["127.0.0.1".into(), server_name.into()]).unwrap();
        fs::create_dir_all(&folder).unwrap();
        fs::write(&cert, made.cert.pem()).unwrap();
        fs::write(&key, made.signing_key.serialize_pem()).unwrap();
        Self { folder, cert, key }
    }

    pub(crate) fn acceptor(&self) -> Acceptor {
        Acceptor::from_pem_files(provider(), &self.cert, &self.key)
            .unwrap()
            .handshake_timeout(NEVER)
    }

    pub(crate) fn connector(&self) -> Connector {
        Connector::from_pem_file(provider(), &self.cert)
            .unwrap()
            .handshake_timeout(NEVER)
    }

    pub(crate) fn quic_endpoint(&self) -> Endpoint {
        let socket = UdpChannel::from_std(std::net::UdpSocket::bind("127.0.0.1:0").unwrap());
        quic_endpoint(socket.unwrap(), &(self.acceptor(), self.connector()))
    }
}

pub(crate) fn quic_config(tls: &Acceptor) -> quinn::ServerConfig {
    let crypto = QuicServerConfig::try_from(tls.clone().alpn(["echo"]).config().clone());
    quinn::ServerConfig::with_crypto(Arc::new(crypto.unwrap()))
}

/// An endpoint that both accepts and makes connections.
pub(crate) fn quic_endpoint(socket: UdpChannel, tls: &(Acceptor, Connector)) -> Endpoint {
    let client = QuicClientConfig::try_from(tls.1.clone().alpn(["echo"]).config().clone());
    let server = Some(quic_config(&tls.0));
    let mut endpoint = quinn011::endpoint(socket, EndpointConfig::default(), server).unwrap();
    endpoint.set_default_client_config(quinn::ClientConfig::new(Arc::new(client.unwrap())));
    endpoint
}

pub(crate) async fn echo_stream(
    send: &mut quinn::SendStream,
    receive: &mut quinn::RecvStream,
) -> io::Result<()> {
    tokio::io::copy(receive, send).await.map(drop)
}

impl Drop for Identity {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Sends `bytes` on a new stream while reading what comes back.
pub(crate) async fn quic_exchange(connection: &quinn::Connection, bytes: &[u8]) -> Vec<u8> {
    let (mut send, mut receive) = connection.open_bi().await.unwrap();
    let write = async {
        send.write_all(bytes).await.unwrap();
        send.finish().unwrap();
    };
    futures::join!(write, receive.read_to_end(usize::MAX))
        .1
        .unwrap()
}

/// Echoes the streams of the next connection, until that closes.
pub(crate) async fn quic_echo(endpoint: Endpoint) {
    let connection = endpoint.accept().await.unwrap().await.unwrap();
    while let Ok((mut send, mut receive)) = connection.accept_bi().await {
        spawn_local(async move {
            tokio::io::copy(&mut receive, &mut send).await.unwrap();
            send.finish().unwrap();
        });
    }
}

// HTTP/2's frames.

pub(crate) const DATA: u8 = 0;
pub(crate) const HEADERS: u8 = 1;
pub(crate) const RST_STREAM: u8 = 3;
pub(crate) const SETTINGS: u8 = 4;
pub(crate) const PING: u8 = 6;
pub(crate) const GOAWAY: u8 = 7;
pub(crate) const WINDOW_UPDATE: u8 = 8;
pub(crate) const END_STREAM: u8 = 1;
pub(crate) const END_HEADERS: u8 = 4;

pub(crate) fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let len = (payload.len() as u32).to_be_bytes();
    [&len[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}
