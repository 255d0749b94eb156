//! Between hyper's I/O traits and those of `futures`.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::AsyncRead;
use hyper::rt::{Read, ReadBuf, ReadBufCursor, Write};

use crate::interop::adapter::define_io;
use crate::net::buffers;

define_io! {
    /// Gives a channel, or any `futures` stream, hyper's I/O traits. It also works the other way,
    /// and gives hyper's `Upgraded` those of `futures`. Writes stay vectored, and an operation
    /// that is `Interrupted` is tried again.
    ///
    /// ```
    /// use loopgroup::interop::hyper1::Io;
    /// use loopgroup::net::{TcpChannel, TcpListener};
    ///
    /// # loopgroup::block_on(async {
    /// # let listener = TcpListener::bind("127.0.0.1:0").await?;
    /// # let addr = listener.local_addr()?;
    /// let io = Io::new(TcpChannel::connect(addr).await?);
    /// let (sender, connection) = hyper::client::conn::http1::handshake::<_, String>(io).await?;
    /// loopgroup::task::spawn_local(connection);
    /// # Ok::<(), Box<dyn std::error::Error>>(()) })?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    Write
}

impl<T: AsyncRead> Read for Io<T> {
    #[inline]
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        mut buf: ReadBufCursor<'_>,
    ) -> Poll<io::Result<()>> {
        self.poll_stream(cx, |stream, cx| {
            buffers::poll_read(stream, cx, buf.remaining(), |bytes| buf.put_slice(bytes))
        })
    }
}

impl<T: Read> AsyncRead for Io<T> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buf = ReadBuf::new(buf);
        ready!(self.poll_stream(cx, |stream, cx| stream.poll_read(cx, buf.unfilled())))?;
        Poll::Ready(Ok(buf.filled().len()))
    }
}
