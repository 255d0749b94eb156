//! One round of load on a running server, turned into figures.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::time::{Duration, Instant};

use contestant::{percentile, server::GREETING};

use crate::load::{self, Fleet, LINE, PATIENCE, Schedule};
use crate::machine::number;
use crate::process::{self, Process};
use crate::roster::package_file;

const MIB: f64 = 1024.0 * 1024.0;

#[derive(Clone, Copy, PartialEq)]
pub enum Traffic {
    PingPong { connections: usize, bytes: usize },
    Paced,
    Flood,
    Reconnect,
    Broadcast,
    Wrk,
}

impl Traffic {
    /// How many times longer than usual a round is, so that a tail has enough samples.
    pub fn lengthening(self) -> u32 {
        match self {
            Self::Paced | Self::Flood => 4,
            _ => 1,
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
            Traffic::PingPong { connections, bytes } => self.saturate(connections, |fleet, end| {
                load::ping_pong(fleet, bytes, |_| Instant::now() < end)
            }),
            Traffic::Reconnect => self.saturate(64, load::reconnect),
            Traffic::Broadcast => self.saturate(1000, load::broadcast),
            Traffic::Paced => self.paced(),
            Traffic::Flood => self.flood(),
            Traffic::Wrk => self.wrk(),
        }?;
        self.server.settle()?;
        Ok(figures)
    }

    /// Gives operations a second, server CPU for each, how busy the load was, and memory.
    fn saturate(
        &self,
        connections: usize,
        pattern: impl Fn(&mut Fleet, Instant) -> io::Result<u64>,
    ) -> io::Result<Vec<f64>> {
        let mut fleet = Fleet::open(self.server.address()?, connections)?;
        if self.shared_core {
            fleet.sleep_when_idle();
        }
        // New connections start with small windows and an eager acknowledgement of every segment.
        pattern(&mut fleet, Instant::now() + self.duration / 10)?;

        let (cpu, idle) = (self.server.cpu_seconds()?, fleet.idle());
        let (start, load_cpu) = (Instant::now(), contestant::cpu_seconds());
        let operations = pattern(&mut fleet, start + self.duration)? as f64;
        let seconds = start.elapsed().as_secs_f64();
        let load_cpu = contestant::cpu_seconds() - load_cpu;
        let busy = (load_cpu - (fleet.idle() - idle).as_secs_f64()).max(0.0) / seconds;
        Ok(vec![
            operations / seconds,
            self.cpu_micros_since(cpu)? / operations,
            busy * 100.0,
            self.server.resident_bytes()? / MIB,
        ])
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
        let cpu = self.server.cpu_seconds()?;
        let micros = load::paced(&mut fleet, &schedule(self.duration))?.micros;
        let mut figures = [99.0, 99.9, 50.0]
            .map(|percent| percentile(&micros, percent))
            .to_vec();
        figures.push(self.cpu_micros_since(cpu)? / micros.len() as f64);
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

    /// Gives requests a second, server CPU for each, and memory.
    fn wrk(&self) -> io::Result<Vec<f64>> {
        let address = self.server.address()?;
        let response_length = check_response(address)? as f64;
        let cpu = self.server.cpu_seconds()?;
        let output = process::output(
            Command::new("wrk")
                .args(["--threads=1", "--connections=64", "--script"])
                .arg(package_file("summary.lua"))
                .arg(format!("--duration={}", self.duration.as_secs_f64().ceil()))
                .arg(format!("http://{address}/")),
        )?;
        let summary = output.lines().last().unwrap_or_default();
        match summary
            .split(' ')
            .map(number)
            .collect::<io::Result<Vec<_>>>()?[..]
        {
            [requests, bytes, micros, 0.0]
                if requests > 0.0 && bytes == requests * response_length =>
            {
                Ok(vec![
                    requests / micros * 1e6,
                    self.cpu_micros_since(cpu)? / requests,
                    self.server.resident_bytes()? / MIB,
                ])
            }
            _ => Err(io::Error::other(format!(
                "expected responses of {response_length} bytes and no errors; \
                 wrk's requests, bytes, microseconds and errors were {summary}"
            ))),
        }
    }

    fn cpu_micros_since(&self, cpu_seconds: f64) -> io::Result<f64> {
        Ok((self.server.cpu_seconds()? - cpu_seconds) * 1e6)
    }
}

pub fn find_wrk() -> io::Result<()> {
    // `--version` ends with a failure status, so only a failure to launch tells anything.
    match Command::new("wrk").arg("--version").output() {
        Ok(_) => Ok(()),
        Err(error) => Err(io::Error::other(format!("cannot run wrk: {error}"))),
    }
}

/// Checks one HTTP response in full and gives its length, which wrk's totals must then agree with.
fn check_response(address: SocketAddr) -> io::Result<usize> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")?;
    let mut buffer = [0; 1024];
    let length = stream.read(&mut buffer)?;
    let response = String::from_utf8_lossy(&buffer[..length]);
    if response.starts_with("HTTP/1.1 200 ") && response.ends_with(&format!("\r\n\r\n{GREETING}")) {
        Ok(length)
    } else {
        Err(io::Error::other(format!("wrong response: {response:?}")))
    }
}

/// Gives bytes per idle connection, and the MiB that a million would take at that rate.
///
/// A garbage-collected server is asked for its live heap, since its resident size shows only how
/// much garbage it has made.
pub fn idle_memory(server: &mut Process, collected: bool) -> io::Result<Vec<f64>> {
    const CONNECTIONS: usize = 15_000;
    // The first few connections pay for what is set up once.
    let mut fleet = Fleet::open(server.address()?, 16)?;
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
    fleet.grow(CONNECTIONS)?;
    let slope = (weigh()? - before) / CONNECTIONS as f64;
    Ok(vec![slope, (base + slope * 1e6) / MIB])
}
