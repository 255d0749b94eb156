//! Whether a peer is still taking bytes. The stall deadline, relays and endings ask here.
//!
//! The system can hold megabytes, and says "writable" only when much of that has gone. So a slow
//! peer may go on reading for long after the last write that succeeded. No event tells of that: only
//! a change in the length of the system's queue does.

use std::time::Instant;

/// When output last moved. It is handed the time and the readings, and does no I/O.
pub(crate) struct Delivery {
    moved_at: Instant,
    /// The system's queue at the last look, if there has been one since the last write.
    queued: Option<usize>,
}

impl Delivery {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            moved_at: now,
            queued: None,
        }
    }

    pub(crate) fn moved_at(&self) -> Instant {
        self.moved_at
    }

    #[inline]
    pub(crate) fn note_written(&mut self, now: Instant) {
        *self = Self::new(now);
    }

    /// Takes the reading that the next [`look`](Self::look) is compared with, unless there is one.
    #[cfg(feature = "hyper")]
    pub(crate) fn watch(&mut self, queued: impl FnOnce() -> Option<usize>) {
        self.queued.get_or_insert_with(|| queued().unwrap_or(0));
    }

    /// Returns whether output has moved since the last reading. With none to compare with, any
    /// queue gets the benefit of the doubt.
    pub(crate) fn look(&mut self, now: Instant, queued: Option<usize>) -> bool {
        let queued = queued.unwrap_or(0);
        let moved = self.queued.replace(queued).unwrap_or(0) != queued;
        if moved {
            self.moved_at = now;
        }
        moved
    }
}
