//! Tests a replicated key-value store under partitions and crashes, in a simulation.
//!
//! ```text
//! cargo run --release --features sim --example simulate             # tries 100 seeds
//! cargo run --release --features sim --example simulate 7           # shows the end of one run
//! cargo run --release --features sim --example simulate -- --bug    # finds a flaw, and its seed
//! ```
//!
//! The store and its clients are ordinary programs. Only `script` and `main` know of the simulation.

use std::collections::BTreeMap;
use std::error::Error;
use std::io;
use std::process::ExitCode;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::future::select_ok;
use futures::io::BufReader;
use futures::{AsyncBufReadExt, AsyncWriteExt};
use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{Context, Pipeline};
use loopgroup::sim::{self, Fault, Simulation};
use loopgroup::{task, time};

const NODES: [&str; 3] = ["a", "b", "c"];
const TIMEOUT: Duration = Duration::from_millis(200);

/// Values only grow, so the greatest that any node has is the latest.
type Disk = Arc<Mutex<BTreeMap<String, u64>>>;

/// Any node takes a `PUT` or a `GET`, and sees it through on itself and one other: a majority.
#[derive(Clone)]
struct Node {
    name: &'static str,
    disk: Disk,
    acknowledges_early: bool,
}

impl Node {
    fn main(&self) -> io::Result<()> {
        loopgroup::run(async |groups| {
            let node = self.clone();
            let serve = async move |channel: TcpChannel| {
                let reply = async |line: String, ctx: &Context<String>| {
                    ctx.write(node.answer(&line).await?.to_string()).await
                };
                Pipeline::new(channel)
                    .codec(LinesCodec::new(256))
                    .run(reply)
                    .await
            };
            groups
                .server()
                .child_handler(serve)
                .bind("0.0.0.0:7000")
                .await
        })
    }

    async fn answer(&self, request: &str) -> io::Result<u64> {
        match request.split(' ').collect::<Vec<_>>()[..] {
            ["MERGE", key, value] => Ok(self.merge(key, number(value)?)),
            ["GET", key] => Ok(self.merge(key, self.ask_a_peer(key, 0).await?)),
            ["PUT", key, value] => {
                let value = self.merge(key, number(value)?);
                let replicated = task::spawn_local(self.ask_a_peer(key, value));
                if !self.acknowledges_early {
                    replicated.await??;
                }
                Ok(value)
            }
            _ => Err(io::Error::other(format!("unknown request {request:?}"))),
        }
    }

    fn merge(&self, key: &str, value: u64) -> u64 {
        let mut disk = self.disk.lock().unwrap();
        let stored = disk.entry(key.to_owned()).or_default();
        *stored = value.max(*stored);
        *stored
    }

    /// Sends a `MERGE` to both other nodes, and takes the first answer.
    fn ask_a_peer(&self, key: &str, value: u64) -> impl Future<Output = io::Result<u64>> + use<> {
        let peers = NODES.into_iter().filter(|peer| *peer != self.name);
        let first =
            select_ok(peers.map(|peer| Box::pin(ask(peer, format!("MERGE {key} {value}")))));
        async { Ok(first.await?.0) }
    }
}

async fn ask(node: &str, request: String) -> io::Result<u64> {
    let exchange = async {
        let mut channel = TcpChannel::connect(format!("{node}:7000")).await?;
        channel.write_all(format!("{request}\n").as_bytes()).await?;
        let mut reply = String::new();
        BufReader::new(channel).read_line(&mut reply).await?;
        number(
            reply
                .strip_suffix('\n')
                .ok_or(io::ErrorKind::UnexpectedEof)?,
        )
    };
    time::timeout(TIMEOUT, exchange).await?
}

fn number(text: &str) -> io::Result<u64> {
    text.parse().map_err(io::Error::other)
}

/// Asks one node after another, until one answers.
async fn insist(first: usize, request: String) -> u64 {
    for node in NODES.iter().cycle().skip(first) {
        if let Ok(value) = ask(node, request.clone()).await {
            return value;
        }
        time::sleep(TIMEOUT).await;
    }
    unreachable!("a cycle has no end")
}

/// Writes ever greater values, and reads each back through another node.
fn client(key: &str) {
    loopgroup::block_on(async {
        for value in 1..=10 {
            insist(value as usize, format!("PUT {key} {value}")).await;
            time::sleep(TIMEOUT * 2).await;
            let read = insist(value as usize + 1, format!("GET {key}")).await;
            assert_eq!(read, value, "an acknowledged write to {key} is lost");
        }
    });
}

fn script(sim: &mut Simulation, acknowledges_early: bool) -> Result<(), Box<dyn Error>> {
    for name in NODES {
        let node = Node {
            name,
            disk: Disk::default(),
            acknowledges_early,
        };
        sim.add_host(name, move || node.main());
    }
    sim.add_host("client-x", || client("x"));
    sim.add_host("client-y", || client("y"));
    let faults = [Fault::Partition, Fault::OneWayPartition, Fault::Crash];
    sim.run_with_faults(Duration::from_secs(8), &NODES, &faults)?;
    sim.run_until_exit("client-x")?;
    Ok(sim.run_until_exit("client-y")?)
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let (flags, seeds): (Vec<_>, Vec<_>) = std::env::args().skip(1).partition(|it| it == "--bug");
    let seeds = match &seeds[..] {
        [] => 0..=99,
        [seed] => seed
            .parse()
            .map(|seed| seed..=seed)
            .map_err(|_| format!("{seed:?} is no seed"))?,
        _ => return Err("usage: simulate [--bug] [SEED]".into()),
    };
    let (mut runs, mut digest, mut events) = (0, 0u64, Vec::new());
    let explored = sim::explore(seeds, |sim| {
        let outcome = script(sim, !flags.is_empty());
        (runs, digest, events) = (runs + 1, digest.rotate_left(1) ^ sim.digest(), sim.events());
        outcome
    });
    match &explored {
        Ok(()) if runs == 1 => println!("{}", events[events.len().saturating_sub(20)..].join("\n")),
        Ok(()) => println!("no write was lost in {runs} runs"),
        Err(failure) => println!("{failure}"),
    }
    println!("digest {digest:016x}");
    Ok(explored.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS))
}
