//! A real thread's part in a simulation: taking its slot in the schedule, passing the baton, and leaving.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::rc::Rc;
use std::sync::{Arc, MutexGuard};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use tracing::span::EnteredSpan;

use super::notifier::Notifier;
use super::process::Process;
use super::schedule::{FailureKind, Gate, ScheduledThread, ThreadNumber};
use super::world::{World, WorldState};
use crate::panic;

/// The virtual time of a poll or a wait. Without it, a task that spins would stop the clock.
const STEP: Duration = Duration::from_micros(1);
const SLOWEST_START: Duration = Duration::from_micros(200);

thread_local! {
    /// Has no destructor, so that it still works in the destructors of other thread-locals.
    static CURRENT: Cell<ManuallyDrop<Option<Rc<SimThread>>>> = const { Cell::new(ManuallyDrop::new(None)) };
    /// First used before the thread's code runs, and so dropped after all that this code has used.
    static LEAVING: Cell<Option<LeaveOnDrop>> = const { Cell::new(None) };
}

/// A thread's place in the schedule. It is made before the real thread, so that the run does not
/// depend on when that starts. Dropping it passes the baton on.
pub(crate) struct SimSlot {
    pub(crate) world: Arc<World>,
    pub(crate) process: Arc<Process>,
    /// What `park` waits on.
    pub(crate) notifier: Arc<Notifier>,
    number: ThreadNumber,
    gate: Arc<Gate>,
}

impl SimSlot {
    pub(crate) fn reserve(
        world: &Arc<World>,
        process: &Arc<Process>,
        name: &str,
    ) -> io::Result<Self> {
        let mut state = world.lock();
        if state.is_over {
            return Err(io::Error::other("the simulation is over"));
        }
        let medium = &mut state.network.medium;
        let (number, gate, notifier) = (medium.new_id(), Arc::<Gate>::default(), Arc::default());
        let thread = ScheduledThread {
            host: process.host,
            name: format!("{}/{name}", process.name).into(),
            gate: gate.clone(),
            notifier: Arc::default(),
            wakes_at: medium.now + medium.random.duration(Duration::ZERO..=SLOWEST_START),
        };
        state.scheduler.threads.insert(number, thread);
        Ok(Self {
            world: world.clone(),
            process: process.clone(),
            notifier,
            number,
            gate,
        })
    }

    /// Waits for the baton, and runs `code` as this thread of the simulation. A thread that then
    /// `exits` keeps its slot until it has dropped its thread-locals.
    pub(crate) fn run(self, exits: bool, code: impl FnOnce()) {
        self.gate.pass();
        let sim = Rc::new(SimThread {
            slot: self,
            span: RefCell::new(None),
            unwinds_left: Cell::new(if cfg!(panic = "unwind") { 100 } else { 0 }),
        });
        let (world, leaving) = (sim.slot.world.clone(), LeaveOnDrop);
        let _leaves_on_return = match exits {
            true => LEAVING.replace(Some(leaving)),
            false => Some(leaving),
        };
        replace_current(Some(sim.clone()));
        let has_logger = !world.logger.is::<tracing::subscriber::NoSubscriber>();
        let _logger = has_logger.then(|| tracing::dispatcher::set_default(&world.logger));
        panic::OBSERVER.set(Some(SimThread::note_panic));

        if world.lock().is_over {
            panic::IS_MUTED.set(true);
            panic::contain("a destructor", || drop(code));
        } else {
            sim.note(format_args!("starts"));
            sim.stamp_logs();
            panic::contain("the thread", code);
        }
        sim.unwinds_left.set(0);
        sim.span.take();
    }

    fn release(&self) {
        let mut state = self.world.lock();
        state.scheduler.threads.remove(&self.number);
        state.frozen.remove(&self.number);
        self.world.pass_baton(state, Some(self.number));
    }
}

impl Drop for SimSlot {
    fn drop(&mut self) {
        self.release();
    }
}

struct LeaveOnDrop;

impl Drop for LeaveOnDrop {
    fn drop(&mut self) {
        panic::OBSERVER.set(None);
        panic::IS_MUTED.set(false);
        replace_current(None);
    }
}

#[inline]
fn replace_current(sim: Option<Rc<SimThread>>) -> Option<Rc<SimThread>> {
    ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(sim)))
}

