//! Any stream as a channel.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use crate::net::{Channel, ChannelInfo};

/// Any stream as a [`Channel`], for a pipeline, a relay or HTTP to run over.
///
/// If the stream is another crate's wrapper around a channel, give it a clone of that channel's info,
/// and all of the connection's guarantees hold. Otherwise give it a [new](ChannelInfo::new) one: it then
/// has counters and a stall timeout too, and ends as the stream itself does when it is dropped.
///
/// ```
/// use futures::io::BufReader;
/// use loopgroup::net::{Channel, TcpChannel, WithInfo};
///
/// fn buffered(channel: TcpChannel) -> WithInfo<BufReader<TcpChannel>> {
///     let info = channel.info().clone();
///     WithInfo::new(BufReader::new(channel), info)
/// }
/// ```
#[derive(Debug)]
pub struct WithInfo<S> {
    stream: S,
    info: ChannelInfo,
    /// False if a channel beneath the stream keeps the counters and the stall deadline.
    tracks: bool,
}

impl<S> WithInfo<S> {
    /// Joins `stream` and `info`.
    pub fn new(stream: S, info: ChannelInfo) -> Self {
        let tracks = info.begin_tracking();
        Self {
            stream,
            info,
            tracks,
        }
    }

    /// The stream.
    pub fn get_ref(&self) -> &S {
        &self.stream
    }

    /// The stream.
    pub fn into_inner(self) -> S {
        self.stream
    }
}

impl<S: Unpin> WithInfo<S> {
    /// Polls an operation, and gives its result and the info to `track` if this keeps the counters.
    fn poll<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut S>, &mut Context<'_>) -> Poll<io::Result<T>>,
        track: impl FnOnce(&ChannelInfo, &mut Context<'_>, Poll<io::Result<T>>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        if !self.tracks {
            return operation(Pin::new(&mut self.stream), cx);
        }
        if let Poll::Ready(error) = self.info.poll_abandoned(cx.waker()) {
            return Poll::Ready(Err(error));
        }
        let polled = operation(Pin::new(&mut self.stream), cx);
        track(&self.info, cx, polled)
    }
}

impl<S> Channel for WithInfo<S> {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WithInfo<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let room = buf.len();
        self.poll(
            cx,
            |stream, cx| stream.poll_read(cx, buf),
            |info, _, read| read.map(|read| info.track_read(room, read)),
        )
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WithInfo<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.info.check_writable()?;
        self.poll(
            cx,
            |stream, cx| stream.poll_write(cx, buf),
            |info, cx, written| info.track_write(cx, buf.len(), written),
        )
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.info.check_writable()?;
        let len = bufs.iter().map(|buf| buf.len()).sum();
        self.poll(
            cx,
            |stream, cx| stream.poll_write_vectored(cx, bufs),
            |info, cx, written| info.track_write(cx, len, written),
        )
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll(cx, S::poll_flush, ChannelInfo::track_flush)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.info.check_writable()?;
        self.poll(cx, S::poll_close, ChannelInfo::track_flush)
    }
}
