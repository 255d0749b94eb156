//! Starting and parking threads, and the CPUs that they may run on.

use std::cell::{Cell, LazyCell};
use std::sync::{Arc, Mutex, mpsc};
use std::task::Wake;
use std::thread::{self, Builder, Thread};
use std::time::{Duration, Instant};
use std::{env, io};

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[cfg(feature = "sim")]
use super::sim_backend::{Notifier, SimSlot};
use crate::io_error::invalid;
use crate::panic;
use crate::sync::lock;

const THREADS_VARIABLE: &str = "LOOPGROUP_THREADS";
/// A thread that has not begun to exit this long after it could have is taken to have other work.
const EXIT_WAIT: Duration = Duration::from_millis(200);

/// `LOOPGROUP_THREADS`, or else twice the available cores.
pub(crate) fn default_count() -> io::Result<usize> {
    if_simulated!(_ => Ok(2)); // A seed must give the same run on every machine.
    let value = env::var_os(THREADS_VARIABLE).unwrap_or_default();
    let text = value.to_string_lossy();
    match (!text.trim().is_empty()).then(|| text.trim().parse()) {
        None | Some(Ok(0)) => Ok(2 * thread::available_parallelism().map_or(1, usize::from)),
        Some(Ok(count)) => Ok(count),
        Some(Err(_)) => Err(invalid(format!(
            "{THREADS_VARIABLE} is {value:?}: it must be a number of threads, or 0 for the default"
        ))),
    }
}

/// How long a thread that would like to spin for `wanted` may do so.
pub(crate) fn spin_time(wanted: Duration) -> Duration {
    if_simulated!(_ => Duration::ZERO); // Virtual time would pass a microsecond at a time.
    wanted
}

/// Starts one of the runtime's own threads.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<Unparker> {
    let slot = ThreadSlot::reserve(name)?;
    let builder = Builder::new().name(name.to_owned());
    #[cfg(feature = "sim")]
    if let Some(notifier) = slot.0.as_ref().map(|slot| slot.notifier.clone()) {
        builder.spawn(|| slot.run(true, run))?;
        return Ok(Unparker::Simulated(notifier));
    }
    let started = builder.spawn(|| slot.run(true, run))?;
    Ok(Unparker::System(started.thread().clone()))
}

/// A new thread's place in the simulation of the thread that starts it, if there is one.
#[derive(Default)]
pub(crate) struct ThreadSlot(#[cfg(feature = "sim")] Option<SimSlot>);

impl ThreadSlot {
    pub(crate) fn reserve(_name: &str) -> io::Result<Self> {
        if_simulated!(sim => {
            let SimSlot { world, process, .. } = &sim.slot;
            SimSlot::reserve(world, process, _name).map(|slot| Self(Some(slot)))
        });
        Ok(Self::default())
    }

    /// Runs `code` on the new thread. `_exits` says that the thread has nothing to do after that.
    pub(crate) fn run(self, _exits: bool, code: impl FnOnce()) {
        #[cfg(feature = "sim")]
        if let Some(slot) = self.0 {
            return slot.run(_exits, code);
        }
        code();
    }
}

/// Runs a user's hook and contains its panic. The thread of a simulated process that has ended is
/// unwound only to free its memory, and runs no hook.
pub(crate) fn run_hook(culprit: &str, hook: impl FnOnce()) {
    #[cfg(feature = "sim")]
    if super::sim_backend::SimThread::current().is_some_and(|sim| sim.is_over()) {
        return;
    }
    panic::contain(culprit, hook);
}

/// Calls `fallback` unless the calling thread begins to exit soon. Only another thread can tell
/// that, so if none can be started the call is made at once.
pub(crate) fn unless_exiting(fallback: impl Fn() + Clone + Send + 'static) {
    thread_local! {
        /// Thread-locals are dropped in the reverse order of their first use, so this one goes first.
        static EXITING: Cell<Option<mpsc::Sender<()>>> = const { Cell::new(None) };
    }
    if_simulated!(_ => fallback());
    let ((exiting, heard), later) = (mpsc::channel(), fallback.clone());
    EXITING.set(Some(exiting));
    let waiting = spawn("loopgroup-stop", move || {
        if heard.recv_timeout(EXIT_WAIT) == Err(mpsc::RecvTimeoutError::Timeout) {
            later();
        }
    });
    if waiting.is_err() {
        fallback();
    }
}

/// Blocks until the thread is unparked or the time has come, or perhaps less long.
pub(crate) fn park(until: Option<Instant>) {
    if_simulated!(sim => sim.park(until));
    match until {
        Some(until) => thread::park_timeout(until.saturating_duration_since(super::now())),
        None => thread::park(),
    }
}

/// Ends a thread's current [`park`], or else its next.
pub(crate) enum Unparker {
    System(Thread),
    #[cfg(feature = "sim")]
    Simulated(Arc<Notifier>),
}

impl Unparker {
    pub(crate) fn of_this_thread() -> Self {
        if_simulated!(sim => Self::Simulated(sim.slot.notifier.clone()));
        Self::System(thread::current())
    }

    pub(crate) fn unpark(&self) {
        match self {
            Self::System(thread) => thread.unpark(),
            #[cfg(feature = "sim")]
            Self::Simulated(notifier) => notifier.notify(),
        }
    }
}

impl Wake for Unparker {
    fn wake(self: Arc<Self>) {
        self.unpark();
    }
}

/// The CPUs that the calling thread may be pinned to.
pub(crate) fn available_cpus() -> Vec<usize> {
    cfg_select! {
        target_os = "linux" => {
            let cpus = sched_getaffinity(None).unwrap_or_default();
            (0..CpuSet::MAX_CPU).filter(|cpu| cpus.is_set(*cpu)).collect()
        }
        _ => core_affinity::get_core_ids().into_iter().flatten().map(|core| core.id).collect(),
    }
}

/// Returns whether the calling thread is now pinned to `cpu`, which is one of the available ones.
pub(crate) fn pin_to(cpu: usize) -> bool {
    if_simulated!(_ => true);
    cfg_select! {
        target_os = "linux" => {
            let mut cpus = CpuSet::new();
            cpus.set(cpu);
            sched_setaffinity(None, &cpus).is_ok()
        }
        _ => core_affinity::set_for_current(core_affinity::CoreId { id: cpu }),
    }
}

/// Fails if the calling thread could not be pinned to each of `wanted`.
pub(crate) fn check_cpus(wanted: &[usize]) -> io::Result<()> {
    if_simulated!(_ => Ok(())); // Nothing is pinned there.
    let available = LazyCell::new(available_cpus);
    match wanted.iter().find(|cpu| !available.contains(cpu)) {
        Some(cpu) => Err(invalid(format!(
            "cannot pin to CPU {cpu}: the available ones are {:?}",
            *available
        ))),
        None => Ok(()),
    }
}

/// The set of CPUs that a thread may run on.
///
/// A new thread inherits its starter's set. Threads start on demand, perhaps from a pinned one, so
/// each is given the set that its group was built under.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct CpuMask {
    #[cfg(target_os = "linux")]
    cpus: Option<CpuSet>,
}

