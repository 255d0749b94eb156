//! Takes a row's contestants through interleaved rounds.

use std::io;
use std::time::{Duration, Instant};

use contestant::Order;

use crate::machine::Machine;
use crate::options::Options;
use crate::process::{Absence, Process};
use crate::roster::{Contestant, NETTY};
use crate::rows::{Method, Row};
use crate::standings::{Entry, Standings, figure};
use crate::traffic::{self, Round, Traffic};

/// The JIT compiler shares the server's one core, so it needs this long.
const JVM_WARM_UP: Duration = Duration::from_secs(5);

pub struct Race<'a> {
    pub row: &'a Row,
    pub options: &'a Options,
    pub machine: &'a Machine,
}

impl<'a> Race<'a> {
    pub fn run(&self) -> Standings<'a> {
        let rounds = match self.row.method {
            Method::Count(_) => 1,
            _ if self.row.slow => self.options.rounds.div_ceil(3),
            _ => self.options.rounds,
        };
        let mut entries: Vec<_> = self
            .row
            .contestants
            .iter()
            .copied()
            .map(Entry::new)
            .collect();
        let mut servers: Vec<_> = entries.iter().map(|_| None).collect();
        for round in 0..rounds {
            eprint!("  round {}/{rounds}:", round + 1);
            // Each round starts one place further on, so that no contestant is always first.
            for place in 0..entries.len() {
                let index = (round + place) % entries.len();
                let entry = &mut entries[index];
                if entry.absence.is_some() {
                    continue;
                }
                match self.measure(entry.contestant, &mut servers[index]) {
                    Ok(figures) => {
                        eprint!("  [{}] {}", entry.contestant.label, figure(figures[0]));
                        entry.rounds.push(figures);
                    }
                    Err(absence) => {
                        eprint!("  [{}] {absence}", entry.contestant.label);
                        entry.absence = Some(absence);
                        servers[index] = None;
                    }
                }
            }
            eprintln!();
        }
        Standings {
            row: self.row,
            entries,
        }
    }

    /// One round for one contestant. `kept` holds its server from one round to the next.
    fn measure(&self, who: Contestant, kept: &mut Option<Process>) -> Result<Vec<f64>, Absence> {
        let duration = self.options.duration;
        match self.row.method {
            Method::Load(traffic) => {
                let server = match kept {
                    Some(server) => server,
                    None => kept.insert(self.start_warm(who, traffic)?),
                };
                Ok(self.load(server, traffic, duration * traffic.lengthening())?)
            }
            Method::Workload => Ok(self.start(who, &[])?.figures(duration)?),
            Method::IdleMemory => Ok(traffic::idle_memory(
                &mut self.start(who, &[])?,
                who == NETTY,
            )?),
            Method::Count(counter) => {
                Ok(vec![counter.per_echo(who, |tool| self.start(who, tool))?])
            }
        }
    }

    fn start(&self, who: Contestant, tool: &[String]) -> Result<Process, Absence> {
        let order = Order {
            variant: who.variant.to_owned(),
            // With no network in the way, half a round is as steady as a whole one.
            seconds: self.options.duration.as_secs_f64() / 2.0,
            load_cpu: self.machine.load_cpu(),
            ..self.row.order.clone()
        };
        let program = who.command_line().map_err(Absence::Skipped)?;
        let command_line = [tool, &program, &order.to_args()].concat();
        Process::start(&command_line, &self.server_cpus()).map_err(Absence::Skipped)
    }

    fn start_warm(&self, who: Contestant, traffic: Traffic) -> Result<Process, Absence> {
        if traffic == Traffic::Wrk {
            traffic::find_wrk().map_err(Absence::Skipped)?;
        }
        // A batch process does not preempt the one that wakes it, so each finds a full batch.
        let batch = ["chrt", "--batch", "0"].map(String::from);
        let server = self.start(who, if self.row.same_core { &batch } else { &[] })?;
        let start = Instant::now();
        // Whole rounds, so that the compiler also sees connections open and close.
        while who == NETTY && start.elapsed() < JVM_WARM_UP {
            self.load(&server, traffic, JVM_WARM_UP / 8)?;
        }
        Ok(server)
    }

    fn load(&self, server: &Process, traffic: Traffic, duration: Duration) -> io::Result<Vec<f64>> {
        let shared_core = self.server_cpus().contains(&self.machine.load_cpu());
        let round = Round {
            server,
            duration,
            rate: self.options.rate,
            shared_core,
        };
        round
            .run(traffic)
            .map_err(|error| match server.complaints() {
                complaints if complaints.is_empty() => error,
                complaints => io::Error::other(format!("{error}; the server said: {complaints}")),
            })
    }

    fn server_cpus(&self) -> Vec<usize> {
        if self.row.same_core {
            vec![self.machine.load_cpu()]
        } else {
            self.machine.server_cpus(self.row.order.loops)
        }
    }
}
