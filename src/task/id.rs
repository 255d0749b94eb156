//! A task's id, and the id of the task that is running.

use std::cell::Cell;
use std::fmt;
use std::num::NonZeroU64;

use crate::event_loop::cancel;
use crate::sys::Serial;

/// A number that no other task in the process has had, or will have.
///
/// Ids can be sorted, but their order is not that in which the tasks were spawned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(pub(super) NonZeroU64);

impl Id {
    /// Each thread takes ids a block at a time, so that loops do not contend for the counter.
    #[inline]
    pub(super) fn next() -> Self {
        const BLOCK: u64 = 1024;
        static NEXT_BLOCK: Serial = Serial::new();
        thread_local! {
            /// A multiple of `BLOCK` when the thread has no ids left.
            static LAST: Cell<u64> = const { Cell::new(0) };
        }

        let mut last = LAST.get();
        if last.is_multiple_of(BLOCK) {
            last = NEXT_BLOCK.next() * BLOCK;
        }
        let id = NonZeroU64::MIN.saturating_add(last);
        LAST.set(id.get());
        Self(id)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The id of the running task.
///
/// A task is running while its future is polled or dropped. The future of
/// [`block_on`](crate::block_on) counts as a task.
///
/// ```
/// use loopgroup::task;
///
/// # loopgroup::block_on(async {
/// let handle = task::spawn_local(async { task::id() });
/// assert_eq!(handle.id(), handle.await?);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// Panics where [`try_id`] gives `None`.
#[must_use]
#[track_caller]
pub fn id() -> Id {
    try_id().expect("`task::id` was called outside a loopgroup task: use `task::try_id` there")
}

/// The [`id`] of the running task, or `None` outside a task. A
/// [blocking job](super::spawn_blocking) is outside, and so is a tokio task, even on a loop's thread.
///
/// ```
/// assert_eq!(loopgroup::task::try_id(), None);
/// ```
#[must_use]
pub fn try_id() -> Option<Id> {
    cancel::running_task().map(|task| Id(task.id()))
}
