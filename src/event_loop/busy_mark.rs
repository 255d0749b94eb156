//! Since when a loop has been at work without a break, for any thread to read.

use std::time::{Duration, Instant};

use super::counters::Counter;
use crate::sys;

/// A turn takes about a millisecond, so one that lasts this long is stuck in a poll.
const STUCK_AFTER: Duration = Duration::from_millis(25);

pub(crate) struct BusyMark {
    origin: Instant,
    /// One more than the nanoseconds from `origin`, or zero while the loop waits.
    since: Counter,
}

impl BusyMark {
    pub(super) fn new() -> Self {
        Self {
            origin: sys::now(),
            since: Counter::default(),
        }
    }

    #[inline]
    pub(super) fn set(&self, now: Instant) {
        self.since.set((now - self.origin).as_nanos() as u64 + 1);
    }

    #[inline]
    pub(super) fn clear(&self) {
        self.since.set(0);
    }

    pub(crate) fn is_stuck(&self) -> bool {
        let since = self.since.get().checked_sub(1).map(Duration::from_nanos);
        since.is_some_and(|since| sys::now() - self.origin >= since + STUCK_AFTER)
    }
}
