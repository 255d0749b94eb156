//! A WebSocket's first stage. It decodes and encodes frames, answers pings, and chooses the code of its Close.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::{fmt, io};

use super::frames::{Frame, FrameCodec, GOING_AWAY, INTERNAL_ERROR, NORMAL};
use super::message::Message;
use crate::net::{ChannelInfo, CloseReason};
use crate::pipeline::internals::{
    Boundary, Encoding, HandlerCall, PipelineState, Put, PutBoundary, Sealed, StageEvent,
    WriteQueue,
};
use crate::pipeline::{Next, Stages};

/// What the stage and the transport share.
pub(super) struct WebSocketState {
    pub(super) codec: RefCell<FrameCodec>,
    /// Whether this side's Close has been queued.
    pub(super) has_closed: Cell<bool>,
    /// Whether the peer's Close or its EOF has come.
    pub(super) has_input_ended: Cell<bool>,
    // Only the transport uses the rest. It is here because the pipeline's task holds the transport inline.
    pub(super) tick_millis: u32,
    pub(super) silent_ticks: Cell<u8>,
    pub(super) is_lingering: Cell<bool>,
    pub(super) most_linger_millis: Cell<u16>,
}

impl WebSocketState {
    /// Queues a ping or a pong, unless it is too late for those.
    pub(super) fn put_control(&self, frame: Frame, state: &PipelineState) -> io::Result<()> {
        match state.life().takes_writes() && !self.has_closed.get() {
            true => state.put::<Frame>(self, frame, None),
            false => Ok(()),
        }
    }
}

impl Put<Frame> for WebSocketState {
    #[inline]
    fn put(&self, frame: Frame, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        if self.has_closed.get() {
            let problem = format!("the WebSocket on {info} has been closed");
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, problem));
        }
        let closes = matches!(frame, Frame::Message(Message::Close(_)));
        self.codec.borrow().encode(frame, queue.borrow_buffer())?;
        self.has_closed.set(closes);
        Ok(())
    }
}

impl Put<Message> for WebSocketState {
    #[inline]
    fn put(&self, message: Message, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.put(Frame::Message(message), info, queue)
    }

    fn size_of(&self) -> Option<fn(&Message) -> usize> {
        Some(|message| message.as_bytes().len())
    }

    /// A client masks each frame anew, so it cannot share a broadcast's bytes.
    fn encoding(&self) -> Option<Encoding> {
        let codec = self.codec.borrow();
        let is_shared = !codec.is_client && !self.has_closed.get();
        is_shared.then(|| (TypeId::of::<Self>(), codec.window_bits.into()))
    }

    /// A Close is not shared, since each channel that sends one must note that it has.
    fn put_shared(
        &self,
        message: Message,
        info: &ChannelInfo,
        queue: &mut WriteQueue,
    ) -> io::Result<()> {
        match message {
            Message::Close(_) => Err(io::ErrorKind::Unsupported.into()),
            _ => self.put(message, info, queue),
        }
    }
}

impl PutBoundary for WebSocketState {
    fn takes_files(&self) -> bool {
        false
    }

    fn put_boundary(
        &self,
        at: Boundary,
        info: &ChannelInfo,
        queue: &mut WriteQueue,
    ) -> io::Result<()> {
        use CloseReason::{Failed, Idle, MaxAge, Shutdown};
        if at == Boundary::Flush || self.has_closed.get() {
            return Ok(());
        }
        let code = match (self.codec.borrow().owed_code, info.close_reason()) {
            (Some(owed), _) => owed.get(),
            // The peer has hung up.
            _ if self.has_input_ended.get() => return Ok(()),
            (_, Some(Shutdown | MaxAge | Idle)) => GOING_AWAY,
            (_, Some(Failed)) => INTERNAL_ERROR,
            _ => NORMAL,
        };
        self.put(Message::close(code, ""), info, queue)
    }
}

/// The first stage of a [`WebSocketPipeline`](super::WebSocketPipeline).
pub struct WebSocketStage {
    pub(super) protocol: Rc<WebSocketState>,
    pub(super) state: Rc<PipelineState>,
}

impl Sealed for WebSocketStage {}

impl Stages for WebSocketStage {
    type Message = Message;
    type Reply = Message;
    type Frame = Frame;

    #[inline]
    fn outbound(&self) -> Rc<dyn Put<Message>> {
        self.protocol.clone()
    }

    #[inline]
    fn next_frame(&mut self, state: &PipelineState) -> io::Result<Option<Frame>> {
        let protocol = &*self.protocol;
        if protocol.has_closed.get() {
            state.close();
            return Ok(None);
        }
        let mut codec = protocol.codec.borrow_mut();
        state.with_input(|input| match input.next_frame(&mut *codec) {
            Ok(Some(Frame::Message(Message::Close(close)))) => {
                codec.owed_code = close.code.try_into().ok();
                protocol.has_input_ended.set(true);
                state.info.attributes().insert(*close);
                input.end(true);
                Ok(None)
            }
            frame => frame.inspect_err(|_| input.end(false)),
        })
    }

    #[inline]
    async fn deliver(&mut self, frame: Frame, next: &mut impl Next<Message>) -> io::Result<()> {
        match frame {
            Frame::Message(message) => next.send(message).await,
            Frame::Ping(payload) => {
                // Reading waits meanwhile, so a peer that pings and does not read holds no more than the queue.
                if !self.state.is_writable() {
                    Box::pin(self.state.wait_writable()).await;
                }
                self.protocol.put_control(Frame::Pong(payload), &self.state)
            }
            Frame::Pong(_) => Ok(()),
        }
    }

    async fn raise(
        &mut self,
        event: &mut StageEvent,
        _: &mut impl Next<Message>,
    ) -> io::Result<()> {
        // A Close has ended the reply, so an error behind it calls for no reset.
        if self.protocol.has_closed.get() && matches!(event, StageEvent::Error(_)) {
            self.state.call.set(HandlerCall::Begun);
            self.state.close();
        }
        event.take_error()
    }
}

impl fmt::Debug for WebSocketStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebSocketStage").finish_non_exhaustive()
    }
}
