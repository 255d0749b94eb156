//! Frames whose header gives their length.

use std::{io, mem};

use bytes::{Buf, Bytes, BytesMut};

use super::{Decoder, Encoder, FrameError, WriteBuf, end_input, split_frame};

/// Frames whose header has a field that gives their length.
///
/// ```text
/// |<- offset ->|<- width ->|<- length + adjustment ->|
/// |   prefix   |  length   |          body           |
/// |<------- strip -------->|<---- decoded frame ---->|
/// ```
///
/// By default there is no prefix, and the field is 4 bytes, big-endian, counts the body, and is
/// stripped. Some layouts, each with the body `hi`:
///
/// | Settings | On the wire | Decodes to | Encoded from |
/// | --- | --- | --- | --- |
/// | none | `00 00 00 02 h i` | `h i` | `h i` |
/// | `.width(2).little_endian()` | `02 00 h i` | `h i` | `h i` |
/// | `.width(2).adjustment(-2)`: the length counts itself | `00 04 h i` | `h i` | `h i` |
/// | `.width(1).adjustment(1)`: an uncounted tag follows it | `02 T h i` | `T h i` | `T h i` |
/// | `.offset(1).width(1).strip(0)`: a tag precedes it | `T 02 h i` | `T 02 h i` | `T h i` |
///
/// The encoder takes the prefix and the body, and inserts the length between them. So it is the
/// exact inverse of the decoder when there is no prefix and just the length is stripped.
///
/// # Errors
///
/// Decoding fails for a frame that is [too long](FrameError::TooLong) or
/// [shorter than the bytes to strip](FrameError::TooShort). It then skips as many bytes as the
/// header announced, however many that is, and goes on. A length that the adjustment makes
/// negative is [out of range](FrameError::LengthOutOfRange): no next frame can be found, so every
/// later call fails too. Memory is never reserved on the word of a header.
///
/// Encoding refuses a frame that this decoder would, one that is shorter than the prefix, and one
/// whose length does not fit the field.
///
/// # Examples
///
/// ```
/// use bytes::{Buf, BytesMut};
/// use loopgroup::codec::{Decoder, Encoder, LengthFieldCodec, WriteBuf};
///
/// let mut codec = LengthFieldCodec::new(1024).width(2);
/// let mut output = WriteBuf::new();
/// codec.encode("hi".into(), &mut output)?;
/// assert_eq!(output.chunk(), b"\x00\x02hi");
/// assert_eq!(codec.decode(&mut BytesMut::from(output.chunk()))?, Some("hi".into()));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct LengthFieldCodec {
    max: usize,
    offset: u16,
    width: u8,
    little_endian: bool,
    adjustment: i32,
    strip: Option<u16>,
    /// Bytes dropped of a bad frame that has not ended yet, and bytes of it still to drop.
    discarded: u64,
    to_discard: u64,
}

impl LengthFieldCodec {
    /// Creates a codec for frames of up to `max` bytes, not counting those stripped.
    pub const fn new(max: usize) -> Self {
        Self {
            max,
            offset: 0,
            width: 4,
            little_endian: false,
            adjustment: 0,
            strip: None,
            discarded: 0,
            to_discard: 0,
        }
    }

    /// Sets how many bytes come before the length field. The default is 0.
    ///
    /// # Panics
    ///
    /// Panics if `offset` is over 65,535.
    #[must_use]
    #[track_caller]
    pub fn offset(mut self, offset: usize) -> Self {
        self.offset = header_size("the length field's offset", offset);
        self
    }

    /// Sets the size in bytes of the length field, an unsigned integer. The default is 4.
    ///
    /// # Panics
    ///
    /// Panics unless `width` is from 1 to 8.
    #[must_use]
    #[track_caller]
    pub fn width(mut self, width: usize) -> Self {
        assert!(
            (1..=8).contains(&width),
            "the length field's width is {width}, but must be in 1..=8"
        );
        self.width = width as u8;
        self
    }

    /// Puts the length's least significant byte first. The default is big-endian.
    #[must_use]
    pub fn little_endian(mut self) -> Self {
        self.little_endian = true;
        self
    }

    /// Sets what to add to the length to get the number of bytes after the field. The default is 0.
    ///
    /// The decoder adds it, and the encoder subtracts it, so both ends use the same value. With
    /// `adjustment(-2)`, a body of 5 bytes is sent with a length of 7. Netty's
    /// `LengthFieldPrepender` adds its adjustment instead, so change that one's sign.
    #[must_use]
    pub fn adjustment(mut self, adjustment: i32) -> Self {
        self.adjustment = adjustment;
        self
    }

