//! The client's side of the opening handshake.

use std::{fmt, io};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_io::{AsyncRead, AsyncWrite};
use http::{HeaderMap, Response, StatusCode, Uri, header};

use super::deflate::{DeflateParams, EXTENSION, FULL_WINDOW};
use super::frames::{FrameCodec, random_bytes};
use super::handshake::{self, answer_to, head_len, items, value};
use super::settings::WebSocket;
use super::transport::{WebSocketPipeline, open};
use crate::io_error::{BoxError, invalid, invalid_data};
use crate::net::{Channel, Peekable};
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;

impl WebSocket {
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
        // The error leaves the URL out, since that may hold a token.
        let bad_url = |problem| invalid(format!("cannot open a WebSocket to this URL: {problem}"));
        let request = self.request(url, &key).map_err(bad_url);
        // Boxed, so that the task of an open WebSocket keeps no room for its handshake.
        Box::pin(async move {
            handshake::send(&mut channel, &request?).await?;
            let (mut channel, timeout) = (Peekable::new(channel), settings.0.handshake_timeout);
            let len = channel.peek_despite_shutdown(timeout, head_len).await?;
            let (len, (channel, input)) = (len.map_err(bad_response)?, channel.into_parts());
            let response = parse_response(&input[..len]).map_err(bad_response)?;
            if response.status() != StatusCode::SWITCHING_PROTOCOLS {
                let refusal = HandshakeRefused(response);
                return Err(io::Error::new(io::ErrorKind::ConnectionRefused, refusal));
            }
            let checked = settings.check_response(response.headers(), &key);
            let window_bits = checked.map_err(bad_response)?;
            // A ping cannot find a dead peer from behind output that is stuck.
            let (info, tick_millis) = (channel.info(), settings.0.tick_millis);
            if tick_millis > 0 && info.stall_timeout().is_none() {
                info.set_write_stall_timeout(DEFAULT_STALL_TIMEOUT);
            }
            let codec = FrameCodec::new(true, settings.0.max_message_size, window_bits);
            Ok((open(channel, &input[len..], codec, tick_millis), response))
        })
    }

    fn request(&self, url: &str, key: &str) -> Result<Vec<u8>, BoxError> {
        let url: Uri = url.parse()?;
        let (Some("ws" | "wss"), Some(host)) = (url.scheme_str(), url.authority()) else {
            return Err("it must begin with ws:// or wss://".into());
        };
        if host.as_str().contains('@') {
            return Err("send its user and password in an Authorization header".into());
        }
        let mut headers = self.0.headers.clone();
        headers.entry(header::HOST).or_insert(value(host.as_str()));
        handshake::add_upgrade(&mut headers);
        headers.insert(header::SEC_WEBSOCKET_VERSION, value("13"));
        headers.insert(header::SEC_WEBSOCKET_KEY, value(key));
        let protocols = self.0.protocols.join(", ");
        if !protocols.is_empty() {
            headers.insert(header::SEC_WEBSOCKET_PROTOCOL, value(&protocols));
        }
        if self.0.deflate {
            let offer = format!("{EXTENSION}; client_max_window_bits");
            headers.insert(header::SEC_WEBSOCKET_EXTENSIONS, value(&offer));
        }
        let query = url.query().map(|query| format!("?{query}"));
        let line = format!("GET {}{} HTTP/1.1", url.path(), query.unwrap_or_default());
        Ok(handshake::encode_head(&line, &headers))
    }

    /// Checks the server's acceptance, and gives the window bits of the client's compressor.
    fn check_response(&self, headers: &HeaderMap, key: &str) -> Result<u8, &'static str> {
        if !handshake::has_upgrade(headers) {
            return Err("it does not upgrade to a WebSocket");
        } else if headers.get(header::SEC_WEBSOCKET_ACCEPT) != Some(&answer_to(key.as_bytes())) {
            return Err("it does not answer the key");
        }
        match Vec::from_iter(items(headers, header::SEC_WEBSOCKET_PROTOCOL))[..] {
            [] => {}
            [chosen] if self.0.protocols.iter().any(|ours| ours == chosen) => {}
            _ => return Err("it has chosen a subprotocol that was not offered"),
        }
        let extensions = items(headers, header::SEC_WEBSOCKET_EXTENSIONS);
        match &Vec::from_iter(extensions.map(DeflateParams::parse))[..] {
            [] => Ok(0),
            [Some(params)] if self.0.deflate && params.server_no_context_takeover => {
                Ok(params.client_bits.unwrap_or(FULL_WINDOW))
            }
            _ => Err("it has chosen an extension, or terms for one, that were not offered"),
        }
    }
}

fn parse_response(head: &[u8]) -> Result<Response<()>, BoxError> {
    let mut headers = [httparse::EMPTY_HEADER; handshake::MOST_HEADERS];
    let mut parsed = httparse::Response::new(&mut headers);
    parsed.parse(head)?;
    let mut response = Response::new(());
    *response.status_mut() = parsed.code.ok_or("it is not HTTP")?.try_into()?;
    *response.headers_mut() = handshake::to_header_map(parsed.headers)?;
    Ok(response)
}

fn bad_response(problem: impl fmt::Display) -> io::Error {
    let problem = format!("the server's WebSocket handshake is wrong: {problem}");
    invalid_data(problem)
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

impl fmt::Display for HandshakeRefused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = self.0.status();
        write!(f, "the server has refused the WebSocket: {status}")
    }
}

impl std::error::Error for HandshakeRefused {}
