//! A codec over a stream, with no pipeline.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use futures_core::Stream;
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::driver::transport::poll_write_some;
use super::input::{Input, checked_max_unread, poll_charged};
use super::state::queue::DEFAULT_WATERMARKS;
use crate::bootstrap::Reusable;
use crate::codec::{Decoder, Encoder, WriteBuf};
use crate::net::{Channel, ChannelInfo, CloseReason, buffers};

/// Most requests fit in a buffer of this size, which then need not grow.
const FIRST_CAPACITY: usize = 256;

/// A stream and a codec as a [`Stream`] of decoded messages and a [`Sink`] of messages to encode.
///
/// It suits clients, which ask and then wait. Unlike a pipeline it is `Send`, and it writes only
/// when it is flushed or has more than 64 KiB. After a bad frame the stream yields the error and
/// goes on. It ends after a failure of the transport, at [`max_unread`](Self::max_unread), or when
/// the decoder cannot get past an error.
///
/// If it is dropped with output unflushed, the peer gets what had been sent and then a reset.
///
/// ```
/// use futures::{SinkExt, TryStreamExt};
/// use loopgroup::{codec::LinesCodec, net::TcpChannel, pipeline::Framed};
///
/// async fn ask(addr: &str, question: String) -> std::io::Result<Option<String>> {
///     let mut lines = Framed::new(TcpChannel::connect(addr).await?, LinesCodec::new(1024));
///     lines.send(question).await?;
///     lines.try_next().await
/// }
/// ```
///
/// # Cancel safety
///
/// No input is lost when a `next()` is dropped.
pub struct Framed<T, C> {
    /// It is dropped before the transport, whose drop then knows whether output has been lost.
    output: FramedOutput,
    transport: T,
    codec: C,
    input: Input,
    reading: Reading,
}

struct FramedOutput {
    bytes: WriteBuf,
    writing: Writing,
    channel: Option<ChannelInfo>,
}

impl FramedOutput {
    /// Has `encode` add all that it wants to, or on an error nothing.
    fn append(&mut self, encode: impl FnOnce(&mut WriteBuf) -> io::Result<()>) -> io::Result<()> {
        let before = self.bytes.len();
        encode(&mut self.bytes).inspect_err(|_| self.bytes.truncate(before))
    }

    fn cut_short(&self, reason: CloseReason) {
        self.channel.iter().for_each(|it| it.cut_short(reason));
    }
}

impl Drop for FramedOutput {
    fn drop(&mut self) {
        if !self.bytes.is_empty() || self.writing == Writing::Encoded {
            self.cut_short(CloseReason::Cut);
        }
    }
}

#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Writing {
    Flushed,
    /// The encoder may hold something back.
    Encoded,
    /// The encoder has given its last bytes.
    Ended,
    /// The transport has begun to close, after which some refuse to be flushed.
    Closing,
}

/// What the stream looks for next.
#[derive(Clone, Copy)]
enum Reading {
    Bytes,
    Frames,
    Ended,
}

impl<T, C> Framed<T, C> {
    /// Frames `channel` with `codec`.
    pub fn new(channel: T, codec: C) -> Self
    where
        T: Channel,
    {
        let mut framed = Self::from_stream(channel, codec);
        framed.output.channel = Some(framed.transport.info().clone());
        framed
    }

    /// Frames a stream that is not a [`Channel`], such as a file or a compressor. Nothing is reset if output is lost,
    /// so for a connection use [`new`](Self::new), with a [`WithInfo`](crate::net::WithInfo) if need be.
    pub fn from_stream(stream: T, codec: C) -> Self {
        Self {
            output: FramedOutput {
                bytes: WriteBuf::new(),
                writing: Writing::Flushed,
                channel: None,
            },
            transport: stream,
            codec,
            input: Input::default(),
            reading: Reading::Bytes,
        }
    }

    /// As [`Pipeline::max_unread`](super::Pipeline::max_unread).
    ///
    /// # Panics
    ///
    /// Panics if `bytes` is 4 GiB or more.
    #[must_use]
    #[track_caller]
    pub fn max_unread(mut self, bytes: usize) -> Self {
        self.input.limit = checked_max_unread(bytes);
        self
    }

    /// The transport.
    pub fn get_ref(&self) -> &T {
        &self.transport
    }