/// The calling thread, as a part of a simulation.
pub(crate) struct SimThread {
    pub(crate) slot: SimSlot,
    span: RefCell<Option<EnteredSpan>>,
    /// How often the end of the simulation may yet unwind this thread. Without a limit, code that
    /// catches the unwinding and waits again would go on for ever.
    unwinds_left: Cell<u8>,
}

impl SimThread {
    #[inline]
    pub(crate) fn current() -> Option<Rc<Self>> {
        let current = replace_current(None)?;
        replace_current(Some(current.clone()));
        Some(current)
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, WorldState> {
        self.slot.world.lock()
    }

    #[cfg(feature = "quinn")]
    pub(crate) fn draw_seed(&self) -> [u8; 32] {
        let random = &mut self.lock().network.medium.random;
        std::array::from_fn(|_| random.next_u64() as u8)
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.lock().network.medium.now
    }

    pub(crate) fn now(&self) -> Instant {
        self.slot.world.epoch + self.elapsed()
    }

    pub(crate) fn note(&self, what: fmt::Arguments<'_>) {
        self.lock().network.medium.note(what);
    }

    pub(crate) fn is_over(&self) -> bool {
        self.lock().is_over
    }

    /// The next number of the simulation's own copy of a counter.
    pub(crate) fn next_serial(&self, address: usize) -> u64 {
        let mut state = self.lock();
        let next = state.serials.entry(address).or_default();
        std::mem::replace(next, *next + 1)
    }

    pub(crate) fn park(&self, until: Option<Instant>) {
        self.wait(&self.slot.notifier, until);
        self.slot.notifier.take_events();
    }

    /// Gives up the baton until `notifier` is notified or the time has come, and this thread is drawn.
    pub(super) fn wait(&self, notifier: &Arc<Notifier>, until: Option<Instant>) {
        let SimSlot { world, number, .. } = &self.slot;
        let mut state = world.lock();
        if !state.is_over {
            if thread::panicking() {
                (state.network.medium).note(format_args!("has panicked, and a destructor waits"));
            }
            state.network.medium.now += STEP;
            if let Some(thread) = state.scheduler.threads.get_mut(number) {
                thread.notifier = notifier.clone();
                thread.wakes_at = until.map_or(Duration::MAX, |until| {
                    until.saturating_duration_since(world.epoch)
                });
            }
            if !world.pass_baton(state, Some(*number)) {
                self.slot.gate.pass();
            }
            state = world.lock();
        }
        let is_over = state.is_over;
        drop(state);
        match is_over {
            true => self.die(),
            false => self.stamp_logs(),
        }
    }

    /// Another thread may get to run between any two polls.
    pub(crate) fn after_poll(&self) {
        let mut state = self.lock();
        state.steps += 1;
        let preemption = state.preemption;
        if state.network.medium.random.chance(preemption) {
            drop(state);
            return self.wait(&self.slot.notifier, Some(self.slot.world.epoch));
        }
        state.network.medium.now += STEP;
        drop(state);
        self.stamp_logs();
    }

    /// Unwinds the thread, which frees what it holds. Where that would abort, it sleeps for good.
    fn die(&self) -> ! {
        panic::IS_MUTED.set(true);
        if self.unwinds_left.get() > 0 && !thread::panicking() {
            self.unwinds_left.update(|left| left - 1);
            std::panic::resume_unwind(Box::new("the simulation is over"));
        }
        self.slot.release();
        loop {
            thread::park();
        }
    }

    /// Enters the `sim` span, at the error level so that no filter drops it.
    fn stamp_logs(&self) {
        let (seed, host) = (self.slot.world.seed, &*self.slot.process.name);
        panic::contain("the log's subscriber", || {
            self.span.take();
            let span =
                tracing::error_span!(parent: None, "sim", seed, host, time = ?self.elapsed());
            self.span.replace(Some(span.entered()));
        });
    }

    fn note_panic(culprit: &dyn fmt::Display, message: &str) {
        if let Some(sim) = Self::current() {
            let what = format!("{culprit} panicked: {message}");
            let mut state = sim.lock();
            state.network.medium.note(format_args!("{what}"));
            let who = state.network.medium.actor.clone();
            state.halt(FailureKind::Panic, format!("on {who}, {what}"));
        }
    }
}
