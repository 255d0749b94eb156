//! One codec inside another.

use std::{fmt, io, mem};

use bytes::{Bytes, BytesMut};

use super::{DEFAULT_MAX_UNREAD, Decoder, Encoder, WriteBuf, no_frame_in};

use crate::io_error::invalid_data;
use crate::net::buffers;

/// One codec inside another: the frames that `Outer` decodes are the input of `Inner`, and what
/// `Inner` encodes goes out in frames of `Outer`.
///
/// ```text
/// bytes -> Outer -> frames, joined -> Inner -> messages
/// bytes <- Outer <- one frame each <- Inner <- messages
/// ```
///
/// `Inner` gets one frame at a time, and the next only when it asks for more. So its messages may
/// span frames or share one, and a decoder that takes all of its input sees exactly one frame.
/// An error of `Outer`'s in the middle of a message is final, since the two ends of that message
/// must not be joined.
///
/// A message that `Inner` encodes as no bytes goes out as an empty frame, unless `Inner` is
/// [a stream](Self::max_encoded_frame). An empty frame that comes between two messages is given
/// to [`Decoder::decode_empty`].
///
/// ```
/// use loopgroup::codec::{Decoder, LengthFieldCodec, LinesCodec, Stacked};
///
/// let mut codec = Stacked::new(LengthFieldCodec::new(255).width(1), LinesCodec::new(80));
/// let mut input = b"\x05one\nt\x03wo\n"[..].into();
/// assert_eq!(codec.decode(&mut input)?.as_deref(), Some("one"));
/// assert_eq!(codec.decode(&mut input)?.as_deref(), Some("two"));
/// # Ok::<(), std::io::Error>(())
/// ```
#[derive(Clone)]
pub struct Stacked<Outer, Inner> {
    outer: Outer,
    inner: Inner,
    /// What `outer` has decoded and `inner` has not.
    unread: BytesMut,
    max_unread: usize,
    /// Set if `inner` is a stream, whose frames are not messages.
    max_encoded_frame: Option<usize>,
    /// Whether a frame has been lost from the middle of a message.
    has_gap: bool,
    /// Whether `outer` has given its last frame, so that `inner` is at the end of its input.
    outer_has_ended: bool,
}

impl<Outer, Inner> Stacked<Outer, Inner> {
    /// Puts `inner` inside `outer`, which is the one next to the transport.
    pub fn new(outer: Outer, inner: Inner) -> Self {
        Self {
            outer,
            inner,
            unread: BytesMut::new(),
            max_unread: DEFAULT_MAX_UNREAD as usize,
            max_encoded_frame: None,
            has_gap: false,
            outer_has_ended: false,
        }
    }

    /// Fails for good when `Inner` has found no message in more than this many bytes, as when a
    /// small input is inflated without end. The default is 64 MiB.
    #[must_use]
    pub fn max_unread(mut self, bytes: usize) -> Self {
        self.max_unread = bytes;
        self
    }

    /// Treats `Inner` as a stream, such as a compressor, that may hold output back and then give any
    /// amount. What it encodes is cut into frames of up to `bytes`, which should be `Outer`'s limit,
    /// and no frame is empty. By default each message is one frame.
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is 0.
    #[must_use]
    #[track_caller]
    pub fn max_encoded_frame(mut self, bytes: usize) -> Self {
        assert!(
            bytes > 0,
            "the maximum frame size is 0, but must be at least 1"
        );
        self.max_encoded_frame = Some(bytes);
        self
    }
}

