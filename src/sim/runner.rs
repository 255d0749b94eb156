//! Running one script with many seeds, or twice with one.

use std::env;
use std::error::Error;

use super::failure::Failure;
use super::simulation::Simulation;
use crate::panic;
use crate::sync::{Mutex, lock};
use crate::sys::sim_backend::FailureKind;

const SEED_VARIABLE: &str = "LOOPGROUP_SEED";

/// The runs that are left frozen. Were they forgotten, a leak checker would fail the user's tests.
static FAILED: Mutex<Vec<Simulation>> = Mutex::new(Vec::new());

/// Runs `script` on a new [`Simulation`] for each seed, in order, until one fails. If the environment
/// variable `LOOPGROUP_SEED` is set, only that seed is run.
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
        play(Simulation::new(seed), &mut script).map(drop)
    })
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
            let outcome = play(simulation, &mut script).map(|it| it.events());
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
    mut try_seed: impl FnMut(u64) -> Result<(), Failure>,
) -> Result<(), Failure> {
    let mut seeds = seeds.into_iter().peekable();
    assert!(seeds.peek().is_some(), "there is no seed to run");
    let outcome = match chosen_seed() {
        Some(seed) => try_seed(seed),
        None => seeds.try_for_each(try_seed),
    };
    outcome.map_err(|mut failure| {
        failure.can_replay = true;
        failure
    })
}

/// Gives the simulation back if it has passed.
fn play(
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
