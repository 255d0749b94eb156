//! The time between a pipeline's last message and its EOF: waiting for the replies that are under
//! way, and sending them.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

use super::Idle;
use super::input::Input;
use super::outbox::Phase;
use super::writer::Writer;
use crate::event_loop::clock::after;
use crate::io_error::timed_out;
use crate::time::{self, Sleep};

pub(super) struct WindDown {
    /// Runs out after the close timeout, unless bytes go out.
    patience: Sleep,
    unacknowledged: Option<usize>,
    /// Whether input is thrown away, after which no other protocol can take over.
    discards: bool,
}

impl WindDown {
    pub(super) fn new(wire: &Writer<impl AsyncWrite + Unpin>) -> Self {
        Self {
            patience: time::sleep(wire.close_timeout()),
            unacknowledged: None,
            discards: false,
        }
    }

    /// Resolves to an event for the handlers, whose heartbeats keep the peer waiting for a slow
    /// reply, or to `None` when the outbox has closed.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        wire: &mut Writer<impl AsyncRead + AsyncWrite + Unpin>,
        input: &mut Input,
    ) -> Poll<Option<Idle>> {
        if self.discards {
            wire.outbox.cancel_switch();
        }
        if !wire.outbox.is_held() {
            wire.outbox.enter(Phase::Closing);
        }
        wire.pump(cx);
        if let Poll::Ready(timeout) = wire.poll_timeout(cx) {
            wire.outbox.fail(timeout);
        }
        if wire.outbox.phase() == Phase::Closed {
            return Poll::Ready(None);
        }

        self.note_progress(wire);
        if !wire.outbox.is_switching()
            && wire.outbox.phase() == Phase::Draining
            && wire.outbox.take_writer_idle()
        {
            return Poll::Ready(Some(Idle::Writer));
        }
        self.discard(cx, wire, input);
        wire.outbox.driver_waits(cx.waker());
        let awaited = wire.outbox.is_held().then_some("a clone of a context");
        let timeout = ready!(self.poll_patience(cx, wire, awaited));
        wire.outbox.fail(timeout);
        Poll::Ready(None)
    }

    /// Runs the handlers' `work` within the close timeout. A timeout drops it, and is the error.
    pub(super) async fn alongside<R>(
        &mut self,
        work: Pin<&mut impl Future<Output = R>>,
        wire: &mut Writer<impl AsyncRead + AsyncWrite + Unpin>,
        input: &mut Input,
    ) -> io::Result<R> {
        wire.alongside_within(work, |cx, wire| {
            self.note_progress(wire);
            // Unless output is stuck, the input is kept: the handlers may yet switch protocol.
            if !wire.outbox.is_flushed() {
                self.discard(cx, wire, input);
            }
            self.poll_patience(cx, wire, Some("a handler"))
        })
        .await
    }

    /// A peer may not begin to read until it has sent all that it meant to.
    fn discard(
        &mut self,
        cx: &mut Context<'_>,
        wire: &mut Writer<impl AsyncRead + Unpin>,
        input: &mut Input,
    ) {
        if !wire.outbox.is_switching() {
            self.discards = true;
            input.discard(cx, &mut wire.transport);
        }
    }

    fn note_progress(&mut self, wire: &Writer<impl AsyncWrite + Unpin>) {
        let wrote = wire.outbox.take_written();
        let unacknowledged = wire.gauge.queued(&wire.transport);
        if std::mem::replace(&mut self.unacknowledged, unacknowledged) != unacknowledged || wrote {
            self.patience
                .reset(after(time::now(), wire.close_timeout()));
        }
    }

    /// Resolves to the error of the close timeout, which blames `awaited` unless the peer is slow.
    fn poll_patience(
        &mut self,
        cx: &mut Context<'_>,
        wire: &Writer<impl AsyncWrite + Unpin>,
        awaited: Option<&str>,
    ) -> Poll<io::Error> {
        ready!(Pin::new(&mut self.patience).poll(cx));
        let limit = wire.close_timeout();
        Poll::Ready(timed_out(match awaited {
            Some(awaited) if wire.outbox.is_flushed() => {
                format!("{awaited} has kept the channel from closing for {limit:?}")
            }
            _ => {
                format!("the peer has taken no output for {limit:?} while the channel was closing")
            }
        }))
    }
}
