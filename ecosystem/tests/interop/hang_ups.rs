//! Wrapped transports as they end: TLS peers that send no close_notify, and compressed streams.

use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::task::{Context, Poll};

use async_compression::futures::bufread::GzipDecoder;
use async_compression::futures::write::GzipEncoder;
use futures::future::select;
use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, SinkExt, StreamExt};
use hyper::body::Incoming;
use hyper::service::service_fn;
use hyper::{Request, Response};
use loopgroup::codec::LinesCodec;
use loopgroup::interop::hyper1::{Io, serve};
use loopgroup::interop::rustls023::TlsStream;
use loopgroup::net::{Channel, CloseReason, TcpChannel};
use loopgroup::pipeline::{Framed, Pipeline};
use loopgroup::task::spawn_local;
use loopgroup::time;

use crate::fixtures::*;
use crate::support::run;

type Client = TlsStream<TcpChannel>;

/// Both ends of a session in which the client has sent `input`.
async fn session(input: &[u8]) -> (Client, TlsStream<TcpChannel>) {
    let identity = Identity::new();
    let (client, server) = tls_pair(&identity.connector(), "localhost", &identity.acceptor()).await;
    let mut client = client.unwrap();
    client.write_all(input).await.unwrap();
    client.flush().await.unwrap();
    (client, server.unwrap())
}

/// Ends the TCP stream and not the session. A drop would reset it, since tickets are unread.
async fn hang_up(client: &mut Client) {
    client.get_mut().0.close().await.unwrap();
}

#[test]
fn http_takes_a_hang_up_between_requests_for_a_close() {
    run(async {
        let greeting = [PREFACE, &[0, 0, 0, 4, 0, 0, 0, 0, 0]].concat();
        for (input, reply) in [(&b""[..], ""), (GET, "hello"), (&greeting, "")] {
            let (mut client, server) = session(input).await;
            let info = server.info().clone();
            let served = spawn_local(serve(server, hello()));
            read_through(&mut client, reply).await;
            hang_up(&mut client).await;
            served.await.unwrap().unwrap();
            assert_eq!(info.close_reason(), Some(CloseReason::PeerHungUp));
        }
    });
}

#[test]
fn a_client_may_close_before_the_connection_is_polled_after_its_response() {
    async fn exchange(
        mut client: impl AsyncRead + AsyncWrite + Unpin,
        server: impl AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
    ) {
        let (tell, answered) = async_channel::bounded(1);
        let service = service_fn(move |_: Request<Incoming>| {
            tell.try_send(()).unwrap();
            async { Response::builder().body("hello".to_owned()) }
        });
        let mut served = pin!(serve(server, service));
        select(&mut served, pin!(answered.recv())).await;
        read_through(&mut client, "hello").await;
        client.close().await.unwrap();
        time::sleep(SOON).await;
        served.await.unwrap();
    }

    run(async {
        let (mut client, server) = pair().await;
        client.write_all(GET).await.unwrap();
        exchange(client, server).await;
        let (client, server) = session(GET).await;
        exchange(client, server).await;
    });
}

#[test]
fn http_reports_a_hang_up_in_mid_request() {
    run(async {
        for input in [&b"GET / HT"[..], &[PREFACE, &[0, 0, 6, 4]].concat()] {
            let (mut client, server) = session(input).await;
            hang_up(&mut client).await;
            let error = serve(server, hello()).await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::ConnectionAborted, "{error}");
        }
    });
}

#[test]
fn a_body_or_an_upgraded_stream_that_a_hang_up_cuts_short_fails() {
    run(async {
        let upload = b"POST / HTTP/1.1\r\ncontent-length: 9\r\n\r\npart";
        for (input, status) in [(&upload[..], 202), (UPGRADE, 101)] {
            let (hand_over, requests) = async_channel::bounded(1);
            let service = service_fn(move |request: Request<Incoming>| {
                hand_over.try_send(request).unwrap();
                async move { Response::builder().status(status).body(String::new()) }
            });
            let (mut client, server) = session(input).await;
            spawn_local(serve(server, service));
            read_through(&mut client, "\r\n\r\n").await;
            hang_up(&mut client).await;
            let request = requests.recv().await.unwrap();
            if status == 101 {
                let mut upgraded = Io::new(hyper::upgrade::on(request).await.unwrap());
                let error = upgraded.read(&mut [0]).await.unwrap_err();
                assert_eq!(error.kind(), ErrorKind::UnexpectedEof);
            } else {
                http_body_util::BodyExt::collect(request).await.unwrap_err();
            }
        }
    });
}

#[test]
fn a_pipeline_minds_a_hang_up_only_in_mid_message() {
    run(async {
        for (input, expected) in [
            ("one\n", Ok(())),
            ("one\ntw", Err(ErrorKind::UnexpectedEof)),
        ] {
            let (mut client, server) = session(input.as_bytes()).await;
            let info = server.info().clone();
            let lines = Pipeline::new(server).codec(LinesCodec::new(80));
            let served = spawn_local(lines.run(async |line, ctx| ctx.write(line).await));
            read_through(&mut client, "one\n").await;
            hang_up(&mut client).await;
            assert_eq!(
                served.await.unwrap().map_err(|error| error.kind()),
                expected
            );
            assert_eq!(
                info.close_reason() == Some(CloseReason::PeerHungUp),
                expected.is_ok()
            );
        }
    });
}

#[test]
fn framed_never_takes_a_hang_up_for_the_end() {
    run(async {
        for input in ["one\n", "one\ntw"] {
            let (mut client, server) = session(input.as_bytes()).await;
            hang_up(&mut client).await;
            let mut lines = Framed::new(server, LinesCodec::new(80));
            assert_eq!(lines.next().await.unwrap().unwrap(), "one");
            assert_eq!(
                lines.next().await.map(|it| it.unwrap_err().kind()),
                Some(ErrorKind::UnexpectedEof)
            );
        }
    });
}

/// Has every other write wait, as a socket does that is nearly full.
#[derive(Default)]
struct Hesitant {
    written: Vec<u8>,
    has_waited: bool,
}

impl AsyncWrite for Hesitant {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.has_waited = !self.has_waited;
        if self.has_waited {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        Pin::new(&mut self.written).poll_write(cx, buf)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

#[test]
fn framed_closes_a_gzip_stream_whose_trailer_has_to_wait() {
    run(async {
        let mut output = Hesitant::default();
        let mut framed = Framed::from_stream(GzipEncoder::new(&mut output), LinesCodec::new(80));
        framed.send("hello".to_owned()).await.unwrap();
        framed.close().await.unwrap();
        drop(framed);
        assert_eq!(
            read_rest(GzipDecoder::new(&output.written[..])).await,
            b"hello\n"
        );
    });
}
