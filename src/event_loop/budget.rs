//! The budget that makes a task yield even though everything it awaits is ready.

use std::cell::Cell;
use std::task::{Context, Poll, Waker};

/// Operations that one poll of one task may complete.
pub(super) const PER_POLL: i64 = 64;
/// Threads that run no loop have nobody to be fair to.
const UNLIMITED: i64 = i64::MAX;
/// A poll that is refused this often, and for a waker other than its task's, holds an executor of
/// its own. That executor polls again at once, and no refusal will ever reach the loop.
const MOST_REFUSALS: i64 = 10_000;

/// How a loop treats another executor's tasks, while it has left its thread to them.
#[derive(Clone, Copy)]
pub(super) struct ForeignTasks {
    /// Decides whether such a task gets a new budget, or must yield.
    pub(super) refill: fn(&Waker) -> Poll<()>,
    pub(super) is_of_a_group: bool,
}

thread_local! {
    /// Below zero, it counts refusals.
    static LEFT: Cell<i64> = const { Cell::new(UNLIMITED) };
    /// What the waker of the task that was polled last points to.
    static TASK: Cell<*const ()> = const { Cell::new(std::ptr::null()) };
    /// Set while another executor's tasks have the thread, whose polls the loop does not see.
    static FOREIGN_TASKS: Cell<Option<ForeignTasks>> = const { Cell::new(None) };
}

#[inline]
pub(super) fn refill(task: &Waker) {
    LEFT.set(PER_POLL);
    TASK.set(task.data());
}

/// Whether `waker` is the running task's own, and not that of a combinator or another executor.
#[inline]
pub(crate) fn is_running_task(waker: &Waker) -> bool {
    std::ptr::eq(TASK.get(), waker.data())
}

/// Tells the running task apart from all other live ones. tokio's tasks have no such address.
#[cfg(feature = "hyper")]
pub(super) fn address_of_running_task() -> Option<usize> {
    Some(TASK.get().addr()).filter(|address| *address != 0)
}

#[inline]
pub(super) fn is_foreign_task_of_a_group() -> bool {
    cfg!(feature = "tokio-runtime") && FOREIGN_TASKS.get().is_some_and(|it| it.is_of_a_group)
}

/// Runs a loop that may be inside a task of tokio's. That task's budget would run out, and tokio
/// would then put every wake-up off until a yield that never comes.
pub(crate) fn free_of_tokios<T>(run_loop: impl FnOnce() -> T) -> T {
    #[cfg(feature = "tokio-runtime")]
    let run_loop = || {
        let call = std::pin::pin!(tokio::task::coop::unconstrained(async { run_loop() }));
        match call.poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => unreachable!("the call awaits nothing"),
        }
    };
    run_loop()
}

/// What was left of a budget when its thread entered a loop. Dropping it puts that back.
pub(super) struct SavedBudget(i64, Option<ForeignTasks>);

impl SavedBudget {
    pub(super) fn lift() -> Self {
        Self(LEFT.replace(UNLIMITED), FOREIGN_TASKS.take())
    }

    #[cfg(feature = "tokio-runtime")]
    pub(super) fn refilled_by(foreign: ForeignTasks) -> Self {
        TASK.set(std::ptr::null());
        Self(LEFT.replace(PER_POLL), FOREIGN_TASKS.replace(Some(foreign)))
    }
}

impl Drop for SavedBudget {
    fn drop(&mut self) {
        LEFT.set(self.0);
        FOREIGN_TASKS.set(self.1);
        TASK.set(std::ptr::null());
    }
}

#[inline]
pub(crate) fn is_spent() -> bool {
    LEFT.get() <= 0
}

/// Whether an operation has been sent away in this poll. If so, a `Pending` may be only that.
#[inline]
pub(crate) fn has_refused() -> bool {
    LEFT.get() < 0
}

/// Sends the task to the back of the queue if tokio would refuse it an operation.
pub(crate) fn poll_tokio_has_some(_cx: &Context<'_>) -> Poll<()> {
    #[cfg(feature = "tokio-runtime")]
    if !tokio::task::coop::has_budget_remaining() {
        _cx.waker().wake_by_ref();
        return Poll::Pending;
    }
    Poll::Ready(())
}

/// Runs `io` on a fresh budget, and charges the task for one operation. Also returns whether `io`
/// ran out. This keeps one half of a task, however busy, from starving the other.
#[inline]
pub(crate) fn apart<T>(io: impl FnOnce() -> T) -> (T, bool) {
    let left = LEFT.replace(PER_POLL);
    let result = (io(), has_refused());
    LEFT.set(left - i64::from(left > 0));
    result
}

/// Pays for one operation. Ask [`is_spent`] or [`poll_proceed`] first.
#[inline]
pub(crate) fn spend() {
    LEFT.set(LEFT.get().wrapping_sub(1));
}

/// Sends the task to the back of the queue if it cannot pay for another operation.
#[inline]
pub(crate) fn poll_proceed(cx: &Context<'_>) -> Poll<()> {
    if is_spent() {
        return refuse(cx.waker());
    }
    Poll::Ready(())
}

/// Pays for one operation, or sends the task to the back of the queue.
#[inline]
pub(crate) fn poll_spend(cx: &Context<'_>) -> Poll<()> {
    poll_proceed(cx).map(|()| spend())
}

/// Pays more for an operation that has moved far more than a read's 64 KiB.
pub(crate) fn spend_on_bytes(count: usize) {
    let left = LEFT.get();
    LEFT.set((left - (count >> 16) as i64).max(left.min(0)));
}

#[cold]
fn refuse(waker: &Waker) -> Poll<()> {
    if let Some(foreign) = FOREIGN_TASKS.get() {
        let granted = (foreign.refill)(waker);
        LEFT.set(if granted.is_ready() { PER_POLL } else { -1 });
        return granted;
    }
    if LEFT.get() <= -MOST_REFUSALS && !is_running_task(waker) {
        LEFT.set(UNLIMITED);
    }
    spend();
    waker.wake_by_ref();
    Poll::Pending
}
