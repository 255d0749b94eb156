//! What is compared: the work, who takes part, and whom loopgroup is held against.

use contestant::{Job, Order};

use crate::count::Counter;
use crate::load::LINE;
use crate::roster::*;
use crate::traffic::Traffic;

pub struct Row {
    /// What `--rows` calls it.
    pub name: &'static str,
    pub title: &'static str,
    pub order: Order,
    pub method: Method,
    /// One for each figure that the method gives. The first is the row's headline.
    pub metrics: &'static [Metric],
    pub contestants: Vec<Contestant>,
    /// The peers that the summary compares loopgroup with, besides the best other runtime.
    pub rivals: Vec<Contestant>,
    pub note: &'static str,
    /// Whether the server runs on the load's core, so that the two take turns.
    pub same_core: bool,
    /// Whether a round is so costly that the row takes a third as many.
    pub slow: bool,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// A server that lives through all rounds, under load.
    Load(Traffic),
    /// A new process each round, which times itself.
    Workload,
    /// A new server each round, weighed before and after it takes idle connections.
    IdleMemory,
    /// One count, which hardly varies.
    Count(Counter),
}

#[derive(Clone, Copy, PartialEq)]
pub struct Metric {
    pub unit: &'static str,
    pub more_is_better: bool,
}

const fn more(unit: &'static str) -> Metric {
    Metric {
        unit,
        more_is_better: true,
    }
}

const fn less(unit: &'static str) -> Metric {
    Metric {
        unit,
        more_is_better: false,
    }
}

pub const CPU: Metric = less("server CPU µs each");
const LOAD: Metric = more("load busy %");
const RESIDENT: Metric = less("resident MiB");
const MESSAGES: &[Metric] = &[more("messages/s"), CPU, LOAD, RESIDENT];

pub fn all() -> Vec<Row> {
    [echo(), tasks(), timers(), protocols(), scale()]
        .into_iter()
        .flatten()
        .collect()
}

fn echo() -> Vec<Row> {
    let in_rust: Vec<_> = EVERYONE.into_iter().filter(|&peer| peer != NETTY).collect();
    let count = |name, title, counter, metrics| {
        Row::new(name, title, Job::Echo, Method::Count(counter), metrics).between(&in_rust)
    };
    vec![
        Row::ping_pong("echo", "Echo, 64 B, 256 connections", Job::Echo, 256, 64)
            .between(&EVERYONE)
            .against(&[FLOOR, TOKIO, NETTY])
            .note(
                "The Rust servers read and write their socket. \
                 Netty has no way round its pipeline.",
            ),
        Row::ping_pong(
            "one-core",
            "Echo with the load on the same core",
            Job::Echo,
            256,
            64,
        )
        .same_core()
        .between(&[LOOPGROUP, TOKIO, MONOIO, COMPIO, FLOOR])
        .against(&[FLOOR, TOKIO])
        .note("Server and load take turns, so server CPU does not depend on which is faster."),
        Row::new(
            "latency",
            "Echo at a fixed rate, 64 B, 256 connections",
            Job::Echo,
            Method::Load(Traffic::Paced),
            const { &[less("p99 µs"), less("p99.9 µs"), less("p50 µs"), CPU] },
        )
        .between(&EVERYONE),
        count(
            "instructions",
            "User-space instructions per echo",
            Counter::Instructions,
            const { &[less("instructions")] },
        )
        .between(&[LOOPGROUP, TOKIO, TOKIO_MT, SMOL, FLOOR])
        .note("The io_uring runtimes are left out: under valgrind 3.19 they do not exit."),
        count(
            "syscalls",
            "System calls per echo",
            Counter::SystemCalls,
            const { &[less("system calls")] },
        )
        .note("strace slows the server, so each wait finds a full batch."),
        count(
            "allocations",
            "Allocations per echo",
            Counter::Allocations,
            const { &[less("allocations")] },
        ),
        Row::ping_pong(
            "round-trip",
            "Round trip on one connection, 64 B",
            Job::Echo,
            1,
            64,
        )
        .between(&[LOOPGROUP, LOOPGROUP_BUSY, TOKIO, FLOOR, FLOOR_SPIN]),
        Row::ping_pong(
            "large",
            "Echo, 64 KiB, 16 connections",
            Job::Echo,
            16,
            64 * 1024,
        )
        .size(64 * 1024)
        .between(&[LOOPGROUP, TOKIO, MONOIO, NETTY, FLOOR]),
    ]
}

