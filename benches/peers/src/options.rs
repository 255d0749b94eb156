//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use lexopt::prelude::*;

use crate::roster::EVERYONE;
use crate::rows::{self, Row};

const USAGE: &str = "\
Measures loopgroup side by side with other runtimes.

  --rows A,B       rows to run; `timers` stands for every `timers-*` (default: all)
  --runtimes A,B   runtimes to run (default: all)
  --rounds N       rounds for each contestant (default: 9)
  --seconds S      length of a round (default: 0.25)
  --rate N         messages a second in the `latency` row (default: 30000)
  --out FOLDER     also write results.md and results.svg there";

pub struct Options {
    /// The rows to run, each with only the contestants to run.
    pub rows: Vec<Row>,
    pub rounds: usize,
    pub duration: Duration,
    pub rate: u32,
    pub out: Option<PathBuf>,
}

impl Options {
    pub fn parse(mut parser: lexopt::Parser) -> Result<Self, lexopt::Error> {
        let duration = Duration::from_millis(250);
        let mut options = Self {
            rows: rows::all(),
            rounds: 9,
            duration,
            rate: 30_000,
            out: None,
        };
        while let Some(arg) = parser.next()? {
            match arg {
                Long("rows") => options.keep_rows(&parser.value()?.string()?)?,
                Long("runtimes") => options.keep_runtimes(&parser.value()?.string()?)?,
                Long("rounds") => options.rounds = within(&mut parser, "--rounds", 1, 1000)?,
                Long("rate") => options.rate = within(&mut parser, "--rate", 1, 1_000_000)?,
                Long("seconds") => {
                    let seconds = within(&mut parser, "--seconds", 0.01, 60.0)?;
                    options.duration = Duration::from_secs_f64(seconds);
                }
                Long("out") => options.out = Some(parser.value()?.into()),
                Short('h') | Long("help") => {
                    print_help();
                    std::process::exit(0);
                }
                _ => return Err(arg.unexpected()),
            }
        }
        options.rows.retain(|row| !row.contestants.is_empty());
        if options.rows.is_empty() {
            return Err("none of those runtimes takes part in those rows".into());
        }
        Ok(options)
    }

    fn keep_rows(&mut self, list: &str) -> Result<(), String> {
        let is =
            |row: &Row, name: &str| row.name == name || row.name.starts_with(&format!("{name}-"));
        let all = rows::all();
        if let Some(name) = list
            .split(',')
            .find(|name| !all.iter().any(|row| is(row, name)))
        {
            return Err(format!("no row is called `{name}`"));
        }
        self.rows
            .retain(|row| list.split(',').any(|name| is(row, name)));
        Ok(())
    }

    fn keep_runtimes(&mut self, list: &str) -> Result<(), String> {
        let names: Vec<_> = list.split(',').collect();
        if let Some(name) = names.iter().find(|name| !runtimes().contains(name)) {
            return Err(format!("no runtime is called `{name}`"));
        }
        for row in &mut self.rows {
            row.contestants
                .retain(|contestant| names.contains(&contestant.runtime));
        }
        Ok(())
    }
}

fn runtimes() -> [&'static str; EVERYONE.len()] {
    EVERYONE.map(|contestant| contestant.runtime)
}

fn within<T>(parser: &mut lexopt::Parser, flag: &str, least: T, most: T) -> Result<T, lexopt::Error>
where
    T: std::str::FromStr + std::fmt::Display + PartialOrd,
{
    let text = parser.value()?.string()?;
    match text.parse() {
        Ok(value) if least <= value && value <= most => Ok(value),
        _ => Err(format!("{flag} takes a number from {least} to {most}, not `{text}`").into()),
    }
}

fn print_help() {
    println!("{USAGE}\n\nRuntimes: {}\n\nRows:", runtimes().join(", "));
    for row in rows::all() {
        println!("  {:17}{}", row.name, row.title);
    }
}
