//! A served channel, as hyper and the connection's task share it.
//!
//! hyper owns the transport, the service and the timer that it is given, and tells nothing of its state.
//! So those three report to a [`HttpState`], where the task reads what the connection is doing.

use std::io::{self, ErrorKind, IoSlice};
use std::mem::take;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use futures_io::AsyncWrite;
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::server::conn::{http1, http2};

use super::runtime::Executor;
use super::streams::{Flow, Http2Streams};
use crate::interop::adapter::retry_interrupted;
use crate::io_error::is_tls_hang_up;
use crate::net::{BoxChannel, Channel, ChannelInfo, CloseReason, buffers, by_end_of_turn};
use crate::panic;
use crate::sync::lock;

/// As much as hyper's own first read, so that a usual request still takes one system call.
const READ_AHEAD: usize = 8 * 1024;
/// A larger write is not gathered: its copy would cost more than its call. An HTTP/2 frame still is.
const LARGEST_GATHERED: usize = 17 * 1024;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) header_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) body_timeout: Duration,
    /// In place of the connection's own.
    pub(super) write_stall_timeout: Option<Duration>,
    pub(super) max_age: Option<Duration>,
    pub(super) channel_info: bool,
    /// The user's setting. hyper's is always on.
    pub(super) half_close: bool,
    pub(super) http1: http1::Builder,
    pub(super) http2: http2::Builder<Executor>,
}

/// The flags are atomic only because hyper wants `Sync`. No other task looks at them before an upgrade.
pub(super) struct HttpState {
    pub(super) settings: Arc<Settings>,
    pub(super) info: ChannelInfo,
    wire: Mutex<Wire>,
    phase: AtomicU8,
    /// The task is polling hyper, and will send what that writes.
    is_polling: Flag,
    /// In this poll, hyper has found nothing to read.
    pub(super) wants_input: Flag,
    /// A request's head has arrived.
    pub(super) has_moved: Flag,
    /// In this poll, hyper has got some of an HTTP/1 body, and may be about to ask for more.
    pub(super) has_read_body: Flag,
    pub(super) has_served: Flag,
    /// The next HTTP/1 response is to say that the connection closes.
    pub(super) is_last: Flag,
    /// The connection has stopped between two requests, to move to the next process.
    pub(super) is_moving: Flag,
    /// The HTTP/1 request in hand offers an upgrade, so the transport may pass to a task of the user's.
    pub(super) may_upgrade: Flag,
    /// The service has accepted an HTTP/2 tunnel or a gRPC call, in which the client may be silent.
    pub(super) has_quiet_streams: Flag,
}

/// Where an HTTP/1 connection is in its round.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Http1Phase {
    /// hyper holds nothing but the start of the next head.
    Waiting,
    /// The service is making a response, or its body.
    Responding,
    /// hyper has all of the response. The request's body may still be arriving.
    Responded,
    /// hyper waits for the next head, but may hold some of the last response.
    Flushing,
}

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub(super) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(super) fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }

    /// It is no swap, which would be a locked instruction.
    #[inline]
    pub(super) fn take(&self) -> bool {
        let value = self.get();
        self.set(false);
        value
    }
}

impl HttpState {
    pub(super) fn new(channel: BoxChannel, settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            info: channel.info().clone(),
            wire: Mutex::new(Wire {
                channel: Some(channel),
                ..Wire::default()
            }),
            phase: AtomicU8::new(Http1Phase::Waiting as u8),
            is_polling: Flag::default(),
            wants_input: Flag::default(),
            has_moved: Flag::default(),
            has_read_body: Flag::default(),
            has_served: Flag::default(),
            is_last: Flag::default(),
            is_moving: Flag::default(),
            may_upgrade: Flag::default(),
            has_quiet_streams: Flag::default(),
        })
    }

    #[inline]
    pub(super) fn wire(&self) -> MutexGuard<'_, Wire> {
        lock(&self.wire)
    }

    #[inline]
    pub(super) fn phase(&self) -> Http1Phase {
        use Http1Phase::*;
        [Waiting, Responding, Responded, Flushing][usize::from(self.phase.load(Relaxed) & 3)]
    }

    #[inline]
    pub(super) fn enter(&self, phase: Http1Phase) {
        self.phase.store(phase as u8, Relaxed);
    }

    /// What hyper writes during `poll` is gathered. The caller must then [flush](Wire::poll_flush).
    #[inline]
    pub(super) fn poll_hyper<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.wants_input.set(false);
        self.has_read_body.set(false);
        self.is_polling.set(true);
        let polled = poll();
        self.is_polling.set(false);
        polled
    }

    /// Whether hyper has dropped a response's body because it is done with it, and is not being dropped.
    #[inline]
    pub(super) fn is_polling(&self) -> bool {
        self.is_polling.get()
    }

    #[inline]
    fn gathers(&self) -> bool {
        self.is_polling.get() && !self.may_upgrade.get()
    }

    /// Resolves when the owner of an upgraded channel has dropped it.
    pub(super) fn poll_released(&self, cx: &Context<'_>) -> Poll<()> {
        let mut wire = self.wire();
        if wire.channel.is_none() {
            return Poll::Ready(());
        }
        wire.awaits_release = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Drops the channel. If a response is unfinished, the peer gets a reset.
    pub(super) fn release(&self) {
        let mut wire = self.wire();
        let is_responding = match &wire.streams {
            Some(streams) => streams.any_open(),
            None => self.phase() == Http1Phase::Responding,
        };
        let (channel, waiter) = (wire.channel.take(), wire.awaits_release.take());
        if channel.is_some() && (is_responding || wire.is_mid_write || !wire.unsent.is_empty()) {
            self.info.note_writer_dropped();
            self.info.cut_short(CloseReason::Cut);
        }
        drop((wire, channel));
        waiter.into_iter().for_each(panic::wake);
    }
}

