//! Frames that end at a sequence of bytes.

use std::io;

use bytes::{Buf, Bytes, BytesMut};

use super::scanner::{Scanner, Terminator, find_byte};
use super::{Decoder, Encoder, FrameError, WriteBuf, split_frame};

/// Frames that each end at a delimiter, which is not part of the frame.
///
/// ```text
/// | a # b | # # | c | # # | # # |   <->   "a#b", "c", ""
/// ```
///
/// # Errors
///
/// Decoding fails for a frame that is [too long](FrameError::TooLong), and goes on with the next.
/// A last frame with no delimiter is [truncated](FrameError::Truncated).
///
/// Encoding refuses a frame that the peer would [end early](FrameError::ContainsDelimiter): one
/// that contains the delimiter, or whose end runs into it, as `a#` does into `##`.
///
/// # Examples
///
/// ```
/// use loopgroup::codec::{Decoder, DelimiterCodec};
///
/// let mut codec = DelimiterCodec::new("\0", 1024);
/// assert_eq!(codec.decode(&mut "one\0two".into())?, Some("one".into()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct DelimiterCodec {
    scanner: Scanner,
    delimiter: Box<[u8]>,
}

impl DelimiterCodec {
    /// Creates a codec that decodes frames of up to `max` bytes, not counting the delimiter.
    ///
    /// The limit does not apply to frames that you encode. Keep the delimiter short: at worst it
    /// is compared at every byte of the input.
    ///
    /// # Panics
    ///
    /// Panics if `delimiter` is empty.
    #[track_caller]
    pub fn new(delimiter: impl AsRef<[u8]>, max: usize) -> Self {
        let delimiter = delimiter.as_ref();
        assert!(
            !delimiter.is_empty(),
            "the delimiter is empty, but must have at least 1 byte"
        );
        Self {
            scanner: Scanner::new(max),
            delimiter: delimiter.into(),
        }
    }

    /// Where a decoder would end `frame`, once the delimiter follows it.
    // With calls along this path, encoding 32 bytes takes three times as long.
    #[inline(always)]
    fn decoded_len(&self, frame: &[u8]) -> usize {
        let delimiter = &*self.delimiter;
        match search(frame, delimiter) {
            Terminator::At(range) => range.start,
            Terminator::NotBefore(offset) => (offset..frame.len())
                .find(|&start| {
                    let sent = frame[start..].iter().chain(delimiter);
                    sent.take(delimiter.len()).eq(delimiter)
                })
                .unwrap_or(frame.len()),
        }
    }
}

impl Decoder for DelimiterCodec {
    type Item = Bytes;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let found = self
            .scanner
            .scan(src, |bytes| search(bytes, &self.delimiter))?;
        Ok(found.map(|delimiter| {
            let frame = split_frame(src, delimiter.start);
            src.advance(delimiter.len());
            frame
        }))
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        match self.decode(src)? {
            None => self.scanner.finish(src),
            frame => Ok(frame),
        }
    }
}

impl Encoder for DelimiterCodec {
    type In = Bytes;

    // With calls along this path, encoding 32 bytes takes three times as long.
    #[inline(always)]
    fn encode(&mut self, frame: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        let offset = self.decoded_len(&frame);
        if offset < frame.len() {
            return Err(FrameError::ContainsDelimiter { offset }.refused());
        }
        dst.put_shared(frame);
        match *self.delimiter {
            // A slice of a known length is copied without a call.
            [only] => dst.put_slice(&[only]),
            ref several => dst.put_slice(several),
        }
        Ok(())
    }
}

// With calls along this path, encoding 32 bytes takes three times as long.
#[inline(always)]
pub(super) fn search(bytes: &[u8], delimiter: &[u8]) -> Terminator {
    let mut from = 0;
    while let Some(offset) = find_byte(delimiter[0], &bytes[from..]) {
        let (start, rest) = (from + offset, &bytes[from + offset..]);
        if delimiter.len() == 1 || rest.starts_with(delimiter) {
            return Terminator::At(start..start + delimiter.len());
        }
        if delimiter.starts_with(rest) {
            return Terminator::NotBefore(start);
        }
        from = start + 1;
    }
    Terminator::NotBefore(bytes.len())
}
