//! The state of one pipeline, which its contexts and its driver all point to.
//! Its methods for [writing](super::writing) and for [mail](super::mail) have files of their own.
//!
//! Each kind of waiter has a list of its own, so that nobody is woken who cannot go on.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::VecDeque;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;
use std::{io, mem, thread};

use super::deadlines::{DEFAULT_CLOSE_TIMEOUT, DeadlineKind, Deadlines};
use super::events::EventQueue;
use super::life::{Exit, Life, LifeEvent, Phase};
use super::queue::WriteQueue;
use crate::event_loop::Latch;
use crate::net::{ChannelInfo, CloseReason};
use crate::panic;
use crate::pipeline::handles::errors::{closed_error, repeat};
use crate::pipeline::handles::mailbox::{MailboxGroup, PauseRequest, WritePromise, send_result};
use crate::pipeline::handles::receiver::Backlog;
use crate::pipeline::input::Input;
use crate::sys::udp::Route;

/// With its `Rc`'s counts this takes 88 bytes. One more would have the allocator give every connection 16 more.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct PipelineState {
    pub(crate) info: ChannelInfo,
    input: Cell<Input>,
    /// Whether something has been read that the handlers have not been given yet.
    pub(crate) input_waits: Cell<bool>,
    pub(crate) queue: RefCell<WriteQueue>,
    pub(crate) call: Cell<HandlerCall>,
    life: Cell<Life>,
    /// False from passing the high watermark until reaching the low one.
    pub(super) is_writable: Cell<bool>,
    pub(super) outbound: Cell<OutboundState>,
    deadlines: OnceCell<Box<RefCell<Deadlines>>>,
    pub(super) extras: OnceCell<Box<StateExtras>>,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum TransportKind {
    #[default]
    Bytes,
    Messages,
    Datagrams,
}

/// How far the handlers are with the message or event in hand.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum HandlerCall {
    None,
    Begun,
    /// They have written something during this call, which may be only part of a reply.
    Replying,
}

/// The state of the outbound stages and the encoder.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum OutboundState {
    Flushed,
    /// They have been written to since, and may hold something back.
    Written,
    Closed,
}

/// The state that is allocated on first use. A pipeline that only answers its messages never needs it.
#[derive(Default)]
pub(crate) struct StateExtras {
    pub(crate) kind: Cell<TransportKind>,
    /// Where a datagram pipeline writes to now: as a rule, back to the sender of the message in hand.
    route: OnceCell<Box<Cell<Option<Route>>>>,
    /// How many clones of contexts there are, each of which may still reply.
    pub(crate) clones: Cell<usize>,
    /// The newest request to pause or to resume reading.
    pub(crate) pause: Cell<PauseRequest>,
    events: OnceCell<Box<RefCell<EventQueue>>>,
    /// For those who await `Context::closing`.
    closing: OnceCell<Arc<Latch>>,
    failure: RefCell<Option<io::Error>>,

    driver: Cell<Option<Waker>>,
    /// Whether the driver must be woken to notice a change. While it is being polled it need not.
    is_driver_waiting: Cell<bool>,

    /// For the writers that wait for the low watermark.
    pub(super) resumed: Cell<Option<Arc<Latch>>>,
    /// The weight of the mail that was queued while those writers waited, because only the encoder could weigh it.
    /// They do not wait for that part of the queue to go out.
    pub(super) overtaking_weight: Cell<usize>,
    /// The weight that the transport has taken.
    pub(super) sent: Cell<u64>,
    /// Those who wait for a flush, each with the value of `sent` that it waits for. Ascending.
    pub(super) flushes: RefCell<VecDeque<(u64, WritePromise)>>,

    pub(super) mailboxes: RefCell<Vec<Rc<dyn AnyMailbox>>>,
    pub(super) mailbox_group: OnceCell<Arc<MailboxGroup>>,
    /// How many of the group's posted writes have been taken out.
    pub(super) mail_taken: Cell<u64>,
    /// Whether the mailboxes were last told of a backlog. It spares most polls their locks.
    pub(super) had_backlog: Cell<bool>,
}

/// A mailbox as the driver sees it, whatever the type of its messages.
pub(super) trait AnyMailbox: Any {
    /// Does all that handles have asked for but their writes. What they ask later wakes `driver`.
    /// With nothing else to do, it may also move its oldest write, if it `is_alone`.
    fn carry_out_requests(&self, state: &PipelineState, driver: &Waker, is_alone: bool);
    /// The number of its oldest write.
    fn oldest(&self) -> Option<u64>;
    /// Moves its oldest write to the write queue, if that has room or this is `forced`.
    fn write_next(&self, state: &PipelineState, forced: bool) -> bool;
    fn set_backlog(&self, backlog: Option<Backlog>);
    /// Catches up with the pipeline's life.
    fn update_phase(&self, state: &PipelineState);
}

