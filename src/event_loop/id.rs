//! A loop's id, and the id of the loop that the calling thread runs.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering};

thread_local! {
    static CURRENT: Cell<LoopId> = const { Cell::new(LoopId(0)) };
}

/// A number that no other loop has had. A later loop has a higher one.
///
/// Tasks and timers hold an id rather than a handle, which spares each of them two updates of a
/// reference count that they all share.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LoopId(pub(super) u64);

impl LoopId {
    pub(super) fn next() -> Self {
        static LOOPS: AtomicU64 = AtomicU64::new(1);
        Self(LOOPS.fetch_add(1, Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        CURRENT.get() == self
    }

    /// Returns the id that was current before.
    pub(super) fn make_current(self) -> Self {
        CURRENT.replace(self)
    }
}
