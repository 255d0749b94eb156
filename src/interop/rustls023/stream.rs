//! A TLS stream: a [session](super::session), and the reads and writes that feed it.

use std::fmt;
use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};
use rustls::CommonState;

use super::session::{Session, Side};
use crate::io_error::tls_hang_up;
use crate::net::{Channel, ChannelInfo, buffers, handing_over};

/// The most plaintext in one record.
const RECORD: usize = 16 * 1024;
/// Enough for the headers and tags of the records in one read.
const FRAMING: usize = 256;

/// Either side of a TLS connection, over the stream `S`. It is a [`Channel`] if `S` is.
///
/// It holds no buffer while it is idle. Each write becomes its own records, and a vectored write shares
/// them among its slices. `flush` before you wait for an answer, since records wait here if the stream
/// is full. Dropping it still delivers them. Only `close` sends the close_notify alert, which tells the
/// peer that nothing is missing.
///
/// Reading fails with `UnexpectedEof` if the peer leaves without that alert. Many do, so between messages
/// a pipeline and `hyper1::serve` take that for a close, whose reason is
/// [`PeerHungUp`](crate::net::CloseReason::PeerHungUp).
pub struct TlsStream<S: AsyncRead + AsyncWrite + Unpin> {
    pub(super) stream: S,
    pub(super) session: Box<Session>,
    /// Whether the last write left some of its bytes with the writer.
    is_mid_write: bool,
    /// Whether the writer has begun a close, or waits in a flush.
    is_mid_flush: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream<S> {
    pub(super) fn new(stream: S, side: Side) -> Self {
        Self {
            stream,
            session: Session::new(side),
            is_mid_write: false,
            is_mid_flush: false,
        }
    }

    /// The stream beneath, and what the handshake has settled, such as the ALPN protocol and the
    /// peer's certificates.
    pub fn get_ref(&self) -> (&S, &CommonState) {
        (&self.stream, self.session.state())
    }

    /// The same, with the stream to change. Bytes that are read from or written to it break the session.
    pub fn get_mut(&mut self) -> (&mut S, &CommonState) {
        (&mut self.stream, self.session.state())
    }

    /// On a server, the name that the client has asked for.
    pub fn server_name(&self) -> Option<&str> {
        self.session.server_name.as_deref()
    }

    /// Reads once, and returns how much of `room` the plaintext has filled.
    fn poll_decrypt(&mut self, cx: &mut Context<'_>, room: &mut [u8]) -> Poll<io::Result<usize>> {
        let (kept, session) = (self.session.unfinished.len(), &mut *self.session);
        let filled = buffers::lend(kept + room.len().max(RECORD) + FRAMING, |records| {
            let read = ready!(Pin::new(&mut self.stream).poll_read(cx, &mut records[kept..]))?;
            if read == 0 {
                return Poll::Ready(Err(tls_hang_up()));
            }
            records[..kept].copy_from_slice(&session.unfinished);
            Poll::Ready(Ok(session.decrypt(&mut records[..kept + read], room)))
        });
        // An alert, or the answer to a key update. A writer that waits sends it, and must keep its wake-up.
        if !session.unsent.is_empty() && !self.is_mid_write && !self.is_mid_flush {
            let _ = self.poll_deliver(cx);
        }
        filled
    }

    /// Encrypts the start of `plain`, and returns how much that is. What the stream does not take waits.
    fn encrypt(&mut self, cx: &mut Context<'_>, plain: &[u8]) -> io::Result<usize> {
        let plain = &plain[..plain.len().min(buffers::SIZE)];
        buffers::lend(usize::MAX, |room| {
            let (taken, filled) = self.session.encrypt(plain, room)?;
            let mut records = &room[..filled];
            // rustls may have released the answer to a key update, which must go first.
            let sent = match self.session.unsent.is_empty() {
                true => buffers::poll_write_all(&mut self.stream, cx, &mut records),
                false => Poll::Pending,
            };
            self.session.unsent.extend_from_slice(records);
            match sent {
                Poll::Ready(Err(error)) if error.kind() != ErrorKind::Interrupted => Err(error),
                _ => Ok(taken),
            }
        })
    }

    fn poll_send(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let unsent = &mut self.session.unsent;
        if !unsent.is_empty() {
            ready!(buffers::poll_write_all(&mut self.stream, cx, unsent))?;
            *unsent = BytesMut::new();
        }
        Poll::Ready(Ok(()))
    }

    fn poll_deliver(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.stream).poll_flush(cx)
    }
}

/// The connection takes over the records that the socket had no room for, and sends them with its
/// ending. After a write that was given up they stay, and it ends in a reset.
impl<S: AsyncRead + AsyncWrite + Unpin> Drop for TlsStream<S> {
    fn drop(&mut self) {
        if !self.session.unsent.is_empty() && !self.is_mid_write && !std::thread::panicking() {
            let _ = handing_over(|| self.poll_send(&mut Context::from_waker(Waker::noop())));
        }
    }
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> Channel for TlsStream<C> {
    fn info(&self) -> &ChannelInfo {
        self.stream.info()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let unread = &mut self.session.unread;
        if !unread.is_empty() || buf.is_empty() {
            let len = unread.len().min(buf.len());
            unread.copy_to_slice(&mut buf[..len]);
            if unread.is_empty() {
                *unread = BytesMut::new();
            }
            return Poll::Ready(Ok(len));
        }
        while !self.session.has_peer_closed {
            self.session.check()?;
            if let filled @ 1.. = ready!(self.poll_decrypt(cx, buf))? {
                return Poll::Ready(Ok(filled));
            }
        }
        Poll::Ready(Ok(0))
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let len: usize = bufs.iter().map(|buf| buf.len()).sum();
        self.is_mid_write = len > 0;
        ready!(self.poll_send(cx))?;
        let taken = match bufs.iter().find(|buf| !buf.is_empty()) {
            None => 0,
            Some(first) if first.len() >= len.min(buffers::SIZE) => self.encrypt(cx, first)?,
            // rustls takes one slice.
            Some(_) => {
                let mut joined = buffers::take();
                for buf in bufs {
                    joined.extend_from_slice(&buf[..buf.len().min(buffers::SIZE - joined.len())]);
                }
                let taken = self.encrypt(cx, &joined);
                buffers::give_back(joined);
                taken?
            }
        };
        self.is_mid_write = taken < len;
        Poll::Ready(Ok(taken))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let flushed = self.poll_deliver(cx);
        self.is_mid_flush = flushed.is_pending();
        flushed
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.session.close()?;
        self.is_mid_flush = true;
        ready!(self.poll_send(cx))?;
        Pin::new(&mut self.stream).poll_close(cx)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin + fmt::Debug> fmt::Debug for TlsStream<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TlsStream").field(&self.stream).finish()
    }
}
