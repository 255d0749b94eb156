//! Joining two channels.
//!
//! This file decides how a relay ends. [`transfer`] moves the bytes of one direction, and borrows from [`pipes`] to splice.

mod pipes;
mod transfer;

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, mem};

use futures_io::{AsyncRead, AsyncWrite};

use self::transfer::{Transfer, TransferStage};
use super::{Channel, ChannelInfo, CloseReason, Delivery};
use crate::event_loop::clock::after;
use crate::io_error::timed_out;
use crate::sys::tcp::DEFAULT_STALL_TIMEOUT;
use crate::task::{ShuttingDown, entry::shutting_down};
use crate::time::{self, Sleep};

/// Copies `a` to `b` and `b` to `a` until both have reached EOF, and gives the two byte counts in
/// that order.
///
/// When one side reaches EOF the other is closed for writing, and the opposite direction goes on. A
/// slow reader slows its writer down. To relay a stream that is no channel, put it in a
/// [`WithInfo`](super::WithInfo).
///
/// On Linux, if both are [plain TCP](Channel::as_plain_tcp), large transfers go through a pipe by
/// `splice`, with no copy. A loop's relays share at most eight pipes, and an idle relay holds no buffer.
/// A relay cannot tell where a message ends, so it holds up a drain until the timeout,
/// and [`run`](crate::run) then fails, unless it has a [grace period](Relay::shutdown_grace).
///
/// ```no_run
/// use loopgroup::net::{TcpChannel, relay};
/// use std::time::Duration;
///
/// async fn forward(client: TcpChannel) -> std::io::Result<()> {
///     let upstream = TcpChannel::connect("localhost:5432").await?;
///     let relay = relay(client, upstream).idle_timeout(Duration::from_secs(300));
///     relay.shutdown_grace(Duration::from_secs(5)).await.map(drop)
/// }
/// ```
///
/// # Errors
///
/// Fails if either channel does, also after it has sent EOF. The other's peer then gets all that
/// had been sent, and a reset behind it.
///
/// # Panics
///
/// With an idle timeout or a grace period, the future panics on a thread that runs no loop.
///
/// # Cancel safety
///
/// Dropping the future gives up each channel whose output had not ended.
#[doc(alias = "copy_bidirectional")]
pub fn relay<A, B>(a: A, b: B) -> Relay<A, B>
where
    A: Channel + AsyncRead + AsyncWrite + Unpin,
    B: Channel + AsyncRead + AsyncWrite + Unpin,
{
    Relay {
        a,
        b,
        there: Transfer::default(),
        back: Transfer::default(),
        back_goes_first: false,
        has_ended: false,
        idle: None,
        grace: None,
    }
}

/// The future of [`relay`].
#[must_use = "a relay does nothing unless it is awaited"]
pub struct Relay<A: Channel, B: Channel> {
    a: A,
    b: B,
    /// From `a` to `b`.
    there: Transfer,
    /// From `b` to `a`.
    back: Transfer,
    back_goes_first: bool,
    has_ended: bool,
    idle: Option<Box<IdleTimer>>,
    grace: Option<Box<Grace>>,
}

struct IdleTimer {
    limit: Duration,
    timer: Sleep,
    delivery: Delivery,
    copied: u64,
}

struct Grace {
    shutting_down: ShuttingDown,
    period: Duration,
    timer: Option<Sleep>,
}