/// The pipeline's own reference to its state. Dropping it ends the pipeline, run or not.
pub(crate) struct StateOwner(Rc<PipelineState>);

impl StateOwner {
    pub(crate) fn new(info: ChannelInfo) -> Self {
        Self(Rc::new(PipelineState {
            info,
            input: Cell::default(),
            input_waits: Cell::new(false),
            queue: RefCell::default(),
            call: Cell::new(HandlerCall::None),
            life: Cell::new(Life::NEW),
            is_writable: Cell::new(true),
            outbound: Cell::new(OutboundState::Flushed),
            deadlines: OnceCell::new(),
            extras: OnceCell::new(),
        }))
    }
}

impl Deref for StateOwner {
    type Target = Rc<PipelineState>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

/// Contexts may live on, and must keep neither the pipeline's task nor its stages and buffers.
impl Drop for StateOwner {
    fn drop(&mut self) {
        self.drop_events();
        if !self.life().is_over() {
            let is_in_hand = self.call.get() != HandlerCall::None || self.awaits_late_replies();
            if thread::panicking() {
                self.abandon(CloseReason::Panicked);
            } else if is_in_hand || !self.is_at_rest() || self.has_mail() {
                self.abandon(CloseReason::Cut);
            }
            let problem = format!("the pipeline of {} was dropped", self.info);
            let error = io::Error::new(io::ErrorKind::BrokenPipe, problem);
            self.end_with(Phase::Failed, error);
        }
        self.clear_queue();
        self.input.take();
        if let Some(deadlines) = self.deadlines.get() {
            deadlines.replace(Deadlines::new());
        }
        if let Some(extras) = self.extras.get() {
            drop((extras.driver.take(), extras.mailboxes.take()));
        }
    }
}

/// Access to the parts of the state, most of which are made on first use.
impl PipelineState {
    /// Lends `work` the input. It is in a `Cell`, since a `RefCell` would take one more word.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(crate) fn with_input<R>(&self, work: impl FnOnce(&mut Input) -> R) -> R {
        let mut input = self.input.take();
        let result = work(&mut input);
        // What comes out is the empty default, so this spares the code that would drop it.
        mem::forget(self.input.replace(input));
        result
    }

    pub(crate) fn extras(&self) -> &StateExtras {
        self.extras.get_or_init(Box::default)
    }

    #[inline]
    pub(crate) fn extras_if_any(&self) -> Option<&StateExtras> {
        self.extras.get().map(|extras| &**extras)
    }

    #[inline]
    pub(crate) fn kind(&self) -> TransportKind {
        (self.extras.get()).map_or(TransportKind::Bytes, |it| it.kind.get())
    }

    #[inline]
    pub(crate) fn route(&self) -> Option<Route> {
        self.extras.get()?.route.get()?.get()
    }

    #[inline]
    pub(crate) fn set_route(&self, route: Option<Route>) {
        if route.is_some() || self.route().is_some() {
            self.extras().route.get_or_init(Box::default).set(route);
        }
    }

