//! The state that only a loop's own thread touches, and how code on that thread finds it.
//!
//! No cell here stays borrowed while user code runs: a poll, a wake or a drop may call back
//! into the loop.

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::future::poll_fn;
use std::io;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::budget::SavedBudget;
use super::cancel::{self, Runnable};
use super::clock::Clock;
use super::directory;
use super::handle::{EventLoop, Message, Shared};
use super::id::LoopId;
use super::role::Cut;
use super::sleeper::Sleeper;
use super::timers::Timers;
use crate::panic;
use crate::sys::{self, Ready};
use crate::table::Table;

/// The longest that [`retry_later`] waits.
const RETRY_PERIOD: Duration = Duration::from_millis(25);

thread_local! {
    /// Empty by the time that the thread ends, so it needs no destructor, and is the quicker to reach.
    static CURRENT: Cell<ManuallyDrop<Option<Rc<Local>>>> = const { Cell::new(ManuallyDrop::new(None)) };
}

/// A socket or other source, as its loop sees it.
pub(crate) trait EventSource {
    /// Records an event, and moves the wakers that waited for it to `woken`.
    fn record(&self, ready: Ready, woken: &mut Vec<Waker>);
}

pub(crate) struct Local {
    pub(crate) handle: EventLoop,
    pub(crate) clock: Clock,
    pub(crate) timers: RefCell<Timers>,
    /// Futures that are not `Send`, kept here for tasks that are.
    pub(crate) futures: RefCell<Table<Rc<dyn Any>>>,
    pub(crate) sleeper: Sleeper,
    /// The values of `LoopLocal`s with their keys, oldest first. A program has a handful.
    pub(super) values: RefCell<Vec<(u64, Rc<dyn Any>)>>,
    /// Where each source's events are recorded, by token.
    pub(super) sources: RefCell<Table<Arc<dyn EventSource>>>,
    /// Tasks woken by I/O or by a timer.
    pub(super) event_queue: RefCell<VecDeque<Runnable>>,
    /// Tasks spawned or woken by other tasks.
    pub(super) task_queue: RefCell<VecDeque<Runnable>>,
    /// The callers of [`retry_later`], and the system time at which they are all woken.
    pub(super) retries: RefCell<Vec<Waker>>,
    pub(super) retry_at: Cell<Option<Instant>>,
    pub(super) tearing_down: Cell<bool>,
    /// Whether the loop is `block_on`'s or a test channel's, and so ends with no drain.
    pub(crate) is_standalone: Cell<bool>,
}

impl Local {
    pub(super) fn new(handle: EventLoop) -> Self {
        Self {
            handle,
            clock: Clock::new(),
            timers: RefCell::new(Timers::new(sys::now())),
            futures: RefCell::default(),
            sleeper: Sleeper::default(),
            values: RefCell::default(),
            sources: RefCell::default(),
            event_queue: RefCell::default(),
            task_queue: RefCell::default(),
            retries: RefCell::default(),
            retry_at: Cell::new(None),
            tearing_down: Cell::new(false),
            is_standalone: Cell::new(false),
        }
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.handle.shared
    }

    /// Makes this the calling thread's loop until the guard is dropped.
    pub(super) fn enter(self: &Rc<Self>) -> Entered {
        Entered {
            id: self.handle.id().make_current(),
            local: replace_current(Some(self.clone())),
            panics: panic::count_in(Some(self.shared().counters.panics.clone())),
            cut: cancel::replace_cut(Cut::Nothing),
            _budget: SavedBudget::lift(),
        }
    }

    /// Has the loop tell `source` of the events that its selector reports under the returned token.
    pub(crate) fn add_source(&self, source: Arc<dyn EventSource>) -> io::Result<usize> {
        if self.tearing_down.get() {
            return Err(self.handle.stopped_error());
        }
        Ok(self.sources.borrow_mut().insert(source))
    }

    /// This never runs between the loop's selecting events and its recording them. So a new source
    /// that gets the token hears nothing of the old one.
    pub(crate) fn remove_source(&self, token: usize) -> Option<Arc<dyn EventSource>> {
        self.sources.borrow_mut().remove(token)
    }

    pub(crate) fn value(&self, key: u64) -> Option<Rc<dyn Any>> {
        let values = self.values.borrow();
        Some(values.iter().find(|(known, _)| *known == key)?.1.clone())
    }

    pub(crate) fn set_value(&self, key: u64, value: Rc<dyn Any>) {
        self.values.borrow_mut().push((key, value));
    }

    pub(super) fn queued(&self) -> usize {
        self.event_queue.borrow().len() + self.task_queue.borrow().len()
    }

    #[inline]
    pub(super) fn next_woken_by_event(&self) -> Option<Message> {
        self.event_queue.borrow_mut().pop_front().map(Message::Run)
    }

    #[inline]
    pub(super) fn next_from_inbox(&self) -> Option<Message> {
        self.shared().inbox.pop()
    }