    /// Sets how many bytes the decoder removes from the front of a frame. The default is
    /// everything up to the end of the length field.
    ///
    /// # Panics
    ///
    /// Panics if `strip` is over 65,535.
    #[must_use]
    #[track_caller]
    pub fn strip(mut self, strip: usize) -> Self {
        self.strip = Some(header_size("the number of bytes to strip", strip));
        self
    }

    fn field_end(&self) -> usize {
        usize::from(self.offset) + usize::from(self.width)
    }

    fn stripped(&self) -> usize {
        self.strip.map_or(self.field_end(), usize::from)
    }

    /// Checks that the field can hold `length`, and that the body's size is not negative.
    fn check_length(&self, length: i128) -> Result<u64, FrameError> {
        let minimum = u64::from(self.adjustment.min(0).unsigned_abs());
        let maximum = u64::MAX >> (64 - 8 * self.width);
        u64::try_from(length)
            .ok()
            .filter(|length| (minimum..=maximum).contains(length))
            .ok_or(FrameError::LengthOutOfRange {
                length,
                minimum,
                maximum,
            })
    }

    /// Checks a frame of `wire_size` bytes, and returns its size once stripped.
    fn check_size(&self, wire_size: i128) -> Result<usize, FrameError> {
        let (minimum, limit) = (self.stripped(), self.max);
        match wire_size - minimum as i128 {
            ..0 => Err(FrameError::TooShort {
                size: wire_size as usize,
                minimum,
            }),
            size if size > limit as i128 => Err(FrameError::TooLong {
                size: saturate(size),
                limit,
            }),
            size => Ok(size as usize),
        }
    }

    /// Drops what `src` holds of a bad frame. If that frame goes on, `src` is left empty.
    #[cold]
    fn discard(&mut self, src: &mut BytesMut) {
        let count = self.to_discard.min(src.len() as u64);
        src.advance(count as usize);
        self.to_discard -= count;
        self.discarded += count;
        if self.to_discard == 0 {
            self.discarded = 0;
        }
    }
}

impl Decoder for LengthFieldCodec {
    type Item = Bytes;

    // With calls along this path, decoding 32 bytes takes twice as long.
    #[inline(always)]
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if self.to_discard > 0 {
            self.discard(src);
        }
        let Some(field) = src.get(self.offset.into()..self.field_end()) else {
            return Ok(None);
        };
        let append = |length: u64, byte: &u8| length << 8 | u64::from(*byte);
        let length = i128::from(match self.little_endian {
            true => field.iter().rev().fold(0, append),
            false => field.iter().fold(0, append),
        });
        self.check_length(length)?;

        let wire_size = self.field_end() as i128 + length + i128::from(self.adjustment);
        let size = self.check_size(wire_size).inspect_err(|_| {
            self.to_discard = saturate(wire_size);
            self.discard(src);
        })?;
        if (src.len() as i128) < wire_size {
            return Ok(None);
        }
        src.advance(self.stripped());
        Ok(Some(split_frame(src, size)))
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if let Some(frame) = self.decode(src)? {
            return Ok(Some(frame));
        }
        self.to_discard = 0;
        end_input(src, mem::take(&mut self.discarded))
    }
}

impl Encoder for LengthFieldCodec {
    type In = Bytes;

    // With calls along this path, encoding 32 bytes takes three times as long.
    #[inline(always)]
    fn encode(&mut self, mut frame: Bytes, dst: &mut WriteBuf) -> io::Result<()> {
        let (size, offset) = (frame.len(), usize::from(self.offset));
        let Some(body) = size.checked_sub(offset) else {
            let minimum = offset;
            return Err(FrameError::TooShort { size, minimum }.refused());
        };
        let length = self
            .check_size(size as i128 + i128::from(self.width))
            .and_then(|_| self.check_length(body as i128 - i128::from(self.adjustment)))
            .map_err(FrameError::refused)?;

        if offset > 0 {
            dst.put_slice(&frame[..offset]);
            frame.advance(offset);
        }
        // Eight bytes are copied without a call, and those beyond the field are cut off again.
        let (tail, width) = (dst.tail(), usize::from(self.width));
        tail.extend_from_slice(&match self.little_endian {
            true => length.to_le_bytes(),
            false => (length << (64 - 8 * width)).to_be_bytes(),
        });
        tail.truncate(tail.len() - (8 - width));
        dst.put_shared(frame);
        Ok(())
    }
}

#[track_caller]
fn header_size(name: &str, value: usize) -> u16 {
    let Ok(value) = u16::try_from(value) else {
        panic!("{name} is {value}, but must be at most {}", u16::MAX);
    };
    value
}

/// An 8-byte length plus its header can pass `u64::MAX`, which is more than any stream carries.
fn saturate(size: i128) -> u64 {
    u64::try_from(size).unwrap_or(u64::MAX)
}
