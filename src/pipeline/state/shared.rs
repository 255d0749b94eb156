//! The state of one pipeline, which its contexts and its driver all point to.
//!
//! Each kind of waiter has a list of its own, so that nobody is woken who cannot go on.

use std::any::Any;
use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::collections::VecDeque;
use std::net::SocketAddr;
use std::ops::Deref;
use std::panic::resume_unwind;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Waker;
use std::{io, mem, thread};

use super::deadlines::Deadlines;
use super::events::EventQueue;
use super::life::{Life, LifeEvent, Phase};
use super::queue::{Boundary, Put, PutBoundary, WriteQueue};
use crate::event_loop::Latch;
use crate::io_error::invalid;
use crate::net::{ChannelInfo, CloseReason, FileSender};
use crate::panic;
use crate::pipeline::handles::errors::{closed_error, copy_of, repeat};
use crate::pipeline::handles::mailbox::{
    Backlog, MailboxGroup, PauseRequest, Receipt, send_result,
};
use crate::pipeline::input::Input;

/// With its reference counts it is 152 bytes, and one more byte would cost every connection 16.
#[expect(missing_debug_implementations, reason = "users cannot name it")]
pub struct PipelineState {
    pub(crate) info: ChannelInfo,
    pub(crate) input: RefCell<Input>,
    /// Whether something has been read that the handlers have not been given yet.
    pub(crate) input_waits: Cell<bool>,
    pub(crate) queue: RefCell<WriteQueue>,
    pub(crate) call: Cell<HandlerCall>,
    life: Cell<Life>,
    /// False from passing the high watermark until reaching the low one.
    is_writable: Cell<bool>,
    outbound: Cell<OutboundState>,
    deadlines: OnceCell<Box<RefCell<Deadlines>>>,
    extras: OnceCell<Box<StateExtras>>,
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
    /// They have written part of a reply, for all that is known.
    Replying,
}

/// The state of the outbound stages and the encoder.
#[derive(Clone, Copy, PartialEq)]
enum OutboundState {
    Flushed,
    /// They have been written to since, and may hold something back.
    Written,
    Closed,
}

/// What a pipeline that only answers its messages never needs.
#[derive(Default)]
pub(crate) struct StateExtras {
    pub(crate) kind: Cell<TransportKind>,
    /// Whom a datagram pipeline writes to now: as a rule, the sender of the message in hand.
    pub(crate) peer: Cell<Option<SocketAddr>>,
    /// How many clones of contexts there are, each of which may still reply.
    pub(crate) clones: Cell<usize>,
    /// The newest pause or resume that has arrived.
    pub(crate) pause: Cell<PauseRequest>,
    events: OnceCell<Box<RefCell<EventQueue>>>,
    /// For those who await `Context::closing`.
    closing: OnceCell<Arc<Latch>>,
    failure: RefCell<Option<io::Error>>,

    driver: Cell<Option<Waker>>,
    /// Whether the driver must be woken to notice a change. While it is being polled it need not.
    is_driver_waiting: Cell<bool>,

    /// For the writers that wait for the low watermark.
    resumed: Cell<Option<Arc<Latch>>>,
    /// How much mail has passed those writers, to be weighed by the encoder. They do not wait for it.
    pub(super) passed_writers: Cell<usize>,
    /// The weight that the transport has taken.
    sent: Cell<u64>,
    /// Those who wait for a flush, each with the value of `sent` that it waits for. Ascending.
    flushes: RefCell<VecDeque<(u64, Receipt)>>,

    pub(super) mailboxes: RefCell<Vec<Rc<dyn AnyMailbox>>>,
    pub(super) mailbox_group: OnceCell<Arc<MailboxGroup>>,
    /// How many of the group's posted writes have been taken out.
    mail_taken: Cell<u64>,
    /// Whether the mailboxes were last told of a backlog. It spares most polls their locks.
    had_backlog: Cell<bool>,
}

/// A mailbox as the driver sees it, whatever the type of its messages.
pub(super) trait AnyMailbox: Any {
    /// Does all that handles have asked for but their writes. What they ask later wakes `driver`.
    fn carry_out_requests(&self, state: &PipelineState, driver: &Waker);
    /// The number of its oldest write.
    fn oldest(&self) -> Option<u64>;
    /// Moves its oldest write to the write queue, if that has room or this is `forced`.
    fn write_next(&self, state: &PipelineState, forced: bool) -> bool;
    fn set_backlog(&self, backlog: Option<Backlog>);
    /// Catches up with the pipeline's life.
    fn follow(&self, state: &PipelineState);
}

/// The pipeline's own reference to its state. Dropping it ends the pipeline, run or not.
pub(crate) struct StateOwner(Rc<PipelineState>);

