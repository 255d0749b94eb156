//! The handle to a loop, and the state behind it that any thread may touch.

use std::hash::{Hash, Hasher};
use std::sync::atomic::AtomicU8;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use super::busy_mark::BusyMark;
use super::cancel::{self, Cancellation, Runnable};
use super::config::LoopConfig;
use super::counters::Counters;
use super::error::{Cause, Refusals, SpawnError};
use super::id::LoopId;
use super::inbox::{Inbox, Pushed};
use super::metrics::Metrics;
use super::notices::Notices;
use super::task_list::{PollTracker, TaskList};
use super::tokio_runtime::TokioRuntime;
use crate::panic::Contained;
use crate::sync::{Mutex, Ordering, fence, lock};
use crate::sys::thread::CpuClock;
use crate::sys::{self, Backend, Selector, SelectorHandle};

/// A handle to one event loop: a thread with its own selector, task queues and timers.
///
/// Handles are cheap to clone and work from any thread. They compare equal when they lead to the
/// same loop, and they do not keep its [group](crate::EventLoopGroup) alive.
///
/// ```
/// use loopgroup::{EventLoop, EventLoopGroup};
///
/// let group = EventLoopGroup::new(2)?;
/// let event_loop = group.next();
/// let ran_on = loopgroup::block_on(event_loop.spawn(async { EventLoop::current() }))?;
/// assert_eq!(ran_on, Some(event_loop));
/// # std::io::Result::Ok(())
/// ```
///
/// # Fairness
///
/// A loop works in turns. Each turn asks the selector, records all readiness before any task
/// runs, and fires the timers that are due. It then serves three queues, each first in, first out:
///
/// 1. tasks woken by I/O or a timer,
/// 2. tasks spawned or woken by other threads,
/// 3. tasks spawned or woken by the loop's own tasks.
///
/// Each queue gets [its share](crate::GroupBuilder::io_ratio) of 2,000 polls or one millisecond,
/// and overruns its time by at most 32 polls. So none can starve another. A task that finds its
/// channels and timers always ready yields after 64 operations. Nothing interrupts a poll, though:
/// code that blocks, or that never reaches one of these operations, holds up the whole loop.
#[derive(Clone)]
pub struct EventLoop {
    pub(crate) shared: Arc<Shared>,
}

/// Where a loop or a group is in its life. States only ever advance, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum State {
    /// Nothing has been submitted, so there is no thread yet.
    NotStarted,
    /// Taking and running work.
    Running,
    /// A graceful shutdown is going through its steps. Work is still taken and run.
    ShuttingDown,
    /// Work is refused, and what is left is being dropped.
    ShutDown,
    /// Every task has been dropped and the selector is closed.
    Terminated,
}

/// Where a loop's thread is in its life. The phases only advance, except that a start which fails
/// goes back to `NotStarted`.
#[derive(Clone, Copy)]
enum ThreadPhase {
    NotStarted,
    /// The thread factory has been called, and has not returned.
    Starting,
    Running,
    /// Submissions are refused, and the loop's current turn is its last.
    Stopping,
    Terminated,
}

/// What a loop tells its group, or whoever else has made it.
pub(crate) trait LoopObserver: Send + Sync {
    /// The loop has its first work. Some thread must now run a `Driver` for it.
    fn needs_thread(self: Arc<Self>, event_loop: &EventLoop) -> io::Result<()>;
    /// The loop is shutting down, and has just run out of the tasks that this step waits for.
    fn has_drained(&self) {}
    fn has_died(&self) {}
    fn has_terminated(&self) {}
}

pub(super) enum Message {
    Run(Runnable),
    /// Bookkeeping that only the loop's thread may do, such as cancelling a timer.
    Call(Box<dyn FnOnce() + Send>),
}

/// The only user code that a `Message::Call` can run.
pub(super) const CALL_CULPRIT: &str = "the destructor of a waker or a future";

