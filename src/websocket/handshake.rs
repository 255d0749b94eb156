//! What both sides of the opening handshake need: HTTP/1.1 heads, the upgrade's headers, and the key.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_io::AsyncWrite;
use http::header::{CONNECTION, UPGRADE};
use http::{HeaderMap, HeaderName, HeaderValue};
use sha1::{Digest, Sha1};

use crate::io_error::BoxError;
use crate::net::buffers;

const LARGEST_HEAD: usize = 32 * 1024;
pub(super) const MOST_HEADERS: usize = 100;

/// Gives the length of the head at the start of `bytes`, once that is whole or certain to be too large.
/// What cannot begin a head, such as a TLS handshake, counts as whole, and then fails to parse.
pub(super) fn head_len(bytes: &[u8]) -> Option<Result<usize, &'static str>> {
    if !bytes.first()?.is_ascii_alphabetic() {
        return Some(Ok(1));
    }
    let is_end = |at: &usize| bytes[..*at].ends_with(b"\n\r") || bytes[..*at].ends_with(b"\n");
    match memchr::memchr_iter(b'\n', bytes).find(is_end) {
        Some(at) if at < LARGEST_HEAD => Some(Ok(at + 1)),
        _ => (bytes.len() >= LARGEST_HEAD).then_some(Err("it is larger than 32 KiB")),
    }
}

pub(super) fn to_header_map(parsed: &[httparse::Header<'_>]) -> Result<HeaderMap, BoxError> {
    let mut headers = HeaderMap::new();
    for header in parsed {
        headers.append(HeaderName::try_from(header.name)?, header.value.try_into()?);
    }
    Ok(headers)
}

pub(super) fn encode_head(first_line: &str, headers: &HeaderMap) -> Vec<u8> {
    let mut head = format!("{first_line}\r\n").into_bytes();
    for (name, value) in headers {
        head.extend([name.as_str().as_bytes(), b": ", value.as_bytes(), b"\r\n"].concat());
    }
    head.extend(b"\r\n");
    head
}

pub(super) async fn send(to: &mut (impl AsyncWrite + Unpin), mut bytes: &[u8]) -> io::Result<()> {
    poll_fn(|cx| buffers::poll_write_all(to, cx, &mut bytes)).await?;
    poll_fn(|cx| Pin::new(&mut *to).poll_flush(cx)).await
}

pub(super) fn has_upgrade(headers: &HeaderMap) -> bool {
    let has = |name, token: &str| items(headers, name).any(|item| item.eq_ignore_ascii_case(token));
    has(CONNECTION, "upgrade") && has(UPGRADE, "websocket")
}

pub(super) fn add_upgrade(headers: &mut HeaderMap) {
    headers.insert(CONNECTION, value("Upgrade"));
    headers.insert(UPGRADE, value("websocket"));
}

/// The items of a comma-separated list, over all the headers of that name.
pub(super) fn items(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = &str> {
    let lists = headers.get_all(name).into_iter();
    let items = lists.flat_map(|list| list.to_str().unwrap_or("?").split(','));
    items.map(str::trim).filter(|item| !item.is_empty())
}

/// The `Sec-WebSocket-Accept` that answers a `Sec-WebSocket-Key`.
pub(super) fn answer_to(key: &[u8]) -> HeaderValue {
    let digest = Sha1::digest([key, b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11"].concat());
    value(&BASE64_STANDARD.encode(digest))
}

pub(super) fn value(text: &str) -> HeaderValue {
    text.try_into().expect("it is printable ASCII")
}
