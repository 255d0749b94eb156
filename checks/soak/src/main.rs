//! Holds many connections to an echo server, mistreats them, and checks every byte and what is left.
//! A fifth of them speak HTTP/1.1 over TLS.
//!
//! `loopgroup-soak [SECONDS [CONNECTIONS]]`, by default 600 and 15000; or `scripts/slow-checks soak`.
//! If `SOAK_WITH_TOKIO` is set, the server's groups are built `with_tokio`.
//!
//! `loopgroup-soak --quic [SECONDS [CONNECTIONS]]` does the like for QUIC, by default with 3000.
//!
//! It needs Linux and uses loopback only. The server is a child process, so that each side has a
//! descriptor limit of its own. A warm-up opens and ends all the connections once; with that, and
//! with opening and ending them again, a run takes about 30 s more than it is asked to.

mod client;
mod fleet;
mod heap;
mod https;
mod protocol;
mod quic;
mod remote;
mod server;
mod verdict;

use std::fmt::Display;
use std::process::{self, ExitCode};
use std::time::Duration;
use std::{env, io, thread};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use fleet::Fleet;
use remote::{Reading, Remote, descriptors};

/// A step that takes this long has hung, even on an overloaded machine.
const PATIENCE: Duration = Duration::from_secs(120);

fn main() -> ExitCode {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let outcome = match arguments.as_slice() {
        [flag] if flag == "--serve" => server::run(),
        [flag, arguments @ ..] if flag == "--quic" => run(arguments, 3000, quic::soak),
        arguments => run(arguments, 15_000, soak),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("the soak failed: {error}");
            ExitCode::FAILURE
        }
    }
}

fn run(
    arguments: &[String],
    usual_connections: u32,
    soak: impl AsyncFnOnce(Duration, u32) -> io::Result<()>,
) -> io::Result<()> {
    let number = |index: usize, default: u32| match arguments.get(index) {
        None => Ok(default),
        Some(text) => text
            .parse()
            .ok()
            .filter(|&number| number > 0)
            .ok_or_else(|| {
                io::Error::other(format!(
                    "{text:?} is not a positive number of seconds or connections"
                ))
            }),
    };
    ensure(
        arguments.len() <= 2,
        "the arguments are [SECONDS [CONNECTIONS]]",
    )?;
    let (length, connections) = (
        Duration::from_secs(number(0, 600)?.into()),
        number(1, usual_connections)?,
    );
    // A server leaves a fifth of the descriptors free.
    allow_descriptors((u64::from(connections) + 1000) * 5 / 4)?;

    // Each step has a timeout, but those rely on the runtime that is under test.
    let limit = length + 5 * PATIENCE;
    thread::spawn(move || {
        thread::sleep(limit);
        eprintln!("the soak failed: it has not ended after {limit:?}");
        process::exit(1);
    });
    println!("soaking {connections} connections for {length:?}");
    loopgroup::block_on(soak(length, connections))
}

async fn soak(length: Duration, connections: u32) -> io::Result<()> {
    let mut remote = Remote::start()?;
    let fleet = Fleet::new(
        remote.addr,
        https::connector(&remote.certificate)?,
        connections,
    );
    let (_, own_descriptors) = descriptors(process::id())?;

    let cold = at_rest(&mut remote).await?;
    fleet.wave(&mut remote, Duration::ZERO).await?;
    let warm = at_rest(&mut remote).await?;
    let full = fleet.wave(&mut remote, length).await?;
    let end = at_rest(&mut remote).await?;

    let events = verdict::on_events(&fleet, &end);
    let resources = verdict::on_resources([&cold, &warm, &full, &end]);
    events.and(resources)?;
    let (_, left) = descriptors(process::id())?;
    ensure(
        left == own_descriptors,
        format_args!("the clients hold {left} descriptors, not {own_descriptors}"),
    )?;
    remote.stop()
}

/// Waits until the server has only its listener, and the task that accepts on it.
async fn at_rest(remote: &mut Remote) -> io::Result<Reading> {
    let rests = |now: &Reading| {
        ["open", "timers", "channels", "tasks"].map(|name| now[name]) == [0, 0, 1, 1]
    };
    let reading = remote.until("the server rests", rests).await?;
    remote.complete(reading)
}

/// The server inherits the limit.
fn allow_descriptors(needed: u64) -> io::Result<()> {
    let limit = Rlimit {
        current: Some(needed),
        ..getrlimit(Resource::Nofile)
    };
    setrlimit(Resource::Nofile, limit).map_err(|error| {
        io::Error::other(format!(
            "cannot raise the descriptor limit to {needed}: {error}"
        ))
    })
}

fn ensure(condition: bool, otherwise: impl Display) -> io::Result<()> {
    if condition {
        Ok(())
    } else {
        Err(io::Error::other(otherwise.to_string()))
    }
}
