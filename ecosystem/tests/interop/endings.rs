//! One suite for how a connection ends, run over every protocol, on real sockets and simulated ones.
//!
//! Each server answers a request with a reply made of `#`, which no protocol's framing contains. The
//! client counts those, and sees how the stream ends.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use async_tungstenite::tungstenite::Message;
use axum::body::Body;
use futures::channel::mpsc;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, StreamExt, stream};
use hyper::service::service_fn;
use loopgroup::codec::LinesCodec;
use loopgroup::interop::hyper1;
use loopgroup::net::{BoxChannel, Channel, ChannelInfo, CloseReason, TcpChannel, relay};
use loopgroup::pipeline::Pipeline;
use loopgroup::websocket::WebSocket;
use loopgroup::{Bootstrap, EventLoopGroup, Server, ServerBootstrap, time};

use crate::fixtures::*;

const PIECE: usize = 4096;
/// The system takes this much at once, but the client's narrow window leaves most of it there.
const SHORT: usize = 12 * PIECE;
/// No socket holds this much.
const LONG: usize = 2048 * PIECE;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Raw,
    Halves,
    /// A pipeline over a wrapper that implements only what it must.
    Wrapped,
    Lines,
    Tls,
    TlsLines,
    Http,
    Https,
    WebSocket,
    Relay,
}

/// What a server does behind the pieces of its reply.
#[derive(Clone, Copy, PartialEq)]
enum Then {
    Return,
    Fail,
    Panic,
    Wait,
}

impl Then {
    async fn follow(self) -> io::Result<()> {
        if self != Self::Return {
            // The reply so far is flushed while its handler waits.
            time::sleep(SOON).await;
        }
        match self {
            Self::Return => Ok(()),
            Self::Fail => Err(io::Error::other("asked to fail")),
            Self::Panic => panic!("asked to panic"),
            Self::Wait => std::future::pending().await,
        }
    }
}

#[derive(Clone, Copy)]
struct Reply(usize, Then);

impl Reply {
    fn pieces(self) -> impl Iterator<Item = String> + use<> {
        std::iter::repeat_n("#".repeat(PIECE), self.0 / PIECE)
    }

    async fn raw(
        self,
        mut reader: impl AsyncRead + Unpin,
        writer: impl AsyncWrite + Unpin,
    ) -> io::Result<()> {
        reader.read_exact(&mut [0; 4]).await?;
        self.write(writer).await
    }

    async fn write(self, mut writer: impl AsyncWrite + Unpin) -> io::Result<()> {
        for piece in self.pieces() {
            writer.write_all(piece.as_bytes()).await?;
        }
        self.1.follow().await
    }

    async fn lines(self, channel: impl Channel + AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
        let pipeline = Pipeline::new(channel).codec(LinesCodec::new(PIECE));
        let served = pipeline.run(async |_, ctx| {
            for piece in self.pieces() {
                ctx.write(piece).await?;
            }
            self.1.follow().await.map(|()| ctx.close())
        });
        served.await
    }

    async fn http(
        self,
        channel: impl Channel + AsyncRead + AsyncWrite + Unpin + Send + 'static,
    ) -> io::Result<()> {
        let respond = service_fn(move |_| async move {
            let last = stream::once(self.1.follow()).map(|result| result.map(|()| String::new()));
            let body = Body::from_stream(stream::iter(self.pieces().map(Ok)).chain(last));
            io::Result::Ok(hyper::Response::new(body))
        });
        hyper1::serve(channel, respond).await
    }

    async fn websocket(self, channel: TcpChannel) -> io::Result<()> {
        let served = WebSocket::new()
            .ping_interval(None)
            .accept(channel)
            .await?
            .run(async |_, ctx| {
                for piece in self.pieces() {
                    ctx.write(piece).await?;
                }
                self.1.follow().await.map(|()| ctx.close())
            });
        served.await
    }
}

struct Wrapper(TcpChannel);

impl Channel for Wrapper {
    fn info(&self) -> &ChannelInfo {
        self.0.info()
    }
}

impl AsyncRead for Wrapper {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for Wrapper {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_close(cx)
    }
}

