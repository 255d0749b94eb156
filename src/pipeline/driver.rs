//! The task that runs a pipeline: wait for something to happen, have the handlers deal with it,
//! and in the end close.

use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::task::{self, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use super::dispatch::{Handlers, Trigger};
use super::outbox::Phase;
use super::stages::{Event, StageEvent};
use super::wind_down::WindDown;
use super::writer::Writer;
use super::{Context, Ending, Stages, Switched};
use crate::event_loop::budget;
use crate::net::linger::linger;

pub(super) struct PipelineDriver<T, S: Stages, F> {
    pub(super) wire: Writer<T>,
    pub(super) handlers: Handlers<S, F>,
}

impl<T, S, F> PipelineDriver<T, S, F>
where
    T: AsyncRead + AsyncWrite + Unpin,
    S: Stages,
    F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
{
    /// `end` is given the transport if the protocol is to be switched, and makes the result.
    #[expect(
        clippy::manual_async_fn,
        reason = "an `async fn` would hold the driver twice"
    )]
    pub(super) fn run<R, E>(
        mut self,
        end: E,
    ) -> impl Future<Output = io::Result<R>> + use<T, S, F, R, E>
    where
        E: FnOnce(Option<Switched<T>>) -> io::Result<R>,
    {
        async move {
            let mut cause = Trigger::Start;
            loop {
                if let Break(result) = Box::pin(self.step(cause)).await {
                    break result?;
                }
                cause = poll_fn(|cx| self.poll_cause(cx)).await;
            }
            end(self.into_switched())
        }
    }

    fn into_switched(self) -> Option<Switched<T>> {
        let Self { wire, mut handlers } = self;
        let unread = handlers.input.take_unread().freeze();
        drop(handlers);
        let info = wire.outbox.info.clone();
        wire.outbox
            .is_switching()
            .then(|| Switched::new(wire.transport, unread, info, wire.gauge))
    }

    /// One step of the pipeline's life. Its future holds the handlers' futures, so the caller boxes
    /// it: an idle connection then pays for none of them.
    async fn step(&mut self, cause: Trigger) -> ControlFlow<io::Result<()>> {
        let handled = match cause {
            Trigger::Timeout(timeout) => Err(timeout),
            cause => self.wire.alongside(pin!(self.handlers.handle(cause))).await,
        };
        match handled {
            Ok(Ok(())) if self.wire.outbox.phase() == Phase::Open => Continue(()),
            Ok(result) => Break(Box::pin(self.finish(result)).await),
            Err(timeout) => Break(Box::pin(self.time_out(timeout)).await),
        }
    }

    #[inline]
    fn poll_cause(&mut self, cx: &mut task::Context<'_>) -> Poll<Trigger> {
        let wire = &mut self.wire;
        wire.pump(cx);
        if wire.outbox.phase() > Phase::Open {
            return Poll::Ready(Trigger::End);
        }
        // Input comes before alarms: a peer is not idle just because the handlers were slow.
        match self.handlers.input.poll_fill(cx, &mut wire.transport) {
            Poll::Ready(Ok(())) => {
                wire.timeouts
                    .iter_mut()
                    .for_each(|timeouts| timeouts.note_read());
                return Poll::Ready(Trigger::Input);
            }
            Poll::Ready(Err(error)) => {
                wire.outbox.fail(error);
                return Poll::Ready(Trigger::End);
            }
            Poll::Pending => {}
        }
        let alarm = wire.poll_alarm(cx, !budget::is_spent());
        wire.outbox.driver_waits(cx.waker());
        alarm.map(|alarm| alarm.map_or_else(Trigger::Timeout, Trigger::Idle))
    }

    /// The handlers hear of a timeout while they can still say goodbye.
    async fn time_out(&mut self, timeout: io::Error) -> io::Result<()> {
        let offered = self
            .wire
            .alongside(pin!(self.handlers.chain.offer(timeout)))
            .await;
        self.wire.outbox.close();
        self.finish(offered.flatten()).await
    }

    async fn finish(&mut self, mut result: io::Result<()>) -> io::Result<()> {
        let mut wind_down = WindDown::new(&self.wire);
        if result.is_err() {
            self.wire.outbox.close();
        } else if self.wire.outbox.phase() == Phase::Draining {
            let end = StageEvent::End(self.ending());
            result = self.cue_while_closing(end, &mut wind_down).await;
        }
        while let Some(idle) =
            poll_fn(|cx| wind_down.poll(cx, &mut self.wire, &mut self.handlers.input)).await
        {
            result = result.and(
                self.cue_while_closing(StageEvent::Idle(idle), &mut wind_down)
                    .await,
            );
        }
        let Self { wire, handlers } = self;
        let failure = match wire.outbox.take_failure() {
            Some(failure) => Err(failure),
            None if wire.outbox.is_switching() || handlers.input.is_at_eof() => Ok(()),
            None => {
                handlers.input.take_unread();
                let timeout = wire.close_timeout();
                linger(&mut wire.transport, wire.gauge, timeout).await
            }
        };
        match failure {
            Err(failure) if result.is_ok() => {
                handlers.chain.stages.notify(Event::Error(failure)).await
            }
            _ => result,
        }
    }

    fn ending(&self) -> Ending {
        let input = &self.handlers.input;
        if self.wire.outbox.is_switching() {
            Ending::Switch
        } else if input.is_at_eof() {
            Ending::Eof
        } else if input.has_ended() {
            Ending::BadInput
        } else {
            Ending::Shutdown
        }
    }

    /// Returns an error that no handler has taken. A timeout becomes the channel's failure.
    async fn cue_while_closing(
        &mut self,
        cue: StageEvent,
        wind_down: &mut WindDown,
    ) -> io::Result<()> {
        let Self { wire, handlers } = self;
        let Handlers {
            input,
            chain,
            closure,
        } = handlers;
        let handled = wind_down
            .alongside(pin!(chain.cue(cue, closure)), wire, input)
            .await;
        match handled {
            Ok(result) => result.inspect_err(|_| wire.outbox.close()),
            // The handler had closed the channel itself, which can then fail no more.
            Err(timeout) if wire.outbox.has_closed_well() => chain.offer(timeout).await,
            Err(timeout) => {
                wire.outbox.fail(timeout);
                Ok(())
            }
        }
    }
}
