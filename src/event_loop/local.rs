//! The state that only a loop's own thread touches, and how code on that thread finds it.
//!
//! No cell here stays borrowed while user code runs: polls, wakes and drops all come back.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::mem::ManuallyDrop;
use std::panic::Location;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use slab::Slab;

use super::clock::Clock;
use super::handle::Shared;
use super::timers::Timers;
use super::{EventLoop, LoopId, Readiness, Runnable, budget};

thread_local! {
    /// Empty by the time that the thread ends, so it needs no destructor, and is the quicker to reach.
    static CURRENT: Cell<ManuallyDrop<Option<Rc<Local>>>> = const { Cell::new(ManuallyDrop::new(None)) };
    /// The id of the loop in `CURRENT`. Every I/O operation asks for it.
    static CURRENT_ID: Cell<LoopId> = const { Cell::new(LoopId::NONE) };
}

pub(crate) struct Local {
    pub(crate) handle: EventLoop,
    pub(crate) clock: Clock,
    pub(crate) timers: RefCell<Timers>,
    /// Registered sources, by token.
    pub(super) sources: RefCell<Slab<Arc<dyn AsRef<Readiness>>>>,
    /// Tasks woken by I/O or by a timer.
    pub(super) event_queue: RefCell<VecDeque<Runnable>>,
    /// Tasks spawned or woken by other tasks.
    pub(super) task_queue: RefCell<VecDeque<Runnable>>,
    /// Whether a task that is woken now belongs in `event_queue`.
    pub(super) delivering_events: Cell<bool>,
    pub(super) tearing_down: Cell<bool>,
}

impl Local {
    pub(super) fn new(handle: EventLoop) -> Self {
        Self {
            handle,
            clock: Clock::new(),
            timers: RefCell::new(Timers::new(Instant::now())),
            sources: RefCell::default(),
            event_queue: RefCell::default(),
            task_queue: RefCell::default(),
            delivering_events: Cell::new(false),
            tearing_down: Cell::new(false),
        }
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.handle.shared
    }

    #[inline(always)]
    pub(super) fn enqueue(&self, runnable: Runnable) {
        let queue = if self.delivering_events.get() {
            &self.event_queue
        } else {
            &self.task_queue
        };
        queue.borrow_mut().push_back(runnable);
    }

    pub(super) fn queued(&self) -> usize {
        self.event_queue.borrow().len() + self.task_queue.borrow().len()
    }

    /// Makes this the calling thread's loop until the guard is dropped.
    pub(super) fn enter(self: &Rc<Self>) -> Entered {
        CURRENT_ID.set(self.handle.id());
        Entered {
            outer: replace_current(Some(self.clone())),
        }
    }
}

pub(crate) struct Entered {
    /// A test channel's loop may be entered from within another.
    outer: Option<Rc<Local>>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        CURRENT_ID.set(
            self.outer
                .as_ref()
                .map_or(LoopId::NONE, |outer| outer.handle.id()),
        );
        replace_current(self.outer.take());
        budget::lift();
    }
}

#[inline]
pub(super) fn current_id() -> LoopId {
    CURRENT_ID.get()
}

#[inline(always)]
fn replace_current(local: Option<Rc<Local>>) -> Option<Rc<Local>> {
    ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(local)))
}

#[inline(always)]
fn current() -> Option<Rc<Local>> {
    let current = replace_current(None);
    replace_current(current.clone());
    current
}

/// Calls `code` with the calling thread's loop, if it runs one.
#[inline(always)]
pub(crate) fn with<T>(code: impl FnOnce(&Local) -> T) -> Option<T> {
    let local = current()?;
    Some(code(&local))
}

/// The calling thread's loop, for `what` that cannot do without one.
#[inline(always)]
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
