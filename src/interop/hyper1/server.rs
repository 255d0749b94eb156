//! Serving HTTP on a channel: the call and its settings.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};
use hyper::server::conn::{http1, http2};

use super::activity::LONGEST_HEADER_TIMEOUT;
use super::connection::{HttpConnection, Settings};
use super::{Executor, HttpService, Timer};
use crate::net::{Channel, checked_stall_timeout};

const DEFAULT_HEADER_TIMEOUT: Duration = Duration::from_secs(30);

/// Serves HTTP/1 or HTTP/2, whichever the client speaks, until the connection ends.
///
/// `service` is a hyper or a tower service, such as an axum `Router`. `channel` is a TCP or Unix
/// channel, or TLS over one. [`Http`] does the same with other settings.
///
/// - **The peer.** Each request has the channel's [`ChannelInfo`](crate::net::ChannelInfo) among
///   its extensions.
/// - **Slow clients** get 30 s for each request head: see [`Http::header_timeout`]. One that takes
///   nothing of a response for 60 s is reset. [`Http::body_timeout`] limits request bodies.
/// - **Shutdown.** Once [`shutting_down`](crate::shutting_down) resolves, requests in progress are
///   answered and the connection closes. One with none in progress closes at once, though an
///   HTTP/2 client gets half a second to acknowledge that. Await this in the child handler, where
///   it and the service, over either version, also hear of a server's own drain. A task that the service
///   spawns does not, nor does a stream under hyper's own builder: call `shutting_down()` in the
///   handler, and move the future there.
/// - **Closing** waits until the peer has received the last response, as in every
///   [ending](crate::net#how-a-connection-ends). A response whose body fails is followed by a reset.
/// - **Upgrades.** Await `hyper::upgrade::on` in a task of its own. This call returns only when the
///   upgraded stream has been dropped, so the connection still counts towards the server's limit
///   and is waited for in a drain. Closing it on shutdown is up to that task. If a server's drain
///   times out, the socket is closed and that task's reads and writes fail with `ConnectionAborted`.
/// - **A half-close** counts as leaving, and requests in progress are dropped. HTTP/1 answers them
///   if it is given `half_close(true)` through [`Http::http1`], and a handler then runs on after its
///   client has gone. HTTP/2 has no such setting. HTTP/1 hears of the client's leaving
///   only once the input before that has been read, such as a body that the service has not taken.
/// - **A TLS client** that leaves without a close_notify alert is treated as one that sent it,
///   since HTTP itself shows whether a request is whole. An upgraded stream reports the error.
/// - **A panic** in the service ends an HTTP/1 connection, or resets one HTTP/2 stream. Either is logged
///   with the peer's address.
/// - **HTTP/2 without TLS** needs prior knowledge. `Upgrade: h2c` is answered in HTTP/1.
///
/// ```
/// use axum::{Extension, Router, routing::get};
/// use loopgroup::interop::hyper1;
/// use loopgroup::net::{ChannelInfo, TcpChannel};
///
/// async fn whoami(Extension(channel): Extension<ChannelInfo>) -> String {
///     format!("you are {:?}", channel.peer_addr())
/// }
///
/// # let group = loopgroup::EventLoopGroup::new(1)?;
/// let app = Router::new().route("/", get(whoami));
/// let bootstrap = loopgroup::ServerBootstrap::new(&group, &group)
///     .child_handler(async |channel: TcpChannel| hyper1::serve(channel, app).await);
/// # std::io::Result::Ok(())
/// ```
///
/// # Errors
///
/// Fails with `TimedOut` at a timeout, though over HTTP/2 the header timeout is an orderly close. It fails
/// with `InvalidData` for what is not HTTP,
/// `ConnectionAborted` if the client leaves in mid-request, and as the channel does. Over HTTP/1,
/// an error from the service ends the connection and is returned; over HTTP/2 it resets one stream.
///
/// # Panics
///
/// The future panics if it is polled on a thread that runs no loop.
///
/// # Cancel safety
///
/// Dropping the future closes the connection, with a reset if a request is in progress. An upgraded
/// connection stays open.
pub fn serve<C, S, Kind>(channel: C, service: S) -> impl Future<Output = io::Result<()>>
where
    C: AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
    S: HttpService<Kind>,
{
    static DEFAULT: LazyLock<Http> = LazyLock::new(Http::new);
    DEFAULT.serve(channel, service)
}

/// Settings for [`serve`]. Clones are cheap, so make one and move it into the child handler.
///
/// ```
/// use loopgroup::interop::hyper1::Http;
/// use loopgroup::net::TcpChannel;
/// use std::time::Duration;
///
/// # let (group, app) = (loopgroup::EventLoopGroup::new(1)?, axum::Router::new());
/// let http = Http::new()
///     .header_timeout(Duration::from_secs(5))
///     .http2(|hyper| hyper.max_concurrent_streams(50));
/// let bootstrap = loopgroup::ServerBootstrap::new(&group, &group)
///     .child_handler(async move |channel: TcpChannel| http.serve(channel, app).await);
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug)]
#[must_use = "settings do nothing until they serve"]
pub struct Http(Arc<Settings>);