/// A server, and a client that has sent its request and has a narrow window.
struct Exchange {
    server: Server,
    /// The server's end of the connection.
    served: ChannelInfo,
    client: BoxChannel,
    received: usize,
    groups: [EventLoopGroup; 2],
}

impl Exchange {
    async fn begin(protocol: Protocol, reply: Reply, stall: Duration) -> Self {
        let (identity, groups) = (Identity::new(), [patient_group(1), patient_group(1)]);
        let upstream = listen(&groups[1], async move |channel| {
            reply.raw(&channel, &channel).await
        });
        let (upstream, tls) = (upstream.await.local_addr(), identity.acceptor());
        let (arrived, mut arrivals) = mpsc::unbounded();
        let handler = async move |channel: TcpChannel| {
            arrived.unbounded_send(channel.info().clone()).unwrap();
            match protocol {
                Protocol::Raw => reply.raw(&channel, &channel).await,
                Protocol::Halves => {
                    let (reader, writer) = channel.into_split();
                    reply.raw(reader, writer).await
                }
                Protocol::Wrapped => reply.lines(Wrapper(channel)).await,
                Protocol::Lines => reply.lines(channel).await,
                Protocol::Tls => {
                    let mut stream = tls.accept(channel).await?;
                    stream.read_exact(&mut [0; 4]).await?;
                    reply.write(&mut stream).await?;
                    stream.close().await
                }
                Protocol::TlsLines => reply.lines(tls.accept(channel).await?).await,
                Protocol::Http => reply.http(channel).await,
                Protocol::Https => reply.http(tls.accept(channel).await?).await,
                Protocol::WebSocket => reply.websocket(channel).await,
                Protocol::Relay => relay(channel, TcpChannel::connect(upstream).await?)
                    .await
                    .map(drop),
            }
        };
        let server = ServerBootstrap::new(&groups[0], &groups[0])
            .child_option(|socket| socket.set_send_buffer_size(128 << 10))
            .child_write_stall_timeout(stall)
            .child_handler(handler)
            .bind("127.0.0.1:0");
        let server = server.await.unwrap();
        let client = Self::ask(protocol, server.local_addr(), &identity).await;
        Self {
            served: arrivals.next().await.unwrap(),
            client: client.unwrap(),
            received: 0,
            server,
            groups,
        }
    }

    async fn ask(
        protocol: Protocol,
        addr: SocketAddr,
        identity: &Identity,
    ) -> io::Result<BoxChannel> {
        let narrow = Bootstrap::new().option(|socket| socket.set_recv_buffer_size(8192));
        let mut channel = narrow.connect(addr).await?;
        if protocol == Protocol::WebSocket {
            let (mut socket, _) = async_tungstenite::client_async("ws://test/", &mut channel)
                .await
                .unwrap();
            socket.send(Message::text("get")).await.unwrap();
            drop(socket);
            return Ok(BoxChannel::new(channel));
        }
        let mut client = match protocol {
            Protocol::Tls | Protocol::TlsLines | Protocol::Https => {
                BoxChannel::new(identity.connector().connect("localhost", channel).await?)
            }
            _ => BoxChannel::new(channel),
        };
        let request = match protocol {
            Protocol::Http | Protocol::Https => "GET / HTTP/1.1\r\nconnection: close\r\n\r\n",
            _ => "get\n",
        };
        client.write_all(request.as_bytes()).await?;
        client.flush().await.map(|()| client)
    }

    /// Reads once. Returns `false` at a clean end, which under TLS includes close_notify.
    async fn read(&mut self) -> io::Result<bool> {
        let mut buf = [0; 4 * PIECE];
        let count = self.client.read(&mut buf).await?;
        self.received += buf[..count].iter().filter(|byte| **byte == b'#').count();
        Ok(count > 0)
    }

    async fn read_at_least(&mut self, count: usize) {
        while self.received < count {
            assert!(self.read().await.unwrap());
        }
    }

    async fn read_to_the_end(&mut self) -> Result<(), ErrorKind> {
        while self.read().await.map_err(|error| error.kind())? {}
        Ok(())
    }