impl<A: Channel, B: Channel> Relay<A, B> {
    /// Fails with `TimedOut`, and resets both peers, once no byte has moved either way for this long.
    /// There is none by default.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn idle_timeout(mut self, limit: Duration) -> Self {
        assert!(
            !limit.is_zero(),
            "a relay's idle timeout is zero: it must be at least 1ns"
        );
        self.idle = Some(Box::new(IdleTimer {
            limit,
            timer: time::sleep(Duration::ZERO),
            delivery: Delivery::new(time::now()),
            copied: 0,
        }));
        self
    }

    /// Ends the relay this long after [`shutting_down`] resolves, with `ConnectionAborted`. Its peers
    /// get what has been written to them and then a reset, as after any [failure](relay#errors). Keep the
    /// period below the shutdown's timeout, and a drain stays clean.
    pub fn shutdown_grace(mut self, period: Duration) -> Self {
        self.grace = Some(Box::new(Grace {
            shutting_down: shutting_down(),
            period,
            timer: None,
        }));
        self
    }

    /// Resolves if the relay has been idle for its timeout. Bytes that the system is still delivering
    /// count as moving.
    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let Some(idle) = &mut self.idle else {
            return Poll::Pending;
        };
        let copied = self.there.copied + self.back.copied;
        if mem::replace(&mut idle.copied, copied) != copied {
            idle.delivery.note_written(time::now());
        }
        loop {
            ready!(Pin::new(&mut idle.timer).poll(cx));
            let [a, b] = [self.a.info(), self.b.info()].map(ChannelInfo::delivery_mark);
            let now = time::now();
            idle.delivery.look(now, a.wrapping_add(b.rotate_left(32)));
            let deadline = after(idle.delivery.moved_at(), idle.limit);
            if deadline <= now {
                return Poll::Ready(timed_out(format!(
                    "nothing was relayed for {:?}",
                    idle.limit
                )));
            }
            idle.timer.reset(deadline);
        }
    }

    fn poll_grace(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let Some(grace) = &mut self.grace else {
            return Poll::Pending;
        };
        if grace.timer.is_none() {
            ready!(Pin::new(&mut grace.shutting_down).poll(cx));
        }
        let period = grace.period;
        ready!(Pin::new(grace.timer.get_or_insert_with(|| time::sleep(period))).poll(cx));
        let problem = format!("the relay was still open {period:?} into a shutdown");
        Poll::Ready(io::Error::new(ErrorKind::ConnectionAborted, problem))
    }

    /// Calls `end` for each channel whose output has not ended.
    fn end_unfinished(&self, end: fn(&ChannelInfo, CloseReason), reason: CloseReason) {
        for (channel, output) in [(self.a.info(), &self.back), (self.b.info(), &self.there)] {
            if !matches!(output.stage, TransferStage::Whole) {
                end(channel, reason);
            }
        }
    }
}

/// Takes the error of the channel `from`, once all that it had sent has been passed on to `other`.
fn take_failure(
    cx: &Context<'_>,
    (from, input): (&ChannelInfo, &mut Transfer),
    (other, output): (&ChannelInfo, &mut Transfer),
) -> Option<io::Error> {
    let is_reading = input.is_reading();
    let error = match (&mut input.stage, &mut output.stage) {
        (TransferStage::ReadFailed(error), _)
        | (
            TransferStage::Whole | TransferStage::WriteFailed { .. },
            TransferStage::WriteFailed { error, .. },
        ) => mem::replace(error, ErrorKind::Other.into()),
        _ if is_reading || !from.has_failed(cx.waker()) => return None,
        (TransferStage::Whole, _) => {
            from.note_closing(CloseReason::PeerReset);
            io::Error::new(
                ErrorKind::ConnectionReset,
                format!("{from} was reset after its EOF"),
            )
        }
        // Its last bytes wait for the other peer, which must not keep the relay for ever.
        _ => {
            other.limit_ending(DEFAULT_STALL_TIMEOUT);
            return None;
        }
    };
    other.cut_short(CloseReason::Failed);
    other.limit_ending(DEFAULT_STALL_TIMEOUT);
    from.abandon(CloseReason::Failed);
    Some(error)
}

impl<A, B> Future for Relay<A, B>
where
    A: Channel + AsyncRead + AsyncWrite + Unpin,
    B: Channel + AsyncRead + AsyncWrite + Unpin,
{
    type Output = io::Result<(u64, u64)>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.get_mut();
        let Self {
            a, b, there, back, ..
        } = this;
        // The two take turns at going first, since the first may use up the task's budget.
        this.back_goes_first = !this.back_goes_first;
        for goes_back in [this.back_goes_first, !this.back_goes_first] {
            match goes_back {
                true => back.advance(cx, b, a),
                false => there.advance(cx, a, b),
            }
        }
        let (a, b) = (a.info(), b.info());
        let result =
            if let (TransferStage::Whole, TransferStage::Whole) = (&there.stage, &back.stage) {
                Ok((there.copied, back.copied))
            } else if let Some(error) = take_failure(cx, (a, there), (b, back))
                .or_else(|| take_failure(cx, (b, back), (a, there)))
            {
                Err(error)
            } else if let Poll::Ready(error) = this.poll_grace(cx) {
                this.end_unfinished(ChannelInfo::cut_short, CloseReason::Shutdown);
                Err(error)
            } else {
                let error = ready!(this.poll_idle(cx));
                this.end_unfinished(ChannelInfo::abandon, CloseReason::Idle);
                Err(error)
            };
        this.has_ended = true;
        Poll::Ready(result)
    }
}

impl<A: Channel, B: Channel> Drop for Relay<A, B> {
    fn drop(&mut self) {
        if !self.has_ended {
            self.end_unfinished(ChannelInfo::abandon, CloseReason::Cut);
        }
    }
}

impl<A: Channel, B: Channel> fmt::Debug for Relay<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (a, b) = (self.a.info(), self.b.info());
        f.debug_tuple("Relay").field(a).field(b).finish()
    }
}
