//! Starting and parking threads, and the CPUs that they may run on.

use std::io;
use std::sync::Arc;
use std::task::Wake;
use std::thread::{self, Builder, Thread};
use std::time::Instant;

#[cfg(target_os = "linux")]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[cfg(feature = "sim")]
use super::sim_backend::{Bell, SimSeat};

/// Starts one of the runtime's own threads.
pub(crate) fn spawn(name: &str, run: impl FnOnce() + Send + 'static) -> io::Result<Unparker> {
    let (seat, builder) = (Seat::reserve(name)?, Builder::new().name(name.to_owned()));
    #[cfg(feature = "sim")]
    if let Some(bell) = seat.0.as_ref().map(|seat| seat.bell.clone()) {
        builder.spawn(|| seat.occupy(true, run))?;
        return Ok(Unparker::Simulated(bell));
    }
    let started = builder.spawn(|| seat.occupy(true, run))?;
    Ok(Unparker::System(started.thread().clone()))
}

/// A new thread's place in the simulation of the thread that starts it, if there is one.
#[derive(Default)]
pub(crate) struct Seat(#[cfg(feature = "sim")] Option<SimSeat>);

impl Seat {
    pub(crate) fn reserve(_name: &str) -> io::Result<Self> {
        if_simulated!(sim => {
            let SimSeat { world, process, .. } = &sim.seat;
            SimSeat::reserve(world, process, _name).map(|seat| Self(Some(seat)))
        });
        Ok(Self::default())
    }

    /// Runs `code` on the new thread. `_exits` says that the thread has nothing to do after that.
    pub(crate) fn occupy(self, _exits: bool, code: impl FnOnce()) {
        #[cfg(feature = "sim")]
        if let Some(seat) = self.0 {
            return seat.occupy(_exits, code);
        }
        code();
    }
}

/// Whether the calling thread is being unwound at the end of its simulation, and must run no hook.
pub(crate) fn is_dead() -> bool {
    if_simulated!(sim => sim.is_over());
    false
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
    Simulated(Arc<Bell>),
}

impl Unparker {
    pub(crate) fn of_this_thread() -> Self {
        if_simulated!(sim => Self::Simulated(sim.seat.bell.clone()));
        Self::System(thread::current())
    }

    pub(crate) fn unpark(&self) {
        match self {
            Self::System(thread) => thread.unpark(),
            #[cfg(feature = "sim")]
            Self::Simulated(bell) => bell.ring(),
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
