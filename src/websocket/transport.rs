//! A WebSocket's transport. It wraps the channel, pings a silent peer, and sees the closing handshake through.

use std::cell::{Cell, RefCell};
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use bytes::Bytes;
use futures_io::{AsyncRead, AsyncWrite};

use super::frames::{Frame, FrameCodec};
use super::stage::{WebSocketStage, WebSocketState};
use crate::event_loop::budget;
use crate::io_error::timed_out;
use crate::net::{BareSocket, Channel, CloseReason, Resumption, buffers};
use crate::pipeline::Pipeline;
use crate::pipeline::internals::{PipelineState, StateOwner, TransportIo};
use crate::task::last_moment;
use crate::time::{self, Sleep};

/// A tick is half the ping interval. A read only resets the count of ticks, and need not touch the timer.
const TICKS_UNTIL_PING: u8 = 2;
const TICKS_UNTIL_DEAD: u8 = 4;

/// An open WebSocket over the channel `C`. Give it any further stages, and [`run`](Pipeline::run) it.
pub type WebSocketPipeline<C> = Pipeline<WebSocketTransport<C>, WebSocketStage>;

/// Makes the pipeline of either side. `unread` is what came behind the peer's part of the handshake.
pub(super) fn open<C: Channel>(
    channel: C,
    unread: &[u8],
    codec: FrameCodec,
    tick_millis: u32,
) -> WebSocketPipeline<C> {
    let owner = StateOwner::new(channel.info().clone());
    let state = Rc::clone(&owner);
    if !unread.is_empty() {
        state.with_input(|input| input.add(unread));
        state.input_waits.set(true);
    }
    let protocol = Rc::new(WebSocketState {
        codec: RefCell::new(codec),
        has_closed: Cell::new(false),
        has_input_ended: Cell::new(false),
        tick_millis,
        silent_ticks: Cell::new(0),
        is_lingering: Cell::new(false),
        most_linger_millis: Cell::new(u16::MAX),
    });
    let transport = WebSocketTransport {
        channel,
        timer: time::sleep(Duration::from_millis(tick_millis.into())),
        protocol: protocol.clone(),
    };
    Pipeline::over(owner, transport, WebSocketStage { protocol, state })
}

/// The channel of a [`WebSocketPipeline`].
pub struct WebSocketTransport<C> {
    channel: C,
    /// Fires at the next tick, or while lingering when the peer's time to close is over.
    timer: Sleep,
    protocol: Rc<WebSocketState>,
}

impl<C: Channel + AsyncRead + AsyncWrite + Unpin> WebSocketTransport<C> {
    /// Counts the ticks while there is nothing to read, and pings. Resolves if the peer is to be given up.
    #[inline]
    fn poll_silence(
        &mut self,
        cx: &mut Context<'_>,
        state: &PipelineState,
    ) -> Poll<io::Result<bool>> {
        let protocol = &*self.protocol;
        while protocol.tick_millis > 0 && state.life().is_open() {
            ready!(Pin::new(&mut self.timer).poll(cx));
            let tick = Duration::from_millis(protocol.tick_millis.into());
            self.timer.reset(time::now() + tick);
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
                        2 * tick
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
            ready!(budget::poll_spend(cx));
            let Ok(1..) = ready!(buffers::poll_discard(&mut self.channel, cx)) else {
                break;
            };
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
        let half_frame = codec.unfinished_as_frame();
        (Resumption::WebSocket(state, codec.window_bits), half_frame)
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

impl<C> fmt::Debug for WebSocketTransport<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebSocketTransport").finish_non_exhaustive()
    }
}
