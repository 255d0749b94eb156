//! What a pipeline's writers share with its driver: the write queue, and the connection's life.
//!
//! Writers only encode into the queue. All I/O is the driver's. Each kind of waiter has a list of
//! its own, so that nobody is woken who cannot go on.

use std::cell::{Cell, OnceCell, RefCell};
use std::net::SocketAddr;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;
use std::{io, mem};

use bytes::BytesMut;

use super::controls::Controls;
use super::failure::{closed_error, copy_of, repeat};
use super::flushes::{Flushes, Receipt, send_result};
use super::life::{Life, LifeEvent};
use super::outbound::{Boundary, Put, PutBoundary};
use super::output;
use crate::codec::WriteBuf;
use crate::event_loop::Latch;
use crate::io_error::invalid;
use crate::net::{ChannelInfo, FileSender};
use crate::panic;

pub(super) const LOW_WATERMARK: u32 = 32 * 1024;
pub(super) const HIGH_WATERMARK: u32 = 64 * 1024;

pub(super) struct Outbox {
    pub(super) info: ChannelInfo,
    pub(super) carries: Carries,
    pub(super) queue: RefCell<WriteBuf>,
    pub(super) watermarks: Cell<(u32, u32)>,
    life: Cell<Life>,
    /// False from passing the high watermark until reaching the low one.
    writable: Cell<bool>,
    /// Whether an [`Idle::Writer`](super::Idle::Writer) event waits for the handlers to be free.
    pub(super) writer_idle: Cell<bool>,
    held: Cell<Held>,
    pub(super) started: Cell<bool>,
    /// Set before the handlers' `on_end`.
    events_ended: Cell<bool>,
    /// Whether the driver must be woken to notice a change. While it is being polled it need not.
    parked: Cell<bool>,
    driver: Cell<Option<Waker>>,
    extras: OnceCell<Box<OutboxExtras>>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Carries {
    Bytes,
    Messages,
    Datagrams,
}

/// What the outbound stages and the encoder hold back.
#[derive(Clone, Copy, PartialEq)]
enum Held {
    Nothing,
    /// They have been written to since they were flushed.
    Perhaps,
    /// They have been closed.
    NeverAgain,
}

/// What most connections never need.
#[derive(Default)]
struct OutboxExtras {
    /// For the writers that wait for the low watermark.
    resumed: RefCell<Option<Arc<Latch>>>,
    /// For those who await `Context::closing`.
    closing: OnceCell<Arc<Latch>>,
    /// Input that was read for their sake, while the handlers were busy.
    read_ahead: RefCell<BytesMut>,
    flushes: RefCell<Flushes>,
    controls: OnceCell<Box<Controls>>,
    mailboxes: RefCell<Vec<Rc<dyn AnyMailbox>>>,
    failure: RefCell<Option<io::Error>>,
}

/// A mailbox as the driver sees it, whatever the type of its messages.
pub(super) trait AnyMailbox {
    /// Carries out requests, and encodes messages while the channel is writable. If writers have
    /// just been `resumed`, the first message goes in anyway.
    fn collect(&self, outbox: &Outbox, driver: &Waker, resumed: bool);
    /// Notes whether the peer is what keeps the channel from being writable.
    fn set_peer_is_slow(&self, slow: bool);
    /// Catches up with the connection's life.
    fn follow(&self, outbox: &Outbox);
}

impl Outbox {
    pub(super) fn new(info: ChannelInfo, carries: Carries) -> Rc<Self> {
        Rc::new(Self {
            info,
            carries,
            queue: RefCell::default(),
            watermarks: Cell::new((LOW_WATERMARK, HIGH_WATERMARK)),
            life: Cell::new(Life::NEW),
            writable: Cell::new(true),
            writer_idle: Cell::new(false),
            held: Cell::new(Held::Nothing),
            started: Cell::new(false),
            events_ended: Cell::new(false),
            parked: Cell::new(false),
            driver: Cell::new(None),
            extras: OnceCell::new(),
        })
    }

    fn extras(&self) -> &OutboxExtras {
        self.extras.get_or_init(Box::default)
    }

    /// For the driver. Whoever changes them from outside it calls [`control`](Self::control).
    pub(super) fn controls(&self) -> &Controls {
        self.extras().controls.get_or_init(Box::default)
    }

    #[inline]
    pub(super) fn controls_if_any(&self) -> Option<&Controls> {
        self.extras.get()?.controls.get().map(|it| &**it)
    }

    /// Changes the controls, and has the driver look at them.
    pub(super) fn control<R>(&self, change: impl FnOnce(&Controls) -> R) -> R {
        let result = change(self.controls());
        self.wake_driver();
        result
    }

