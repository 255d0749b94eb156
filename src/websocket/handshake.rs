//! The opening handshake of either side, over HTTP/1.1.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_io::{AsyncRead, AsyncWrite};
use http::header::{
    CONNECTION, CONTENT_LENGTH, HOST, SEC_WEBSOCKET_ACCEPT, SEC_WEBSOCKET_EXTENSIONS,
    SEC_WEBSOCKET_KEY, SEC_WEBSOCKET_PROTOCOL, SEC_WEBSOCKET_VERSION, UPGRADE,
};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri, Version,
};
use sha1::{Digest, Sha1};

use super::deflate::{TERMS, Terms};
use super::frames::{FrameCodec, random_bytes};
use super::settings::WebSocket;
use super::stage::{self, WebSocketPipeline};
use crate::io_error::{BoxError, invalid, invalid_data};
use crate::net::{Channel, Peekable, Resumption, buffers, close_gracefully};
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;

const LARGEST_HEAD: usize = 32 * 1024;
const MOST_HEADERS: usize = 100;
const FULL_WINDOW: u8 = 15;

/// The status to refuse a request with, and why.
pub(crate) type BadRequest = (StatusCode, &'static str);

/// The futures are boxed, so that the task of an open WebSocket has no room for its handshake.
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
            if let Some(window_bits) = moved_window(&channel) {
                return Ok(settings.open_accepted(channel, &[], window_bits));
            }
            settings
                .read_request(channel)
                .await?
                .accept(&settings)
                .await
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
    ///     let pipeline = handshake.accept(&settings).await?;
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
        let timeout = self.0.handshake_timeout;
        Box::pin(async move {
            if moved_window(&channel).is_some() {
                return Err(invalid(
                    "this WebSocket has moved here and has no request: resume it with `WebSocket::accept`",
                ));
            }
            let mut channel = Peekable::new(channel);
            let (status, error) = match channel.peek_until(timeout, head_len).await? {
                Some(len) => match parse_request(&channel.unread()[..len]) {
                    Ok(request) => return Ok(Handshake(Box::new((channel, len, request)))),
                    Err(error) => (StatusCode::BAD_REQUEST, error),
                },
                None => (
                    StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                    "it is larger than 32 KiB".into(),
                ),
            };
            Handshake(Box::new((channel, 0, Request::default())))
                .refuse(status)
                .await?;
            Err(invalid_data(format!(
                "the client's HTTP request is malformed: {error}"
            )))
        })
    }

    /// Opens a WebSocket to `url` on `channel`, which you have connected to that host: with TLS for `wss`.
    /// Also gives the server's response.
    ///
    /// ```no_run
    /// use loopgroup::{net::TcpChannel, websocket::WebSocket};
    ///
    /// # loopgroup::block_on(async {
    /// let channel = TcpChannel::connect("localhost:9001").await?;
    /// let (pipeline, _response) = WebSocket::new().connect("ws://localhost:9001/news", channel).await?;
    /// pipeline.handle().write("hello").await?;
    /// pipeline.run(async |message, _| Ok(println!("{message:?}"))).await
    /// # })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// Fails with `InvalidInput` unless `url` is a `ws` or `wss` one with no password, with `ConnectionRefused`
    /// and a [`HandshakeRefused`] if the server does not switch protocols, with `InvalidData` if its response breaks the
    /// protocol, and with `TimedOut`. Its panics and cancel safety are those of [`accept`](Self::accept).
    pub fn connect<C>(
        &self,
        url: &str,
        mut channel: C,
    ) -> impl Future<Output = io::Result<(WebSocketPipeline<C>, Response<()>)>> + use<C>
    where
        C: Channel + AsyncRead + AsyncWrite + Unpin,
    {
        let (settings, key) = (self.clone(), BASE64_STANDARD.encode(random_bytes::<16>()));
        let request = self.request(url, &key);
        Box::pin(async move {
            send(&mut channel, &request?).await?;
            let mut channel = Peekable::new(channel);
            let len = channel
                .peek_patiently(settings.0.handshake_timeout, head_len)
                .await?;
            let bad = |problem: BoxError| {
                invalid_data(format!(
                    "the server's WebSocket handshake is wrong: {problem}"
                ))
            };
            let len = len.ok_or_else(|| bad("it is larger than 32 KiB".into()))?;
            let (channel, input) = channel.into_parts();
            let response = parse_response(&input[..len]).map_err(bad)?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                return Err(io::Error::new(
                    ErrorKind::ConnectionRefused,
                    HandshakeRefused(response),
                ));
            }
            let window_bits = settings
                .check_response(response.headers(), &key)
                .map_err(|it| bad(it.into()))?;
            // A ping cannot find a dead peer from behind output that is stuck.
            if settings.0.tick_millis > 0 && channel.info().stall_timeout().is_none() {
                channel
                    .info()
                    .set_write_stall_timeout(DEFAULT_STALL_TIMEOUT);
            }
            let codec = FrameCodec::new(true, settings.0.max_message_size, window_bits);
            Ok((
                stage::open(channel, &input[len..], codec, &settings.0),
                response,
            ))
        })
    }

    /// The subprotocol that a server with these settings chooses for a request with these headers.
    pub fn protocol_for(&self, request: &HeaderMap) -> Option<&str> {
        let mut ours = self.0.protocols.iter().flat_map(HeaderValue::to_str);
        ours.find(|ours| items(request, SEC_WEBSOCKET_PROTOCOL).any(|offered| offered == *ours))
    }

    /// The response that accepts `request`, and the window of the server's compressor.
    pub(crate) fn acceptance<B>(
        &self,
        request: &Request<B>,
    ) -> Result<(Response<()>, u8), BadRequest> {
        let (offered, mut response) = (request.headers(), Response::new(()));
        if !asks_for_websocket(request) {
            return Err((
                StatusCode::UPGRADE_REQUIRED,
                "it does not ask for a WebSocket",
            ));
        } else if offered
            .get(SEC_WEBSOCKET_VERSION)
            .is_none_or(|it| it != "13")
        {
            return Err((
                StatusCode::UPGRADE_REQUIRED,
                "its WebSocket version is not 13",
            ));
        }
        *response.headers_mut() = self.0.headers.clone();
        // HTTP/2 has no key, and accepts with 200 (RFC 8441).
        if request.version() < Version::HTTP_2 {
            let is_valid =
                |key: &&HeaderValue| BASE64_STANDARD.decode(key).is_ok_and(|key| key.len() == 16);
            let key = offered.get(SEC_WEBSOCKET_KEY).filter(is_valid);
            let key = key.ok_or((
                StatusCode::BAD_REQUEST,
                "its WebSocket key is not 16 bytes in base64",
            ))?;
            *response.status_mut() = StatusCode::SWITCHING_PROTOCOLS;
            add_upgrade(response.headers_mut());
            response
                .headers_mut()
                .insert(SEC_WEBSOCKET_ACCEPT, value(&answer_to(key.as_bytes())));
        }
        if let Some(protocol) = self.protocol_for(offered) {
            response
                .headers_mut()
                .insert(SEC_WEBSOCKET_PROTOCOL, value(protocol));
        }
        let mut offers = items(offered, SEC_WEBSOCKET_EXTENSIONS).filter(|_| self.0.deflate);
        let Some(Terms { server_bits, .. }) = offers.find_map(Terms::parse) else {
            return Ok((response, 0));
        };
        let window = server_bits.map(|bits| format!("; server_max_window_bits={bits}"));
        let answer = value(&format!("{TERMS}{}", window.unwrap_or_default()));
        response
            .headers_mut()
            .insert(SEC_WEBSOCKET_EXTENSIONS, answer);
        Ok((response, server_bits.unwrap_or(FULL_WINDOW)))
    }

    /// The server's pipeline, once its acceptance has been sent.
    pub(crate) fn open_accepted<C: Channel>(
        &self,
        channel: C,
        unread: &[u8],
        window_bits: u8,
    ) -> WebSocketPipeline<C> {
        let codec = FrameCodec::new(false, self.0.max_message_size, window_bits);
        stage::open(channel, unread, codec, &self.0)
    }

    fn request(&self, url: &str, key: &str) -> io::Result<Vec<u8>> {
        // The URL is left out, since it may hold a token.
        let refusal = |problem: &dyn std::fmt::Display| {
            invalid(format!("cannot open a WebSocket to this URL: {problem}"))
        };
        let url: Uri = url.parse().map_err(|error| refusal(&error))?;
        let (Some("ws" | "wss"), Some(host)) = (url.scheme_str(), url.authority()) else {
            return Err(refusal(&"it must begin with ws:// or wss://"));
        };
        if host.as_str().contains('@') {
            return Err(refusal(
                &"send its user and password in an Authorization header",
            ));
        }
        let mut headers = self.0.headers.clone();
        headers.entry(HOST).or_insert(value(host.as_str()));
        add_upgrade(&mut headers);
        headers.insert(SEC_WEBSOCKET_VERSION, value("13"));
        headers.insert(SEC_WEBSOCKET_KEY, value(key));
        let protocols =
            Vec::from_iter(self.0.protocols.iter().flat_map(HeaderValue::to_str)).join(", ");
        if !protocols.is_empty() {
            headers.insert(SEC_WEBSOCKET_PROTOCOL, value(&protocols));
        }
        if self.0.deflate {
            headers.insert(
                SEC_WEBSOCKET_EXTENSIONS,
                value(&format!("{TERMS}; client_max_window_bits")),
            );
        }
        let query = url
            .query()
            .map(|query| format!("?{query}"))
            .unwrap_or_default();
        Ok(head(
            &format!("GET {}{query} HTTP/1.1", url.path()),
            &headers,
        ))
    }

    /// Gives the window of the client's compressor.
    fn check_response(&self, headers: &HeaderMap, key: &str) -> Result<u8, &'static str> {
        let is_ours = |name: &str| self.0.protocols.iter().any(|ours| ours == name);
        if !has_upgrade(headers) {
            return Err("it does not upgrade to a WebSocket");
        } else if headers
            .get(SEC_WEBSOCKET_ACCEPT)
            .is_none_or(|it| *it != answer_to(key.as_bytes()))
        {
            return Err("it does not answer the key");
        } else if !items(headers, SEC_WEBSOCKET_PROTOCOL)
            .enumerate()
            .all(|(index, it)| index == 0 && is_ours(it))
        {
            return Err("it has chosen a subprotocol that was not offered");
        }
        match Vec::from_iter(items(headers, SEC_WEBSOCKET_EXTENSIONS).map(Terms::parse))[..] {
            [] => Ok(0),
            [Some(ref terms)] if self.0.deflate && terms.server_forgets => {
                Ok(terms.client_bits.unwrap_or(FULL_WINDOW))
            }
            _ => Err("it has chosen an extension, or terms for one, that were not offered"),
        }
    }
}

