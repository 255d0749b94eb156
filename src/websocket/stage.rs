//! The protocol's place in a pipeline: a first stage that answers control frames, and a transport that
//! looks for a dead peer and sees the closing handshake through.

use std::any::TypeId;
use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_io::{AsyncRead, AsyncWrite};

use super::frames::{Frame, FrameCodec, GOING_AWAY, INTERNAL_ERROR, NORMAL};
use super::message::Message;
use super::settings::WebSocketSettings;
use crate::io_error::timed_out;
use crate::net::{BareSocket, Channel, ChannelInfo, CloseReason, Resumption, buffers};
use crate::pipeline::internals::{
    Boundary, Encoding, HandlerCall, PipelineState, Put, PutBoundary, Sealed, StageEvent,
    StateOwner, TransportIo, WriteQueue,
};
use crate::pipeline::{Next, Pipeline, Stages};
use crate::task::last_moment;
use crate::time::{self, Sleep};

/// A tick is half the ping interval.
const TICKS_UNTIL_PING: u8 = 2;
const TICKS_UNTIL_DEAD: u8 = 4;

/// An open WebSocket over the channel `C`. Give it any further stages, and [`run`](Pipeline::run) it.
pub type WebSocketPipeline<C> = Pipeline<WebSocketTransport<C>, WebSocketStage>;

/// `unread` is what came behind the peer's part of the handshake.
pub(super) fn open<C: Channel>(
    channel: C,
    unread: &[u8],
    codec: FrameCodec,
    settings: &WebSocketSettings,
) -> WebSocketPipeline<C> {
    let state = StateOwner::new(channel.info().clone());
    if !unread.is_empty() {
        state
            .input_waits
            .set(state.with_input(|input| input.add(unread)));
    }
    let protocol = Rc::new(WebSocketState {
        codec: RefCell::new(codec),
        tick_millis: settings.tick_millis,
        silent_ticks: Cell::new(0),
        has_closed: Cell::new(false),
        has_input_ended: Cell::new(false),
        is_lingering: Cell::new(false),
        most_linger_millis: Cell::new(u16::MAX),
    });
    let transport = WebSocketTransport {
        channel,
        timer: time::sleep(protocol.tick()),
        protocol: protocol.clone(),
    };
    let stage = WebSocketStage {
        protocol,
        state: Rc::clone(&state),
    };
    Pipeline::over(state, transport, stage)
}

/// What the stage and the transport share.
struct WebSocketState {
    codec: RefCell<FrameCodec>,
    tick_millis: u32,
    silent_ticks: Cell<u8>,
    /// Whether this side's Close has been queued.
    has_closed: Cell<bool>,
    /// Whether the peer's Close or its EOF has come.
    has_input_ended: Cell<bool>,
    is_lingering: Cell<bool>,
    most_linger_millis: Cell<u16>,
}

impl WebSocketState {
    fn tick(&self) -> Duration {
        Duration::from_millis(self.tick_millis.into())
    }

    #[inline]
    fn put_frame(
        &self,
        frame: Frame,
        info: &ChannelInfo,
        queue: &mut WriteQueue,
    ) -> io::Result<()> {
        if self.has_closed.get() {
            let problem = format!("the WebSocket on {info} has been closed");
            return Err(io::Error::new(io::ErrorKind::BrokenPipe, problem));
        }
        let closes = matches!(frame, Frame::Message(Message::Close(_)));
        self.codec.borrow().encode(frame, queue.borrow_buffer())?;
        self.has_closed.set(closes);
        Ok(())
    }

    /// Queues a ping or a pong, unless it is too late for those.
    fn put_control(&self, frame: Frame, state: &PipelineState) -> io::Result<()> {
        match state.life().takes_writes() && !self.has_closed.get() {
            true => state.put::<Frame>(self, frame, None),
            false => Ok(()),
        }
    }
}

impl Put<Frame> for WebSocketState {
    fn put(&self, frame: Frame, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.put_frame(frame, info, queue)
    }
}

impl Put<Message> for WebSocketState {
    #[inline]
    fn put(&self, message: Message, info: &ChannelInfo, queue: &mut WriteQueue) -> io::Result<()> {
        self.put_frame(Frame::Message(message), info, queue)
    }

    fn size_of(&self) -> Option<fn(&Message) -> usize> {
        Some(|message| message.as_bytes().len())
    }

    /// A client masks each frame anew.
    fn encoding(&self) -> Option<Encoding> {
        let codec = self.codec.borrow();
        let is_shared = !codec.is_client && !self.has_closed.get();
        is_shared.then(|| (TypeId::of::<Self>(), codec.window_bits.into()))
    }

    /// A Close has to close each channel that sends it.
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
        self.put_frame(Frame::Message(Message::close(code, "")), info, queue)
    }
}

