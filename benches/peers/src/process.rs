//! A running contestant, watched from outside.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{fmt, fs, thread};

use crate::load::PATIENCE;
use crate::machine::{bytes_field, number};

/// Why a contestant has no figures.
pub enum Absence {
    /// It could not start here.
    Skipped(io::Error),
    /// It started, and then went wrong.
    Failed(io::Error),
}

impl Absence {
    /// Adds what the server said to a failure.
    pub fn with(self, complaints: &str) -> Self {
        match self {
            Self::Failed(error) if !complaints.is_empty() => {
                io::Error::other(format!("{error}; the server said: {complaints}")).into()
            }
            other => other,
        }
    }
}

impl fmt::Display for Absence {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Skipped(error) => write!(out, "skipped: {error}"),
            Self::Failed(error) => write!(out, "FAILED: {error}"),
        }
    }
}

impl From<io::Error> for Absence {
    fn from(error: io::Error) -> Self {
        Self::Failed(error)
    }
}

/// Killed when dropped.
pub struct Process {
    child: Child,
    first_line: String,
    lines: Receiver<String>,
    complaints: Receiver<String>,
}

impl Process {
    /// Runs `command_line` on `cpus` and waits until it says that it has started.
    pub fn start(command_line: &[String], backend: &str, cpus: &[usize]) -> io::Result<Self> {
        let mut command = Command::new(&command_line[0]);
        command.args(&command_line[1..]);
        command
            .env("LOOPGROUP_BACKEND", backend)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        // A child takes the cores of the thread that starts it.
        let mut child = thread::scope(|scope| {
            let starter = scope.spawn(|| contestant::pin(cpus).and_then(|()| command.spawn()));
            starter.join().expect("starting a process does not panic")
        })
        .map_err(|error| cannot_run(&command, &error))?;
        let lines = lines_of(child.stdout.take().expect("piped"));
        let complaints = lines_of(child.stderr.take().expect("piped"));
        let mut process = Self {
            child,
            first_line: String::new(),
            lines,
            complaints,
        };
        process.first_line = process.next_line(PATIENCE)?;
        Ok(process)
    }

    pub fn address(&self) -> io::Result<SocketAddr> {
        let line = &self.first_line;
        let address = line
            .strip_prefix("listening on ")
            .and_then(|text| text.parse().ok());
        address.ok_or_else(|| io::Error::other(format!("expected an address, found `{line}`")))
    }

    /// The numbers on the next line of output, which is due after `delay`.
    pub fn figures(&self, delay: Duration) -> io::Result<Vec<f64>> {
        self.next_line(delay + PATIENCE)?
            .split(' ')
            .map(number)
            .collect()
    }

    /// The number that only the contestant knows: allocations in Rust, live heap bytes in Java.
    pub fn ask(&mut self) -> io::Result<f64> {
        self.answer("\n")
    }

    /// The bytes that a Rust contestant has allocated and not freed.
    pub fn heap_bytes(&mut self) -> io::Result<f64> {
        self.answer("heap\n")
    }

    fn answer(&mut self, question: &str) -> io::Result<f64> {
        self.child
            .stdin
            .as_mut()
            .expect("open until `finish`")
            .write_all(question.as_bytes())?;
        number(&self.next_line(PATIENCE)?)
    }

    /// User and kernel time of all threads: to the nanosecond while none of them is on a core,
    /// else up to a tick behind.
    pub fn cpu_micros(&self) -> io::Result<f64> {
        let (mut clock, mut time) = (0, libc::timespec::default());
        // SAFETY: each call only writes to the local that it is given.
        let failed = unsafe {
            libc::clock_getcpuclockid(self.child.id().cast_signed(), &mut clock) != 0
                || libc::clock_gettime(clock, &mut time) != 0
        };
        if failed {
            return Err(io::Error::other("cannot read the server's CPU clock"));
        }
        Ok(time.tv_sec as f64 * 1e6 + time.tv_nsec as f64 / 1e3)
    }

    pub fn resident_bytes(&self) -> io::Result<f64> {
        bytes_field(&format!("/proc/{}/smaps_rollup", self.child.id()), "Rss")
    }

    /// Waits until the process has no runnable thread, so that its work ends within its own turn.
    pub fn settle(&self) -> io::Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            // A thread that exits meanwhile has no file to read, and is not runnable.
            let mut threads = fs::read_dir(format!("/proc/{}/task", self.child.id()))?
                .flat_map(|task| fs::read_to_string(task?.path().join("stat")));
            if !threads.any(|stat| stat.contains(") R ")) {
                return Ok(());
            }
            thread::sleep(Duration::from_micros(100));
        }
        Err(io::Error::other(format!(
            "still busy {PATIENCE:?} after the load stopped"
        )))
    }

    /// Lets the process exit by itself, so that a tool around it writes its report.
    pub fn finish(mut self) -> io::Result<()> {
        drop(self.child.stdin.take());
        let deadline = Instant::now() + PATIENCE;
        while self.child.try_wait()?.is_none() {
            if Instant::now() > deadline {
                return Err(io::Error::other(format!(
                    "did not exit within {PATIENCE:?}"
                )));
            }
            thread::sleep(Duration::from_millis(5));
        }
        Ok(())
    }

    /// What the process has written to standard error, on one line.
    pub fn complaints(&self) -> String {
        let next = || {
            self.complaints
                .recv_timeout(Duration::from_millis(100))
                .ok()
        };
        std::iter::from_fn(next)
            .take(8)
            .collect::<Vec<_>>()
            .join(" ")
            .trim()
            .to_owned()
    }

    fn next_line(&self, timeout: Duration) -> io::Result<String> {
        self.lines.recv_timeout(timeout).map_err(|error| {
            io::Error::other(match (error, self.complaints()) {
                (_, complaints) if !complaints.is_empty() => complaints,
                (RecvTimeoutError::Timeout, _) => format!("silent for {timeout:?}"),
                (RecvTimeoutError::Disconnected, _) => "exited without a message".to_owned(),
            })
        })
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        // Both fail only if the process has already gone.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn lines_of(pipe: impl Read + Send + 'static) -> Receiver<String> {
    let (sender, receiver) = mpsc::channel();
    let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
    thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    receiver
}

/// Runs a tool to its end and gives its output.
pub fn output(command: &mut Command) -> io::Result<String> {
    let output = command
        .output()
        .map_err(|error| cannot_run(command, &error))?;
    if !output.status.success() {
        let complaints = String::from_utf8_lossy(&output.stderr).replace('\n', " ");
        return Err(cannot_run(command, &io::Error::other(complaints)));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

fn cannot_run(command: &Command, cause: &io::Error) -> io::Error {
    io::Error::new(
        cause.kind(),
        format!("cannot run {}: {cause}", command.get_program().display()),
    )
}
