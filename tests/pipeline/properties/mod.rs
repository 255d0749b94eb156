//! Whole pipelines under random scripts, on virtual time.
//!
//! A seed gives a [`script`], which is [`play`]ed over a [`link`] and leaves a [`trace`]. The
//! [`rules`] then judge each event of that against a [`model`].
//!
//! `PIPELINE_SEEDS=17 cargo test --test pipeline properties` replays one seed, and
//! `PIPELINE_SEEDS=0..100000` tries many.

mod link;
mod model;
mod play;
mod rules;
mod script;
mod trace;

use std::collections::BTreeMap;
use std::fmt::Write;
use std::ops::Range;
use std::panic::catch_unwind;

use proptest::strategy::{Strategy, ValueTree};
use proptest::test_runner::{Config, RngSeed, TestRunner};

use script::Script;
use trace::Trace;

const SEEDS: Range<u64> = 0..1000;
const MOST_SHRINKS: usize = 1000;
/// How many events are shown before the one that breaks a promise.
const EVENTS_SHOWN: usize = 30;

#[test]
fn pipelines_keep_their_promises_under_random_scripts() {
    let mut broken = BTreeMap::<_, Vec<u64>>::new();
    for seed in seeds() {
        for (promise, _) in judge(&draw(seed).current()).1 {
            broken.entry(promise).or_default().push(seed);
        }
    }
    let mut summary = String::new();
    for (promise, seeds) in &broken {
        let (count, first) = (seeds.len(), seeds[0]);
        explain(promise, first);
        writeln!(
            summary,
            "{promise}: broken by {count}, first by PIPELINE_SEEDS={first}"
        )
        .unwrap();
    }
    assert!(broken.is_empty(), "of the seeds {:?}:\n{summary}", seeds());
}

fn seeds() -> Range<u64> {
    let Ok(seeds) = std::env::var("PIPELINE_SEEDS") else {
        return SEEDS;
    };
    let parse = |seed: &str| seed.parse().expect("PIPELINE_SEEDS is like 17 or 0..100");
    match seeds.split_once("..") {
        Some((first, end)) => parse(first)..parse(end),
        None => parse(&seeds)..parse(&seeds) + 1,
    }
}

fn draw(seed: u64) -> impl ValueTree<Value = Script> {
    let mut runner = TestRunner::new(Config {
        rng_seed: RngSeed::Fixed(seed),
        ..Config::default()
    });
    script::script().new_tree(&mut runner).unwrap()
}

/// Plays a script. Returns its trace, and the broken promises with their places in that.
fn judge(script: &Script) -> (Trace, Vec<(&'static str, usize)>) {
    let Ok(trace) = catch_unwind(|| play::play(script)) else {
        return (Trace::new(), vec![("nothing panics or spins", 0)]);
    };
    let broken = rules::check(script, &trace);
    (trace, broken)
}

/// Shrinks the seed's script for as long as it breaks `promise`, and prints how it does.
fn explain(promise: &str, seed: u64) {
    let (mut tree, mut smallest) = (draw(seed), None);
    for _ in 0..MOST_SHRINKS {
        let script = tree.current();
        let (trace, broken) = judge(&script);
        let goes_on = match broken.into_iter().find(|(it, _)| *it == promise) {
            Some((_, index)) => {
                smallest = Some((script, trace, index));
                tree.simplify()
            }
            None => tree.complicate(),
        };
        if !goes_on {
            break;
        }
    }
    let Some((script, trace, index)) = smallest else {
        println!("\nSeed {seed} broke \"{promise}\" once, and not when it was played again.");
        return;
    };
    println!("\nSeed {seed} breaks \"{promise}\". Shrunk, it is\n{script:?}");
    let shown = trace.iter().take(index + 1);
    for (time, event) in shown.skip(index.saturating_sub(EVENTS_SHOWN)) {
        println!("{time:>10?}  {event:?}");
    }
}
