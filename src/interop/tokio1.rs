//! tokio's I/O traits, without its runtime. Needs the `tokio` feature.
//!
//! With this feature the stream channels, references to them and their halves implement tokio's
//! `AsyncRead` and `AsyncWrite` themselves. [`Io`] does the same for any other stream.
//!
//! A channel then has both families of traits, so import only one `AsyncReadExt` or `AsyncWriteExt`
//! where you call its methods. Any crate in your build can turn the feature on.
//!
//! ```
//! use loopgroup::net::{TcpChannel, TcpListener};
//! use tokio::io::{AsyncReadExt, AsyncWriteExt};
//!
//! # loopgroup::block_on(async {
//! let listener = TcpListener::bind("127.0.0.1:0").await?;
//! let mut client = TcpChannel::connect(listener.local_addr()?).await?;
//! client.write_u32(7).await?;
//! assert_eq!(listener.accept().await?.0.read_u32().await?, 7);
//! # std::io::Result::Ok(()) })?;
//! # std::io::Result::Ok(())
//! ```

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};
use pin_project_lite::pin_project;
use tokio::io::ReadBuf;

#[cfg(unix)]
use crate::net::UnixChannel;
use crate::net::scratch;
use crate::net::{Channel, ChannelInfo, ReadHalf, TcpChannel, WriteHalf};

pin_project! {
    /// Gives a `futures` stream, such as a TLS one, tokio's I/O traits. It also works the other
    /// way, and gives a tokio stream those of `futures`. Writes stay vectored.
    #[derive(Debug)]
    pub struct Io<T> {
        #[pin]
        stream: T,
    }
}

impl<T> Io<T> {
    /// Wraps `stream`.
    pub fn new(stream: T) -> Self {
        Self { stream }
    }

    /// The stream.
    pub fn get_ref(&self) -> &T {
        &self.stream
    }

    /// The stream.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.stream
    }

    /// Gives the stream back. Nothing is buffered here, so nothing is lost.
    pub fn into_inner(self) -> T {
        self.stream
    }
}

impl<T: Channel> Channel for Io<T> {
    fn info(&self) -> &ChannelInfo {
        self.stream.info()
    }

    fn unacknowledged_bytes(&self) -> Option<usize> {
        self.stream.unacknowledged_bytes()
    }

    fn queued_bytes(&self) -> Option<usize> {
        self.stream.queued_bytes()
    }
}

/// Implements tokio's trait through that of `futures`, on the stream that `$inner` reaches.
macro_rules! implement {
    (read <$($param:ident)?> $name:ty, $inner:expr) => {
        impl<$($param: AsyncRead)?> tokio::io::AsyncRead for $name {
            #[inline]
            fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
                poll_read($inner(self), cx, buf)
            }
        }
    };

    (write <$($param:ident)?> $name:ty, $inner:expr) => {
        impl<$($param: AsyncWrite)?> tokio::io::AsyncWrite for $name {
            #[inline]
            fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
                AsyncWrite::poll_write($inner(self), cx, buf)
            }

            fn poll_write_vectored(
                self: Pin<&mut Self>,
                cx: &mut Context<'_>,
                bufs: &[IoSlice<'_>],
            ) -> Poll<io::Result<usize>> {
                AsyncWrite::poll_write_vectored($inner(self), cx, bufs)
            }

            fn is_write_vectored(&self) -> bool {
                true
            }

            fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                AsyncWrite::poll_flush($inner(self), cx)
            }

            fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
                AsyncWrite::poll_close($inner(self), cx)
            }
        }
    };

    (channel $name:ident) => {
        implement!(read <> $name, std::convert::identity);
        implement!(read <> &$name, std::convert::identity);
        implement!(read <> ReadHalf<$name>, std::convert::identity);
        implement!(write <> $name, std::convert::identity);
        implement!(write <> &$name, std::convert::identity);
        implement!(write <> WriteHalf<$name>, std::convert::identity);
    };
}

implement!(channel TcpChannel);
#[cfg(unix)]
implement!(channel UnixChannel);
implement!(read <T> Io<T>, stream_of);
implement!(write <T> Io<T>, stream_of);

fn stream_of<T>(io: Pin<&mut Io<T>>) -> Pin<&mut T> {
    io.project().stream
}

#[inline]
fn poll_read(
    reader: Pin<&mut impl AsyncRead>,
    cx: &mut Context<'_>,
    buf: &mut ReadBuf<'_>,
) -> Poll<io::Result<()>> {
    if buf.initialized().len() < buf.capacity() {
        return scratch::poll_read(reader, cx, buf.remaining(), |bytes| buf.put_slice(bytes));
    }
    reader
        .poll_read(cx, buf.initialize_unfilled())
        .map_ok(|len| buf.advance(len))
}

impl<T: tokio::io::AsyncRead> AsyncRead for Io<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buf = ReadBuf::new(buf);
        ready!(stream_of(self).poll_read(cx, &mut buf))?;
        Poll::Ready(Ok(buf.filled().len()))
    }
}

impl<T: tokio::io::AsyncWrite> AsyncWrite for Io<T> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        stream_of(self).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        stream_of(self).poll_write_vectored(cx, bufs)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        stream_of(self).poll_flush(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        stream_of(self).poll_shutdown(cx)
    }
}
