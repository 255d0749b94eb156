//! The handle to a loop, and the state behind it that any thread may touch.

use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use super::counters::Counters;
use super::error::Cause;
use super::inbox::{Inbox, Pushed};
use super::probe::Probe;
use super::selector::{Remote, Selector};
use super::sync::{AtomicBool, Mutex, Ordering, lock};
use super::thread::Startup;
use super::ticket::Roster;
use super::{Family, Local, LoopId, Runnable, SpawnError, local};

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
    /// Listeners are closed and tasks have been told. Work is still taken and run.
    ShuttingDown,
    /// Work is refused, and what is left is being dropped.
    ShutDown,
    /// Every task has been dropped and the selector is closed.
    Terminated,
}

pub(super) enum Message {
    Run(Runnable),
    /// Bookkeeping that only the loop may do, such as cancelling a timer.
    Chore(Box<dyn FnOnce(&Local) + Send>),
}

pub(super) type Hook = Box<dyn FnOnce() + Send>;

pub(crate) struct Shared {
    id: LoopId,
    pub(super) name: String,
    pub(super) index: usize,
    pub(crate) family: Arc<Family>,
    pub(crate) counters: Counters,
    pub(crate) probe: Option<Probe>,
    pub(super) inbox: Inbox<Message>,
    pub(super) remote: Remote,
    pub(super) roster: Mutex<Roster>,
    pub(super) shutdown_hooks: Mutex<Vec<Hook>>,
    pub(super) startup: Startup,
    /// Once set, submissions are refused and the loop's current turn is its last.
    pub(super) stopping: AtomicBool,
    /// Set when the loop has ended: to the cause, if it died.
    pub(super) ended: OnceLock<Result<(), String>>,
}

impl EventLoop {
    /// Opens the selector. The thread starts on first use.
    pub(crate) fn open(family: &Arc<Family>, name: String, index: usize) -> io::Result<Self> {
        let (selector, remote) = Selector::open()?;
        family.join();
        let shared = Shared {
            id: LoopId::next(),
            name,
            index,
            family: family.clone(),
            counters: Counters::default(),
            probe: family.config.stall_threshold.map(|_| Probe::default()),
            inbox: Inbox::new(),
            remote,
            roster: Mutex::default(),
            shutdown_hooks: Mutex::default(),
            startup: Startup::new(selector),
            stopping: AtomicBool::new(false),
            ended: OnceLock::new(),
        };
        Ok(Self {
            shared: Arc::new(shared),
        })
    }

    /// The loop that the calling thread runs, if it runs one.
    pub fn current() -> Option<Self> {
        local::with(|local| local.handle.clone())
    }

    /// Whether the calling thread is this loop's.
    #[inline]
    pub fn in_event_loop(&self) -> bool {
        self.id().is_current()
    }

    /// The loop's name, which is also its thread's: the group's name, a dash and the index.
    pub fn name(&self) -> &str {
        &self.shared.name
    }

    /// The loop's position in its group's [`loops`](crate::EventLoopGroup::loops).
    pub fn index(&self) -> usize {
        self.shared.index
    }

    /// Where the loop is in its life.
    pub fn state(&self) -> State {
        if self.shared.ended.get().is_some() {
            State::Terminated
        } else if self.is_stopping() {
            State::ShutDown
        } else if self.shared.family.shutting_down.is_set() {
            State::ShuttingDown
        } else if self.has_started() {
            State::Running
        } else {
            State::NotStarted
        }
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
        hooks.push(Box::new(hook));
        Ok(())
    }

    #[inline]
    pub(crate) fn id(&self) -> LoopId {
        self.shared.id
    }

    #[inline]
    pub(crate) fn is_stopping(&self) -> bool {
        // Only a request: the inbox, not this flag, decides whether a message is accepted.
        self.shared.stopping.load(Ordering::Relaxed)
    }

    pub(crate) fn has_started(&self) -> bool {
        self.shared.startup.has_started()
    }

    /// Whether the loop sleeps in its selector, or has no thread yet.
    pub(crate) fn is_idle(&self) -> bool {
        self.shared.inbox.is_asleep() || !self.has_started()
    }

    /// Why the loop ended, if nobody asked it to.
    pub(crate) fn cause_of_death(&self) -> Option<&str> {
        self.shared.ended.get()?.as_ref().err().map(String::as_str)
    }

    #[cold]
    pub(super) fn refusal(&self, cause: Cause) -> SpawnError {
        let death = self.cause_of_death().map(|why| Cause::Died(why.to_owned()));
        SpawnError::new(self.name(), death.unwrap_or(cause))
    }

    /// Hands a message to the loop, or gives it back if the loop has ended.
    #[inline]
    pub(super) fn send(&self, message: Message) -> Result<(), Message> {
        if self.shared.inbox.push(message)? == Pushed::MustWake
            && let Err(error) = self.shared.remote.wake()
        {
            tracing::error!("cannot wake event loop {}: {error}", self.name());
        }
        Ok(())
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
