//! The loops of a group of either kind, from the first one's opening to the last one's end.

use std::io;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::task::Waker;
use std::time::Duration;

use super::thread::{GroupObserver, ThreadConfig};
use crate::drain::{self, Drain, LoopReport, MayBring, Shutdown, Workload};
use crate::event_loop::{Cut, EventLoop, LatchWait, LoopConfig, State, TaskInfo};
use crate::io_error::Doing;
use crate::sync::{AtomicBool, Mutex, Ordering, lock};
use crate::task::NewTask;

pub(crate) struct Loops {
    /// What each loop's settings are made from. Its name is the group's.
    pub(super) config: LoopConfig,
    pub(crate) drain: Arc<Drain>,
    observer: Arc<GroupObserver>,
    /// Grows only while this lock shows that no shutdown is past its connections.
    pub(super) list: Mutex<Vec<EventLoop>>,
    /// Woken when a loop is added.
    pub(super) watchdog: OnceLock<Waker>,
    /// Whether no loop will be added any more.
    sealed: AtomicBool,
    /// Whether every loop has been told to stop.
    stopped: AtomicBool,
}

impl Loops {
    pub(super) fn new(mut config: LoopConfig, threads: ThreadConfig, drain: Drain) -> Self {
        let drain = Arc::new(drain);
        config.notices = drain.notices.clone();
        Self {
            config,
            observer: GroupObserver::new(threads, drain.clone()),
            drain,
            list: Mutex::default(),
            watchdog: OnceLock::new(),
            sealed: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
        }
    }

    /// Adds a loop to the locked `list`. `size` is how many the group is to have, for the error.
    pub(super) fn add(&self, list: &mut Vec<EventLoop>, size: usize) -> io::Result<EventLoop> {
        let (index, mut config) = (list.len(), self.config.clone());
        let name = format!("{}-{index}", config.name);
        (config.name, config.index) = (name.clone(), index);
        let event_loop = EventLoop::open(config, self.observer.clone()).doing(|| {
            format!("cannot open a selector for event loop {name}, in a group of {size}")
        })?;
        self.observer.add_member();
        list.push(event_loop.clone());
        self.watchdog.get().into_iter().for_each(Waker::wake_by_ref);
        Ok(event_loop)
    }

    /// Declares that no loop will be added, so that the end of the last one ends the group.
    pub(super) fn seal(&self) {
        if !self.sealed.swap(true, Ordering::Relaxed) {
            self.observer.remove_member();
        }
    }

    pub(crate) fn state(&self) -> State {
        let states = || self.loops().into_iter().map(|it| it.state());
        if self.observer.terminated.is_set() {
            State::Terminated
        } else if self.stopped.load(Ordering::Acquire) {
            let slowest = states().min().unwrap_or(State::Terminated);
            slowest.max(State::ShutDown)
        } else if self.drain.has_begun() {
            State::ShuttingDown
        } else {
            let furthest = states().max().unwrap_or(State::NotStarted);
            furthest.min(State::Running)
        }
    }

    /// Begins the shutdown, or brings its deadline forward.
    pub(super) fn shut_down(self: &Arc<Self>, timeout: Duration) -> Shutdown {
        // Another caller may start the supervisor, which must not find the group drained yet.
        let hooks_may_follow = self.drain.pending_work(MayBring::Tasks);
        drain::set_timeout(&self.drain, timeout);
        if self.drain.notices.begun.set() {
            let hooked = self
                .loops()
                .into_iter()
                .filter(EventLoop::has_shutdown_hooks);
            hooked.for_each(|event_loop| self.queue_shutdown_hooks(&event_loop));
        }
        drop(hooks_may_follow);
        drain::shut_down(self.clone(), timeout)
    }

    /// Begins the shutdown. One that is under way keeps the timeout that it was given.
    pub(crate) fn shut_down_unless_begun(self: &Arc<Self>, timeout: Duration) -> Shutdown {
        self.shut_down(match self.drain.has_begun() {
            true => Duration::MAX,
            false => timeout,
        })
    }

