//! A pipeline over a transport of whole messages.
//!
//! A pipeline's watermarks, flushes and timeouts all count bytes. So the messages travel in queues
//! beside it, and blank bytes stand in for them: one for each that comes in, and for each that
//! goes out as many as it weighs.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use futures_core::{Stream, TryStream};
use futures_io::{AsyncRead, AsyncWrite};
use futures_sink::Sink;

use super::builder::Pipeline;
use super::outbox::{Carries, Outbox};
use super::stages::Stages;
use crate::codec::{Decoder, Encoder, WriteBuf};
use crate::io_error::BoxError;
use crate::net::{Channel, MessageChannel, channel_through};
use crate::panic;

/// How many messages are read past busy handlers, to find the peer's end behind them.
const MOST_READ_AHEAD: usize = 16;

static BLANK: [u8; 16 * 1024] = [0; _];

impl Pipeline<()> {
    /// A pipeline whose stages get a transport's messages whole, and write such messages. It needs
    /// no codec.
    ///
    /// `size_of` tells about how many bytes a written message holds, for the
    /// [watermarks](Self::watermarks). The size of what comes in is the transport's to limit. An error
    /// from the transport ends the pipeline, and there is no switch of protocol. Only a whole message
    /// counts as activity, and [`closing`](super::Context::closing) reads 16 ahead.
    ///
    /// Over async-tungstenite the call is `Pipeline::messages(channel, Message::len)`. The stages see
    /// its pings and its `Close` too, which need no answer. To close with a status, pass a `Close` to
    /// [`write_and_close`](super::Context::write_and_close).
    ///
    /// ```
    /// use loopgroup::{codec::LinesCodec, net::MessageChannel};
    /// use loopgroup::pipeline::{Framed, Pipeline, TestChannel};
    ///
    /// let mut channel = TestChannel::new(async |stream| {
    ///     // Any `Stream` and `Sink` will do, such as async-tungstenite's `WebSocketStream`.
    ///     let transport = Framed::new(stream, LinesCodec::new(80));
    ///     Pipeline::messages(MessageChannel::new(transport, Framed::get_ref), String::len)
    ///         .run(async |line, ctx| ctx.write(line.to_uppercase()).await)
    ///         .await
    /// })?;
    /// channel.push("hello\n");
    /// assert_eq!(channel.take(), "HELLO\n");
    /// # std::io::Result::Ok(())
    /// ```
    pub fn messages<T, M: 'static>(
        channel: MessageChannel<T>,
        size_of: fn(&M) -> usize,
    ) -> Pipeline<
        impl AsyncRead + AsyncWrite + Unpin + use<T, M>,
        impl Stages<Message = T::Ok, Reply = M> + use<T, M>,
    >
    where
        T: TryStream<Ok: 'static, Error: Into<BoxError>> + Sink<M, Error: Into<BoxError>> + Unpin,
    {
        let outbox = Outbox::new(channel.info().clone(), Carries::Messages);
        let (pipeline, queues) = over_messages(channel, outbox);
        pipeline.codec(MessageCodec { queues, size_of })
    }
}

pub(super) type SharedQueues<In, Out> = Rc<RefCell<MessageQueues<In, Out>>>;

/// A pipeline that still needs a codec, which is to use the queues.
#[expect(clippy::type_complexity, reason = "it is a plain pair")]
pub(super) fn over_messages<T, In, Out>(
    transport: T,
    outbox: Rc<Outbox>,
) -> (Pipeline<StandIns<T, In, Out>>, SharedQueues<In, Out>)
where
    T: Channel + Stream<Item = io::Result<In>> + Sink<Out, Error = io::Error> + Unpin,
{
    let queues = Rc::new(RefCell::new(MessageQueues {
        received: VecDeque::new(),
        unsent: VecDeque::new(),
        stand_ins: 0,
    }));
    let stream = StandIns {
        transport,
        queues: queues.clone(),
        outbox: outbox.clone(),
        owed: 0,
        has_ended: false,
    };
    (Pipeline::with_outbox(stream, outbox), queues)
}

pub(super) struct MessageQueues<In, Out> {
    received: VecDeque<In>,
    /// Each with the number of bytes that stand in for it.
    unsent: VecDeque<(Out, usize)>,
    /// How many of those have been put in the write queue, and not taken by the stream.
    stand_ins: usize,
}

