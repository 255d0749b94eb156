//! A connection in memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};

use super::datagrams::{DatagramIo, UdpTransport};
use crate::event_loop::budget;
use crate::net::{Channel, ChannelInfo};
use crate::sync::lock;

/// The end of a [`TestChannel`](super::TestChannel) that the code under test reads and writes.
///
/// It also stands in for the socket of a [datagram pipeline](super::Pipeline::datagrams).
#[derive(Debug)]
pub struct TestStream {
    pub(super) peer: Arc<Mutex<TestPeer>>,
    pub(super) info: ChannelInfo,
}

/// What the test has done, and what it has yet to see.
#[derive(Debug, Default)]
pub(super) struct TestPeer {
    pub(super) sent: BytesMut,
    pub(super) sent_eof: bool,
    pub(super) received: BytesMut,
    pub(super) received_eof: bool,
    pub(super) received_reset: bool,
    /// Each with its sender, and each with its target.
    pub(super) sent_datagrams: VecDeque<(Bytes, SocketAddr)>,
    pub(super) received_datagrams: Vec<(Bytes, SocketAddr)>,
    pub(super) stalled: bool,
    pub(super) reset: bool,
    /// The tasks that wait to read and to write.
    pub(super) waiting: [Option<Waker>; 2],
}

impl TestPeer {
    fn check(&self) -> io::Result<()> {
        if self.reset {
            Err(io::ErrorKind::ConnectionReset.into())
        } else {
            Ok(())
        }
    }

    fn poll_room(&mut self, cx: &Context<'_>) -> Poll<io::Result<()>> {
        self.check()?;
        if self.received_eof {
            return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into()));
        }
        if self.stalled {
            self.waiting[1] = Some(cx.waker().clone());
            return Poll::Pending;
        }
        budget::poll_spend(cx).map(Ok)
    }
}

impl Channel for TestStream {
    fn info(&self) -> &ChannelInfo {
        &self.info
    }

    fn unacknowledged_bytes(&self) -> Option<usize> {
        Some(0)
    }

    fn reset_on_drop(&self) {
        lock(&self.peer).received_reset = true;
    }
}

impl UdpTransport for TestStream {}

impl DatagramIo for TestStream {
    fn connected_peer(&self) -> Option<SocketAddr> {
        self.info.peer_addr()
    }

    fn poll_receive(
        &self,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<(usize, SocketAddr)>> {
        let mut peer = lock(&self.peer);
        peer.check()?;
        ready!(budget::poll_proceed(cx));
        let Some((datagram, sender)) = peer.sent_datagrams.pop_front() else {
            peer.waiting[0] = Some(cx.waker().clone());
            return Poll::Pending;
        };
        budget::spend();
        let count = buf.len().min(datagram.len());
        buf[..count].copy_from_slice(&datagram[..count]);
        Poll::Ready(Ok((count, sender)))
    }

    fn poll_send(
        &self,
        cx: &mut Context<'_>,
        datagram: &[u8],
        target: Option<SocketAddr>,
    ) -> Poll<io::Result<usize>> {
        let mut peer = lock(&self.peer);
        ready!(peer.poll_room(cx))?;
        let target = target.or(self.connected_peer());
        let sent = target.map(|target| (Bytes::copy_from_slice(datagram), target));
        peer.received_datagrams.extend(sent);
        Poll::Ready(Ok(datagram.len()))
    }
}

impl AsyncRead for TestStream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut peer = lock(&self.peer);
        peer.check()?;
        if peer.sent.is_empty() && !peer.sent_eof {
            peer.waiting[0] = Some(cx.waker().clone());
            return Poll::Pending;
        }
        ready!(budget::poll_spend(cx));
        let count = buf.len().min(peer.sent.len());
        peer.sent.copy_to_slice(&mut buf[..count]);
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for TestStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut peer = lock(&self.peer);
        ready!(peer.poll_room(cx))?;
        bufs.iter()
            .for_each(|buf| peer.received.extend_from_slice(buf));
        Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        lock(&self.peer).received_eof = true;
        Poll::Ready(Ok(()))
    }
}

impl Drop for TestStream {
    fn drop(&mut self) {
        lock(&self.peer).received_eof = true;
    }
}
