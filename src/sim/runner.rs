//! Running one script with many seeds, or twice with one.

use std::error::Error;
use std::{env, thread};

use super::failure::Failure;
use super::simulation::{MAIN_STACK, Simulation, refuse_nesting};
use crate::panic;
use crate::sync::{Mutex, lock};
use crate::sys::sim_backend::FailureKind;
use crate::sys::thread::{available_cpus, pin_to};

const SEED_VARIABLE: &str = "LOOPGROUP_SEED";

/// The runs that are left frozen. Were they forgotten, a leak checker would fail the user's tests.
static FAILED: Mutex<Vec<Simulation>> = Mutex::new(Vec::new());

/// Runs `script` on a new [`Simulation`] for each seed, in order, until one fails. If the environment
/// variable `LOOPGROUP_SEED` is set, only that seed is run. [`explore_in_parallel`] is faster, if the runs
/// share no state.
///
/// # Errors
///
/// Returns the first failure of a run, or the first error or panic of the script. A script that adds
/// a host and never runs it fails too. The failed run's threads are left frozen, so that none of their
/// destructors can abort the process before the report is seen.
///
/// # Panics
///
/// Panics if there is no seed, if `LOOPGROUP_SEED` is not a number, and on a simulated host.
#[track_caller]
pub fn explore(
    seeds: impl IntoIterator<Item = u64>,
    mut script: impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<(), Failure> {
    for_each_seed(seeds, |seed| {
        run_script(Simulation::new(seed), &mut script).map(drop)
    })
}

/// As [`explore`], but runs a seed on each CPU at a time. It reports the same failure: that of the first
/// in `seeds` which fails. A few later seeds may have run by then, and printed their panics.
///
/// Make what a run's hosts share within `script`. Runs that share a static, a file or a captured value
/// can disturb each other, and then do not repeat.
///
/// Each run stays on one CPU, where its threads take turns faster, unless a quota allows the process only
/// some of its CPUs. `std::thread::available_parallelism` then gives 1 to the script and its hosts.
///
/// # Errors
///
/// As for [`explore`].
///
/// # Panics
///
/// As for [`explore`], and if the system gives no thread.
#[track_caller]
pub fn explore_in_parallel(
    seeds: impl IntoIterator<Item = u64, IntoIter: Send>,
    script: impl Fn(&mut Simulation) -> Result<(), Box<dyn Error>> + Sync,
) -> Result<(), Failure> {
    refuse_nesting();
    // Seeds are begun in order, so all those before one that fails are run to their ends.
    let waiting = Mutex::new(Some(seeds_to_run(seeds.into_iter()).enumerate()));
    let next = || lock(&waiting).as_mut()?.next();
    let logger = tracing::dispatcher::get_default(tracing::Dispatch::clone);
    let find_failure = |cpu: Option<usize>| {
        cpu.map(pin_to);
        let has_logger = !logger.is::<tracing::subscriber::NoSubscriber>();
        let _logger = has_logger.then(|| tracing::dispatcher::set_default(&logger));
        let found = std::iter::from_fn(next).find_map(|(place, seed)| {
            Some((
                place,
                run_script(Simulation::new(seed), &mut &script).err()?,
            ))
        });
        *lock(&waiting) = None;
        found
    };
    let count = thread::available_parallelism().map_or(1, usize::from);
    let cpus = available_cpus();
    let first = thread::scope(|scope| {
        let start = |index| {
            // Under a quota, every process that chose some of the CPUs would choose the same.
            let cpu = (cpus.len() == count).then(|| cpus[index]);
            let builder = thread::Builder::new()
                .name("script".into())
                .stack_size(MAIN_STACK);
            let started = builder.spawn_scoped(scope, move || find_failure(cpu));
            started.expect("cannot start a thread for a script")
        };
        let runners = Vec::from_iter((0..count).map(start)).into_iter();
        let failures =
            runners.filter_map(|it| it.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        failures.min_by_key(|(place, _)| *place)
    });
    first.map_or(Ok(()), |(_, failure)| Err(failure.replayable()))
}

/// As [`explore`], but runs `script` twice for each seed, and compares the events. Two runs may agree by
/// chance, as on the order of a small `HashMap`, so give it a few dozen seeds.
///
/// Events show sizes and times. To compare the bytes that are sent too, call
/// [`set_record_contents`](Simulation::set_record_contents) in the script, and for other values [`note`](super::note).
///
/// ```
/// use loopgroup::sim::{self, FailureKind};
///
/// let checked = sim::check_determinism(0..20, |sim| {
///     sim.add_host("clock", || sim::note(format!("{:?}", std::time::SystemTime::now())));
///     Ok(sim.run()?)
/// });
/// assert_eq!(checked.unwrap_err().kind(), FailureKind::Nondeterminism);
/// ```
///
/// # Errors
///
/// Shows the first event that differs. If none does, it fails as [`explore`] would.
///
/// # Panics
///
/// As for [`explore`].
#[track_caller]
pub fn check_determinism(
    seeds: impl IntoIterator<Item = u64>,
    mut script: impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<(), Failure> {
    for_each_seed(seeds, |seed| {
        let mut record = || {
            let simulation = Simulation::new(seed);
            let world = simulation.world.clone();
            world.lock().network.medium.trace.keep = usize::MAX;
            let outcome = run_script(simulation, &mut script).map(|it| it.events());
            (outcome, world)
        };
        let ((first, _), (second, world)) = (record(), record());
        let [one, other] =
            [&first, &second].map(|it| it.as_deref().unwrap_or_else(Failure::events));
        if one == other {
            return first.and(second).map(drop);
        }
        let alike = one.iter().zip(other).take_while(|(a, b)| a == b).count();
        let [a, b] = [one, other].map(|events| events.get(alike).map_or("(nothing more)", |it| it));
        let cause = format!("two runs differ after {alike} events:\n  first:  {a}\n  second: {b}");
        Err(Failure::of_difference(&world, cause, &one[..alike]))
    })
}

#[track_caller]
fn for_each_seed(
    seeds: impl IntoIterator<Item = u64>,
    try_seed: impl FnMut(u64) -> Result<(), Failure>,
) -> Result<(), Failure> {
    (seeds_to_run(seeds.into_iter()).try_for_each(try_seed)).map_err(Failure::replayable)
}

#[track_caller]
fn seeds_to_run(seeds: impl Iterator<Item = u64>) -> impl Iterator<Item = u64> {
    let mut seeds = seeds.peekable();
    assert!(seeds.peek().is_some(), "there is no seed to run");
    let chosen = chosen_seed();
    (chosen.into_iter()).chain(seeds.take_while(move |_| chosen.is_none()))
}

/// Gives the simulation back if it has passed.
fn run_script(
    mut simulation: Simulation,
    script: &mut impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<Simulation, Failure> {
    let outcome = panic::catch(|| script(&mut simulation));
    let (kind, cause) = match outcome {
        Ok(Ok(())) => {
            let cause =
                |host| format!("the script ended before {host} had run: call `run` or `run_for`");
            (FailureKind::Error, simulation.unbegun_host().map(cause))
        }
        Ok(Err(error)) => (
            FailureKind::Error,
            Some(format!("the script returned: {error}")),
        ),
        Err(payload) => (
            FailureKind::Panic,
            Some(format!("the script panicked: {}", panic::message(&payload))),
        ),
    };
    // A run that failed counts, whatever the script has made of it.
    let of_run = simulation.check_for_failure().err();
    match of_run.or_else(|| Some(Failure::new(&simulation.world, kind, cause?))) {
        Some(failure) => {
            lock(&FAILED).push(simulation);
            Err(failure)
        }
        None => Ok(simulation),
    }
}

#[track_caller]
fn chosen_seed() -> Option<u64> {
    let value = env::var_os(SEED_VARIABLE).filter(|value| !value.is_empty())?;
    match value.to_string_lossy().trim().parse() {
        Ok(seed) => Some(seed),
        Err(error) => panic!("{SEED_VARIABLE} is {value:?}, which is no seed: {error}"),
    }
}