impl Http {
    /// hyper's defaults, with a header timeout of 30 s.
    pub fn new() -> Self {
        let mut settings = Settings {
            header_timeout: DEFAULT_HEADER_TIMEOUT,
            body_timeout: None,
            write_stall_timeout: None,
            max_age: None,
            channel_info: true,
            http1: http1::Builder::new(),
            http2: http2::Builder::new(Executor::for_streams()),
        };
        settings.http2.timer(Timer::new());
        Self(Arc::new(settings)).header_timeout(DEFAULT_HEADER_TIMEOUT)
    }

    /// How long a client with no request in progress has to deliver the whole head of its next.
    ///
    /// The time runs from the call to `serve`, and again from the end of each response, so it also
    /// closes idle keep-alive connections. HTTP/2 clients are sent a GOAWAY first. It does not
    /// limit bodies in either direction, upgraded connections or tunnels. It starts again if the
    /// client is still taking a response from the system's queue. `Duration::MAX` turns it off.
    pub fn header_timeout(mut self, timeout: Duration) -> Self {
        let settings = Arc::make_mut(&mut self.0);
        settings.header_timeout = timeout;
        settings
            .http1
            .header_read_timeout(timeout.min(LONGEST_HEADER_TIMEOUT));
        self
    }

    /// Resets a connection whose client sends nothing of a request's body for `timeout`, though it
    /// could. There is none by default. A stall can take up to twice as long to notice.
    ///
    /// A service that is slow to take the body is not the client's fault. Over HTTP/2 the connection
    /// first takes no new requests and finishes those that have not stalled. There a tunnel or a
    /// stream of gRPC messages is a body too, and over HTTP/1 an upgraded connection is not.
    ///
    /// # Panics
    ///
    /// Panics if `timeout` is zero.
    #[track_caller]
    pub fn body_timeout(mut self, timeout: Duration) -> Self {
        assert!(
            !timeout.is_zero(),
            "an HTTP timeout is zero: it must be at least 1ns"
        );
        Arc::make_mut(&mut self.0).body_timeout = Some(timeout);
        self
    }

    /// Sets the connection's [stall timeout](crate::net::ChannelInfo::set_write_stall_timeout), which by
    /// default is its server's 60 s. `Duration::MAX` turns it off.
    ///
    /// It also holds for an HTTP/2 client that reads, but gives a response no window. That is noticed
    /// and dealt with as at the [`body_timeout`](Self::body_timeout).
    ///
    /// # Panics
    ///
    /// Panics if `timeout` is zero.
    #[track_caller]
    pub fn write_stall_timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.0).write_stall_timeout = checked_stall_timeout(Some(timeout));
        self
    }

    /// Sends a client away at `age`, so that it connects anew and may get another loop or server.
    /// There is none by default. Each goes up to a tenth early, so that a crowd does not come back at once.
    ///
    /// Requests in progress are answered, and an HTTP/2 client is sent a GOAWAY. An HTTP/1 client
    /// may have a request on its way, so it is told `Connection: close` in its next response, and
    /// until then is left to the header timeout. An upgraded connection has no age.
    pub fn max_age(mut self, age: Duration) -> Self {
        Arc::make_mut(&mut self.0).max_age = Some(age);
        self
    }

    /// Whether each request gets the [`ChannelInfo`](crate::net::ChannelInfo) as an extension. By
    /// default it does, which costs three small allocations if it gets no other extension.
    pub fn channel_info(mut self, attach: bool) -> Self {
        Arc::make_mut(&mut self.0).channel_info = attach;
        self
    }

    /// Changes hyper's settings for HTTP/1. Its timer is always the loop's.
    pub fn http1(
        mut self,
        change: impl FnOnce(&mut http1::Builder) -> &mut http1::Builder,
    ) -> Self {
        change(&mut Arc::make_mut(&mut self.0).http1);
        self
    }

    /// Changes hyper's settings for HTTP/2.
    pub fn http2(
        mut self,
        change: impl FnOnce(&mut http2::Builder<Executor>) -> &mut http2::Builder<Executor>,
    ) -> Self {
        change(&mut Arc::make_mut(&mut self.0).http2);
        self
    }

    /// [`serve`] with these settings, and with the same errors, panics and cancel safety.
    pub fn serve<C, S, Kind>(
        &self,
        channel: C,
        service: S,
    ) -> impl Future<Output = io::Result<()>> + use<C, S, Kind>
    where
        C: AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
        S: HttpService<Kind>,
    {
        let mut settings = self.0.clone();
        if crate::sys::is_simulated() {
            // hyper takes it from the system's clock, and in HTTP/2 even its length then varies.
            let undated = Arc::make_mut(&mut settings);
            undated.http1.auto_date_header(false);
            undated.http2.auto_date_header(false);
        }
        HttpConnection::new(settings, channel.info()).serve(channel, service.into_hyper())
    }
}

impl Default for Http {
    fn default() -> Self {
        Self::new()
    }
}
