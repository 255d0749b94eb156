//! A TLS stream that loses nothing when it is dropped.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, Waker};

use futures_io::{AsyncRead, AsyncWrite};
use futures_rustls::rustls::CommonState;

use crate::net::{Channel, ChannelInfo, gathered};

/// Either side of a TLS connection, over the stream `S`. It is a [`Channel`] if `S` is.
///
/// It buffers, so `flush` it before you wait for an answer. Dropping it still delivers all that was
/// written. Only `close` sends the close_notify alert, which tells the peer that nothing is missing.
///
/// Reading fails with `UnexpectedEof` if the peer leaves without that alert. Many do, so between
/// messages pipelines, `Framed` and `hyper1::serve` take that for an ordinary close.
#[derive(Debug)]
pub struct TlsStream<S: AsyncRead + AsyncWrite + Unpin> {
    session: futures_rustls::TlsStream<S>,
    /// Whether the last write left some of its bytes with the writer.
    is_mid_write: bool,
}

impl<S: AsyncRead + AsyncWrite + Unpin> TlsStream<S> {
    pub(super) fn new(session: impl Into<futures_rustls::TlsStream<S>>) -> Self {
        Self {
            session: session.into(),
            is_mid_write: false,
        }
    }

    /// The stream beneath, and what the handshake has settled, such as the ALPN protocol and the
    /// peer's certificates.
    pub fn get_ref(&self) -> (&S, &CommonState) {
        self.session.get_ref()
    }

    /// The same, to change. Bytes that are read from or written to the stream itself break the session.
    pub fn get_mut(&mut self) -> (&mut S, &mut CommonState) {
        self.session.get_mut()
    }

    /// On a server, the name that the client has asked for.
    pub fn server_name(&self) -> Option<&str> {
        match &self.session {
            futures_rustls::TlsStream::Server(session) => session.get_ref().1.server_name(),
            futures_rustls::TlsStream::Client(_) => None,
        }
    }

    fn note_written(&mut self, len: usize, written: &Poll<io::Result<usize>>) {
        self.is_mid_write = !matches!(written, Poll::Ready(Ok(count)) if *count == len);
    }
}

/// rustls may hold records that the socket had no room for. The connection takes them over, and
/// sends them with its ending. After a write that was given up they stay, and it ends in a reset.
impl<S: AsyncRead + AsyncWrite + Unpin> Drop for TlsStream<S> {
    fn drop(&mut self) {
        if self.get_ref().1.wants_write() && !self.is_mid_write && !std::thread::panicking() {
            let cx = &mut Context::from_waker(Waker::noop());
            let _ = gathered(usize::MAX, || Pin::new(&mut self.session).poll_flush(cx));
        }
    }
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> Channel for TlsStream<C> {
    fn info(&self) -> &ChannelInfo {
        self.get_ref().0.info()
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // futures-rustls would take the count of zero for the end of the stream.
        if buf.is_empty() {
            return Poll::Ready(Ok(0));
        }
        Pin::new(&mut self.session).poll_read(cx, buf)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> AsyncWrite for TlsStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.session).poll_write(cx, buf);
        self.note_written(buf.len(), &written);
        written
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.session).poll_write_vectored(cx, bufs);
        self.note_written(bufs.iter().map(|buf| buf.len()).sum(), &written);
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.session).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.session).poll_close(cx)
    }
}

/// For those who make their streams with futures-rustls itself.
macro_rules! channels {
    ($($stream:ty),+) => {$(
        impl<C: Channel> Channel for $stream {
            fn info(&self) -> &ChannelInfo {
                self.get_ref().0.info()
            }
        }
    )+};
}

channels!(
    futures_rustls::TlsStream<C>,
    futures_rustls::client::TlsStream<C>,
    futures_rustls::server::TlsStream<C>
);
