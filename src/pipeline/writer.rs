//! The side of a pipeline that goes on whatever its handlers are doing: writing, timeouts, and
//! watching for a shutdown.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_io::AsyncWrite;

use super::outbox::{Outbox, Phase};
use super::timeouts::{Alarm, Timeouts};
use super::{Idle, output};
use crate::event_loop::{LatchWait, budget};
use crate::io_error::timed_out;
use crate::net::linger::CLOSE_TIMEOUT;

pub(super) struct Writer<T> {
    pub(super) transport: T,
    pub(super) gauge: crate::net::QueueGauge<T>,
    pub(super) outbox: Rc<Outbox>,
    pub(super) timeouts: Option<Box<Timeouts>>,
    pub(super) shutdown: LatchWait,
}

impl<T: AsyncWrite + Unpin> Writer<T> {
    /// Writes what it can without waiting.
    #[inline]
    pub(super) fn pump(&mut self, cx: &mut Context<'_>) {
        self.outbox.driver_runs();
        if self.shutdown.poll_set(cx.waker()).is_ready() {
            self.outbox.enter(Phase::Draining);
        }
        if self.outbox.phase() < Phase::Closed {
            let mut wrote = false;
            let output = self.poll_output(cx, &mut wrote);
            // A task that has used up its budget is told to wait too, through no fault of the peer's.
            let blocked = output.is_pending() && !budget::is_spent();
            if let Poll::Ready(Err(error)) = output {
                self.outbox.fail(error);
            }
            if wrote {
                self.outbox.note_written();
            }
            if let Some(timeouts) = &mut self.timeouts {
                if wrote {
                    timeouts.note_written();
                }
                if blocked {
                    timeouts.note_blocked(|| self.gauge.queued(&self.transport));
                }
            }
            self.outbox.for_each_outlet(|outlet| {
                outlet.set_peer_is_slow(blocked && !self.outbox.is_writable())
            });
        }
    }

    #[inline]
    fn poll_output(&mut self, cx: &mut Context<'_>, wrote: &mut bool) -> Poll<io::Result<()>> {
        let (outbox, mut transport) = (&*self.outbox, Pin::new(&mut self.transport));
        outbox.collect_letters(cx.waker(), false);
        if !outbox.is_flushed() {
            while !outbox.queue.borrow().is_empty() {
                ready!(output::poll_write_some(
                    cx,
                    transport.as_mut(),
                    &mut outbox.queue.borrow_mut()
                ))?;
                *wrote = true;
                let queued = outbox.queue.borrow().len();
                if outbox.resume_writers(queued) {
                    outbox.collect_letters(cx.waker(), true);
                }
            }
            output::release(&mut outbox.queue.borrow_mut());
            if outbox.phase() == Phase::Closed {
                return Poll::Ready(Ok(()));
            }
            ready!(transport.as_mut().poll_flush(cx))?;
            // A transport with a buffer of its own may only now have written.
            *wrote = true;
            outbox.mark_flushed();
        }
        if outbox.phase() == Phase::Closing {
            if !outbox.is_switching() {
                // Everything has been flushed. If this fails, the peer has only left first.
                let _ = ready!(transport.poll_close(cx));
            }
            outbox.enter(Phase::Closed);
        }
        Poll::Ready(Ok(()))
    }

    /// Resolves to an idle event, or to the error of a timeout.
    #[inline]
    pub(super) fn poll_alarm(
        &mut self,
        cx: &mut Context<'_>,
        reading: bool,
    ) -> Poll<io::Result<Idle>> {
        let Some(timeouts) = &mut self.timeouts else {
            return Poll::Pending;
        };
        let error = match ready!(timeouts.poll(cx, reading, || self.gauge.queued(&self.transport)))
        {
            (Alarm::Event(idle), _) => return Poll::Ready(Ok(idle)),
            (Alarm::IdleTimeout, limit) => {
                timed_out(format!("nothing was read or written for {limit:?}"))
            }
            (Alarm::WriteStall, limit) => {
                timed_out(format!("the peer has taken no output for {limit:?}"))
            }
        };
        // Output that has not moved for so long is not worth waiting for.
        if !self.outbox.is_flushed() {
            self.outbox.abort(super::outbox::copy_of(&error));
        }
        Poll::Ready(Err(error))
    }

    /// For while the pipeline is not reading. Resolves to the error of a timeout, and leaves an
    /// idle event in the outbox.
    pub(super) fn poll_timeout(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        loop {
            match ready!(self.poll_alarm(cx, false)) {
                Ok(_) => self.outbox.note_writer_idle(),
                Err(timeout) => return Poll::Ready(timeout),
            }
        }
    }

    /// Runs the handlers' `work`, and keeps the output flowing whenever that waits.
    ///
    /// A timeout or an abort drops the work, and is the error.
    pub(super) fn alongside<R>(
        &mut self,
        work: Pin<&mut impl Future<Output = R>>,
    ) -> impl Future<Output = io::Result<R>> {
        self.alongside_within(work, |_, _| Poll::Pending)
    }

    /// The same with one more timeout, `limit`, which is polled whenever the work waits.
    pub(super) async fn alongside_within<R>(
        &mut self,
        mut work: Pin<&mut impl Future<Output = R>>,
        mut limit: impl FnMut(&mut Context<'_>, &mut Self) -> Poll<io::Error>,
    ) -> io::Result<R> {
        let mut resumed = false;
        poll_fn(|cx| {
            self.outbox.driver_runs();
            // First, in case the work uses up the task's budget every time.
            if std::mem::replace(&mut resumed, true) {
                self.pump(cx);
            }
            if let Poll::Ready(result) = work.as_mut().poll(cx) {
                return Poll::Ready(Ok(result));
            }
            self.pump(cx);
            if self.outbox.is_aborted() {
                return Poll::Ready(Err(self.outbox.closed_error()));
            }
            if let Poll::Ready(timeout) = self.poll_timeout(cx) {
                return Poll::Ready(Err(timeout));
            }
            self.outbox.driver_waits(cx.waker());
            limit(cx, self).map(Err)
        })
        .await
    }

    pub(super) fn close_timeout(&self) -> Duration {
        self.timeouts
            .as_ref()
            .map_or(CLOSE_TIMEOUT, |timeouts| timeouts.close_timeout)
    }
}