    pub(super) fn takes_events(&self) -> bool {
        self.life().takes_writes() && !self.events_ended.get()
    }

    /// From now on events are refused. Those in the mailboxes join the queue.
    pub(super) fn end_events(&self) {
        self.events_ended.set(true);
        self.for_each_mailbox(|mailbox| mailbox.follow(self));
    }

    // The connection's life.

    #[inline]
    pub(super) fn life(&self) -> Life {
        self.life.get()
    }

    /// The one way in which the life changes. Whoever the change concerns is woken.
    #[inline(always)]
    pub(super) fn note(&self, event: LifeEvent) {
        let before = self.life();
        self.life.set(before.after(event));
        if self.life().phase() != before.phase() || event == LifeEvent::PeerEnded {
            self.announce();
        } else if event == LifeEvent::Queued
            || event == LifeEvent::CloneDropped && !before.is_open()
        {
            self.wake_driver();
        }
    }

    fn announce(&self) {
        self.wake_driver();
        let (life, Some(extras)) = (self.life(), self.extras.get()) else {
            return;
        };
        self.for_each_mailbox(|mailbox| mailbox.follow(self));
        let mut due: Vec<_> = extras.closing.get().cloned().into_iter().collect();
        if !life.takes_writes() {
            due.extend(extras.resumed.take());
        }
        due.iter().for_each(|latch| _ = latch.set());
        if life.is_over() {
            let unflushed = extras.flushes.borrow_mut().take_all();
            unflushed.for_each(|receipt| send_result(receipt, Err(self.closed_error())));
        }
    }

    pub(super) fn start(&self) {
        self.started.set(true);
        self.for_each_mailbox(|mailbox| mailbox.follow(self));
    }

    /// Ends the connection with its output undelivered. `how` is `Failed` or `Aborted`.
    pub(super) fn end_with(&self, how: LifeEvent, error: io::Error) {
        if !self.life().is_over() {
            self.extras().failure.replace(Some(error));
            // An outbound stage that aborts does so while the queue is lent to it.
            let _ = self
                .queue
                .try_borrow_mut()
                .map(|mut it| mem::take(&mut *it));
            if self.held.get() == Held::Perhaps {
                self.note(LifeEvent::Queued);
            }
            self.note(how);
        }
    }

    pub(super) fn abort(&self) {
        if !self.life().is_over() {
            self.controls().resets.set(true);
            let problem = format!("{} was aborted", self.info);
            let error = io::Error::new(io::ErrorKind::ConnectionAborted, problem);
            self.end_with(LifeEvent::Aborted, error);
        }
    }

    pub(super) fn fail(&self, error: io::Error) {
        self.end_with(LifeEvent::Failed, error);
    }

    /// A repetition of the error that ended the connection, if one did.
    pub(super) fn failure(&self) -> Option<io::Error> {
        let failure = self.extras.get()?.failure.borrow();
        Some(repeat(failure.as_ref()?, self.info.id()))
    }

    /// The error itself. Later writers still get a repetition.
    pub(super) fn take_failure(&self) -> Option<io::Error> {
        let repetition = self.failure()?;
        self.extras().failure.replace(Some(repetition))
    }

    #[cold]
    pub(super) fn closed_error(&self) -> io::Error {
        self.failure().unwrap_or_else(|| closed_error(&self.info))
    }

    /// The pipeline has ended. Contexts may live on, and must keep neither its task nor its stages.
    pub(super) fn abandon(&self) {
        if !self.life().is_over() {
            let problem = format!("the pipeline of {} was dropped", self.info);
            self.fail(io::Error::new(io::ErrorKind::BrokenPipe, problem));
        }
        self.driver.take();
        if let Some(controls) = self.controls_if_any() {
            controls.drop_events();
            controls.files.take();
        }
        drop(self.extras.get().map(|extras| extras.mailboxes.take()));
    }

    pub(super) async fn closing(&self) {
        if self.life().is_open() && !self.life().has_peer_ended() {
            let closing = self.extras().closing.get_or_init(Arc::default).wait();
            // The driver must now look out for the peer's end, even while the handlers are busy.
            self.wake_driver();
            closing.await;
        }
    }

    pub(super) fn resolve_closing(&self) {
        self.extras().closing.get().inspect(|latch| _ = latch.set());
    }

    /// Where input waits that is read while the handlers are busy. None until that is called for.
    #[inline]
    pub(super) fn read_ahead(&self) -> Option<&RefCell<BytesMut>> {
        let extras = self.extras.get()?;
        extras.closing.get().map(|_| &extras.read_ahead)
    }

