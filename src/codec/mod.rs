//! Bytes to frames and back, with no I/O.
//!
//! A [`Decoder`] cuts frames from the bytes that have arrived, and an [`Encoder`] appends frames
//! to a [`WriteBuf`]. Each codec here is both.
//!
//! | Codec | Frame | A frame ends | The limit applies to |
//! | --- | --- | --- | --- |
//! | [`LinesCodec`] | `String` | at LF or CRLF | decoding |
//! | [`ByteLinesCodec`] | `Bytes` | at LF or CRLF | decoding |
//! | [`DelimiterCodec`] | `Bytes` | at a sequence of bytes | decoding |
//! | [`FixedLengthCodec`] | `Bytes` | after a set number of bytes | both directions |
//! | [`LengthFieldCodec`] | `Bytes` | where its header says | both directions |
//! | [`BytesCodec`] | `Bytes` | wherever the read did | decoding |
//!
//! [`Stacked`] puts one codec inside another, as for compressed messages in length-prefixed frames.
//!
//! Apart from [`BytesCodec`], which has no framing, those in the table promise that:
//!
//! - the frames and the errors are the same however the input is split into reads;
//! - a frame over the limit is reported as soon as that is certain, and is then skipped without
//!   being buffered;
//! - the work is linear in the input, even if it arrives a byte at a time;
//! - a frame stays in the buffer, header included, until it is whole, so another decoder can take
//!   over between frames;
//! - input that ends inside a frame is an error, even if that frame was being skipped.
//!
//! Their errors carry a [`FrameError`]. A decoded `Bytes` of 4 KiB or more shares the read buffer's
//! allocation. A smaller one is a copy, so that keeping it does not keep a whole read alive.
//!
//! ```
//! use bytes::BytesMut;
//! use loopgroup::codec::{Decoder, LinesCodec};
//!
//! let mut codec = LinesCodec::new(5);
//! let mut input = BytesMut::from("far too long\nhello\nwor");
//! assert!(codec.decode(&mut input).is_err());
//! assert_eq!(codec.decode(&mut input)?.as_deref(), Some("hello"));
//! assert_eq!(codec.decode(&mut input)?, None);
//!
//! input.extend_from_slice(b"ld\r\n");
//! assert_eq!(codec.decode(&mut input)?.as_deref(), Some("world"));
//! # Ok::<(), std::io::Error>(())
//! ```

// Read the two traits below first, then `write_buf`, which encoders write to, and `fixed_length`, the simplest
// codec. `lines` and `delimiter` share `scanner`. The other files stand alone.

mod delimiter;
mod error;
mod fixed_length;
mod length_field;
mod lines;
mod pass_through;
mod scanner;
mod stacked;
mod write_buf;

use std::io;

use bytes::{Buf, Bytes, BytesMut};

use crate::io_error::invalid_data;

pub use delimiter::DelimiterCodec;
pub use error::FrameError;
pub use fixed_length::FixedLengthCodec;
pub use length_field::LengthFieldCodec;
pub use lines::{ByteLinesCodec, LinesCodec};
pub use pass_through::BytesCodec;
pub use stacked::Stacked;
pub use write_buf::WriteBuf;

#[doc(no_inline)]
pub use bytes;

/// Stops a decoder that has no maximum of its own.
pub(crate) const DEFAULT_MAX_UNREAD: u32 = 64 << 20;

/// Cuts frames from a stream of bytes.
///
/// The caller appends what it reads to a buffer and calls [`decode`](Self::decode) until it
/// returns `Ok(None)`. After the end of the input it does the same with
/// [`decode_eof`](Self::decode_eof). Between calls it may move the unread bytes to another
/// buffer, so a decoder can remember offsets from the start, but not addresses or capacity.
///
/// Only the decoder knows how long a frame may be: it must set a limit, or a peer can grow the
/// buffer without bound.
///
/// # Examples
///
/// ```
/// use std::io;
///
/// use bytes::{Buf, BytesMut};
/// use loopgroup::codec::Decoder;
///
/// struct Samples;
///
/// impl Decoder for Samples {
///     type Item = i16;
///
///     fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<i16>> {
///         Ok((src.len() >= 2).then(|| src.get_i16()))
///     }
/// }
///
/// let mut input = BytesMut::from(&[0, 7, 0][..]);
/// assert_eq!(Samples.decode(&mut input)?, Some(7));
/// assert_eq!(Samples.decode(&mut input)?, None);
/// assert!(Samples.decode_eof(&mut input).is_err());
/// # Ok::<(), io::Error>(())
/// ```
pub trait Decoder {
    /// A decoded frame.
    type Item;

    /// Removes the next frame from the front of `src`, or returns `None` if more input is needed.
    ///
    /// # Errors
    ///
    /// An error is about one frame and the caller may go on, so consume the bad frame or start to
    /// discard it. If the next frame cannot be found, fail without consuming anything: a pipeline
    /// takes two errors in a row that consume nothing as fatal. A handler that takes the first
    /// is offered the second too, so one that answers such an error should also close the channel.
    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Self::Item>>;

    /// Like [`decode`](Self::decode), when no more input will come.
    ///
    /// # Errors
    ///
    /// By default, those of `decode`, and [`FrameError::Truncated`] if bytes are left that make no
    /// frame. Those bytes are removed from `src`.
    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Self::Item>> {
        match self.decode(src)? {
            None => end_input(src, 0),
            frame => Ok(frame),
        }
    }

    /// The message that an empty datagram stands for, or an empty frame when this decoder is the inner one of a
    /// [`Stacked`]. By default there is none, which is right for a decoder that finds its own
    /// boundaries. One that takes each frame whole, as for protobuf, returns its empty message.
    ///
    /// # Errors
    ///
    /// As for [`decode`](Self::decode).
    #[inline]
    fn decode_empty(&mut self) -> io::Result<Option<Self::Item>> {
        Ok(None)
    }