impl CpuMask {
    pub(crate) fn of_this_thread() -> Self {
        Self {
            #[cfg(target_os = "linux")]
            cpus: sched_getaffinity(None).ok(),
        }
    }

    pub(crate) fn apply_to_this_thread(&self) {
        #[cfg(target_os = "linux")]
        if let Some(Err(error)) = self.cpus.map(|cpus| sched_setaffinity(None, &cpus)) {
            log!(warn, "cannot restore this thread's CPU mask: {error}");
        }
    }

    /// Runs `code` under this mask, so that the threads which it starts inherit it.
    pub(crate) fn lend_to_this_thread<T>(&self, code: impl FnOnce() -> T) -> T {
        let own = Self::of_this_thread();
        if own == *self {
            return code();
        }
        self.apply_to_this_thread();
        let result = code();
        own.apply_to_this_thread();
        result
    }
}

/// The CPU time of one thread over a span of its life. Any thread can read it.
#[derive(Default)]
pub(crate) struct CpuClock(Mutex<CpuSpan>);

#[derive(Default)]
struct CpuSpan {
    /// The thread's clock, and what that read at the start. `None` before the start and after the stop.
    running: Option<(i32, Duration)>,
    at_stop: Duration,
}

impl CpuClock {
    pub(crate) fn start_on_this_thread(&self) {
        if super::is_simulated() {
            return;
        }
        cfg_select! {
            // What `pthread_getcpuclockid` gives: the kernel's encoding of a thread's scheduler clock.
            target_os = "linux" => { let clock = !rustix::thread::gettid().as_raw_pid() << 3 | 6; }
            _ => { let clock = 0; }
        }
        lock(&self.0).running = Some((clock, read_cpu_clock(clock)));
    }

    /// This must come before the thread ends, and its id is given to another.
    pub(crate) fn stop(&self) {
        let mut span = lock(&self.0);
        (span.at_stop, span.running) = (span.read(), None);
    }

    pub(crate) fn read(&self) -> Duration {
        lock(&self.0).read()
    }
}

impl CpuSpan {
    fn read(&self) -> Duration {
        match self.running {
            Some((clock, start)) => read_cpu_clock(clock).saturating_sub(start),
            None => self.at_stop,
        }
    }
}

fn read_cpu_clock(_clock: i32) -> Duration {
    cfg_select! {
        target_os = "linux" => nix::time::ClockId::from_raw(_clock).now().map_or(Duration::ZERO, Duration::from),
        _ => Duration::ZERO,
    }
}
