//! Load on a running server, turned into figures.

use std::io::{self, Read, Write};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use contestant::percentile;

use crate::load::{self, Fleet, LINE, Protocol, QuicClients, QuicWork, Schedule, Script};
use crate::process::{self, Process};

const MIB: f64 = 1024.0 * 1024.0;
/// Short enough that the machine's speed hardly changes between one contestant's and another's.
pub const SLICE: Duration = Duration::from_millis(15);

/// Load that keeps a server as busy as it can.
#[derive(Clone, Copy)]
pub enum Pattern {
    PingPong {
        connections: usize,
        bytes: usize,
    },
    /// This many connections, each replaced as soon as it has had its answer.
    Reconnect(Protocol, usize),
    Broadcast,
    /// A broadcast of the script's WebSocket messages.
    Room(&'static Script),
    /// This many connections, each of which repeats its script.
    Repeat(Protocol, usize),
    /// Connections that take turns, one request at a time, with a pause between the rounds.
    Rare(Protocol),
    H2load {
        tls: bool,
    },
    /// This many UDP clients, and the datagrams that each has in flight.
    Datagrams(usize, usize),
    Quic(QuicWork),
}

impl Pattern {
    pub fn is_tls(self) -> bool {
        match self {
            Self::Reconnect(protocol, _) | Self::Repeat(protocol, _) | Self::Rare(protocol) => {
                protocol.tls
            }
            Self::H2load { tls } => tls,
            Self::PingPong { .. } | Self::Broadcast | Self::Room(_) => false,
            Self::Datagrams(..) | Self::Quic(_) => false,
        }
    }

    pub fn connect(self, server: &Process) -> io::Result<Fleet> {
        let address = server.address()?;
        match self {
            Self::PingPong { connections, .. } => Fleet::open(address, connections),
            Self::Reconnect(protocol, count) | Self::Repeat(protocol, count) => {
                Fleet::speaking(protocol, address, count)
            }
            Self::Broadcast => Fleet::open(address, 1000),
            Self::Room(script) => {
                Ok(
                    Fleet::speaking(Script::websocket(false, 0, 1).plain(), address, 1000)?
                        .follow(script),
                )
            }
            Self::Rare(protocol) => Fleet::speaking(protocol, address, 1000),
            Self::H2load { .. } | Self::Datagrams(..) => Fleet::open(address, 0),
            Self::Quic(work) => {
                let mut fleet = Fleet::open(address, 0)?;
                fleet.quic = Some(QuicClients::open(address, work)?);
                Ok(fleet)
            }
        }
    }

    /// Makes requests for `duration`, waits for the last replies, and gives their number.
    pub fn drive(self, fleet: &mut Fleet, duration: Duration) -> io::Result<u64> {
        let end = Instant::now() + duration;
        match self {
            Self::PingPong { bytes, .. } => load::ping_pong(fleet, bytes, |_| Instant::now() < end),
            Self::Reconnect(..) => load::reconnect(fleet, end),
            Self::Broadcast | Self::Room(_) => load::broadcast(fleet, end),
            Self::Repeat(..) => load::ping_pong(fleet, LINE, |_| Instant::now() < end),
            Self::Datagrams(clients, window) => load::datagrams(fleet.server, clients, window, end),
            Self::Quic(work) => fleet
                .quic
                .as_ref()
                .expect("`connect` makes them")
                .drive(work, end),
            Self::Rare(_) => {
                thread::sleep(Duration::from_millis(150));
                load::one_by_one(fleet)
            }
            Self::H2load { tls } => {
                let url = format!("{}://{}/", if tls { "https" } else { "http" }, fleet.server);
                let report =
                    process::output(Command::new("h2load").args(["-n8000", "-c4", "-m100", &url]))?;
                match report.contains("8000 2xx") {
                    true => Ok(8000),
                    false => Err(io::Error::other(report)),
                }
            }
        }
    }

    /// Drives one slice. Gives server CPU for each request, and memory.
    pub fn slice(self, server: &Process, fleet: &mut Fleet) -> io::Result<Vec<f64>> {
        let before = server.cpu_micros()?;
        let requests = self.drive(fleet, SLICE)? as f64;
        server.settle()?;
        let cpu = (server.cpu_micros()? - before) / requests;
        Ok(vec![cpu, server.resident_bytes()? / MIB])
    }
}

/// Load that is measured by the wall clock, from a core of its own.
#[derive(Clone, Copy)]
pub enum Traffic {
    Full(Pattern),
    Paced,
    Flood,
}

impl Traffic {
    /// How many times longer than usual a round is, so that a tail has enough samples.
    pub fn lengthening(self) -> u32 {
        match self {
            Self::Paced | Self::Flood => 4,
            Self::Full(_) => 1,
        }
    }
}

pub struct Round<'a> {
    pub server: &'a Process,
    pub duration: Duration,
    /// Messages a second, where the rate is fixed.
    pub rate: u32,
    /// Whether the server also runs on the load's core.
    pub shared_core: bool,
}

