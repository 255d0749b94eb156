//! What a pipeline's writers share with its driver: the write queue, and how open the channel is.
//!
//! Writers only encode into the queue. All I/O is the driver's.

use std::cell::{Cell, OnceCell, RefCell};
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use super::mailbox::AnyMailbox;
use super::outbound::Put;
use super::output;
use crate::codec::WriteBuf;
use crate::event_loop::Latch;
use crate::net::ChannelInfo;

pub(super) const LOW_WATERMARK: u32 = 32 * 1024;
pub(super) const HIGH_WATERMARK: u32 = 64 * 1024;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Phase {
    Open,
    /// No more input is handled. Replies that are under way may still be written.
    Draining,
    /// Writes are refused. What is queued goes out.
    Closing,
    /// Nothing more will go out.
    Closed,
}

pub(super) struct Outbox {
    pub(super) info: ChannelInfo,
    pub(super) queue: RefCell<WriteBuf>,
    pub(super) watermarks: Cell<(u32, u32)>,
    phase: Cell<Phase>,
    /// False from passing the high watermark until reaching the low one.
    writable: Cell<bool>,
    /// Whether everything written has been handed to the transport, and that flushed.
    flushed: Cell<bool>,
    /// Whether the transport is to be handed on rather than closed.
    switching: Cell<bool>,
    /// Whether the driver must be woken to notice a change. While it is being polled it need not.
    parked: Cell<bool>,
    /// Whether an [`Idle::Writer`](super::Idle::Writer) event waits for the handlers to be free.
    writer_idle: Cell<bool>,
    /// Whether any byte has gone out since the close timeout last asked.
    written: Cell<bool>,
    /// Clones of a context, each of which may still reply.
    holds: Cell<u32>,
    driver: Cell<Option<Waker>>,
    rare: OnceCell<Box<Seldom>>,
}

/// What most connections never need.
#[derive(Default)]
struct Seldom {
    /// Set and replaced whenever something happens that a writer may be waiting for.
    change: RefCell<Option<Arc<Latch>>>,
    flushes: Cell<u64>,
    /// How often the queue has come down to the low watermark.
    resumptions: Cell<u64>,
    outlets: RefCell<Vec<Rc<dyn AnyMailbox>>>,
    failure: RefCell<Option<io::Error>>,
    /// Whether the failure is one that the handlers should not be left to finish after.
    aborted: Cell<bool>,
}

impl Outbox {
    pub(super) fn new(info: ChannelInfo) -> Rc<Self> {
        Rc::new(Self {
            info,
            queue: RefCell::default(),
            watermarks: Cell::new((LOW_WATERMARK, HIGH_WATERMARK)),
            phase: Cell::new(Phase::Open),
            writable: Cell::new(true),
            flushed: Cell::new(true),
            switching: Cell::new(false),
            parked: Cell::new(false),
            writer_idle: Cell::new(false),
            written: Cell::new(false),
            holds: Cell::new(0),
            driver: Cell::new(None),
            rare: OnceCell::new(),
        })
    }

    fn rare(&self) -> &Seldom {
        self.rare.get_or_init(Box::default)
    }

