//! A served channel, with the input that has been read ahead of hyper and the output gathered behind it.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::take;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use futures_io::AsyncWrite;

use super::streams::{Flow, Http2Streams};
use crate::interop::adapter::retry_interrupted;
use crate::io_error::is_tls_hang_up;
use crate::net::{BoxChannel, Channel, CloseReason, buffers, by_end_of_turn};

/// As much as hyper's own first read, so that a usual request still takes one system call.
const READ_AHEAD: usize = 8 * 1024;
/// A larger write is not gathered: its copy would cost more than its call. An HTTP/2 frame still is.
const LARGEST_GATHERED: usize = 17 * 1024;

/// The channel that hyper reads and writes. It holds no buffer while it is idle.
#[derive(Default)]
pub(super) struct BufferedChannel {
    pub(super) channel: Option<BoxChannel>,
    /// Input that hyper has yet to get.
    pub(super) unread: BytesMut,
    /// Output of hyper's that has been gathered.
    pub(super) unsent: BytesMut,
    /// The open streams of an HTTP/2 connection. It is `None` for HTTP/1.
    pub(super) streams: Option<Box<Http2Streams>>,
    /// The connection's task, while it waits for an upgraded channel to be dropped.
    pub(super) awaits_release: Option<Waker>,
    pub(super) is_at_eof: bool,
    /// hyper holds output that the channel had no room for.
    pub(super) is_mid_write: bool,
    pub(super) needs_flush: bool,
}

impl BufferedChannel {
    /// Reads into `unread`, and gives how many bytes that has added, which is 0 at EOF.
    pub(super) fn poll_read_ahead(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        let (channel, unread) = (in_use(&mut self.channel)?, &mut self.unread);
        let read = poll_input(channel, cx, READ_AHEAD, true, |bytes| {
            if unread.capacity() == 0 && !bytes.is_empty() {
                *unread = buffers::take();
            }
            unread.extend_from_slice(bytes);
        });
        read.map_ok(|len| {
            self.is_at_eof = len == 0;
            len
        })
    }

    /// Sends what has been gathered.
    #[inline]
    pub(super) fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.needs_flush {
            ready!(self.poll_send(cx))?;
            let channel = Pin::new(in_use(&mut self.channel)?);
            ready!(retry_interrupted(
                by_end_of_turn(|| channel.poll_flush(cx)),
                cx
            ))?;
            self.needs_flush = false;
        }
        Poll::Ready(Ok(()))
    }

    pub(super) fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        self.needs_flush = false;
        retry_interrupted(Pin::new(in_use(&mut self.channel)?).poll_close(cx), cx)
    }

    #[inline]
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unsent.is_empty() {
            return Poll::Ready(Ok(()));
        }
        let mut rest = &self.unsent[..];
        let sent = buffers::poll_write_all(in_use(&mut self.channel)?, cx, &mut rest);
        if rest.is_empty() {
            buffers::give_back(take(&mut self.unsent));
        } else {
            self.unsent.advance(self.unsent.len() - rest.len());
            buffers::shrink(&mut self.unsent);
        }
        retry_interrupted(sent, cx)
    }

    /// If it `gathers`, a small write waits for the next flush.
    #[inline]
    pub(super) fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
        gathers: bool,
    ) -> Poll<io::Result<usize>> {
        let len: usize = bufs.iter().map(|buf| buf.len()).sum();
        let gathers = gathers && len <= LARGEST_GATHERED;
        (self.is_mid_write, self.needs_flush) = (true, true);
        if !gathers || self.unsent.len() + len > buffers::SIZE {
            ready!(self.poll_send(cx))?;
        }
        let taken = if gathers {
            if self.unsent.capacity() == 0 {
                self.unsent = buffers::take();
            }
            bufs.iter()
                .for_each(|buf| self.unsent.extend_from_slice(buf));
            len
        } else {
            let written = Pin::new(in_use(&mut self.channel)?).poll_write_vectored(cx, bufs);
            ready!(retry_interrupted(written, cx))?
        };
        self.is_mid_write = taken < len;
        if let Some(streams) = &mut self.streams {
            bufs.iter().fold(taken, |left, buf| {
                streams.note(Flow::Response, &buf[..left.min(buf.len())]);
                left.saturating_sub(buf.len())
            });
        }
        Poll::Ready(Ok(taken))
    }
}

/// The channel, unless a drain has taken it from the owner of an upgrade.
#[inline]
pub(super) fn in_use(channel: &mut Option<BoxChannel>) -> io::Result<&mut BoxChannel> {
    channel.as_mut().ok_or_else(|| {
        let problem = "the connection was closed at its server's shutdown timeout";
        io::Error::new(ErrorKind::ConnectionAborted, problem)
    })
}

/// HTTP shows where a request ends, so it takes a TLS peer's hang-up for EOF. An upgrade's protocol may not.
#[inline]
pub(super) fn poll_input(
    channel: &mut BoxChannel,
    cx: &mut Context<'_>,
    room: usize,
    is_http: bool,
    deliver: impl FnOnce(&[u8]),
) -> Poll<io::Result<usize>> {
    let read = buffers::poll_read(Pin::new(&mut *channel), cx, room, |bytes| {
        deliver(bytes);
        bytes.len()
    });
    match retry_interrupted(read, cx) {
        Poll::Ready(Err(error)) if is_http && is_tls_hang_up(&error) => {
            channel.info().note_closing(CloseReason::PeerHungUp);
            Poll::Ready(Ok(0))
        }
        read => read,
    }
}
