//! The life of a group of either kind, from its first loop to its termination.

use std::io;
use std::ops::Deref;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use super::supervisor::{self, Progress, Subject};
use super::{LoopReport, Shutdown};
use crate::event_loop::io_error::Doing;
use crate::event_loop::sync::{AtomicBool, AtomicUsize, Mutex, Ordering, lock};
use crate::event_loop::{Config, EventLoop, Family, State, TaskInfo};
use crate::task::Spec;

pub(crate) struct Lifecycle {
    pub(crate) family: Arc<Family>,
    pub(crate) shutdown_timeout: Duration,
    quiet_period: Duration,
    /// Grows only while this lock shows that no shutdown has begun.
    pub(super) loops: Mutex<Vec<EventLoop>>,
    /// What may yet bring work: listeners, on any group, that hand their connections to this one,
    /// and shutdown hooks that have not run.
    feeders: AtomicUsize,
    /// To be unparked when a loop is added.
    pub(super) watchdog: OnceLock<Thread>,
    sealed: AtomicBool,
    stopped: AtomicBool,
    progress: Progress,
}

impl Lifecycle {
    pub(super) fn open(
        config: Config,
        size: usize,
        shutdown_timeout: Duration,
        quiet_period: Duration,
    ) -> io::Result<Arc<Self>> {
        let family = Family::new(config);
        let loops = (0..size)
            .map(|index| open_loop(&family, index, size))
            .collect::<io::Result<_>>()?;
        Ok(Arc::new(Self {
            family,
            shutdown_timeout,
            quiet_period,
            loops: Mutex::new(loops),
            feeders: AtomicUsize::new(0),
            watchdog: OnceLock::new(),
            sealed: AtomicBool::new(false),
            stopped: AtomicBool::new(false),
            progress: Progress::default(),
        }))
    }

    pub(crate) fn name(&self) -> String {
        format!("group {}", self.family.config.name)
    }

    pub(crate) fn loops(&self) -> Vec<EventLoop> {
        lock(&self.loops).clone()
    }

    /// Declares that no loop will be added, so that the end of the last one ends the group.
    pub(super) fn seal(&self) {
        if !self.sealed.swap(true, Ordering::Relaxed) {
            self.family.leave();
        }
    }

    pub(crate) fn state(&self) -> State {
        let states = || {
            self.loops()
                .into_iter()
                .map(|event_loop| event_loop.state())
        };
        if self.family.terminated.is_set() {
            State::Terminated
        } else if self.stopped.load(Ordering::Acquire) {
            states()
                .min()
                .unwrap_or(State::Terminated)
                .max(State::ShutDown)
        } else if self.family.shutting_down.is_set() {
            State::ShuttingDown
        } else {
            states()
                .max()
                .unwrap_or(State::NotStarted)
                .min(State::Running)
        }
    }

    /// Begins the shutdown, or brings its deadline forward.
    pub(super) fn shut_down(self: &Arc<Self>, timeout: Duration) -> Shutdown {
        // Another caller may start the supervisor, which must not find the group drained yet.
        let hooks_may_follow = self.feeder();
        if self.family.shutting_down.set() {
            let loops = self.loops().into_iter();
            for event_loop in loops.filter(EventLoop::has_shutdown_hooks) {
                self.queue_shutdown_hooks(&event_loop);
            }
        }
        drop(hooks_may_follow);
        supervisor::begin(self, timeout)
    }

    /// A loop that stops first runs its hooks all the same, so their task must not be reported as
    /// cut. It is a background task, and its feeder has it waited for.
    fn queue_shutdown_hooks(self: &Arc<Self>, event_loop: &EventLoop) {
        let info = TaskInfo::here().named("shutdown hooks").in_background();
        let (hooked, feeder) = (event_loop.clone(), self.feeder());
        let hooks = async move {
            hooked.run_shutdown_hooks();
            drop(feeder);
        };
        if let Err(error) = Spec::runtime(info).spawn(event_loop, hooks).detach() {
            tracing::error!("cannot run shutdown hooks: {error}");
        }
    }

