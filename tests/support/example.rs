//! Running an example as a user would.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::process::{Child, ChildStdout, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process};

/// Just under a group's default shutdown timeout, which ends an example whose drain hangs.
const EXIT_LIMIT: Duration = Duration::from_secs(14);

/// A server example that is running. It is killed if the test ends first.
pub struct Example {
    child: Child,
    stdout: BufReader<ChildStdout>,
    pub addr: SocketAddr,
}

impl Example {
    /// The command for an example. `cargo test` builds them all, unless it is given a target.
    pub fn command(name: &str) -> Command {
        let tests = std::env::current_exe().unwrap();
        let path = tests
            .ancestors()
            .nth(2)
            .unwrap()
            .join("examples")
            .join(name);
        assert!(
            path.exists(),
            "build it first: cargo build --all-features --example {name}"
        );
        Command::new(path)
    }

    /// Runs an example that ends by itself, and returns what it printed.
    pub fn output(name: &str, arguments: &[&str]) -> String {
        let output = Self::command(name).args(arguments).output().unwrap();
        assert!(output.status.success(), "{name}: {output:?}");
        String::from_utf8(output.stdout).unwrap()
    }

    /// Starts a server example on a free port, with `arguments` after the address.
    pub fn serve(name: &str, arguments: &[&str]) -> Self {
        let mut child = Self::command(name)
            .arg("127.0.0.1:0")
            .args(arguments)
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        let mut example = Self {
            child,
            stdout,
            addr: ([0; 4], 0).into(),
        };
        let first = example.line();
        example.addr = first
            .strip_prefix("listening on ")
            .unwrap_or_else(|| panic!("{name}: {first:?}"))
            .parse()
            .unwrap();
        example
    }

    /// The next line that it prints.
    pub fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.read_line(&mut line).unwrap();
        line.trim_end().to_owned()
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Restarts it, and returns the new process once the old one has exited with 0. Dropping that kills it.
    pub fn restart(&mut self) -> Restarted {
        self.signal(Signal::USR2);
        assert_eq!(self.line(), format!("listening on {}", self.addr));
        super::eventually("the old process exits", || self.has_succeeded());
        self.other_process(0)
    }

    /// Whether its first process has exited, which must be with 0.
    pub fn has_succeeded(&mut self) -> bool {
        let status = self.child.try_wait().unwrap();
        status.inspect(|it| assert!(it.success(), "{it}")).is_some()
    }

    /// The process that writes to its output, and is neither the first nor `known`.
    pub fn other_process(&self, known: i32) -> Restarted {
        let ours = std::fs::read_link(format!(
            "/proc/self/fd/{}",
            self.stdout.get_ref().as_raw_fd()
        ))
        .unwrap();
        let processes = std::fs::read_dir("/proc").unwrap().flatten();
        let writers = processes
            .filter(|it| std::fs::read_link(it.path().join("fd/1")).is_ok_and(|it| it == ours));
        let mut pids = writers.filter_map(|it| it.file_name().to_str()?.parse().ok());
        Restarted(
            pids.find(|pid| ![known, self.pid() as i32].contains(pid))
                .unwrap(),
        )
    }

    /// Waits for its exit, and returns that with the rest of what it printed.
    pub fn wait(mut self) -> (ExitStatus, String) {
        let began = Instant::now();
        super::eventually("the example exits", || {
            self.child.try_wait().unwrap().is_some()
        });
        assert!(began.elapsed() < EXIT_LIMIT, "its shutdown timed out");
        let mut rest = String::new();
        self.stdout.read_to_string(&mut rest).unwrap();
        (self.child.wait().unwrap(), rest)
    }

    /// Sends SIGTERM, checks that it exits with 0, and returns the rest of what it printed.
    pub fn stop(self) -> String {
        self.signal(Signal::TERM);
        let (status, rest) = self.wait();
        assert!(status.success(), "{status}: {rest}");
        rest
    }
}

impl Drop for Example {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The id of an example's second process.
pub struct Restarted(pub i32);

impl Drop for Restarted {
    fn drop(&mut self) {
        let _ = kill_process(Pid::from_raw(self.0).unwrap(), Signal::KILL);
    }
}
