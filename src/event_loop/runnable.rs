//! How a task gets into a loop's queues: once when it is submitted, and again at each wake-up.

use std::cell::Cell;
use std::sync::{Arc, OnceLock};

use super::counters::TaskCounts;
use super::error::Cause;
use super::handle::Message;
use super::sync::{AtomicBool, Ordering};
use super::{EventLoop, LoopId, SpawnError, TaskInfo, Ticket, local};

/// The right to poll a task once. It is never just dropped: see [`cancel`].
pub(crate) type Runnable = async_task::Runnable<TaskMeta>;

/// What a task's waker, its handle and its loop all need to know.
pub(crate) struct TaskMeta {
    event_loop: LoopId,
    /// Allocated when somebody first asks for the power to abort.
    aborted: OnceLock<Arc<AtomicBool>>,
}

impl TaskMeta {
    #[inline]
    pub(crate) fn new(event_loop: LoopId) -> Self {
        Self {
            event_loop,
            aborted: OnceLock::new(),
        }
    }

    pub(crate) fn abort_flag(&self) -> Arc<AtomicBool> {
        self.aborted.get_or_init(Arc::default).clone()
    }

    #[inline]
    fn is_aborted(&self) -> bool {
        // Relaxed: whoever sets the flag wakes the task afterwards, and a wake-up synchronises.
        self.aborted
            .get()
            .is_some_and(|flag| flag.load(Ordering::Relaxed))
    }
}

/// What the poll of a task is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Poll,
    /// Drop the future. This is the task's own loop.
    Cancel,
    /// Drop the future. It has never run, and this is not its loop.
    Disown,
}

thread_local! {
    static ORDER: Cell<Order> = const { Cell::new(Order::Poll) };
}

/// Polls a task, or ends it if it has been aborted.
#[inline]
pub(crate) fn run(runnable: Runnable) {
    if runnable.metadata().is_aborted() {
        cancel(runnable);
    } else {
        runnable.run();
    }
}

/// Ends a task unfinished, by polling it with the order to drop its future. So every task
/// completes in the same place, where panics are caught and its handle gets an answer.
pub(crate) fn cancel(runnable: Runnable) {
    ORDER.set(Order::Cancel);
    runnable.run();
}

#[inline]
pub(super) fn take_order() -> Order {
    ORDER.replace(Order::Poll)
}

impl Message {
    /// Disposes of a message that will never reach its loop.
    pub(super) fn disown(self) {
        if let Self::Run(runnable) = self {
            ORDER.set(Order::Disown);
            runnable.run();
        }
    }
}

/// What waking a task does. It captures nothing, which spares async-task a reference count.
#[inline(always)]
pub(crate) fn schedule(runnable: Runnable) {
    let event_loop = runnable.metadata().event_loop;
    if event_loop.is_current() {
        local::with(|local| local.enqueue(runnable));
    } else {
        let sent = event_loop.send(Message::Run(runnable));
        debug_assert!(
            sent.is_ok(),
            "an inbox closes only after every task that can be woken is gone"
        );
    }
}

impl EventLoop {
    /// Decides whether the loop takes one more task, and starts its thread if need be.
    ///
    /// The runtime's own tasks are not `limited`: their number is bounded by other means.
    #[inline(always)]
    pub(crate) fn admit(&self, info: TaskInfo, limited: bool) -> Result<Ticket, SpawnError> {
        if self.is_stopping() {
            return Err(self.refusal(Cause::ShutDown));
        }
        self.ensure_started()?;
        let limit = self
            .shared
            .family
            .config
            .max_pending_tasks
            .filter(|_| limited);
        if let Some(limit) = limit
            && self.shared.counters.pending.increment() >= limit as u64
        {
            self.shared.counters.pending.decrement();
            return Err(self.refusal(Cause::Full { limit }));
        }
        Ok(Ticket::new(
            info,
            limit.is_some(),
            self.shared.probe.is_some(),
        ))
    }

    /// Queues an admitted task for its first poll.
    #[inline(always)]
    pub(crate) fn launch(&self, runnable: Runnable, background: bool) -> Result<(), SpawnError> {
        let counts = self.shared.counters.tasks(background);
        if self.in_event_loop() {
            counts.spawned_here.add(1);
            local::with(|local| local.task_queue.borrow_mut().push_back(runnable));
            return Ok(());
        }
        self.launch_remotely(runnable, counts)
    }

    #[inline(never)]
    fn launch_remotely(&self, runnable: Runnable, counts: &TaskCounts) -> Result<(), SpawnError> {
        counts.spawned_remotely.increment();
        // A task from another thread is `Send` and has never run, so it may be dropped here.
        self.send(Message::Run(runnable)).map_err(|refused| {
            counts.spawned_remotely.decrement();
            refused.disown();
            self.refusal(Cause::ShutDown)
        })
    }
}
