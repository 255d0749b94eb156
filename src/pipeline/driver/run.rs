//! The task that runs a pipeline: wait for something to happen, have the handlers deal with it,
//! and in the end close.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{self, Poll};
use std::time::Duration;

use super::dispatch::{Dispatcher, Trigger};
use super::io::PipelineIo;
use super::transport::TransportIo;
use crate::event_loop::{LatchWait, budget};
use crate::io_error::{invalid, invalid_data};
use crate::net::{CloseReason, Peekable};
use crate::pipeline::handles::errors::copy_of;
use crate::pipeline::stages::chain::{StageEvent, Stages};
use crate::pipeline::stages::context::Context;
use crate::pipeline::stages::handler::Ending;
use crate::pipeline::state::deadlines::Idle;
use crate::pipeline::state::life::{Exit, LifeEvent, Phase};
use crate::pipeline::state::shared::{HandlerCall, PipelineState, StateOwner, TransportKind};
use crate::time;

/// Over a stream that is no socket of ours, a peer that is silent for this long has stopped sending.
const LINGER_SILENCE: Duration = Duration::from_millis(250);
/// How long such a peer may go on sending after the pipeline's EOF.
const MAX_LINGER: Duration = Duration::from_secs(2);

/// The attribute of a stream whose drop cannot destroy output, whatever input is unread.
pub(crate) struct NeedsNoLinger;

/// The stages are dropped after the transport, so that `on_inactive` sees why it closed.
pub(crate) struct PipelineDriver<T, S, F> {
    io: PipelineIo<T>,
    stages: S,
    closure: F,
}

/// Why the pipeline has stopped handling input.
enum Stop {
    /// It is closing, or has failed.
    NotOpen,
    /// An error that no handler has taken.
    Untaken(io::Error),
    /// A timeout or an abort, which the handlers have not heard of. Their call has been dropped.
    Interrupted(io::Error),
}

