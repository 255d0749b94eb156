//! What the benchmarks share: a server in a process of its own, and light requests on a schedule.

use std::io::{self, BufRead, BufReader};
use std::net::{SocketAddr, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

/// A server's process, which is killed with this value, and its address.
pub(crate) struct Server(pub(crate) Child, pub(crate) SocketAddr);

impl Server {
    /// Starts this program again with `arguments`. It must print the address that it listens on.
    pub(crate) fn start(arguments: &[&str]) -> io::Result<Self> {
        let mut command = Command::new(env::current_exe()?);
        let mut child = command.args(arguments).stdout(Stdio::piped()).spawn()?;
        let mut line = String::new();
        BufReader::new(child.stdout.take().expect("it is piped")).read_line(&mut line)?;
        Ok(Self(child, line.trim().parse().map_err(io::Error::other)?))
    }

    pub(crate) fn connect(&self) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(self.1)?;
        socket.set_read_timeout(Some(Duration::from_secs(60)))?;
        socket.set_nodelay(true).map(|()| socket)
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// The 99th percentile, in µs, of `requests` that go out a `period` apart and are timed from when they
/// were due. Each connection has a thread, so that a late reply delays no other connection.
///
/// `meanwhile` runs on the calling thread, and is told when the schedule ends.
pub(crate) fn tail_latency(
    sockets: &[TcpStream],
    requests: usize,
    period: Duration,
    ask: fn(&TcpStream) -> io::Result<()>,
    meanwhile: impl FnOnce(Instant) -> io::Result<()>,
) -> io::Result<f64> {
    let start = Instant::now() + Duration::from_millis(50);
    let due = move |number: usize| start + period * number as u32;
    let delays = thread::scope(|scope| {
        let clients = sockets.iter().enumerate().map(|(first, socket)| {
            let one = move |number| {
                thread::sleep(due(number).saturating_duration_since(Instant::now()));
                ask(socket).map(|()| due(number).elapsed().as_secs_f64() * 1e6)
            };
            let numbers = (first..requests).step_by(sockets.len());
            scope.spawn(move || numbers.map(one).collect())
        });
        let clients: Vec<_> = clients.collect();
        meanwhile(due(requests))?;
        let joined = (clients.into_iter()).map(|it| it.join().expect("a client has panicked"));
        joined.collect::<io::Result<Vec<Vec<f64>>>>()
    });
    Ok(sorted(delays?.into_iter().flatten())[requests * 99 / 100])
}

pub(crate) fn sorted(figures: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures
}
