//! Pooled HTTP/1.1 connections to the upstream, and what is tried again when one fails.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::body::{Body as _, Incoming};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response, StatusCode};
use loopgroup::interop::hyper1::Io;
use loopgroup::net::{Channel, ChannelInfo, TcpChannel};
use loopgroup::task::{JoinHandle, spawn_local};
use loopgroup::{Pool, Reusable, time};

use crate::message::Body;

/// How long an upstream that refuses connections, as it does while it restarts, is waited for.
const RESTART_TIME: Duration = Duration::from_secs(5);
const CONNECT_PAUSE: Duration = Duration::from_millis(25);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// The server behind the gateway, as one loop reaches it.
pub(crate) struct Upstream {
    pub(crate) addr: String,
    pool: Pool<String, Connection>,
}

impl Upstream {
    pub(crate) fn new(addr: String) -> Self {
        let pool = Pool::builder(Connection::open)
            .max_connections(512)
            .max_waiters(4096)
            .acquire_timeout(CONNECT_TIMEOUT)
            .build();
        Self { addr, pool }
    }

    /// Gives the response and the channel that it came on, or the status for the client.
    ///
    /// If the connection fails ahead of a response, the request gets one more try, provided that it
    /// had not left, or is idempotent and has no body that is used up (RFC 9110, 9.2.2).
    pub(crate) async fn send(
        &self,
        request: Request<Body>,
    ) -> Result<(Response<Incoming>, ChannelInfo), StatusCode> {
        let mut lease = self.when_up(|| self.pool.acquire(&self.addr)).await?;
        let (head, body) = request.into_parts();
        let spare = (head.method.is_idempotent() && body.is_end_stream())
            .then(|| Request::from_parts(head.clone(), Body::default()));
        let request = Request::from_parts(head, body);
        let response = match lease.requests.try_send_request(request).await {
            Ok(response) => Ok(response),
            Err(mut failure) => match (failure.take_message().or(spare), failure.into_error()) {
                (Some(again), error) if !error.is_parse() => {
                    // The pool's other connections may be just as stale, so this takes a new one.
                    let open = || Connection::open(self.addr.clone());
                    *lease = self.when_up(open).await?;
                    lease.requests.send_request(again).await
                }
                (_, error) => Err(error),
            },
        };
        let response = response.map_err(|error| {
            eprintln!("{}: {error}", self.addr);
            match error.is_user() {
                true => StatusCode::BAD_REQUEST, // The client's body has failed.
                false => StatusCode::BAD_GATEWAY,
            }
        })?;
        let channel = lease.channel.clone();
        // hyper is ready again once the response's body has been read to its end. After an upgrade
        // this fails instead, which frees the connection's place in the pool.
        spawn_local(async move { lease.requests.ready().await.map(|()| lease.release()) });
        Ok((response, channel))
    }

    /// Waits out a restart. A connection that is refused has carried no request.
    async fn when_up<T, F>(&self, connect: impl Fn() -> F) -> Result<T, StatusCode>
    where
        F: Future<Output = io::Result<T>>,
    {
        let give_up_at = time::now() + RESTART_TIME;
        let error = loop {
            match connect().await {
                Ok(connection) => return Ok(connection),
                Err(error) if error.kind() != ErrorKind::ConnectionRefused => break error,
                Err(error) if time::now() >= give_up_at => break error,
                Err(_) => time::sleep(CONNECT_PAUSE).await,
            }
        };
        eprintln!("{}: {error}", self.addr);
        Err(match error.kind() {
            ErrorKind::ResourceBusy => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::TimedOut => StatusCode::GATEWAY_TIMEOUT,
            _ => StatusCode::BAD_GATEWAY,
        })
    }
}

struct Connection {
    requests: SendRequest<Body>,
    task: JoinHandle<hyper::Result<()>>,
    channel: ChannelInfo,
}

impl Connection {
    async fn open(addr: String) -> io::Result<Self> {
        let stream = time::timeout(CONNECT_TIMEOUT, TcpChannel::connect(addr)).await??;
        let channel = stream.info().clone();
        let handshake = http1::handshake(Io::new(stream));
        let (requests, connection) = handshake.await.map_err(io::Error::other)?;
        Ok(Self {
            requests,
            task: spawn_local(connection.with_upgrades()),
            channel,
        })
    }
}

impl Reusable for Connection {
    /// hyper ends an idle connection that the server closes, or sends anything on.
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.task).poll(cx).map(drop)
    }
}
