//! A transport that tells what was done to it.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};

use futures::{AsyncRead, AsyncWrite};
use loopgroup::net::{Channel, ChannelInfo};

#[derive(Default)]
pub(crate) struct Calls {
    /// Those that moved bytes.
    pub(crate) reads: usize,
    pub(crate) writes: usize,
    pub(crate) bytes_written: usize,
    /// Whether the last write had to wait.
    pub(crate) blocked: bool,
    /// The address and length of each slice of the last write that moved bytes.
    pub(crate) slices: Vec<(usize, usize)>,
}

#[derive(Clone, Default)]
pub(crate) struct Spy(Arc<Mutex<Calls>>);

impl Spy {
    pub(crate) fn on<T>(&self, transport: T) -> Watched<T> {
        Watched {
            transport,
            spy: self.clone(),
        }
    }

    pub(crate) fn calls(&self) -> MutexGuard<'_, Calls> {
        self.0.lock().unwrap()
    }
}

pub(crate) struct Watched<T> {
    transport: T,
    spy: Spy,
}

impl<T: Channel> Channel for Watched<T> {
    fn info(&self) -> &ChannelInfo {
        self.transport.info()
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let read = Pin::new(&mut self.transport).poll_read(cx, buf);
        self.spy.calls().reads += usize::from(matches!(read, Poll::Ready(Ok(1..))));
        read
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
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
        // Held throughout, so that no peer sees bytes that have not been counted.
        let Self { transport, spy } = &mut *self;
        let mut calls = spy.calls();
        let written = Pin::new(transport).poll_write_vectored(cx, bufs);
        calls.blocked = written.is_pending();
        if let Poll::Ready(Ok(count)) = written {
            calls.writes += 1;
            calls.bytes_written += count;
            calls.slices = bufs
                .iter()
                .map(|buf| (buf.as_ptr().addr(), buf.len()))
                .collect();
        }
        written
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_close(cx)
    }
}
