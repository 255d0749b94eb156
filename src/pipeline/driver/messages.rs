//! A transport of whole messages, under a pipeline.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};

use futures_core::Stream;
use futures_sink::Sink;

use super::transport::TransportIo;
use crate::net::ChannelInfo;
use crate::pipeline::stages::chain::FirstStage;
use crate::pipeline::state::queue::{Put, PutBoundary, WriteQueue};
use crate::pipeline::state::shared::PipelineState;

/// How many messages may wait for busy handlers, while the peer's end is looked for behind them.
const MOST_READ_AHEAD: usize = 16;

/// The first stage over a transport of messages, which takes the place of a codec.
pub(crate) struct MessageStage<In, Out> {
    received: RefCell<VecDeque<In>>,
    size_of: fn(&Out) -> usize,
}

impl<In: 'static, Out: 'static> FirstStage for MessageStage<In, Out> {
    type Frame = In;
    type Reply = Out;

    fn next_frame(&self, _: &PipelineState) -> io::Result<Option<In>> {
        Ok(self.received.borrow_mut().pop_front())
    }
}

impl<In, Out: 'static> Put<Out> for MessageStage<In, Out> {
    fn put(&self, message: Out, _: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        let size = (self.size_of)(&message);
        queue.push(message, size);
        Ok(())
    }
}

impl<In, Out> PutBoundary for MessageStage<In, Out> {}

pub(crate) struct MessageTransport<T, In, Out> {
    channel: T,
    pub(crate) stage: Rc<MessageStage<In, Out>>,
    /// A `Stream` must not be polled past its end, and a pipeline may read an EOF twice.
    has_ended: bool,
}

impl<T, In, Out> MessageTransport<T, In, Out> {
    pub(crate) fn new(channel: T, size_of: fn(&Out) -> usize) -> Self {
        let received = RefCell::default();
        let stage = Rc::new(MessageStage { received, size_of });
        Self {
            channel,
            stage,
            has_ended: false,
        }
    }
}

impl<T, In, Out: 'static> TransportIo for MessageTransport<T, In, Out>
where
    T: Stream<Item = io::Result<In>> + Sink<Out, Error = io::Error> + Unpin,
{
    fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        if !self.has_ended {
            let message = ready!(Pin::new(&mut self.channel).poll_next(cx)?);
            self.has_ended = message.is_none();
            let kept = message.filter(|_| state.life().is_open());
            self.stage.received.borrow_mut().extend(kept);
        }
        Poll::Ready(Ok(!self.has_ended))
    }

    fn is_input_full(&self, _: &PipelineState) -> bool {
        self.stage.received.borrow().len() >= MOST_READ_AHEAD
    }

    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>> {
        ready!(Pin::new(&mut self.channel).poll_ready(cx))?;
        let (message, weight) = state.queue.borrow_mut().pop();
        // A transport with no half-close refuses what is written after its peer has closed, which is no failure.
        // A read tells whether that is the cause, and has the transport answer the peer's close.
        if let Err(error) = Pin::new(&mut self.channel).start_send(message)
            && !matches!(self.poll_input(cx, state), Poll::Ready(Ok(false)))
        {
            return Poll::Ready(Err(error));
        }
        Poll::Ready(Ok(weight))
    }

    fn poll_flush_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_flush(cx)
    }

    fn poll_end_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.channel).poll_close(cx)
    }
}
