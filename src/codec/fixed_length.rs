//! Frames that all have one size.

use std::io;

use bytes::{Bytes, BytesMut};

use super::{Decoder, Encoder, FrameError, WriteBuf, split_frame};

/// Frames that all have the same size.
///
/// ```text
/// | a b c | d e f |   <->   "abc", "def"
/// ```
///
/// # Errors
///
/// A short last frame is [truncated](FrameError::Truncated). Encoding refuses a frame of
/// [any other size](FrameError::WrongSize), which would shift every frame after it.
///
/// # Examples
///
/// ```
/// use loopgroup::codec::{Decoder, FixedLengthCodec};
///
/// let frame = FixedLengthCodec::new(3).decode(&mut "abcde".into())?;
/// assert_eq!(frame, Some("abc".into()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct FixedLengthCodec {
    size: usize,
}

impl FixedLengthCodec {
    /// Creates a codec for frames of exactly `size` bytes.
    ///
    /// # Panics
    ///
    /// Panics if `size` is 0.
    #[track_caller]
    pub fn new(size: usize) -> Self {
        assert!(size > 0, "the frame size is 0, but must be at least 1");
        Self { size }
    }
}

impl Decoder for FixedLengthCodec {
    type Item = Bytes;

    #[inline]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        Ok((src.len() >= self.size).then(|| split_frame(src, self.size)))
    }
}

impl Encoder for FixedLengthCodec {
    type In = Bytes;

    #[inline]
    fn encode(&mut self, frame: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        let (size, expected) = (frame.len(), self.size);
        if size != expected {
            return Err(FrameError::WrongSize { size, expected }.refused());
        }
        dst.put_shared(frame);
        Ok(())
    }
}