    // Writing.

    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        self.writable.get()
    }

    /// Passes a message through `stages` into the queue: all of it, or on an error none.
    #[inline]
    pub(super) fn put<M>(&self, stages: &dyn Put<M>, message: M) -> io::Result<()> {
        self.held.set(Held::Perhaps);
        self.append(|queue| stages.put(message, &self.info, queue))
    }

    /// As `put`, for a datagram. No stage may keep any of it for a write to another peer.
    #[inline(never)]
    pub(super) fn put_for<M>(
        &self,
        peer: Option<SocketAddr>,
        stages: &dyn Put<M>,
        message: M,
    ) -> io::Result<()> {
        if self.carries != Carries::Datagrams {
            return Err(invalid(
                "only a datagram pipeline can write `to` an address",
            ));
        }
        self.controls().writing_to(peer, || {
            self.append(|queue| {
                let put = catch_unwind(AssertUnwindSafe(|| stages.put(message, &self.info, queue)));
                let flushed = stages.put_boundary(Boundary::Flush, &self.info, queue);
                put.unwrap_or_else(|panic| resume_unwind(panic))
                    .and(flushed)
            })
        })
    }

    /// Gives a file its place in the queue, behind what `stages` hold.
    pub(super) fn put_file(&self, stages: &dyn PutBoundary, file: FileSender) -> io::Result<()> {
        if self.life().takes_writes() && self.held.get() == Held::Perhaps {
            self.put_boundary(stages, Boundary::Flush);
        }
        if !self.life().takes_writes() {
            return Err(self.closed_error());
        }
        self.append(|queue| {
            let place = self.sent() + queue.len() as u64;
            self.controls().files.borrow_mut().push(place, file);
            queue.put_slice(&[0]);
            Ok(())
        })
    }

    /// Has the last position's `stages` pass on what they hold.
    #[inline]
    pub(super) fn flush_stages(&self, stages: &dyn PutBoundary) {
        if self.held.get() == Held::Perhaps && !self.life().is_over() {
            self.held.set(Held::Nothing);
            // Most stages hold nothing, so this skips `append`. A panic ends the pipeline anyway.
            let mut queue = self.queue.borrow_mut();
            let before = queue.len();
            let result = stages.put_boundary(Boundary::Flush, &self.info, &mut queue);
            if result.is_err() || queue.len() != before {
                drop(queue);
                self.note_boundary(self.append(|_| result));
            }
        }
    }

    /// Has them write their last, unless they have. Datagrams have no last, nor a peer for it.
    pub(super) fn close_stages(&self, stages: &dyn PutBoundary) {
        if self.held.replace(Held::NeverAgain) != Held::NeverAgain
            && self.carries != Carries::Datagrams
        {
            self.put_boundary(stages, Boundary::Close);
        }
    }

    fn put_boundary(&self, stages: &dyn PutBoundary, at: Boundary) {
        if !self.life().is_over() {
            self.note_boundary(self.append(|queue| stages.put_boundary(at, &self.info, queue)));
        }
    }

    /// No writer is there to be given an error, and output is lost.
    fn note_boundary(&self, result: io::Result<()>) {
        if let Err(error) = result {
            self.note(LifeEvent::Queued);
            self.fail(error);
        }
    }

    #[inline]
    fn append(&self, encode: impl FnOnce(&mut WriteBuf) -> io::Result<()>) -> io::Result<()> {
        let Ok(mut queue) = self.queue.try_borrow_mut() else {
            return Err(io::Error::other(
                "an outbound stage cannot write through a context: use its `Emitter`",
            ));
        };
        let result = output::append(&mut queue, encode);
        if queue.is_empty() {
            // Nothing was added, which is no activity. But a stage may hold what it was given.
            output::release(&mut queue);
            self.wake_driver();
            return result;
        }
        if queue.len() > self.watermarks.get().1 as usize {
            self.writable.set(false);
        }
        self.note(LifeEvent::Queued);
        result
    }

    /// Whether all that was written has gone out, and more may come.
    #[inline]
    pub(super) fn is_at_rest(&self) -> bool {
        self.life().is_flushed() && self.life().takes_writes() && self.held.get() == Held::Nothing
    }

    /// Waits until the queue has been down to the low watermark, even if it is full again by then.
    /// Otherwise whichever writer is woken first could keep the others out for ever.
    pub(super) async fn resumption(&self) {
        if self.life().takes_writes() {
            let resumed = self
                .extras()
                .resumed
                .borrow_mut()
                .get_or_insert_default()
                .wait();
            resumed.await;
        }
    }

