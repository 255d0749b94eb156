//! The command line.

use std::path::PathBuf;
use std::time::Duration;

use lexopt::prelude::*;

use crate::roster::{BASELINE, EVERYONE, LOOPGROUP, TWIN, UWEBSOCKETS};
use crate::rows::{self, Method, Row};

const USAGE: &str = "\
Measures loopgroup side by side with other runtimes.

  --rows A,B       rows to run (default: all); `network` stands for the rows measured in slices, `web`
                   for those of axum and TLS, and a stem such as `timers` for every `timers-*`
  --runtimes A,B   runtimes to run beside loopgroup (default: all)
  --baseline PATH  another build of `on-loopgroup`, to run in every row but the web's
  --rounds N       rounds for each contestant (default: 9)
  --seconds S      each contestant's time in a round (default: 0.25)
  --rate N         messages a second in the `latency` row (default: 30000)
  --out FOLDER     also write results.md and results.svg there
  --chart FILE     also draw the README's chart, of the rows that `--rows headline` stands for";

pub struct Options {
    /// The rows to run, each with only the contestants to run.
    pub rows: Vec<Row>,
    pub rounds: usize,
    pub duration: Duration,
    pub rate: u32,
    pub baseline: Option<PathBuf>,
    pub out: Option<PathBuf>,
    pub chart: Option<PathBuf>,
}

impl Options {
    pub fn parse(mut parser: lexopt::Parser) -> Result<Self, lexopt::Error> {
        let duration = Duration::from_millis(250);
        let mut options = Self {
            rows: rows::all(),
            rounds: 9,
            duration,
            rate: 30_000,
            baseline: None,
            out: None,
            chart: None,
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
                Long("baseline") => {
                    let path = PathBuf::from(parser.value()?);
                    let found = path
                        .canonicalize()
                        .map_err(|error| format!("--baseline {}: {error}", path.display()))?;
                    options.baseline = Some(found);
                }
                Long("out") => options.out = Some(parser.value()?.into()),
                Long("chart") => options.chart = Some(parser.value()?.into()),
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
        for row in &mut options.rows {
            let contestants = &mut row.contestants;
            if !contestants.contains(&LOOPGROUP) {
                contestants.insert(0, LOOPGROUP);
            }
            contestants.extend(
                options
                    .baseline
                    .as_ref()
                    .filter(|_| !row.is_web)
                    .map(|_| BASELINE),
            );
            if matches!(row.method, Method::Sliced(_)) {
                // As far from the first copy as the rotation allows, so as not to flatter the method.
                contestants.insert(contestants.len().div_ceil(2), TWIN);
            }
        }
        Ok(options)
    }

    fn keep_rows(&mut self, list: &str) -> Result<(), String> {
        let all = rows::all();
        let is = |row: &Row, name: &str| match name {
            "network" => matches!(row.method, Method::Sliced(_)) && !row.is_web,
            "web" => row.is_web,
            "headline" => rows::HEADLINE.contains(&row.name),
            _ if all.iter().any(|row| row.name == name) => row.name == name,
            _ => row.name.starts_with(&format!("{name}-")),
        };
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

fn runtimes() -> Vec<&'static str> {
    EVERYONE
        .iter()
        .chain([&UWEBSOCKETS])
        .map(|contestant| contestant.runtime)
        .collect()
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
        println!("  {:19}{}", row.name, row.title);
    }
}