impl Message {
    /// Disposes of a message that will never reach its loop.
    pub(super) fn abandon(self) {
        if let Self::Run(task) = self {
            cancel::cancel(task, Cancellation::NeverArrived);
        }
    }
}

type Hook = Box<dyn FnOnce() + Send>;

pub(crate) struct Shared {
    id: LoopId,
    pub(crate) config: LoopConfig,
    pub(super) observer: Arc<dyn LoopObserver>,
    pub(crate) counters: Counters,
    pub(crate) busy: Arc<BusyMark>,
    pub(super) cpu: CpuClock,
    pub(crate) refusals: Refusals,
    pub(crate) tasks: TaskList,
    pub(crate) poll_tracker: Option<Arc<PollTracker>>,
    pub(crate) tokio: TokioRuntime,
    pub(crate) selector: SelectorHandle,
    pub(super) inbox: Inbox<Message>,
    shutdown_hooks: Mutex<Vec<Contained<Hook>>>,
    /// A [`ThreadPhase`]. Only `Terminated` publishes other data, so the other accesses are relaxed: it
    /// is the inbox that decides whether a message is accepted.
    phase: AtomicU8,
    /// Other submitters wait here while the phase is `Starting`.
    start_lock: Mutex<()>,
    /// The selector, until the loop's thread takes it.
    pub(super) unclaimed_selector: Mutex<Option<Selector>>,
    cause_of_death: OnceLock<String>,
}

impl EventLoop {
    /// Opens the selector. The thread starts on first use.
    pub(crate) fn open(config: LoopConfig, observer: Arc<dyn LoopObserver>) -> io::Result<Self> {
        let (owned, selector) = Selector::open(config.backend, config.tokio_task.is_none())?;
        let poll_tracker = config.stall_threshold.map(|_| Arc::default());
        let busy = Arc::new(BusyMark::new());
        let shared = Arc::new(Shared {
            id: LoopId::next(),
            tokio: TokioRuntime::open(&config, poll_tracker.as_ref(), &busy)?,
            busy,
            cpu: CpuClock::default(),
            poll_tracker,
            config,
            observer,
            counters: Counters::default(),
            refusals: Refusals::default(),
            tasks: TaskList::default(),
            selector,
            inbox: Inbox::new(),
            shutdown_hooks: Mutex::default(),
            phase: AtomicU8::new(ThreadPhase::NotStarted as u8),
            start_lock: Mutex::new(()),
            unclaimed_selector: Mutex::new(Some(owned)),
            cause_of_death: OnceLock::new(),
        });
        Ok(Self { shared })
    }

    /// Whether the calling thread is this loop's.
    #[inline]
    pub fn in_event_loop(&self) -> bool {
        self.id().is_current()
    }

    /// The loop's name, which is also its thread's: the group's name, a dash and the index.
    pub fn name(&self) -> &str {
        &self.shared.config.name
    }

    /// The loop's position in its group's [`loops`](crate::EventLoopGroup::loops).
    pub fn index(&self) -> usize {
        self.shared.config.index
    }

    /// The back end that the loop runs on.
    pub fn backend(&self) -> Backend {
        self.shared.config.backend
    }

    /// Where the loop is in its life.
    pub fn state(&self) -> State {
        if self.has_reached(ThreadPhase::Terminated) {
            fence(Ordering::Acquire); // Pairs with `terminate`.
            State::Terminated
        } else if self.is_stopping() {
            State::ShutDown
        } else if self.notices().begun.is_set() {
            State::ShuttingDown
        } else if self.has_started() {
            State::Running
        } else {
            State::NotStarted
        }
    }

    /// Reads this loop's counters.
    pub fn metrics(&self) -> Metrics {
        let mut metrics = Metrics::read(&self.shared.counters);
        metrics.queue_depth += self.shared.inbox.len() as u64;
        metrics.tasks_refused = self.shared.refusals.count.get();
        metrics.dead_loops = self.cause_of_death().is_some().into();
        let tokio = self.shared.tokio.read();
        metrics.cpu_time = self.shared.cpu.read();
        metrics.tokio_tasks = tokio.live_tasks;
        metrics.busy_time = metrics.busy_time.max(tokio.busy_time);
        metrics
    }

