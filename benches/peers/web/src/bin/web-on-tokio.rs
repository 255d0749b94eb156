//! tokio's current-thread runtime, or in the variant `mt` the other, with tokio-rustls and quinn. HTTP is served by hyper-util's builder, as under
//! `axum::serve`, with no timeouts. The variant `flush` sets hyper's `pipeline_flush`.
//!
//! WebSockets are tungstenite's, with a read buffer of 4 KiB and replies sent together, or in the variant
//! `fast` those of fastwebsockets, which cannot send replies together.

use std::io;

use contestant::{Job, Order, server};
use fastwebsockets::{FragmentCollector, OpCode, upgrade};
use futures::{FutureExt, SinkExt, StreamExt};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpListener;
use tokio::runtime::Builder;
use tokio::sync::broadcast;
use tokio_rustls::TlsAcceptor;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::{Message, protocol::WebSocketConfig};
use tokio_util::codec::{Framed, LinesCodec};

fn main() {
    contestant::run(|order| {
        let runtime = match order.variant.as_str() {
            "batches" => return batches(),
            "mt" => Builder::new_multi_thread()
                .worker_threads(order.loops)
                .enable_all()
                .build()?,
            _ => Builder::new_current_thread().enable_all().build()?,
        };
        runtime.block_on(match order.job {
            Job::Datagrams => runtime.spawn(datagrams()),
            Job::Quic => runtime.spawn(quic()),
            _ => runtime.spawn(work(order)),
        })?
    })
}

/// With the receive buffer that loopgroup's servers ask for.
fn bind_udp() -> io::Result<std::net::UdpSocket> {
    let socket = std::net::UdpSocket::bind(server::ADDRESS)?;
    socket2::SockRef::from(&socket).set_recv_buffer_size(2 << 20)?;
    socket.set_nonblocking(true)?;
    server::announce(socket.local_addr()?);
    Ok(socket)
}

async fn datagrams() -> io::Result<()> {
    let (socket, mut buf) = (
        tokio::net::UdpSocket::from_std(bind_udp()?)?,
        vec![0; 65_535],
    );
    loop {
        let (len, sender) = socket.recv_from(&mut buf).await?;
        socket.send_to(&buf[..len], sender).await?;
    }
}

/// A floor, with no runtime: one blocking `recvmmsg` and one `sendmmsg`, which sends from the buffers that have received.
fn batches() -> io::Result<()> {
    use nix::sys::socket::{MsgFlags, MultiHeaders, SockaddrIn, recvmmsg, sendmmsg};
    use std::os::fd::AsRawFd;

    let socket = bind_udp()?;
    socket.set_nonblocking(false)?;
    let (fd, mut buffers) = (socket.as_raw_fd(), vec![[0; 2048]; 32]);
    let [mut incoming, mut outgoing] =
        [(); 2].map(|()| MultiHeaders::<SockaddrIn>::preallocate(32, None));
    loop {
        let mut slots = Vec::from_iter(buffers.iter_mut().map(|it| [io::IoSliceMut::new(it)]));
        let received = recvmmsg(
            fd,
            &mut incoming,
            &mut slots,
            MsgFlags::MSG_WAITFORONE,
            None,
        )?;
        let (lens, peers): (Vec<_>, Vec<_>) = received.map(|it| (it.bytes, it.address)).unzip();
        let replies = Vec::from_iter(
            buffers
                .iter()
                .zip(lens)
                .map(|(it, len)| [io::IoSlice::new(&it[..len])]),
        );
        sendmmsg(fd, &mut outgoing, &replies, peers, [], MsgFlags::empty())?;
    }
}

async fn quic() -> io::Result<()> {
    let runtime = std::sync::Arc::new(quinn::TokioRuntime);
    let endpoint =
        quinn::Endpoint::new(Default::default(), Some(web::quic()?), bind_udp()?, runtime)?;
    while let Some(incoming) = endpoint.accept().await {
        tokio::spawn(async move {
            let connection = incoming.await?;
            while let Ok((mut send, mut receive)) = connection.accept_bi().await {
                tokio::spawn(async move { web::answer(&mut send, &mut receive).await });
            }
            io::Result::Ok(())
        });
    }
    Ok(())
}

async fn work(order: Order) -> io::Result<()> {
    let (app, tls) = (web::app(), TlsAcceptor::from(web::tls()?));
    let mut builder = auto::Builder::new(TokioExecutor::new());
    builder.http1().pipeline_flush(order.variant == "flush");
    let builder = &*Box::leak(Box::new(builder));

    let room = broadcast::Sender::new(1024);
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
            (Job::WebSocket, false) if order.variant == "fast" => tokio::spawn(fast(stream)),
            (Job::WebSocket, false) => tokio::spawn(echo(stream)),
            (Job::WebSocket, true) => {
                tokio::spawn(async move { echo(tls.accept(stream).await?).await })
            }
            (Job::Room, false) => tokio::spawn(member(stream, room.clone())),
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

async fn accept<S: Stream>(stream: S) -> io::Result<WebSocketStream<S>> {
    let config = WebSocketConfig::default().read_buffer_size(4096);
    // Boxed, so that the task has no room for the handshake.
    let accepted = Box::pin(tokio_tungstenite::accept_async_with_config(
        stream,
        Some(config),
    ));
    accepted.await.map_err(io::Error::other)
}

async fn echo(stream: impl Stream) -> io::Result<()> {
    let mut socket = accept(stream).await?;
    while let mut next @ Some(_) = socket.next().await {
        while let Some(message) = next {
            socket
                .feed(message.map_err(io::Error::other)?)
                .await
                .map_err(io::Error::other)?;
            next = socket.next().now_or_never().flatten();
        }
        socket.flush().await.map_err(io::Error::other)?;
    }
    Ok(())
}

async fn member(stream: impl Stream, room: broadcast::Sender<Message>) -> io::Result<()> {
    let (mut socket, mut inbox) = (accept(stream).await?, room.subscribe());
    loop {
        tokio::select! {
            biased;
            first = inbox.recv() => {
                let mut next = Some(first.map_err(io::Error::other)?);
                while let Some(message) = next {
                    socket.feed(message).await.map_err(io::Error::other)?;
                    next = inbox.try_recv().ok();
                }
                socket.flush().await.map_err(io::Error::other)?;
            }
            mut next = socket.next() => {
                next.as_ref().ok_or(io::ErrorKind::UnexpectedEof)?;
                while let Some(message) = next.transpose().map_err(io::Error::other)? {
                    match message.is_empty() {
                        true => socket.send(message).await.map_err(io::Error::other)?,
                        false => drop(room.send(message)),
                    }
                    next = socket.next().now_or_never().flatten();
                }
            }
        }
    }
}

async fn fast(stream: impl Stream) -> io::Result<()> {
    let service = service_fn(async |mut request| {
        let (response, upgrade) = upgrade::upgrade(&mut request)?;
        tokio::spawn(async {
            let mut socket = FragmentCollector::new(upgrade.await?);
            loop {
                match socket.read_frame().await? {
                    frame if frame.opcode == OpCode::Close => {
                        return Ok::<_, fastwebsockets::WebSocketError>(());
                    }
                    frame => socket.write_frame(frame).await?,
                }
            }
        });
        Ok::<_, fastwebsockets::WebSocketError>(response)
    });
    let served = http1::Builder::new().serve_connection(TokioIo::new(stream), service);
    served.with_upgrades().await.map_err(io::Error::other)
}
