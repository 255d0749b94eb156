//! tokio's current-thread runtime, with tokio-rustls. HTTP is served by hyper-util's builder, as under
//! `axum::serve`, with no timeouts. The variant `flush` sets hyper's `pipeline_flush`.

use std::io;

use contestant::{Job, Order, server};
use futures::StreamExt;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;
use tokio_util::codec::{Framed, LinesCodec};

fn main() {
    contestant::run(|order| {
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?;
        runtime.block_on(runtime.spawn(work(order)))?
    })
}

async fn work(order: Order) -> io::Result<()> {
    let (app, tls) = (web::app(), TlsAcceptor::from(web::tls()?));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().pipeline_flush(order.variant == "flush");
    let builder = &*Box::leak(Box::new(builder));

    let listener = server::listen()?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    server::announce(listener.local_addr()?);
    loop {
        let ((stream, _), app, tls) = (listener.accept().await?, app.clone(), tls.clone());
        stream.set_nodelay(true)?;
        match (order.job, order.tls) {
            (Job::Http, false) => tokio::spawn(http(stream, builder, app)),
            (Job::Http, true) => {
                tokio::spawn(async move { http(tls.accept(stream).await?, builder, app).await })
            }
            (Job::Lines, true) => {
                tokio::spawn(async move { lines(tls.accept(stream).await?).await })
            }
            _ => return order.unsupported(),
        };
    }
}

trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}

impl<S: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for S {}

async fn http(
    stream: impl Stream,
    builder: &auto::Builder<TokioExecutor>,
    app: axum::Router,
) -> io::Result<()> {
    let served =
        builder.serve_connection_with_upgrades(TokioIo::new(stream), TowerToHyperService::new(app));
    served.await.map_err(io::Error::other)
}

async fn lines(stream: impl Stream) -> io::Result<()> {
    let codec = LinesCodec::new_with_max_length(server::MAX_LINE);
    let (sink, lines) = Framed::with_capacity(stream, codec, 512).split::<String>();
    lines.forward(sink).await.map_err(io::Error::other)
}