    /// Has `hook` run on this loop when its group begins to shut down, gracefully or not.
    ///
    /// Hooks run once, in the order in which they were added. A graceful shutdown waits for the
    /// tasks that they spawn. A hook counts as work: a loop that never started does so to run it.
    ///
    /// # Errors
    ///
    /// Fails if the shutdown has already begun.
    pub fn on_shutdown(&self, hook: impl FnOnce() + Send + 'static) -> Result<(), SpawnError> {
        let mut hooks = lock(&self.shared.shutdown_hooks);
        // A shutdown changes the state before it takes this lock, so it finds every accepted hook.
        if self.state() >= State::ShuttingDown {
            return Err(self.refusal(Cause::ShutDown));
        }
        hooks.push(Contained::new(Box::new(hook)));
        Ok(())
    }

    #[inline]
    pub(crate) fn id(&self) -> LoopId {
        self.shared.id
    }

    #[inline]
    pub(crate) fn notices(&self) -> &Arc<Notices> {
        &self.shared.config.notices
    }

    /// Whether the loop has been in one turn for so long that a poll must be holding it up.
    pub(crate) fn is_stuck(&self) -> bool {
        self.shared.busy.is_stuck()
    }

    /// Whether the loop sleeps in its selector, has no thread yet, or waits for its thread to exit.
    pub(crate) fn is_idle(&self) -> bool {
        self.shared.inbox.is_asleep() || !self.has_started()
    }

    /// Hands a message to the loop, or gives it back if the loop has ended.
    #[inline]
    pub(super) fn send(&self, message: Message) -> Result<(), Message> {
        if self.shared.inbox.push(message)? == Pushed::MustWake {
            self.wake();
        }
        Ok(())
    }

    pub(crate) fn wake(&self) {
        if let Err(error) = self.shared.selector.wake() {
            log!(error, "cannot wake event loop {}: {error}", self.name());
        }
    }

    #[cold]
    pub(super) fn refusal(&self, cause: Cause) -> SpawnError {
        let death = self.cause_of_death().map(|why| Cause::Died(why.to_owned()));
        SpawnError::new(self.name(), death.unwrap_or(cause))
    }

    /// The error of an operation on one of this loop's channels, once the loop has stopped.
    #[cold]
    pub(crate) fn stopped_error(&self) -> io::Error {
        io::Error::other(format!(
            "this channel belongs to event loop {}, which has stopped; a channel never moves to another",
            self.name()
        ))
    }

    #[inline]
    fn has_reached(&self, phase: ThreadPhase) -> bool {
        self.shared.phase.load(Ordering::Relaxed) >= phase as u8
    }

    /// Returns whether the phase was `from`.
    fn change_phase(&self, from: ThreadPhase, to: ThreadPhase) -> bool {
        let (phase, order) = (&self.shared.phase, Ordering::Relaxed);
        (phase.compare_exchange(from as u8, to as u8, order, order)).is_ok()
    }

    // Starting.

    pub(crate) fn has_started(&self) -> bool {
        self.has_reached(ThreadPhase::Running)
    }

    /// Checks that the loop takes work from the calling thread, and starts its thread if need be.
    /// If that start fails the loop stays as it was, and the next submission tries again.
    #[inline]
    pub(crate) fn ensure_running(&self) -> Result<(), SpawnError> {
        if !self.shared.selector.is_of_this_process() {
            return Err(SpawnError::new(self.name(), Cause::OtherProcess));
        }
        if self.shared.phase.load(Ordering::Relaxed) == ThreadPhase::Running as u8 {
            return Ok(());
        }
        self.start()
    }

