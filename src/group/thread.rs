//! The threads of a group's loops, from their lazy start to their exit.

use std::cell::Cell;
use std::sync::{Arc, Weak};
use std::{fmt, io, thread};

use crate::drain::Drain;
use crate::event_loop::{Driver, EventLoop, Latch, LoopObserver, cancel, local, run_until};
use crate::panic::{self, Contained};
use crate::sync::{AtomicBool, AtomicUsize, Ordering};
use crate::sys;
use crate::sys::thread::ThreadSlot;

const NEVER_RUN: &str = "the thread factory dropped the loop without running it";

type ThreadFactory = Box<dyn Fn(LoopThread) -> io::Result<()> + Send + Sync>;
type ThreadHook = Box<dyn Fn(&EventLoop) + Send + Sync>;

/// `GroupBuilder` explains these settings.
#[derive(Default)]
pub(super) struct ThreadConfig {
    pub(super) stack_size: Option<usize>,
    pub(super) factory: Option<Contained<ThreadFactory>>,
    pub(super) on_start: Vec<Contained<ThreadHook>>,
    pub(super) on_stop: Vec<Contained<ThreadHook>>,
    /// Loop `i` is pinned to `cpus[i % cpus.len()]`. Empty for no pinning.
    pub(super) cpus: Vec<usize>,
}

/// A group as its loops see it. It gives them threads, and tells when the last of them has ended.
pub(super) struct GroupObserver {
    threads: ThreadConfig,
    /// Weak, since the drain keeps a report, which keeps loops, which keep this.
    drain: Weak<Drain>,
    /// Loops that have not ended, plus one for as long as the group may add another.
    members: AtomicUsize,
    pub(super) first_death: Arc<Latch>,
    pub(super) terminated: Arc<Latch>,
}

impl GroupObserver {
    pub(super) fn new(threads: ThreadConfig, drain: Arc<Drain>) -> Arc<Self> {
        Arc::new(Self {
            threads,
            drain: Arc::downgrade(&drain),
            members: AtomicUsize::new(1),
            first_death: Arc::default(),
            terminated: Arc::default(),
        })
    }

    pub(super) fn add_member(&self) {
        self.members.fetch_add(1, Ordering::Relaxed);
    }

    pub(super) fn remove_member(&self) {
        // AcqRel: the last to leave publishes what all the others did before they left.
        if self.members.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.terminated.set();
        }
        self.wake_supervisor();
    }

    fn wake_supervisor(&self) {
        self.drain.upgrade().inspect(|it| it.wake_supervisor());
    }
}

impl LoopObserver for GroupObserver {
    fn needs_thread(self: Arc<Self>, event_loop: &EventLoop) -> io::Result<()> {
        let abandoned = Arc::new(AtomicBool::new(false));
        let thread = LoopThread {
            event_loop: event_loop.clone(),
            group: self.clone(),
            abandoned: Some(abandoned.clone()),
            slot: ThreadSlot::reserve(event_loop.name())?,
        };
        let start = || match &self.threads.factory {
            Some(factory) => panic::to_error("the thread factory", || factory(thread)),
            None => thread.builder().spawn(|| thread.run()).map(drop),
        };
        let cpu_mask = event_loop.shared.config.cpu_mask;
        cpu_mask.lend_to_this_thread(start)?;
        if abandoned.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other(NEVER_RUN));
        }
        Ok(())
    }

    fn has_drained(&self) {
        self.wake_supervisor();
    }

    fn has_died(&self) {
        self.first_death.set();
    }

    fn has_terminated(&self) {
        self.remove_member();
    }
}

/// An event loop that needs a thread. It is what a
/// [thread factory](crate::GroupBuilder::thread_factory) is given.
pub struct LoopThread {
    event_loop: EventLoop,
    group: Arc<GroupObserver>,
    /// Raised by this value's drop and by the factory's successful return. Whichever comes second
    /// learns that the loop will never be run.
    abandoned: Option<Arc<AtomicBool>>,
    slot: ThreadSlot,
}

thread_local! {
    /// Thread-locals are dropped in the reverse order of their first use. This one is used before the
    /// loop runs any code, so the loop terminates after that code's thread-locals have been dropped.
    static DROPPED_LAST: Cell<Option<TerminateOnDrop>> = const { Cell::new(None) };
}

struct TerminateOnDrop(EventLoop);

impl Drop for TerminateOnDrop {
    fn drop(&mut self) {
        self.0.terminate();
    }
}

impl LoopThread {
    /// The loop that is to be run.
    pub fn event_loop(&self) -> &EventLoop {
        &self.event_loop
    }

    /// A thread builder with the loop's name and the group's stack size.
    pub fn builder(&self) -> thread::Builder {
        let builder = thread::Builder::new().name(self.event_loop.name().to_owned());
        match self.group.threads.stack_size {
            Some(bytes) => builder.stack_size(bytes),
            None => builder,
        }
    }

    /// Runs the loop on the calling thread until it has stopped and dropped its tasks.
    ///
    /// The loop has terminated once the thread has dropped its thread-locals too. If the thread
    /// goes on to other work instead, that is a fifth of a second after this call returns.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread already runs a loop.
    #[track_caller]
    pub fn run(mut self) {
        local::forbid("`LoopThread::run`", "give each loop a thread of its own");
        let exits = self.group.threads.factory.is_none();
        std::mem::take(&mut self.slot).run(exits, || self.run_here());
    }

    fn run_here(mut self) {
        self.abandoned = None;
        let Some(mut driver) = Driver::take(&self.event_loop) else {
            return;
        };
        DROPPED_LAST.set(Some(TerminateOnDrop(self.event_loop.clone())));
        let entered = driver.enter();
        self.event_loop.shared.tokio.context().enter(|| {
            if let Err(cause) = panic::to_error("it", || self.serve(&mut driver)) {
                self.event_loop.declare_dead(cause.to_string());
            }
            driver.tear_down();
            for hook in &self.group.threads.on_stop {
                sys::thread::run_hook("a thread stop hook", || hook(&self.event_loop));
            }
        });
        drop(entered);
        self.event_loop.mark_exiting();
        if self.group.threads.factory.is_some() {
            // The factory's thread may go on to other work, and never drop `DROPPED_LAST`.
            let event_loop = self.event_loop.clone();
            sys::thread::unless_exiting(move || event_loop.terminate());
        }
    }

    fn serve(&self, driver: &mut Driver) -> io::Result<()> {
        let (event_loop, threads) = (&self.event_loop, &self.group.threads);
        let name = event_loop.name();
        if let Some(&cpu) = threads.cpus.iter().cycle().nth(event_loop.index())
            && !sys::thread::pin_to(cpu)
        {
            log!(warn, "cannot pin event loop {name} to CPU {cpu}");
        }
        let start_hooks = || {
            threads.on_start.iter().for_each(|hook| hook(event_loop));
            Ok(())
        };
        panic::to_error("it", start_hooks)
            .map_err(|cause| io::Error::other(format!("{cause} (in a thread start hook)")))?;
        run_until(driver, || event_loop.is_stopping(), cancel::run)
            .map_err(|error| io::Error::other(format!("its selector failed: {error}")))
    }
}

impl Drop for LoopThread {
    fn drop(&mut self) {
        if let Some(abandoned) = &self.abandoned
            && abandoned.swap(true, Ordering::Relaxed)
        {
            self.event_loop.declare_dead(NEVER_RUN.to_owned());
            self.event_loop.terminate_without_thread();
        }
    }
}

impl fmt::Debug for LoopThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoopThread").field(&self.event_loop).finish()
    }
}
