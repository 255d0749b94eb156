//! An axum application on one QUIC connection, through the h3 crate.

use std::io;
use std::pin::pin;
use std::time::Duration;

use axum::body::Body;
use axum::http::Response;
use axum::{BoxError, Router};
use bytes::{Buf, Bytes};
use futures::stream;
use h3::error::Code;
use h3::server::{RequestResolver, RequestStream};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use loopgroup::interop::quinn011::QuicChannel;
use loopgroup::net::Channel;
use loopgroup::task::JoinSet;
use loopgroup::time::timeout;
use tower::ServiceExt;

const LONGEST_HEAD: u64 = 64 * 1024;
const GOAWAY_TIMEOUT: Duration = Duration::from_secs(3);
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a body may stall, either way.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) async fn http3(channel: QuicChannel, app: Router) -> io::Result<()> {
    let quic = h3_quinn::Connection::new((*channel).clone());
    let built = h3::server::builder()
        .max_field_section_size(LONGEST_HEAD)
        .build(quic)
        .await;
    let mut connection = built.map_err(io::Error::other)?;
    let (mut requests, mut shutting_down) = (JoinSet::new(), loopgroup::shutting_down());
    while let Some(Ok(Some(request))) = shutting_down.race(connection.accept()).await {
        while requests.try_join_next().is_some() {}
        requests.spawn_local(answer(request, app.clone(), channel.clone()));
    }
    while requests.try_join_next().is_some() {}
    let (was_idle, heard) = (requests.is_empty(), channel.stats().udp_rx.datagrams);
    // GOAWAY names the first request that will not be served, so the client knows which to send elsewhere.
    // It fails if the client has closed the connection.
    let _ = connection.shutdown(1).await;
    while requests.join_next().await.is_some() {}
    // h3 closes the connection when it is dropped, whatever is still on its way.
    let no_error = Code::H3_NO_ERROR
        .value()
        .try_into()
        .map_err(io::Error::other)?;
    let mut finish = pin!(channel.finish(no_error, b""));
    match timeout(GOAWAY_TIMEOUT, &mut finish).await {
        Ok(finished) => finished,
        // Idle clients often leave without a word, and must not hold up a drain.
        Err(_) if was_idle && channel.stats().udp_rx.datagrams == heard => Ok(()),
        Err(_) => finish.await,
    }
}

async fn answer(
    request: RequestResolver<h3_quinn::Connection, Bytes>,
    app: Router,
    channel: QuicChannel,
) -> Result<(), BoxError> {
    let (mut request, stream) = timeout(HEAD_TIMEOUT, request.resolve_request()).await??;
    let (send, receive) = stream.split();
    let mut reply = Reply {
        send,
        is_whole: false,
    };
    request.extensions_mut().insert(channel.info().clone());
    let (head, mut body) = app
        .oneshot(request.map(|()| body_of(receive)))
        .await?
        .into_parts();

    let send = &mut reply.send;
    timeout(
        BODY_TIMEOUT,
        send.send_response(Response::from_parts(head, ())),
    )
    .await??;
    while let Some(frame) = body.frame().await {
        match frame?.into_data().map_err(Frame::into_trailers) {
            Ok(data) => timeout(BODY_TIMEOUT, send.send_data(data)).await??,
            Err(Ok(trailers)) => timeout(BODY_TIMEOUT, send.send_trailers(trailers)).await??,
            Err(Err(_of_another_kind)) => {}
        }
    }
    timeout(BODY_TIMEOUT, send.finish()).await??;
    reply.is_whole = true;
    Ok(())
}

fn body_of(receive: RequestStream<h3_quinn::RecvStream, Bytes>) -> Body {
    Body::new(StreamBody::new(stream::try_unfold(
        Some(receive),
        async |receive| {
            let Some(mut receive) = receive else {
                return Ok::<_, BoxError>(None);
            };
            let data = timeout(BODY_TIMEOUT, receive.recv_data()).await??;
            if let Some(data) = data.map(|mut data| data.copy_to_bytes(data.remaining())) {
                return Ok(Some((Frame::data(data), Some(receive))));
            }
            let trailers = timeout(BODY_TIMEOUT, receive.recv_trailers()).await??;
            Ok(trailers.map(|trailers| (Frame::trailers(trailers), None)))
        },
    )))
}

/// quinn finishes a stream that is dropped, so a response that an error or a panic has cut would look whole.
struct Reply {
    send: RequestStream<h3_quinn::SendStream<Bytes>, Bytes>,
    is_whole: bool,
}

impl Drop for Reply {
    fn drop(&mut self) {
        if !self.is_whole {
            self.send.stop_stream(Code::H3_INTERNAL_ERROR);
        }
    }
}