    async fn assert_is_reset_for(&mut self, reasons: &[CloseReason]) {
        assert_eq!(
            self.read_to_the_end().await,
            Err(ErrorKind::ConnectionReset)
        );
        let reason = self.served.close_reason().unwrap();
        assert!(reasons.contains(&reason), "{reason:?}");
    }

    async fn until_released(&self) {
        while self.server.metrics().open > 0 {
            time::sleep(Duration::from_millis(1)).await;
        }
        assert_eq!(self.served.queued_bytes(), None, "its socket is still open");
    }

    async fn end(self) {
        drop(self.client);
        for group in self.groups {
            group.shutdown_now().await;
        }
    }
}

async fn a_whole_reply_is_delivered_though_the_peer_sends_more(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Return), NEVER).await;
    it.read_at_least(1).await;
    while it.received < SHORT / 2 {
        let _ = it.client.write_all(b"?").await.and(it.client.flush().await);
        time::sleep(Duration::from_millis(2)).await;
        it.read().await.unwrap();
    }
    assert_eq!((it.read_to_the_end().await, it.received), (Ok(()), SHORT));
    let _ = it.client.close().await;
    it.until_released().await;
    assert_eq!(it.served.bytes_written(), it.client.info().bytes_read());
    it.end().await;
}

async fn an_error_in_mid_reply_delivers_that_part_and_then_resets(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Fail), NEVER).await;
    time::sleep(3 * SOON).await;
    it.assert_is_reset_for(&[CloseReason::Failed]).await;
    assert_eq!(it.received, SHORT);
    it.end().await;
}

async fn a_panic_in_mid_reply_resets(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Panic), NEVER).await;
    let reason = match protocol {
        Protocol::Relay => CloseReason::Failed,
        _ => CloseReason::Panicked,
    };
    it.assert_is_reset_for(&[reason]).await;
    it.end().await;
}

async fn a_drain_that_cuts_a_reply_resets_and_frees_the_socket(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Wait), NEVER).await;
    it.read_at_least(1).await;
    assert!(!it.server.shutdown_within(SOON).await.is_clean());
    it.until_released().await;
    it.assert_is_reset_for(&[CloseReason::Cut]).await;
    it.end().await;
}

async fn a_peer_that_takes_nothing_is_reset_at_the_stall_timeout(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(LONG, Then::Return), 5 * SOON).await;
    it.until_released().await;
    it.assert_is_reset_for(&[CloseReason::Stalled]).await;
    assert_eq!(it.groups[0].metrics().stalled_peers, 1);
    it.end().await;
}

async fn a_drain_waits_for_a_last_reply_that_the_peer_has_not_taken(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Return), NEVER).await;
    while it.served.bytes_written() < SHORT as u64 / 2 {
        time::sleep(Duration::from_millis(1)).await;
    }
    let drained = it.server.shutdown_gracefully();
    time::sleep(3 * SOON).await;
    assert_eq!(it.server.metrics().open, 1);
    assert_eq!((it.read_to_the_end().await, it.received), (Ok(()), SHORT));
    let _ = it.client.close().await;
    assert!(drained.await.is_clean());
    it.end().await;
}

async fn a_last_reply_that_is_never_taken_is_given_up_at_the_stall_timeout(protocol: Protocol) {
    // A relay has not ended while its client may still send, and has nothing left to write.
    if protocol != Protocol::Relay {
        let mut it = Exchange::begin(protocol, Reply(SHORT, Then::Return), 5 * SOON).await;
        it.until_released().await;
        it.assert_is_reset_for(&[CloseReason::Stalled]).await;
        it.end().await;
    }
}

async fn a_peer_that_resets_is_named_as_the_reason(protocol: Protocol) {
    let mut it = Exchange::begin(protocol, Reply(LONG, Then::Return), NEVER).await;
    it.read_at_least(1).await;
    it.client.info().abort();
    let Exchange {
        client,
        server,
        served,
        ..
    } = it;
    drop(client);
    assert!(server.shutdown_gracefully().await.is_clean());
    assert_eq!(served.close_reason(), Some(CloseReason::PeerReset));
}

