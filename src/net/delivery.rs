//! Whether a peer is still taking bytes. The stall deadline, the ending and the idle timeouts ask here.
//!
//! The system can hold megabytes, and says "writable" only when much of that has gone. So a slow
//! peer may go on reading for long after the last write that succeeded. No event tells of that: only
//! a change between two readings of `ChannelInfo::delivery_mark` does.

use std::time::Instant;

/// When output last moved. It is handed the time and the readings, and does no I/O.
pub(crate) struct Delivery {
    moved_at: Instant,
    /// The reading at the last look, if there has been one since the last write.
    mark: Option<u64>,
}

impl Delivery {
    pub(crate) fn new(now: Instant) -> Self {
        Self {
            moved_at: now,
            mark: None,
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
    pub(crate) fn watch(&mut self, mark: impl FnOnce() -> u64) {
        self.mark.get_or_insert_with(mark);
    }

    /// Returns whether output has moved since the last reading. If there is no such reading, it
    /// counts as moved whenever some is queued.
    pub(crate) fn look(&mut self, now: Instant, mark: u64) -> bool {
        let moved = self.mark.replace(mark).unwrap_or(0) != mark;
        if moved {
            self.moved_at = now;
        }
        moved
    }
}