fn tasks() -> Vec<Row> {
    let local = [LOOPGROUP, TOKIO, TOKIO_MT, SMOL, MONOIO, GLOMMIO, COMPIO];
    vec![
        Row::timed("spawn", "Local spawn and join", Job::Spawn).between(&local),
        Row::timed("wake", "Wake and poll", Job::Wake)
            .between(&local)
            .note("Each task wakes itself."),
        Row::timed(
            "remote-spawn",
            "Spawn from another thread",
            Job::RemoteSpawn,
        )
        .between(&[LOOPGROUP, TOKIO, TOKIO_MT, SMOL]),
    ]
}

fn timers() -> Vec<Row> {
    let among = |job, name, title, pending| {
        Row::timed(name, title, job)
            .size(pending)
            .between(&[LOOPGROUP, TOKIO, SMOL])
    };
    let new = |name, title, pending| {
        among(Job::Timers, name, title, pending)
            .note("The timer is cancelled before loopgroup has sorted it, which is its best case.")
    };
    let old = |name, title, pending| {
        among(Job::OldTimers, name, title, pending).note(
            "All have one length, so the oldest is at the top of loopgroup's heap, \
             which is its worst case.",
        )
    };
    vec![
        new("timers-1k", "Arm and cancel a timer among 1,000", 1000),
        new(
            "timers-100k",
            "Arm and cancel a timer among 100,000",
            100_000,
        ),
        new(
            "timers-1m",
            "Arm and cancel a timer among 1,000,000",
            1_000_000,
        )
        .slow(),
        old("oldest-10k", "Replace the oldest of 10,000 timers", 10_000),
        old(
            "oldest-100k",
            "Replace the oldest of 100,000 timers",
            100_000,
        ),
        old(
            "oldest-1m",
            "Replace the oldest of 1,000,000 timers",
            1_000_000,
        )
        .slow(),
        Row::new(
            "lateness",
            "Lateness of a 200 µs sleep",
            Job::Lateness,
            Method::Workload,
            const { &[less("p50 µs"), less("p99 µs"), less("CPU µs each")] },
        )
        .between(&[LOOPGROUP, TOKIO, SMOL, GLOMMIO, COMPIO])
        .against(&[SMOL]),
    ]
}

fn protocols() -> Vec<Row> {
    vec![
        Row::ping_pong(
            "lines",
            "16 pipelined lines, 64 connections",
            Job::Lines,
            64,
            16 * LINE,
        )
        .between(&[LOOPGROUP, TOKIO, TOKIO_SEND, NETTY, FLOOR])
        .note(
            "Lines are 32 B. tokio forwards a `FramedRead` to a `FramedWrite`, which batches, \
             unless labelled. The floor finds and copies each line, and makes no `String` of it.",
        ),
        Row::new(
            "http",
            "hyper hello-world under wrk, 64 connections",
            Job::Http,
            Method::Load(Traffic::Wrk),
            const { &[more("requests/s"), CPU, RESIDENT] },
        )
        .between(&[LOOPGROUP, TOKIO, TOKIO_MT]),
        Row::new(
            "broadcast",
            "Broadcast of a line to 1,000 connections",
            Job::Broadcast,
            Method::Load(Traffic::Broadcast),
            const { &[more("deliveries/s"), CPU, LOAD, RESIDENT] },
        )
        .between(&[LOOPGROUP, TOKIO, NETTY]),
        Row::new(
            "flood",
            "A quiet line connection beside a flooding one",
            Job::Lines,
            Method::Load(Traffic::Flood),
            const { &[less("p99 µs"), less("p50 µs"), more("flood lines/s")] },
        )
        .between(&[LOOPGROUP, TOKIO, NETTY])
        .note("The quiet one sends 2,000 lines a second. The flood keeps 1 MiB in flight."),
    ]
}

