//! The side of a pipeline that goes on whatever its handlers are doing: output, deadlines, and
//! watching for the end.
//!
//! Every poll of a pipeline begins with [`PipelineIo::pump`], and every poll that waits ends with
//! [`PipelineIo::poll_deadline`]. The `stages` that they pass are the outbound ones, from the last.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};

use super::controls::NewPeriod;
use super::deadlines::{DeadlineKind, Deadlines, Idle};
use super::life::{LifeEvent, Phase};
use super::outbound::PutBoundary;
use super::outbox::Outbox;
use super::output;
use crate::event_loop::{LatchWait, budget, local};
use crate::io_error::{is_tls_hang_up, timed_out};
use crate::net::linger::{CLOSE_TIMEOUT, LingerLimits};
use crate::net::{AsChannel, scratch};
use crate::time::{self, Sleep};

/// How much input is read past busy handlers, to find the peer's EOF behind it.
const MOST_READ_AHEAD: usize = 64 * 1024;

pub(super) struct PipelineIo<T> {
    pub(super) transport: T,
    pub(super) gauge: AsChannel<T>,
    pub(super) outbox: Rc<Outbox>,
    /// None until the connection has a deadline.
    pub(super) timing: Option<Box<Timing>>,
    pub(super) shutdown: LatchWait,
}

/// The deadlines, and the one timer that serves them all.
pub(super) struct Timing {
    pub(super) deadlines: Deadlines,
    timer: Sleep,
}

impl Timing {
    pub(super) fn new() -> Box<Self> {
        let now = time::now();
        Box::new(Self {
            deadlines: Deadlines::new(now),
            timer: time::sleep_until(now),
        })
    }
}

/// What a pipeline is waiting for, besides its deadlines.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaiting {
    /// It has tried to read, and found nothing.
    Input,
    Handlers,
    /// Its output, late replies, or only its next turn.
    Other,
}

impl<T: AsyncRead + AsyncWrite + Unpin> PipelineIo<T> {
    /// Runs `change` on the deadlines, if there are any, with the time. That is not the start of
    /// the turn, since a handler may have blocked for long.
    #[inline]
    pub(super) fn stamp(&mut self, change: impl FnOnce(&mut Deadlines, std::time::Instant)) {
        if let Some(timing) = &mut self.timing {
            change(&mut timing.deadlines, time::now());
        }
    }

    /// From now on, the pipeline waits only within its close timeout.
    pub(super) fn begin_closing(&mut self) {
        self.timing.get_or_insert_with(Timing::new);
        self.stamp(Deadlines::begin_closing);
    }

    pub(super) fn has_aged(&self) -> bool {
        (self.timing.as_ref()).is_some_and(|timing| timing.deadlines.has_aged)
    }

    pub(super) fn close_timeout(&self) -> Duration {
        let timing = self.timing.as_ref();
        timing.map_or(CLOSE_TIMEOUT, |timing| timing.deadlines.close_timeout)
    }

    pub(super) fn linger_limits(&self) -> LingerLimits {
        let timing = self.timing.as_ref();
        timing.map_or(LingerLimits::DEFAULT, |it| it.deadlines.linger_limits())
    }

