//! A stream of evenly spaced ticks.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_core::{FusedStream, Stream};

use super::{Sleep, now, sleep_until};
use crate::event_loop::clock::after;

/// Ticks at once, and then every `period`.
///
/// ```
/// use loopgroup::time::{MissedTicks, interval};
/// use std::time::Duration;
///
/// # loopgroup::block_on(async {
/// let mut ticks = interval(Duration::from_millis(2)).missed_ticks(MissedTicks::Burst);
/// let first = ticks.tick().await;
/// assert_eq!(ticks.tick().await - first, Duration::from_millis(2));
/// # });
/// ```
///
/// # Panics
///
/// Panics if `period` is zero.
#[track_caller]
pub fn interval(period: Duration) -> Interval {
    interval_at(now(), period)
}

/// Ticks at `start`, and then every `period`.
///
/// # Panics
///
/// Panics if `period` is zero.
#[track_caller]
pub fn interval_at(start: Instant, period: Duration) -> Interval {
    check_period(period);
    Interval {
        next: sleep_until(start),
        period,
        missed_ticks: MissedTicks::default(),
    }
}

#[track_caller]
pub(super) fn check_period(period: Duration) {
    assert!(
        !period.is_zero(),
        "the period is zero, which would keep the loop spinning: it must be at least 1ns"
    );
}

/// What an [`Interval`] does when it is polled so late that the following tick is due as well.
///
/// With a period of 10, and a consumer that is away from 0 to 35:
///
/// ```text
/// Burst   0 . . . 35 35 35 40 50
/// Skip    0 . . . 35       40 50
/// Delay   0 . . . 35          45 55
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum MissedTicks {
    /// Delivers every missed tick at once, so that the average rate holds.
    #[default]
    Burst,
    /// Drops the missed ticks, and keeps to the original schedule.
    Skip,
    /// Drops the missed ticks, and starts a new schedule from now.
    ///
    /// A tick that is late by less than a period misses none, and the schedule stays. tokio's
    /// `Delay` differs: it counts the next period from any tick that is over 5 ms late.
    Delay,
}

/// An endless [`Stream`] of the times at which its ticks were due. Made by [`interval`].
///
/// # Panics
///
/// Panics if it is polled on a thread that runs no loop.
#[derive(Debug)]
#[must_use = "streams do nothing unless polled"]
pub struct Interval {
    next: Sleep,
    period: Duration,
    missed_ticks: MissedTicks,
}

impl Interval {
    /// Chooses what missed ticks do. The default is [`MissedTicks::Burst`].
    pub fn missed_ticks(mut self, missed_ticks: MissedTicks) -> Self {
        self.missed_ticks = missed_ticks;
        self
    }

    /// The time between ticks.
    pub fn period(&self) -> Duration {
        self.period
    }

    /// Makes the next tick one period from now.
    pub fn reset(&mut self) {
        self.reset_after(self.period);
    }

    /// Makes the next tick due now. The later ones follow it at the period.
    pub fn reset_immediately(&mut self) {
        self.reset_at(now());
    }

    /// Makes the next tick `delay` from now. The later ones follow it at the period.
    ///
    /// ```
    /// use loopgroup::time;
    /// use std::time::Duration;
    ///
    /// # loopgroup::block_on(async {
    /// time::pause();
    /// let mut ticks = time::interval(Duration::from_secs(60));
    /// let start = ticks.tick().await;
    /// ticks.reset_after(Duration::from_secs(5));
    /// assert_eq!(ticks.tick().await - start, Duration::from_secs(5));
    /// assert_eq!(ticks.tick().await - start, Duration::from_secs(65));
    /// # });
    /// ```
    pub fn reset_after(&mut self, delay: Duration) {
        self.reset_at(after(now(), delay));
    }

    /// Makes the next tick due at `deadline`. The later ones follow it at the period.
    ///
    /// If `deadline` has passed, that tick comes at once, and [`MissedTicks`] decides about any
    /// others that would have been due since.
    pub fn reset_at(&mut self, deadline: Instant) {
        self.next.reset(deadline);
    }

    /// Waits for the next tick, and returns the time at which it was due.
    ///
    /// # Cancel safety
    ///
    /// No tick is lost if this future is dropped.
    pub async fn tick(&mut self) -> Instant {
        poll_fn(|cx| self.poll_tick(cx)).await
    }

    fn poll_tick(&mut self, cx: &mut Context<'_>) -> Poll<Instant> {
        ready!(Pin::new(&mut self.next).poll(cx));
        let due = self.next.deadline();
        self.next.reset(self.tick_after(due, now()));
        Poll::Ready(due)
    }

    fn tick_after(&self, due: Instant, now: Instant) -> Instant {
        let on_schedule = after(due, self.period);
        match self.missed_ticks {
            MissedTicks::Delay if on_schedule <= now => after(now, self.period),
            MissedTicks::Skip if on_schedule <= now => {
                let into_period = (now - due).as_nanos() % self.period.as_nanos();
                after(now, self.period - Duration::from_nanos(into_period as u64))
            }
            _ => on_schedule,
        }
    }
}

impl Stream for Interval {
    type Item = Instant;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Instant>> {
        self.poll_tick(cx).map(Some)
    }
}

impl FusedStream for Interval {
    fn is_terminated(&self) -> bool {
        false
    }
}