    /// The transport. Reading or writing it directly bypasses what is buffered here.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.transport
    }

    /// Goes on with another codec, which gets the bytes that this one has not decoded. What a
    /// codec keeps in buffers of its own goes with it, so flush first.
    pub fn with_codec<D>(mut self, codec: D) -> Framed<T, D> {
        self.input.start_afresh();
        Framed {
            transport: self.transport,
            codec,
            input: self.input,
            output: self.output,
            reading: Reading::Frames,
        }
    }

    /// The transport, and the bytes that have been read but not decoded. Flush first: output that
    /// is still queued is dropped, and the channel can then only end in a reset.
    pub fn into_parts(mut self) -> (T, Bytes) {
        (self.transport, self.input.take_unread().freeze())
    }
}

/// Input that is left over, even part of a frame, counts as something that no request asked for.
impl<T: Reusable, C: Decoder + 'static> Reusable for Framed<T, C> {
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_ended = matches!(self.reading, Reading::Ended) || self.input.is_at_eof();
        if has_ended || self.input.len() > 0 || self.codec.undecoded_bytes() > 0 {
            return Poll::Ready(());
        }
        self.transport.poll_broken(cx)
    }
}

/// The codec is never pinned.
impl<T: Unpin, C> Unpin for Framed<T, C> {}

impl<T: AsyncRead + Unpin, C: Decoder> Stream for Framed<T, C> {
    type Item = io::Result<C::Item>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let (input, reading, stream) = (&mut this.input, &mut this.reading, &mut this.transport);
        loop {
            *reading = match reading {
                Reading::Bytes => {
                    let read = ready!(poll_charged(cx, |cx| {
                        buffers::poll_read(Pin::new(stream), cx, buffers::SIZE, |it| input.add(it))
                    }));
                    input.set_at_eof(!read.inspect_err(|_| *reading = Reading::Ended)?);
                    Reading::Frames
                }
                Reading::Frames => {
                    if let Some(frame) = input.next_frame(&mut this.codec)? {
                        return Poll::Ready(Some(Ok(frame)));
                    }
                    if input.is_at_eof() || input.is_stuck() {
                        Reading::Ended
                    } else {
                        Reading::Bytes
                    }
                }
                Reading::Ended => return Poll::Ready(None),
            };
        }
    }
}

impl<T: AsyncWrite + Unpin, C: Encoder> Sink<C::In> for Framed<T, C> {
    type Error = io::Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_write_down_to(cx, DEFAULT_WATERMARKS.1)
    }

    fn start_send(self: Pin<&mut Self>, item: C::In) -> io::Result<()> {
        let Self { output, codec, .. } = self.get_mut();
        if output.bytes.is_empty() {
            output.bytes.tail().reserve(FIRST_CAPACITY);
        }
        output.append(|bytes| codec.encode(item, bytes))?;
        if output.writing == Writing::Flushed {
            output.writing = Writing::Encoded;
        }
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let Self { output, codec, .. } = this;
        if output.writing == Writing::Closing && output.bytes.is_empty() {
            return Poll::Ready(Ok(()));
        }
        if output.writing == Writing::Encoded {
            output.writing = Writing::Flushed;
            let flushed = output.append(|bytes| codec.encode_flush(bytes));
            flushed.inspect_err(|_| output.cut_short(CloseReason::Failed))?;
        }
        ready!(this.poll_write_down_to(cx, 0))?;
        // An idle connection holds no buffer.
        this.output.bytes = WriteBuf::new();
        Pin::new(&mut this.transport).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { output, codec, .. } = &mut *self;
        if output.writing < Writing::Ended {
            output.writing = Writing::Ended;
            let ended =
                output.append(|it| codec.encode_flush(it).and_then(|()| codec.encode_eof(it)));
            ended.inspect_err(|_| output.cut_short(CloseReason::Failed))?;
        }
        ready!(self.as_mut().poll_flush(cx))?;
        self.output.writing = Writing::Closing;
        Pin::new(&mut self.transport).poll_close(cx)
    }
}

impl<T: AsyncWrite + Unpin, C> Framed<T, C> {
    fn poll_write_down_to(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<io::Result<()>> {
        let bytes = &mut self.output.bytes;
        while bytes.len() > len {
            ready!(poll_write_some(cx, &mut self.transport, bytes))?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: fmt::Debug, C: fmt::Debug> fmt::Debug for Framed<T, C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Framed")
            .field("transport", &self.transport)
            .field("codec", &self.codec)
            .finish_non_exhaustive()
    }
}
