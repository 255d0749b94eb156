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
//! Apart from [`BytesCodec`], which has no framing, they all promise that:
//!
//! - the frames and the errors are the same however the input is split into reads;
//! - a frame over the limit is reported as soon as that is certain, and is then skipped without
//!   being buffered;
//! - the work is linear in the input, even if it arrives a byte at a time;
//! - a frame stays in the buffer, header included, until it is whole, so another decoder can take
//!   over between frames;
//! - input that ends inside a frame is an error, even if that frame was being skipped.
//!
//! Their errors carry a [`FrameError`]. A decoded `Bytes` shares the read buffer's allocation and
//! keeps all of it alive, so copy a small frame that you store for long.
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

mod delimiter;
mod error;
mod fixed_length;
mod length_field;
mod lines;
mod pass_through;
mod scanner;
mod write_buf;

use std::io;

use bytes::BytesMut;

pub use delimiter::DelimiterCodec;
pub use error::FrameError;
pub use fixed_length::FixedLengthCodec;
pub use length_field::LengthFieldCodec;
pub use lines::{ByteLinesCodec, LinesCodec};
pub use pass_through::BytesCodec;
pub use write_buf::WriteBuf;

#[doc(no_inline)]
pub use bytes;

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
    /// takes two errors in a row that consume nothing as fatal.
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
}

/// A decoder and an encoder make a codec.
impl<D, E: Encoder> Encoder for (D, E) {
    type In = E::In;

    fn encode(&mut self, item: E::In, dst: &mut WriteBuf) -> io::Result<()> {
        self.1.encode(item, dst)
    }
}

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
        }

        impl<C: Encoder + ?Sized> Encoder for $pointer {
            type In = C::In;

            fn encode(&mut self, item: C::In, dst: &mut WriteBuf) -> io::Result<()> {
                (**self).encode(item, dst)
            }
        }
    )+};
}

through_pointer!(Box<C>, &mut C);

/// Reports and drops the unfinished frame, if any: `discarded` bytes, followed by those in `src`.
fn end_input<T>(src: &mut BytesMut, discarded: u64) -> io::Result<Option<T>> {
    let received = discarded + src.len() as u64;
    src.clear();
    match received {
        0 => Ok(None),
        _ => Err(FrameError::Truncated { received }.into()),
    }
}
