//! A transport between two protocols.

use std::io::{self};
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_io::{AsyncRead, AsyncWrite};

use crate::net::{AsChannel, Channel, ChannelInfo, PlainTcp, write_through};

/// A transport whose pipeline has [ended for another protocol](super::Pipeline::run_until_switch).
///
/// Reading it gives the bytes that the pipeline had read but not decoded, and then goes on with
/// the transport. So it can be given to the next pipeline as it is.
#[derive(Debug)]
pub struct Switched<T> {
    transport: T,
    unread: Bytes,
    info: ChannelInfo,
    gauge: AsChannel<T>,
}

impl<T> Switched<T> {
    pub(super) fn new(transport: T, unread: Bytes, info: ChannelInfo, gauge: AsChannel<T>) -> Self {
        Self {
            transport,
            unread,
            info,
            gauge,
        }
    }

    /// The bytes that came after the last message of the old protocol, and have not been read yet.
    pub fn unread(&self) -> &[u8] {
        &self.unread
    }

    /// The transport, and the [`unread`](Self::unread) bytes.
    pub fn into_parts(self) -> (T, Bytes) {
        (self.transport, self.unread)
    }
}

impl<T> Channel for Switched<T> {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }

    fn unacknowledged_bytes(&self) -> Option<usize> {
        self.gauge.unacknowledged(&self.transport)
    }

    fn queued_bytes(&self) -> Option<usize> {
        self.gauge.queued(&self.transport)
    }

    fn reset_on_drop(&self) {
        self.gauge.reset_on_drop(&self.transport);
    }

    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        let plain = self.gauge.plain_tcp(&self.transport);
        plain.filter(|_| self.unread.is_empty())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Switched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        if self.unread.is_empty() {
            // Lets go of the buffer that the bytes were in.
            self.unread = Bytes::new();
            return Pin::new(&mut self.transport).poll_read(cx, buf);
        }
        let count = buf.len().min(self.unread.len());
        self.unread.copy_to_slice(&mut buf[..count]);
        Poll::Ready(Ok(count))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Switched<T> {
    write_through!(transport);
}
