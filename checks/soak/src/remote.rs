//! The server's process, as its parent sees it.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::process::{Child, ChildStdin, ChildStdout, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs};

use loopgroup::time::sleep;

use crate::{PATIENCE, ensure};

/// The server's counters and gauges, by name.
pub type Reading = BTreeMap<String, u64>;

/// The server shuts down when its input closes, so it never outlives this process for long.
pub struct Remote {
    child: Child,
    commands: ChildStdin,
    answers: BufReader<ChildStdout>,
    pub addr: SocketAddr,
    pub certificate: Vec<u8>,
}

impl Remote {
    pub fn start() -> io::Result<Self> {
        let mut child = Command::new(env::current_exe()?)
            .arg("--serve")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()?;
        let commands = child.stdin.take().expect("it is piped");
        let mut answers = BufReader::new(child.stdout.take().expect("it is piped"));
        let addr = answer(&mut answers)?.parse().map_err(io::Error::other)?;
        let certificate = answer(&mut answers)?;
        let certificate: Result<_, _> = certificate.split(' ').map(str::parse::<u8>).collect();
        Ok(Self {
            child,
            commands,
            answers,
            addr,
            certificate: certificate.map_err(io::Error::other)?,
        })
    }

    /// Blocks the clients' loop for a moment, until the server's main thread has answered.
    pub fn ask(&mut self, command: &str) -> io::Result<Reading> {
        writeln!(self.commands, "{command}")?;
        let line = answer(&mut self.answers)?;
        let fields = line.split(',').filter_map(|field| field.split_once('='));
        fields
            .map(|(name, value)| Ok((name.into(), value.parse().map_err(io::Error::other)?)))
            .collect()
    }

    pub async fn until(
        &mut self,
        what: &str,
        met: impl Fn(&Reading) -> bool,
    ) -> io::Result<Reading> {
        let began = Instant::now();
        loop {
            let reading = self.ask("measure")?;
            if met(&reading) {
                return Ok(reading);
            }
            ensure(
                began.elapsed() < PATIENCE,
                format_args!("gave up waiting until {what}: {reading:?}"),
            )?;
            sleep(Duration::from_millis(50)).await;
        }
    }

    /// Adds what the system says of the process.
    pub fn complete(&self, mut reading: Reading) -> io::Result<Reading> {
        let pid = self.child.id();
        let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
        let resident = status
            .lines()
            .find_map(|line| {
                line.strip_prefix("VmRSS:")?
                    .split_whitespace()
                    .next()?
                    .parse()
                    .ok()
            })
            .ok_or_else(|| io::Error::other("the server's status has no VmRSS"))?;
        reading.insert("resident KiB".into(), resident);
        let (timerfds, others) = descriptors(pid)?;
        reading.insert("timerfds".into(), timerfds);
        reading.insert("descriptors".into(), others);
        Ok(reading)
    }

    /// Prints the server's shutdown reports, and fails unless they are clean.
    pub fn stop(mut self) -> io::Result<()> {
        drop(self.commands);
        io::copy(&mut self.answers, &mut io::stdout())?;
        let status = self.child.wait()?;
        ensure(
            status.success(),
            format_args!("the server ended with {status}"),
        )
    }
}

/// Counts timerfds and other descriptors apart, since a loop opens its timerfd on first use.
pub fn descriptors(pid: u32) -> io::Result<(u64, u64)> {
    let (mut timerfds, mut others) = (0, 0);
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        match fs::read_link(entry?.path()) {
            Ok(what) if what.as_os_str() == "anon_inode:[timerfd]" => timerfds += 1,
            _ => others += 1,
        }
    }
    Ok((timerfds, others))
}

fn answer(answers: &mut impl BufRead) -> io::Result<String> {
    let line = answers.lines().next();
    line.unwrap_or_else(|| Err(io::Error::other("the server has gone")))
}
