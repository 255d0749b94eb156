//! What the harness asks of a contestant, and its form on a command line.

use std::{io, str::FromStr, time::Duration};

/// A kind of work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Job {
    /// Serve: write back what was read, through a buffer of [`Order::size`] bytes.
    Echo,
    /// Serve: as `Echo`, with [`compute`](crate::server::compute) before each write.
    Compute,
    /// Serve: decode lines and write each one back.
    Lines,
    /// Serve: write a connection's first line back to it, and its later lines to every connection.
    Broadcast,
    /// Serve: [`hello`](crate::server::hello), or for a web contestant its axum application.
    Http,
    /// Serve: send back each WebSocket message.
    WebSocket,
    /// Serve: send each WebSocket message to every connection, the sender's included. An empty one joins, and is echoed.
    Room,
    /// Serve: send back each UDP datagram.
    Datagrams,
    /// Serve: echo each QUIC stream, or answer an empty one with [`LARGE_BODY`](crate::server::LARGE_BODY) bytes.
    Quic,
    /// Run [`spawn_and_join`](crate::workload::spawn_and_join).
    Spawn,
    /// Run [`wake_and_poll`](crate::workload::wake_and_poll).
    Wake,
    /// Run [`spawn_remotely`](crate::workload::spawn_remotely).
    RemoteSpawn,
    /// Run [`arm_and_cancel`](crate::workload::arm_and_cancel).
    Timers,
    /// Run [`replace_oldest`](crate::workload::replace_oldest).
    OldTimers,
    /// Run [`lateness`](crate::workload::lateness).
    Lateness,
}

const JOBS: [(Job, &str); 15] = [
    (Job::Echo, "echo"),
    (Job::Compute, "compute"),
    (Job::Lines, "lines"),
    (Job::Broadcast, "broadcast"),
    (Job::Http, "http"),
    (Job::WebSocket, "websocket"),
    (Job::Room, "room"),
    (Job::Datagrams, "datagrams"),
    (Job::Quic, "quic"),
    (Job::Spawn, "spawn"),
    (Job::Wake, "wake"),
    (Job::RemoteSpawn, "remote-spawn"),
    (Job::Timers, "timers"),
    (Job::OldTimers, "old-timers"),
    (Job::Lateness, "lateness"),
];

/// A job with its settings. On a command line each field is `name=value`, and may be left out.
#[derive(Clone, Debug, PartialEq)]
pub struct Order {
    /// The work to do.
    pub job: Job,
    /// Picks one of a runtime's ways to do the job. Empty for the usual one.
    pub variant: String,
    /// Whether a server speaks TLS.
    pub tls: bool,
    /// Bytes in an echo buffer, or timers to keep pending.
    pub size: usize,
    /// Threads that serve.
    pub loops: usize,
    /// How long a workload measures.
    pub seconds: f64,
    /// The core for a thread that submits work from outside the runtime.
    pub load_cpu: usize,
}

impl Order {
    /// The job with default settings.
    pub fn new(job: Job) -> Self {
        Self {
            job,
            variant: String::new(),
            tls: false,
            size: 1024,
            loops: 1,
            seconds: 1.0,
            load_cpu: 0,
        }
    }

    /// How long a workload measures.
    pub fn duration(&self) -> Duration {
        Duration::from_secs_f64(self.seconds)
    }

    /// The answer of a contestant that has no code for this job.
    pub fn unsupported(&self) -> io::Result<()> {
        let message = format!("the contestant has no `{}` job", self.job_name());
        Err(io::Error::new(io::ErrorKind::Unsupported, message))
    }

    /// The command line that gives a contestant this order.
    pub fn to_args(&self) -> Vec<String> {
        let mut args = vec![
            format!("job={}", self.job_name()),
            format!("variant={}", self.variant),
            format!("size={}", self.size),
            format!("loops={}", self.loops),
            format!("seconds={}", self.seconds),
            format!("load_cpu={}", self.load_cpu),
        ];
        args.extend(self.tls.then(|| "tls=true".into()));
        args
    }

    pub(crate) fn from_args(args: impl IntoIterator<Item = String>) -> io::Result<Self> {
        let mut order = Self::new(Job::Echo);
        for arg in args {
            order.set(&arg).ok_or_else(|| {
                let example = Self::new(Job::Echo).to_args().join(" ");
                io::Error::other(format!("bad argument `{arg}`; the defaults are: {example}"))
            })?;
        }
        Ok(order)
    }

    fn set(&mut self, arg: &str) -> Option<()> {
        match arg.split_once('=')? {
            ("job", value) => self.job = JOBS.iter().find(|(_, name)| *name == value)?.0,
            ("variant", value) => self.variant = value.to_owned(),
            ("tls", value) => self.tls = value.parse().ok()?,
            ("size", value) => self.size = positive(value)?,
            ("loops", value) => self.loops = positive(value)?,
            ("seconds", value) => self.seconds = positive(value)?,
            ("load_cpu", value) => self.load_cpu = value.parse().ok()?,
            _ => return None,
        }
        Some(())
    }

    fn job_name(&self) -> &'static str {
        let entry = JOBS.iter().find(|(job, _)| *job == self.job);
        entry.expect("every job has a name").1
    }
}

fn positive<T: FromStr + Default + PartialOrd>(text: &str) -> Option<T> {
    text.parse().ok().filter(|value| *value > T::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_order_survives_the_command_line() {
        for (job, _) in JOBS {
            let variant = "spin".to_owned();
            let order = Order {
                job,
                variant,
                tls: true,
                size: 7,
                loops: 2,
                seconds: 0.25,
                load_cpu: 3,
            };
            assert_eq!(Order::from_args(order.to_args()).unwrap(), order);
        }
    }

    #[test]
    fn a_bad_argument_is_named() {
        let error = Order::from_args(["size=0".to_owned()]).unwrap_err();
        assert!(error.to_string().contains("`size=0`"), "{error}");
    }
}
