//! Measures loopgroup side by side with other runtimes. `--help` lists the rows and the options.

mod chart;
mod count;
mod load;
mod machine;
mod options;
mod process;
mod race;
mod roster;
mod rows;
mod standings;
mod table;
mod traffic;

use std::process::ExitCode;
use std::time::Instant;
use std::{env, fs, io};

use chart::Chart;
use machine::Machine;
use options::Options;
use process::Absence;
use race::Race;
use table::Table;

fn main() -> ExitCode {
    let outcome = match Options::parse(lexopt::Parser::from_env()) {
        Ok(options) => compare(&options),
        Err(error) => Err(io::Error::other(format!("{error}; see --help"))),
    };
    if let Err(error) = outcome {
        eprintln!("error: {error}");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}

fn compare(options: &Options) -> io::Result<()> {
    if cfg!(debug_assertions) {
        return Err(io::Error::other(
            "a debug build cannot load a server fully: use --release",
        ));
    }
    if let Some(folder) = &options.out {
        fs::create_dir_all(folder).map_err(|error| {
            io::Error::other(format!("cannot make {}: {error}", folder.display()))
        })?;
    }
    let machine = &Machine::claim()?;
    roster::build(&options.rows)?;
    let conditions = &conditions(options, machine);
    contestant::pin(&[machine.load_cpu()])?;

    let start = Instant::now();
    let mut results = Vec::new();
    for (number, row) in (1..).zip(&options.rows) {
        let (rows, seconds, unit) = (
            options.rows.len(),
            start.elapsed().as_secs(),
            row.metrics[0].unit,
        );
        eprintln!("{number}/{rows} at {seconds} s: {} ({unit})", row.title);
        results.push(
            Race {
                row,
                options,
                machine,
            }
            .run(),
        );
    }
    eprintln!("done in {} s\n", start.elapsed().as_secs());

    let table = Table {
        conditions,
        results: &results,
    }
    .to_string();
    print!("{table}");
    if let Some(folder) = &options.out {
        fs::write(folder.join("results.md"), table)?;
        fs::write(
            folder.join("results.svg"),
            Chart::of_all(&results).to_string(),
        )?;
    }
    if let Some(file) = &options.chart {
        fs::write(file, Chart::headline(&results).to_string())?;
    }
    let entries = results.iter().flat_map(|standings| &standings.entries);
    match entries
        .filter(|entry| matches!(entry.absence, Some(Absence::Failed(_))))
        .count()
    {
        0 => Ok(()),
        failed => Err(io::Error::other(format!(
            "{failed} of the measurements failed"
        ))),
    }
}

fn conditions(options: &Options, machine: &Machine) -> [(&'static str, String); 4] {
    let mut command = "cargo run --release --manifest-path benches/peers/Cargo.toml".to_owned();
    let args: Vec<_> = env::args_os()
        .skip(1)
        .map(|arg| arg.display().to_string())
        .collect();
    if !args.is_empty() {
        command = format!("{command} -- {}", args.join(" "));
    }
    let Options {
        rounds,
        duration,
        rate,
        ..
    } = options;
    [
        ("Command", format!("`{command}`")),
        ("Hardware", machine.describe()),
        ("Versions", machine::versions()),
        (
            "Rounds",
            format!("{rounds} of {duration:?}; the fixed rate is {rate} messages a second"),
        ),
    ]
}
