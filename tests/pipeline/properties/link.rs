//! The scripted transport, and the codec that goes with it.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::rc::Rc;
use std::sync::LazyLock;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures::{AsyncRead, AsyncWrite, FutureExt};
use loopgroup::codec::{Decoder, Encoder, WriteBuf};
use loopgroup::pipeline::TestStream;

use super::script::{Action, LARGEST_MESSAGE, LinkKind};
use super::trace::{Event, Message, Tracer};
use crate::fixtures::pattern;

/// The far end of a [`Link`]. A request is one byte: the low one of its number.
#[derive(Default)]
pub(super) struct Peer {
    /// What each request that has not been handled yet asks for.
    pub(super) actions: VecDeque<Action>,
    requests: usize,
    unread: BytesMut,
    pub(super) half_closed: bool,
    pub(super) reset: bool,
    pub(super) room: usize,
    /// What has been encoded, and has not arrived yet.
    expected: BytesMut,
    got_eof: bool,
    pub(super) reader: Option<Waker>,
    pub(super) writer: Option<Waker>,
}

impl Peer {
    pub(super) fn send(&mut self, action: Action) {
        self.unread.extend_from_slice(&[self.requests as u8]);
        self.actions.push_back(action);
        self.requests += 1;
    }
}

pub(super) struct Link {
    /// Lends the link its way to pay into the task's budget.
    pub(super) stream: TestStream,
    pub(super) kind: LinkKind,
    pub(super) peer: Rc<RefCell<Peer>>,
    pub(super) tracer: Tracer,
}

impl Link {
    fn poll_room(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut peer = self.peer.borrow_mut();
        if peer.reset {
            return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
        }
        if peer.room == 0 {
            peer.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_pay(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.peer.borrow().reset {
            Poll::Ready(Err(ErrorKind::ConnectionReset.into()))
        } else if self.kind.foreign {
            Poll::Ready(Ok(()))
        } else {
            Pin::new(&mut self.stream).poll_write(cx, &[]).map_ok(drop)
        }
    }
}

impl AsyncRead for Link {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut peer = self.peer.borrow_mut();
        if peer.unread.is_empty() && !peer.half_closed && !peer.reset {
            peer.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        drop(peer);
        ready!(self.poll_pay(cx))?;
        let unread = &mut self.peer.borrow_mut().unread;
        let count = buf.len().min(unread.len()).min(self.kind.largest_read);
        unread.copy_to_slice(&mut buf[..count]);
        // The pipeline may hear of a shutdown before the script's task has come to note it.
        if loopgroup::shutting_down().now_or_never().is_some() {
            self.tracer.note(Event::Shutdown);
        }
        self.tracer.note(Event::Read(count));
        Poll::Ready(Ok(count))
    }
}

impl AsyncWrite for Link {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_room(cx))?;
        ready!(self.poll_pay(cx))?;
        let mut peer = self.peer.borrow_mut();
        let count = buf.len().min(peer.room).min(self.kind.largest_write);
        let intact = !peer.got_eof && peer.expected.starts_with(&buf[..count]);
        if intact {
            peer.expected.advance(count);
        }
        peer.room -= count;
        self.tracer.note(Event::Sent { count, intact });
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.kind.buffered {
            ready!(self.poll_room(cx))?;
        }
        self.tracer.note(Event::Flushed);
        Poll::Ready(Ok(()))
    }

    fn poll_close(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.peer.borrow_mut().got_eof = true;
        self.tracer.note(Event::EofSent);
        Poll::Ready(Ok(()))
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.tracer.note(Event::TransportDropped);
    }
}

pub(super) struct LinkCodec {
    peer: Rc<RefCell<Peer>>,
    tracer: Tracer,
    /// How many bytes the last call left.
    left: usize,
}

impl LinkCodec {
    pub(super) fn new(link: &Link) -> Self {
        Self {
            peer: link.peer.clone(),
            tracer: link.tracer.clone(),
            left: 0,
        }
    }
}

impl Decoder for LinkCodec {
    type Item = u8;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<u8>> {
        if src.len() > self.left {
            self.tracer.note(Event::Fed);
        }
        let request = src.try_get_u8().ok();
        self.left = src.len();
        Ok(request)
    }

    fn decode_eof(&mut self, src: &mut BytesMut) -> io::Result<Option<u8>> {
        self.tracer.note(Event::Fed);
        self.decode(src)
    }
}

impl Encoder for LinkCodec {
    type In = Message;

    fn encode(&mut self, message: Message, dst: &mut WriteBuf) -> io::Result<()> {
        static PATTERN: LazyLock<Bytes> = LazyLock::new(|| pattern(LARGEST_MESSAGE + 251).into());
        let start = message.number % 251;
        let bytes = PATTERN.slice(start..start + message.size);
        self.peer.borrow_mut().expected.extend_from_slice(&bytes);
        dst.put_shared(bytes);
        self.tracer.note(Event::Encoded(message));
        Ok(())
    }

    fn encode_eof(&mut self, _: &mut WriteBuf) -> io::Result<()> {
        self.tracer.note(Event::Trailer);
        Ok(())
    }
}
