//! The side of a pipeline that calls its handlers, with frames, events and errors.

use std::future::poll_fn;
use std::io;
use std::rc::Rc;

use crate::event_loop::budget;
use crate::net::CloseReason;
use crate::pipeline::handles::errors::is_repetition;
use crate::pipeline::stages::chain::{StageEvent, Stages, ToClosure};
use crate::pipeline::stages::context::Context;
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::life::LifeEvent;
use crate::pipeline::state::shared::{HandlerCall, PipelineState, TransportKind};

/// How many messages cost as much of the task's budget as one I/O operation.
const MESSAGES_PER_OPERATION: u32 = 8;
/// After this many events in a row, input gets a turn.
const EVENTS_IN_A_ROW: usize = 1024;

/// Why the handlers have something to do.
#[derive(Clone, Copy)]
pub(super) enum Trigger {
    Start,
    Input,
    Events,
    Idle(Idle),
}

/// The handlers, borrowed for some calls. Its methods return an error that no handler has taken, and
/// the pipeline is closing by then.
pub(super) struct Dispatcher<'a, S: Stages, F> {
    stages: &'a mut S,
    last: ToClosure<'a, F, S::Reply>,
}

impl<'a, S, F> Dispatcher<'a, S, F>
where
    S: Stages,
    F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
{
    #[inline]
    pub(super) fn new(state: &Rc<PipelineState>, stages: &'a mut S, closure: &'a mut F) -> Self {
        let ctx = Context::new(state, stages.outbound());
        let last = ToClosure { closure, ctx };
        Self { stages, last }
    }

    #[inline]
    fn state(&self) -> &PipelineState {
        &self.last.ctx.state
    }

    /// Calls the handlers for `trigger`. All but the delivery of frames is boxed, which keeps this future small.
    pub(super) async fn handle(&mut self, trigger: Trigger) -> io::Result<()> {
        match trigger {
            Trigger::Input => self.deliver_frames().await,
            Trigger::Start => Box::pin(self.raise(StageEvent::Active)).await,
            Trigger::Events => Box::pin(self.raise_events(EVENTS_IN_A_ROW)).await,
            Trigger::Idle(idle) => Box::pin(self.raise(StageEvent::Idle(idle))).await,
        }
    }

    async fn deliver_frames(&mut self) -> io::Result<()> {
        let mut delivered = 0u32;
        loop {
            if self.state().has_due_event() && self.state().life().is_open() {
                Box::pin(self.raise_events(EVENTS_IN_A_ROW)).await?;
            }
            let state = &self.last.ctx.state;
            if !state.life().is_open() || state.is_paused() {
                return Ok(());
            }
            state.call.set(HandlerCall::Begun);
            let result = match self.stages.next_frame(state) {
                Ok(Some(frame)) => self.stages.deliver(frame, &mut self.last).await,
                Ok(None) => break,
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                Box::pin(self.handle_error(error, true)).await?;
            }
            self.state().end_call();
            delivered = delivered.wrapping_add(1);
            if delivered.is_multiple_of(MESSAGES_PER_OPERATION) {
                poll_fn(|cx| budget::poll_spend(cx)).await;
            }
            // Input that never lets up must not hold back a heartbeat.
            if self.state().life().is_open() && self.state().take_writer_idle() {
                Box::pin(self.raise(StageEvent::Idle(Idle::Writer))).await?;
            }
        }
        let state = self.state();
        state.call.set(HandlerCall::None);
        state.input_waits.set(false);
        let (is_at_eof, is_stuck) = state.with_input(|it| (it.is_at_eof(), it.is_stuck()));
        if is_at_eof {
            state.note(LifeEvent::PeerEnded);
            state.end_input(CloseReason::PeerClosed);
        } else if is_stuck {
            state.end_input(CloseReason::Failed);
        }
        Ok(())
    }

    pub(super) async fn raise(&mut self, mut event: StageEvent) -> io::Result<()> {
        self.state().call.set(HandlerCall::Begun);
        if let Err(error) = Box::pin(self.stages.raise(&mut event, &mut self.last)).await {
            let may_go_on = !matches!(event, StageEvent::Active);
            self.handle_error(error, may_go_on).await?;
        }
        self.state().end_call();
        Ok(())
    }

    /// Raises up to `most` of the events that are due.
    pub(super) async fn raise_events(&mut self, most: usize) -> io::Result<()> {
        for _ in 0..most {
            let due = self.state().events_if_any().and_then(|mut it| it.pop_due());
            let Some(event) = due.filter(|_| self.state().life().takes_writes()) else {
                break;
            };
            self.state().set_route(event.peer);
            self.raise(StageEvent::User(event)).await?;
            poll_fn(|cx| budget::poll_spend(cx)).await;
        }
        Ok(())
    }

    /// Closes the pipeline unless a handler takes `error`. If it `may_go_on`, a datagram socket
    /// outlives the error anyway.
    async fn handle_error(&mut self, error: io::Error, may_go_on: bool) -> io::Result<()> {
        let was_replying = self.state().call.get() == HandlerCall::Replying;
        let Err(error) = self.offer(error).await else {
            return Ok(());
        };
        let state = self.state();
        if may_go_on && state.kind() == TransportKind::Datagrams {
            let (info, peer) = (&state.info, state.route().map(|it| it.peer));
            // Anyone can send a bad datagram, and must not be able to fill the log.
            match info.count_datagram_error() {
                true => log!(
                    warn,
                    ?peer,
                    "{info} goes on after an error, and logs later ones at the debug level: {error}"
                ),
                false => log!(debug, ?peer, "{info} goes on after an error: {error}"),
            }
            return Ok(());
        }
        state.close_after_error(CloseReason::Failed, was_replying);
        Err(error)
    }

    /// Sends an error down the handlers, unless it only repeats the channel's failure, which they
    /// get at the end.
    pub(super) async fn offer(&mut self, error: io::Error) -> io::Result<()> {
        match is_repetition(&error, self.state().info.id()) {
            true => Ok(()),
            false => self.offer_always(error).await,
        }
    }

    pub(super) async fn offer_always(&mut self, error: io::Error) -> io::Result<()> {
        let mut event = StageEvent::Error(Some(error));
        Box::pin(self.stages.raise(&mut event, &mut self.last)).await
    }
}