impl<In, Out> MessageQueues<In, Out> {
    /// The message that the first byte of `src` stands for. That byte is the caller's to consume.
    pub(super) fn pop(&mut self, src: &BytesMut) -> Option<In> {
        src.first().and_then(|_| self.received.pop_front())
    }

    pub(super) fn push(&mut self, message: Out, size: usize, dst: &mut WriteBuf) {
        // A write that failed in a later step was taken out of the write queue again.
        while self.stand_ins > dst.len()
            && let Some((_, size)) = self.unsent.pop_back()
        {
            self.stand_ins -= size;
        }
        let size = size.clamp(1, u32::MAX as usize);
        for put in (0..size).step_by(BLANK.len()) {
            dst.put_shared(Bytes::from_static(&BLANK[..BLANK.len().min(size - put)]));
        }
        self.unsent.push_back((message, size));
        self.stand_ins += size;
    }
}

struct MessageCodec<In, Out> {
    queues: SharedQueues<In, Out>,
    size_of: fn(&Out) -> usize,
}

impl<In, Out> Decoder for MessageCodec<In, Out> {
    type Item = In;

    fn decode(&mut self, src: &mut BytesMut) -> io::Result<Option<In>> {
        let message = self.queues.borrow_mut().pop(src);
        Ok(message.inspect(|_| src.advance(1)))
    }
}

impl<In, Out> Encoder for MessageCodec<In, Out> {
    type In = Out;

    fn encode(&mut self, message: Out, dst: &mut WriteBuf) -> io::Result<()> {
        let size = (self.size_of)(&message);
        self.queues.borrow_mut().push(message, size, dst);
        Ok(())
    }
}

/// The stream that the pipeline sees.
pub(super) struct StandIns<T, In, Out> {
    transport: T,
    queues: SharedQueues<In, Out>,
    outbox: Rc<Outbox>,
    /// The bytes still to come for the message that was sent last.
    owed: usize,
    /// A `Stream` must not be polled past its end, and a pipeline may read an EOF twice.
    has_ended: bool,
}

/// A message may hold a context, and so the codec that holds the queues.
impl<T, In, Out> Drop for StandIns<T, In, Out> {
    fn drop(&mut self) {
        let unsent = std::mem::take(&mut self.queues.borrow_mut().unsent);
        for message in unsent {
            panic::contain("the destructor of a message", || drop(message));
        }
    }
}

impl<T: Channel, In, Out> Channel for StandIns<T, In, Out> {
    channel_through!(this => &this.transport);
}

impl<T: Stream<Item = io::Result<In>> + Unpin, In, Out> AsyncRead for StandIns<T, In, Out> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        _: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        // A pipeline that is closing reads only to throw away.
        let is_wanted = self.outbox.life().is_open();
        if is_wanted && self.queues.borrow().received.len() >= MOST_READ_AHEAD {
            if self.outbox.info.has_peer_closed(cx.waker()) {
                self.outbox.resolve_closing();
            }
            // The pipeline reads again of itself, once its handlers have taken some.
            return Poll::Pending;
        }
        if !self.has_ended
            && let Some(message) = ready!(Pin::new(&mut self.transport).poll_next(cx)?)
        {
            let kept = is_wanted.then_some(message);
            self.queues.borrow_mut().received.extend(kept);
            return Poll::Ready(Ok(1));
        }
        self.has_ended = true;
        Poll::Ready(Ok(0))
    }
}

impl<T: Sink<Out, Error = io::Error> + Unpin, In, Out> AsyncWrite for StandIns<T, In, Out> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        stand_ins: &[u8],
    ) -> Poll<io::Result<usize>> {
        if self.owed == 0 {
            ready!(Pin::new(&mut self.transport).poll_ready(cx))?;
            let next = self.queues.borrow_mut().unsent.pop_front();
            let (message, size) = next.expect("every byte stands for a message");
            self.owed = size;
            Pin::new(&mut self.transport).start_send(message)?;
        }
        let count = self.owed.min(stand_ins.len());
        self.owed -= count;
        self.queues.borrow_mut().stand_ins -= count;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        // An idle connection keeps no room for its largest burst.
        if self.queues.borrow().unsent.is_empty() {
            self.queues.borrow_mut().unsent.shrink_to(4);
        }
        Pin::new(&mut self.transport).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.transport).poll_close(cx)
    }
}
