//! Joining two channels, and how that ends.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;
use std::{fmt, io};

use futures_io::{AsyncRead, AsyncWrite};

use super::copy::{Copier, RelayEnd, RelayOutput};
use super::delivery::{AsChannel, Delivery};
use super::info::Channel;
use super::linger::CLOSE_TIMEOUT;
use super::scratch;
use crate::event_loop::clock::after;
use crate::io_error::timed_out;
use crate::task::{ShuttingDown, entry::shutting_down};
use crate::time::{self, Sleep};

/// No event tells of an acknowledgement, so it is looked for this often.
const LOOK_PERIOD: Duration = Duration::from_millis(20);

/// Copies two channels to each other as [`copy_bidirectional`](super::copy_bidirectional) does, and
/// gives the two byte counts.
///
/// On Linux, if both are [plain TCP](Channel::as_plain_tcp), large transfers go through a pipe by
/// `splice`, with no copy. An idle relay holds no buffer and no pipe: a loop's relays share two
/// spare ones. A relay cannot tell where a message ends, so it holds up a drain until the timeout,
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
/// Fails if either channel does. The other's peer first gets all that had been sent, unless it takes
/// none of that for 30 s. If that was cut short it is then [reset](Channel::reset_on_drop), so that it
/// does not pass for the whole.
///
/// # Panics
///
/// The future panics if it needs a timer on a thread that runs no loop: for an idle timeout or a
/// grace period, or after a failure.
///
/// # Cancel safety
///
/// Dropping the future loses what has been read and not delivered, and resets each channel whose
/// output had not ended.
pub fn relay<A, B>(a: A, b: B) -> Relay<A, B>
where
    A: Channel + AsyncRead + AsyncWrite + Unpin,
    B: Channel + AsyncRead + AsyncWrite + Unpin,
{
    let (a, b) = (
        RelayEnd(a, AsChannel::of_channel()),
        RelayEnd(b, AsChannel::of_channel()),
    );
    Relay {
        copier: Copier::new(a, b, true),
        outputs: [RelayOutput::CutShort; 2],
        watch: None,
        grace: None,
        failure: None,
    }
}

/// The future of [`relay`].
#[must_use = "a relay does nothing unless it is awaited"]
pub struct Relay<A, B> {
    copier: Copier<A, B>,
    outputs: [RelayOutput; 2],
    /// For the idle timeout, and after a failure for the last output.
    watch: Option<Box<ProgressWatch>>,
    grace: Option<Box<Grace>>,
    failure: Option<io::Error>,
}

struct Grace {
    shutting_down: ShuttingDown,
    period: Duration,
    timer: Option<Sleep>,
}

impl Grace {
    fn poll_over(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        if self.timer.is_none() {
            ready!(Pin::new(&mut self.shutting_down).poll(cx));
        }
        let period = self.period;
        ready!(Pin::new(self.timer.get_or_insert_with(|| time::sleep(period))).poll(cx));
        let problem = format!("the relay was still open {period:?} into a shutdown");
        Poll::Ready(io::Error::new(io::ErrorKind::ConnectionAborted, problem))
    }
}

struct ProgressWatch {
    limit: Duration,
    timer: Sleep,
    delivery: Delivery,
    copied: u64,
}

impl ProgressWatch {
    fn new(limit: Duration) -> Box<Self> {
        Box::new(Self {
            limit,
            timer: time::sleep(Duration::ZERO),
            delivery: Delivery::new(time::now()),
            copied: 0,
        })
    }

    /// Resolves once nothing has moved for the limit. `queued` is read at least once a `period`.
    fn poll_still(
        &mut self,
        cx: &mut Context<'_>,
        period: Duration,
        queued: impl Fn() -> usize,
    ) -> Poll<()> {
        loop {
            ready!(Pin::new(&mut self.timer).poll(cx));
            let now = time::now();
            self.delivery.look(now, Some(queued()));
            let deadline = after(self.delivery.moved_at(), self.limit);
            if deadline <= now {
                return Poll::Ready(());
            }
            self.timer.reset(deadline.min(after(now, period)));
        }
    }
}

