//! How a pipeline's writers add to its queue, wait at its watermarks, and wait for a flush.

use std::panic::resume_unwind;
use std::{io, mem};

use bytes::Bytes;

use super::life::LifeEvent;
use super::queue::{Boundary, Put, PutBoundary, WriteQueue};
use super::shared::{OutboundState, PipelineState, TransportKind};
use crate::io_error::invalid;
use crate::net::FileSender;
use crate::panic;
use crate::pipeline::handles::errors::copy_of;
use crate::pipeline::handles::mailbox::{WritePromise, send_result};
use crate::sys::udp::Route;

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
        peer: Option<Route>,
    ) -> io::Result<()> {
        if peer.is_some() || self.kind() == TransportKind::Datagrams {
            std::hint::cold_path();
            return self.put_datagram(stages, message, peer);
        }
        self.outbound.set(OutboundState::Written);
        let mut has_touched_held = false;
        let result = self.append(|queue| {
            queue.take_has_touched_held();
            (stages.put(message, &self.info, queue))
                .inspect_err(|_| has_touched_held = queue.take_has_touched_held())
        });
        if has_touched_held && let Err(error) = &result {
            self.lose_output(copy_of(error));
        }
        result
    }

    /// Queues what another channel's encoder has made.
    #[inline]
    pub(super) fn put_encoded(&self, bytes: &Bytes) -> io::Result<()> {
        self.append(|queue| {
            queue.borrow_buffer().put_cloned(bytes);
            Ok(())
        })
    }

    /// Flushes the stages behind each write, even after a panic, so that none keeps a part of it for another peer.
    #[inline(never)]
    fn put_datagram<M>(
        &self,
        stages: &dyn Put<M>,
        message: M,
        peer: Option<Route>,
    ) -> io::Result<()> {
        if self.kind() != TransportKind::Datagrams {
            let problem = "only a datagram pipeline can write `to` an address";
            return Err(invalid(problem));
        }
        self.append(|queue| {
            queue.extras().target = peer;
            let put = panic::catch(|| stages.put(message, &self.info, queue));
            let flushed = stages.put_boundary(Boundary::Flush, &self.info, queue);
            put.unwrap_or_else(|panic| resume_unwind(panic))?;
            flushed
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

    /// Has `stages`, which must be all of the pipeline's outbound ones, pass on what they hold.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(crate) fn flush_stages(&self, stages: &dyn PutBoundary) {
        if self.outbound.get() == OutboundState::Written {
            self.put_boundary(stages, Boundary::Flush);
            self.outbound.set(OutboundState::Flushed);
        }
    }

    /// Has the stages write their trailers, once. A datagram pipeline has none, since no peer would be theirs.
    pub(crate) fn close_stages(&self, stages: &dyn PutBoundary) {
        if self.outbound.replace(OutboundState::Closed) != OutboundState::Closed
            && self.kind() != TransportKind::Datagrams
        {
            self.put_boundary(stages, Boundary::Close);
        }
    }

    /// An error here has no writer to go to, and output is lost, so it ends the connection.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    fn put_boundary(&self, stages: &dyn PutBoundary, at: Boundary) {
        let is_needed = at == Boundary::Close || self.outbound.get() == OutboundState::Written;
        if is_needed
            && !self.life().is_over()
            && let Err(error) = self.append(|queue| stages.put_boundary(at, &self.info, queue))
        {
            self.lose_output(error);
        }
    }

    #[cold]
    fn lose_output(&self, error: io::Error) {
        self.note(LifeEvent::Queued);
        self.fail(error);
    }

    /// Has `write` add to the queue: all that it wants to, or on an error or a panic nothing.
    #[inline]
    fn append(&self, write: impl FnOnce(&mut WriteQueue) -> io::Result<()>) -> io::Result<()> {
        /// Takes the write back when it is dropped. A panic may end only the writer's task, while the channel goes on.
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
    pub(crate) async fn wait_writable(&self) {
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
        let Some(extras) = extras.filter(|it| excess <= it.overtaking_weight.get()) else {
            return false;
        };
        extras.overtaking_weight.set(0);
        extras.resumed.take().inspect(|latch| _ = latch.set());
        true
    }

    /// Answers `promise` when what `stages` hold and what is queued now have gone out, whatever is
    /// queued behind that.
    pub(crate) fn flush(&self, stages: &dyn PutBoundary, promise: WritePromise) {
        self.put_boundary(stages, Boundary::Flush);
        if self.life().is_flushed {
            return send_result(promise, Ok(()));
        } else if self.life().is_over() {
            return send_result(promise, Err(self.closed_error()));
        }
        let mark = self.extras().sent.get() + self.queue.borrow().weight() as u64;
        let mut flushes = self.extras().flushes.borrow_mut();
        if flushes.len() == flushes.capacity() {
            // Waits that time out must not pile up behind a stalled peer. The room that is made
            // keeps this sweep rare.
            flushes.retain(|(_, promise)| !promise.is_canceled());
            let left = flushes.len();
            flushes.reserve(left);
        }
        flushes.push_back((mark, promise));
    }

    /// Whether somebody waits only for the transport to be flushed.
    #[inline]
    pub(crate) fn is_flush_due(&self) -> bool {
        self.extras.get().is_some_and(|it| {
            (it.flushes.borrow().front()).is_some_and(|(mark, _)| *mark <= it.sent.get())
        })
    }

    /// The transport has flushed all that it has taken.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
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
        while let Some((_, promise)) = { extras.flushes.borrow_mut().pop_front_if(is_due) } {
            send_result(promise, result());
        }
    }
}
