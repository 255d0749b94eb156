//! The task that runs a pipeline: wait for something to happen, have the handlers deal with it,
//! and in the end close.

use std::future::poll_fn;
use std::io;
use std::ops::ControlFlow::{self, Break, Continue};
use std::pin::pin;
use std::task::{self, Poll};

use futures_io::{AsyncRead, AsyncWrite};

use super::context::Context;
use super::deadlines::{Deadlines, Idle};
use super::dispatch::{Handlers, Trigger};
use super::failure::copy_of;
use super::handler::Ending;
use super::life::{LifeEvent, Phase};
use super::outbox::Carries;
use super::stages::{Event, StageEvent, Stages};
use super::switched::Switched;
use super::transport::{Awaiting, PipelineIo};
use crate::event_loop::budget;
use crate::io_error::{invalid, invalid_data};
use crate::net::linger::linger;
use crate::time;

pub(super) struct PipelineDriver<T, S: Stages, F> {
    pub(super) io: PipelineIo<T>,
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
            let mut trigger = poll_fn(|cx| Poll::Ready(self.start(cx))).await;
            loop {
                if let Break(result) = Box::pin(self.step(trigger)).await {
                    break result?;
                }
                trigger = poll_fn(|cx| self.poll_trigger(cx)).await;
            }
            end(self.into_switched()?)
        }
    }

    fn start(&mut self, cx: &task::Context<'_>) -> Trigger {
        self.io.stamp(Deadlines::start);
        self.io.outbox.start();
        // What was written through a handle beforehand goes ahead of the handlers' greetings.
        self.io.outbox.collect_mail(cx.waker(), false);
        Trigger::Start
    }

    /// One step of the pipeline's life. Its future holds the handlers' futures, so the caller boxes
    /// it: an idle connection then pays for none of them.
    async fn step(&mut self, trigger: Trigger) -> ControlFlow<io::Result<()>> {
        let handled = match trigger {
            Trigger::Timeout(timeout) => Err(timeout),
            trigger => {
                let last = self.handlers.chain.stages.position();
                let work = pin!(self.handlers.handle(trigger));
                self.io.alongside(&last.stages, work).await
            }
        };
        match handled {
            Ok(Ok(())) if self.io.outbox.life().is_open() => Continue(()),
            Ok(result) => Break(Box::pin(self.finish(result)).await),
            Err(timeout) => Break(Box::pin(self.time_out(timeout)).await),
        }
    }

    #[inline]
    fn poll_trigger(&mut self, cx: &mut task::Context<'_>) -> Poll<Trigger> {
        self.pump(cx);
        if !self.io.outbox.life().is_open() {
            return Poll::Ready(Trigger::End);
        }
        if self.io.outbox.controls_if_any().is_some() {
            return self.poll_with_controls(cx);
        }
        self.poll_input(cx)
    }

    #[inline(always)]
    fn pump(&mut self, cx: &mut task::Context<'_>) {
        self.io.pump(cx, self.handlers.chain.stages.outbound());
    }

    #[inline(never)]
    fn poll_with_controls(&mut self, cx: &mut task::Context<'_>) -> Poll<Trigger> {
        let controls = self.io.outbox.controls();
        let trigger = if controls.is_paused() {
            self.poll_paused(cx)
        } else if controls.frames_wait.take() {
            Poll::Ready(Trigger::Input)
        } else {
            self.poll_input(cx)
        };
        // Events come last, so that a flood of them holds back neither input nor deadlines.
        let has_events = self.io.outbox.controls().has_due_event();
        match trigger {
            Poll::Pending if has_events && !budget::has_refused() => Poll::Ready(Trigger::Events),
            trigger => trigger,
        }
    }

    fn poll_paused(&mut self, cx: &mut task::Context<'_>) -> Poll<Trigger> {
        self.io.read_ahead(cx);
        if !self.io.outbox.life().is_open() {
            return Poll::Ready(Trigger::End);
        }
        if self.io.outbox.take_writer_idle() {
            return Poll::Ready(Trigger::Idle(Idle::Writer));
        }
        let expired = self.io.poll_deadline(cx, Awaiting::Other);
        expired.map(|expired| expired.map_or_else(Trigger::Timeout, Trigger::Idle))
    }

    #[inline(always)]
    fn poll_input(&mut self, cx: &mut task::Context<'_>) -> Poll<Trigger> {
        // Input comes before deadlines: a peer is not idle just because the handlers were slow.
        let filled = match self.take_read_ahead() {
            true => Poll::Ready(Ok(())),
            false => self.handlers.input.poll_fill(cx, &mut self.io.transport),
        };
        let awaiting = match filled {
            Poll::Ready(Ok(())) => {
                self.io.stamp(Deadlines::note_read);
                return Poll::Ready(Trigger::Input);
            }
            Poll::Ready(Err(error)) => {
                self.io.outbox.fail(error);
                return Poll::Ready(Trigger::End);
            }
            Poll::Pending if budget::has_refused() => Awaiting::Other,
            // A heartbeat came due while the handlers were busy with something other than a message.
            Poll::Pending if self.io.outbox.take_writer_idle() => {
                return Poll::Ready(Trigger::Idle(Idle::Writer));
            }
            Poll::Pending => Awaiting::Input,
        };
        let expired = self.io.poll_deadline(cx, awaiting);
        expired.map(|expired| expired.map_or_else(Trigger::Timeout, Trigger::Idle))
    }

    /// Moves what was read while the handlers were busy to their input. Returns whether there was any.
    #[inline(always)]
    fn take_read_ahead(&mut self) -> bool {
        let ahead = self.io.outbox.read_ahead();
        let ahead = ahead.filter(|ahead| !ahead.borrow().is_empty());
        ahead
            .map(|ahead| self.handlers.input.push(&ahead.take()))
            .is_some()
    }

    /// The handlers hear of a timeout while they can still say goodbye.
    async fn time_out(&mut self, timeout: io::Error) -> io::Result<()> {
        self.io.begin_closing();
        self.io.outbox.note(LifeEvent::InputEnded);
        self.handlers.chain.set_peer(None);
        let unheard = copy_of(&timeout);
        let last = self.handlers.chain.stages.position();
        let offered = (self.io)
            .alongside(&last.stages, pin!(self.handlers.chain.offer(timeout)))
            .await;
        self.io.outbox.note(LifeEvent::CloseAsked);
        self.finish(offered.unwrap_or(Err(unheard))).await
    }

    async fn finish(&mut self, mut result: io::Result<()>) -> io::Result<()> {
        self.io.begin_closing();
        if result.is_err() {
            self.io.outbox.note(LifeEvent::CloseAsked);
        } else if self.io.outbox.life().phase() == Phase::Finishing {
            self.io.outbox.end_events();
            result = self
                .raise_while_closing(StageEvent::End(self.ending()))
                .await;
        }
        if let Some(controls) = self.io.outbox.controls_if_any() {
            controls.drop_events();
        }
        while let Some(idle) = poll_fn(|cx| self.poll_closing(cx)).await {
            result = result.and(self.raise_while_closing(StageEvent::Idle(idle)).await);
        }

        let (life, io) = (self.io.outbox.life(), &mut self.io);
        // A part of a file must not pass for the whole.
        if (io.outbox.controls_if_any())
            .is_some_and(|it| it.resets.get() || !it.files.borrow().is_empty())
        {
            io.gauge.reset_on_drop(&io.transport);
        }
        let delivered = match io.outbox.take_failure() {
            Some(failure) => Err(failure),
            None if life.phase() == Phase::Switched || life.has_peer_ended() => Ok(()),
            None => {
                self.handlers.input.take_unread();
                let limits = io.linger_limits();
                linger(&mut io.transport, io.gauge, limits).await
            }
        };
        match delivered {
            Err(failure) if result.is_ok() => self.report_last(failure).await,
            _ => result,
        }
    }

    fn ending(&self) -> Ending {
        let input = &self.handlers.input;
        if self.io.outbox.life().is_switching() {
            Ending::Switch
        } else if input.is_at_eof() {
            Ending::Eof
        } else if input.has_ended() {
            Ending::BadInput
        } else if self.io.has_aged() {
            Ending::MaxAge
        } else {
            Ending::Shutdown
        }
    }

    /// Waits for the replies that are under way, and sends them. Resolves to `None` when nothing
    /// more will go out, or earlier to an event for the handlers, whose heartbeats keep the peer
    /// waiting for a slow reply.
    fn poll_closing(&mut self, cx: &mut task::Context<'_>) -> Poll<Option<Idle>> {
        self.io.outbox.note(LifeEvent::HandlersFree);
        self.pump(cx);
        let io = &mut self.io;
        if !io.outbox.life().is_over() {
            io.discard_input(cx);
            if let Poll::Ready(timeout) = io.poll_timeout(cx, Awaiting::Other) {
                io.outbox.fail(timeout);
            }
        }
        let life = io.outbox.life();
        if life.is_over() {
            Poll::Ready(None)
        } else if life.takes_writes() && !life.is_switching() && io.outbox.take_writer_idle() {
            Poll::Ready(Some(Idle::Writer))
        } else {
            Poll::Pending
        }
    }

    /// Raises `event`, behind any user events that are left. Returns an error that no handler has
    /// taken. A timeout becomes the channel's failure.
    async fn raise_while_closing(&mut self, event: StageEvent) -> io::Result<()> {
        let Handlers { chain, closure, .. } = &mut self.handlers;
        let last = chain.stages.position();
        let work = async {
            if chain.outbox.controls_if_any().is_some() {
                Box::pin(chain.raise_events(usize::MAX, closure)).await?;
            }
            Box::pin(chain.raise(event, closure)).await
        };
        let handled = self.io.alongside(&last.stages, pin!(work)).await;
        let outbox = &self.io.outbox;
        match handled {
            Ok(result) => result.inspect_err(|_| outbox.note(LifeEvent::CloseAsked)),
            // The handler had closed the channel itself, which can then fail no more.
            Err(timeout) if outbox.life().phase() == Phase::Lingering => {
                self.report_last(timeout).await
            }
            Err(timeout) => {
                outbox.fail(timeout);
                Ok(())
            }
        }
    }

    /// Offers an error after the connection has ended. Handlers that take too long have not taken it.
    async fn report_last(&mut self, error: io::Error) -> io::Result<()> {
        let unheard = copy_of(&error);
        let offered = self.handlers.chain.stages.notify(Event::Error(error));
        let offered = time::timeout(self.io.close_timeout(), offered).await;
        offered.unwrap_or(Err(unheard))
    }

    fn into_switched(mut self) -> io::Result<Option<Switched<T>>> {
        self.take_read_ahead();
        let Self { io, mut handlers } = self;
        let unread = handlers.input.take_unread().freeze();
        let held = handlers.chain.stages.undecoded_bytes();
        drop(handlers);
        if io.outbox.life().phase() != Phase::Switched {
            Ok(None)
        } else if io.outbox.carries != Carries::Bytes {
            Err(invalid("only a pipeline over a stream can switch protocol"))
        } else if held > 0 {
            let problem = format!("cannot switch protocol: the decoder holds {held} more bytes");
            Err(invalid_data(problem))
        } else {
            let info = io.outbox.info.clone();
            Ok(Some(Switched::new(io.transport, unread, info, io.gauge)))
        }
    }
}
