//! One codec inside another.

use std::{fmt, io};

use bytes::{Bytes, BytesMut};

use super::{DEFAULT_MAX_UNREAD, Decoder, Encoder, WriteBuf, no_frame_in};

use crate::io_error::invalid_data;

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
/// An empty frame carries nothing, in either direction. Where that is a message, as in protobuf,
/// convert with [`handler_fn`](crate::pipeline::Pipeline::handler_fn) and
/// [`outbound_fn`](crate::pipeline::Pipeline::outbound_fn) instead. An error of `Outer`'s in the
/// middle of a message is final, since the two ends of that message must not be joined.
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
    max_encoded_frame: usize,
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
            max_encoded_frame: usize::MAX,
            has_gap: false,
            outer_has_ended: false,
        }
    }

    /// Puts one more codec inside these two.
    #[must_use]
    pub fn stack<Next>(self, innermost: Next) -> Stacked<Self, Next> {
        Stacked::new(self, innermost)
    }

    /// Fails for good when `Inner` has found no message in more than this many bytes, as when a
    /// small input is inflated without end. The default is 64 MiB.
    #[must_use]
    pub fn max_unread(mut self, bytes: usize) -> Self {
        self.max_unread = bytes;
        self
    }

    /// Cuts what `Inner` encodes into frames of up to `bytes`. Set this to `Outer`'s limit if `Inner`
    /// is a stream, such as a compressor, whose flush can give any amount. By default nothing is cut.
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
        self.max_encoded_frame = bytes;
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
            self.has_gap = frame.is_err() && self.unread.len() + self.inner.undecoded_bytes() > 0;
            let Some(frame) = frame? else {
                if self.unread.is_empty() {
                    // An idle connection holds no buffer.
                    self.unread = BytesMut::new();
                }
                return Ok(None);
            };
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

    fn undecoded_bytes(&self) -> usize {
        self.outer.undecoded_bytes() + self.unread.len() + self.inner.undecoded_bytes()
    }
}

impl<Outer: Encoder<In: From<Bytes>>, Inner: Encoder> Stacked<Outer, Inner> {
    /// Makes frames of what `encode` gets from `inner`.
    fn wrap(
        &mut self,
        dst: &mut WriteBuf,
        encode: impl FnOnce(&mut Inner, &mut WriteBuf) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut frame = WriteBuf::new();
        encode(&mut self.inner, &mut frame)?;
        let mut rest = frame.into_bytes();
        while !rest.is_empty() {
            let frame = rest.split_to(rest.len().min(self.max_encoded_frame));
            self.outer.encode(frame.into(), dst)?;
        }
        Ok(())
    }
}

impl<Outer: Encoder<In: From<Bytes>>, Inner: Encoder> Encoder for Stacked<Outer, Inner> {
    type In = Inner::In;

    fn encode(&mut self, item: Inner::In, dst: &mut WriteBuf) -> io::Result<()> {
        self.wrap(dst, |inner, frame| inner.encode(item, frame))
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