/// The first stage of a [`WebSocketPipeline`].
pub struct WebSocketStage {
    protocol: Rc<WebSocketState>,
    state: Rc<PipelineState>,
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

/// The channel of a [`WebSocketPipeline`].
pub struct WebSocketTransport<C> {
    channel: C,
    /// For the next tick, and in the end for the peer's time to close.
    timer: Sleep,
    protocol: Rc<WebSocketState>,
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> WebSocketTransport<C> {
    /// There is nothing to read. Resolves if the peer is to be given up.
    #[inline]
    fn poll_silence(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        let protocol = &*self.protocol;
        while protocol.tick_millis > 0 && state.life().is_open() {
            ready!(Pin::new(&mut self.timer).poll(cx));
            self.timer.reset(time::now() + protocol.tick());
            protocol.silent_ticks.update(|ticks| ticks + 1);
            match protocol.silent_ticks.get() {
                ticks if ticks < TICKS_UNTIL_PING => {}
                TICKS_UNTIL_PING => {
                    protocol.put_control(Frame::Ping(Bytes::new()), state)?;
                    cx.waker().wake_by_ref();
                }
                // The ping may still wait behind other output, which has the stall timeout.
                _ if !state.life().is_flushed
                    || state.info.queued_bytes() > Some(0)
                        && state.info.stall_timeout().is_some() =>
                {
                    protocol.silent_ticks.set(TICKS_UNTIL_PING);
                }
                ticks if ticks < TICKS_UNTIL_DEAD => {}
                _ => {
                    state.info.abandon(CloseReason::Stalled);
                    let problem = format!(
                        "the WebSocket's peer has not answered a ping for {:?}",
                        2 * protocol.tick()
                    );
                    return Poll::Ready(Err(timed_out(problem)));
                }
            }
        }
        Poll::Pending
    }

    /// Discards input until the peer's EOF, or until it has had its time.
    fn poll_linger(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.protocol.is_lingering.replace(true) {
            let most = Duration::from_millis(self.protocol.most_linger_millis.get().into());
            self.timer.reset(time::now() + last_moment().min(most));
        }
        while Pin::new(&mut self.timer).poll(cx).is_pending() {
            ready!(crate::event_loop::budget::poll_spend(cx));
            if !matches!(
                ready!(buffers::poll_discard(&mut self.channel, cx)),
                Ok(1..)
            ) {
                break;
            }
        }
        Poll::Ready(())
    }
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> TransportIo for WebSocketTransport<C> {
    #[inline]
    fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        let Poll::Ready(read) = self.channel.poll_input(cx, state) else {
            return self.poll_silence(cx, state);
        };
        self.protocol.silent_ticks.set(0);
        if !matches!(read, Ok(true)) {
            self.protocol.has_input_ended.set(true);
        }
        Poll::Ready(read)
    }

    fn is_input_full(&self, state: &PipelineState) -> bool {
        self.channel.is_input_full(state)
    }

    #[inline]
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<usize>> {
        if self.protocol.has_closed.get() {
            state.close();
            // The pipeline must not take the wait for the peer's Close for a stall.
            let millis = (state.closing_limit() / 2).as_millis();
            (self.protocol.most_linger_millis).set(millis.try_into().unwrap_or(u16::MAX));
        }
        self.channel.poll_output(cx, state)
    }

    #[inline]
    fn poll_flush_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.channel.poll_flush_output(cx)
    }

    fn bare_socket(&self) -> Option<BareSocket<'_>> {
        self.channel.as_bare_socket()
    }

    fn packs_half_frames(&self) -> bool {
        true
    }

    fn resumption(&self, state: Bytes) -> (Resumption, Vec<u8>) {
        let codec = self.protocol.codec.borrow();
        (
            Resumption::WebSocket(state, codec.window_bits),
            codec.unfinished_as_frame(),
        )
    }

    /// The server sends its EOF first. It then waits only for a peer that has yet to answer its Close, which
    /// would otherwise meet a reset.
    fn poll_end_output(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.protocol.codec.borrow().is_client {
            ready!(self.poll_linger(cx));
            return self.channel.poll_end_output(cx);
        }
        if !self.protocol.is_lingering.get() {
            ready!(self.channel.poll_end_output(cx))?;
        }
        if !self.protocol.has_input_ended.get() {
            ready!(self.poll_linger(cx));
        }
        Poll::Ready(Ok(()))
    }
}

impl fmt::Debug for WebSocketStage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WebSocketStage")
            .field(&self.state.info)
            .finish()
    }
}

impl<C: fmt::Debug> fmt::Debug for WebSocketTransport<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WebSocketTransport")
            .field(&self.channel)
            .finish()
    }
}