impl<Outer: Decoder<Item: AsRef<[u8]>>, Inner: Decoder> Stacked<Outer, Inner> {
    /// Feeds `inner` with the frames that `next_frame` gives, until it has a message.
    fn pull(
        &mut self,
        mut next_frame: impl FnMut(&mut Outer) -> io::Result<Option<Outer::Item>>,
    ) -> io::Result<Option<Inner::Item>> {
        if self.has_gap {
            let problem = "a frame was lost from the middle of a message";
            return Err(invalid_data(problem));
        }
        loop {
            if let Some(message) = self.inner.decode(&mut self.unread)? {
                return Ok(Some(message));
            }
            if self.unread.len() > self.max_unread {
                return Err(no_frame_in(self.unread.len(), self.max_unread));
            }
            let frame = next_frame(&mut self.outer);
            let is_in_message = self.unread.len() + self.inner.undecoded_bytes() > 0;
            self.has_gap = frame.is_err() && is_in_message;
            let Some(frame) = frame? else {
                if self.unread.is_empty() {
                    // An idle connection holds no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(None);
            };
            if frame.as_ref().is_empty()
                && !is_in_message
                && let Some(message) = self.inner.decode_empty()?
            {
                return Ok(Some(message));
            }
            self.unread.extend_from_slice(frame.as_ref());
        }
    }
}

impl<Outer: Decoder<Item: AsRef<[u8]>>, Inner: Decoder> Decoder for Stacked<Outer, Inner> {
    type Item = Inner::Item;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<Inner::Item>> {
        self.outer_has_ended = false;
        self.pull(|outer| outer.decode(src))
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<Inner::Item>> {
        if !self.outer_has_ended
            && let Some(message) = self.pull(|outer| outer.decode_eof(src))?
        {
            return Ok(Some(message));
        }
        self.outer_has_ended = true;
        self.inner.decode_eof(&mut self.unread)
    }

    fn decode_empty(&mut self) -> io::Result<Option<Inner::Item>> {
        let mut frame = self.outer.decode_empty().transpose();
        self.pull(|_| frame.take().transpose())
    }

    fn undecoded_bytes(&self) -> usize {
        self.outer.undecoded_bytes() + self.unread.len() + self.inner.undecoded_bytes()
    }
}

impl<Outer: Encoder<In: From<Bytes>>, Inner: Encoder> Stacked<Outer, Inner> {
    /// Makes frames of what `encode` gets from `inner`. Returns whether it got anything.
    fn wrap(
        &mut self,
        dst: &mut WriteBuf,
        encode: impl FnOnce(&mut Inner, &mut WriteBuf) -> io::Result<()>,
    ) -> io::Result<bool> {
        let mut frame = WriteBuf::new();
        *frame.tail() = buffers::take();
        encode(&mut self.inner, &mut frame)?;
        let mut rest = frame.take_whole();
        buffers::give_back(mem::take(frame.tail()));
        let has_output = !rest.is_empty();
        let most = self.max_encoded_frame.unwrap_or(usize::MAX);
        while !rest.is_empty() {
            let frame = rest.split_to(rest.len().min(most));
            self.outer.encode(frame.into(), dst)?;
        }
        Ok(has_output)
    }
}

impl<Outer: Encoder<In: From<Bytes>>, Inner: Encoder> Encoder for Stacked<Outer, Inner> {
    type In = Inner::In;

    fn encode(&mut self, item: Inner::In, dst: &mut WriteBuf) -> io::Result<()> {
        let has_output = self.wrap(dst, |inner, frame| inner.encode(item, frame))?;
        if !has_output && self.max_encoded_frame.is_none() {
            self.outer.encode(Bytes::new().into(), dst)?;
        }
        Ok(())
    }

    fn encode_flush(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.wrap(dst, Inner::encode_flush)?;
        self.outer.encode_flush(dst)
    }

    fn encode_eof(&mut self, dst: &mut WriteBuf) -> io::Result<()> {
        self.wrap(dst, Inner::encode_eof)?;
        self.outer.encode_flush(dst)?;
        self.outer.encode_eof(dst)
    }
}

impl<Outer: fmt::Debug, Inner: fmt::Debug> fmt::Debug for Stacked<Outer, Inner> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stacked")
            .field("outer", &self.outer)
            .field("inner", &self.inner)
            .finish_non_exhaustive()
    }
}