    pub(super) fn terminated(
        self: &Arc<Self>,
    ) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        let lifecycle = self.clone();
        async move {
            super::shutdown::refuse_to_wait_for_self(&*lifecycle);
            lifecycle.family.terminated.wait().await;
            for event_loop in lifecycle.loops() {
                if let Some(cause) = event_loop.cause_of_death() {
                    return Err(io::Error::other(format!(
                        "event loop {} died: {cause}",
                        event_loop.name()
                    )));
                }
            }
            Ok(())
        }
    }

    /// A shutdown is not over while the returned value lives.
    pub(crate) fn feeder(self: &Arc<Self>) -> Feeder {
        self.feeders.fetch_add(1, Ordering::Relaxed);
        Feeder(self.clone())
    }
}

/// `size` is how many loops the group is to have, which the error names.
pub(super) fn open_loop(family: &Arc<Family>, index: usize, size: usize) -> io::Result<EventLoop> {
    let name = format!("{}-{index}", family.config.name);
    EventLoop::open(family, name.clone(), index)
        .doing(|| format!("cannot open a selector for event loop {name}, in a group of {size}"))
}

impl Subject for Lifecycle {
    fn progress(&self) -> &Progress {
        &self.progress
    }

    fn name(&self) -> String {
        Lifecycle::name(self)
    }

    fn loops(&self) -> Vec<EventLoop> {
        Lifecycle::loops(self)
    }

    fn includes_caller(&self) -> bool {
        EventLoop::current()
            .is_some_and(|current| Arc::ptr_eq(&current.shared.family, &self.family))
    }

    fn quiet_period(&self) -> Duration {
        self.quiet_period
    }

    fn supervised_by(&self, supervisor: Thread) {
        let _ = self.family.supervisor.set(supervisor);
    }

    /// All the ends are read before all the spawns. If the sums agree, there was a moment between
    /// the two at which no loop had a task, even one on its way from another loop.
    fn drained(&self) -> Option<u64> {
        if self.is_fed() {
            return None;
        }
        let loops = self.loops();
        let counts = || {
            loops
                .iter()
                .map(|event_loop| &event_loop.shared.counters.foreground)
        };
        let ended: u64 = counts().map(|counts| counts.ended()).sum();
        let spawned: u64 = counts().map(|counts| counts.spawned()).sum();
        (spawned <= ended).then_some(spawned)
    }

    fn cut(&self) {
        for event_loop in self.loops() {
            // Another caller may be just about to start it for its hooks.
            if event_loop.has_shutdown_hooks() {
                let _ = event_loop.ensure_started();
            }
            event_loop.stop();
        }
        self.stopped.store(true, Ordering::Release); // Pairs with `state`.
        self.seal();
    }

    fn is_finished_on(&self, event_loop: &EventLoop) -> bool {
        event_loop.state() == State::Terminated
    }

    fn is_fed(&self) -> bool {
        self.feeders.load(Ordering::Acquire) > 0 // Pairs with the drop of a `Feeder`.
    }

    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport {
        let mut report = LoopReport::new(event_loop, event_loop.take_cut_tasks());
        if !self.is_finished_on(event_loop) {
            let waiting = event_loop
                .listed_tasks()
                .into_iter()
                .filter(|task| !task.is_background());
            report = report.stuck(
                waiting.collect(),
                event_loop.shared.counters.foreground.live(),
            );
        }
        report
    }
}

pub(crate) struct Feeder(Arc<Lifecycle>);

impl Drop for Feeder {
    fn drop(&mut self) {
        self.0.feeders.fetch_sub(1, Ordering::Release); // Pairs with `is_fed`.
        self.0.family.tell_supervisor();
    }
}

/// What a group's handles share. When the last of them goes, the group shuts down.
pub(super) struct Owner(pub(super) Arc<Lifecycle>);

impl Deref for Owner {
    type Target = Arc<Lifecycle>;

    fn deref(&self) -> &Arc<Lifecycle> {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A shutdown that is under way keeps the timeout that it was given.
        if !self.family.shutting_down.is_set() {
            self.shut_down(self.shutdown_timeout);
        }
    }
}
