//! One seed gives one run, and different seeds give different ones.

use std::collections::{BTreeSet, HashSet};
use std::sync::Mutex;
use std::thread;

use futures::AsyncWriteExt;
use futures::future::join_all;
use loopgroup::sim::{self, FailureKind, Fault, Simulation};
use loopgroup::{EventLoopGroup, Pool, block_on, task, time};

use crate::fixtures::*;
use crate::support::{Example, PATIENCE, isolated};

/// Uses every kind of thread, and every counter that the process would otherwise share.
fn busy_cluster(sim: &mut Simulation) -> Outcome {
    sim.set_blocking_limit(PATIENCE);
    sim.set_record_contents(true);
    sim.add_host("server", echo_server);
    add_client(sim, "client", async || {
        let group = EventLoopGroup::builder().stall_threshold(ms(50)).build()?;
        let session = |_| {
            group.spawn(async {
                time::sleep(sim::random().duration(ms(0)..=ms(900))).await;
                task::spawn_blocking(|| sim::note("job")).await?;
                let channel = connect().await?;
                sim::note(format!("{channel:?} in task {}", task::id()));
                time::timeout(secs(1), ping(&channel)).await?
            })
        };
        sim::note(format!("{:?}", join_all((0..8).map(session)).await));
        sim::note(group.shutdown_gracefully().await);
        Ok(())
    });
    sim.run_for(ms(5))?;
    sim.run_with_faults(secs(1), &["server"], &Fault::ALL[..6])?;
    Ok(sim.run_until_exit("client")?)
}

fn digests() -> Vec<u64> {
    let digest = |seed| {
        let mut sim = Simulation::new(seed);
        busy_cluster(&mut sim).map(|()| sim.digest()).unwrap()
    };
    (0..12).map(digest).collect()
}

#[test]
fn simulations_that_run_side_by_side_repeat_one_that_ran_alone() {
    let alone = digests();
    assert_eq!(BTreeSet::from_iter(&alone).len(), alone.len());
    for beside in [(); 4].map(|()| thread::spawn(digests)) {
        assert_eq!(beside.join().unwrap(), alone);
    }
    sim::check_determinism([99], busy_cluster).unwrap();
}

#[test]
fn seeds_in_parallel_give_the_runs_that_they_give_alone() {
    let seen = Mutex::new(vec![0; 12]);
    let explored = sim::explore_in_parallel(0..12, |sim| {
        busy_cluster(sim)?;
        seen.lock().unwrap()[sim.seed() as usize] = sim.digest();
        Ok(())
    });
    explored.unwrap();
    assert_eq!(seen.into_inner().unwrap(), digests());
}

#[test]
fn seeds_in_parallel_report_the_first_that_fails_though_a_later_one_fails_sooner() {
    let script = |sim: &mut Simulation| match sim.seed() {
        0..5 => Ok(()),
        5 => busy_cluster(sim).and(Err("late".into())),
        _ => Err("soon".into()),
    };
    let alone = sim::explore(0.., script).unwrap_err();
    let failure = sim::explore_in_parallel(0.., script).unwrap_err();
    assert_eq!(
        (failure.seed(), failure.to_string()),
        (5, alone.to_string())
    );
}

#[test]
fn another_process_repeats_a_run_whatever_its_environment() {
    let run = |threads| {
        let mut command = Example::command("simulate");
        let output = command
            .arg("7")
            .env("LOOPGROUP_THREADS", threads)
            .output()
            .unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert!(run("1").lines().last().unwrap().starts_with("digest "));
    assert_eq!(run("1"), run("5"));
    assert_ne!(run("1"), Example::output("simulate", &["8"]));
}

#[test]
fn the_example_finds_its_flaw_and_the_variable_replays_it() {
    let report = |seed: &str| {
        let mut command = Example::command("simulate");
        let output = command
            .arg("--bug")
            // Under a sanitizer, printing one takes so long that the host passes for blocked.
            .env("RUST_BACKTRACE", "0")
            .env("LOOPGROUP_SEED", seed)
            .output()
            .unwrap();
        assert!(!output.status.success());
        let text = String::from_utf8(output.stdout).unwrap();
        text[..text.rfind("digest").unwrap()].to_owned()
    };
    let found = report("");
    assert_says(&found, &["an acknowledged write", "is lost"]);
    let seed = found.split("LOOPGROUP_SEED=").nth(1).unwrap();
    assert_eq!(report(seed.trim_end_matches(['.', '\n'])), found);
}

#[test]
fn the_variable_chooses_one_seed() {
    isolated(&[("LOOPGROUP_SEED", "1234")], || {
        let mut seen = Vec::new();
        check(|sim| {
            seen.push(sim.seed());
            Ok(())
        });
        assert_eq!(seen, [1234]);
        let failure = sim::explore_in_parallel(0..9, |_| Err("always".into()));
        assert_eq!(failure.unwrap_err().seed(), 1234);
    });
}

#[test]
fn seeds_find_every_order_of_the_polls_of_two_loops() {
    let mut orders = BTreeSet::new();
    let explored = explore(0..1000, |sim| {
        let journal = Journal::default();
        let steps = journal.clone();
        sim.add_host("host", move || {
            let (group, start) = (EventLoopGroup::new(2).unwrap(), time::now() + ms(5));
            let two_steps = |name| {
                let steps = steps.clone();
                group.spawn(async move {
                    time::sleep_until(start).await;
                    steps.push(name);
                    task::yield_now().await;
                    steps.push(name);
                })
            };
            block_on(join_all(["a", "b"].map(two_steps)));
        });
        sim.run()?;
        orders.insert(journal.take().concat());
        Ok(())
    });
    explored.unwrap();
    assert_eq!(
        Vec::from_iter(orders),
        ["aabb", "abab", "abba", "baab", "baba", "bbaa"]
    );
}

#[test]
fn the_check_shows_the_first_event_that_a_hash_order_has_changed() {
    let failure = sim::check_determinism([1], |sim| {
        sim.set_record_contents(true);
        sim.add_host("server", echo_server);
        add_client(sim, "client", async || {
            let bytes = Vec::from_iter(HashSet::<u8>::from_iter(0..200));
            connect().await?.write_all(&bytes).await
        });
        Ok(sim.run_until_exit("client")?)
    });
    let failure = failure.unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Nondeterminism);
    let report = failure.to_string();
    for line in report.lines().skip(1).take(2) {
        assert_says(line, &["client/main", "writes"]);
    }
}

#[test]
fn a_dropped_pool_closes_its_connections_in_one_order() {
    sim::check_determinism([1], |sim| {
        sim.set_blocking_limit(PATIENCE);
        sim.add_host("server", echo_server);
        add_client(sim, "client", async || {
            let pool = Pool::builder(async |_: u8| connect().await).build();
            for destination in 0..20 {
                pool.acquire(destination).await?.release();
            }
            Ok(())
        });
        Ok(sim.run_until_exit("client")?)
    })
    .unwrap();
}
