//! A connection in memory.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures_io::{AsyncRead, AsyncWrite};

use crate::event_loop::budget;
use crate::net::{Channel, ChannelInfo, CloseReason, WithInfo, write_through};
use crate::pipeline::driver::datagrams::{DatagramIo, UdpTransport};
use crate::pipeline::driver::run::NeedsNoLinger;
use crate::sync::lock;
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;
use crate::sys::udp::{Batching, Route};

/// The end of a [`TestChannel`](crate::pipeline::TestChannel) that the code under test reads and writes.
///
/// It also stands in for the socket of a [datagram pipeline](crate::pipeline::Pipeline::datagrams).
#[derive(Debug)]
pub struct TestStream(WithInfo<MemoryStream>);

#[derive(Debug)]
struct MemoryStream {
    peer: Arc<Mutex<TestPeer>>,
    info: ChannelInfo,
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

impl TestStream {
    pub(super) fn new(peer: Arc<Mutex<TestPeer>>, info: ChannelInfo) -> Self {
        info.attributes().insert(NeedsNoLinger);
        info.set_write_stall_timeout(DEFAULT_STALL_TIMEOUT);
        let stream = MemoryStream {
            peer,
            info: info.clone(),
        };
        Self(WithInfo::new(stream, info))
    }
}

impl Channel for TestStream {
    fn info(&self) -> &ChannelInfo {
        self.0.info()
    }
}

impl AsyncRead for TestStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_read(cx, buf)
    }
}

impl AsyncWrite for TestStream {
    write_through!(0);
}

impl UdpTransport for TestStream {}

impl DatagramIo for TestStream {
    fn begin_batching(&self) -> Batching {
        let mut batching = Batching::default();
        batching.connected = self.info().peer_addr();
        batching
    }

    fn poll_receive_many(
        &self,
        cx: &mut Context<'_>,
        _: &mut Batching,
        each: &mut dyn FnMut(&[u8], Route),
    ) -> Poll<io::Result<usize>> {
        let mut peer = lock(&self.0.get_ref().peer);
        peer.check()?;
        ready!(budget::poll_proceed(cx));
        let Some((datagram, sender)) = peer.sent_datagrams.pop_front() else {
            peer.waiting[0] = Some(cx.waker().clone());
            return Poll::Pending;
        };
        budget::spend();
        each(&datagram, sender.into());
        Poll::Ready(Ok(1))
    }

    fn poll_send_many(
        &self,
        cx: &mut Context<'_>,
        _: &mut Batching,
        datagrams: &[(&[u8], Route)],
    ) -> Poll<io::Result<usize>> {
        let (mut peer, (bytes, route)) = (lock(&self.0.get_ref().peer), datagrams[0]);
        ready!(peer.poll_room(cx))?;
        (peer.received_datagrams).push((Bytes::copy_from_slice(bytes), route.peer));
        Poll::Ready(Ok(1))
    }
}

impl AsyncRead for MemoryStream {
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

impl AsyncWrite for MemoryStream {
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

impl Drop for MemoryStream {
    fn drop(&mut self) {
        let mut peer = lock(&self.peer);
        let (had_eof, has_peer_ended) = (peer.received_eof, peer.sent_eof && peer.sent.is_empty());
        peer.received_eof = true;
        drop(peer);
        if !had_eof {
            self.info.note_writer_dropped();
        }
        self.info.note_closing(match has_peer_ended {
            true => CloseReason::PeerClosed,
            false => CloseReason::Finished,
        });
        lock(&self.peer).received_reset = self.info.ends_in_reset();
    }
}