impl<T, S, F> PipelineDriver<T, S, F>
where
    T: TransportIo,
    S: Stages,
    F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
{
    pub(crate) fn new(
        state: StateOwner,
        transport: T,
        shutdown: Option<LatchWait>,
        stages: S,
        closure: F,
    ) -> Self {
        let io = PipelineIo {
            state,
            transport,
            shutdown,
        };
        Self {
            io,
            stages,
            closure,
        }
    }

    /// `end` is given the transport if the protocol is to be switched, and makes the result.
    ///
    /// Whatever holds the handlers' futures is boxed, so that an idle connection pays for none of it.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would hold the driver twice"
    )]
    pub(crate) fn run<R, E>(
        mut self,
        end: E,
    ) -> impl Future<Output = io::Result<R>> + use<T, S, F, R, E>
    where
        E: FnOnce(Option<Peekable<T>>) -> io::Result<R>,
    {
        async move {
            let mut trigger = poll_fn(|cx| Poll::Ready(self.start(cx))).await;
            let stop = loop {
                if let Err(stop) = Box::pin(self.step(trigger)).await {
                    break stop;
                }
                match poll_fn(|cx| self.poll_trigger(cx)).await {
                    Ok(next) => trigger = next,
                    Err(stop) => break stop,
                }
            };
            end(Box::pin(self.finish(stop)).await?)
        }
    }

    fn start(&mut self, cx: &task::Context<'_>) -> Trigger {
        let state = &self.io.state;
        if let Some(mut deadlines) = state.deadlines_if_any() {
            deadlines.start();
        }
        state.note(LifeEvent::Reach(Phase::Open));
        state.collect_mail(cx.waker());
        Trigger::Start
    }

    async fn step(&mut self, trigger: Trigger) -> Result<(), Stop> {
        let outbound = self.stages.outbound();
        let mut handlers = Dispatcher::new(&self.io.state, &mut self.stages, &mut self.closure);
        let work = pin!(handlers.handle(trigger));
        match self.io.run_handlers(&*outbound, work).await {
            Ok(Ok(())) if self.io.state.life().is_open() => Ok(()),
            Ok(Ok(())) => Err(Stop::NotOpen),
            Ok(Err(error)) => Err(Stop::Untaken(error)),
            Err(timeout) => Err(Stop::Interrupted(timeout)),
        }
    }

    #[inline]
    fn poll_trigger(&mut self, cx: &mut task::Context<'_>) -> Poll<Result<Trigger, Stop>> {
        let io = &mut self.io;
        io.run_io(cx, &*self.stages.outbound());
        // Input comes before deadlines: a peer is not idle just because the handlers were slow.
        let is_paused = io.state.is_paused();
        if is_paused {
            io.read_ahead(cx);
        } else if io.state.life().is_open()
            && !io.state.input_waits.get()
            && let Poll::Ready(read) = io.poll_read(cx)
        {
            io.finish_read(read);
            io.state.input_waits.set(true);
        }
        let (state, has_budget) = (&io.state, !budget::has_refused());
        let trigger = if !state.life().is_open() {
            return Poll::Ready(Err(Stop::NotOpen));
        } else if state.input_waits.get() && !is_paused {
            Trigger::Input
        } else if has_budget && state.take_writer_idle() {
            // It came due while the handlers were busy with something other than a message.
            Trigger::Idle(Idle::Writer)
        } else if let Poll::Ready(due) = io.poll_deadline(cx, has_budget && !is_paused) {
            Trigger::Idle(due.map_err(Stop::Interrupted)?)
        } else if has_budget && state.has_due_event() {
            // Events come last, so that a flood of them holds back neither input nor deadlines.
            Trigger::Events
        } else {
            return Poll::Pending;
        };
        Poll::Ready(Ok(trigger))
    }

    /// Ends the output, and then either gives up the transport or returns it for the next protocol.
    async fn finish(mut self, stop: Stop) -> io::Result<Option<Peekable<T>>> {
        let state = self.io.state.clone();
        let was_replying = state.call.get() == HandlerCall::Replying;
        state.end_call();
        // A pipeline that has failed by itself has nothing left to wait for.
        if !(state.life().is_over() && matches!(stop, Stop::NotOpen)) {
            state.deadlines().begin_closing();
        }
        let mut result = match stop {
            Stop::Untaken(error) => Err(error),
            Stop::Interrupted(timeout) => self.report_timeout(timeout, was_replying).await,
            Stop::NotOpen if state.life().phase == Phase::Finishing => {
                state.note(LifeEvent::Reach(Phase::Ending));
                let event = StageEvent::End(ending(&state));
                self.raise_while_closing(event).await
            }
            Stop::NotOpen => Ok(()),
        };
        state.drop_events();
        while let Some(idle) = poll_fn(|cx| self.poll_closing(cx)).await {
            result = result.and(self.raise_while_closing(StageEvent::Idle(idle)).await);
        }
        let failure = state.take_failure();
        if state.life().phase == Phase::Switched && failure.is_none() {
            return result.and_then(|()| self.into_switched().map(Some));
        }

        self.linger().await;
        let close_timeout = state.close_timeout();
        state.info.limit_ending(state.closing_limit());
        drop(self.io.transport);
        let ended = state.info.ending().await;
        if let Some(failure) = failure.or(ended.err()).filter(|_| result.is_ok()) {
            // If the handlers time out, they count as not having taken the failure.
            let unreported = copy_of(&failure);
            let mut handlers = Dispatcher::new(&state, &mut self.stages, &mut self.closure);
            let offered = time::timeout(close_timeout, handlers.offer_always(failure)).await;
            result = offered.unwrap_or(Err(unreported));
        }
        result.map(|()| None)
    }

    /// Offers the handlers a timeout while they can still write a goodbye, and then closes.
    async fn report_timeout(&mut self, timeout: io::Error, was_replying: bool) -> io::Result<()> {
        let (unreported, outbound) = (copy_of(&timeout), self.stages.outbound());
        let mut handlers = Dispatcher::new(&self.io.state, &mut self.stages, &mut self.closure);
        // A reply that was cut stays unfinished, unless `on_error` closes the channel, which resets this.
        self.io.state.call.set(HandlerCall::Replying);
        let work = pin!(handlers.offer(timeout));
        let offered = self.io.run_handlers(&*outbound, work).await;
        (self.io.state).close_after_error(CloseReason::Idle, was_replying || offered.is_err());
        offered.unwrap_or(Err(unreported))
    }

    /// Raises `event`, behind any user events that are left. A timeout becomes the channel's failure.
    async fn raise_while_closing(&mut self, event: StageEvent) -> io::Result<()> {
        let outbound = self.stages.outbound();
        let mut handlers = Dispatcher::new(&self.io.state, &mut self.stages, &mut self.closure);
        let work = async {
            handlers.raise_events(usize::MAX).await?;
            handlers.raise(event).await
        };
        let handled = self.io.run_handlers(&*outbound, pin!(work)).await;
        self.io.state.end_call();
        handled.unwrap_or_else(|timeout| {
            self.io.state.fail_even_if_closed(timeout);
            Ok(())
        })
    }

    /// Waits for the replies that are under way, and sends them. Resolves to `None` when nothing
    /// more will go out, or earlier to an event for the handlers, whose heartbeats keep the peer
    /// waiting for a slow reply.
    fn poll_closing(&mut self, cx: &mut task::Context<'_>) -> Poll<Option<Idle>> {
        let io = &mut self.io;
        if !io.state.awaits_late_replies() {
            io.state.note(LifeEvent::Reach(Phase::Flushing));
        }
        io.run_io(cx, &*self.stages.outbound());
        if !io.state.life().is_over() {
            io.discard_input(cx);
            if let Poll::Ready(timeout) = io.poll_timeout(cx) {
                io.state.fail(timeout);
            }
        }
        let life = io.state.life();
        if life.is_over() {
            Poll::Ready(None)
        } else if life.takes_writes() && life.exit != Exit::Switch && io.state.take_writer_idle() {
            Poll::Ready(Some(Idle::Writer))
        } else {
            Poll::Pending
        }
    }

    /// Another crate's socket is reset if it is dropped with input unread, which destroys the last
    /// replies. So this discards input until the peer has ended or is silent. Our own sockets do that
    /// by themselves once they are dropped.
    async fn linger(&mut self) {
        let (info, life) = (&self.io.state.info, self.io.state.life());
        let is_safe = life.has_peer_ended
            || info.has_socket()
            || info.ends_in_reset()
            || info.attributes().get::<NeedsNoLinger>().is_some();
        if !is_safe && life.phase == Phase::Closed {
            let end = time::now() + MAX_LINGER;
            while time::now() < end {
                let read = poll_fn(|cx| self.io.poll_read(cx));
                let Ok(Ok(true)) = time::timeout(LINGER_SILENCE, read).await else {
                    break;
                };
            }
        }
    }

    fn into_switched(self) -> io::Result<Peekable<T>> {
        let state = &self.io.state;
        if state.kind() != TransportKind::Bytes {
            return Err(invalid("only a pipeline over a stream can switch protocol"));
        } else if !state.is_moving() && state.with_input(|input| input.decoder_holds_some()) {
            let problem = "cannot switch protocol: the decoder holds more bytes";
            return Err(invalid_data(problem));
        }
        let unread = state.with_input(|input| input.take_unread());
        Ok(Peekable::with_unread(self.io.transport, &unread))
    }
}

fn ending(state: &PipelineState) -> Ending {
    match state.info.close_reason() {
        _ if state.is_moving() => Ending::Move,
        _ if state.life().exit == Exit::Switch => Ending::Switch,
        Some(CloseReason::Shutdown) => Ending::Shutdown,
        Some(CloseReason::MaxAge) => Ending::MaxAge,
        _ if state.with_input(|input| input.is_at_eof()) => Ending::Eof,
        _ if state.with_input(|input| input.is_stuck()) => Ending::BadInput,
        _ => Ending::Shutdown,
    }
}
