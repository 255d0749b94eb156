//! Takes a row's contestants through interleaved rounds.

use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};
use std::{io, thread};

use contestant::Order;

use crate::load::Fleet;
use crate::machine::{self, Machine};
use crate::options::Options;
use crate::process::{Absence, Process};
use crate::roster::{Contestant, NETTY};
use crate::rows::{Method, Row};
use crate::standings::{Entry, Standings};
use crate::traffic::{self, Pattern, Round, SLICE, Traffic};

/// The JIT compiler shares the server's one core, so it needs this long.
const JVM_WARM_UP: Duration = Duration::from_secs(5);

pub struct Race<'a> {
    pub row: &'a Row,
    pub options: &'a Options,
    pub machine: &'a Machine,
}

/// What a contestant keeps from one turn to the next.
#[derive(Default)]
struct Kept {
    fleet: Option<Fleet>,
    server: Option<Process>,
}

type Outcome = Result<Vec<f64>, Absence>;

impl<'a> Race<'a> {
    pub fn run(&self) -> Standings<'a> {
        let rounds = match self.row.method {
            Method::Count(_) => 1,
            _ if self.row.slow => self.options.rounds.div_ceil(3),
            _ => self.options.rounds,
        };
        // Turn 0 of a sliced round starts the servers, and gives no sample.
        let turns = match self.row.method {
            Method::Sliced(_) => 0..=self.options.duration.div_duration_f64(SLICE).ceil() as usize,
            _ => 1..=1,
        };
        let contestants = &self.row.contestants;
        let mut entries: Vec<_> = contestants.iter().copied().map(Entry::new).collect();
        thread::scope(|scope| {
            let lanes = contestants.iter().map(|&who| {
                let ((start, turns), (report, outcomes)) = (mpsc::channel(), mpsc::channel());
                scope.spawn(move || self.lane(who, &turns, &report));
                (start, outcomes)
            });
            let lanes: Vec<_> = lanes.collect();
            for round in 0..rounds {
                entries.iter_mut().for_each(Entry::begin_round);
                for turn in turns.clone() {
                    for index in running_order(entries.len(), round, turn) {
                        let (entry, (start, outcomes)) = (&mut entries[index], &lanes[index]);
                        if entry.absence.is_some() {
                            continue;
                        }
                        start.send(turn).expect("a lane waits for its turn");
                        match outcomes.recv().expect("a lane does not panic") {
                            Ok(_) if turn == 0 => {}
                            Ok(figures) => entry.rounds[round].push(figures),
                            Err(absence) => {
                                eprintln!("  {} {absence}", entry.contestant.label);
                                entry.absence = Some(absence);
                            }
                        }
                    }
                }
            }
        });
        Standings {
            row: self.row,
            entries,
        }
    }

    /// Takes one contestant's turns, on a thread that holds its server and its connections.
    fn lane(&self, who: Contestant, turns: &Receiver<usize>, report: &Sender<Outcome>) {
        let mut kept = Kept::default();
        let mut ready = Some(machine::prepare_lane(self.is_sliced()));
        for turn in turns {
            let outcome = match ready.take() {
                Some(Err(error)) => Err(error.into()),
                _ => self.measure(who, turn, &mut kept),
            };
            let outcome = outcome.map_err(|absence| match kept.server.take() {
                Some(server) => absence.with(&server.complaints()),
                None => absence,
            });
            report.send(outcome).expect("the race waits for each turn");
        }
    }

    fn measure(&self, who: Contestant, turn: usize, kept: &mut Kept) -> Outcome {
        let duration = self.options.duration;
        match self.row.method {
            Method::Sliced(pattern) => {
                if turn == 0 {
                    self.begin_slices(who, pattern, kept)?;
                }
                let (server, fleet) = (kept.server.as_ref().zip(kept.fleet.as_mut()))
                    .expect("turn 0 starts the server");
                Ok(pattern.slice(server, fleet)?)
            }
            Method::Load(traffic) => {
                let fresh = kept.server.is_none();
                let server = self.server(who, &mut kept.server)?;
                let start = Instant::now();
                // Whole rounds, so that the compiler also sees connections open and close.
                while fresh && who == NETTY && start.elapsed() < JVM_WARM_UP {
                    self.load(server, traffic, JVM_WARM_UP / 8)?;
                }
                Ok(self.load(server, traffic, duration * traffic.lengthening())?)
            }
            Method::Workload => Ok(self.start(who, &[])?.figures(duration)?),
            Method::IdleMemory(protocol) => Ok(traffic::idle_memory(
                &mut self.start(who, &[])?,
                protocol,
                who == NETTY,
            )?),
            Method::Bursts => Ok(traffic::bursts(&mut self.start(who, &[])?)?),
            Method::Storm => Ok(traffic::storm(&self.start(who, &[])?)?),
            Method::Count(counter) => {
                Ok(vec![counter.per_echo(who, |tool| self.start(who, tool))?])
            }
        }
    }

    /// Gives `who` fresh connections to a fresh process. A JVM is kept, being slow to warm up.
    fn begin_slices(&self, who: Contestant, load: Pattern, kept: &mut Kept) -> Result<(), Absence> {
        kept.fleet = None;
        kept.server.take_if(|_| who != NETTY);
        let cold_jvm = who == NETTY && kept.server.is_none();
        let server = self.server(who, &mut kept.server)?;
        let fleet = kept.fleet.insert(load.connect(server)?);
        // New connections start with small windows and an eager acknowledgement of every segment.
        load.drive(fleet, if cold_jvm { JVM_WARM_UP } else { 2 * SLICE })?;
        Ok(())
    }

    fn server<'k>(
        &self,
        who: Contestant,
        kept: &'k mut Option<Process>,
    ) -> Result<&'k Process, Absence> {
        Ok(match kept {
            Some(server) => server,
            None => kept.insert(self.start(who, &[])?),
        })
    }

    fn start(&self, who: Contestant, tool: &[String]) -> Result<Process, Absence> {
        let mut order = Order {
            // With no network in the way, half a round is as steady as a whole one.
            seconds: self.options.duration.as_secs_f64() / 2.0,
            load_cpu: self.machine.load_cpu(),
            ..self.row.order.clone()
        };
        if !who.variant.is_empty() {
            order.variant = who.variant.to_owned();
        }
        if self.row.is_web {
            // The server needs the certificate that comes with it.
            crate::load::client_config();
        }
        let baseline = self.options.baseline.as_deref();
        let program = who
            .command_line(self.row.is_web, baseline)
            .map_err(Absence::Skipped)?;
        let command_line = [tool, &program, &order.to_args()].concat();
        Process::start(&command_line, who.backend, &self.server_cpus()).map_err(Absence::Skipped)
    }

    fn load(&self, server: &Process, traffic: Traffic, duration: Duration) -> io::Result<Vec<f64>> {
        let round = Round {
            server,
            duration,
            rate: self.options.rate,
            shared_core: self.server_cpus().contains(&self.machine.load_cpu()),
        };
        round.run(traffic)
    }

    fn is_sliced(&self) -> bool {
        matches!(self.row.method, Method::Sliced(_))
    }

    fn server_cpus(&self) -> Vec<usize> {
        if self.is_sliced() && self.row.order.loops == 1 {
            vec![self.machine.load_cpu()]
        } else {
            self.machine.server_cpus(self.row.order.loops)
        }
    }
}

/// Each turn starts one place further on, and every other round runs backwards, so that no
/// contestant is always first or always finds the caches as one other left them.
fn running_order(count: usize, round: usize, turn: usize) -> impl Iterator<Item = usize> {
    let places = (0..count).map(move |place| (round / 2 + turn + place) % count);
    places.map(move |place| [place, count - 1 - place][round % 2])
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_order_rotates_by_turn_and_reverses_by_round() {
        let orders = [(0, 0), (0, 1), (1, 0), (2, 0)]
            .map(|(round, turn)| super::running_order(3, round, turn).collect::<Vec<_>>());
        assert_eq!(orders, [[0, 1, 2], [1, 2, 0], [2, 1, 0], [1, 2, 0]]);
    }
}
