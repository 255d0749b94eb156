//! The bytes that have been read and not yet decoded.
//!
//! A decoder may hand out parts of this buffer, and each part keeps the whole allocation alive. So
//! the buffer is made to the size of what has arrived, and made smaller when little of that is left.

use std::cell::Cell;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use bytes::BytesMut;

use crate::codec::{DEFAULT_MAX_UNREAD, Decoder, no_frame_in};
use crate::event_loop::budget;

const KIB: usize = 1024;

thread_local! {
    /// An empty buffer of at most 1 KiB, which spares a small read its allocations.
    static SPARE: Cell<Option<Box<BytesMut>>> = const { Cell::new(None) };
}

pub(crate) struct Input {
    /// Boxed, so that a connection between frames holds only a word.
    bytes: Option<Box<BytesMut>>,
    /// Stops a decoder that has no maximum of its own.
    pub(super) limit: u32,
    /// The most that this allocation has held. Its capacity stops showing that as it is consumed.
    peak_kib: u8,
    at_eof: bool,
    decoding: DecoderState,
    /// Whether the decoder has undecoded input in a buffer of its own.
    decoder_holds_some: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum DecoderState {
    Working,
    /// The last call failed, and consumed nothing.
    FailedInPlace,
    Stuck,
}

impl Default for Input {
    #[inline]
    fn default() -> Self {
        Self {
            bytes: None,
            limit: DEFAULT_MAX_UNREAD,
            peak_kib: 0,
            at_eof: false,
            decoding: DecoderState::Working,
            decoder_holds_some: false,
        }
    }
}

impl Input {
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.bytes.as_ref().map_or(0, |bytes| bytes.len())
    }

    pub(crate) fn is_at_eof(&self) -> bool {
        self.at_eof
    }

    /// Whether the decoder has given up.
    pub(crate) fn is_stuck(&self) -> bool {
        self.decoding == DecoderState::Stuck
    }

    pub(crate) fn decoder_holds_some(&self) -> bool {
        self.decoder_holds_some
    }

    pub(crate) fn take_unread(&mut self) -> BytesMut {
        self.shrink();
        *self.bytes.take().unwrap_or_default()
    }

    #[inline]
    fn buffer(&mut self) -> &mut BytesMut {
        // A `block_on` in the destructor of another thread-local may find this one gone.
        let spare = || SPARE.try_with(Cell::take).ok().flatten();
        (self.bytes).get_or_insert_with(|| spare().unwrap_or_default())
    }

    /// Forgets the state of the last decoder, since another takes over.
    pub(crate) fn start_afresh(&mut self) {
        (self.decoding, self.decoder_holds_some) = (DecoderState::Working, false);
    }

    /// Keeps what one read has given. Returns `false` if that is EOF.
    #[inline]
    pub(crate) fn add(&mut self, arrived: &[u8]) -> bool {
        let bytes = self.buffer();
        if bytes.capacity() == 0 {
            bytes.reserve(arrived.len().max(KIB));
        }
        bytes.extend_from_slice(arrived);
        self.peak_kib = self.peak_kib.max(kib(self.len()));
        !arrived.is_empty()
    }

    /// Notes whether a read has found the EOF. Every whole frame before that read must have been decoded.
    #[inline]
    pub(crate) fn set_at_eof(&mut self, at_eof: bool) {
        self.at_eof = at_eof;
    }

    /// Drops what is unread, and decodes no more. The protocol's own end of input `counts_as_eof`, and a fault does not.
    #[cfg(feature = "websocket")]
    pub(crate) fn end(&mut self, counts_as_eof: bool) {
        (self.bytes, self.at_eof, self.decoding) = (None, counts_as_eof, DecoderState::Stuck);
    }

    pub(crate) fn is_between_frames(&self) -> bool {
        self.len() == 0 && !self.decoder_holds_some
    }

    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(crate) fn next_frame<D: Decoder>(
        &mut self,
        decoder: &mut D,
    ) -> io::Result<Option<D::Item>> {
        if self.is_stuck() {
            return Ok(None);
        }
        let (at_eof, bytes) = (self.at_eof, self.buffer());
        let before = (bytes.len(), decoder.undecoded_bytes());
        let decoded = match at_eof {
            true => decoder.decode_eof(bytes),
            false => decoder.decode(bytes),
        };
        let after = (bytes.len(), decoder.undecoded_bytes());
        self.decoder_holds_some = after.1 > 0;
        let earlier = mem::replace(&mut self.decoding, DecoderState::Working);
        if decoded.is_err() && after == before {
            std::hint::cold_path();
            self.decoding = match earlier {
                DecoderState::Working => DecoderState::FailedInPlace,
                _ => DecoderState::Stuck,
            };
        }
        if let Ok(None) = decoded {
            let (held, limit) = (after.0 + after.1, self.limit as usize);
            if held > limit {
                self.decoding = DecoderState::Stuck;
                return Err(no_frame_in(held, limit));
            }
            self.shrink();
        }
        decoded
    }

    /// Moves what is unread to a buffer of its own size, if it takes less than half of this one.
    /// Since at least as much has been consumed as is copied, the work stays linear.
    #[inline]
    pub(crate) fn shrink(&mut self) {
        let (held, half) = (self.len(), usize::from(self.peak_kib) * KIB / 2);
        let Some(mut old) = self.bytes.take_if(|_| held < half.max(1)) else {
            return;
        };
        if held > 0 {
            self.bytes = Some(Box::new(BytesMut::from(&old[..])));
        }
        old.clear();
        // Reclaiming fails while a frame still shares the buffer.
        let was_small = mem::replace(&mut self.peak_kib, kib(held)) <= 1;
        if !(was_small && old.try_reclaim(KIB) && old.capacity() == KIB) {
            *old = BytesMut::new();
        }
        let _ = SPARE.try_with(|spare| spare.set(Some(old)));
    }
}

#[track_caller]
pub(super) fn checked_max_unread(bytes: usize) -> u32 {
    let Ok(limit) = u32::try_from(bytes) else {
        panic!("max_unread is {bytes}: it must be under 4 GiB")
    };
    limit
}

#[inline]
fn kib(bytes: usize) -> u8 {
    u8::try_from(bytes.div_ceil(KIB)).unwrap_or(u8::MAX)
}

/// Charges the task for `read`. A transport from another crate may be ready for ever, and knows of
/// no budget.
// Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
#[inline(always)]
pub(crate) fn poll_charged<T>(
    cx: &mut Context<'_>,
    read: impl FnOnce(&mut Context<'_>) -> Poll<T>,
) -> Poll<T> {
    ready!(budget::poll_proceed(cx));
    let result = ready!(read(cx));
    if !budget::is_spent() {
        budget::spend();
    }
    Poll::Ready(result)
}
