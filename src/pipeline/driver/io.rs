//! The side of a pipeline that goes on whatever its handlers are doing: output, deadlines, and
//! watching for the end.
//!
//! Every poll of a pipeline begins with [`PipelineIo::run_io`], and every poll that waits ends with
//! [`PipelineIo::poll_deadline`]. The `stages` that they pass are all the outbound ones.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::transport::TransportIo;
use crate::event_loop::{LatchWait, budget};
use crate::io_error::{is_tls_hang_up, timed_out};
use crate::net::CloseReason;
use crate::pipeline::input::poll_charged;
use crate::pipeline::state::deadlines::{DeadlineKind, Idle};
use crate::pipeline::state::life::{Exit, LifeEvent, Phase};
use crate::pipeline::state::queue::{PutBoundary, QueuedFile};
use crate::pipeline::state::shared::{HandlerCall, StateOwner};

/// The state is dropped first, so that the transport's drop knows whether its output is whole.
pub(super) struct PipelineIo<T> {
    pub(super) state: StateOwner,
    pub(super) transport: T,
    pub(super) shutdown: Option<LatchWait>,
}

impl<T: TransportIo> PipelineIo<T> {
    /// Runs the handlers' `work`, and keeps the connection going whenever that waits.
    ///
    /// A timeout or an abort drops the work, and is the error.
    pub(super) async fn run_handlers<R>(
        &mut self,
        stages: &dyn PutBoundary,
        mut work: Pin<&mut impl Future<Output = R>>,
    ) -> io::Result<R> {
        let mut has_waited = false;
        poll_fn(|cx| {
            self.state.note_driver_runs();
            // The work may be waiting for this output to go.
            if std::mem::replace(&mut has_waited, true) {
                self.run_io(cx, stages);
            }
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(result));
            }
            self.run_io(cx, stages);
            self.watch_input(cx);
            if self.state.life().phase == Phase::Aborted {
                return Poll::Ready(Err(self.state.closed_error()));
            }
            self.poll_timeout(cx).map(Err)
        })
        .await
    }

    // Output.

    /// Takes in what other tasks have asked for, and writes what it can without waiting.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(super) fn run_io(&mut self, cx: &mut Context<'_>, stages: &dyn PutBoundary) {
        self.state.note_driver_runs();
        if (self.shutdown.as_mut()).is_some_and(|it| it.poll_set(cx.waker()).is_ready())
            && self.transport.finish_input(cx, &self.state)
        {
            self.state.end_input(CloseReason::Shutdown);
        }
        self.state.collect_mail(cx.waker());
        if !self.state.life().is_over() && !self.state.is_at_rest() {
            self.write_out(cx, stages);
        }
        if let Some(mut events) = self.state.events_if_any() {
            events.watch(cx);
        }
    }

    fn write_out(&mut self, cx: &mut Context<'_>, stages: &dyn PutBoundary) {
        let mut wrote = false;
        let (output, has_yielded) = budget::apart(|| self.poll_output(cx, stages, &mut wrote));
        let state = &self.state;
        let mut queue = state.queue.borrow_mut();
        let is_blocked = output.is_pending() && !has_yielded;
        if is_blocked || queue.bytes_len() == 0 {
            queue.return_buffer();
        }
        // A wait for the disk is not the peer's fault.
        let waits_for_disk = is_blocked
            && (queue.front()).is_some_and(|it: &mut QueuedFile| it.file.waits_for_disk());
        drop(queue);
        if let Poll::Ready(Err(error)) = output {
            state.fail(error);
        }
        if let Some(mut deadlines) = state.deadlines_if_any().filter(|_| wrote) {
            deadlines.note_written();
        }
        state.report_backlog(is_blocked && !waits_for_disk);
    }

    #[inline]
    fn poll_output(
        &mut self,
        cx: &mut Context<'_>,
        stages: &dyn PutBoundary,
        wrote: &mut bool,
    ) -> Poll<io::Result<()>> {
        let (state, transport) = (&self.state, &mut self.transport);
        state.flush_stages(stages);
        loop {
            if state.life().is_flushed && state.life().phase == Phase::Flushing {
                // Mail that was accepted just before the close still comes before the trailers.
                state.write_all_mail();
                match state.life().exit {
                    Exit::Reset => state.flush_stages(stages),
                    _ if state.is_moving() => state.flush_stages(stages),
                    _ => state.close_stages(stages),
                }
            }
            if state.life().is_flushed || state.life().is_over() {
                break;
            }
            if state.queue.borrow().weight() == 0 || state.is_flush_due() {
                ready!(transport.poll_flush_output(cx))?;
                state.note_flushed();
            } else {
                // A transport from another crate may be ready for ever, and knows of no budget.
                ready!(budget::poll_spend(cx));
                if state.note_sent(ready!(transport.poll_output(cx, state))?) {
                    // Mail gets a turn among the writers that now go on.
                    state.write_mail(1);
                    state.flush_stages(stages);
                }
            }
            // A flush counts too: a transport with a buffer of its own may only then have written.
            *wrote = true;
        }
        if state.life().phase == Phase::Flushing {
            match state.life().exit {
                Exit::Switch => {}
                Exit::Reset => state.cut_short(),
                // Everything has been flushed. If this fails, the peer has only left first.
                Exit::Undecided | Exit::Eof => _ = ready!(transport.poll_end_output(cx)),
            }
            state.note(LifeEvent::OutputEnded);
        }
        Poll::Ready(Ok(()))
    }

    // Input.

    /// Reads once. Resolves to `false` at EOF.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(super) fn poll_read(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        let (state, transport) = (&self.state, &mut self.transport);
        let read = ready!(poll_charged(cx, |cx| transport.poll_input(cx, state)));
        if read.is_ok() {
            self.state.note_read();
        }
        Poll::Ready(read)
    }

    /// Acts on the result of a read for the handlers: notes an EOF, or fails the pipeline at an error.
    #[inline]
    pub(super) fn finish_read(&self, read: io::Result<bool>) {
        let is_between_frames = || self.state.with_input(|input| input.is_between_frames());
        let has_more = match read {
            Ok(has_more) => has_more,
            // Between frames, a TLS peer that leaves without a close_notify has cut no message short.
            Err(error) if is_tls_hang_up(&error) && is_between_frames() => {
                self.state.info.note_closing(CloseReason::PeerHungUp);
                false
            }
            Err(error) => return self.state.fail(error),
        };
        self.state.with_input(|input| input.set_at_eof(!has_more));
    }

    /// Deals with the input while the handlers are busy.
    fn watch_input(&mut self, cx: &mut Context<'_>) {
        self.state.with_input(|input| input.shrink());
        let life = self.state.life();
        if life.is_open() {
            self.read_ahead(cx);
        } else if !life.is_flushed && !life.is_over() {
            // Unless output is stuck, the input is kept: the handlers may yet switch protocol.
            self.discard_input(cx);
        }
    }

    /// Looks for the peer's EOF or reset, for whoever awaits `Context::closing`.
    pub(super) fn read_ahead(&mut self, cx: &mut Context<'_>) {
        while self.state.is_closing_awaited()
            && self.state.life().is_open()
            && !self.state.life().has_peer_ended
        {
            if self.transport.is_input_full(&self.state) {
                // Input is still unread before the peer's EOF, so `PeerEnded` must not be noted yet.
                if self.state.info.has_peer_closed(cx.waker()) {
                    self.state.resolve_closing();
                }
                return;
            }
            match self.poll_read(cx) {
                Poll::Pending => return,
                Poll::Ready(Ok(true)) => self.state.input_waits.set(true),
                Poll::Ready(Err(error)) if !is_tls_hang_up(&error) => self.state.fail(error),
                // The next read for the handlers finds the EOF again.
                Poll::Ready(_) => self.state.note(LifeEvent::PeerEnded),
            }
        }
    }

    /// Throws away what has arrived, since a peer may not begin to read until it has sent all that
    /// it meant to. A failure counts as the end: if it matters to the replies, a write reports it.
    pub(super) fn discard_input(&mut self, cx: &mut Context<'_>) {
        if self.state.life().exit == Exit::Switch {
            return;
        }
        self.state.note(LifeEvent::InputDiscarded);
        while !self.state.life().has_peer_ended
            && let Poll::Ready(read) = self.poll_read(cx)
        {
            if !matches!(read, Ok(true)) {
                self.state.note(LifeEvent::PeerEnded);
            }
        }
    }

    // Deadlines.

    /// Resolves to an idle event, or to the error of a timeout. Otherwise the driver now waits.
    /// It is `reading` if it has just tried to read for the handlers, and found nothing.
    #[inline]
    pub(super) fn poll_deadline(
        &self,
        cx: &mut Context<'_>,
        reading: bool,
    ) -> Poll<io::Result<Idle>> {
        if (!self.state.life().is_open() || self.state.deadlines_if_any().is_some())
            && let Poll::Ready(due) = self.poll_due(cx, reading)
        {
            return Poll::Ready(due);
        }
        self.state.note_driver_waits(cx.waker());
        Poll::Pending
    }

    /// As `poll_deadline`, but an idle event is kept until the handlers are free.
    pub(super) fn poll_timeout(&self, cx: &mut Context<'_>) -> Poll<io::Error> {
        loop {
            match ready!(self.poll_deadline(cx, false)) {
                Ok(_) => self.state.deadlines().owes_writer_idle = true,
                Err(timeout) => return Poll::Ready(timeout),
            }
        }
    }

    #[inline(never)]
    fn poll_due(&self, cx: &mut Context<'_>, reading: bool) -> Poll<io::Result<Idle>> {
        let state = &self.state;
        loop {
            let (life, mut deadlines) = (state.life(), state.deadlines());
            let output_waits = !life.is_flushed && !life.is_over();
            if !life.is_open() {
                deadlines.watch_last_message(output_waits);
            }
            let (kind, period) = ready!(deadlines.poll_due(cx, &state.info, reading, output_waits));
            drop(deadlines);
            match kind {
                DeadlineKind::Event(idle) => return Poll::Ready(Ok(idle)),
                DeadlineKind::MaxAge if life.is_open() => {
                    state.info.event_loop().shared.counters.aged_out.increment();
                    state.end_input(CloseReason::MaxAge);
                    cx.waker().wake_by_ref();
                }
                DeadlineKind::MaxAge => {}
                _ => return Poll::Ready(Err(self.time_out(kind, period))),
            }
        }
    }

    #[cold]
    fn time_out(&self, kind: DeadlineKind, limit: Duration) -> io::Error {
        let (state, is_idle) = (&self.state, kind == DeadlineKind::IdleTimeout);
        let life = state.life();
        let timeout = timed_out(if is_idle {
            format!("nothing was read or written for {limit:?}")
        } else if life.is_flushed && state.call.get() != HandlerCall::None {
            format!("a handler has kept the channel from closing for {limit:?}")
        } else if life.is_flushed && state.awaits_late_replies() {
            format!("a clone of a context has kept the channel from closing for {limit:?}")
        } else {
            format!("the peer has taken no output for {limit:?} while the channel was closing")
        });
        let is_stuck = !life.is_flushed || is_idle && state.info.queued_bytes() > Some(0);
        if is_stuck && !life.is_over() {
            // Output that has not moved for so long is not worth waiting for.
            state.abort_for(CloseReason::Stalled, timeout);
            return state.closed_error();
        }
        if is_idle {
            state.end_input(CloseReason::Idle);
        }
        timeout
    }
}
