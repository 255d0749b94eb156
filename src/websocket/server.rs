//! The server's side of the opening handshake.
//!
//! Its futures are boxed, so that the task of an open WebSocket keeps no room for its handshake.

use std::io;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_io::{AsyncRead, AsyncWrite};
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode, Version, header};

use super::deflate::{DeflateParams, EXTENSION, FULL_WINDOW};
use super::frames::FrameCodec;
use super::handshake::{self, add_upgrade, encode_head, head_len, items, send, value};
use super::settings::WebSocket;
use super::transport::{WebSocketPipeline, open};
use crate::io_error::{BoxError, invalid, invalid_data};
use crate::net::{Channel, Peekable, Resumption, close_gracefully};

/// The status to refuse a request with, and why.
pub(crate) type BadRequest = (StatusCode, &'static str);

impl WebSocket {
    /// Accepts a client's WebSocket, whatever its path and its origin. A browser sends its cookies to any
    /// site's WebSocket, so if you go by those, check the origin through [`read_request`](Self::read_request).
    ///
    /// A WebSocket that has [moved](crate::pipeline::Pipeline::run_movable) here is open already, and this resumes it. So
    /// call this if the channel has a [`moved_state`](crate::net::ChannelInfo::moved_state), however it was opened at first.
    ///
    /// # Errors
    ///
    /// Fails as `read_request` and [`Handshake::accept`] do.
    ///
    /// # Panics
    ///
    /// The future panics if it is polled on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the channel.
    pub fn accept<C>(
        &self,
        channel: C,
    ) -> impl Future<Output = io::Result<WebSocketPipeline<C>>> + use<C>
    where
        C: Channel + AsyncRead + AsyncWrite + Unpin,
    {
        let settings = self.clone();
        Box::pin(async move {
            match moved_window(&channel) {
                Some(window_bits) => Ok(settings.open_accepted(channel, &[], window_bits)),
                None => settings.read_request(channel).await?.accept().await,
            }
        })
    }

    /// Reads a client's HTTP request, for you to accept, refuse, or answer with a page.
    ///
    /// ```
    /// use loopgroup::net::TcpChannel;
    /// use loopgroup::websocket::{WebSocket, http::StatusCode};
    ///
    /// async fn serve(channel: TcpChannel, settings: WebSocket) -> std::io::Result<()> {
    ///     let handshake = settings.read_request(channel).await?;
    ///     let origin = handshake.request().headers().get("origin");
    ///     if origin.is_none_or(|origin| origin != "https://example.com") {
    ///         return handshake.refuse(StatusCode::FORBIDDEN).await;
    ///     }
    ///     let path = handshake.request().uri().path().to_owned();
    ///     let pipeline = handshake.accept().await?;
    ///     pipeline.run(async |_, ctx| ctx.write(format!("you are in {path}")).await).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `InvalidData`, after answering 400 or 431, if the request is malformed or too large. Fails
    /// with `TimedOut` at the [handshake timeout](Self::handshake_timeout), and with `ConnectionAborted` if the
    /// client leaves or a shutdown begins. Its panics and cancel safety are those of [`accept`](Self::accept).
    pub fn read_request<C>(
        &self,
        channel: C,
    ) -> impl Future<Output = io::Result<Handshake<C>>> + use<C>
    where
        C: Channel + AsyncRead + AsyncWrite + Unpin,
    {
        let (settings, timeout) = (self.clone(), self.0.handshake_timeout);
        Box::pin(async move {
            if moved_window(&channel).is_some() {
                return Err(invalid(
                    "this WebSocket has moved here and has no request: resume it with `WebSocket::accept`",
                ));
            }
            let mut channel = Peekable::new(channel);
            let len = channel.peek_until(timeout, head_len).await?;
            let mut client = Box::new(WaitingClient {
                channel,
                request: Request::default(),
                head_len: len.unwrap_or(0),
                settings,
            });
            let (status, error) = match len.map(|_| client.parse_request()) {
                Ok(Ok(())) => return Ok(Handshake(client)),
                Ok(Err(error)) => (StatusCode::BAD_REQUEST, error),
                Err(error) => (StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE, error.into()),
            };
            Handshake(client).refuse(status).await?;
            let problem = format!("the client's HTTP request is malformed: {error}");
            Err(invalid_data(problem))
        })
    }

    /// The subprotocol that a server with these settings chooses for a request with these headers.
    pub fn protocol_for(&self, request: &HeaderMap) -> Option<&str> {
        let offered = || items(request, header::SEC_WEBSOCKET_PROTOCOL);
        let mut ours = self.0.protocols.iter().map(String::as_str);
        ours.find(|ours| offered().any(|name| name == *ours))
    }

    /// The response that accepts `request`, and the window bits of the server's compressor.
    pub(crate) fn acceptance<B>(
        &self,
        request: &Request<B>,
    ) -> Result<(Response<()>, u8), BadRequest> {
        let (offered, status) = (request.headers(), StatusCode::UPGRADE_REQUIRED);
        if !asks_for_websocket(request) {
            return Err((status, "it does not ask for a WebSocket"));
        } else if offered.get(header::SEC_WEBSOCKET_VERSION) != Some(&value("13")) {
            return Err((status, "its WebSocket version is not 13"));
        }
        let (mut response, mut headers) = (Response::new(()), self.0.headers.clone());
        // HTTP/2 has no key, and accepts with 200 (RFC 8441).
        if request.version() < Version::HTTP_2 {
            headers.insert(header::SEC_WEBSOCKET_ACCEPT, answer_key(offered)?);
            add_upgrade(&mut headers);
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
        }
        if let Some(protocol) = self.protocol_for(offered) {
            headers.insert(header::SEC_WEBSOCKET_PROTOCOL, value(protocol));
        }
        let mut offers = items(offered, header::SEC_WEBSOCKET_EXTENSIONS);
        let mut window_bits = 0;
        if self.0.deflate
            && let Some(DeflateParams { server_bits, .. }) = offers.find_map(DeflateParams::parse)
        {
            let window = server_bits.map(|bits| format!("; server_max_window_bits={bits}"));
            let answer = format!("{EXTENSION}{}", window.unwrap_or_default());
            headers.insert(header::SEC_WEBSOCKET_EXTENSIONS, value(&answer));
            window_bits = server_bits.unwrap_or(FULL_WINDOW);
        }
        *response.headers_mut() = headers;
        Ok((response, window_bits))
    }

    /// The server's pipeline, once its acceptance has been sent.
    pub(crate) fn open_accepted<C: Channel>(
        &self,
        channel: C,
        unread: &[u8],
        window_bits: u8,
    ) -> WebSocketPipeline<C> {
        let codec = FrameCodec::new(false, self.0.max_message_size, window_bits);
        open(channel, unread, codec, self.0.tick_millis)
    }
}

/// A client whose request has been [read](WebSocket::read_request), and that waits for the answer.
///
/// Dropping it, or the future of one of its answers, drops the channel.
#[derive(Debug)]
#[must_use = "the client waits for an answer"]
pub struct Handshake<C>(Box<WaitingClient<C>>);

#[derive(Debug)]
struct WaitingClient<C> {
    /// Its unread bytes are the request's head, and then any frames that came behind that.
    channel: Peekable<C>,
    request: Request<()>,
    head_len: usize,
    settings: WebSocket,
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> Handshake<C> {
    /// The request, with its path and its headers.
    pub fn request(&self) -> &Request<()> {
        &self.0.request
    }

    /// Whether the request asks for a WebSocket, and not for a page.
    pub fn is_upgrade(&self) -> bool {
        asks_for_websocket(self.request())
    }

    /// Replaces the settings that read the request, for a client that is to get its own subprotocol,
    /// headers or limits. The limits do not move with the client at a restart, so apply them again in the next process.
    pub fn with_settings(mut self, settings: WebSocket) -> Self {
        self.0.settings = settings;
        self
    }

    /// Opens the WebSocket.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidData`, after answering 426 or 400, if the request is not a valid one for a
    /// WebSocket, and as the channel does.
    pub fn accept(self) -> impl Future<Output = io::Result<WebSocketPipeline<C>>> + use<C> {
        Box::pin(async move {
            let (response, window_bits) = match self.0.settings.acceptance(self.request()) {
                Ok(acceptance) => acceptance,
                Err(refusal) => {
                    self.respond(refusing(refusal)).await?;
                    let problem = format!("the client's request is refused: {}", refusal.1);
                    return Err(invalid_data(problem));
                }
            };
            let mut client = self.0;
            let head = encode_head("HTTP/1.1 101 Switching Protocols", response.headers());
            send(&mut client.channel, &head).await?;
            let (channel, input) = client.channel.into_parts();
            let unread = &input[client.head_len..];
            Ok(client.settings.open_accepted(channel, unread, window_bits))
        })
    }

    /// Answers with `status` and no body, and closes the channel.
    ///
    /// # Errors
    ///
    /// Fails as the channel does.
    pub fn refuse(self, status: StatusCode) -> impl Future<Output = io::Result<()>> + use<C> {
        let mut response = Response::new("");
        *response.status_mut() = status;
        self.respond(response)
    }

    /// Answers with a whole response, such as the page that opens the WebSocket, and closes the channel.
    ///
    /// # Errors
    ///
    /// Fails as the channel does.
    pub fn respond<B: AsRef<[u8]>>(
        self,
        response: Response<B>,
    ) -> impl Future<Output = io::Result<()>> + use<C, B> {
        let (mut head, body) = response.into_parts();
        let headers = &mut head.headers;
        headers.insert(header::CONTENT_LENGTH, body.as_ref().len().into());
        headers.append(header::CONNECTION, value("close"));
        let mut bytes = encode_head(&format!("HTTP/1.1 {}", head.status), headers);
        if self.request().method() != Method::HEAD {
            bytes.extend(body.as_ref());
        }
        let mut channel = self.0.channel;
        Box::pin(async move {
            send(&mut channel, &bytes).await?;
            close_gracefully(channel).await
        })
    }
}

impl<C> WaitingClient<C> {
    fn parse_request(&mut self) -> Result<(), BoxError> {
        let mut headers = [httparse::EMPTY_HEADER; handshake::MOST_HEADERS];
        let mut parsed = httparse::Request::new(&mut headers);
        parsed.parse(&self.channel.unread()[..self.head_len])?;
        let (Some(method), Some(target), Some(minor)) =
            (parsed.method, parsed.path, parsed.version)
        else {
            return Err("it is not HTTP".into());
        };
        *self.request.method_mut() = method.parse()?;
        *self.request.uri_mut() = target.parse()?;
        *self.request.version_mut() = [Version::HTTP_10, Version::HTTP_11][usize::from(minor)];
        *self.request.headers_mut() = handshake::to_header_map(parsed.headers)?;
        Ok(())
    }
}

/// The response that refuses a request.
pub(crate) fn refusing((status, problem): BadRequest) -> Response<String> {
    let mut response = Response::new(format!("This request is refused: {problem}.\n"));
    *response.status_mut() = status;
    if status == StatusCode::UPGRADE_REQUIRED {
        let headers = response.headers_mut();
        add_upgrade(headers);
        headers.insert(header::SEC_WEBSOCKET_VERSION, value("13"));
    }
    response
}

fn asks_for_websocket<B>(request: &Request<B>) -> bool {
    #[cfg(feature = "hyper")]
    if let Some(protocol) = request.extensions().get::<hyper::ext::Protocol>() {
        return protocol.as_str().eq_ignore_ascii_case("websocket");
    }
    request.method() == Method::GET
        && request.version() == Version::HTTP_11
        && handshake::has_upgrade(request.headers())
}

fn answer_key(request: &HeaderMap) -> Result<HeaderValue, BadRequest> {
    let problem = "its WebSocket key is not 16 bytes in base64";
    let key = request.get(header::SEC_WEBSOCKET_KEY);
    key.filter(|key| BASE64_STANDARD.decode(key).is_ok_and(|key| key.len() == 16))
        .map(|key| handshake::answer_to(key.as_bytes()))
        .ok_or((StatusCode::BAD_REQUEST, problem))
}

/// The window bits of its compressor, if `channel` is a WebSocket that has moved here in a restart.
fn moved_window(channel: &impl Channel) -> Option<u8> {
    match *channel.info().attribute()? {
        Resumption::WebSocket(_, window_bits) => Some(window_bits),
        _ => None,
    }
}
