//! Running one script with many seeds, or twice with one.

use std::env;
use std::error::Error;

use super::failure::{Failure, FailureKind};
use super::simulation::Simulation;
use crate::panic;

const SEED_VARIABLE: &str = "LOOPGROUP_SEED";

/// Runs `script` on a new [`Simulation`] for each seed, in order, until one fails. If the environment
/// variable `LOOPGROUP_SEED` is set, only that seed is run.
///
/// # Errors
///
/// Returns the first failure of a run, or the first error or panic of the script.
///
/// # Panics
///
/// Panics if `LOOPGROUP_SEED` is not a number.
#[track_caller]
pub fn explore(
    seeds: impl IntoIterator<Item = u64>,
    mut script: impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<(), Failure> {
    let mut try_seed = |seed| play(&mut Simulation::new(seed), &mut script);
    let outcome = match chosen_seed() {
        Some(seed) => try_seed(seed),
        None => seeds.into_iter().try_for_each(try_seed),
    };
    outcome.map_err(|mut failure| {
        failure.can_replay = true;
        failure
    })
}

/// Runs `script` twice with one seed, and compares the events.
///
/// They show sizes and times. To compare the bytes that are sent too, call
/// [`record_contents`](Simulation::record_contents) in the script, and for other values [`note`](super::note).
///
/// ```
/// use loopgroup::sim::{self, FailureKind};
///
/// let checked = sim::check_determinism(7, |sim| {
///     sim.add_host("clock", || sim::note(format!("{:?}", std::time::SystemTime::now())));
///     Ok(sim.run()?)
/// });
/// assert_eq!(checked.unwrap_err().kind(), FailureKind::Nondeterminism);
/// ```
///
/// # Errors
///
/// Shows the first event that differs. If none does, it fails as [`explore`] would.
#[track_caller]
pub fn check_determinism(
    seed: u64,
    mut script: impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<(), Failure> {
    let mut record = || {
        let mut simulation = Simulation::new(seed);
        simulation.world.lock().network.medium.trace.keep = usize::MAX;
        let outcome = play(&mut simulation, &mut script);
        (simulation.events(), outcome, simulation.world.clone())
    };
    let (first, first_outcome, _) = record();
    let (second, second_outcome, world) = record();
    if first == second {
        return first_outcome.and(second_outcome);
    }
    let alike = first
        .iter()
        .zip(&second)
        .take_while(|(a, b)| a == b)
        .count();
    let [one, other] =
        [&first, &second].map(|events| events.get(alike).map_or("(nothing more)", |it| it));
    let cause =
        format!("two runs differ after {alike} events:\n  first:  {one}\n  second: {other}");
    Err(Failure::new(seed, &world, FailureKind::Nondeterminism, cause).after(first[..alike].iter()))
}

fn play(
    simulation: &mut Simulation,
    script: &mut impl FnMut(&mut Simulation) -> Result<(), Box<dyn Error>>,
) -> Result<(), Failure> {
    let outcome = panic::catch(|| script(simulation));
    // A run that failed counts, whatever the script has made of it.
    simulation.check_for_failure()?;
    let (kind, cause) = match outcome {
        Ok(Ok(())) => return Ok(()),
        Ok(Err(error)) => (FailureKind::Error, format!("the script returned: {error}")),
        Err(payload) => (
            FailureKind::Panic,
            format!("the script panicked: {}", panic::message(&payload)),
        ),
    };
    Err(Failure::new(
        simulation.seed(),
        &simulation.world,
        kind,
        cause,
    ))
}

#[track_caller]
fn chosen_seed() -> Option<u64> {
    let value = env::var_os(SEED_VARIABLE).filter(|value| !value.is_empty())?;
    match value.to_string_lossy().trim().parse() {
        Ok(seed) => Some(seed),
        Err(error) => panic!("{SEED_VARIABLE} is {value:?}, which is no seed: {error}"),
    }
}
