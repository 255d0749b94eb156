//! A slow link.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures::{AsyncRead, AsyncWrite};
use loopgroup::net::{Channel, ChannelInfo};
use loopgroup::pipeline::TestStream;
use loopgroup::time::{self, Sleep};

use crate::fixtures::{KIB, secs};

/// Takes one write of up to 1 KiB each second.
pub(crate) struct Metered {
    stream: TestStream,
    next_write: Sleep,
}

impl Metered {
    pub(crate) fn new(stream: TestStream) -> Self {
        Self {
            stream,
            next_write: time::sleep(secs(1)),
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
        Pin::new(&mut self.stream).poll_read(cx, buf)
    }
}

impl AsyncWrite for Metered {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(Pin::new(&mut self.next_write).poll(cx));
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, &buf[..buf.len().min(KIB)]));
        self.next_write = time::sleep(secs(1));
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
