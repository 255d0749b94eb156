//! `JoinSet`, the blocking pool and timers.

use std::io;
use std::pin::Pin;
use std::task::{Context, Waker};
use std::time::{Duration, Instant};

use crate::Row;
use crate::lap::{Lap, Stopwatch};
use crate::runtimes::{Loopgroup, Runtime, Tokio, at_once};

/// The two sets have the same methods, and no trait in common.
macro_rules! join_set {
    ($runtime:ty, $set:ty) => {
        |size, times| {
            <$runtime>::run(async move {
                let (mut set, mut sum, watch) = (<$set>::new(), 0, Stopwatch::start());
                for _ in 0..times {
                    for number in 0..size {
                        set.spawn(async move { number });
                    }
                    while let Some(number) = set.join_next().await {
                        sum += number?;
                    }
                }
                assert_eq!(sum, times * size * (size - 1) / 2);
                Ok(watch.stop(size * times))
            })
        }
    };
}

pub const ROWS: &[Row] = &[
    Row {
        name: "`JoinSet`, spawn and join",
        unit: "tasks",
        sizes: [10, 20_000],
        sides: [
            join_set!(Loopgroup, loopgroup::task::JoinSet<usize>),
            join_set!(Tokio, tokio::task::JoinSet<usize>),
        ],
    },
    Row {
        name: "Blocking pool, an empty job",
        unit: "at once",
        sizes: [1, 200],
        sides: [blocking_jobs::<Loopgroup>, blocking_jobs::<Tokio>],
    },
    Row {
        name: "Timers of mixed lengths, replace any one",
        unit: "timers",
        sizes: [1000, 100_000],
        sides: [replace_timers::<Loopgroup>, replace_timers::<Tokio>],
    },
    Row {
        name: "Timers of mixed lengths, CPU for a sleep of 1 to 5 ms",
        unit: "tasks",
        sizes: [100, 10_000],
        sides: [sleeps::<Loopgroup>, sleeps::<Tokio>],
    },
];

fn blocking_jobs<R: Runtime>(size: usize, times: usize) -> io::Result<Lap> {
    R::run(async move {
        let (mut jobs, watch) = (Vec::new(), Stopwatch::start());
        for _ in 0..times {
            jobs.extend((0..size).map(|number| R::spawn_blocking(move || number)));
            for (number, job) in jobs.drain(..).enumerate() {
                assert_eq!(job.await, number);
            }
        }
        Ok(watch.stop(size * times))
    })
}

/// A number below `limit` that looks random, and is the same for both sides.
fn scatter(seed: usize, limit: usize) -> usize {
    let mixed = (seed as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    let mixed = (mixed ^ mixed >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15);
    (((mixed >> 32) * limit as u64) >> 32) as usize
}

fn replace_timers<R: Runtime>(size: usize, times: usize) -> io::Result<Lap> {
    let sleep = |seed| {
        R::sleep(Duration::from_millis(
            10_000 + scatter(seed, 600_000) as u64,
        ))
    };
    let arm = |timer: Pin<&mut _>| {
        assert!(Future::poll(timer, &mut Context::from_waker(Waker::noop())).is_pending());
    };
    // tokio's budget would keep most of its timers from being armed.
    R::run(tokio::task::coop::unconstrained(async move {
        let mut timers: Vec<_> = (0..size).map(|seed| Box::pin(sleep(seed))).collect();
        timers.iter_mut().for_each(|timer| arm(timer.as_mut()));
        let watch = Stopwatch::start();
        for seed in size..size + times {
            let timer = &mut timers[scatter(!seed, size)];
            timer.set(sleep(seed));
            arm(timer.as_mut());
        }
        Ok(watch.stop(times))
    }))
}

fn sleeps<R: Runtime>(size: usize, times: usize) -> io::Result<Lap> {
    R::run(async move {
        let watch = Stopwatch::of_this_thread();
        let sleeper = |number| async move {
            let (start, mut total) = (Instant::now(), Duration::ZERO);
            for seed in number * times..(number + 1) * times {
                let length = Duration::from_micros(1000 + scatter(seed, 4000) as u64);
                R::sleep(length).await;
                total += length;
            }
            assert!(start.elapsed() >= total);
            Ok(())
        };
        at_once::<R, _>(size, sleeper).await?;
        Ok(watch.stop(size * times))
    })
}