    // Writing.

    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        self.writable.get()
    }

    /// Encodes a message into the queue: all of it, or on an error none.
    #[inline]
    pub(super) fn put<M>(&self, stages: &dyn Put<M>, message: M) -> io::Result<()> {
        let Ok(mut queue) = self.queue.try_borrow_mut() else {
            return Err(io::Error::other(
                "an outbound stage cannot write through a context: use its `Emitter`",
            ));
        };
        let result = output::append(&mut queue, |queue| stages.put(message, &self.info, queue));
        if queue.len() > self.watermarks.get().1 as usize {
            self.writable.set(false);
        }
        self.flushed.set(false);
        self.wake_driver();
        result
    }

    /// Lets writers go on if the queue has fallen to the low watermark. Returns whether it did.
    #[inline]
    pub(super) fn resume_writers(&self, queued: usize) -> bool {
        let resumes = !self.is_writable() && queued <= self.watermarks.get().0 as usize;
        if resumes {
            self.writable.set(true);
            if let Some(rare) = self.rare.get() {
                rare.resumptions.update(|count| count + 1);
            }
            self.announce_change();
        }
        resumes
    }

    /// Waits until the queue has been down to the low watermark, even if it is full again by then.
    /// Otherwise whichever writer is woken first could keep the others out for ever.
    pub(super) async fn resumption(&self) {
        let resumptions = &self.rare().resumptions;
        let before = resumptions.get();
        self.until(|| resumptions.get() > before || self.phase() >= Phase::Closing)
            .await;
    }

    #[inline]
    pub(super) fn note_written(&self) {
        self.written.set(true);
        self.writer_idle.set(false);
    }

    pub(super) fn take_written(&self) -> bool {
        self.written.take()
    }

    pub(super) fn note_writer_idle(&self) {
        self.writer_idle.set(true);
    }

    /// Whether the handlers are owed that event. They are not if they have written since.
    #[inline]
    pub(super) fn take_writer_idle(&self) -> bool {
        self.writer_idle.take() && self.is_flushed()
    }

    #[inline]
    pub(super) fn is_flushed(&self) -> bool {
        self.flushed.get()
    }

    #[inline]
    pub(super) fn mark_flushed(&self) {
        self.flushed.set(true);
        if let Some(rare) = self.rare.get() {
            rare.flushes.update(|flushes| flushes + 1);
            self.announce_change();
        }
    }

    pub(super) async fn flush(&self) -> io::Result<()> {
        if !self.is_flushed() {
            let flushes = &self.rare().flushes;
            let before = flushes.get();
            self.until(|| flushes.get() > before || self.phase() == Phase::Closed)
                .await;
            if flushes.get() == before {
                return Err(self.closed_error());
            }
        }
        Ok(())
    }

    // Waiting.

    pub(super) async fn until(&self, holds: impl Fn() -> bool) {
        while !holds() {
            let change = self
                .rare()
                .change
                .borrow_mut()
                .get_or_insert_default()
                .wait();
            change.await;
        }
    }

    fn announce_change(&self) {
        if let Some(change) = self.rare.get().and_then(|rare| rare.change.take()) {
            change.set();
        }
    }

    #[inline]
    pub(super) fn driver_runs(&self) {
        self.parked.set(false);
    }

    #[inline]
    pub(super) fn driver_waits(&self, waker: &Waker) {
        let known = self.driver.take().filter(|known| known.will_wake(waker));
        self.driver
            .set(Some(known.unwrap_or_else(|| waker.clone())));
        self.parked.set(true);
    }

    #[inline]
    fn wake_driver(&self) {
        if self.parked.replace(false)
            && let Some(driver) = self.driver.take()
        {
            driver.wake();
        }
    }

    // Other threads' writes.

    pub(super) fn add_outlet(&self, outlet: Rc<dyn AnyMailbox>) {
        self.rare().outlets.borrow_mut().push(outlet.clone());
        outlet.follow(self);
        self.wake_driver();
    }

    /// If writers have just been `resumed`, no mailbox goes without a turn.
    #[inline]
    pub(super) fn collect_letters(&self, driver: &Waker, resumed: bool) {
        let phase = self.phase();
        self.for_each_outlet(|outlet| outlet.collect(self, driver, resumed));
        if self.phase() != phase {
            // One mailbox has closed the channel, and another may have taken a letter just before.
            self.for_each_outlet(|outlet| outlet.collect(self, driver, false));
        }
    }

    #[inline]
    pub(super) fn for_each_outlet(&self, mut visit: impl FnMut(&dyn AnyMailbox)) {
        let Some(rare) = self.rare.get() else { return };
        // An outbound stage that runs meanwhile may add one.
        let nth = |index| rare.outlets.borrow().get(index).cloned();
        (0..)
            .map_while(|index: usize| nth(index))
            .for_each(|outlet| visit(&*outlet));
    }

    // Closing.

    #[inline]
    pub(super) fn phase(&self) -> Phase {
        self.phase.get()
    }

    /// Phases only advance.
    pub(super) fn enter(&self, phase: Phase) {
        if self.phase() < phase {
            self.phase.set(phase);
            self.for_each_outlet(|outlet| outlet.follow(self));
            self.announce_change();
            self.wake_driver();
        }
    }

    pub(super) fn close(&self) {
        self.cancel_switch();
        self.enter(Phase::Closing);
    }

    pub(super) fn switch(&self) {
        self.switching.set(self.phase() < Phase::Closing);
        self.enter(Phase::Draining);
    }

    pub(super) fn cancel_switch(&self) {
        self.switching.set(false);
    }

    pub(super) fn is_switching(&self) -> bool {
        self.switching.get()
    }

    pub(super) fn hold(&self) {
        self.holds.update(|holds| holds + 1);
    }

    pub(super) fn release(&self) {
        self.holds.update(|holds| holds - 1);
        if self.phase() == Phase::Draining {
            self.wake_driver();
        }
    }

    pub(super) fn is_held(&self) -> bool {
        self.holds.get() > 0
    }

    /// Closes the channel with its output undelivered.
    pub(super) fn fail(&self, error: io::Error) {
        if self.phase() < Phase::Closed {
            self.rare().failure.replace(Some(error));
            self.cancel_switch();
            self.queue.take();
            self.enter(Phase::Closed);
        }
    }

    /// Fails, and has the driver drop what the handlers are doing.
    pub(super) fn abort(&self, error: io::Error) {
        self.rare().aborted.set(true);
        self.fail(error);
    }

    #[inline]
    pub(super) fn is_aborted(&self) -> bool {
        self.rare.get().is_some_and(|rare| rare.aborted.get())
    }

    pub(super) fn has_closed_well(&self) -> bool {
        self.phase() == Phase::Closed && self.failure().is_none()
    }

    /// A copy of the error that closed the channel, if one did.
    pub(super) fn failure(&self) -> Option<io::Error> {
        self.rare.get()?.failure.borrow().as_ref().map(copy_of)
    }

    /// The error itself. Later writers still get a copy.
    pub(super) fn take_failure(&self) -> Option<io::Error> {
        let copy = self.failure()?;
        self.rare().failure.replace(Some(copy))
    }

    #[cold]
    pub(super) fn closed_error(&self) -> io::Error {
        self.failure().unwrap_or_else(|| closed_error(&self.info))
    }

    /// The pipeline has ended. Contexts may live on, and must keep neither its task nor its stages.
    pub(super) fn abandon(&self) {
        if self.phase() < Phase::Closed {
            self.fail(io::Error::new(
                io::ErrorKind::BrokenPipe,
                format!("the pipeline of {} was dropped", self.info),
            ));
        }
        self.driver.take();
        drop(self.rare.get().map(|rare| rare.outlets.take()));
    }
}

pub(super) fn closed_error(channel: &ChannelInfo) -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, format!("{channel} is closed"))
}

pub(super) fn copy_of(error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), error.to_string())
}
