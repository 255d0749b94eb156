//! Messages, fragments, limits and compression.

use std::io::ErrorKind;

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress};
use loopgroup::websocket::WebSocket;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::*;
use crate::support::secs;

fn deflated(message: &[u8]) -> Vec<u8> {
    let mut data = Vec::with_capacity(message.len() + message.len() / 4 + 100);
    Compress::new(Compression::fast(), false)
        .compress_vec(message, &mut data, FlushCompress::Sync)
        .unwrap();
    data.truncate(data.len() - 4);
    data
}

fn inflated(data: &[u8]) -> Vec<u8> {
    let (data, mut message) = (
        [data, &[0, 0, 0xFF, 0xFF]].concat(),
        Vec::with_capacity(1 << 20),
    );
    Decompress::new(false)
        .decompress_vec(&data, &mut message, FlushDecompress::Sync)
        .unwrap();
    message
}

proptest! {
    #![proptest_config(crate::support::seeded(96))]

    #[test]
    fn messages_come_back_whole_however_they_are_fragmented_and_split(
        messages in vec(
            (any::<[bool; 2]>(), "[a\u{e9}\u{20ac}\u{1f600}]{0,40}", prop_oneof![0..3usize, 0..1000usize], vec((0..200usize, any::<bool>()), 0..4)),
            0..6,
        ),
        reads in vec(prop_oneof![1..5usize, 1..300usize, 1..70_000usize], 0..60),
    ) {
        let (mut input, mut due) = (Vec::new(), Vec::new());
        for ([is_text, is_compressed], text, times, fragments) in messages {
            let (opcode, message) = (if is_text { TEXT } else { BINARY }, text.repeat(times).into_bytes());
            let (mut first, data) = match is_compressed {
                true => (opcode | COMPRESSED, deflated(&message)),
                false => (opcode, message.clone()),
            };
            let mut rest = &data[..];
            for (len, pings) in fragments {
                input.extend(frame(std::mem::replace(&mut first, CONTINUATION), rest.split_off(..len.min(rest.len())).unwrap()));
                if pings {
                    input.extend(frame(PING, [len as u8]));
                    due.push((PONG, vec![len as u8]));
                }
            }
            input.extend(frame(first | FIN, rest));
            due.push((opcode | FIN, message));
        }
        let (mut channel, mut rest) = (open(WebSocket::new().deflate(true)), &input[..]);
        for len in reads.into_iter().chain([usize::MAX]) {
            channel.push(rest.split_off(..len.min(rest.len())).unwrap());
        }
        let got = frames(&channel.take()).into_iter().map(|(first, data)| match first & COMPRESSED {
            0 => (first, data),
            _ => (first ^ COMPRESSED, inflated(&data)),
        });
        prop_assert!(got.eq(due));
    }
}

#[test]
fn each_fault_is_closed_with_its_code_as_soon_as_it_is_certain() {
    const LIMIT: usize = 10_000;
    let begun = frame(TEXT, "a");
    for (what, input, code) in [
        ("no mask", vec![FIN | TEXT, 0], 1002),
        ("a reserved bit", frame(FIN | 0x20 | TEXT, ""), 1002),
        ("a reserved opcode", frame(FIN | 3, ""), 1002),
        ("a compressed ping", frame(PING | COMPRESSED, ""), 1002),
        ("a fragmented ping", frame(PING ^ FIN, ""), 1002),
        ("a long ping", header(PING, 126), 1002),
        ("a stray continuation", frame(FIN, ""), 1002),
        ("a message in another", [&begun[..], &begun].concat(), 1002),
        ("half a code", frame(CLOSE, [3]), 1002),
        ("a reserved code", frame(CLOSE, 1005u16.to_be_bytes()), 1002),
        (
            "a reason that is no text",
            frame(CLOSE, [3, 232, 0xFF]),
            1007,
        ),
        (
            "bad text early in a long frame",
            frame(FIN | TEXT, [0xFF; LIMIT])[..20].to_vec(),
            1007,
        ),
        (
            "half a character at the end",
            [frame(TEXT, [0xC3]), frame(FIN, "")].concat(),
            1007,
        ),
        (
            "data that does not inflate",
            frame(FIN | COMPRESSED | BINARY, [0xFF; 9]),
            1007,
        ),
        ("a length of 2^63", header(FIN | BINARY, 1 << 63), 1009),
        (
            "the greatest length behind a fragment",
            [begun.clone(), header(FIN, u64::MAX)].concat(),
            1009,
        ),
        (
            "one byte too many",
            [begun.clone(), header(FIN, LIMIT as u64)].concat(),
            1009,
        ),
        (
            "endless empty fragments",
            [begun.clone(), frame(CONTINUATION, "").repeat(LIMIT / 60)].concat(),
            1009,
        ),
        (
            "one byte too many inflated",
            frame(FIN | COMPRESSED | BINARY, deflated(&[0; LIMIT + 1])),
            1009,
        ),
    ] {
        let mut channel = open(WebSocket::new().deflate(true).max_message_size(LIMIT));
        channel.push(
            [
                frame(FIN | COMPRESSED | BINARY, deflated(&[0; LIMIT])),
                input,
            ]
            .concat(),
        );
        assert_eq!(close_code(&mut channel), code, "{what}");
        channel.advance(secs(1));
        assert_eq!(
            channel.result().unwrap().unwrap_err().kind(),
            ErrorKind::InvalidData,
            "{what}"
        );
    }
}

#[test]
fn compression_is_off_unless_it_is_asked_for() {
    let mut channel = open(WebSocket::new());
    channel.push(frame(FIN | TEXT, [b'a'; 1000]));
    assert_eq!(frames(&channel.take()), [(FIN | TEXT, vec![b'a'; 1000])]);
    channel.push(frame(FIN | COMPRESSED | TEXT, deflated(b"a")));
    assert_eq!(close_code(&mut channel), 1002);
}

#[test]
fn pings_from_a_peer_that_does_not_read_are_left_unread_and_then_all_answered() {
    let mut channel = open(WebSocket::new());
    channel.stall();
    channel.push(frame(PING, [7; 20]).repeat(100_000));
    assert!(channel.unread_bytes() > 2_000_000);
    channel.resume();
    assert!(frames(&channel.take()) == vec![(PONG, vec![7; 20]); 100_000]);
}

#[test]
fn a_final_block_may_end_a_message_but_cuts_none_short() {
    // "Hello", from RFC 7692's section 7.2.3.4.
    let block = [0xF3, 0x48, 0xCD, 0xC9, 0xC9, 0x07, 0x00];
    let mut channel = open(WebSocket::new().deflate(true));
    let message = |behind: &[u8]| frame(FIN | COMPRESSED | TEXT, [&block, behind].concat());
    channel.push([message(&[]), message(&[0])].concat());
    assert_eq!(channel.take(), b"\x81\x05Hello".repeat(2));
    channel.push(message(&deflated(b", world")));
    assert_eq!(close_code(&mut channel), 1007);
}
