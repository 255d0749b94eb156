//! RFC 6455's framing, in both directions. It is handed the bytes, and does no I/O.
//!
//! ```text
//! | FIN, RSV1-3, opcode | MASK, length: 7 bits | more length: 0, 2 or 8 | mask: 0 or 4 | payload |
//! ```
//!
//! A message that lies whole in the input, as most do, is taken in one step. Any other is put together as
//! its bytes arrive, so that a fault in it is found at once.

use std::io::{self, ErrorKind};

use bytes::{Buf, BufMut, Bytes, BytesMut};

use super::deflate;
use super::message::{Close, Message};
use crate::codec::{Decoder, WriteBuf, split_frame};
use crate::io_error::{invalid, invalid_data};

const FIN: u8 = 0x80;
const COMPRESSED: u8 = 0x40;
const RESERVED: u8 = 0x30;
const CONTINUATION: u8 = 0;
const TEXT: u8 = 1;
const BINARY: u8 = 2;
const CLOSE: u8 = 8;
const PING: u8 = 9;
const PONG: u8 = 10;
const LONGEST_CONTROL: usize = 125;
const EMPTY_FRAGMENT_COUNTS_AS: u64 = 64;

pub(super) const NORMAL: u16 = 1000;
pub(super) const GOING_AWAY: u16 = 1001;
const PROTOCOL_ERROR: u16 = 1002;
const NO_CODE: u16 = 1005;
const INVALID_DATA: u16 = 1007;
const TOO_BIG: u16 = 1009;
pub(super) const INTERNAL_ERROR: u16 = 1011;

/// A whole message, or a control frame.
#[derive(Debug)]
pub enum Frame {
    Message(Message),
    Ping(Bytes),
    Pong(Bytes),
}

pub(super) struct FrameCodec {
    unfinished: Option<Box<PartialMessage>>,
    limit: u32,
    /// The code for this side's Close, if the input decides it: the peer's own, or that of its violation.
    pub(super) owed_code: Option<std::num::NonZeroU16>,
    /// The window of this side's compressor. Zero stands for no compression.
    pub(super) window_bits: u8,
    pub(super) is_client: bool,
}

/// A message of which only a part has arrived.
#[derive(Default)]
struct PartialMessage {
    /// The first byte of its first frame, with the opcode and the `COMPRESSED` bit.
    kind: u8,
    payload: Vec<u8>,
    /// How much of a text's payload is known to be whole characters.
    checked: usize,
    /// What its frames count as, towards the limit.
    announced: u64,
    /// Of the frame that is arriving: how much is to come, with which mask, and whether it is the last.
    left: usize,
    mask: [u8; 4],
    is_last: bool,
}

struct Header {
    /// FIN, the reserved bits and the opcode.
    first: u8,
    /// The size of the payload.
    len: u64,
    mask: Option<[u8; 4]>,
    /// The size of the header itself.
    size: usize,
}

