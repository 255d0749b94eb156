//! The side of a pipeline that calls its handlers, with frames, events and errors.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;

use super::context::Context;
use super::deadlines::Idle;
use super::failure::is_repetition;
use super::input::Input;
use super::life::LifeEvent;
use super::outbox::{Carries, Outbox};
use super::stages::{Event, StageEvent, Stages, ToClosure};
use crate::event_loop::budget;

/// How many messages cost as much of the task's budget as one I/O operation.
const MESSAGES_PER_OPERATION: u32 = 8;
/// After this many events in a row, input gets a turn.
const EVENTS_IN_A_ROW: usize = 1024;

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
pub(super) enum Trigger {
    Start,
    Input,
    Events,
    Idle(Idle),
    Timeout(io::Error),
    End,
}

impl<S, F> Handlers<S, F>
where
    S: Stages,
    F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
{
    /// Returns an error that no handler has taken.
    pub(super) async fn handle(&mut self, cause: Trigger) -> io::Result<()> {
        match cause {
            Trigger::Input => self.deliver_frames().await,
            cause => Box::pin(self.handle_rare(cause)).await,
        }
    }

    async fn handle_rare(&mut self, cause: Trigger) -> io::Result<()> {
        let Self { chain, closure, .. } = self;
        match cause {
            Trigger::Start => Box::pin(chain.activate()).await,
            Trigger::Events => chain.raise_events(EVENTS_IN_A_ROW, closure).await,
            Trigger::Idle(idle) => Box::pin(chain.raise(StageEvent::Idle(idle), closure)).await,
            Trigger::Input | Trigger::Timeout(_) | Trigger::End => Ok(()),
        }
    }

    async fn deliver_frames(&mut self) -> io::Result<()> {
        let Self {
            input,
            chain,
            closure,
        } = self;
        let mut tail = chain.tail(closure);
        let mut delivered = 0u32;
        while chain.outbox.life().is_open() {
            if let Some(controls) = chain.outbox.controls_if_any() {
                if controls.has_due_event() {
                    Box::pin(chain.raise_events(EVENTS_IN_A_ROW, tail.closure)).await?;
                }
                let (outbox, controls) = (&chain.outbox, chain.outbox.controls());
                if controls.is_paused() || !outbox.life().is_open() {
                    controls.frames_wait.set(true);
                    controls.peer.set(None);
                    return Ok(());
                }
            }
            let result = match chain.stages.next_frame(input) {
                Ok(Some(frame)) => chain.stages.deliver(frame, &mut tail).await,
                Ok(None) => break,
                Err(error) => Err(error),
            };
            if let Err(error) = result {
                Box::pin(chain.offer_and_go_on(error)).await?;
            }
            delivered = delivered.wrapping_add(1);
            if delivered.is_multiple_of(MESSAGES_PER_OPERATION) {
                poll_fn(|cx| budget::poll_spend(cx)).await;
            }
            // Input that never lets up must not hold back a heartbeat.
            if chain.outbox.writer_idle.get()
                && chain.outbox.life().is_open()
                && chain.outbox.take_writer_idle()
            {
                Box::pin(chain.raise(StageEvent::Idle(Idle::Writer), tail.closure)).await?;
            }
        }
        if input.is_at_eof() {
            chain.outbox.note(LifeEvent::PeerEnded);
        }
        if input.has_ended() {
            chain.outbox.note(LifeEvent::InputEnded);
        }
        Ok(())
    }
}

impl<S: Stages> Chain<S> {
    #[inline]
    fn tail<'a, F>(&self, closure: &'a mut F) -> ToClosure<'a, F, S::Reply> {
        let ctx = Context::new(&self.outbox, self.stages.position());
        ToClosure { closure, ctx }
    }

    /// This and `raise` return an error of the handlers' that none has taken.
    async fn activate(&mut self) -> io::Result<()> {
        match self.stages.notify(Event::Active).await {
            Ok(()) => Ok(()),
            Err(error) => self.offer(error).await,
        }
    }

    pub(super) async fn raise<F>(
        &mut self,
        mut event: StageEvent,
        closure: &mut F,
    ) -> io::Result<()>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        self.set_peer(match &event {
            StageEvent::User(event) => event.peer,
            StageEvent::Idle(_) | StageEvent::End(_) => None,
        });
        let mut tail = self.tail(closure);
        let result = match self.stages.raise(&mut event, &mut tail).await {
            Ok(()) => Ok(()),
            Err(error) => self.offer_and_go_on(error).await,
        };
        self.set_peer(None);
        result
    }

    /// Raises up to `most` of the events that are due.
    pub(super) async fn raise_events<F>(&mut self, most: usize, closure: &mut F) -> io::Result<()>
    where
        F: AsyncFnMut(S::Message, &Context<S::Reply>) -> io::Result<()>,
    {
        for _ in 0..most {
            let due = self.outbox.controls().events.borrow_mut().pop_due();
            let Some(event) = due.filter(|_| self.outbox.life().takes_writes()) else {
                break;
            };
            Box::pin(self.raise(StageEvent::User(event), closure)).await?;
            poll_fn(|cx| budget::poll_spend(cx)).await;
        }
        Ok(())
    }

    pub(super) fn set_peer(&self, peer: Option<SocketAddr>) {
        if let Some(controls) = self.outbox.controls_if_any() {
            controls.peer.set(peer);
        }
    }

    /// As `offer`, but a datagram socket outlives an error that no handler takes.
    async fn offer_and_go_on(&mut self, error: io::Error) -> io::Result<()> {
        match self.offer(error).await {
            Err(error) if self.outbox.carries == Carries::Datagrams => {
                let (info, peer) = (&self.outbox.info, self.outbox.controls().peer.get());
                log!(debug, ?peer, "{info} goes on after an error: {error}");
                Ok(())
            }
            result => result,
        }
    }

    /// Sends an error down the handlers.
    pub(super) async fn offer(&mut self, error: io::Error) -> io::Result<()> {
        // A write has only repeated the channel's failure, which the handlers get at the end.
        if is_repetition(&error, self.outbox.info.id()) {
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
