//! Passing one request upstream, over a pooled HTTP/1.1 connection. Upgrades are not passed on.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Empty};
use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::header::{CONNECTION, COOKIE, HOST, HeaderMap, HeaderValue};
use hyper::{Request, Response, StatusCode, Uri, Version};
use loopgroup::interop::hyper1::Io;
use loopgroup::net::{ChannelInfo, TcpChannel};
use loopgroup::task::{JoinHandle, spawn_local};
use loopgroup::{Pool, Reusable, time};

/// How long an upstream that refuses connections, as it does while it restarts, is tried again.
const RESTART_TIME: Duration = Duration::from_secs(5);
const RETRY_PAUSE: Duration = Duration::from_millis(25);
/// Headers that concern one connection, and not the message.
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

type Body = Either<Incoming, Empty<Bytes>>;

pub(crate) struct Upstream {
    requests: SendRequest<Body>,
    connection: JoinHandle<hyper::Result<()>>,
}

impl Reusable for Upstream {
    /// hyper ends an idle connection that the server closes, or sends anything on.
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.connection).poll(cx).map(drop)
    }
}

pub(crate) fn new_pool() -> Pool<String, Upstream> {
    let connect = async |addr: String| {
        let handshake = http1::handshake(Io::new(TcpChannel::connect(addr).await?));
        let (requests, connection) = handshake.await.map_err(io::Error::other)?;
        let connection = spawn_local(connection);
        Ok(Upstream {
            requests,
            connection,
        })
    };
    Pool::builder(connect)
        .max_connections(512)
        .max_waiters(4096)
        .acquire_timeout(Duration::from_secs(10))
        .build()
}

pub(crate) async fn forward(
    request: Request<Incoming>,
    pool: Rc<Pool<String, Upstream>>,
    upstream: String,
) -> Result<Response<Body>, Infallible> {
    let sent = async { send(for_upstream(request, &upstream)?, &pool, &upstream).await };
    let mut response = match sent.await {
        Ok(response) => response.map(Either::Left),
        Err(error) => {
            eprintln!("{upstream}: {error}");
            let mut response = Response::new(Either::Right(Empty::new()));
            *response.status_mut() = match error.kind() {
                ErrorKind::ResourceBusy => StatusCode::SERVICE_UNAVAILABLE,
                ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
                _ => StatusCode::BAD_GATEWAY,
            };
            response
        }
    };
    *response.version_mut() = Version::HTTP_11;
    strip_hop_by_hop(response.headers_mut());
    Ok(response)
}

/// Tries again where that is safe: if the request has not left, or if it may be repeated and has
/// no body that is used up.
async fn send(
    mut request: Request<Body>,
    pool: &Pool<String, Upstream>,
    upstream: &str,
) -> io::Result<Response<Incoming>> {
    let give_up_at = time::now() + RESTART_TIME;
    loop {
        let may_retry = time::now() < give_up_at;
        let mut lease = match pool.acquire(upstream).await {
            Err(error) if error.kind() == ErrorKind::ConnectionRefused && may_retry => {
                time::sleep(RETRY_PAUSE).await;
                continue;
            }
            lease => lease?,
        };
        let (head, body) = request.into_parts();
        let spare = (head.method.is_idempotent() && body.is_end_stream())
            .then(|| Request::from_parts(head.clone(), Either::Right(Empty::new())));
        match (lease
            .requests
            .try_send_request(Request::from_parts(head, body)))
        .await
        {
            Ok(response) => {
                // hyper is ready again once the response's body has been read to its end.
                spawn_local(async move { lease.requests.ready().await.map(|()| lease.release()) });
                return Ok(response);
            }
            Err(mut error) => match error.take_message().or(spare) {
                Some(again) if may_retry => request = again,
                _ => return Err(io::Error::other(error.into_error())),
            },
        }
        if !lease.is_reused() {
            time::sleep(RETRY_PAUSE).await;
        }
    }
}

/// The request as HTTP/1.1, with the client's address in `X-Forwarded-For`.
fn for_upstream(request: Request<Incoming>, upstream: &str) -> io::Result<Request<Body>> {
    let value = |bytes: &[u8]| HeaderValue::from_bytes(bytes).map_err(io::Error::other);
    let (mut head, body) = request.into_parts();
    strip_hop_by_hop(&mut head.headers);
    if head.uri.authority().is_some() || !head.headers.contains_key(HOST) {
        let host = head.uri.authority().map_or(upstream, |it| it.as_str());
        head.headers.insert(HOST, value(host.as_bytes())?);
    }
    // HTTP/2 may have split them.
    let cookies: Vec<_> = head
        .headers
        .get_all(COOKIE)
        .iter()
        .map(|it| it.as_bytes())
        .collect();
    if cookies.len() > 1 {
        head.headers
            .insert(COOKIE, value(&cookies.join(&b"; "[..]))?);
    }
    if let Some(client) = head.extensions.get().and_then(ChannelInfo::peer_addr) {
        let client = client.ip().to_canonical().to_string();
        head.headers
            .insert("x-forwarded-for", value(client.as_bytes())?);
    }
    if body.size_hint().exact().is_none() {
        // Otherwise hyper would send a GET without its body.
        head.headers.insert("transfer-encoding", value(b"chunked")?);
    }
    head.uri = head
        .uri
        .path_and_query()
        .cloned()
        .map_or_else(Uri::default, Uri::from);
    head.version = Version::HTTP_11;
    Ok(Request::from_parts(head, Either::Left(body)))
}

fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let lists: Vec<_> = headers.get_all(CONNECTION).iter().cloned().collect();
    let named = lists
        .iter()
        .flat_map(|list| list.to_str().unwrap_or("").split(','));
    for name in named.chain(HOP_BY_HOP) {
        headers.remove(name.trim());
    }
}
