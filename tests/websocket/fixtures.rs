//! A server on a test channel, and a client's frames.

use std::io;

use loopgroup::pipeline::{Context, TestChannel, TestStream};
use loopgroup::websocket::{Message, WebSocket, WebSocketPipeline};

pub(crate) const FIN: u8 = 0x80;
pub(crate) const COMPRESSED: u8 = 0x40;
pub(crate) const CONTINUATION: u8 = 0;
pub(crate) const TEXT: u8 = 1;
pub(crate) const BINARY: u8 = 2;
pub(crate) const CLOSE: u8 = FIN | 8;
pub(crate) const PING: u8 = FIN | 9;
pub(crate) const PONG: u8 = FIN | 10;

/// With the key of RFC 6455's example, and `more` headers.
pub(crate) fn request(more: &str) -> String {
    format!(
        "GET /room HTTP/1.1\r\nHost: a\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
         Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n{more}\r\n"
    )
}

/// Echoes, apart from the commands `close`, `kick`, `fail`, `kick and fail` and `late`.
pub(crate) async fn reply(message: Message, ctx: &Context<Message>) -> io::Result<()> {
    match message.as_text() {
        Some("close") => ctx.close(),
        Some("kick") => ctx.write(Message::close(4000, "bye")).await?,
        Some("fail") => return Err(io::Error::other("out of cheese")),
        Some("kick and fail") => {
            ctx.write(Message::close(4000, "bye")).await?;
            return Err(io::Error::other("not allowed"));
        }
        Some("late") => {
            let ctx = ctx.clone();
            loopgroup::task::spawn_local(async move {
                loopgroup::time::sleep(crate::support::secs(5)).await;
                ctx.write(message).await
            });
        }
        _ => ctx.write(message).await?,
    }
    Ok(())
}

pub(crate) fn server(settings: WebSocket) -> TestChannel {
    TestChannel::new(async move |stream| settings.accept(stream).await?.run(reply).await).unwrap()
}

/// A server that has accepted a client, who has offered compression.
pub(crate) fn open(settings: WebSocket) -> TestChannel {
    accepted(
        server(settings),
        "Sec-WebSocket-Extensions: permessage-deflate\r\n",
    )
}

fn accepted(mut server: TestChannel, more_headers: &str) -> TestChannel {
    server.push(request(more_headers));
    assert!(server.take().starts_with(b"HTTP/1.1 101"));
    server
}

/// A server that has accepted a client, and runs the pipeline that `set_up` returns.
pub(crate) fn open_with(
    set_up: impl FnOnce(WebSocketPipeline<TestStream>) -> WebSocketPipeline<TestStream> + 'static,
) -> TestChannel {
    let serve = async |stream| {
        set_up(WebSocket::new().accept(stream).await?)
            .run(reply)
            .await
    };
    accepted(TestChannel::new(serve).unwrap(), "")
}

/// The start of a client's frame, up to its mask.
pub(crate) fn header(first: u8, len: u64) -> Vec<u8> {
    let len = match len {
        ..126 => vec![0x80 | len as u8],
        126..65_536 => [&[0xFE][..], &(len as u16).to_be_bytes()].concat(),
        _ => [&[0xFF][..], &len.to_be_bytes()].concat(),
    };
    [&[first][..], &len, &[1, 2, 3, 4]].concat()
}

pub(crate) fn frame(first: u8, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let mut frame = header(first, payload.as_ref().len() as u64);
    frame.extend(
        payload
            .as_ref()
            .iter()
            .zip((1..=4).cycle())
            .map(|(byte, mask)| byte ^ mask),
    );
    frame
}

/// The first byte and the payload of each of a server's frames.
pub(crate) fn frames(mut bytes: &[u8]) -> Vec<(u8, Vec<u8>)> {
    let next = || {
        let &[first, len] = bytes.split_off(..2)? else {
            unreachable!()
        };
        let more = bytes
            .split_off(..[0, 2, 8][usize::from(len.saturating_sub(125))])
            .unwrap();
        let long = more
            .iter()
            .fold(0, |len, byte| len << 8 | usize::from(*byte));
        Some((
            first,
            bytes
                .split_off(..if more.is_empty() { len.into() } else { long })
                .unwrap()
                .to_vec(),
        ))
    };
    std::iter::from_fn(next).collect()
}

/// The code of the one Close that the server has sent, and which is its last frame.
#[track_caller]
pub(crate) fn close_code(channel: &mut TestChannel) -> u16 {
    let sent = frames(&channel.take());
    assert_eq!(
        sent.iter().position(|(first, _)| *first == CLOSE),
        Some(sent.len().saturating_sub(1)),
        "{sent:?}"
    );
    u16::from_be_bytes(*sent[sent.len() - 1].1.first_chunk().unwrap())
}
