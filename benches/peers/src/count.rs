//! What one echo costs in things that can be counted, which vary far less than time does.

use std::path::Path;
use std::{fs, io};

use crate::load::{self, Fleet};
use crate::machine::{field, number};
use crate::process::{Absence, Process};
use crate::roster::{Contestant, scratch};

const CONNECTIONS: usize = 256;
// In waves of one echo on each connection.
const SHORT_RUN: usize = 5;
const LONG_RUN: usize = 35;

#[derive(Clone, Copy, PartialEq)]
pub enum Counter {
    Instructions,
    SystemCalls,
    Allocations,
}

impl Counter {
    /// The difference between a long and a short run, in which starting and stopping cancel.
    ///
    /// `start` launches the server under the tool that it is given.
    pub fn per_echo(
        self,
        contestant: Contestant,
        start: impl Fn(&[String]) -> Result<Process, Absence>,
    ) -> Result<f64, Absence> {
        let report = scratch()?.join(format!("{}.{}", contestant.runtime, self.extension()));
        let short = self.total(start(&self.tool(&report))?, SHORT_RUN, &report)?;
        let long = self.total(start(&self.tool(&report))?, LONG_RUN, &report)?;
        Ok((long - short).max(0.0) / ((LONG_RUN - SHORT_RUN) * CONNECTIONS) as f64)
    }

    fn extension(self) -> &'static str {
        if self == Self::Instructions {
            "callgrind"
        } else {
            "strace"
        }
    }

    fn tool(self, report: &Path) -> Vec<String> {
        let words = match self {
            Self::Instructions => "valgrind --quiet --tool=callgrind --callgrind-out-file=",
            Self::SystemCalls => "strace -f --summary-only --summary-columns=calls,name --output=",
            Self::Allocations => return Vec::new(),
        };
        let mut words: Vec<_> = words.split(' ').map(String::from).collect();
        words
            .last_mut()
            .expect("not empty")
            .push_str(&report.to_string_lossy());
        words
    }

    fn total(self, mut server: Process, waves: usize, report: &Path) -> io::Result<f64> {
        if self == Self::Allocations {
            server.ask()?;
        }
        let mut fleet = Fleet::open(server.address()?, CONNECTIONS)?;
        fleet.spin();
        // A tool slows the server so much that a free-running client would have its next request
        // there before the next read, and the server would never have to wait for readiness.
        for _ in 0..waves {
            load::ping_pong(&mut fleet, 64, |_| false)?;
        }
        match self {
            Self::Allocations => server.ask(),
            Self::Instructions => {
                server.finish()?;
                number(&field(&report.to_string_lossy(), "totals")?)
            }
            Self::SystemCalls => {
                server.finish()?;
                let summary = fs::read_to_string(report)?;
                let total = summary.lines().find_map(|line| line.strip_suffix("total"));
                number(total.unwrap_or(&summary).trim())
            }
        }
    }
}