/// A server's answer that is no WebSocket, such as a 401. `io::Error::downcast` finds it in the error of
/// [`WebSocket::connect`].
#[derive(Debug)]
pub struct HandshakeRefused(Response<()>);

impl HandshakeRefused {
    /// The answer's status and headers.
    pub fn response(&self) -> &Response<()> {
        &self.0
    }
}

impl std::fmt::Display for HandshakeRefused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(
            f,
            "the server has refused the WebSocket: {}",
            self.0.status()
        )
    }
}

impl std::error::Error for HandshakeRefused {}

/// The window of its compressor, if `channel` is a WebSocket that has moved here.
fn moved_window(channel: &impl Channel) -> Option<u8> {
    match *channel.info().attribute()? {
        Resumption::WebSocket(_, window_bits) => Some(window_bits),
        _ => None,
    }
}

/// A client whose request has been [read](WebSocket::read_request), and that waits for the answer.
///
/// Dropping it, or the future of one of its answers, drops the channel.
#[derive(Debug)]
#[must_use = "the client waits for an answer"]
pub struct Handshake<C>(Box<(Peekable<C>, usize, Request<()>)>);

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> Handshake<C> {
    /// The request, with its path and its headers.
    pub fn request(&self) -> &Request<()> {
        &self.0.2
    }

    /// Whether the request asks for a WebSocket, and not for a page.
    pub fn is_upgrade(&self) -> bool {
        asks_for_websocket(self.request())
    }

    /// Opens the WebSocket. The `settings` choose the subprotocol and the compression, and may be made for
    /// this request.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidData`, after answering 426 or 400, if the request is not a valid one for a
    /// WebSocket, and as the channel does.
    pub fn accept(
        self,
        settings: &WebSocket,
    ) -> impl Future<Output = io::Result<WebSocketPipeline<C>>> + use<C> {
        let settings = settings.clone();
        Box::pin(async move {
            let (response, window_bits) = match settings.acceptance(self.request()) {
                Ok(acceptance) => acceptance,
                Err(refusal) => {
                    self.respond(refusing(refusal)).await?;
                    return Err(invalid_data(format!(
                        "the client's request is refused: {}",
                        refusal.1
                    )));
                }
            };
            let (mut channel, len, _) = *self.0;
            send(
                &mut channel,
                &head("HTTP/1.1 101 Switching Protocols", response.headers()),
            )
            .await?;
            let (channel, input) = channel.into_parts();
            Ok(settings.open_accepted(channel, &input[len..], window_bits))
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
        mut response: Response<B>,
    ) -> impl Future<Output = io::Result<()>> + use<C, B> {
        let (mut channel, _, request) = *self.0;
        let len = response.body().as_ref().len();
        response.headers_mut().insert(CONTENT_LENGTH, len.into());
        response.headers_mut().append(CONNECTION, value("close"));
        let mut bytes = head(
            &format!("HTTP/1.1 {}", response.status()),
            response.headers(),
        );
        if request.method() != Method::HEAD {
            bytes.extend(response.body().as_ref());
        }
        Box::pin(async move {
            send(&mut channel, &bytes).await?;
            close_gracefully(channel).await
        })
    }
}

pub(crate) fn refusing((status, problem): BadRequest) -> Response<String> {
    let mut response = Response::new(format!("This request is refused: {problem}.\n"));
    *response.status_mut() = status;
    if status == StatusCode::UPGRADE_REQUIRED {
        add_upgrade(response.headers_mut());
        response
            .headers_mut()
            .insert(SEC_WEBSOCKET_VERSION, value("13"));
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
        && has_upgrade(request.headers())
}

fn has_upgrade(headers: &HeaderMap) -> bool {
    let has = |name, token: &str| items(headers, name).any(|item| item.eq_ignore_ascii_case(token));
    has(CONNECTION, "upgrade") && has(UPGRADE, "websocket")
}

fn add_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, value("Upgrade"));
    headers.insert(UPGRADE, value("websocket"));
}

/// The items of a list, over all the headers of that name.
fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lists = headers
        .get_all(name)
        .into_iter()
        .map(|list| list.to_str().unwrap_or("?"));
    lists
        .flat_map(|list| list.split(','))
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

fn answer_to(key: &[u8]) -> String {
    let digest = Sha1::new()
        .chain_update(key)
        .chain_update("258EAFA5-E914-47DA-95CA-C5AB0DC85B11");
    BASE64_STANDARD.encode(digest.finalize())
}

fn value(text: &str) -> HeaderValue {
    text.try_into().expect("it is printable ASCII")
}

/// Gives the length of the head once that is whole, or `Some(None)` if it is too large. What cannot begin a
/// head, such as a TLS handshake, counts as whole, and fails to parse.
fn head_len(bytes: &[u8]) -> Option<Option<usize>> {
    let is_end = |at: &usize| bytes[..*at].ends_with(b"\n\r") || bytes[..*at].ends_with(b"\n");
    match memchr::memchr_iter(b'\n', bytes).find(is_end) {
        _ if bytes
            .first()
            .is_some_and(|first| !first.is_ascii_alphabetic()) =>
        {
            Some(Some(1))
        }
        Some(at) if at < LARGEST_HEAD => Some(Some(at + 1)),
        _ => (bytes.len() >= LARGEST_HEAD).then_some(None),
    }
}

fn parse_request(head: &[u8]) -> Result<Request<()>, BoxError> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut parsed = httparse::Request::new(&mut headers);
    parsed.parse(head)?;
    let ((method, target), minor) = parsed
        .method
        .zip(parsed.path)
        .zip(parsed.version)
        .ok_or("it is not HTTP")?;
    let version = [Version::HTTP_10, Version::HTTP_11][usize::from(minor)];
    let request = Request::builder()
        .method(method)
        .uri(target)
        .version(version);
    Ok((parsed.headers.iter())
        .fold(request, |it, header| it.header(header.name, header.value))
        .body(())?)
}

fn parse_response(head: &[u8]) -> Result<Response<()>, BoxError> {
    let mut headers = [httparse::EMPTY_HEADER; MOST_HEADERS];
    let mut parsed = httparse::Response::new(&mut headers);
    parsed.parse(head)?;
    let response = Response::builder().status(parsed.code.ok_or("it is not HTTP")?);
    Ok((parsed.headers.iter())
        .fold(response, |it, header| it.header(header.name, header.value))
        .body(())?)
}

fn head(first_line: &str, headers: &HeaderMap) -> Vec<u8> {
    let mut head = format!("{first_line}\r\n").into_bytes();
    for (name, value) in headers {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}

async fn send(channel: &mut (impl AsyncWrite + Unpin), mut bytes: &[u8]) -> io::Result<()> {
    poll_fn(|cx| buffers::poll_write_all(channel, cx, &mut bytes)).await?;
    poll_fn(|cx| Pin::new(&mut *channel).poll_flush(cx)).await
}
