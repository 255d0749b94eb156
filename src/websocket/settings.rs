//! The settings of either side.

use std::sync::Arc;
use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

/// The settings for WebSockets, and the calls that open one: [`accept`](Self::accept) and
/// [`read_request`](Self::read_request) on a server, and [`connect`](Self::connect) on a client. With the
/// `hyper` feature, `upgrade` opens one from an HTTP route.
///
/// Clones are cheap, so make one and move it into the child handler.
#[derive(Clone, Debug)]
#[must_use = "settings do nothing until they open a WebSocket"]
pub struct WebSocket(pub(super) Arc<WebSocketSettings>);

#[derive(Clone, Debug)]
pub(super) struct WebSocketSettings {
    pub(super) max_message_size: u32,
    /// Half the ping interval, which is how often a silent peer is looked at. Zero stands for no pings.
    pub(super) tick_millis: u32,
    pub(super) handshake_timeout: Duration,
    pub(super) deflate: bool,
    pub(super) protocols: Vec<String>,
    pub(super) headers: HeaderMap,
}

impl WebSocket {
    /// The defaults: messages of up to 16 MiB, a ping after 30 s of silence, and no compression.
    pub fn new() -> Self {
        Self(Arc::new(WebSocketSettings {
            max_message_size: 16 << 20,
            tick_millis: 15_000,
            handshake_timeout: Duration::from_secs(30),
            deflate: false,
            protocols: Vec::new(),
            headers: HeaderMap::new(),
        }))
    }

    /// The largest message that is received, also after inflating. The default is 16 MiB. A larger one
    /// closes the channel with 1009 as soon as that is certain. Memory is taken only for bytes that have
    /// arrived. An empty fragment counts as 64 bytes, so that a message cannot go on for ever.
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is 4 GiB or more.
    #[track_caller]
    pub fn max_message_size(mut self, bytes: usize) -> Self {
        let Ok(limit) = u32::try_from(bytes) else {
            panic!("max_message_size is {bytes}: it must be under 4 GiB")
        };
        Arc::make_mut(&mut self.0).max_message_size = limit;
        self
    }

    /// Pings a peer that has sent nothing for up to `interval`. If it then sends nothing for as long again
    /// after the ping has reached it, the channel is reset with a `TimedOut` error. The default is 30 s, and
    /// `None` turns this off.
    ///
    /// Time does not count while handlers wait or reading is paused, unless
    /// [`closing`](crate::pipeline::Context::closing) has been awaited. Pings and their answers are activity
    /// to the pipeline's [idle timeout](crate::pipeline::Pipeline::idle_timeout).
    ///
    /// A ping may be stuck behind other output. So a client that pings, on a channel with no
    /// [stall timeout](crate::pipeline::Pipeline::write_stall_timeout), gives it one of 60 s.
    ///
    /// # Panics
    ///
    /// Panics if `interval` is under 2 ms.
    #[track_caller]
    pub fn ping_interval(mut self, interval: impl Into<Option<Duration>>) -> Self {
        let millis = interval.into().map(|interval| interval.as_millis() / 2);
        assert!(millis != Some(0), "a ping interval must be at least 2ms");
        Arc::make_mut(&mut self.0).tick_millis =
            millis.and_then(|it| it.try_into().ok()).unwrap_or(0);
        self
    }

    /// How long the peer has for its part of the handshake, which may be up to 32 KiB with 100 headers.
    /// The default is 30 s.
    pub fn handshake_timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.0).handshake_timeout = timeout;
        self
    }

    /// Whether to offer or accept permessage-deflate (RFC 7692). By default it is off.
    ///
    /// Each message is compressed by itself, with no context takeover. So the connections of a loop share one
    /// compressor, an idle one holds nothing, and a broadcast is compressed once. A message of under 128 bytes,
    /// or one that would not shrink, is sent as it is.
    pub fn deflate(mut self, deflate: bool) -> Self {
        Arc::make_mut(&mut self.0).deflate = deflate;
        self
    }

    /// The subprotocols that this side speaks, most preferred first. A server chooses the first that its
    /// client offers, or none. A client offers them all, and finds the server's choice in its response.
    ///
    /// # Panics
    ///
    /// Panics if a name is not an HTTP token.
    #[track_caller]
    pub fn protocols(mut self, names: impl IntoIterator<Item: AsRef<str>>) -> Self {
        let names = Vec::from_iter(names.into_iter().map(|name| name.as_ref().to_owned()));
        // A header's name is a token too.
        if let Some(name) = names.iter().find(|it| HeaderName::try_from(*it).is_err()) {
            panic!("{name:?} cannot be the name of a subprotocol");
        }
        Arc::make_mut(&mut self.0).protocols = names;
        self
    }

    /// Adds a header to a client's request or a server's acceptance, such as `Authorization` or `Set-Cookie`.
    pub fn header(mut self, name: HeaderName, value: HeaderValue) -> Self {
        Arc::make_mut(&mut self.0).headers.append(name, value);
        self
    }
}

impl Default for WebSocket {
    fn default() -> Self {
        Self::new()
    }
}
