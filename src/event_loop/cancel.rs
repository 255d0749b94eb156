//! How a task ends unfinished. Every abort, drain and teardown comes through here.
//!
//! A task is never just dropped. It is polled one last time, and told to drop its future. So every
//! task ends in the same place, where panics are caught and its handle gets an answer.

use std::cell::Cell;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use super::budget;
use super::id::LoopId;
use super::role::{Cut, Role, TaskTag};

/// The right to poll a task once. Pass it to [`run`] or to [`cancel`].
pub(crate) type Runnable = async_task::Runnable<TaskMeta>;

/// Raise it and wake the task, and the task is cancelled. Many tasks may share one.
///
/// A wake-up from another thread is lost if it falls between [`run`]'s look at the flag and the poll,
/// when the task still counts as queued. So the task's own loop must wake it too.
pub(crate) type AbortFlag = Arc<AtomicBool>;

/// What a task's waker, its handle and its loop all need to know.
pub(crate) struct TaskMeta {
    pub(crate) tag: TaskTag,
    pub(crate) event_loop: LoopId,
    /// Allocated when somebody first asks for the power to abort.
    aborted: OnceLock<AbortFlag>,
}

impl TaskMeta {
    #[inline]
    pub(crate) fn new(tag: TaskTag, event_loop: LoopId, aborted: Option<AbortFlag>) -> Self {
        Self {
            tag,
            event_loop,
            aborted: aborted.map_or_else(OnceLock::new, OnceLock::from),
        }
    }

    pub(crate) fn abort_flag(&self) -> AbortFlag {
        self.aborted.get_or_init(Arc::default).clone()
    }

    #[inline]
    fn is_aborted(&self) -> bool {
        // Relaxed: whoever raises the flag wakes the task afterwards, and a wake-up synchronises.
        let flag = self.aborted.get();
        flag.is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

/// Why a task is cancelled.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Cancellation {
    Aborted,
    /// Its step of a shutdown has run out of time.
    OutOfTime,
    LoopStopped,
    /// The task never reached its loop. It has not run, and may be dropped on any thread.
    NeverArrived,
}

thread_local! {
    /// async-task does not show a future its metadata, so `cancel` passes its reason through here.
    static REASON: Cell<Option<Cancellation>> = const { Cell::new(None) };
    /// Whether unfinished work is being dropped.
    static IS_CANCELLING: Cell<bool> = const { Cell::new(false) };
    /// The task that is being polled or cancelled.
    static RUNNING: Cell<Option<TaskTag>> = const { Cell::new(None) };
    /// The tasks that this thread's loop cancels when they are next woken.
    static CUT: Cell<Cut> = const { Cell::new(Cut::Nothing) };
}

/// Polls a task, or cancels it if it has been aborted or cut.
#[inline]
pub(crate) fn run(runnable: Runnable) {
    let task = runnable.metadata();
    if CUT.get() == Cut::Nothing && !task.is_aborted() {
        as_task(task.tag, || runnable.run());
    } else {
        run_or_cancel(runnable);
    }
}

#[cold]
fn run_or_cancel(runnable: Runnable) {
    let task = runnable.metadata();
    if CUT.get().covers(task.tag) {
        cancel(runnable, Cancellation::OutOfTime);
    } else if task.is_aborted() {
        cancel(runnable, Cancellation::Aborted);
    } else {
        as_task(task.tag, || runnable.run());
    }
}

/// Returns what was cut before.
pub(super) fn replace_cut(cut: Cut) -> Cut {
    CUT.replace(cut)
}

pub(crate) fn current_cut() -> Cut {
    CUT.get()
}

pub(crate) fn cancel(runnable: Runnable, reason: Cancellation) {
    REASON.set(Some(reason));
    cancelling(|| as_task(runnable.metadata().tag, || runnable.run()));
}

/// Has [`is_cancelling`] say so while `drop_work` runs. That must not unwind.
pub(super) fn cancelling<T>(drop_work: impl FnOnce() -> T) {
    let outer = IS_CANCELLING.replace(true);
    drop_work();
    IS_CANCELLING.set(outer);
}

/// Whether the destructor that is running belongs to a task that is being dropped unfinished.
pub(crate) fn is_cancelling() -> bool {
    IS_CANCELLING.get()
}

/// Has [`running_task`] give `task` while `code` runs. Calls nest, since one task may cancel another
/// that never arrived, or turn a test channel's loop.
#[inline]
pub(crate) fn as_task<T>(task: TaskTag, code: impl FnOnce() -> T) -> T {
    struct Outer(Option<TaskTag>);

    impl Drop for Outer {
        #[inline]
        fn drop(&mut self) {
            RUNNING.set(self.0);
        }
    }

    let _outer = Outer(RUNNING.replace(Some(task)));
    code()
}

#[inline]
pub(crate) fn running_task() -> Option<TaskTag> {
    RUNNING.get()
}

/// Whose work the calling code does. Nothing tells who has spawned a task of tokio's, and a
/// connection may wait for one, as for a WebSocket's. So on a group they all count as handlers'.
#[inline]
pub(crate) fn current_role() -> Role {
    match RUNNING.get() {
        Some(task) => task.role(),
        None if budget::is_foreign_task_of_a_group() => Role::ForHandler,
        None => Role::Program,
    }
}

/// Why the task whose poll has just begun must drop its future, if it must.
#[inline]
pub(super) fn take_reason() -> Option<Cancellation> {
    REASON.get().inspect(|_| REASON.set(None))
}