/// A peer's breach of the protocol: the code to close with, and what the peer did.
type Violation = (u16, &'static str);

const NOT_UTF8: Violation = (INVALID_DATA, "sent text that is not UTF-8");
const OVER_LIMIT: Violation = (TOO_BIG, "sent a message over the limit");

impl Header {
    #[inline]
    fn parse(bytes: &[u8]) -> Option<Self> {
        let (&[first, second], rest) = bytes.split_first_chunk()?;
        let (len, size) = match second & 0x7F {
            126 => (u16::from_be_bytes(*rest.first_chunk()?).into(), 4),
            127 => (u64::from_be_bytes(*rest.first_chunk()?), 10),
            len => (len.into(), 2),
        };
        let (mask, size) = match second & 0x80 {
            0 => (None, size),
            _ => (Some(*bytes[size..].first_chunk()?), size + 4),
        };
        Some(Self {
            first,
            len,
            mask,
            size,
        })
    }
}

impl FrameCodec {
    pub(super) fn new(is_client: bool, limit: u32, window_bits: u8) -> Self {
        Self {
            unfinished: None,
            limit,
            owed_code: None,
            window_bits,
            is_client,
        }
    }

    #[inline]
    fn next_frame(&mut self, src: &mut BytesMut) -> Result<Option<Frame>, Violation> {
        loop {
            if let Some(message) = &mut self.unfinished {
                message.take_payload(src)?;
                if message.left > 0 {
                    return Ok(None);
                } else if let Some(whole) = self.unfinished.take_if(|it| it.is_last) {
                    return self.finish(*whole).map(|it| Some(Frame::Message(it)));
                }
            }
            let Some(header) = Header::parse(src) else {
                return Ok(None);
            };
            self.check(&header)?;
            let (len, opcode) = (header.len as usize, header.first & 0xF);
            let has_arrived = src.len() - header.size >= len;
            if opcode >= CLOSE && !has_arrived {
                return Ok(None);
            }
            src.advance(header.size);
            let mask = header.mask.unwrap_or_default();
            if has_arrived && header.first & (FIN | COMPRESSED) == FIN && opcode != CONTINUATION {
                apply_mask(&mut src[..len], mask);
                return whole_frame(opcode, src, len).map(Some);
            }
            let message = self.unfinished.get_or_insert_default();
            if opcode != CONTINUATION {
                message.kind = header.first;
            }
            (message.left, message.mask, message.is_last) = (len, mask, header.first & FIN != 0);
            message.announced += counted_len(&header);
        }
    }

    /// What has come of a client's unfinished message, as the start of one frame that its further input continues.
    pub(super) fn unfinished_as_frame(&self) -> Vec<u8> {
        let Some(message) = &self.unfinished else {
            return Vec::new();
        };
        let (mut payload, mut mask) = (message.payload.clone(), message.mask);
        mask.rotate_right(payload.len() % 4);
        apply_mask(&mut payload, mask);
        let first = message.kind & !FIN | if message.is_last { FIN } else { 0 };
        let len = (payload.len() + message.left) as u64;
        let header = [&[first, 0x80 | 127][..], &len.to_be_bytes(), &mask].concat();
        [header, payload].concat()
    }

    #[inline]
    fn check(&self, header: &Header) -> Result<(), Violation> {
        let (opcode, is_compressed) = (header.first & 0xF, header.first & COMPRESSED != 0);
        let may_be_compressed = self.window_bits > 0 && matches!(opcode, TEXT | BINARY);
        let problem = match (opcode, &self.unfinished) {
            _ if header.first & RESERVED != 0 || is_compressed && !may_be_compressed => {
                "set a reserved bit"
            }
            _ if self.is_client && header.mask.is_some() => {
                "masked a frame, though it is the server"
            }
            _ if !self.is_client && header.mask.is_none() => "did not mask a frame",
            (CLOSE | PING | PONG, _) if header.first & FIN == 0 => "fragmented a control frame",
            (CLOSE | PING | PONG, _) if header.len > LONGEST_CONTROL as u64 => {
                "sent a control frame that is too long"
            }
            (CLOSE | PING | PONG, _) => return Ok(()),
            (TEXT | BINARY, None) => return self.check_size(header.first, counted_len(header)),
            (CONTINUATION, Some(it)) => {
                return self.check_size(it.kind, it.announced.saturating_add(counted_len(header)));
            }
            (TEXT | BINARY, Some(_)) => "began a message inside another",
            (CONTINUATION, None) => "continued a message that it had not begun",
            _ => "used a reserved opcode",
        };
        Err((PROTOCOL_ERROR, problem))
    }

    #[inline]
    fn check_size(&self, kind: u8, size: u64) -> Result<(), Violation> {
        // Data that does not compress grows a little.
        let limit = u64::from(self.limit);
        let growth = match kind & COMPRESSED {
            0 => 0,
            _ => limit / 8 + 64,
        };
        (size <= limit + growth).then_some(()).ok_or(OVER_LIMIT)
    }

    fn finish(&self, message: PartialMessage) -> Result<Message, Violation> {
        let (kind, mut payload) = (message.kind, message.payload);
        if kind & COMPRESSED != 0 {
            let inflated = deflate::inflate(payload, self.limit as usize);
            payload = inflated.ok_or((INVALID_DATA, "sent data that does not inflate"))?;
            self.check_size(0, payload.len() as u64)?;
        }
        Ok(match kind & 0xF {
            TEXT => Message::Text(to_text(&payload)?),
            _ => Message::Binary(payload.into()),
        })
    }

    /// Appends `frame`, or on an error nothing.
    #[inline]
    pub(super) fn encode(&self, frame: Frame, dst: &mut WriteBuf) -> io::Result<()> {
        match frame {
            Frame::Message(Message::Text(text)) => self.put_message(TEXT, text, dst),
            Frame::Message(Message::Binary(data)) => self.put_message(BINARY, data, dst),
            Frame::Message(Message::Close(close)) => {
                self.put_frame(CLOSE, close_payload(&close)?, dst)
            }
            Frame::Ping(payload) => self.put_frame(PING, payload, dst),
            Frame::Pong(payload) => self.put_frame(PONG, payload, dst),
        }
        Ok(())
    }

    #[inline]
    fn put_message(&self, opcode: u8, payload: impl AsRef<[u8]> + Into<Bytes>, dst: &mut WriteBuf) {
        if self.window_bits > 0
            && let Some(compressed) = deflate::compress(payload.as_ref(), self.window_bits)
        {
            return self.put_frame(opcode | COMPRESSED, compressed, dst);
        }
        self.put_frame(opcode, payload, dst);
    }

    #[inline]
    fn put_frame(&self, kind: u8, payload: impl AsRef<[u8]> + Into<Bytes>, dst: &mut WriteBuf) {
        let (tail, len) = (dst.tail(), payload.as_ref().len());
        let is_masked = u8::from(self.is_client) << 7;
        if len < 126 {
            tail.extend_from_slice(&[FIN | kind, is_masked | len as u8]);
        } else if let Ok(len) = u16::try_from(len) {
            tail.extend_from_slice(&[FIN | kind, is_masked | 126]);
            tail.put_u16(len);
        } else {
            tail.extend_from_slice(&[FIN | kind, is_masked | 127]);
            tail.put_u64(len as u64);
        }
        if !self.is_client {
            return dst.put_owned(payload);
        }
        let (mask, start) = (random_bytes(), tail.len() + 4);
        tail.extend_from_slice(&mask);
        tail.extend_from_slice(payload.as_ref());
        apply_mask(&mut tail[start..], mask);
    }
}

/// After an error, or a [`Message::Close`], the input is not to be decoded further.
impl Decoder for FrameCodec {
    type Item = Frame;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Frame>> {
        self.next_frame(src).map_err(|(code, problem)| {
            (self.owed_code, self.unfinished) = (code.try_into().ok(), None);
            invalid_data(match code {
                TOO_BIG => format!("the WebSocket's peer {problem} of {} bytes", self.limit),
                _ => format!("the WebSocket's peer {problem}"),
            })
        })
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Frame>> {
        match self.decode(src)? {
            None if self.unfinished.take().is_some() || !src.is_empty() => {
                let problem = "the WebSocket's peer left in the middle of a message";
                Err(io::Error::new(ErrorKind::ConnectionAborted, problem))
            }
            frame => Ok(frame),
        }
    }

    /// An unfinished message has a limit of its own, so this only has to show that there is one.
    #[inline]
    fn undecoded_bytes(&self) -> usize {
        self.unfinished.is_some().into()
    }
}

impl PartialMessage {
    /// Takes what has arrived of the current frame.
    fn take_payload(&mut self, src: &mut BytesMut) -> Result<(), Violation> {
        let len = self.left.min(src.len());
        apply_mask(&mut src[..len], self.mask);
        self.mask.rotate_left(len % 4);
        self.payload.extend_from_slice(&src[..len]);
        src.advance(len);
        self.left -= len;
        let is_whole = self.is_last && self.left == 0;
        if self.kind & (COMPRESSED | 0xF) == TEXT && !is_whole {
            self.checked += match simdutf8::compat::from_utf8(&self.payload[self.checked..]) {
                Ok(text) => text.len(),
                // The rest of the last character is still to come.
                Err(error) if error.error_len().is_none() => error.valid_up_to(),
                Err(_) => return Err(NOT_UTF8),
            };
        }
        Ok(())
    }
}

/// What a frame counts as towards the limit. Empty fragments count too, so that a message cannot go on for ever.
#[inline]
fn counted_len(header: &Header) -> u64 {
    match (header.len, header.first & FIN) {
        (0, 0) => EMPTY_FRAGMENT_COUNTS_AS,
        (len, _) => len,
    }
}

/// Takes a frame's `len` bytes of unmasked payload from `src`.
#[inline]
fn whole_frame(opcode: u8, src: &mut BytesMut, len: usize) -> Result<Frame, Violation> {
    Ok(match opcode {
        TEXT => {
            let text = to_text(&src[..len])?;
            src.advance(len);
            Frame::Message(Message::Text(text))
        }
        BINARY => Frame::Message(Message::Binary(split_frame(src, len))),
        PING => Frame::Ping(split_frame(src, len)),
        PONG => Frame::Pong(split_frame(src, len)),
        _ => Frame::Message(match split_frame(src, len).split_first_chunk() {
            None if len == 0 => Message::close(NO_CODE, ""),
            Some((code, reason)) if may_be_sent(u16::from_be_bytes(*code)) => {
                Message::close(u16::from_be_bytes(*code), to_text(reason)?)
            }
            _ => return Err((PROTOCOL_ERROR, "closed with a code that is not allowed")),
        }),
    })
}

fn close_payload(Close { code, reason }: &Close) -> io::Result<Vec<u8>> {
    let len = reason.len();
    if *code == NO_CODE && len == 0 {
        Ok(Vec::new())
    } else if !may_be_sent(*code) {
        Err(invalid(format!(
            "a WebSocket cannot be closed with {code}: use 1000 to 1003, 1007 to 1014, or 3000 to 4999"
        )))
    } else if 2 + len > LONGEST_CONTROL {
        Err(invalid(format!(
            "the reason for closing a WebSocket has {len} bytes, and the limit is 123"
        )))
    } else {
        Ok([&code.to_be_bytes(), reason.as_bytes()].concat())
    }
}

fn may_be_sent(code: u16) -> bool {
    matches!(code, 1000..=1003 | 1007..=1014 | 3000..=4999)
}

#[inline]
fn to_text(bytes: &[u8]) -> Result<String, Violation> {
    let text = simdutf8::basic::from_utf8(bytes).map_err(|_| NOT_UTF8)?;
    Ok(text.to_owned())
}

/// Bytes for a client's key and its masks. In a simulation they are fixed, so that its runs repeat.
#[inline]
pub(super) fn random_bytes<const N: usize>() -> [u8; N] {
    match crate::sys::is_simulated() {
        true => std::array::from_fn(|index| index as u8 + 1),
        false => rand::random(),
    }
}

/// Masks or unmasks `bytes`. It goes by whole words, which the compiler turns into vector instructions.
#[inline]
fn apply_mask(bytes: &mut [u8], mask: [u8; 4]) {
    if mask == [0; 4] {
        return;
    }
    let (words, rest) = bytes.as_chunks_mut();
    for word in words {
        *word = (u32::from_ne_bytes(*word) ^ u32::from_ne_bytes(mask)).to_ne_bytes();
    }
    rest.iter_mut()
        .zip(mask)
        .for_each(|(byte, mask)| *byte ^= mask);
}
