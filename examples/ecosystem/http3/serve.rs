//! An axum application on one QUIC connection, through the h3 crate.

use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::{Response, header::CONTENT_LENGTH};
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
use loopgroup::time::{self, timeout};
use tower::ServiceExt;

const LONGEST_HEAD: u64 = 64 * 1024;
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
    if requests.is_empty() {
        // Idle clients often leave without a word, and GOAWAY would wait for them. This closes their connections.
        channel.flush().await?;
    }
    // Requests may be on their way.
    let last_call = time::now() + 2 * channel.rtt();
    while let Ok(Ok(Some(request))) = time::timeout_at(last_call, connection.accept()).await {
        requests.spawn_local(answer(request, app.clone(), channel.clone()));
    }
    // GOAWAY names the first request that will not be served. It fails if the client has closed the connection.
    let _ = connection.shutdown(1).await;
    let reject_later_ones = async {
        while let Ok((mut send, _)) = channel.accept_bi().await {
            let _ = send.reset(in_quic(Code::H3_REQUEST_REJECTED));
        }
    };
    let finish = async {
        while requests.join_next().await.is_some() {}
        // h3 would close the connection when it is dropped, whatever is still on its way.
        channel.finish(in_quic(Code::H3_NO_ERROR), b"").await
    };
    futures::join!(finish, reject_later_ones).0
}

fn in_quic(code: Code) -> quinn::VarInt {
    code.value().try_into().expect("HTTP/3's codes are small")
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
    let length = request
        .headers()
        .get(CONTENT_LENGTH)
        .map(|it| Ok::<u64, BoxError>(it.to_str()?.parse()?));
    let length = length.transpose()?;
    let (head, mut body) = app
        .oneshot(request.map(|()| body_of(receive, length)))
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

/// h3 does not hold a body to its `Content-Length`, so an upload that was cut would look whole.
fn body_of(receive: RequestStream<h3_quinn::RecvStream, Bytes>, length: Option<u64>) -> Body {
    const WRONG_LENGTH: &str = "the body does not have its Content-Length";
    let frames = stream::try_unfold(Some((receive, length)), async |state| {
        let Some((mut receive, left)) = state else {
            return Ok::<_, BoxError>(None);
        };
        // h3 gives `None` for an empty frame too.
        for _ in 0..8 {
            let data = timeout(BODY_TIMEOUT, receive.recv_data()).await??;
            if let Some(data) = data.map(|mut data| data.copy_to_bytes(data.remaining())) {
                let left = left
                    .map(|left| left.checked_sub(data.len() as u64).ok_or(WRONG_LENGTH))
                    .transpose()?;
                return Ok(Some((Frame::data(data), Some((receive, left)))));
            }
        }
        if left.is_some_and(|left| left > 0) {
            return Err(WRONG_LENGTH.into());
        }
        let trailers = timeout(BODY_TIMEOUT, receive.recv_trailers()).await??;
        Ok(trailers.map(|trailers| (Frame::trailers(trailers), None)))
    });
    Body::new(StreamBody::new(frames))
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
