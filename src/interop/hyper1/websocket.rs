//! A WebSocket that begins as an upgrade from an HTTP route.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};

use hyper::rt::Executor as _;
use hyper::upgrade::{OnUpgrade, Upgraded};
use hyper::{Request, Response, StatusCode};

use super::transport::Transport;
use super::{Executor, Io};
use crate::bootstrap::spawn_upgraded;
use crate::event_loop::EventLoop;
use crate::net::{BoxChannel, Channel, ChannelInfo, WithInfo};
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;
use crate::websocket::{WebSocket, WebSocketPipeline, refusing};

type Serving = Pin<Box<dyn Future<Output = io::Result<()>>>>;

impl WebSocket {
    /// Answers a request for a WebSocket in a hyper service or an axum route, over HTTP/1.1 or HTTP/2. Return the
    /// response, and `handler` is then called with the pipeline. Needs the `hyper` feature too.
    ///
    /// ```
    /// use axum::{Router, extract::Request, routing::any};
    /// use loopgroup::websocket::WebSocket;
    ///
    /// let echo = async |request: Request| {
    ///     WebSocket::new().upgrade(request, async |pipeline| {
    ///         pipeline.run(async |message, ctx| ctx.write(message).await).await
    ///     })
    /// };
    /// // HTTP/2 asks with CONNECT, so the route takes any method.
    /// let app: Router = Router::new().route("/ws", any(echo));
    /// ```
    ///
    /// The response is a 426 or a 400 if the request is not a valid one for a WebSocket. To refuse it
    /// for your own reasons, do not call this.
    ///
    /// The handler runs in a task of its own on the connection's loop, which a drain tells and waits for, and
    /// its error is logged. Under [`serve`](super::serve), an HTTP/1 connection hands its channel over,
    /// `serve` returns, and nothing of HTTP is kept. The connection still counts towards its server's limits. An HTTP/2 stream is a channel of its own, with the connection's addresses.
    pub fn upgrade<B, H>(&self, mut request: Request<B>, handler: H) -> Response<String>
    where
        H: AsyncFnOnce(WebSocketPipeline<BoxChannel>) -> io::Result<()> + Send + 'static,
    {
        let (response, window_bits) = match self.acceptance(&request) {
            Ok(acceptance) => acceptance,
            Err(refusal) => return refusing(refusal),
        };
        let Some(upgrade) = request.extensions_mut().remove() else {
            let problem = "its connection cannot be upgraded";
            return refusing((StatusCode::INTERNAL_SERVER_ERROR, problem));
        };
        let (settings, info) = (self.clone(), request.extensions_mut().remove());
        let start = move |channel, unread: &[u8]| -> Serving {
            let pipeline = settings.open_accepted(channel, unread, window_bits);
            Box::pin(handler(pipeline))
        };
        let mut response = response.map(|()| String::new());
        let starter = UpgradeStart(Some((upgrade, info, Box::new(start))));
        let extension = Arc::new(Mutex::new(starter));
        response.extensions_mut().insert(extension);
        response
    }
}

type Start = Box<dyn FnOnce(BoxChannel, &[u8]) -> Serving + Send>;

/// It travels in the response. hyper drops that on the connection's loop, wherever the route has run, and
/// the drop starts the handler's task.
struct UpgradeStart(Option<(OnUpgrade, Option<ChannelInfo>, Start)>);

impl Drop for UpgradeStart {
    fn drop(&mut self) {
        let Some((upgrade, info, start)) = self.0.take() else {
            return;
        };
        if EventLoop::current().is_none() {
            return log!(
                error,
                "a WebSocket is dropped, since its HTTP connection is not served on a loop"
            );
        }
        Executor::for_streams().execute(async move {
            if let Ok(upgraded) = upgrade.await
                && let Ok((channel, unread)) = take_over(upgraded, info)
            {
                spawn_upgraded(channel.info().clone(), start(channel, &unread));
            }
        });
    }
}

/// Gives the channel, and what has been read from it behind the request.
fn take_over(
    upgraded: Upgraded,
    connection: Option<ChannelInfo>,
) -> io::Result<(BoxChannel, Vec<u8>)> {
    match upgraded.downcast::<Transport>() {
        Ok(parts) => {
            let mut buffered = parts.io.0.io();
            let channel = buffered.channel.take();
            let channel = channel.ok_or(io::ErrorKind::ConnectionAborted)?;
            Ok((channel, [&parts.read_buf[..], &buffered.unread].concat()))
        }
        Err(stream) => {
            let connection = connection.as_ref();
            let info = ChannelInfo::new(
                connection.and_then(ChannelInfo::local_addr),
                connection.and_then(ChannelInfo::peer_addr),
            )?;
            let stream = WithInfo::new(Io::new(stream), info.clone());
            info.set_write_stall_timeout(
                connection.map_or(Some(DEFAULT_STALL_TIMEOUT), ChannelInfo::stall_timeout),
            );
            Ok((BoxChannel::new(stream), Vec::new()))
        }
    }
}
