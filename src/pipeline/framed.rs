//! A codec over a stream, with no pipeline.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io};

use bytes::Bytes;
use futures_core::Stream;
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::input::{Input, byte_limit};
use super::outbox::HIGH_WATERMARK;
use super::output;
use crate::bootstrap::Reusable;
use crate::codec::{DEFAULT_MAX_UNREAD, Decoder, Encoder, WriteBuf};

/// A stream and a codec as a [`Stream`] of decoded messages and a [`Sink`] of messages to encode.
///
/// It suits clients, which ask and then wait. Unlike a pipeline it is `Send`, and it writes only
/// when it is flushed or has more than 64 KiB. After a bad frame the stream yields the error and
/// goes on. It ends after a failure of the transport, at [`max_unread`](Self::max_unread), or when
/// the decoder cannot get past an error.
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
    transport: T,
    codec: C,
    input: Input,
    output: WriteBuf,
    reading: Reading,
    writing: Writing,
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

#[derive(Clone, Copy)]
enum Reading {
    Bytes,
    Frames,
    Ended,
}

impl<T, C> Framed<T, C> {
    /// Frames `transport` with `codec`.
    pub fn new(transport: T, codec: C) -> Self {
        Self {
            transport,
            codec,
            input: Input::new(DEFAULT_MAX_UNREAD),
            output: WriteBuf::new(),
            reading: Reading::Bytes,
            writing: Writing::Flushed,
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
        self.input.limit = byte_limit("max_unread", bytes);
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
            writing: self.writing,
        }
    }

    /// The transport, and the bytes that have been read but not decoded. Flush first: output that
    /// is still queued is dropped.
    pub fn into_parts(mut self) -> (T, Bytes) {
        (self.transport, self.input.take_unread().freeze())
    }
}

/// Input that is left over, even part of a frame, counts as something that no request asked for.
impl<T: Reusable, C: Decoder + 'static> Reusable for Framed<T, C> {
    fn poll_broken(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let has_ended = matches!(self.reading, Reading::Ended);
        if has_ended || !self.input.is_at_rest() || self.codec.undecoded_bytes() > 0 {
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
        let Self {
            transport,
            codec,
            input,
            reading,
            ..
        } = self.get_mut();
        loop {
            *reading = match reading {
                Reading::Bytes => {
                    ready!(input.poll_fill(cx, transport))
                        .inspect_err(|_| *reading = Reading::Ended)?;
                    Reading::Frames
                }
                Reading::Frames => {
                    if let Some(frame) = input.next_frame(codec)? {
                        return Poll::Ready(Some(Ok(frame)));
                    }
                    if input.has_ended() {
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
        self.get_mut()
            .poll_write_down_to(cx, HIGH_WATERMARK as usize)
    }

    fn start_send(self: Pin<&mut Self>, item: C::In) -> io::Result<()> {
        let this = self.get_mut();
        if this.writing == Writing::Flushed {
            this.writing = Writing::Encoded;
        }
        output::append(&mut this.output, |output| this.codec.encode(item, output))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if this.writing == Writing::Closing && this.output.is_empty() {
            return Poll::Ready(Ok(()));
        }
        if this.writing == Writing::Encoded {
            this.writing = Writing::Flushed;
            output::append(&mut this.output, |output| this.codec.encode_flush(output))?;
        }
        ready!(this.poll_write_down_to(cx, 0))?;
        output::release(&mut this.output);
        Pin::new(&mut this.transport).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = &mut *self;
        if this.writing < Writing::Ended {
            this.writing = Writing::Ended;
            output::append(&mut this.output, |output| {
                this.codec.encode_flush(output)?;
                this.codec.encode_eof(output)
            })?;
        }
        ready!(self.as_mut().poll_flush(cx))?;
        self.writing = Writing::Closing;
        Pin::new(&mut self.transport).poll_close(cx)
    }
}

impl<T: AsyncWrite + Unpin, C> Framed<T, C> {
    fn poll_write_down_to(&mut self, cx: &mut Context<'_>, bytes: usize) -> Poll<io::Result<()>> {
        while self.output.len() > bytes {
            ready!(output::poll_write_some(
                cx,
                Pin::new(&mut self.transport),
                &mut self.output
            ))?;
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
