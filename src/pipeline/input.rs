//! The bytes that have been read and not yet decoded.
//!
//! A decoder may hand out parts of this buffer, and each part keeps the whole allocation alive. So
//! the buffer is made to the size of what has arrived, and made smaller when little of that is left.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{io, mem};

use bytes::BytesMut;
use futures_io::AsyncRead;

use crate::codec::{DEFAULT_MAX_UNREAD, Decoder, no_frame_in};
use crate::event_loop::budget;
use crate::io_error::is_tls_hang_up;
use crate::net::buffers;

const KIB: usize = 1024;

thread_local! {
    /// A buffer of 1 KiB, which spares a small read its allocation.
    static SPARE: Cell<Option<BytesMut>> = const { Cell::new(None) };
}

pub(crate) struct Input {
    bytes: BytesMut,
    /// Stops a decoder that has no maximum of its own.
    limit: u32,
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

impl Input {
    pub(crate) fn new() -> Self {
        Self {
            bytes: BytesMut::new(),
            limit: DEFAULT_MAX_UNREAD,
            peak_kib: 0,
            at_eof: false,
            decoding: DecoderState::Working,
            decoder_holds_some: false,
        }
    }

    #[track_caller]
    pub(crate) fn set_limit(&mut self, bytes: usize) {
        let Ok(limit) = u32::try_from(bytes) else {
            panic!("max_unread is {bytes}: it must be under 4 GiB")
        };
        self.limit = limit;
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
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
        mem::take(&mut self.bytes)
    }

    /// Forgets the state of the last decoder, since another takes over.
    pub(crate) fn start_afresh(&mut self) {
        (self.decoding, self.decoder_holds_some) = (DecoderState::Working, false);
    }

    /// Reads once. Resolves to `false` at EOF.
    #[inline(always)]
    pub(crate) fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        stream: &mut (impl AsyncRead + Unpin),
    ) -> Poll<io::Result<bool>> {
        buffers::poll_read(Pin::new(stream), cx, buffers::SIZE, |arrived| {
            if self.bytes.is_empty() && (1..=KIB).contains(&arrived.len()) {
                // A `block_on` in the destructor of another thread-local may find this one gone.
                let spare = SPARE.try_with(Cell::take).ok().flatten();
                self.bytes = spare.unwrap_or_else(|| BytesMut::with_capacity(KIB));
            }
            self.bytes.extend_from_slice(arrived);
            self.peak_kib = self.peak_kib.max(kib(self.bytes.len()));
            !arrived.is_empty()
        })
    }

    /// Takes the result of a read that was made once every whole frame had been decoded.
    #[inline]
    pub(crate) fn note_read(&mut self, read: io::Result<bool>) -> io::Result<()> {
        let is_between_frames = self.bytes.is_empty() && !self.decoder_holds_some;
        self.at_eof = match read {
            Ok(has_more) => !has_more,
            // Between frames, a TLS peer that leaves without saying so has cut nothing short.
            Err(error) if is_between_frames && is_tls_hang_up(&error) => true,
            Err(error) => return Err(error),
        };
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn next_frame<D: Decoder>(
        &mut self,
        decoder: &mut D,
    ) -> io::Result<Option<D::Item>> {
        if self.is_stuck() {
            return Ok(None);
        }
        let before = (self.bytes.len(), decoder.undecoded_bytes());
        let decoded = match self.at_eof {
            true => decoder.decode_eof(&mut self.bytes),
            false => decoder.decode(&mut self.bytes),
        };
        let after = (self.bytes.len(), decoder.undecoded_bytes());
        self.decoder_holds_some = after.1 > 0;
        self.decoding = match self.decoding {
            _ if decoded.is_ok() || after != before => DecoderState::Working,
            DecoderState::Working => DecoderState::FailedInPlace,
            _ => DecoderState::Stuck,
        };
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
        let held = self.bytes.len();
        if held >= usize::from(self.peak_kib) * KIB / 2 {
            return;
        }
        let mut old = mem::take(&mut self.bytes);
        if held > 0 {
            self.bytes = BytesMut::from(&old[..]);
        }
        old.clear();
        // Reclaiming fails while a frame still shares the buffer.
        let was_small = mem::replace(&mut self.peak_kib, kib(held)) == 1;
        if was_small && old.try_reclaim(KIB) && old.capacity() == KIB {
            let _ = SPARE.try_with(|spare| spare.set(Some(old)));
        }
    }
}

#[inline]
fn kib(bytes: usize) -> u8 {
    u8::try_from(bytes.div_ceil(KIB)).unwrap_or(u8::MAX)
}

/// Charges the task for `read`. A transport from another crate may be ready for ever, and knows of
/// no budget.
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