    /// The transport has taken `count` bytes off the queue. Returns whether that lets writers go on.
    #[inline]
    pub(super) fn note_sent(&self, count: usize) -> bool {
        self.writer_idle.set(false);
        let resumes =
            !self.is_writable() && self.queue.borrow().len() <= self.watermarks.get().0 as usize;
        self.writable.update(|writable| writable | resumes);
        if let Some(extras) = self.extras.get() {
            extras.flushes.borrow_mut().sent += count as u64;
            if resumes && let Some(resumed) = extras.resumed.take() {
                resumed.set();
            }
        }
        resumes
    }

    /// Signs `receipt` when what `stages` hold and what is queued now have gone out, whatever is
    /// queued behind that.
    pub(super) fn flush(&self, stages: &dyn PutBoundary, receipt: Receipt) {
        if self.held.get() == Held::Perhaps {
            self.put_boundary(stages, Boundary::Flush);
        }
        if self.life().is_flushed() {
            send_result(receipt, Ok(()));
        } else if self.life().is_over() {
            send_result(receipt, Err(self.closed_error()));
        } else {
            let queued = self.queue.borrow().len();
            self.extras().flushes.borrow_mut().push(queued, receipt);
        }
    }

    /// How many bytes the transport has taken, since this was first asked.
    pub(super) fn sent(&self) -> u64 {
        self.extras().flushes.borrow().sent
    }

    /// Whether somebody waits only for the transport to be flushed.
    #[inline]
    pub(super) fn is_flush_due(&self) -> bool {
        let extras = self.extras.get();
        extras.is_some_and(|extras| extras.flushes.borrow().is_due())
    }

    /// The transport has flushed all that it has taken.
    #[inline]
    pub(super) fn note_flushed(&self) {
        if self.queue.borrow().is_empty() {
            self.note(LifeEvent::Flushed);
        }
        let Some(extras) = self.extras.get() else {
            return;
        };
        while let Some(receipt) = { extras.flushes.borrow_mut().pop_due() } {
            send_result(receipt, Ok(()));
        }
    }

    /// The datagram that ends at `mark` could not be sent.
    pub(super) fn note_lost(&self, mark: u64, error: &io::Error) {
        while let Some(receipt) = { self.extras().flushes.borrow_mut().remove_at(mark) } {
            send_result(receipt, Err(copy_of(error)));
        }
    }

    /// Whether the handlers are owed that event. They are not if they have written since.
    #[inline]
    pub(super) fn take_writer_idle(&self) -> bool {
        self.writer_idle.take() && self.life().is_flushed()
    }

    // The driver's waker.

    #[inline]
    pub(super) fn driver_runs(&self) {
        self.parked.set(false);
    }

    #[inline]
    pub(super) fn driver_waits(&self, waker: &Waker) {
        let known = self.driver.take().filter(|known| known.will_wake(waker));
        let waker = known.unwrap_or_else(|| waker.clone());
        mem::forget(self.driver.replace(Some(waker))); // Forgets `None`, to skip a drop check.
        self.parked.set(true);
    }

    #[inline]
    fn wake_driver(&self) {
        if self.parked.replace(false)
            && let Some(driver) = self.driver.take()
        {
            panic::wake(driver);
        }
    }

    // Other threads' writes.

    pub(super) fn add_mailbox(&self, mailbox: Rc<dyn AnyMailbox>) {
        mailbox.follow(self);
        // Stages may hold the outbox, and only a pipeline's end breaks that circle.
        if !self.life().is_over() {
            self.extras().mailboxes.borrow_mut().push(mailbox);
            self.wake_driver();
        }
    }

    /// If writers have just been `resumed`, no mailbox goes without a turn.
    #[inline(always)]
    pub(super) fn collect_mail(&self, driver: &Waker, resumed: bool) {
        if self.extras.get().is_some() {
            self.collect_from_each(driver, resumed);
        }
    }

    fn collect_from_each(&self, driver: &Waker, resumed: bool) {
        let phase = self.life().phase();
        self.for_each_mailbox(|mailbox| mailbox.collect(self, driver, resumed));
        if self.life().phase() != phase {
            // One mailbox has closed the channel, and another may have taken a message just before.
            self.for_each_mailbox(|mailbox| mailbox.collect(self, driver, false));
        }
    }

    #[inline]
    pub(super) fn for_each_mailbox(&self, mut visit: impl FnMut(&dyn AnyMailbox)) {
        let Some(extras) = self.extras.get() else {
            return;
        };
        // An outbound stage that runs meanwhile may add one.
        let mut index = 0;
        while let Some(mailbox) = { extras.mailboxes.borrow().get(index).cloned() } {
            visit(&*mailbox);
            index += 1;
        }
    }
}
