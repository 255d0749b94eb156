//! What a loop counts. Metrics read these, and so does a graceful shutdown.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// How many reasons `net` has for a close.
pub(crate) const CLOSE_REASONS: usize = 14;

/// A number that only the loop's thread writes, so that counting is a plain load and store.
#[derive(Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn add(&self, amount: u64) {
        self.set(self.0.load(Ordering::Relaxed).wrapping_add(amount));
    }

    #[inline]
    pub(crate) fn set(&self, value: u64) {
        self.0.store(value, Ordering::Release); // Pairs with `get`.
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// A number that any thread writes. It has a cache line to itself.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct SharedCounter(AtomicU64);

impl SharedCounter {
    /// Returns the earlier value.
    #[inline]
    pub(crate) fn increment(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Release) // Pairs with `get`.
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.fetch_add(amount as u64, Ordering::Release); // Pairs with `get`.
    }

    #[inline]
    pub(crate) fn decrement(&self) {
        self.0.fetch_sub(1, Ordering::Release); // Pairs with `get`.
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Ordering::Acquire)
    }
}

/// Tasks in and out. A task is counted in before it is queued, and out after it has been dropped.
///
/// A reader that takes `ended` first and `spawned` second therefore never misses a live task,
/// and that holds for sums over several loops too.
#[derive(Default)]
pub(crate) struct TaskCounts {
    pub(super) spawned_here: Counter,
    pub(super) spawned_remotely: SharedCounter,
    pub(super) ended: Counter,
}

impl TaskCounts {
    pub(crate) fn spawned(&self) -> u64 {
        self.spawned_here.get() + self.spawned_remotely.get()
    }

    pub(crate) fn ended(&self) -> u64 {
        self.ended.get()
    }

    pub(crate) fn live(&self) -> u64 {
        let ended = self.ended();
        self.spawned().saturating_sub(ended)
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) foreground: TaskCounts,
    pub(crate) background: TaskCounts,
    /// The foreground tasks that are handlers or come from one. They are counted there too.
    pub(crate) serving: TaskCounts,
    pub(crate) turns: Counter,
    pub(crate) polls: Counter,
    pub(super) queued: Counter,
    pub(super) timers: Counter,
    pub(super) wake_ups: Counter,
    pub(crate) busy_nanos: Counter,
    pub(super) panics: Arc<AtomicU64>,
    /// Tasks that wait for their first poll. Kept only under a limit.
    pub(super) pending: SharedCounter,
    /// Open channels, and those promised to the loop.
    pub(crate) channels: SharedCounter,
    pub(crate) stalls: SharedCounter,
    pub(crate) off_loop_polls: SharedCounter,
    pub(crate) blocking_queued: SharedCounter,
    pub(crate) blocking_running: SharedCounter,
    pub(crate) pooled_idle: Counter,
    pub(crate) zero_copy_bytes: SharedCounter,
    pub(crate) throttle_waits: SharedCounter,
    pub(crate) aged_out: SharedCounter,
    pub(crate) stalled_peers: SharedCounter,
    /// Closed connections, by the number of their reason.
    pub(crate) closes: [AtomicU64; CLOSE_REASONS],
}

impl Counters {
    #[inline]
    pub(super) fn tasks(&self, background: bool) -> &TaskCounts {
        if background {
            &self.background
        } else {
            &self.foreground
        }
    }

    /// A number that changes whenever the loop gets on with anything.
    pub(crate) fn progress(&self) -> u64 {
        self.turns.get() + self.polls.get() + self.foreground.ended() + self.background.ended()
    }
}