/// Only simulated time can be this patient.
#[cfg(feature = "sim")]
async fn a_peer_that_reads_a_little_now_and_then_has_not_stalled(protocol: Protocol) {
    let mut it = Exchange::begin(
        protocol,
        Reply(8 * SHORT, Then::Return),
        Duration::from_secs(60),
    )
    .await;
    let began = time::now();
    while it.received < 8 * SHORT {
        time::sleep(Duration::from_secs(10)).await;
        it.read_at_least((it.received + 2 * PIECE).min(8 * SHORT))
            .await;
    }
    assert_eq!(it.read_to_the_end().await, Ok(()));
    assert!(time::now() - began > Duration::from_secs(180));
    it.end().await;
}

#[cfg(feature = "sim")]
fn simulate<F: Future<Output = ()> + 'static>(case: fn(Protocol) -> F, protocol: Protocol) {
    use loopgroup::sim::{Link, explore};

    let explored = explore(0..2, |sim| {
        sim.set_blocking_limit(crate::support::PATIENCE);
        sim.set_default_link(Link::new().buffer_size(SHORT * 2 / 3));
        sim.add_host("host", move || loopgroup::block_on(case(protocol)));
        Ok(sim.run()?)
    });
    explored.unwrap();
}

macro_rules! suite {
    ([$($name:ident: $protocol:ident),+] $both:tt $real:tt $simulated:tt) => {$(
        mod $name {
            suite!(@real $protocol $both);
            suite!(@real $protocol $real);

            #[cfg(feature = "sim")]
            mod simulated {
                suite!(@simulated $protocol $both);
                suite!(@simulated $protocol $simulated);
            }
        }
    )+};
    (@real $protocol:ident [$($case:ident),+]) => {$(
        #[test]
        fn $case() {
            crate::support::run(super::$case(super::Protocol::$protocol));
        }
    )+};
    (@simulated $protocol:ident [$($case:ident),+]) => {$(
        #[test]
        fn $case() {
            use crate::endings::*;
            simulate(crate::endings::$case, Protocol::$protocol);
        }
    )+};
}

suite! {
    [
        raw: Raw, halves: Halves, wrapped: Wrapped, lines: Lines, tls: Tls, tls_lines: TlsLines,
        http: Http, https: Https, websocket: WebSocket, relayed: Relay
    ]
    [
        a_whole_reply_is_delivered_though_the_peer_sends_more,
        an_error_in_mid_reply_delivers_that_part_and_then_resets,
        a_drain_that_cuts_a_reply_resets_and_frees_the_socket,
        a_peer_that_takes_nothing_is_reset_at_the_stall_timeout,
        a_drain_waits_for_a_last_reply_that_the_peer_has_not_taken,
        a_last_reply_that_is_never_taken_is_given_up_at_the_stall_timeout,
        a_peer_that_resets_is_named_as_the_reason
    ]
    // A panic fails a simulation.
    [a_panic_in_mid_reply_resets]
    [a_peer_that_reads_a_little_now_and_then_has_not_stalled]
}

#[test]
fn a_tls_stream_that_is_dropped_delivers_what_it_holds_but_not_a_write_that_was_given_up() {
    crate::support::run(async {
        let identity = Identity::new();
        for gives_up in [false, true] {
            let (near, far) = pair().await;
            let (connector, acceptor) = (identity.connector(), identity.acceptor());
            let (client, server) =
                futures::join!(connector.connect("localhost", near), acceptor.accept(far));
            let (mut client, mut server, mut written) = (client.unwrap(), server.unwrap(), 0);
            const RECORD: u64 = PIECE as u64 + 22;
            let (info, mut holds_some) = (server.info().clone(), false);
            while !holds_some {
                let before = info.bytes_written();
                server.write_all(&[b'#'; PIECE]).await.unwrap();
                written += PIECE;
                holds_some = info.bytes_written() - before < RECORD;
            }
            if gives_up {
                assert!(
                    time::timeout(SOON, server.write_all(&vec![0; 4 * LONG]))
                        .await
                        .is_err()
                );
            }
            drop(server);
            let mut read = Vec::new();
            let ending = client.read_to_end(&mut read).await.unwrap_err().kind();
            match gives_up {
                true => assert_eq!(ending, ErrorKind::ConnectionReset),
                false => assert_eq!((ending, read.len()), (ErrorKind::UnexpectedEof, written)),
            }
        }
    });
}
