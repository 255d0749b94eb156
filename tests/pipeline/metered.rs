//! A test stream that moves only a little at a time.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{AsyncRead, AsyncWrite};
use loopgroup::net::{Channel, ChannelInfo};
use loopgroup::pipeline::TestStream;
use loopgroup::time::{self, Sleep};

use crate::fixtures::{KIB, secs};

pub(crate) struct Metered {
    stream: TestStream,
    most_read: usize,
    most_written: usize,
    /// `None` if writes never wait.
    next_write: Option<Sleep>,
}

impl Metered {
    /// Takes one write of up to 1 KiB each second.
    pub(crate) fn new(stream: TestStream) -> Self {
        Self {
            stream,
            most_read: usize::MAX,
            most_written: KIB,
            next_write: Some(time::sleep(secs(1))),
        }
    }

    /// Moves one byte in each call, so that a few kilobytes are as much work as a large transfer.
    pub(crate) fn bytewise(stream: TestStream) -> Self {
        Self {
            stream,
            most_read: 1,
            most_written: 1,
            next_write: None,
        }
    }
}

impl Channel for Metered {
    fn info(&self) -> &ChannelInfo {
        self.stream.info()
    }
}

impl AsyncRead for Metered {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let len = buf.len().min(self.most_read);
        Pin::new(&mut self.stream).poll_read(cx, &mut buf[..len])
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        if let Some(next_write) = &mut self.next_write {
            ready!(Pin::new(next_write).poll(cx));
        }
        let len = buf.len().min(self.most_written);
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &buf[..len]));
        self.next_write = self.next_write.take().map(|_| time::sleep(secs(1)));
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