fn scale() -> Vec<Row> {
    let connections = |name, title, count| {
        Row::ping_pong(name, title, Job::Echo, count, 64).between(&[LOOPGROUP, TOKIO, FLOOR])
    };
    let loops = |name, title, loops| {
        let mut row = Row::ping_pong(name, title, Job::Compute, 256, 64);
        row.order.loops = loops;
        row.between(&[LOOPGROUP, TOKIO_MT]).against(&[TOKIO_MT])
    };
    vec![
        Row::new(
            "accept",
            "Connect, echo a line and reset, 64 at a time",
            Job::Echo,
            Method::Load(Traffic::Reconnect),
            const { &[more("connections/s"), CPU, LOAD, RESIDENT] },
        )
        .between(&[LOOPGROUP, LOOPGROUP_BOSS, TOKIO, NETTY, FLOOR])
        .note("The handshake runs on the load's core and limits the rate: compare server CPU."),
        Row::new(
            "idle",
            "Memory per idle line connection, over 15,000",
            Job::Lines,
            Method::IdleMemory,
            const { &[less("bytes"), less("MiB for a million (estimate)")] },
        )
        .between(&[LOOPGROUP, TOKIO, NETTY, FLOOR])
        .against(&[TOKIO, NETTY])
        .slow()
        .note(
            "Growth in resident memory; for Netty, in the heap that survives a full collection, \
             which is a lower bound. The estimate extends that slope. The kernel's memory for \
             sockets is in neither. Most of tokio's is the buffers that its framing keeps for each \
             connection, where a pipeline borrows the loop's.",
        ),
        connections("connections-1k", "Echo, 64 B, 1,000 connections", 1000),
        connections("connections-15k", "Echo, 64 B, 15,000 connections", 15_000).slow(),
        loops("loops-1", "Echo with hashing, on one loop", 1),
        loops("loops-2", "Echo with hashing, on two loops", 2)
            .note("On a machine with two cores, the second loop shares the load's."),
    ]
}

impl Row {
    fn new(
        name: &'static str,
        title: &'static str,
        job: Job,
        method: Method,
        metrics: &'static [Metric],
    ) -> Self {
        let (order, contestants, rivals) = (Order::new(job), Vec::new(), vec![TOKIO]);
        Self {
            name,
            title,
            order,
            method,
            metrics,
            contestants,
            rivals,
            note: "",
            same_core: false,
            slow: false,
        }
    }

    fn ping_pong(
        name: &'static str,
        title: &'static str,
        job: Job,
        connections: usize,
        bytes: usize,
    ) -> Self {
        Self::new(
            name,
            title,
            job,
            Method::Load(Traffic::PingPong { connections, bytes }),
            MESSAGES,
        )
    }

    fn timed(name: &'static str, title: &'static str, job: Job) -> Self {
        Self::new(name, title, job, Method::Workload, const { &[less("ns")] })
    }

    fn size(mut self, size: usize) -> Self {
        self.order.size = size;
        self
    }

    fn same_core(self) -> Self {
        Self {
            same_core: true,
            ..self
        }
    }

    fn slow(self) -> Self {
        Self { slow: true, ..self }
    }

    fn between(self, contestants: &[Contestant]) -> Self {
        Self {
            contestants: contestants.to_vec(),
            ..self
        }
    }

    fn against(self, rivals: &[Contestant]) -> Self {
        Self {
            rivals: rivals.to_vec(),
            ..self
        }
    }

    fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}