    pub(crate) fn deadlines(&self) -> RefMut<'_, Deadlines> {
        let new = || Box::new(RefCell::new(Deadlines::new()));
        self.deadlines.get_or_init(new).borrow_mut()
    }

    #[inline]
    pub(crate) fn deadlines_if_any(&self) -> Option<RefMut<'_, Deadlines>> {
        self.deadlines.get().map(|it| it.borrow_mut())
    }

    pub(crate) fn close_timeout(&self) -> Duration {
        (self.deadlines_if_any()).map_or(DEFAULT_CLOSE_TIMEOUT, |it| it.close_timeout)
    }

    /// How long nothing may move while the pipeline is closing.
    pub(crate) fn closing_limit(&self) -> Duration {
        let idle_timeout =
            (self.deadlines_if_any()).and_then(|it| it.period(DeadlineKind::IdleTimeout));
        (self.close_timeout()).min(idle_timeout.unwrap_or(Duration::MAX))
    }

    #[inline]
    pub(crate) fn note_read(&self) {
        if let Some(mut deadlines) = self.deadlines_if_any() {
            deadlines.note_read();
        }
    }

    /// Whether the handlers are owed an `Idle::Writer` event. They are not if they have written since.
    #[inline]
    pub(crate) fn take_writer_idle(&self) -> bool {
        let is_owed = |mut it: RefMut<'_, Deadlines>| mem::take(&mut it.owes_writer_idle);
        self.deadlines_if_any().is_some_and(is_owed) && self.life().is_flushed
    }

    pub(crate) fn events(&self) -> RefMut<'_, EventQueue> {
        self.extras().events.get_or_init(Box::default).borrow_mut()
    }

    #[inline]
    pub(crate) fn events_if_any(&self) -> Option<RefMut<'_, EventQueue>> {
        self.extras.get()?.events.get().map(|it| it.borrow_mut())
    }

    #[inline]
    pub(crate) fn has_due_event(&self) -> bool {
        self.events_if_any().is_some_and(|it| it.has_due())
    }

    /// Drops the events and timers that wait. One that holds a context would keep the channel open.
    pub(crate) fn drop_events(&self) {
        let events = self.events_if_any().map(|mut it| mem::take(&mut *it));
        events.into_iter().for_each(EventQueue::discard);
    }

    #[inline]
    pub(crate) fn is_paused(&self) -> bool {
        self.extras.get().is_some_and(|it| it.pause.get().pauses)
    }

    pub(crate) fn awaits_late_replies(&self) -> bool {
        self.extras.get().is_some_and(|it| it.clones.get() > 0)
    }

    #[inline]
    pub(crate) fn note_driver_runs(&self) {
        (self.extras.get()).inspect(|it| it.is_driver_waiting.set(false));
    }

    /// Keeps the driver's waker. With no extras there is no clone of a context, so nobody could need it.
    #[inline]
    pub(crate) fn note_driver_waits(&self, waker: &Waker) {
        if let Some(extras) = self.extras.get() {
            let known = extras.driver.take().filter(|it| it.will_wake(waker));
            extras.driver.set(known.or_else(|| Some(waker.clone())));
            extras.is_driver_waiting.set(true);
        }
    }

    #[inline]
    pub(crate) fn wake_driver(&self) {
        if let Some(extras) = self.extras.get()
            && extras.is_driver_waiting.take()
        {
            extras.driver.take().into_iter().for_each(panic::wake);
        }
    }
}

/// The pipeline's life, and the ways in which it ends.
impl PipelineState {
    #[inline]
    pub(crate) fn life(&self) -> Life {
        self.life.get()
    }

    /// The one way in which the life changes. Whoever the change concerns is woken.
    #[inline]
    pub(crate) fn note(&self, event: LifeEvent) {
        let before = self.life.replace(self.life().after(event));
        if self.life().phase != before.phase || event == LifeEvent::PeerEnded {
            self.wake_waiters();
        }
    }

    fn wake_waiters(&self) {
        let (life, Some(extras)) = (self.life(), self.extras.get()) else {
            return;
        };
        self.wake_driver();
        self.update_mailboxes();
        if !life.is_open() || life.has_peer_ended {
            self.resolve_closing();
        }
        if !life.takes_writes() {
            extras.resumed.take().inspect(|latch| _ = latch.set());
        }
        if life.is_over() {
            for (_, promise) in extras.flushes.take() {
                send_result(promise, Err(self.closed_error()));
            }
        }
    }

    #[inline]
    pub(crate) fn end_call(&self) {
        self.call.set(HandlerCall::None);
        self.set_route(None);
    }

    /// Handles no more input, for this reason.
    pub(crate) fn end_input(&self, reason: CloseReason) {
        if self.life().is_open() {
            self.info.note_closing(reason);
            self.note(LifeEvent::Reach(Phase::Finishing));
        }
    }

    pub(crate) fn is_moving(&self) -> bool {
        self.life().exit == Exit::Switch && self.info.close_reason() == Some(CloseReason::Moved)
    }

    /// Takes no more writes, sends what is queued, and ends in good order.
    pub(crate) fn close(&self) {
        if !self.life().is_over() {
            self.info.note_closing(CloseReason::Finished);
            self.note(LifeEvent::CloseAsked);
        }
    }

