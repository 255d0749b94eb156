//! A served channel with hyper's I/O traits. It reports hyper's reads and flushes to the connection's state.

use std::io::{self, IoSlice};
use std::mem::take;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures_io::AsyncWrite;
use hyper::rt::{Read, ReadBufCursor, Write};

use super::buffered::{in_use, poll_input};
use super::state::{Http1Phase, HttpState};
use super::streams::Flow;
use crate::interop::adapter::retry_interrupted;
use crate::net::{BoxChannel, Channel, buffers};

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
        if shared.withholds_requests.get() && shared.gathers() {
            match shared.phase() {
                Http1Phase::Responding => {}
                Http1Phase::Waiting | Http1Phase::Flushing => return Poll::Pending,
                // hyper may want the rest of a body. If so, it is still in this phase at the next poll, and gets it then.
                Http1Phase::Responded => {
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        let (io, room) = (&mut *shared.io(), buf.remaining());
        if room >= buffers::SIZE
            && io.unread.is_empty()
            && io.streams.is_none()
            && read_in_place(in_use(&mut io.channel)?, cx, &mut buf)?
        {
            shared.has_read_body.set(true);
            return Poll::Ready(Ok(()));
        }
        let mut deliver = |bytes: &[u8]| {
            buf.put_slice(bytes);
            match &mut io.streams {
                Some(streams) => streams.note(Flow::Request, bytes),
                None if shared.phase() != Http1Phase::Waiting => shared.has_read_body.set(true),
                None => {}
            }
        };
        if io.unread.len() > room {
            deliver(&io.unread[..room]);
            io.unread.advance(room);
        } else if !io.unread.is_empty() {
            deliver(&io.unread);
            buffers::give_back(take(&mut io.unread));
        } else {
            let is_http = !shared.may_upgrade.get();
            let read = poll_input(in_use(&mut io.channel)?, cx, room, is_http, deliver);
            shared.wants_input.set(read.is_pending());
            io.is_at_eof = ready!(read)? == 0 && room > 0;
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
        self.0.io().poll_write(cx, bufs, self.0.gathers())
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
        let mut io = self.0.io();
        ready!(io.poll_send(cx))?;
        retry_interrupted(Pin::new(in_use(&mut io.channel)?).poll_flush(cx), cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // The task closes the channel, once it knows how hyper has ended.
        if self.0.gathers() {
            return Poll::Ready(Ok(()));
        }
        self.0.io().poll_close(cx)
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