impl<A, B> Relay<A, B>
where
    A: Channel + AsyncRead + AsyncWrite + Unpin,
    B: Channel + AsyncRead + AsyncWrite + Unpin,
{
    /// Fails with `TimedOut` once no byte has moved either way for this long. There is none by default.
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
        self.watch = Some(ProgressWatch::new(limit));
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

    fn poll_idle(&mut self, cx: &mut Context<'_>) -> Poll<io::Error> {
        let (Some(watch), copier) = (&mut self.watch, &self.copier) else {
            return Poll::Pending;
        };
        if std::mem::replace(&mut watch.copied, copier.copied()) != copier.copied() {
            watch.delivery.note_written(time::now());
        }
        let queued = || {
            [copier.a.0.queued_bytes(), copier.b.0.queued_bytes()]
                .iter()
                .flatten()
                .sum()
        };
        ready!(watch.poll_still(cx, Duration::MAX, queued));
        Poll::Ready(timed_out(format!(
            "nothing was relayed for {:?}",
            watch.limit
        )))
    }

    /// A reset, or input that comes after the drop, would destroy what the system has not delivered.
    fn poll_delivered(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let Copier { a, b, .. } = &mut self.copier;
        let [to_a, to_b] = &mut self.outputs;
        let owed = owed_to(&mut a.0, to_a, cx) + owed_to(&mut b.0, to_b, cx);
        match &mut self.watch {
            Some(watch) if owed > 0 => watch.poll_still(cx, LOOK_PERIOD, || owed),
            _ => Poll::Ready(()),
        }
    }
}

/// Also discards input, since the peer may not read until it has written.
fn owed_to<C>(channel: &mut C, output: &mut RelayOutput, cx: &mut Context<'_>) -> usize
where
    C: Channel + AsyncRead + Unpin,
{
    if *output != RelayOutput::Broken {
        match scratch::poll_discard(channel, cx) {
            Poll::Ready(Ok(1..)) => cx.waker().wake_by_ref(),
            Poll::Ready(Ok(0)) if *output == RelayOutput::Whole => return 0,
            Poll::Ready(Err(_)) => *output = RelayOutput::Broken,
            Poll::Ready(Ok(0)) | Poll::Pending => {}
        }
    }
    match output {
        RelayOutput::Broken => 0,
        RelayOutput::Whole | RelayOutput::CutShort => channel.unacknowledged_bytes().unwrap_or(0),
    }
}

impl<A, B> Future for Relay<A, B>
where
    A: Channel + AsyncRead + AsyncWrite + Unpin,
    B: Channel + AsyncRead + AsyncWrite + Unpin,
{
    type Output = io::Result<(u64, u64)>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        if self.failure.is_none() {
            let copied = self.copier.poll(cx);
            self.outputs = self.copier.outputs();
            match copied {
                Poll::Ready(Ok(counts)) => return Poll::Ready(Ok(counts)),
                Poll::Ready(Err(error)) => self.failure = Some(error),
                Poll::Pending => match self.grace.as_mut().map(|it| it.poll_over(cx)) {
                    Some(Poll::Ready(error)) => self.failure = Some(error),
                    _ => return self.poll_idle(cx).map(Err),
                },
            }
            let idle = self.watch.as_ref().map_or(Duration::MAX, |it| it.limit);
            self.watch = Some(ProgressWatch::new(idle.min(CLOSE_TIMEOUT)));
        }
        ready!(self.poll_delivered(cx));
        Poll::Ready(Err(self.failure.take().expect("it has failed")))
    }
}

impl<A, B> Drop for Relay<A, B> {
    fn drop(&mut self) {
        let Copier { a, b, .. } = &self.copier;
        if self.outputs[0] == RelayOutput::CutShort {
            a.1.reset_on_drop(&a.0);
        }
        if self.outputs[1] == RelayOutput::CutShort {
            b.1.reset_on_drop(&b.0);
        }
    }
}

impl<A, B> fmt::Debug for Relay<A, B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay").finish_non_exhaustive()
    }
}