    /// As `close`, but a reset takes the place of the trailers and the EOF if a reply is unfinished.
    /// That is so if the handlers `were_replying` when the error came and have not closed the channel
    /// themselves since, or if a clone of a context has yet to reply.
    pub(crate) fn close_after_error(&self, reason: CloseReason, were_replying: bool) {
        let in_mid_reply = were_replying && self.call.get() == HandlerCall::Replying;
        self.end_call();
        if self.life().is_over() {
            return;
        }
        self.drop_events();
        self.info.note_closing(reason);
        let is_cut = in_mid_reply || self.life().takes_writes() && self.awaits_late_replies();
        self.note(match is_cut && self.kind() != TransportKind::Datagrams {
            true => LifeEvent::ResetAsked,
            false => LifeEvent::CloseAsked,
        });
    }

    /// Ends the connection with a reset, once it has delivered what it still holds.
    pub(crate) fn cut_short(&self) {
        let reason = self.info.close_reason();
        self.info.cut_short(reason.unwrap_or(CloseReason::Failed));
    }

    /// Like `fail`, but if the output has ended in good order already, the error is only reported.
    pub(crate) fn fail_even_if_closed(&self, error: io::Error) {
        match self.life().phase {
            Phase::Closed | Phase::Switched => _ = self.extras().failure.replace(Some(error)),
            _ => self.fail(error),
        }
    }

    /// Ends the connection with a reset, and lets the handlers finish their call. If none of the
    /// pipeline's own output is lost, what the connection still holds is delivered first.
    pub(crate) fn fail(&self, error: io::Error) {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        if self.life().is_over() {
            return;
        }
        if self.info.close_reason() == Some(CloseReason::Stalled) {
            // A stalled peer must not be held for as long as a handler happens to wait.
            return self.abort_for(CloseReason::Stalled, error);
        } else if matches!(error.kind(), ConnectionReset | BrokenPipe) {
            self.abandon(CloseReason::PeerReset);
        } else if self.life().is_flushed && self.kind() != TransportKind::Datagrams {
            self.info.cut_short(CloseReason::Failed);
        } else {
            self.abandon(CloseReason::Failed);
        }
        self.end_with(Phase::Failed, error);
    }

    /// Ends the connection with a reset at once, and has the handlers' call dropped.
    pub(crate) fn abort_for(&self, reason: CloseReason, error: io::Error) {
        if !self.life().is_over() {
            self.abandon(reason);
            self.end_with(Phase::Aborted, error);
        }
    }

    pub(crate) fn abort(&self) {
        let problem = format!("{} was aborted", self.info);
        let error = io::Error::new(io::ErrorKind::ConnectionAborted, problem);
        self.abort_for(CloseReason::Aborted, error);
    }

    fn abandon(&self, reason: CloseReason) {
        match self.kind() {
            // A datagram socket is no connection, and has nothing to reset.
            TransportKind::Datagrams => self.info.note_closing(reason),
            _ => self.info.abandon(reason),
        }
    }

    fn end_with(&self, phase: Phase, error: io::Error) {
        self.extras().failure.replace(Some(error));
        if self.outbound.get() == OutboundState::Written {
            // What the stages hold is lost, so no later flush may succeed.
            self.note(LifeEvent::Queued);
        }
        self.note(LifeEvent::Reach(phase));
        self.clear_queue();
    }

    fn clear_queue(&self) {
        // An outbound stage that aborts does so while the queue is lent to it.
        if let Ok(mut queue) = self.queue.try_borrow_mut() {
            queue.truncate(0);
            queue.return_buffer();
        }
    }

    /// A repetition of the error that ended the connection, if one did.
    pub(super) fn failure(&self) -> Option<io::Error> {
        let failure = self.extras.get()?.failure.borrow();
        Some(repeat(failure.as_ref()?, self.info.id()))
    }

    /// Takes the error that ended the connection. Later writers still get a repetition.
    pub(crate) fn take_failure(&self) -> Option<io::Error> {
        let repetition = self.failure()?;
        self.extras().failure.replace(Some(repetition))
    }

    #[cold]
    pub(crate) fn closed_error(&self) -> io::Error {
        self.failure().unwrap_or_else(|| closed_error(&self.info))
    }

    pub(crate) async fn closing(&self) {
        if self.life().is_open() && !self.life().has_peer_ended {
            let closing = self.extras().closing.get_or_init(Arc::default).wait();
            // The driver must now look out for the peer's end, even while the handlers are busy.
            self.wake_driver();
            closing.await;
        }
    }

    pub(crate) fn is_closing_awaited(&self) -> bool {
        (self.extras.get()).is_some_and(|it| it.closing.get().is_some())
    }

    pub(crate) fn resolve_closing(&self) {
        self.extras().closing.get().inspect(|latch| _ = latch.set());
    }
}