    #[inline]
    pub(super) fn next_woken_by_task(&self) -> Option<Message> {
        self.task_queue.borrow_mut().pop_front().map(Message::Run)
    }
}

/// What the thread had before it entered a loop. A test channel's may be entered within another.
pub(crate) struct Entered {
    id: LoopId,
    local: Option<Rc<Local>>,
    panics: Option<Arc<AtomicU64>>,
    cut: Cut,
    _budget: SavedBudget,
}

impl Drop for Entered {
    fn drop(&mut self) {
        self.id.make_current();
        cancel::replace_cut(self.cut);
        panic::count_in(self.panics.take());
        replace_current(self.local.take());
    }
}

impl EventLoop {
    /// The loop that the calling thread runs, if it runs one.
    pub fn current() -> Option<Self> {
        with(|local| local.handle.clone())
    }

    /// Has the loop drop these of its tasks, and any such that come later.
    pub(crate) fn cut(&self, cut: Cut) {
        run_on(self.id(), move |local| {
            cancel::replace_cut(cut.max(cancel::current_cut()));
            local.shared().tasks.wake_all();
        });
    }
}

#[inline]
fn replace_current(local: Option<Rc<Local>>) -> Option<Rc<Local>> {
    ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(local)))
}

#[inline]
fn current() -> Option<Rc<Local>> {
    let current = replace_current(None);
    std::mem::forget(replace_current(current.clone())); // Forgets `None`, to skip a drop check.
    current
}

/// Calls `code` with the calling thread's loop, if it runs one.
#[inline]
pub(crate) fn with<T>(code: impl FnOnce(&Local) -> T) -> Option<T> {
    let local = current()?;
    Some(code(&local))
}

/// Queues a task that was spawned or woken on its own loop. No user code runs meanwhile, so the `Rc` is moved
/// out of the thread-local and back, which is cheaper than cloning it.
#[inline]
pub(super) fn enqueue(runnable: Runnable) {
    let current = replace_current(None);
    if let Some(local) = &current {
        local.task_queue.borrow_mut().push_back(runnable);
        local.sleeper.rouse();
    }
    // Forgets `None`, to skip a drop check.
    std::mem::forget(replace_current(current));
}

/// Calls `code` on a loop: at once if this is its thread, and never if it is not running.
#[inline]
pub(crate) fn run_on(event_loop: LoopId, code: impl FnOnce(&Local) + Send + 'static) {
    if event_loop.is_current() {
        with(code);
    } else {
        let _ = directory::send(event_loop, Message::Call(Box::new(|| _ = with(code))));
    }
}

/// Wakes `waker` in a moment of the system's time, even under a paused clock. Use it to poll
/// a condition that raises no event, such as whether a thread can be started again.
#[cold]
pub(crate) fn retry_later(waker: &Waker) {
    let Some(local) = current() else {
        // Nothing else on this thread keeps time, and an immediate wake-up would spin.
        std::thread::sleep(Duration::from_millis(1));
        return waker.wake_by_ref();
    };
    let waker = waker.clone();
    local.retries.borrow_mut().push(waker);
    let soon = || Some(sys::now() + RETRY_PERIOD);
    local.retry_at.update(|at| at.or_else(soon));
    local.sleeper.rouse();
}

/// Resolves once the calling thread's loop has asked its selector again, which a yield does not ensure.
pub(crate) async fn next_turn() {
    let turns = || with(|local| local.shared().counters.turns.get());
    let began = turns();
    poll_fn(|cx| match current() {
        Some(local) if turns() == began => {
            local.retry_at.set(Some(sys::now()));
            retry_later(cx.waker());
            Poll::Pending
        }
        _ => Poll::Ready(()),
    })
    .await;
}

/// The calling thread's loop, for `what` that cannot do without one.
#[inline]
#[track_caller]
pub(crate) fn require(what: &str) -> Rc<Local> {
    match current() {
        Some(local) => local,
        None => refuse(what),
    }
}

#[cold]
#[track_caller]
fn refuse(what: &str) -> ! {
    panic!("{}", missing(what))
}

/// The current loop, or an error for `what`, which cannot do without one.
pub(crate) fn check(what: &str) -> io::Result<EventLoop> {
    EventLoop::current().ok_or_else(|| io::Error::other(missing(what)))
}

#[cold]
fn missing(what: &str) -> String {
    format!(
        "{what} needs an event loop, and this thread runs none: \
         do it inside `loopgroup::block_on`, or in a task spawned on an `EventLoopGroup`"
    )
}

/// Refuses to let `what` run a second loop on a loop's thread.
#[track_caller]
pub(crate) fn forbid(what: &str, advice: &str) {
    if let Some(event_loop) = EventLoop::current() {
        let (caller, name) = (Location::caller(), event_loop.name());
        panic!("{what} at {caller} would block event loop {name}, whose thread this is: {advice}");
    }
}
