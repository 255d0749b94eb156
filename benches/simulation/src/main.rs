//! How many seeds a second loopgroup and turmoil run, on the same client and server.
//!
//! `cargo run --release --manifest-path benches/simulation/Cargo.toml [WORD]`
//!
//! With a word, only the rows that have it are run.

use std::error::Error;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, io, thread};

use loopgroup::net::TcpChannel;
use loopgroup::sim::{self, Simulation};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const ROUNDS: usize = 7;
const CLIENTS: [&str; 2] = ["client-1", "client-2"];

/// Each of two clients connects, exchanges some messages, and idles before its last.
#[derive(Clone, Copy)]
struct Scenario {
    name: &'static str,
    seeds: u64,
    messages: u64,
    idle: Duration,
    /// turmoil's time moves in steps. They are as long as the scenario allows.
    tick: Duration,
}

const SCENARIOS: [Scenario; 3] = [
    Scenario {
        name: "20 round trips for each client",
        seeds: 400,
        messages: 20,
        idle: Duration::ZERO,
        tick: Duration::from_millis(1),
    },
    Scenario {
        name: "2,000 round trips for each client",
        seeds: 8,
        messages: 2000,
        idle: Duration::ZERO,
        tick: Duration::from_millis(1),
    },
    Scenario {
        name: "an idle hour",
        seeds: 4,
        messages: 1,
        idle: Duration::from_secs(3600),
        tick: Duration::from_millis(100),
    },
];

async fn echo(mut stream: impl AsyncRead + AsyncWrite + Unpin) -> io::Result<()> {
    while let Ok(number) = stream.read_u64().await {
        stream.write_u64(number).await?;
    }
    Ok(())
}

async fn converse(
    mut stream: impl AsyncRead + AsyncWrite + Unpin,
    scenario: Scenario,
    sleep: impl AsyncFn(Duration),
) -> io::Result<()> {
    for number in 1..=scenario.messages {
        if number == scenario.messages {
            sleep(scenario.idle).await;
        }
        stream.write_u64(number).await?;
        assert_eq!(stream.read_u64().await?, number);
    }
    Ok(())
}

/// The server has a boss and two workers.
fn on_loopgroup(sim: &mut Simulation, scenario: Scenario) -> Result<(), Box<dyn Error>> {
    sim.set_time_limit(Duration::MAX);
    sim.add_host("server", || {
        let serve = async |channel: TcpChannel| echo(channel).await;
        loopgroup::run(async |groups| groups.server().child_handler(serve).bind("0.0.0.0:7").await)
    });
    for name in CLIENTS {
        sim.add_host(name, move || {
            loopgroup::block_on(async {
                let sleep = async |time| loopgroup::time::sleep(time).await;
                converse(TcpChannel::connect("server:7").await?, scenario, sleep).await
            })
        });
    }
    Ok(CLIENTS
        .iter()
        .try_for_each(|name| sim.run_until_exit(name))?)
}

fn on_turmoil(seed: u64, scenario: Scenario) {
    let mut sim = turmoil::Builder::new()
        .rng_seed(seed)
        .tick_duration(scenario.tick)
        .min_message_latency(Duration::from_micros(500))
        .max_message_latency(Duration::from_millis(5))
        .simulation_duration(scenario.idle + Duration::from_secs(60))
        .build();
    sim.host("server", async || {
        let listener = turmoil::net::TcpListener::bind("0.0.0.0:7").await?;
        loop {
            tokio::spawn(echo(listener.accept().await?.0));
        }
    });
    for name in CLIENTS {
        sim.client(name, async move {
            let sleep = async |time| tokio::time::sleep(time).await;
            Ok(converse(
                turmoil::net::TcpStream::connect("server:7").await?,
                scenario,
                sleep,
            )
            .await?)
        });
    }
    sim.run().unwrap();
}

/// Runs all of a scenario's seeds.
type Runner = fn(Scenario);

const RUNNERS: [(&str, Runner, Runner); 2] = [
    (
        "in parallel",
        |it| sim::explore_in_parallel(0..it.seeds, |sim| on_loopgroup(sim, it)).unwrap(),
        turmoil_in_parallel,
    ),
    (
        "one by one",
        |it| sim::explore(0..it.seeds, |sim| on_loopgroup(sim, it)).unwrap(),
        |it| (0..it.seeds).for_each(|seed| on_turmoil(seed, it)),
    ),
];

/// turmoil has no runner, so it gets one like ours: a pinned thread for each CPU.
fn turmoil_in_parallel(scenario: Scenario) {
    let next = &AtomicU64::new(0);
    thread::scope(|scope| {
        for cpu in core_affinity::get_core_ids().expect("the system tells of its CPUs") {
            scope.spawn(move || {
                core_affinity::set_for_current(cpu);
                let seeds = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                (seeds.take_while(|seed| *seed < scenario.seeds))
                    .for_each(|seed| on_turmoil(seed, scenario));
            });
        }
    });
}

fn compare(name: &str, scenario: Scenario, ours: Runner, theirs: Runner) {
    let rate = |run: Runner| {
        let began = Instant::now();
        run(scenario);
        scenario.seeds as f64 / began.elapsed().as_secs_f64()
    };
    let rounds = [(); ROUNDS].map(|()| (rate(ours), rate(theirs)));
    let sorted = |figure: fn((f64, f64)) -> f64| {
        let mut figures = rounds.map(figure);
        figures.sort_by(f64::total_cmp);
        figures
    };
    let (ours, theirs) = (sorted(|it| it.0)[ROUNDS / 2], sorted(|it| it.1)[ROUNDS / 2]);
    let [least, _, _, ratio, _, _, most] = sorted(|it| it.0 / it.1);
    println!("{name}: {ours:.0} seeds/s, turmoil {theirs:.0}: {ratio:.2}× ({least:.2}–{most:.2})");
}

fn main() {
    let word = env::args().nth(1).unwrap_or_default();
    for scenario in SCENARIOS {
        for (manner, ours, theirs) in RUNNERS {
            let name = format!("{}, {manner}", scenario.name);
            if name.contains(&word) {
                compare(&name, scenario, ours, theirs);
            }
        }
    }
}
