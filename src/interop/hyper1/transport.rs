//! A served channel as hyper sees it, after its first bytes have told the version of HTTP.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use hyper::rt::{Read, ReadBufCursor, Write};

use super::activity::Activity;
use super::streams::Http2Streams;
use super::upgrade::{ServedChannel, Waiting};
use crate::interop::adapter::retry_interrupted;
use crate::io_error::is_tls_hang_up;
use crate::net::{CloseReason, buffers, gathered};

const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
/// As much as hyper's own first read, so that a usual request still takes one system call.
const FIRST_READ: usize = 8 * 1024;

/// Responses to pipelined requests leave together, up to this size.
const MOST_GATHERED: usize = 32 * 1024;

pub(super) enum Opening {
    Http1,
    Http2,
    /// The peer left without a word, as a health check does.
    Nothing,
}

pub(super) struct Transport<C: ServedChannel> {
    channel: ChannelOwner<C>,
    /// Read and not yet passed on: to tell the version, or behind the end of an HTTP/1 head or body.
    opening: io::Cursor<Vec<u8>>,
    /// None for HTTP/1.
    streams: Option<Box<Http2Streams>>,
    close_begun: bool,
    /// Whether the last read went on behind the end of an HTTP/1 head, so that it may hold more requests.
    may_be_pipelined: bool,
    has_gathered: bool,
}

impl<C: ServedChannel> Transport<C> {
    pub(super) fn new(channel: C, activity: Arc<Activity>) -> Self {
        Self {
            channel: ChannelOwner {
                channel: Some(channel),
                activity,
                at_eof: false,
            },
            opening: io::Cursor::default(),
            streams: None,
            close_begun: false,
            may_be_pipelined: false,
            has_gathered: false,
        }
    }

    /// Reads until the input is, or can no longer become, the HTTP/2 preface.
    pub(super) fn poll_opening(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Opening>> {
        let seen = self.opening.get_mut();
        loop {
            let keep = |bytes: &[u8], _: &_| seen.extend_from_slice(bytes);
            ready!(self.channel.poll_read(cx, FIRST_READ, keep))?;
            if seen.is_empty() {
                return Poll::Ready(Ok(Opening::Nothing));
            } else if let Some(frames) = seen.strip_prefix(HTTP2_PREFACE) {
                self.streams.insert(Box::default()).note_input(frames);
                self.channel.activity.watch_stalls();
                if let Some(mut stalls) = self.channel.activity.stalls() {
                    stalls.speak_http2();
                    stalls.admit(frames);
                }
                self.report_streams();
                return Poll::Ready(Ok(Opening::Http2));
            } else if self.channel.at_eof || !HTTP2_PREFACE.starts_with(seen) {
                self.may_be_pipelined = goes_on_behind_a_head(seen);
                return Poll::Ready(Ok(Opening::Http1));
            }
        }
    }

    /// Whether an HTTP/2 client's input ended with a request or a frame unfinished.
    pub(super) fn ended_in_mid_request(&self) -> bool {
        let streams = self.streams.as_deref();
        self.channel.at_eof && streams.is_some_and(Http2Streams::expects_input)
    }

    /// The last response has been written. Closes the channel, and waits until the peer has that.
    pub(super) async fn finish(mut self) -> io::Result<()> {
        if !self.close_begun {
            // One try: what is left for want of room goes out with the connection's ending.
            let _ = poll_fn(|cx| Poll::Ready(Pin::new(&mut self).poll_shutdown(cx))).await;
        }
        let Some(info) = self.channel.take().map(|channel| channel.info().clone()) else {
            return Ok(());
        };
        info.ending().await
    }

    #[inline]
    fn report_streams(&mut self) {
        if let Some(streams) = &mut self.streams {
            let activity = &self.channel.activity;
            activity.set_in_exchange(streams.any_open());
            if streams.take_request() {
                activity.note_request();
            }
        }
    }

    #[inline]
    fn poll_output<T>(
        &mut self,
        cx: &mut Context<'_>,
        operation: impl FnOnce(Pin<&mut dyn ServedChannel>, &mut Context<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let polled =
            (self.channel).poll(Waiting::Writer, cx, |channel, cx, _| operation(channel, cx));
        // Answers to pings are no work in hand, or a client could stay by never reading them.
        let is_response = self.streams.as_ref().is_none_or(|it| it.has_unflushed());
        (self.channel.activity).set_stalled(polled.is_pending() && is_response);
        polled
    }

    /// The most output that the connection is to gather. After an upgrade nobody would flush it.
    #[inline]
    fn gathering_limit(&mut self) -> usize {
        let gathers = self.may_be_pipelined && !self.channel.activity.was_upgrade_offered();
        self.has_gathered = gathers;
        if gathers { MOST_GATHERED } else { 0 }
    }

    #[inline]
    fn note_written(&mut self, bufs: &[IoSlice<'_>], mut len: usize) {
        let mut stalls = self.channel.activity.stalls();
        if self.streams.is_none() && stalls.is_none() {
            return;
        }
        for buf in bufs {
            let written = &buf[..len.min(buf.len())];
            (self.streams.iter_mut()).for_each(|streams| streams.note_output(written));
            (stalls.iter_mut()).for_each(|stalls| stalls.note_written(written));
            len -= written.len();
        }
        drop(stalls);
        self.report_streams();
    }
}

fn goes_on_behind_a_head(input: &[u8]) -> bool {
    let ends_a_head = |end: usize| input[..end].ends_with(b"\r\n\r");
    memchr::memchr_iter(b'\n', input).any(|end| end + 1 < input.len() && ends_a_head(end))
}

// Nothing is pinned through it.
impl<C: ServedChannel> Unpin for Transport<C> {}

impl<C: ServedChannel> Read for Transport<C> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        if !this.opening.has_remaining() {
            let read = this
                .channel
                .poll_read(cx, buf.remaining(), |bytes, activity| {
                    let admitted = activity.stalls().map(|mut stalls| stalls.admit(bytes));
                    let (now, later) = bytes.split_at(admitted.unwrap_or(bytes.len()));
                    buf.put_slice(now);
                    if !later.is_empty() {
                        this.opening = io::Cursor::new(later.to_vec());
                    }
                    if let Some(streams) = &mut this.streams {
                        streams.note_input(bytes);
                    } else {
                        this.may_be_pipelined = goes_on_behind_a_head(bytes);
                    }
                });
            this.report_streams();
            if read.is_pending()
                && let Some(mut stalls) = this.channel.activity.stalls()
            {
                stalls.note_read_waits();
            }
            return read;
        }
        let mut len = this.opening.remaining().min(buf.remaining());
        if this.streams.is_none()
            && let Some(mut stalls) = this.channel.activity.stalls()
        {
            len = stalls.admit(&this.opening.chunk()[..len]);
        }
        buf.put_slice(&this.opening.chunk()[..len]);
        this.opening.advance(len);
        if !this.opening.has_remaining() {
            this.opening = io::Cursor::default();
        }
        Poll::Ready(Ok(()))
    }
}

impl<C: ServedChannel> Write for Transport<C> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let limit = self.gathering_limit();
        let len =
            ready!(self.poll_output(cx, |it, cx| gathered(limit, || it.poll_write(cx, buf))))?;
        self.note_written(&[IoSlice::new(buf)], len);
        Poll::Ready(Ok(len))
    }

    #[inline]
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let limit = self.gathering_limit();
        let len = ready!(self.poll_output(cx, |it, cx| gathered(limit, || {
            it.poll_write_vectored(cx, bufs)
        })))?;
        self.note_written(bufs, len);
        Poll::Ready(Ok(len))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.has_gathered && self.channel.activity.put_flush_off() {
            return Poll::Ready(Ok(()));
        }
        self.has_gathered = false;
        // hyper flushes on every poll, and some streams refuse that once they have begun to close.
        if !self.close_begun {
            ready!(self.poll_output(cx, |channel, cx| channel.poll_flush(cx)))?;
        }
        if let Some(streams) = &mut self.streams {
            streams.note_flushed();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.close_begun = true;
        let closed = ready!(self.poll_output(cx, |channel, cx| channel.poll_close(cx)));
        // hyper has flushed, so all that a client which has left can miss is TLS's alert.
        let has_left = self.channel.at_eof && !self.channel.activity.may_be_upgraded();
        Poll::Ready(if has_left { Ok(()) } else { closed })
    }
}

