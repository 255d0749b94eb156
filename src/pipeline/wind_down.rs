//! The time between a pipeline's last message and its EOF: waiting for the replies that are under
//! way, and sending them.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

use super::Idle;
use super::input::Input;
use super::outbox::Phase;
use super::wire::Wire;
use crate::event_loop::clock::after;
use crate::event_loop::io_error::timed_out;
use crate::time::{self, Sleep};

pub(super) struct WindDown {
    /// Runs out after the close timeout, unless bytes go out.
    patience: Sleep,
    unacknowledged: Option<usize>,
    /// Whether input is thrown away, after which no other protocol can take over.
    discards: bool,
}

impl WindDown {
    pub(super) fn new(wire: &Wire<impl AsyncWrite + Unpin>) -> Self {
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
        wire: &mut Wire<impl AsyncRead + AsyncWrite + Unpin>,
        input: &mut Input,
    ) -> Poll<Option<Idle>> {
        if self.discards {
            wire.outbox.cancel_switch();
        }
        if !wire.outbox.is_held() {
            wire.outbox.enter(Phase::Closing);
        }
        let wrote = wire.pump(cx);
        if let Poll::Ready(timeout) = wire.poll_timeout(cx) {
            wire.outbox.fail(timeout);
        }
        if wire.outbox.phase() == Phase::Closed {
            return Poll::Ready(None);
        }

        let unacknowledged = (wire.unacknowledged)(&wire.transport);
        if std::mem::replace(&mut self.unacknowledged, unacknowledged) != unacknowledged || wrote {
            self.patience
                .reset(after(time::now(), wire.close_timeout()));
        }
        if !wire.outbox.is_switching() {
            if wire.outbox.phase() == Phase::Draining && wire.outbox.take_writer_idle() {
                return Poll::Ready(Some(Idle::Writer));
            }
            // A peer may not begin to read until it has sent all that it meant to.
            self.discards = true;
            input.discard(cx, &mut wire.transport);
        }
        wire.outbox.driver_waits(cx.waker());

        ready!(Pin::new(&mut self.patience).poll(cx));
        let limit = wire.close_timeout();
        let problem = if wire.outbox.is_flushed() && wire.outbox.is_held() {
            format!("a clone of a context has kept the channel from closing for {limit:?}")
        } else {
            format!("the peer has taken no output for {limit:?} while the channel was closing")
        };
        wire.outbox.fail(timed_out(problem));
        Poll::Ready(None)
    }
}
