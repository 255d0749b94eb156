//! Checks that either side of a WebSocket does not panic, does the same however its input is split, keeps
//! to its limit, and sends whole frames with at most one Close, which comes last and has the right code.
//!
//! ```text
//! RUSTC_BOOTSTRAP=1 cargo fuzz run --sanitizer none websocket -- -max_total_time=180 -max_len=512
//! ```
//!
//! The first byte of an input chooses the side, its settings, and how much of a valid handshake comes before
//! the rest. The second gives the size of a read.

#![no_main]

use std::cell::RefCell;
use std::io::ErrorKind;
use std::rc::Rc;
use std::time::Duration;

use libfuzzer_sys::fuzz_target;
use loopgroup::pipeline::TestChannel;
use loopgroup::websocket::{Close, Message, WebSocket};

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\
    Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: dGhlIHNhbXBsZSBub25jZQ==\r\n\
    Sec-WebSocket-Extensions: permessage-deflate\r\n\r\n";
const COMPRESSED: u8 = 0x40;
const TEXT: u8 = 0x81;
const BINARY: u8 = 0x82;
const CLOSE: u8 = 0x88;
const PONG: u8 = 0x8A;

#[derive(Debug, PartialEq)]
struct Outcome {
    /// `None` if the handshake has failed.
    messages: Option<Vec<Message>>,
    /// The server's part of the handshake.
    response: Vec<u8>,
    /// The first byte and the unmasked payload of each that was sent.
    frames: Vec<(u8, Vec<u8>)>,
    peers_close: Option<Close>,
    result: Result<(), ErrorKind>,
}

fuzz_target!(|data: &[u8]| {
    if let [choice, read, input @ ..] = data {
        let whole = run(*choice, input, usize::MAX);
        check(&whole, limit(*choice));
        assert_eq!(whole, run(*choice, input, usize::from(*read) + 1));
    }
});

fn limit(choice: u8) -> usize {
    [0, 70, 300, 100_000][usize::from(choice >> 2 & 3)]
}

fn run(choice: u8, input: &[u8], read: usize) -> Outcome {
    let is_client = choice & 1 != 0;
    let settings = (WebSocket::new().protocols(["a", "b"]))
        .deflate(choice & 2 != 0)
        .max_message_size(limit(choice));
    let messages = Rc::<RefCell<Option<Vec<_>>>>::default();
    let (seen, own) = (messages.clone(), settings.clone());
    let channel = TestChannel::new(async move |stream| {
        let pipeline = match is_client {
            true => own.connect("ws://test/", stream).await?.0,
            false => own.accept(stream).await?,
        };
        seen.replace(Some(Vec::new()));
        let echo = pipeline.run(async |message, ctx| {
            seen.borrow_mut().as_mut().unwrap().push(message.clone());
            ctx.write(message).await
        });
        echo.await
    });
    let mut channel = channel.unwrap();
    let head = match is_client {
        true => response_to(&channel.take(), settings),
        false => REQUEST.to_vec(),
    };
    // None of it, its first line, all but the end of its last header or its empty line, or all.
    let first_line = head.iter().position(|byte| *byte == b'\n').unwrap() + 1;
    let kept = match choice >> 4 {
        0 => 0,
        1 => first_line,
        2..6 => head.len() - 4,
        6 => head.len() - 2,
        _ => head.len(),
    };
    for piece in [&head[..kept], input].concat().chunks(read) {
        channel.push(piece);
    }
    channel.push_eof();
    channel.advance(Duration::from_secs(2));

    let (output, messages) = (channel.take(), messages.take());
    let response_len = match &messages {
        _ if is_client => 0,
        Some(_) => output.windows(4).position(|it| it == b"\r\n\r\n").unwrap() + 4,
        None => output.len(),
    };
    assert!(messages.is_none() || !channel.is_aborted());
    let peers_close = channel.info().attributes().get::<Close>();
    Outcome {
        messages,
        response: output[..response_len].to_vec(),
        frames: frames(&output[response_len..], is_client),
        peers_close: peers_close.as_deref().cloned(),
        result: (channel.result().expect("it outlasts its peer")).map_err(|it| it.kind()),
    }
}

fn response_to(request: &[u8], settings: WebSocket) -> Vec<u8> {
    let accept = async move |stream| settings.accept(stream).await.map(drop);
    let mut server = TestChannel::new(accept).unwrap();
    server.push(request);
    server.take().into()
}

fn frames(mut bytes: &[u8], are_masked: bool) -> Vec<(u8, Vec<u8>)> {
    let mut frames = Vec::new();
    while let Some(&[first, second]) = bytes.split_off(..2) {
        assert_eq!(second & 0x80 != 0, are_masked);
        let mut take = |len| bytes.split_off(..len).expect("the frame is whole");
        let number = |bytes: &[u8]| (bytes.iter()).fold(0, |sum, it| sum << 8 | usize::from(*it));
        let len = match second & 0x7F {
            126 => Some(number(take(2))).filter(|len| *len > 125),
            127 => Some(number(take(8))).filter(|len| *len > 65_535),
            len => Some(len.into()),
        };
        let mask = if are_masked { take(4) } else { &[0] };
        let payload = take(len.expect("the length has its shortest form"));
        let unmasked = payload.iter().zip(mask.iter().cycle()).map(|(a, b)| a ^ b);
        frames.push((first, unmasked.collect()));
    }
    assert!(bytes.is_empty());
    frames
}

fn check(outcome: &Outcome, limit: usize) {
    let Some(messages) = &outcome.messages else {
        assert!(outcome.result.is_err() && outcome.frames.is_empty());
        return assert!(outcome.response.is_empty() || outcome.response.starts_with(b"HTTP/1.1 4"));
    };
    let (code, before) = match &outcome.frames[..] {
        [before @ .., (CLOSE, code)] => {
            let code = code.first_chunk().map(|code| u16::from_be_bytes(*code));
            (code.or(Some(1005)), before)
        }
        all => (None, all),
    };
    match (outcome.result, &outcome.peers_close) {
        (Ok(()), close) => assert_eq!(code, close.as_ref().map(|it| it.code)),
        (Err(ErrorKind::InvalidData), None) => assert!(matches!(code, Some(1002 | 1007 | 1009))),
        (Err(ErrorKind::ConnectionAborted), None) => assert_eq!(code, None),
        ending => panic!("{ending:?}"),
    }

    let echoes = Vec::from_iter(before.iter().filter(|(first, _)| *first != PONG));
    assert_eq!(echoes.len(), messages.len());
    for ((first, payload), message) in echoes.into_iter().zip(messages) {
        assert!(message.as_bytes().len() <= limit);
        assert_eq!(
            first & !COMPRESSED,
            message.as_text().map_or(BINARY, |_| TEXT)
        );
        match first & COMPRESSED {
            0 => assert_eq!(payload, message.as_bytes()),
            _ => assert!(payload.len() < message.as_bytes().len()),
        }
    }
}
