//! Looking at a stream's first bytes without losing them.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};

use super::write_through;
use crate::event_loop::budget;
use crate::io_error::{invalid_data, timed_out};
use crate::net::{BareSocket, Channel, ChannelInfo, PlainTcp, ProxyHeader, buffers};
use crate::time;

/// The most bytes that may be looked at. The longest PROXY header fits in it.
const MOST_PEEKED: usize = 128 * 1024;
const READ_AT_ONCE: usize = 4096;

/// A stream whose next bytes can be looked at, and are then read as if they had not been.
///
/// It is a [`Channel`] if the stream is, so one port can serve several protocols:
///
/// ```
/// use loopgroup::net::{Peekable, TcpChannel};
/// use std::{io, time::Duration};
/// # async fn serve_tls(_: Peekable<TcpChannel>) -> io::Result<()> { Ok(()) }
/// # async fn serve_plain(_: Peekable<TcpChannel>) -> io::Result<()> { Ok(()) }
///
/// async fn serve(channel: TcpChannel) -> io::Result<()> {
///     let mut channel = Peekable::new(channel);
///     // A TLS handshake begins with 22.
///     match channel.peek_until(Duration::from_secs(10), |bytes| bytes.first().copied()).await? {
///         22 => serve_tls(channel).await,
///         _ => serve_plain(channel).await,
///     }
/// }
/// ```
#[derive(Debug)]
pub struct Peekable<C> {
    stream: C,
    unread: BytesMut,
}

impl<C> Peekable<C> {
    /// Wraps `stream`.
    pub fn new(stream: C) -> Self {
        let unread = BytesMut::new();
        Self { stream, unread }
    }

    /// Wraps `stream`, from which `unread` has been taken already. Reads give that first.
    pub fn with_unread(stream: C, unread: &[u8]) -> Self {
        let unread = BytesMut::from(unread);
        Self { stream, unread }
    }

    /// The bytes that have been taken from the stream, and not read yet.
    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// The stream.
    pub fn get_ref(&self) -> &C {
        &self.stream
    }

    /// The stream, and the bytes that have been taken from it but not read.
    pub fn into_parts(self) -> (C, Bytes) {
        (self.stream, self.unread.freeze())
    }
}

impl<C: AsyncRead + Unpin> Peekable<C> {
    /// Shows `decide` all the unread bytes, at once and each time that more have come, until it
    /// has an answer.
    ///
    /// # Errors
    ///
    /// Fails with `TimedOut` after `timeout`, and the stream is then as good as before: so a silent
    /// client can be given a protocol in which the server speaks first. Fails with
    /// `ConnectionAborted` at EOF or once [`shutting_down`](crate::shutting_down) resolves, with
    /// `InvalidData` if 128 KiB bring no answer, and as the stream does.
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    ///
    /// # Cancel safety
    ///
    /// No input is lost if this future is dropped.
    pub async fn peek_until<T>(
        &mut self,
        timeout: Duration,
        decide: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<T> {
        self.peek_unless(crate::shutting_down(), timeout, decide)
            .await
    }

    /// As `peek_until`, but it goes on during a shutdown, when a handler may still need to be a client.
    #[cfg(feature = "websocket")]
    pub(crate) async fn peek_despite_shutdown<T>(
        &mut self,
        timeout: Duration,
        decide: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<T> {
        self.peek_unless(std::future::pending(), timeout, decide)
            .await
    }

    async fn peek_unless<T>(
        &mut self,
        mut shutting_down: impl Future<Output = ()> + Unpin,
        timeout: Duration,
        mut decide: impl FnMut(&[u8]) -> Option<T>,
    ) -> io::Result<T> {
        let decided = async {
            loop {
                if let Some(answer) = decide(&self.unread) {
                    return Ok(answer);
                }
                poll_fn(|cx| match self.poll_more(cx) {
                    Poll::Pending if !budget::has_refused() => {
                        let begun = Pin::new(&mut shutting_down).poll(cx);
                        begun.map(|()| Err(undecided("the server is shutting down")))
                    }
                    more => more,
                })
                .await?;
            }
        };
        time::timeout(timeout, decided).await.unwrap_or_else(|_| {
            let problem = format!("the peer's first bytes did not come within {timeout:?}");
            Err(timed_out(problem))
        })
    }

    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.unread.len() >= MOST_PEEKED {
            let problem = format!("the peer's first {MOST_PEEKED} bytes were not recognised");
            return Poll::Ready(Err(invalid_data(problem)));
        }
        let room = READ_AT_ONCE.min(MOST_PEEKED - self.unread.len());
        let keep = |bytes: &[u8]| {
            self.unread.extend_from_slice(bytes);
            match bytes {
                [] => Err(undecided("the peer left")),
                _ => Ok(()),
            }
        };
        buffers::poll_read(Pin::new(&mut self.stream), cx, room, keep).map(|read| read?)
    }

    /// Takes the [PROXY header](ProxyHeader) with which the stream must begin, in either version.
    ///
    /// The addresses that it names are the [channel's](crate::net::ChannelInfo::peer_addr) from then on,
    /// and the header is among its [attributes](crate::net::Attributes). Anyone can write one, so call this
    /// only for connections from your own proxies.
    ///
    /// # Errors
    ///
    /// Fails with `InvalidData` if the input does not begin with a valid header, and otherwise as
    /// [`peek_until`](Self::peek_until) does, whose panics and cancel safety it has too.
    pub async fn read_proxy_header(&mut self, timeout: Duration) -> io::Result<ProxyHeader>
    where
        C: Channel,
    {
        let parse = |bytes: &[u8]| ProxyHeader::parse(bytes).transpose();
        let (header, len) = self.peek_until(timeout, parse).await??;
        self.consume(len);
        let channel = self.stream.info();
        if let Some((peer, local)) = header.source().zip(header.destination()) {
            channel.set_proxied(peer, local);
        }
        channel.attributes().insert(header.clone());
        Ok(header)
    }

    fn consume(&mut self, count: usize) {
        self.unread.advance(count);
        if self.unread.is_empty() {
            // Lets go of the buffer that the bytes were in.
            self.unread = BytesMut::new();
        }
    }
}

/// The error of a wait for the peer's first bytes that has ended with no answer.
fn undecided(reason: &str) -> io::Error {
    let problem = format!("the wait for the peer's first bytes was abandoned: {reason}");
    io::Error::new(ErrorKind::ConnectionAborted, problem)
}

impl<C: Channel> Channel for Peekable<C> {
    fn info(&self) -> &ChannelInfo {
        self.stream.info()
    }

    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        self.stream
            .as_plain_tcp()
            .filter(|_| self.unread.is_empty())
    }

    fn as_bare_socket(&self) -> Option<BareSocket<'_>> {
        let mut bare = self.stream.as_bare_socket()?;
        bare.unread = [&self.unread[..], &bare.unread].concat();
        Some(bare)
    }
}

impl<C: AsyncRead + Unpin> AsyncRead for Peekable<C> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() {
            return Pin::new(&mut self.stream).poll_read(cx, buf);
        }
        let count = buf.len().min(self.unread.len());
        buf[..count].copy_from_slice(&self.unread[..count]);
        self.consume(count);
        Poll::Ready(Ok(count))
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for Peekable<C> {
    write_through!(stream);
}