    /// How much input the decoder has moved to a buffer of its own, and has yet to decode.
    ///
    /// A decoder that leaves a frame in `src` until it is whole needs only the default of zero.
    /// Otherwise a pipeline tells by this that an error has consumed something, and that a
    /// [switch of protocol](crate::pipeline::Context::switch_protocol) would lose input.
    #[inline]
    fn undecoded_bytes(&self) -> usize {
        0
    }
}

/// Turns frames into bytes.
///
/// # Examples
///
/// ```
/// use std::io;
///
/// use bytes::{Buf, BufMut};
/// use loopgroup::codec::{Encoder, WriteBuf};
///
/// struct Samples;
///
/// impl Encoder for Samples {
///     type In = i16;
///
///     fn encode(&mut self, sample: i16, dst: &mut WriteBuf) -> io::Result<()> {
///         dst.tail().put_i16(sample);
///         Ok(())
///     }
/// }
///
/// let mut output = WriteBuf::new();
/// Samples.encode(7, &mut output)?;
/// assert_eq!(output.chunk(), [0, 7]);
/// # Ok::<(), io::Error>(())
/// ```
pub trait Encoder {
    /// A frame to encode.
    type In;

    /// Appends `item` to `dst`.
    ///
    /// # Errors
    ///
    /// Fails if the protocol cannot carry `item`. Check before writing, so that an error leaves
    /// `dst` as it was.
    fn encode(&mut self, item: Self::In, dst: &mut WriteBuf) -> io::Result<()>;

    /// Appends whatever the encoder holds back, as a compressor does, since the output is about to
    /// be sent. It may be called with nothing encoded since the last call.
    ///
    /// # Errors
    ///
    /// An error ends the connection.
    #[inline]
    fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        let _ = dst;
        Ok(())
    }

    /// Appends the output's last bytes, such as a trailer. It is called once, when all that was
    /// encoded has been through [`encode_flush`](Self::encode_flush), unless the connection fails.
    ///
    /// # Errors
    ///
    /// An error ends the connection.
    fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        let _ = dst;
        Ok(())
    }

    /// Lets a [broadcast](crate::pipeline::ChannelSet) be encoded once for many channels. Return a number only
    /// if `encode` changes nothing in the encoder, and all encoders of this type with that number make the
    /// same bytes of any frame. By default each channel encodes for itself.
    #[inline]
    fn encoding_id(&self) -> Option<u64> {
        None
    }
}

/// A decoder and an encoder make a codec.
impl<D: Decoder, E> Decoder for (D, E) {
    type Item = D::Item;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<D::Item>> {
        self.0.decode(src)
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<D::Item>> {
        self.0.decode_eof(src)
    }

    fn decode_empty(&mut self) -> io::Result<Option<D::Item>> {
        self.0.decode_empty()
    }

    fn undecoded_bytes(&self) -> usize {
        self.0.undecoded_bytes()
    }
}

/// A decoder and an encoder make a codec.
impl<D, E: Encoder> Encoder for (D, E) {
    type In = E::In;

    fn encode(&mut self, item: E::In, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.encode(item, dst)
    }

    fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.encode_flush(dst)
    }

    fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.encode_eof(dst)
    }

    fn encoding_id(&self) -> Option<u64> {
        self.1.encoding_id()
    }
}

/// `encoding_id` is not passed on, since behind a `dyn` pointer encoders of different types would count as one.
macro_rules! through_pointer {
    ($($pointer:ty),+) => {$(
        impl<C: Decoder + ?Sized> Decoder for $pointer {
            type Item = C::Item;

            fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<C::Item>> {
                (**self).decode(src)
            }

            fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<C::Item>> {
                (**self).decode_eof(src)
            }

            fn decode_empty(&mut self) -> io::Result<Option<C::Item>> {
                (**self).decode_empty()
            }

            fn undecoded_bytes(&self) -> usize {
                (**self).undecoded_bytes()
            }
        }

        impl<C: Encoder + ?Sized> Encoder for $pointer {
            type In = C::In;

            fn encode(&mut self, item: C::In, dst: &mut WriteBuf) -> io::Result<()> {
                (**self).encode(item, dst)
            }

            fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
                (**self).encode_flush(dst)
            }

            fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
                (**self).encode_eof(dst)
            }
        }
    )+};
}

through_pointer!(Box<C>, &mut C);

#[cold]
pub(crate) fn no_frame_in(held: usize, limit: usize) -> io::Error {
    let problem =
        format!("the decoder has found no frame in {held} bytes, and the limit is {limit}");
    invalid_data(problem)
}

/// Removes the first `len` bytes of `src`. A small frame is copied, which costs no more than sharing
/// the buffer does, and lets the rest of that be freed while the frame is kept.
// With calls along this path, decoding 32 bytes takes twice as long.
#[inline(always)]
pub(crate) fn split_frame(src: &mut BytesMut, len: usize) -> Bytes {
    if len >= write_buf::COPY_LIMIT {
        return src.split_to(len).freeze();
    }
    let frame = Bytes::copy_from_slice(&src[..len]);
    src.advance(len);
    frame
}

/// Reports and drops the unfinished frame, if any: `discarded` bytes, followed by those in `src`.
fn end_input<T>(src: &mut BytesMut, discarded: u64) -> io::Result<Option<T>> {
    let received = discarded + src.len() as u64;
    src.clear();
    match received {
        0 => Ok(None),
        _ => Err(FrameError::Truncated { received }.into()),
    }
}
