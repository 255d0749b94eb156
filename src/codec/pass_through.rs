//! No framing at all.

use std::io;

use bytes::{Bytes, BytesMut};

use super::{Decoder, Encoder, WriteBuf, split_frame};

/// Passes bytes on as they arrive, and writes them as they are.
///
/// ```text
/// read | a b c |, read | d e |   ->   "abc", "de"
/// ```
///
/// A frame is never empty, and its boundaries mean nothing: they follow the reads. Nothing is held
/// back and nothing fails. Inside a [`Stacked`](super::Stacked) it gives the outer codec's frames,
/// empty ones too.
///
/// ```
/// use loopgroup::codec::{BytesCodec, Decoder};
///
/// assert_eq!(BytesCodec::new().decode(&mut "abc".into())?, Some("abc".into()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct BytesCodec {
    max: usize,
}

impl BytesCodec {
    /// Creates a codec that makes one frame of all that has arrived.
    pub const fn new() -> Self {
        Self { max: usize::MAX }
    }

    /// Decodes a longer read as several frames of up to `max` bytes.
    ///
    /// # Panics
    ///
    /// Panics if `max` is 0.
    #[must_use]
    #[track_caller]
    pub fn max_frame(mut self, max: usize) -> Self {
        assert!(
            max > 0,
            "the maximum frame size is 0, but must be at least 1"
        );
        self.max = max;
        self
    }
}

impl Default for BytesCodec {
    fn default() -> Self {
        Self::new()
    }
}

impl Decoder for BytesCodec {
    type Item = Bytes;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let size = src.len().min(self.max);
        Ok((size > 0).then(|| split_frame(src, size)))
    }

    fn decode_empty(&mut self) -> io::Result<Option<Bytes>> {
        Ok(Some(Bytes::new()))
    }
}

impl Encoder for BytesCodec {
    type In = Bytes;

    #[inline]
    fn encode(&mut self, bytes: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        dst.put_shared(bytes);
        Ok(())
    }
}