    /// Runs the handlers' `work`, and keeps the connection going whenever that waits.
    ///
    /// A timeout or an abort drops the work, and is the error.
    pub(super) async fn alongside<R>(
        &mut self,
        stages: &dyn PutBoundary,
        mut work: Pin<&mut impl Future<Output = R>>,
    ) -> io::Result<R> {
        let mut resumed = false;
        poll_fn(|cx| {
            self.outbox.driver_runs();
            // The work may be waiting for this output to go.
            if std::mem::replace(&mut resumed, true) {
                self.pump(cx, stages);
            }
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(result));
            }
            self.pump(cx, stages);
            self.watch_input(cx);
            if self.outbox.life().phase() == Phase::Aborted {
                return Poll::Ready(Err(self.outbox.closed_error()));
            }
            self.poll_timeout(cx, Awaiting::Handlers).map(Err)
        })
        .await
    }

    // Output.

    /// Writes what it can without waiting.
    #[inline(always)]
    pub(super) fn pump(&mut self, cx: &mut Context<'_>, stages: &dyn PutBoundary) {
        self.outbox.driver_runs();
        if self.shutdown.poll_set(cx.waker()).is_ready() {
            self.outbox.note(LifeEvent::InputEnded);
        }
        self.outbox.collect_mail(cx.waker(), false);
        if !self.outbox.life().is_over() && !self.outbox.is_at_rest() {
            self.write_out(cx, stages);
        }
        if self.outbox.controls_if_any().is_some() {
            self.follow_controls(cx);
        }
    }

    #[inline(never)]
    fn follow_controls(&mut self, cx: &mut Context<'_>) {
        let controls = self.outbox.controls();
        controls.events.borrow_mut().watch(cx);
        for NewPeriod { kind, period, from } in controls.new_periods.take() {
            if kind == DeadlineKind::Event(Idle::Writer) {
                self.outbox.writer_idle.set(false);
            }
            let deadlines = &mut self.timing.get_or_insert_with(Timing::new).deadlines;
            match period {
                Some(period) => deadlines.set(kind, period, from),
                None => deadlines.unset(kind),
            }
        }
    }

    fn write_out(&mut self, cx: &mut Context<'_>, stages: &dyn PutBoundary) {
        let mut wrote = false;
        let (output, yielded) = budget::apart(|| self.poll_output(cx, stages, &mut wrote));
        let mut blocked = output.is_pending() && !yielded;
        if blocked
            && (self.outbox.controls_if_any()).is_some_and(|it| it.files.borrow().waits_for_disk())
        {
            // That is not the peer's fault.
            (blocked, wrote) = (false, true);
        }
        if let Poll::Ready(Err(error)) = output {
            self.outbox.fail(error);
        }
        if wrote {
            self.stamp(Deadlines::note_written);
        }
        if blocked {
            self.stamp(Deadlines::note_blocked);
        }
        let peer_is_slow = blocked && !self.outbox.is_writable();
        (self.outbox).for_each_mailbox(|mailbox| mailbox.set_peer_is_slow(peer_is_slow));
    }

    #[inline]
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        stages: &dyn PutBoundary,
        wrote: &mut bool,
    ) -> Poll<io::Result<()>> {
        let (outbox, mut transport) = (&*self.outbox, Pin::new(&mut self.transport));
        outbox.flush_stages(stages);
        loop {
            if outbox.life().is_flushed() && outbox.life().phase() == Phase::Flushing {
                outbox.close_stages(stages);
            }
            if outbox.life().is_flushed() || outbox.life().is_over() {
                break;
            }
            let mut queue = outbox.queue.borrow_mut();
            if queue.is_empty() || outbox.is_flush_due() {
                if queue.is_empty() {
                    output::release(&mut queue);
                }
                drop(queue);
                ready!(transport.as_mut().poll_flush(cx))?;
                outbox.note_flushed();
            } else {
                // A transport from another crate may be ready for ever, and knows of no budget.
                ready!(budget::poll_spend(cx));
                let files = outbox.controls_if_any().map(|it| &it.files);
                let count = match files.filter(|files| !files.borrow().is_empty()) {
                    None => ready!(output::poll_write_some(cx, transport.as_mut(), &mut queue))?,
                    Some(files) => {
                        let (transport, sent) = (&mut *transport, outbox.sent());
                        ready!(
                            (files.borrow_mut())
                                .poll_write_some(cx, transport, self.gauge, &mut queue, sent)
                        )?
                    }
                };
                drop(queue);
                if outbox.note_sent(count) {
                    outbox.collect_mail(cx.waker(), true);
                    outbox.flush_stages(stages);
                }
            }
            // A flush counts too: a transport with a buffer of its own may only then have written.
            *wrote = true;
        }
        if outbox.life().phase() == Phase::Flushing {
            if !outbox.life().is_switching() {
                // Everything has been flushed. If this fails, the peer has only left first.
                let _ = ready!(transport.poll_close(cx));
            }
            outbox.note(LifeEvent::OutputEnded);
        }
        Poll::Ready(Ok(()))
    }

    // Input that the handlers do not get now.

    fn watch_input(&mut self, cx: &mut Context<'_>) {
        let life = self.outbox.life();
        if life.is_open() {
            self.read_ahead(cx);
        } else if !life.is_flushed()
            && self
                .timing
                .as_ref()
                .is_some_and(|it| it.deadlines.is_closing())
        {
            // Unless output is stuck, the input is kept: the handlers may yet switch protocol.
            self.discard_input(cx);
        }
    }

    /// Looks for the peer's EOF or reset, for whoever awaits `Context::closing`.
    pub(super) fn read_ahead(&mut self, cx: &mut Context<'_>) {
        let outbox = self.outbox.clone();
        let Some(ahead) = outbox.read_ahead() else {
            return;
        };
        while outbox.life().is_open() && !outbox.life().has_peer_ended() {
            let room = MOST_READ_AHEAD - ahead.borrow().len();
            if room == 0 {
                // Input is still unread before that EOF, so the life must not count it as seen.
                if outbox.info.has_peer_closed(cx.waker()) {
                    outbox.resolve_closing();
                }
                return;
            }
            let keep = |bytes: &[u8]| {
                ahead.borrow_mut().extend_from_slice(bytes);
                bytes.len()
            };
            let transport = Pin::new(&mut self.transport);
            let read = match budget::poll_spend(cx) {
                Poll::Ready(()) => scratch::poll_read(transport, cx, room, keep),
                Poll::Pending => Poll::Pending,
            };
            match read {
                Poll::Pending => return,
                Poll::Ready(Ok(1..)) => self.stamp(Deadlines::note_read),
                Poll::Ready(Err(error)) if !is_tls_hang_up(&error) => outbox.fail(error),
                // The next read for the handlers finds the EOF again.
                Poll::Ready(_) => outbox.note(LifeEvent::PeerEnded),
            }
        }
    }

    /// Throws away what has arrived, since a peer may not begin to read until it has sent all that
    /// it meant to. A failure counts as the end: if it matters to the replies, a write reports it.
    pub(super) fn discard_input(&mut self, cx: &mut Context<'_>) {
        if self.outbox.life().is_switching() {
            return;
        }
        self.outbox.note(LifeEvent::InputDiscarded);
        while !self.outbox.life().has_peer_ended()
            && budget::poll_spend(cx).is_ready()
            && let Poll::Ready(read) = scratch::poll_discard(&mut self.transport, cx)
        {
            match read {
                Ok(1..) => self.stamp(Deadlines::note_read),
                _ => self.outbox.note(LifeEvent::PeerEnded),
            }
        }
    }

    // Deadlines.

    /// Resolves to an idle event, or to the error of a timeout. Otherwise the driver now waits.
    #[inline(always)]
    pub(super) fn poll_deadline(
        &mut self,
        cx: &mut Context<'_>,
        awaiting: Awaiting,
    ) -> Poll<io::Result<Idle>> {
        if self.timing.is_some()
            && let Poll::Ready((kind, period)) = self.poll_due(cx, awaiting == Awaiting::Input)
        {
            return Poll::Ready(self.expire(kind, period, awaiting));
        }
        self.outbox.driver_waits(cx.waker());
        Poll::Pending
    }

    /// As `poll_deadline`, and an idle event is left in the outbox until the handlers are free.
    pub(super) fn poll_timeout(
        &mut self,
        cx: &mut Context<'_>,
        awaiting: Awaiting,
    ) -> Poll<io::Error> {
        loop {
            match ready!(self.poll_deadline(cx, awaiting)) {
                Ok(_) => self.outbox.writer_idle.set(true),
                Err(timeout) => return Poll::Ready(timeout),
            }
        }
    }

    #[inline(never)]
    fn poll_due(&mut self, cx: &mut Context<'_>, reading: bool) -> Poll<(DeadlineKind, Duration)> {
        let Some(Timing { deadlines, timer }) = self.timing.as_deref_mut() else {
            return Poll::Pending;
        };
        let queued = || self.gauge.queued(&self.transport);
        deadlines.note_waiting(queued);
        // The loop knows of all that arrived before its turn began, and of nothing later.
        let known_until = local::require("a pipeline").clock.turn_start();
        while let Some((at, kind)) = deadlines.next(reading) {
            if at > known_until {
                timer.reset(at);
                ready!(Pin::new(&mut *timer).poll(cx));
            }
            // A read that tokio has refused says nothing of the peer.
            if reading {
                ready!(budget::poll_tokio_has_some(cx));
            }
            match deadlines.fire(kind, time::now(), queued) {
                Some(_) if kind == DeadlineKind::MaxAge && self.outbox.life().is_open() => {
                    let event_loop = self.outbox.info.event_loop();
                    event_loop.shared.counters.aged_out.increment();
                    self.outbox.note(LifeEvent::InputEnded);
                    cx.waker().wake_by_ref();
                }
                Some(_) if kind == DeadlineKind::MaxAge => deadlines.has_aged = false,
                Some(period) => return Poll::Ready((kind, period)),
                None => {}
            }
        }
        Poll::Pending
    }

    #[cold]
    fn expire(&self, kind: DeadlineKind, limit: Duration, awaiting: Awaiting) -> io::Result<Idle> {
        let life = self.outbox.life();
        let timeout = timed_out(match kind {
            DeadlineKind::Event(idle) => return Ok(idle),
            DeadlineKind::IdleTimeout => format!("nothing was read or written for {limit:?}"),
            DeadlineKind::WriteStall => {
                (self.outbox.info.event_loop().shared.counters.stalled_peers).increment();
                format!("the peer has taken no output for {limit:?}")
            }
            DeadlineKind::CloseTimeout if life.is_flushed() && awaiting == Awaiting::Handlers => {
                format!("a handler has kept the channel from closing for {limit:?}")
            }
            DeadlineKind::CloseTimeout if life.is_flushed() && life.awaits_replies() => {
                format!("a clone of a context has kept the channel from closing for {limit:?}")
            }
            DeadlineKind::CloseTimeout | DeadlineKind::MaxAge => {
                format!("the peer has taken no output for {limit:?} while the channel was closing")
            }
        });
        let is_stuck_in_system = kind == DeadlineKind::IdleTimeout
            && self.gauge.unacknowledged(&self.transport) > Some(0);
        if (life.is_flushed() && !is_stuck_in_system) || life.is_over() {
            return Err(timeout);
        }
        // Output that has not moved for so long is not worth waiting for.
        self.outbox.end_with(LifeEvent::Aborted, timeout);
        Err(self.outbox.closed_error())
    }
}
