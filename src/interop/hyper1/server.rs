//! Serving HTTP on a channel: the call and its settings.

use std::io;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};
use hyper::server::conn::{http1, http2};

use super::connection::Connection;
use super::state::Settings;
use super::{Executor, HttpService, Timer};
use crate::net::{BoxChannel, Channel, checked_stall_timeout};

/// What hyper's own header timeout is set to. Its timer never fires, but only a timeout has it set one.
const UNUSED_TIMEOUT: Duration = Duration::from_nanos(1);

/// Serves HTTP/1 or HTTP/2, whichever the client speaks, until the connection ends.
///
/// `service` is a hyper or a tower service, such as an axum `Router`. `channel` is a TCP or Unix
/// channel, or TLS over one. [`Http`] does the same with other settings.
///
/// - **The peer.** Each request has the channel's [`ChannelInfo`](crate::net::ChannelInfo) among
///   its extensions, and with the `axum` feature a `ConnectInfo<SocketAddr>` too.
/// - **Slow clients** have 30 s for a request's [head](Http::header_timeout), and may be
///   [idle](Http::idle_timeout) for 75 s. One that for 60 s sends nothing of a [body](Http::body_timeout),
///   or takes nothing of a [response](Http::write_stall_timeout), is reset.
/// - **Memory.** An idle HTTP/1 connection holds no buffer. Responses that are ready together leave together.
/// - **Shutdown.** Once [`shutting_down`](crate::shutting_down) resolves, requests in progress are answered,
///   and an HTTP/1 response says `Connection: close`. A client that was active within the last second has the
///   rest of that second for one more request. Other connections close at once, though an HTTP/2 client gets
///   half a second to acknowledge that. Await this in the child handler, where it and the service also hear of
///   a server's own drain. A task that the service spawns does not, nor does a stream under hyper's own
///   builder: call `shutting_down()` in the handler, and move the future there.
/// - **Closing** waits until the peer has received the last response, as in every
///   [ending](crate::net#how-a-connection-ends). A response whose body fails is followed by a reset.
/// - **Upgrades** and WebSockets work over both versions. Await `hyper::upgrade::on` in a task of its own. This call returns only when the
///   upgraded stream has been dropped, so the connection still counts towards the server's limit
///   and is waited for in a drain. Closing it on shutdown is up to that task. If a server's drain
///   times out, the socket is closed and that task's reads and writes fail with `ConnectionAborted`.
/// - **A half-close** counts as leaving, and a request that the service is still working on is dropped. HTTP/1
///   answers it if it is given `half_close(true)` through [`Http::http1`], and a handler then runs on after its
///   client has gone. HTTP/2 has no such setting.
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
/// Fails with `TimedOut` at a timeout, though the idle timeout, and over HTTP/2 the header timeout, are
/// orderly closes. It fails with `InvalidData` for what is not HTTP,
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
    /// The timeouts that [`serve`] describes, and hyper's defaults. HTTP/2 also accepts WebSockets.
    pub fn new() -> Self {
        let mut settings = Settings {
            header_timeout: Duration::from_secs(30),
            idle_timeout: Duration::from_secs(75),
            body_timeout: Duration::from_secs(60),
            write_stall_timeout: None,
            max_age: None,
            channel_info: true,
            half_close: false,
            http1: http1::Builder::new(),
            http2: http2::Builder::new(Executor::for_streams()),
        };
        let http1 = settings.http1.half_close(true);
        http1.header_read_timeout(UNUSED_TIMEOUT);
        settings.http2.timer(Timer::new()).enable_connect_protocol();
        Self(Arc::new(settings))
    }

    /// How long a request's head may take from its first byte. A new connection has as long for that byte.
    /// The default is 30 s, and `None` turns it off. An HTTP/2 client is sent a GOAWAY first.
    pub fn header_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into().unwrap_or(Duration::MAX);
        Arc::make_mut(&mut self.0).header_timeout = timeout;
        self
    }

    /// How long a connection is kept between requests. The default of 75 s outlasts the 60 s of most load
    /// balancers, so that they close first and never send a request into a close. `None` turns it off.
    ///
    /// A client that is still taking a response from the system's queue gets all of it. An HTTP/2 client is
    /// sent a GOAWAY first. It does not limit upgraded connections or tunnels.
    pub fn idle_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into().unwrap_or(Duration::MAX);
        Arc::make_mut(&mut self.0).idle_timeout = timeout;
        self
    }

    /// Resets a connection whose client sends nothing of a request's body for `timeout`, though it could.
    /// The default is 60 s, and `None` turns it off. A service that is slow to take the body is not
    /// the client's fault, and an upgraded connection is no body.
    ///
    /// Over HTTP/2 a stall can take a quarter longer to notice, and the connection first takes no new requests
    /// and finishes those that have not stalled. Once the service has accepted a tunnel or answered a gRPC
    /// call on a connection, its client may be silent on any stream whose response has begun.
    ///
    /// # Panics
    ///
    /// Panics if `timeout` is zero.
    #[track_caller]
    pub fn body_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into().unwrap_or(Duration::MAX);
        assert!(
            !timeout.is_zero(),
            "an HTTP timeout is zero: it must be at least 1ns"
        );
        Arc::make_mut(&mut self.0).body_timeout = timeout;
        self
    }

    /// Sets the connection's [stall timeout](crate::net::ChannelInfo::set_write_stall_timeout), which by
    /// default is its server's 60 s. `None` turns it off.
    ///
    /// It also holds for an HTTP/2 client that reads, but gives a response no window. That is noticed
    /// and dealt with as at the [`body_timeout`](Self::body_timeout).
    ///
    /// # Panics
    ///
    /// Panics if `timeout` is zero.
    #[track_caller]
    pub fn write_stall_timeout(mut self, timeout: impl Into<Option<Duration>>) -> Self {
        let timeout = timeout.into().unwrap_or(Duration::MAX);
        Arc::make_mut(&mut self.0).write_stall_timeout = checked_stall_timeout(Some(timeout));
        self
    }

    /// Sends a client away at `age`, so that it connects anew and may get another loop or server.
    /// There is none by default. Each goes up to a tenth early, so that a crowd does not come back at once.
    ///
    /// Requests in progress are answered, and an HTTP/2 client is sent a GOAWAY. An HTTP/1 client
    /// may have a request on its way, so it is told `Connection: close` in its next response, and
    /// until then is left to the idle timeout. An upgraded connection has no age.
    pub fn max_age(mut self, age: impl Into<Option<Duration>>) -> Self {
        Arc::make_mut(&mut self.0).max_age = age.into();
        self
    }

    /// Whether each request gets the [`ChannelInfo`](crate::net::ChannelInfo) as an extension, and with the `axum`
    /// feature its `ConnectInfo`. By default it does. A service that reads neither can save their allocations.
    pub fn channel_info(mut self, attach: bool) -> Self {
        Arc::make_mut(&mut self.0).channel_info = attach;
        self
    }

    /// Changes hyper's settings for HTTP/1.
    ///
    /// # Panics
    ///
    /// Panics if `change` sets `header_read_timeout`, the only use of hyper's timer. It counts idle time
    /// too, and can throw a response away. Set [`header_timeout`](Self::header_timeout) and
    /// [`idle_timeout`](Self::idle_timeout) instead.
    #[track_caller]
    pub fn http1(
        mut self,
        change: impl FnOnce(&mut http1::Builder) -> &mut http1::Builder,
    ) -> Self {
        let settings = Arc::make_mut(&mut self.0);
        let builder = change(settings.http1.half_close(settings.half_close));
        // The builder has no getters, but a setting has a value if setting it to that changes nothing.
        let before = format!("{builder:?}");
        assert!(
            format!("{:?}", builder.header_read_timeout(UNUSED_TIMEOUT)) == before,
            "hyper's header_read_timeout is not used: set Http::header_timeout and Http::idle_timeout"
        );
        settings.half_close = format!("{:?}", builder.half_close(true)) == before;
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
            // hyper takes the `Date` header from the system's clock, and in HTTP/2 even its length then varies.
            let undated = Arc::make_mut(&mut settings);
            undated.http1.auto_date_header(false);
            undated.http2.auto_date_header(false);
        }
        let mut connection = Connection::new(BoxChannel::new(channel), settings);
        let service = service.into_hyper();
        async move { connection.serve(service).await }
    }
}

impl Default for Http {
    fn default() -> Self {
        Self::new()
    }
}