    /// A loop that stops first runs its hooks all the same, so their task must not be reported as
    /// cut. It is a background task, and is waited for as pending work.
    fn queue_shutdown_hooks(&self, event_loop: &EventLoop) {
        let info = TaskInfo::here().named("shutdown hooks").in_background();
        let (hooked, pending) = (event_loop.clone(), self.drain.pending_work(MayBring::Tasks));
        let hooks = async move {
            hooked.run_shutdown_hooks();
            drop(pending);
        };
        if let Err(error) = NewTask::runtime(info).spawn(event_loop, hooks).detach() {
            log!(error, "cannot run shutdown hooks: {error}");
        }
    }

    pub(crate) fn has_tokio(&self) -> bool {
        self.config.tokio_task.is_some()
    }

    pub(crate) fn first_death(&self) -> LatchWait {
        self.observer.first_death.wait()
    }

    pub(super) fn all_ended(&self) -> LatchWait {
        self.observer.terminated.wait()
    }

    pub(super) fn terminated(
        self: &Arc<Self>,
    ) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        let group = self.clone();
        async move {
            drain::begin_waiting(&*group);
            group.all_ended().await;
            for event_loop in group.loops() {
                if let (name, Some(cause)) = (event_loop.name(), event_loop.cause_of_death()) {
                    return Err(io::Error::other(format!("event loop {name} died: {cause}")));
                }
            }
            Ok(())
        }
    }
}

impl Workload for Loops {
    fn drain(&self) -> &Arc<Drain> {
        &self.drain
    }

    fn loops(&self) -> Vec<EventLoop> {
        lock(&self.list).clone()
    }

    fn includes_caller(&self) -> bool {
        EventLoop::current().is_some_and(|it| Arc::ptr_eq(it.notices(), &self.drain.notices))
    }

    fn includes(&self, _: &TaskInfo) -> bool {
        true
    }

    fn loops_with_tasks(&self) -> Vec<EventLoop> {
        self.loops()
    }

    fn cut(&self, cut: Cut) {
        let main_loop = lock(&self.drain.main_loop)
            .clone()
            .filter(|_| cut == Cut::Tasks);
        (self.loops().iter().chain(&main_loop)).for_each(|event_loop| event_loop.cut(cut));
    }

    fn stop(&self) {
        for event_loop in self.loops() {
            // Another caller may be just about to start the loop for its hooks.
            if event_loop.has_shutdown_hooks() {
                let _ = event_loop.ensure_running();
            }
            event_loop.stop();
        }
        self.stopped.store(true, Ordering::Release); // Pairs with `state`.
        self.seal();
    }

    fn is_finished_on(&self, event_loop: &EventLoop) -> bool {
        event_loop.state() == State::Terminated
    }

    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport {
        let shared = &event_loop.shared;
        let report = LoopReport::of_shutdown(event_loop, self.drain.clean_ups_left());
        if self.is_finished_on(event_loop) {
            return report;
        }
        let mut waiting = shared.tasks.listed();
        waiting.retain(|task| !task.is_background());
        report.stuck(waiting, shared.counters.foreground.live())
    }
}

/// What a group's handles share. When the last of them goes, the group shuts down.
pub(super) struct OwnedLoops(pub(super) Arc<Loops>);

impl Deref for OwnedLoops {
    type Target = Arc<Loops>;

    fn deref(&self) -> &Arc<Loops> {
        &self.0
    }
}

impl Drop for OwnedLoops {
    fn drop(&mut self) {
        // A shutdown that is under way keeps the timeout that it was given.
        if !self.drain.has_begun() {
            self.shut_down(self.drain.times.total());
        }
    }
}

/// A place on a loop for a channel that is not registered yet.
///
/// It counts as one of the loop's [channels](crate::Metrics::channels) until it is dropped. So
/// send it to the loop along with the socket, and drop it once the channel has been made.
#[derive(Debug)]
#[must_use = "the place is given up when this is dropped"]
pub struct Reservation(EventLoop);

impl Reservation {
    pub(crate) fn on(event_loop: &EventLoop) -> Self {
        event_loop.shared.counters.channels.increment();
        Self(event_loop.clone())
    }

    /// The loop on which to make the channel.
    pub fn event_loop(&self) -> &EventLoop {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.shared.counters.channels.decrement();
    }
}