/// The channel, and the bytes that wait on either side of it. An idle one holds no buffer.
#[derive(Default)]
pub(super) struct Wire {
    pub(super) channel: Option<BoxChannel>,
    /// Input that hyper has yet to get.
    pub(super) unread: BytesMut,
    /// Output of hyper's that has been gathered.
    unsent: BytesMut,
    /// None for HTTP/1.
    pub(super) streams: Option<Box<Http2Streams>>,
    awaits_release: Option<Waker>,
    pub(super) is_at_eof: bool,
    /// hyper holds output that the channel had no room for.
    pub(super) is_mid_write: bool,
    needs_flush: bool,
}

impl Wire {
    /// Adds to `unread`, and gives how much. That is none at EOF.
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

    #[inline]
    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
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

    #[inline]
    fn poll_write(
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

#[inline]
fn in_use(channel: &mut Option<BoxChannel>) -> io::Result<&mut BoxChannel> {
    channel.as_mut().ok_or_else(|| {
        let problem = "the connection was closed at its server's shutdown timeout";
        io::Error::new(ErrorKind::ConnectionAborted, problem)
    })
}

/// HTTP shows where a request ends, so it takes a TLS peer's hang-up for EOF. An upgrade's protocol may not.
#[inline]
fn poll_input(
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

/// Has the system copy a large body straight into hyper's buffer. Returns `false` if a plain read is called for.
///
/// `AsyncRead` wants initialised bytes, so a plain read goes through the loop's scratch buffer. With that copy,
/// and reads of at most 64 KiB, an upload of 1 MiB takes nearly half as much CPU again.
#[expect(unsafe_code, reason = "hyper's buffer is not initialised")]
fn read_in_place(
    channel: &BoxChannel,
    cx: &Context<'_>,
    buf: &mut ReadBufCursor<'_>,
) -> io::Result<bool> {
    let Some(socket) = channel.as_plain_tcp() else {
        return Ok(false);
    };
    // SAFETY: a receive writes only initialised bytes, so none that were initialised stop being so.
    let len = socket.try_receive(cx, unsafe { buf.as_mut() })?;
    // SAFETY: the receive has initialised that many bytes, from the start of the unfilled part.
    unsafe { buf.advance(len) };
    Ok(len > 0)
}

/// The channel as hyper sees it, and after an upgrade the user.
pub(super) struct Transport(pub(super) Arc<HttpState>);

impl Read for Transport {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        let shared = &*self.0;
        // hyper asks several times in a poll, and the first time has left the waker.
        if shared.wants_input.get() && shared.gathers() {
            return Poll::Pending;
        }
        let (wire, room) = (&mut *shared.wire(), buf.remaining());
        if room >= buffers::SIZE
            && wire.unread.is_empty()
            && wire.streams.is_none()
            && read_in_place(in_use(&mut wire.channel)?, cx, &mut buf)?
        {
            shared.has_read_body.set(true);
            return Poll::Ready(Ok(()));
        }
        let mut deliver = |bytes: &[u8]| {
            buf.put_slice(bytes);
            match &mut wire.streams {
                Some(streams) => streams.note(Flow::Request, bytes),
                None if shared.phase() != Http1Phase::Waiting => shared.has_read_body.set(true),
                None => {}
            }
        };
        if wire.unread.len() > room {
            deliver(&wire.unread[..room]);
            wire.unread.advance(room);
        } else if !wire.unread.is_empty() {
            deliver(&wire.unread);
            buffers::give_back(take(&mut wire.unread));
        } else {
            let is_http = !shared.may_upgrade.get();
            let read = poll_input(in_use(&mut wire.channel)?, cx, room, is_http, deliver);
            shared.wants_input.set(read.is_pending());
            wire.is_at_eof = ready!(read)? == 0 && room > 0;
        }
        Poll::Ready(Ok(()))
    }
}

impl Write for Transport {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    #[inline]
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.wire().poll_write(cx, bufs, self.0.gathers())
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    #[inline]
    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.0.phase() == Http1Phase::Flushing {
            self.0.enter(Http1Phase::Waiting);
        }
        if self.0.gathers() {
            return Poll::Ready(Ok(()));
        }
        let mut wire = self.0.wire();
        ready!(wire.poll_send(cx))?;
        retry_interrupted(Pin::new(in_use(&mut wire.channel)?).poll_flush(cx), cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The task closes the channel, once it knows how hyper has ended.
        if self.0.gathers() {
            return Poll::Ready(Ok(()));
        }
        let mut wire = self.0.wire();
        ready!(wire.poll_send(cx))?;
        wire.needs_flush = false;
        retry_interrupted(Pin::new(in_use(&mut wire.channel)?).poll_close(cx), cx)
    }
}

impl Drop for Transport {
    #[inline]
    fn drop(&mut self) {
        if self.0.may_upgrade.get() {
            self.0.release();
        }
    }
}
