//! A transport of messages as a channel.

use std::marker::PhantomData;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::{fmt, io, iter};

use bytes::{Buf, Bytes};
use futures_core::{Stream, TryStream};
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::boxed::BoxChannel;
use crate::event_loop::budget;
use crate::io_error::BoxError;
use crate::net::{Channel, ChannelInfo, connection::flag};

/// The most bytes that one written message carries.
const LARGEST_WRITE: usize = 64 * 1024;

/// A transport of messages, with the identity of the channel that it runs on.
///
/// The transport is a `Stream` of results and a `Sink`. So is this, with `io::Error` as its error.
/// Give it to [`Pipeline::messages`](crate::pipeline::Pipeline::messages) for whole messages, or
/// call [`into_byte_channel`](Self::into_byte_channel) for a protocol that only uses them to carry its bytes.
///
/// For a WebSocket, prefer the `websocket` feature. Another crate's has no half-close, so a pipeline drops
/// what is written after the peer's Close, and a hang-up counts as one. tungstenite queues answers to pings
/// without limit, unless its `max_write_buffer_size` is set.
///
/// ```
/// use loopgroup::codec::{LengthFieldCodec, LinesCodec};
/// use loopgroup::net::{Channel, MessageChannel, TcpChannel};
/// use loopgroup::pipeline::{Framed, Pipeline};
///
/// async fn serve(channel: TcpChannel) -> std::io::Result<()> {
///     let info = channel.info().clone();
///     let frames = Framed::new(channel, LengthFieldCodec::new(65_536));
///     let bytes = MessageChannel::new(frames, info).into_byte_channel(Ok, |bytes| bytes);
///     let lines = Pipeline::new(bytes).codec(LinesCodec::new(1024));
///     lines.run(async |line, ctx| ctx.write(line).await).await
/// }
/// ```
pub struct MessageChannel<T> {
    transport: T,
    info: ChannelInfo,
}

impl<T> MessageChannel<T> {
    /// Joins `transport` and the [info](Channel::info) of the channel that it runs on. For one that
    /// runs on no channel, make a [new](ChannelInfo::new) info.
    pub fn new(transport: T, info: ChannelInfo) -> Self {
        Self { transport, info }
    }

    /// The transport.
    pub fn get_ref(&self) -> &T {
        &self.transport
    }

    /// A stream of the bytes that the messages carry, whose boundaries then mean nothing.
    ///
    /// `unwrap` gives a received message's bytes: none to pass over it, as for a ping, or an error
    /// to fail the read. `wrap` makes a message of up to 64 KiB that are written. To timeouts, only
    /// carried bytes are activity. A WebSocket closes with no status.
    pub fn into_byte_channel<M: 'static>(
        self,
        unwrap: impl FnMut(T::Ok) -> io::Result<Bytes> + Send + 'static,
        wrap: impl FnMut(Bytes) -> M + Send + 'static,
    ) -> BoxChannel
    where
        T: TryStream<Error: Into<BoxError>> + Sink<M, Error: Into<BoxError>>,
        T: Unpin + Send + 'static,
    {
        BoxChannel::new(CarriedBytes {
            messages: self,
            unwrap,
            wrap,
            unread: Bytes::new(),
            written: PhantomData,
        })
    }
}

impl<T> Channel for MessageChannel<T> {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }
}

impl<T: TryStream<Error: Into<BoxError>> + Unpin> Stream for MessageChannel<T> {
    type Item = io::Result<T::Ok>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let next = Pin::new(&mut self.transport).try_poll_next(cx);
        match ready!(next).map(|next| next.map_err(as_io_error)) {
            // A WebSocket's library calls a hang-up a breach of its protocol.
            Some(Err(error))
                if error.kind() == io::ErrorKind::Other && self.info.has(flag::INPUT_ENDED) =>
            {
                Poll::Ready(None)
            }
            next => Poll::Ready(next),
        }
    }
}

impl<M, T: Sink<M, Error: Into<BoxError>> + Unpin> Sink<M> for MessageChannel<T> {
    type Error = io::Error;

    fn poll_ready(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let ready = Pin::new(&mut self.transport).poll_ready(cx);
        ready.map_err(as_io_error)
    }

    fn start_send(mut self: Pin<&mut Self>, message: M) -> io::Result<()> {
        let sent = Pin::new(&mut self.transport).start_send(message);
        sent.map_err(as_io_error)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.transport).poll_flush(cx);
        flushed.map_err(as_io_error)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = Pin::new(&mut self.transport).poll_close(cx);
        closed.map_err(as_io_error)
    }
}

impl<T> fmt::Debug for MessageChannel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("MessageChannel").field(&self.info).finish()
    }
}

/// Keeps the kind of an I/O error among the causes, so that a reset still reads as one.
#[cold]
fn as_io_error(error: impl Into<BoxError>) -> io::Error {
    let error = match error.into().downcast::<io::Error>() {
        Ok(error) => return *error,
        Err(other) => other,
    };
    let mut causes = iter::successors(error.source(), |&cause| cause.source());
    let kind = causes.find_map(|cause| cause.downcast_ref().map(io::Error::kind));
    io::Error::new(kind.unwrap_or(io::ErrorKind::Other), error)
}

struct CarriedBytes<T, Unwrap, Wrap, M> {
    messages: MessageChannel<T>,
    unwrap: Unwrap,
    wrap: Wrap,
    /// The rest of the last message.
    unread: Bytes,
    written: PhantomData<fn(M)>,
}

/// The closures are never pinned.
impl<T: Unpin, Unwrap, Wrap, M> Unpin for CarriedBytes<T, Unwrap, Wrap, M> {}

impl<T, Unwrap, Wrap, M> Channel for CarriedBytes<T, Unwrap, Wrap, M> {
    fn info(&self) -> &ChannelInfo {
        &self.messages.info
    }
}

impl<T, Unwrap, Wrap, M> AsyncRead for CarriedBytes<T, Unwrap, Wrap, M>
where
    T: TryStream<Error: Into<BoxError>> + Unpin,
    Unwrap: FnMut(T::Ok) -> io::Result<Bytes>,
{
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        while self.unread.is_empty() {
            // Messages with no bytes may come for ever.
            ready!(budget::poll_spend(cx));
            let Some(message) = ready!(Pin::new(&mut self.messages).poll_next(cx)?) else {
                return Poll::Ready(Ok(0));
            };
            self.unread = (self.unwrap)(message)?;
        }
        let count = buf.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buf[..count]);
        if self.unread.is_empty() {
            // Lets go of the buffer that the bytes were in.
            self.unread = Bytes::new();
        }
        Poll::Ready(Ok(count))
    }
}

impl<T, Unwrap, Wrap, M> AsyncWrite for CarriedBytes<T, Unwrap, Wrap, M>
where
    T: Sink<M, Error: Into<BoxError>> + Unpin,
    Wrap: FnMut(Bytes) -> M,
{
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let carried = &buf[..buf.len().min(LARGEST_WRITE)];
        if !carried.is_empty() {
            ready!(Pin::new(&mut self.messages).poll_ready(cx))?;
            let message = (self.wrap)(Bytes::copy_from_slice(carried));
            Pin::new(&mut self.messages).start_send(message)?;
        }
        Poll::Ready(Ok(carried.len()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.messages).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.messages).poll_close(cx)
    }
}