/// Reaches the channel, here or in its [`UpgradedChannel`](super::upgrade::UpgradedChannel).
struct ChannelOwner<C: ServedChannel> {
    /// None once an upgrade has been offered.
    channel: Option<C>,
    activity: Arc<Activity>,
    at_eof: bool,
}

impl<C: ServedChannel> ChannelOwner<C> {
    #[inline]
    fn poll<T>(
        &mut self,
        who: Waiting,
        cx: &mut Context<'_>,
        operation: impl FnOnce(
            Pin<&mut dyn ServedChannel>,
            &mut Context<'_>,
            &Activity,
        ) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let activity = &*self.activity;
        let operation = |channel: &mut dyn ServedChannel, cx: &mut Context<'_>| {
            retry_interrupted(operation(Pin::new(channel), cx, activity), cx)
        };
        match &mut self.channel {
            Some(channel) if !activity.was_upgrade_offered() => operation(channel, cx),
            channel => activity.upgraded().poll(channel.take(), who, cx, operation),
        }
    }

    #[inline]
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        room: usize,
        deliver: impl FnOnce(&[u8], &Activity),
    ) -> Poll<io::Result<()>> {
        let read = self.poll(Waiting::Reader, cx, |channel, cx, activity| {
            buffers::poll_read(channel, cx, room, |bytes| {
                deliver(bytes, activity);
                bytes.len()
            })
        });
        self.at_eof |= match ready!(read) {
            Ok(len) => len == 0 && room > 0,
            // A request says where it ends, so hyper can tell one that is cut short. The protocol
            // of an upgrade may not.
            Err(error) if is_tls_hang_up(&error) && !self.activity.may_be_upgraded() => true,
            Err(error) => return Poll::Ready(Err(error)),
        };
        Poll::Ready(Ok(()))
    }

    fn take(&mut self) -> Option<Box<dyn ServedChannel>> {
        match self.channel.take() {
            Some(channel) => Some(Box::new(channel)),
            None if self.activity.was_upgrade_offered() => self.activity.upgraded().take(),
            None => None,
        }
    }
}

impl<C: ServedChannel> Drop for ChannelOwner<C> {
    fn drop(&mut self) {
        // The channel is dropped before the connection hears that it has been.
        if let Some(channel) = self.take()
            && self.activity.is_busy()
            && !self.activity.may_be_upgraded()
        {
            channel.info().note_writer_dropped();
            channel.info().cut_short(CloseReason::Cut);
        }
        if self.activity.was_upgrade_offered() {
            self.activity.upgraded().close();
        }
    }
}
