//! What RFC 9110 and RFC 9112 have an intermediary check and change in a message.

use std::net::Ipv6Addr;

use bytes::Bytes;
use http_body_util::BodyExt;
use http_body_util::combinators::BoxBody;
use hyper::body::{Body as _, Incoming};
use hyper::header::{
    CONNECTION, CONTENT_LENGTH, COOKIE, HOST, HeaderMap, HeaderName, HeaderValue, MAX_FORWARDS, TE,
    TRAILER, TRANSFER_ENCODING, VIA,
};
use hyper::http::request::Parts;
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode, Version};
use loopgroup::net::ChannelInfo;

/// Fields that concern one connection, even if `Connection` does not name them.
const HOP_BY_HOP: [&str; 6] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
];

pub(crate) type Body = BoxBody<Bytes, hyper::Error>;

/// The request as HTTP/1.1, with the client's address in `X-Forwarded-For`, or the status with
/// which the gateway answers it itself.
pub(crate) fn for_upstream(
    request: Request<Incoming>,
    upstream: &str,
) -> Result<Request<Body>, StatusCode> {
    let (mut head, body) = request.into_parts();
    let host = host(&head, upstream).ok_or(StatusCode::BAD_REQUEST)?;
    head.uri = match head.uri.path_and_query() {
        Some(path) if path != "*" || head.method == Method::OPTIONS => path.clone().into(),
        _ => return Err(StatusCode::BAD_REQUEST),
    };
    count_hop(&mut head)?;
    let takes_trailers = head.version != Version::HTTP_10 && has(&head.headers, TE, "trailers");

    let headers = &mut head.headers;
    let body = pass_on(headers, head.version, body).ok_or(StatusCode::NOT_IMPLEMENTED)?;
    headers.insert(HOST, host);
    if takes_trailers {
        headers.insert(TE, value("trailers"));
        headers.append(CONNECTION, value("te"));
    }
    // Only chunks can carry trailers. Left to itself, hyper would also send a GET without its body.
    let needs_chunks = headers.contains_key(TRAILER) || !headers.contains_key(CONTENT_LENGTH);
    if needs_chunks && !body.is_end_stream() {
        headers.insert(TRANSFER_ENCODING, value("chunked"));
    }
    // HTTP/2 may have split them.
    let cookies = Vec::from_iter(headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes));
    if cookies.len() > 1 {
        headers.insert(COOKIE, value(cookies.join(&b"; "[..])));
    }
    if let Some(client) = head.extensions.get().and_then(ChannelInfo::peer_addr) {
        let client = client.ip().to_canonical().to_string();
        headers.insert("x-forwarded-for", value(client));
    }
    head.version = Version::HTTP_11;
    Ok(Request::from_parts(head, body))
}

pub(crate) fn for_client(response: Response<Incoming>) -> Result<Response<Body>, StatusCode> {
    let (mut head, body) = response.into_parts();
    let body = pass_on(&mut head.headers, head.version, body).ok_or(StatusCode::BAD_GATEWAY)?;
    head.version = Version::HTTP_11;
    Ok(Response::from_parts(head, body))
}

/// Takes the last hop's fields out of the head and the trailers, and adds this hop to `Via`.
///
/// Gives `None` for any transfer coding but a single `chunked`, which is all that hyper undoes.
fn pass_on(headers: &mut HeaderMap, version: Version, body: Incoming) -> Option<Body> {
    match Vec::from_iter(headers.get_all(TRANSFER_ENCODING))[..] {
        [] => {}
        [coding] if coding.as_bytes().eq_ignore_ascii_case(b"chunked") => {}
        _ => return None,
    }
    let named = list(headers, CONNECTION);
    let strip = move |fields: &mut HeaderMap| {
        for name in named.iter().map(String::as_str).chain(HOP_BY_HOP) {
            fields.remove(name);
        }
    };
    strip(headers);
    let via = match version {
        Version::HTTP_10 => "1.0 gateway",
        Version::HTTP_2 => "2 gateway",
        _ => "1.1 gateway",
    };
    headers.append(VIA, HeaderValue::from_static(via));
    if let Some(len @ 1..) = body.size_hint().exact() {
        headers.insert(CONTENT_LENGTH, len.into());
    }
    Some(Body::new(body.map_frame(move |mut frame| {
        if let Some(trailers) = frame.trailers_mut() {
            strip(trailers);
        }
        frame
    })))
}

/// The host that a request is for, if it names one as it must (RFC 9112, 3.2).
fn host(head: &Parts, upstream: &str) -> Option<HeaderValue> {
    let in_target = head.uri.authority().map(Authority::as_str);
    let in_field = match (
        &Vec::from_iter(head.headers.get_all(HOST))[..],
        head.version,
    ) {
        ([host], _) => host.to_str().ok().filter(|host| is_host(host))?,
        ([], Version::HTTP_10) => upstream,
        ([], Version::HTTP_2) => in_target?,
        _ => return None,
    };
    let host = in_target.unwrap_or(in_field);
    is_host(host).then(|| value(host))
}

/// An `Authority` may also have a user, and anything for a port or between brackets.
fn is_host(text: &str) -> bool {
    let name = match text.rsplit_once(':') {
        Some((name, port)) if port.bytes().all(|byte| byte.is_ascii_digit()) => name,
        _ => text,
    };
    match name.strip_prefix('[').and_then(|it| it.strip_suffix(']')) {
        Some(ip) => ip.parse::<Ipv6Addr>().is_ok(),
        None => !name.contains(['@', ':', '[']) && name.parse::<Authority>().is_ok(),
    }
}

/// Counts `Max-Forwards` down. At zero the gateway is the final recipient (RFC 9110, 7.6.2).
fn count_hop(head: &mut Parts) -> Result<(), StatusCode> {
    let final_answer = match head.method {
        Method::OPTIONS => StatusCode::OK,
        // An echo of the request could show its credentials to a script.
        Method::TRACE => StatusCode::NOT_IMPLEMENTED,
        _ => return Ok(()),
    };
    let hops = match &list(&head.headers, MAX_FORWARDS)[..] {
        [] => return Ok(()),
        [hops] if hops.bytes().all(|it| it.is_ascii_digit()) => hops.parse().unwrap_or(u32::MAX),
        _ => return Err(StatusCode::BAD_REQUEST),
    };
    let left = hops.checked_sub(1).ok_or(final_answer)?;
    head.headers.insert(MAX_FORWARDS, left.into());
    Ok(())
}

/// The members of a field that is a list, from all of its lines.
pub(crate) fn list(headers: &HeaderMap, name: HeaderName) -> Vec<String> {
    (headers.get_all(name).iter())
        .flat_map(|line| line.as_bytes().split(|byte| *byte == b','))
        .map(|member| String::from_utf8_lossy(member.trim_ascii()).into_owned())
        .filter(|member| !member.is_empty())
        .collect()
}

pub(crate) fn has(headers: &HeaderMap, name: HeaderName, member: &str) -> bool {
    (list(headers, name).iter()).any(|it| it.eq_ignore_ascii_case(member))
}

pub(crate) fn value(text: impl AsRef<[u8]>) -> HeaderValue {
    HeaderValue::from_bytes(text.as_ref()).expect("it is made of plain text and other values")
}
