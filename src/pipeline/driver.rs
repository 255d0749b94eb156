//! The task that runs a pipeline: wait for something to happen, have the handlers deal with it,
//! and in the end close.

use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::rc::Rc;
use std::task::{self, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use super::input::Input;
use super::outbox::{Outbox, Phase};
use super::stages::{Event, ToClosure};
use super::wind_down::WindDown;
use super::wire::Wire;
use super::{Context, Idle, Stages, Switched};
use crate::event_loop::budget;
use crate::net::linger::linger;

/// How many messages cost as much of the task's budget as one I/O operation.
const MESSAGES_PER_OPERATION: u32 = 8;

pub(super) struct Driver<T, S: Stages, F> {
    pub(super) wire: Wire<T>,
    pub(super) handlers: Handlers<S, F>,
}

pub(super) struct Handlers<S: Stages, F> {
    pub(super) input: Input,
    pub(super) chain: Chain<S>,
    pub(super) closure: F,
}

/// The stages. However the pipeline ends, dropping them closes the outbox and then tells them.
pub(super) struct Chain<S: Stages> {
    pub(super) stages: S,
    pub(super) outbox: Rc<Outbox>,
}

/// Why the handlers have something to do.
enum Cause {
    Start,
    Input,
    Idle(Idle),
    Timeout(io::Error),
    End,
}

impl<T, S, F> Driver<T, S, F>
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
            let mut cause = Cause::Start;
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
            .then(|| Switched::new(wire.transport, unread, info, wire.unacknowledged))
    }

    /// One step of the pipeline's life. Its future holds the handlers' futures, so the caller boxes
    /// it: an idle connection then pays for none of them.
    async fn step(&mut self, cause: Cause) -> ControlFlow<io::Result<()>> {
        let handled = match cause {
            Cause::Timeout(timeout) => Err(timeout),
            cause => self.wire.alongside(pin!(self.handlers.handle(cause))).await,
        };
        match handled {
            Ok(Ok(())) if self.wire.outbox.phase() == Phase::Open => Continue(()),
            Ok(result) => Break(Box::pin(self.finish(result)).await),
            Err(timeout) => Break(Box::pin(self.time_out(timeout)).await),
        }
    }

    #[inline]
    fn poll_cause(&mut self, cx: &mut task::Context<'_>) -> Poll<Cause> {
        let wire = &mut self.wire;
        wire.pump(cx);
        if wire.outbox.phase() > Phase::Open {
            return Poll::Ready(Cause::End);
        }
        // Input comes before alarms: a peer is not idle just because the handlers were slow.
        match self.handlers.input.poll_fill(cx, &mut wire.transport) {
            Poll::Ready(Ok(())) => {
                wire.timeouts
                    .iter_mut()
                    .for_each(|timeouts| timeouts.note_read());
                return Poll::Ready(Cause::Input);
            }
            Poll::Ready(Err(error)) => {
                wire.outbox.fail(error);
                return Poll::Ready(Cause::End);
            }
            Poll::Pending => {}
        }
        let alarm = wire.poll_alarm(cx, !budget::is_spent());
        wire.outbox.driver_waits(cx.waker());
        alarm.map(|alarm| alarm.map_or_else(Cause::Timeout, Cause::Idle))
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
        let Self { wire, handlers } = self;
        if result.is_err() {
            wire.outbox.close();
        }
        let mut wind_down = WindDown::new(wire);
        while let Some(idle) = poll_fn(|cx| wind_down.poll(cx, wire, &mut handlers.input)).await {
            match wire
                .alongside(pin!(handlers.chain.announce(Event::Idle(idle))))
                .await
            {
                Ok(Ok(())) => {}
                Ok(untaken) => {
                    result = untaken;
                    wire.outbox.close();
                }
                Err(timeout) => wire.outbox.fail(timeout),
            }
        }
        let failure = match wire.outbox.take_failure() {
            Some(failure) => Err(failure),
            None if wire.outbox.is_switching() || handlers.input.is_at_eof() => Ok(()),
            None => {
                handlers.input.take_unread();
                let timeout = wire.close_timeout();
                linger(&mut wire.transport, wire.unacknowledged, timeout).await
            }
        };
        match failure {
            Err(failure) if result.is_ok() => {
                handlers.chain.stages.notify(Event::Error(failure)).await
            }
            _ => result,
        }
    }
}

impl<S, F> Handlers<S, F>
where
    S: Stages,
    F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
{
    /// Returns an error that no handler has taken.
    async fn handle(&mut self, cause: Cause) -> io::Result<()> {
        let event = match cause {
            Cause::Input => return self.deliver_frames().await,
            Cause::Start => Event::Active,
            Cause::Idle(idle) => Event::Idle(idle),
            Cause::Timeout(_) | Cause::End => return Ok(()),
        };
        Box::pin(self.chain.announce(event)).await
    }

    async fn deliver_frames(&mut self) -> io::Result<()> {
        let Self {
            input,
            chain,
            closure,
        } = self;
        let mut tail = ToClosure {
            closure,
            ctx: Context::new(&chain.outbox, chain.stages.position()),
        };
        let mut delivered = 0u32;
        while chain.outbox.phase() == Phase::Open {
            let result = match input.next_frame(|bytes, at_eof| chain.stages.decode(bytes, at_eof))
            {
                Ok(Some(frame)) => chain.stages.deliver(frame, &mut tail).await,
                Ok(None) => break,
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                chain.offer(error).await?;
            }
            delivered = delivered.wrapping_add(1);
            if delivered.is_multiple_of(MESSAGES_PER_OPERATION) {
                poll_fn(|cx| budget::poll_spend(cx)).await;
            }
            // Input that never lets up must not hold back a heartbeat.
            if chain.outbox.take_writer_idle() && chain.outbox.phase() == Phase::Open {
                Box::pin(chain.announce(Event::Idle(Idle::Writer))).await?;
            }
        }
        if input.has_ended() {
            chain.outbox.enter(Phase::Draining);
        }
        Ok(())
    }
}

impl<S: Stages> Chain<S> {
    /// Tells the handlers of an event. Returns an error of theirs that none has taken.
    async fn announce(&mut self, event: Event) -> io::Result<()> {
        match self.stages.notify(event).await {
            Ok(()) => Ok(()),
            Err(error) => self.offer(error).await,
        }
    }

    /// Sends an error down the handlers.
    async fn offer(&mut self, error: io::Error) -> io::Result<()> {
        // A write has only repeated the channel's failure, which the handlers get at the end.
        if self
            .outbox
            .failure()
            .is_some_and(|failure| failure.kind() == error.kind())
        {
            return Ok(());
        }
        Box::pin(self.stages.notify(Event::Error(error))).await
    }
}

impl<S: Stages> Drop for Chain<S> {
    fn drop(&mut self) {
        self.outbox.abandon();
        self.stages.deactivate();
    }
}