    #[cold]
    fn start(&self) -> Result<(), SpawnError> {
        // A stopping loop refuses at once, and does not wait for a factory that is still at work.
        let _one_at_a_time = (!self.is_stopping()).then(|| lock(&self.shared.start_lock));
        if !self.change_phase(ThreadPhase::NotStarted, ThreadPhase::Starting) {
            return match self.is_stopping() {
                true => Err(self.refusal(Cause::ShutDown)),
                false => Ok(()),
            };
        }
        let Err(error) = self.shared.observer.clone().needs_thread(self) else {
            self.change_phase(ThreadPhase::Starting, ThreadPhase::Running);
            return Ok(());
        };
        if !self.change_phase(ThreadPhase::Starting, ThreadPhase::NotStarted) {
            // `stop` has been called meanwhile, and counts on the thread that did not start.
            self.terminate_without_thread();
        }
        Err(self.refusal(Cause::NoThread(error)))
    }

    // Ending.

    pub(crate) fn has_shutdown_hooks(&self) -> bool {
        !lock(&self.shared.shutdown_hooks).is_empty()
    }

    pub(crate) fn run_shutdown_hooks(&self) {
        let hooks = std::mem::take(&mut *lock(&self.shared.shutdown_hooks));
        for hook in hooks {
            sys::thread::run_hook("a shutdown hook", || hook.into_inner()());
        }
    }

    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        self.has_reached(ThreadPhase::Stopping)
    }

    /// Returns whether the loop has, or is about to get, a thread that will end it.
    pub(super) fn refuse_work(&self) -> bool {
        let before = (self.shared.phase).fetch_max(ThreadPhase::Stopping as u8, Ordering::Relaxed);
        before != ThreadPhase::NotStarted as u8
    }

    /// Makes the loop's current turn its last. A loop that has no thread ends at once.
    pub(crate) fn stop(&self) {
        if self.refuse_work() {
            // The message publishes the phase, and gets the loop out of its selector.
            let _ = self.send(Message::Call(Box::new(|| {})));
        } else {
            self.terminate_without_thread();
        }
    }

    /// Why the loop ended, if nobody asked it to.
    pub(crate) fn cause_of_death(&self) -> Option<&str> {
        self.shared.cause_of_death.get().map(String::as_str)
    }

    /// Has the loop refuse all work, and give `cause` as the reason.
    pub(crate) fn declare_dead(&self, cause: String) {
        let cause = self.shared.cause_of_death.get_or_init(|| cause);
        self.refuse_work();
        log!(error, "event loop {} died: {cause}", self.name());
        self.shared.observer.has_died();
    }

    /// Ends a stopping loop that no driver will run. No task has ever been polled, so all that is
    /// queued is `Send` and may be dropped here.
    pub(crate) fn terminate_without_thread(&self) {
        self.shared.inbox.close().for_each(Message::abandon);
        let counters = &self.shared.counters;
        for counts in [
            &counters.foreground,
            &counters.background,
            &counters.serving,
        ] {
            counts.ended.set(counts.spawned());
        }
        lock(&self.shared.unclaimed_selector).take();
        self.shared.tokio.drop_tasks();
        self.terminate();
    }

    /// Marks a loop that has done its last work as asleep, so that no drain takes it for stuck
    /// while its thread exits.
    pub(crate) fn mark_exiting(&self) {
        self.shared.inbox.fall_asleep();
    }

    /// The last step of every loop, whether or not it ever ran. A second call does nothing.
    pub(crate) fn terminate(&self) {
        self.shared.selector.close();
        // Release pairs with `state`.
        let terminated = ThreadPhase::Terminated as u8;
        if self.shared.phase.swap(terminated, Ordering::Release) != terminated {
            self.shared.observer.has_terminated();
        }
    }
}

impl PartialEq for EventLoop {
    fn eq(&self, other: &Self) -> bool {
        self.id() == other.id()
    }
}

impl Eq for EventLoop {}

impl Hash for EventLoop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.id().hash(state);
    }
}

impl fmt::Debug for EventLoop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoop")
            .field("name", &self.name())
            .field("state", &self.state())
            .finish()
    }
}