impl Round<'_> {
    pub fn run(&self, traffic: Traffic) -> io::Result<Vec<f64>> {
        let figures = match traffic {
            Traffic::Full(pattern) => self.saturate(pattern),
            Traffic::Paced => self.paced(),
            Traffic::Flood => self.flood(),
        }?;
        self.server.settle()?;
        Ok(figures)
    }

    /// Gives requests a second, and server CPU for each.
    fn saturate(&self, pattern: Pattern) -> io::Result<Vec<f64>> {
        let mut fleet = pattern.connect(self.server)?;
        if !self.shared_core {
            fleet.spin();
        }
        pattern.drive(&mut fleet, self.duration / 10)?;
        let (cpu, start) = (self.server.cpu_micros()?, Instant::now());
        let requests = pattern.drive(&mut fleet, self.duration)? as f64;
        let rate = requests / start.elapsed().as_secs_f64();
        Ok(vec![rate, (self.server.cpu_micros()? - cpu) / requests])
    }

    /// Gives p99, p99.9, p50 and server CPU for each message.
    fn paced(&self) -> io::Result<Vec<f64>> {
        let mut fleet = Fleet::open(self.server.address()?, 256)?;
        let schedule = |duration| Schedule {
            bytes: 64,
            per_second: self.rate,
            duration,
            flood: 0,
        };
        load::paced(&mut fleet, &schedule(self.duration / 10))?;
        let cpu = self.server.cpu_micros()?;
        let micros = load::paced(&mut fleet, &schedule(self.duration))?.micros;
        let mut figures = [99.0, 99.9, 50.0]
            .map(|percent| percentile(&micros, percent))
            .to_vec();
        figures.push((self.server.cpu_micros()? - cpu) / micros.len() as f64);
        Ok(figures)
    }

    /// Gives the quiet connection's p99 and p50, and the flood's lines a second.
    fn flood(&self) -> io::Result<Vec<f64>> {
        let mut fleet = Fleet::open(self.server.address()?, 2)?;
        let schedule = |duration| Schedule {
            bytes: LINE,
            per_second: 2000,
            duration,
            flood: 1 << 20,
        };
        load::paced(&mut fleet, &schedule(self.duration / 10))?;
        let outcome = load::paced(&mut fleet, &schedule(self.duration))?;
        Ok(vec![
            percentile(&outcome.micros, 99.0),
            percentile(&outcome.micros, 50.0),
            (outcome.flooded / LINE) as f64 / outcome.elapsed.as_secs_f64(),
        ])
    }
}

/// Gives bytes per idle connection, and the MiB that a million would take at that rate.
///
/// A garbage-collected server is asked for its live heap, since its resident size shows only how
/// much garbage it has made.
pub fn idle_memory(
    server: &mut Process,
    protocol: Protocol,
    collected: bool,
) -> io::Result<Vec<f64>> {
    let connections = if protocol.tls { 5000 } else { 15_000 };
    // The first few connections pay for what is set up once.
    let mut fleet = Fleet::speaking(protocol, server.address()?, 16)?;
    let base = server.resident_bytes()?;
    let mut weigh = || {
        server.settle()?;
        if collected {
            server.ask()
        } else {
            server.resident_bytes()
        }
    };
    let before = weigh()?;
    fleet.grow(connections)?;
    thread::sleep(Duration::from_secs(1));
    let slope = (weigh()? - before) / connections as f64;
    Ok(vec![slope, (base + slope * 1e6) / MIB])
}

/// Gives how far the resident size and the allocated bytes have grown, in MiB, once the clients have left.
pub fn bursts(server: &mut Process) -> io::Result<Vec<f64>> {
    let (address, protocol) = (server.address()?, Script::get(1).over_tls());
    let mut after = |clients| {
        drop(Fleet::speaking(protocol, address, clients)?);
        thread::sleep(Duration::from_millis(500));
        server.settle()?;
        io::Result::Ok([server.resident_bytes()?, server.heap_bytes()?])
    };
    let (before, _, _, after) = (after(16)?, after(5000)?, after(5000)?, after(5000)?);
    Ok(vec![
        (after[0] - before[0]) / MIB,
        (after[1] - before[1]) / MIB,
    ])
}

/// Gives an established client's longest wait for a response while 10,000 others each send a hello at once,
/// and the time until the last of those is answered, in milliseconds.
pub fn storm(server: &Process) -> io::Result<Vec<f64>> {
    let address = server.address()?;
    let mut established = Fleet::speaking(Script::get(1).over_tls(), address, 1)?;
    let mut hello = Vec::new();
    load::tls_client()?.write_tls(&mut hello)?;
    let mut sockets: Vec<_> = (0..10_000)
        .map(|serial| load::dial(address, serial))
        .collect::<io::Result<_>>()?;
    server.settle()?;
    let start = Instant::now();
    sockets
        .iter_mut()
        .try_for_each(|socket| socket.write_all(&hello))?;
    thread::scope(|scope| {
        let storm = scope.spawn(|| {
            sockets
                .iter_mut()
                .try_for_each(|socket| socket.read_exact(&mut [0]))
        });
        let mut longest = Duration::ZERO;
        while !storm.is_finished() {
            let asked = Instant::now();
            load::one_by_one(&mut established)?;
            longest = longest.max(asked.elapsed());
            thread::sleep(Duration::from_millis(2));
        }
        storm.join().expect("it does not panic")?;
        Ok([longest, start.elapsed()]
            .map(|time| time.as_secs_f64() * 1e3)
            .into())
    })
}
