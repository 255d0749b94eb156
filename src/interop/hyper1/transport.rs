//! A served channel as hyper sees it, after its first bytes have told the version of HTTP.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures_io::{AsyncRead, AsyncWrite};
use hyper::rt::{Read, ReadBufCursor, Write};

use super::activity::{Activity, Hold};
use crate::net::Channel;
use crate::net::linger::{CLOSE_TIMEOUT, linger};
use crate::net::scratch;

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// As much as hyper's own first read, so that a usual request still takes one system call.
const FIRST_READ: usize = 8 * 1024;

pub(super) enum Opening {
    Http1,
    Http2,
    /// The peer left without a word, as a health check does.
    Nothing,
}

pub(super) struct Transport<C> {
    channel: C,
    /// Read to tell the version, and not yet passed on.
    opening: io::Cursor<Vec<u8>>,
    activity: Arc<Activity>,
    /// Held while output waits for the peer to read.
    stalled: Option<Hold>,
    /// Declared after `channel`, so that it is released only once the socket has closed.
    lifelong: Option<Hold>,
}

impl<C: AsyncRead + Unpin> Transport<C> {
    pub(super) fn new(channel: C, activity: Arc<Activity>) -> Self {
        Self {
            channel,
            opening: io::Cursor::default(),
            activity,
            stalled: None,
            lifelong: None,
        }
    }

    /// Reads until the input is, or can no longer become, the HTTP/2 preface.
    pub(super) fn poll_opening(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        let seen = self.opening.get_mut();
        loop {
            let before = seen.len();
            let channel = Pin::new(&mut self.channel);
            ready!(scratch::poll_read(channel, cx, FIRST_READ, |bytes| seen
                .extend_from_slice(bytes)))?;
            if seen.is_empty() {
                return Poll::Ready(Ok(Opening::Nothing));
            } else if seen.starts_with(HTTP2_PREFACE) {
                return Poll::Ready(Ok(Opening::Http2));
            } else if seen.len() == before || !HTTP2_PREFACE.starts_with(seen) {
                return Poll::Ready(Ok(Opening::Http1));
            }
        }
    }
}

impl<C: AsyncRead + Channel + Unpin> Transport<C> {
    /// Drops the channel once the peer has the last response. hyper is done as soon as that is
    /// written, when a window update or an unread request could still reset the connection.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        linger(
            &mut self.channel,
            crate::net::QueueGauge::of_channel(),
            CLOSE_TIMEOUT,
        )
        .await
    }
}

impl<C> Transport<C> {
    /// Keeps the connection busy until this is dropped, by hyper or by whoever gets its upgrade.
    pub(super) fn hold_for_life(&mut self) {
        self.lifelong = Some(self.activity.hold());
    }

    #[inline]
    fn note_stall<T>(&mut self, output: Poll<T>) -> Poll<T> {
        self.stalled = output.is_pending().then(|| self.activity.hold());
        output
    }
}

impl<C: AsyncRead + Unpin> Read for Transport<C> {
    #[inline]
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.opening.has_remaining() {
            let channel = Pin::new(&mut self.channel);
            return scratch::poll_read(channel, cx, buf.remaining(), |bytes| buf.put_slice(bytes));
        }
        let len = self.opening.remaining().min(buf.remaining());
        buf.put_slice(&self.opening.chunk()[..len]);
        self.opening.advance(len);
        if !self.opening.has_remaining() {
            self.opening = io::Cursor::default();
        }
        Poll::Ready(Ok(()))
    }
}

impl<C: AsyncWrite + Unpin> Write for Transport<C> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.channel).poll_write(cx, buf);
        self.note_stall(written)
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.channel).poll_write_vectored(cx, bufs);
        self.note_stall(written)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = Pin::new(&mut self.channel).poll_flush(cx);
        self.note_stall(flushed)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let closed = Pin::new(&mut self.channel).poll_close(cx);
        self.note_stall(closed)
    }
}