impl StateOwner {
    pub(crate) fn new(info: ChannelInfo) -> Self {
        Self(Rc::new(PipelineState {
            info,
            input: RefCell::new(Input::new()),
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
        self.input.replace(Input::new());
        if let Some(deadlines) = self.deadlines.get() {
            deadlines.replace(Deadlines::new());
        }
        if let Some(extras) = self.extras.get() {
            drop((extras.driver.take(), extras.mailboxes.take()));
        }
    }
}

/// The parts that are made on first use.
impl PipelineState {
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

    pub(crate) fn deadlines(&self) -> RefMut<'_, Deadlines> {
        let new = || Box::new(RefCell::new(Deadlines::new()));
        self.deadlines.get_or_init(new).borrow_mut()
    }

    #[inline]
    pub(crate) fn deadlines_if_any(&self) -> Option<RefMut<'_, Deadlines>> {
        self.deadlines.get().map(|it| it.borrow_mut())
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

    /// An event may hold a context, and so keep the channel open.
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

    /// Only a clone of a context acts while the driver waits, and making one makes the extras.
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
    #[inline(always)]
    pub(crate) fn note(&self, event: LifeEvent) {
        let before = self.life.replace(self.life().after(event));
        if self.life().phase != before.phase || event == LifeEvent::PeerEnded {
            self.announce();
        }
    }

    fn announce(&self) {
        let (life, Some(extras)) = (self.life(), self.extras.get()) else {
            return;
        };
        self.wake_driver();
        self.tell_mailboxes();
        if !life.is_open() || life.has_peer_ended {
            self.resolve_closing();
        }
        if !life.takes_writes() {
            extras.resumed.take().inspect(|latch| _ = latch.set());
        }
        if life.is_over() {
            for (_, receipt) in extras.flushes.take() {
                send_result(receipt, Err(self.closed_error()));
            }
        }
    }

    #[inline]
    pub(crate) fn end_call(&self) {
        self.call.set(HandlerCall::None);
        self.extras.get().inspect(|it| it.peer.set(None));
    }

    /// Handles no more input, for this reason.
    pub(crate) fn end_input(&self, reason: CloseReason) {
        if self.life().is_open() {
            self.info.note_closing(reason);
            self.note(LifeEvent::Reach(Phase::Finishing));
        }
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

    /// Has a reset follow what the connection still has to deliver.
    pub(crate) fn cut_short(&self) {
        let reason = self.info.close_reason();
        self.info.cut_short(reason.unwrap_or(CloseReason::Failed));
    }

    /// As `fail`. If the output has ended in good order already, the error is only reported.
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
    fn failure(&self) -> Option<io::Error> {
        let failure = self.extras.get()?.failure.borrow();
        Some(repeat(failure.as_ref()?, self.info.id()))
    }

    /// The error itself. Later writers still get a repetition.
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

/// Writing.
impl PipelineState {
    #[inline]
    pub(crate) fn is_writable(&self) -> bool {
        self.is_writable.get()
    }

    /// Whether all that was written has gone out, and more may come.
    #[inline]
    pub(crate) fn is_at_rest(&self) -> bool {
        let life = self.life();
        life.is_flushed && life.takes_writes() && self.outbound.get() == OutboundState::Flushed
    }

    /// Passes a message through `stages` into the queue: all of it, or on an error none.
    #[inline]
    pub(crate) fn put<M>(
        &self,
        stages: &dyn Put<M>,
        message: M,
        peer: Option<SocketAddr>,
    ) -> io::Result<()> {
        if peer.is_some() || self.kind() == TransportKind::Datagrams {
            return self.put_datagram(stages, message, peer);
        }
        self.outbound.set(OutboundState::Written);
        self.append(|queue| stages.put(message, &self.info, queue))
    }

    /// No stage may keep any of a datagram for a write to another peer, not even after a panic.
    #[inline(never)]
    fn put_datagram<M>(
        &self,
        stages: &dyn Put<M>,
        message: M,
        peer: Option<SocketAddr>,
    ) -> io::Result<()> {
        if self.kind() != TransportKind::Datagrams {
            return Err(invalid(
                "only a datagram pipeline can write `to` an address",
            ));
        }
        self.append(|queue| {
            queue.extras().target = peer;
            let put = panic::catch(|| stages.put(message, &self.info, queue));
            let flushed = stages.put_boundary(Boundary::Flush, &self.info, queue);
            put.unwrap_or_else(|panic| resume_unwind(panic))
                .and(flushed)
        })
    }

    /// Gives a file its place in the queue, behind what `stages` hold.
    pub(crate) fn put_file(&self, stages: &dyn PutBoundary, file: FileSender) -> io::Result<()> {
        self.put_boundary(stages, Boundary::Flush);
        if !self.life().takes_writes() {
            return Err(self.closed_error());
        }
        self.append(|queue| {
            queue.push_file(file);
            Ok(())
        })
    }

    /// Has the `stages` from the end of the pipeline, which are all there are, pass on what they hold.
    #[inline]
    pub(crate) fn flush_stages(&self, stages: &dyn PutBoundary) {
        if self.outbound.get() == OutboundState::Written {
            self.put_boundary(stages, Boundary::Flush);
            self.outbound.set(OutboundState::Flushed);
        }
    }

    /// Has them write their last, unless they have. Datagrams have no last, nor a peer for it.
    pub(crate) fn close_stages(&self, stages: &dyn PutBoundary) {
        if self.outbound.replace(OutboundState::Closed) != OutboundState::Closed
            && self.kind() != TransportKind::Datagrams
        {
            self.put_boundary(stages, Boundary::Close);
        }
    }

    /// An error here has no writer to go to, and output is lost, so it ends the connection.
    #[inline]
    fn put_boundary(&self, stages: &dyn PutBoundary, at: Boundary) {
        let is_needed = at == Boundary::Close || self.outbound.get() == OutboundState::Written;
        if is_needed
            && !self.life().is_over()
            && let Err(error) = self.append(|queue| stages.put_boundary(at, &self.info, queue))
        {
            self.note(LifeEvent::Queued);
            self.fail(error);
        }
    }

    /// Has `write` add to the queue: all that it wants to, or on an error or a panic nothing.
    #[inline(always)]
    fn append(&self, write: impl FnOnce(&mut WriteQueue) -> io::Result<()>) -> io::Result<()> {
        /// A panic may end only the writer's task, while the channel goes on.
        struct Undo<'a>(&'a mut WriteQueue, usize);

        impl Drop for Undo<'_> {
            fn drop(&mut self) {
                self.0.truncate(self.1);
            }
        }

        let Ok(mut queue) = self.queue.try_borrow_mut() else {
            let problem = "an outbound stage cannot write through a context: use its `Emitter`";
            return Err(io::Error::other(problem));
        };
        // Even if nothing is added, a stage may now hold something for the driver to flush.
        self.wake_driver();
        let before = queue.weight();
        let undo = Undo(&mut queue, before);
        write(undo.0)?;
        mem::forget(undo);
        let weight = queue.weight();
        if weight > before {
            self.note(LifeEvent::Queued);
            (self.is_writable).update(|it| it && weight <= queue.watermarks().1);
        }
        Ok(())
    }

    /// Waits until the queue has been down to the low watermark, even if it is full again by then.
    /// Otherwise whichever writer is woken first could keep the others out for ever.
    pub(crate) async fn resumption(&self) {
        if self.life().takes_writes() {
            let latch = self.extras().resumed.take().unwrap_or_default();
            self.extras().resumed.set(Some(latch.clone()));
            latch.wait().await;
        }
    }

    /// The transport has taken `weight` off the queue. Returns whether that lets writers go on.
    #[inline]
    pub(crate) fn note_sent(&self, weight: usize) -> bool {
        let extras = self.extras.get();
        extras.inspect(|it| it.sent.update(|sent| sent + weight as u64));
        if self.is_writable() {
            return false;
        }
        let queue = self.queue.borrow();
        let excess = queue.weight().saturating_sub(queue.watermarks().0);
        self.is_writable.set(excess == 0);
        let Some(extras) = extras.filter(|it| excess <= it.passed_writers.get()) else {
            return false;
        };
        extras.passed_writers.set(0);
        extras.resumed.take().inspect(|latch| _ = latch.set());
        true
    }

    /// Answers `receipt` when what `stages` hold and what is queued now have gone out, whatever is
    /// queued behind that.
    pub(crate) fn flush(&self, stages: &dyn PutBoundary, receipt: Receipt) {
        self.put_boundary(stages, Boundary::Flush);
        if self.life().is_flushed {
            return send_result(receipt, Ok(()));
        } else if self.life().is_over() {
            return send_result(receipt, Err(self.closed_error()));
        }
        let mark = self.extras().sent.get() + self.queue.borrow().weight() as u64;
        let mut flushes = self.extras().flushes.borrow_mut();
        if flushes.len() == flushes.capacity() {
            // Waits that time out must not pile up behind a stalled peer. The room that is made
            // keeps this sweep rare.
            flushes.retain(|(_, receipt)| !receipt.is_canceled());
            let left = flushes.len();
            flushes.reserve(left);
        }
        flushes.push_back((mark, receipt));
    }

    /// Whether somebody waits only for the transport to be flushed.
    #[inline]
    pub(crate) fn is_flush_due(&self) -> bool {
        self.extras.get().is_some_and(|it| {
            (it.flushes.borrow().front()).is_some_and(|(mark, _)| *mark <= it.sent.get())
        })
    }

    /// The transport has flushed all that it has taken.
    #[inline]
    pub(crate) fn note_flushed(&self) {
        if self.queue.borrow().weight() == 0 {
            self.note(LifeEvent::Flushed);
        }
        self.answer_flushes(0, || Ok(()));
    }

    /// The next datagram, of this weight, could not be sent. That fails the flushes that end with it.
    pub(crate) fn note_lost(&self, weight: usize, error: &io::Error) {
        self.answer_flushes(weight, || Err(copy_of(error)));
    }

    /// Answers the flushes that wait for no more than `weight` beyond what has been sent.
    #[inline]
    fn answer_flushes(&self, weight: usize, result: impl Fn() -> io::Result<()>) {
        let Some(extras) = self.extras.get() else {
            return;
        };
        let is_due = |(mark, _): &mut (u64, _)| *mark <= extras.sent.get() + weight as u64;
        while let Some((_, receipt)) = { extras.flushes.borrow_mut().pop_front_if(is_due) } {
            send_result(receipt, result());
        }
    }
}

/// Mail, which is what handles have written.
impl PipelineState {
    #[inline]
    pub(crate) fn collect_mail(&self, driver: &Waker) {
        if self.extras.get().is_some() && !self.life().is_over() {
            self.for_each_mailbox(|mailbox| mailbox.carry_out_requests(self, driver));
            self.write_mail(0);
        }
    }

    #[inline]
    fn waiting_mail(&self) -> u64 {
        let waiting = |extras: &StateExtras| {
            let posted = extras.mailbox_group.get()?.posted.load(Ordering::Relaxed);
            Some(posted - extras.mail_taken.get())
        };
        self.extras_if_any().and_then(waiting).unwrap_or(0)
    }

    fn has_mail(&self) -> bool {
        self.waiting_mail() > 0
    }

    /// Queues all the mail that waits, so that a write through a context comes behind it.
    #[inline]
    pub(crate) fn write_all_mail(&self) {
        // The queue is lent out if an outbound stage tries to write through a context.
        if self.has_mail() && self.queue.try_borrow_mut().is_ok() {
            self.write_mail(u64::MAX);
        }
    }

    /// Queues mail in the order in which it was posted: the first `forced` writes however full the
    /// queue is, and the others while it has room.
    pub(crate) fn write_mail(&self, forced: u64) {
        // Only the writes that are there now: senders could keep this going for ever, and a later
        // one wakes the driver anyway.
        for index in 0..self.waiting_mail() {
            let mailboxes = self.extras().mailboxes.borrow();
            let oldest = match &mailboxes[..] {
                [only] => Some(only),
                all => all.iter().min_by_key(|it| it.oldest().unwrap_or(u64::MAX)),
            };
            let oldest = oldest.cloned();
            drop(mailboxes);
            if !oldest.is_some_and(|it| it.write_next(self, index < forced)) {
                return;
            }
        }
    }

    pub(super) fn note_mail_taken(&self) {
        self.extras().mail_taken.update(|taken| taken + 1);
    }

    /// Tells the mailboxes how full the queue is, and whether that is because the peer `is_blocked`.
    #[inline]
    pub(crate) fn report_backlog(&self, is_blocked: bool) {
        let has_backlog = !self.is_writable();
        if let Some(extras) = self.extras.get()
            && (extras.had_backlog.replace(has_backlog) || has_backlog)
        {
            let backlog = has_backlog.then(|| Backlog {
                weight: self.queue.borrow().weight(),
                is_blocked,
                holds_back_mail: self.has_mail(),
            });
            self.for_each_mailbox(|mailbox| mailbox.set_backlog(backlog));
        }
    }

    /// Has the mailboxes catch up with the pipeline's life.
    pub(super) fn tell_mailboxes(&self) {
        let Some(group) = self.extras().mailbox_group.get() else {
            return;
        };
        if let Some(failure) = self.failure() {
            let _ = group.failure.set(failure);
        }
        self.for_each_mailbox(|mailbox| mailbox.follow(self));
        if self.life().is_over() {
            group.closed.set();
        }
    }

    fn for_each_mailbox(&self, mut visit: impl FnMut(&dyn AnyMailbox)) {
        // The list is not borrowed during a visit, in which a user's code may add to it.
        let mut index = 0;
        while let Some(mailbox) = { self.extras().mailboxes.borrow().get(index).cloned() } {
            visit(&*mailbox);
            index += 1;
        }
    }
}
