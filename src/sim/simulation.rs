//! A simulation as its script sees it: adding hosts, and letting time pass.

use std::fmt;
use std::net::IpAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use super::failure::Failure;
use crate::panic;
use crate::sys::sim_backend::{
    FailureKind, Goal, HostId, MOST_HOSTS, ProcessEnd, Random, SimSlot, SimThread, World, ip_of,
};

/// What a real main thread usually has.
pub(super) const MAIN_STACK: usize = 8 << 20;

type Main = Arc<dyn Fn() -> Result<(), String> + Send + Sync>;

/// Hosts, the network between them and a clock, all decided by one seed.
///
/// Hosts run only within the `run` methods. Between those, the script may bring on faults and look at
/// state that it shares with the hosts. Once a run has failed, every later one gives the same failure.
/// The [module](super) has an example.
///
/// # Panics
///
/// A method that takes a host's name panics if there is no such host.
pub struct Simulation {
    pub(super) world: Arc<World>,
    mains: Vec<Main>,
}

/// What a host's `main` may return: `()`, an `ExitCode`, or a `Result` of those. This trait is sealed.
#[diagnostic::on_unimplemented(
    note = "a host's `main` is not async: wrap a future in `loopgroup::block_on`"
)]
pub trait MainOutput: sealed::Sealed {}

mod sealed {
    #[diagnostic::on_unimplemented(
        message = "a host's `main` cannot return `{Self}`",
        note = "it is not async: wrap a future in `loopgroup::block_on`"
    )]
    pub trait Sealed {
        fn into_result(self) -> Result<(), String>;
    }
}

impl<T: sealed::Sealed> MainOutput for T {}

impl sealed::Sealed for () {
    fn into_result(self) -> Result<(), String> {
        Ok(())
    }
}

impl sealed::Sealed for ExitCode {
    fn into_result(self) -> Result<(), String> {
        (self == Self::SUCCESS)
            .then_some(())
            .ok_or(format!("{self:?}"))
    }
}

impl<T: sealed::Sealed, E: fmt::Debug> sealed::Sealed for Result<T, E> {
    fn into_result(self) -> Result<(), String> {
        self.map_err(|error| format!("{error:?}"))?.into_result()
    }
}

impl Simulation {
    /// A simulation with no hosts yet. [`explore`](super::explore) makes one for each of many seeds.
    ///
    /// # Panics
    ///
    /// Panics on a simulated host.
    #[track_caller]
    pub fn new(seed: u64) -> Self {
        refuse_nesting();
        Self {
            world: World::new(seed),
            mains: Vec::new(),
        }
    }

    /// Adds a host, and returns its address. Its `main` begins when time next passes, and is called again
    /// at each [`restart`](Self::restart). When it returns, its process ends. Whatever the closure has
    /// captured outlives a crash, and so can stand for a disk. Hold no lock of it across an `await`: a crash
    /// would leave it locked.
    ///
    /// # Panics
    ///
    /// Panics if the name is taken, is `localhost`, or is no host name, and beyond 65,000 hosts.
    #[track_caller]
    pub fn add_host<T: MainOutput>(
        &mut self,
        name: &str,
        main: impl Fn() -> T + Send + Sync + 'static,
    ) -> IpAddr {
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-_.".contains(it);
        assert!(
            name.starts_with(char::is_alphabetic)
                && name.chars().all(is_allowed)
                && !name.ends_with('.'),
            "{name:?} is no host name: begin with a letter, and use letters, digits, `-`, `_` and `.`"
        );
        let is_taken = self.world.lock().network.medium.host_named(name).is_some();
        assert!(
            !is_taken && !name.eq_ignore_ascii_case("localhost"),
            "the host name {name:?} is taken"
        );
        assert!(
            self.mains.len() < MOST_HOSTS,
            "a simulation has at most {MOST_HOSTS} hosts"
        );
        self.mains.push(Arc::new(move || main().into_result()));
        let host = self.world.lock().add_host(name);
        self.start(host);
        ip_of(host)
    }

    pub(super) fn start(&self, host: HostId) {
        let process = self.world.lock().start_process(host);
        let (main, name) = (self.mains[host].clone(), process.name.to_string());
        let builder = thread::Builder::new()
            .name(name.clone())
            .stack_size(MAIN_STACK);
        let started = SimSlot::reserve(&self.world, &process, "main")
            .and_then(|slot| builder.spawn(move || slot.run(true, || run_main(&main))));
        if let Err(error) = started {
            let cause = format!("cannot start {name}: {error}");
            self.world.lock().halt(FailureKind::Error, cause);
        }
    }

    /// Runs until every host's process has ended.
    ///
    /// # Errors
    ///
    /// The [module](super#what-fails-a-run) lists what fails a run.
    pub fn run(&mut self) -> Result<(), Failure> {
        self.run_to(Goal::AllExits)
    }

