//! The bytes that have been read and not yet decoded.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::BytesMut;
use futures_io::AsyncRead;

use super::pool;
use crate::codec::{Decoder, no_frame_in};
use crate::event_loop::budget;
use crate::io_error::is_tls_hang_up;
use crate::net::scratch;

/// A partial frame up to this size waits in a buffer of its own size. A longer one stays where it
/// is, since copying it after every read would take quadratic time.
const COPIED_OUT: usize = 1024;

#[expect(
    missing_debug_implementations,
    reason = "it cannot be named outside the crate"
)]
pub struct Input {
    bytes: BytesMut,
    /// Stops a decoder that has no maximum of its own.
    pub(super) limit: u32,
    /// Whether the allocation is too large to pool. Its capacity stops showing that as it is consumed.
    oversized: bool,
    at_eof: bool,
    decoding: DecoderState,
    /// Whether the decoder has part of a frame in a buffer of its own.
    decoder_holds_some: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum DecoderState {
    Working,
    /// The last call failed, and consumed nothing.
    ErredInPlace,
    Stuck,
}

impl Input {
    pub(super) fn new(limit: u32) -> Self {
        Self {
            bytes: BytesMut::new(),
            limit,
            oversized: false,
            at_eof: false,
            decoding: DecoderState::Working,
            decoder_holds_some: false,
        }
    }

    /// Whether nothing more is to be read: the peer has sent EOF, or the decoder has given up.
    pub(super) fn has_ended(&self) -> bool {
        self.at_eof || self.decoding == DecoderState::Stuck
    }

    pub(super) fn is_at_eof(&self) -> bool {
        self.at_eof
    }

    /// Whether it is between frames, with nothing unread.
    pub(super) fn is_at_rest(&self) -> bool {
        self.bytes.is_empty() && !self.decoder_holds_some && !self.at_eof
    }

    pub(super) fn take_unread(&mut self) -> BytesMut {
        std::mem::take(&mut self.bytes)
    }

    /// Forgets that a decoder has given up, since another takes over.
    pub(super) fn start_afresh(&mut self) {
        (self.decoding, self.decoder_holds_some) = (DecoderState::Working, false);
    }

    /// Reads once.
    #[inline(always)]
    pub(super) fn poll_fill(
        &mut self,
        cx: &mut Context<'_>,
        transport: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<()>> {
        // A transport from another crate may be ready for ever, and knows of no budget.
        ready!(budget::poll_proceed(cx));
        let filled = scratch::poll_read(Pin::new(transport), cx, scratch::SIZE, |arrived| {
            if !budget::is_spent() {
                budget::spend();
            }
            self.push(arrived);
        });
        Poll::Ready(ready!(filled).or_else(|error| self.forgive_hang_up(error)))
    }

    /// No bytes mean EOF.
    #[inline(always)]
    pub(super) fn push(&mut self, arrived: &[u8]) {
        self.at_eof = arrived.is_empty();
        if self.bytes.is_empty() {
            self.bytes = pool::take();
        }
        self.bytes.extend_from_slice(arrived);
        self.oversized |= self.bytes.len() > pool::LARGEST_KEPT;
    }

    /// Between frames, a TLS peer that leaves without saying so has cut nothing short.
    #[cold]
    fn forgive_hang_up(&mut self, error: io::Error) -> io::Result<()> {
        self.at_eof = self.bytes.is_empty() && !self.decoder_holds_some && is_tls_hang_up(&error);
        if self.at_eof { Ok(()) } else { Err(error) }
    }

    #[inline(always)]
    pub(super) fn next_frame<D: Decoder>(
        &mut self,
        decoder: &mut D,
    ) -> io::Result<Option<D::Item>> {
        if self.decoding == DecoderState::Stuck {
            return Ok(None);
        }
        let before = (self.bytes.len(), decoder.undecoded_bytes());
        match decode(decoder, &mut self.bytes, self.at_eof) {
            Ok(Some(frame)) => {
                self.decoding = DecoderState::Working;
                Ok(Some(frame))
            }
            Ok(None) => self.rest(decoder.undecoded_bytes()).map(|()| None),
            Err(error) => {
                let in_place = (self.bytes.len(), decoder.undecoded_bytes()) == before;
                self.decoding = match self.decoding {
                    _ if !in_place => DecoderState::Working,
                    DecoderState::Working => DecoderState::ErredInPlace,
                    _ => DecoderState::Stuck,
                };
                Err(error)
            }
        }
    }

    /// Gives the loop its buffer back until more bytes come.
    fn rest(&mut self, in_decoder: usize) -> io::Result<()> {
        (self.decoding, self.decoder_holds_some) = (DecoderState::Working, in_decoder > 0);
        let (held, limit) = (self.bytes.len(), self.limit);
        if held + in_decoder > limit as usize {
            self.decoding = DecoderState::Stuck;
            return Err(no_frame_in(held + in_decoder, limit as usize));
        }
        if held <= COPIED_OUT {
            let borrowed = std::mem::take(&mut self.bytes);
            if held > 0 {
                self.bytes = BytesMut::from(&borrowed[..]);
            }
            if !std::mem::take(&mut self.oversized) {
                pool::give_back(borrowed);
            }
        }
        Ok(())
    }
}

#[track_caller]
pub(super) fn byte_limit(what: &str, bytes: usize) -> u32 {
    let Ok(limit) = u32::try_from(bytes) else {
        panic!("{what} is {bytes}: it must be under 4 GiB")
    };
    limit
}

#[inline]
fn decode<D: Decoder>(
    decoder: &mut D,
    bytes: &mut BytesMut,
    at_eof: bool,
) -> io::Result<Option<D::Item>> {
    if at_eof {
        decoder.decode_eof(bytes)
    } else {
        decoder.decode(bytes)
    }
}
