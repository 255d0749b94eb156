//! How many seeds a second loopgroup and turmoil run, on the same client and server.
//!
//! `cargo run --release --manifest-path benches/simulation/Cargo.toml`

use std::io;
use std::time::{Duration, Instant};

use loopgroup::net::TcpChannel;
use loopgroup::sim::Simulation;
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

const SCENARIOS: [Scenario; 2] = [
    Scenario {
        name: "20 round trips for each client",
        seeds: 100,
        messages: 20,
        idle: Duration::ZERO,
        tick: Duration::from_millis(1),
    },
    Scenario {
        name: "an idle hour",
        seeds: 5,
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
fn on_loopgroup(seed: u64, scenario: Scenario) {
    let mut sim = Simulation::new(seed);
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
    CLIENTS
        .iter()
        .for_each(|name| sim.run_until_exit(name).unwrap());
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

fn main() {
    for scenario in SCENARIOS {
        let rate = |run: fn(u64, Scenario)| {
            let began = Instant::now();
            (0..scenario.seeds).for_each(|seed| run(seed, scenario));
            scenario.seeds as f64 / began.elapsed().as_secs_f64()
        };
        let rounds = [(); ROUNDS].map(|()| (rate(on_loopgroup), rate(on_turmoil)));
        let sorted = |figure: fn((f64, f64)) -> f64| {
            let mut figures = rounds.map(figure);
            figures.sort_by(f64::total_cmp);
            figures
        };
        let (ours, theirs) = (sorted(|it| it.0)[ROUNDS / 2], sorted(|it| it.1)[ROUNDS / 2]);
        let [least, _, _, ratio, _, _, most] = sorted(|it| it.0 / it.1);
        let name = scenario.name;
        println!(
            "{name}: {ours:.0} seeds/s, turmoil {theirs:.0}: {ratio:.2}× ({least:.2}–{most:.2})"
        );
    }
}
