//! Codecs written for tokio-util 0.7, as this crate's codecs. Needs the `tokio-util` feature.

use std::marker::PhantomData;
use std::{fmt, io};

use bytes::BytesMut;

use crate::codec::{Decoder, Encoder, WriteBuf};
use crate::io_error::BoxError;

/// A tokio-util codec, for use in a pipeline.
///
/// Such a codec may encode several types, and `Out` is the one that it is to encode here. Its
/// errors become `io::Error`s that carry the original, of kind `InvalidData` when decoding and
/// `InvalidInput` when encoding. One that is an `io::Error` already stays as it is.
///
/// The limit on a frame's size is the codec's own. `tokio_util::codec::LinesCodec::new()` has none.
///
/// ```
/// use loopgroup::codec::Decoder;
/// use loopgroup::interop::tokio_util07::Codec;
/// use tokio_util::codec::LinesCodec;
///
/// let mut codec = Codec::<_, String>::new(LinesCodec::new_with_max_length(1024));
/// assert_eq!(codec.decode(&mut "hello\n".into())?.as_deref(), Some("hello"));
/// # std::io::Result::Ok(())
/// ```
pub struct Codec<C, Out> {
    codec: C,
    out: PhantomData<fn(Out)>,
}

impl<C, Out> Codec<C, Out> {
    /// Wraps `codec`.
    pub fn new(codec: C) -> Self {
        Self {
            codec,
            out: PhantomData,
        }
    }

    /// The tokio-util codec.
    pub fn get_ref(&self) -> &C {
        &self.codec
    }

    /// The tokio-util codec.
    pub fn get_mut(&mut self) -> &mut C {
        &mut self.codec
    }

    /// Gives the tokio-util codec back.
    pub fn into_inner(self) -> C {
        self.codec
    }
}

impl<C: tokio_util::codec::Decoder<Error: Into<BoxError>>, Out> Decoder for Codec<C, Out> {
    type Item = C::Item;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<C::Item>> {
        self.codec
            .decode(src)
            .map_err(|error| to_io_error(error.into(), io::ErrorKind::InvalidData))
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<C::Item>> {
        self.codec
            .decode_eof(src)
            .map_err(|error| to_io_error(error.into(), io::ErrorKind::InvalidData))
    }
}

impl<C: tokio_util::codec::Encoder<Out, Error: Into<BoxError>>, Out> Encoder for Codec<C, Out> {
    type In = Out;

    fn encode(&mut self, item: Out, dst: &mut WriteBuf) -> io::Result<()> {
        let tail = dst.tail();
        let before = tail.len();
        self.codec.encode(item, tail).map_err(|error| {
            // Half a frame would garble all that follow.
            tail.truncate(before);
            to_io_error(error.into(), io::ErrorKind::InvalidInput)
        })
    }
}

#[cold]
fn to_io_error(error: BoxError, kind: io::ErrorKind) -> io::Error {
    error
        .downcast()
        .map_or_else(|other| io::Error::new(kind, other), |error| *error)
}

impl<C: Clone, Out> Clone for Codec<C, Out> {
    fn clone(&self) -> Self {
        Self::new(self.codec.clone())
    }
}

impl<C: fmt::Debug, Out> fmt::Debug for Codec<C, Out> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Codec").field(&self.codec).finish()
    }
}