    /// Runs until one host's `main` has returned, as a client's does.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), and if the process has ended in another way, as by a crash.
    #[track_caller]
    pub fn run_until_exit(&mut self, host: &str) -> Result<(), Failure> {
        let id = self.host(host);
        self.run_to(Goal::Exit(id))?;
        let mut state = self.world.lock();
        if !state.scheduler.hosts[id].has_returned {
            let cause = format!("{host} has crashed or been killed, and its main has not returned");
            state.halt(FailureKind::Killed, cause);
        }
        drop(state);
        self.check_for_failure()
    }

    /// Lets virtual time pass.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), but hosts may wait all that time, and the time limit does not apply.
    /// The clock stops for good at its end, which `Duration::MAX` reaches.
    pub fn run_for(&mut self, duration: Duration) -> Result<(), Failure> {
        self.run_to(Goal::Time(self.elapsed().saturating_add(duration)))
    }

    pub(super) fn check_for_failure(&self) -> Result<(), Failure> {
        let halt = self.world.lock().scheduler.halt.clone();
        halt.map_or(Ok(()), |halt| Err(Failure::of_halt(&self.world, halt)))
    }

    pub(super) fn run_to(&mut self, goal: Goal) -> Result<(), Failure> {
        self.world.run(goal);
        self.check_for_failure()
    }

    /// The virtual time, counted from the start, at which a run that waits for hosts to exit fails. It is
    /// one hour by default.
    pub fn set_time_limit(&mut self, limit: Duration) {
        self.world.lock().scheduler.time_limit = limit;
    }

    /// How much real time one poll or blocking job may take before the run fails, 5 seconds by default.
    /// Raise it for slow code, or under a debugger.
    pub fn set_blocking_limit(&mut self, real_time: Duration) {
        self.world.lock().blocking_limit = real_time;
    }

    /// Whether events and the digest cover the bytes that are sent, and not only their number. It is off by
    /// default, since those of TLS differ from run to run.
    pub fn set_record_contents(&mut self, record: bool) {
        self.world.lock().network.medium.trace.has_contents = record;
    }

    /// The seed that it was made from.
    pub fn seed(&self) -> u64 {
        self.world.seed
    }

    /// A new generator, drawn from the seed.
    #[must_use]
    pub fn random(&mut self) -> Random {
        self.world.lock().random.fork()
    }

    /// The virtual time since the start.
    pub fn elapsed(&self) -> Duration {
        self.world.lock().network.medium.now
    }

    /// Whether the host has a process, paused or not.
    #[track_caller]
    pub fn is_running(&self, host: &str) -> bool {
        let host = self.host(host);
        self.world.lock().scheduler.hosts[host].process.is_some()
    }

    /// Adds an event of the script's to the run's record, as [`note`](super::note) does for a host.
    pub fn note(&mut self, what: impl fmt::Display) {
        let what = what.to_string();
        (self.world.lock().network.medium).note_landmark(format_args!("{what}"));
    }

    /// The last 1,000 events or more, oldest first. Their wording may change.
    pub fn events(&self) -> Vec<String> {
        self.world.lock().network.medium.trace.events()
    }

    /// A hash of every event so far. It is the same for two runs that went alike.
    pub fn digest(&self) -> u64 {
        self.world.lock().network.medium.trace.digest.0
    }

    /// A host that has been given no time to begin its `main`.
    pub(super) fn unbegun_host(&self) -> Option<String> {
        let state = self.world.lock();
        let hosts = state.scheduler.hosts.iter();
        let mut waiting = hosts.filter(|it| !it.has_begun && !it.is_paused);
        waiting.find_map(|it| Some(it.process.as_ref()?.name.to_string()))
    }

    #[track_caller]
    pub(super) fn host(&self, name: &str) -> HostId {
        let host = self.world.lock().network.medium.host_named(name);
        match host {
            Some(host) => host,
            None => panic!("the simulation has no host named {name:?}"),
        }
    }
}

#[track_caller]
pub(super) fn refuse_nesting() {
    assert!(
        !crate::sys::is_simulated(),
        "a simulated host cannot run a simulation"
    );
}

fn run_main(main: &Main) {
    let sim = SimThread::current().expect("it runs on a slot");
    let process = &sim.slot.process;
    sim.lock().scheduler.hosts[process.host].has_begun = true;
    let outcome = panic::catch(|| main()).map_err(|payload| panic::dismiss(&"main", payload));
    let mut state = sim.lock();
    if let Ok(Err(error)) = outcome {
        state.network.medium.note(format_args!("returns an error"));
        let cause = format!("the main of {} returned {error}", process.name);
        state.halt(FailureKind::Error, cause);
    }
    if state.scheduler.host_running(process).is_some() {
        state.network.medium.note(format_args!("exits"));
        state.scheduler.hosts[process.host].has_returned = true;
        state.end_process(process.host, ProcessEnd::Exit);
    }
}

/// Unwinds the hosts' threads, which runs their destructors.
impl Drop for Simulation {
    fn drop(&mut self) {
        self.world.tear_down();
    }
}

impl fmt::Debug for Simulation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Simulation")
            .field("seed", &self.seed())
            .field("elapsed", &self.elapsed())
            .finish_non_exhaustive()
    }
}
