//! What is compared: the work, who takes part, and whom loopgroup is held against.

use contestant::{Job, Order};

use crate::count::Counter;
use crate::load::{LINE, Protocol, QuicWork, Script};
use crate::roster::*;
use crate::traffic::{Pattern, Traffic};

pub struct Row {
    /// What `--rows` calls it.
    pub name: &'static str,
    pub title: &'static str,
    pub order: Order,
    pub method: Method,
    /// One for each figure that the method gives. The first is the row's headline.
    pub metrics: &'static [Metric],
    pub contestants: Vec<Contestant>,
    /// Whom every ratio is to.
    pub reference: Contestant,
    pub note: &'static str,
    /// Whether a round is so costly that the row takes a third as many.
    pub slow: bool,
    /// Whether the contestants in `web/` run it.
    pub is_web: bool,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// New servers each round, all on the load's core, and driven in turn for a slice each.
    Sliced(Pattern),
    /// A server that lives through all rounds, under load.
    Load(Traffic),
    /// A new process each round, which times itself.
    Workload,
    /// A new server each round, weighed before and after it takes idle connections.
    IdleMemory(Protocol),
    /// A new server each round, weighed after bursts of HTTPS clients have left.
    Bursts,
    /// A new server each round, which gets many handshakes at once beside one client's requests.
    Storm,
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

const CPU: Metric = less("CPU µs");
/// Who takes part in a network row, unless it says otherwise.
const CORE: [Contestant; 5] = [LOOPGROUP, LOOPGROUP_URING, TOKIO, FLOOR, URING_FLOOR];

/// The rows of the README's chart, in its order.
pub const HEADLINE: [&str; 10] = [
    "weight-http",
    "axum-one",
    "weight-https",
    "ws-echo",
    "ws-weight",
    "udp-16",
    "idle",
    "quic-streams",
    "spawn",
    "lines",
];

pub fn all() -> Vec<Row> {
    [
        network(),
        web(),
        datagrams(),
        echo(),
        tasks(),
        timers(),
        scale(),
    ]
    .into_iter()
    .flatten()
    .collect()
}

fn network() -> Vec<Row> {
    let sliced = |name, title, job, pattern| {
        let metrics = const { &[CPU, less("resident MiB")] };
        Row::new(name, title, job, Method::Sliced(pattern), metrics).between(&CORE)
    };
    let ping_pong = |connections, bytes| Pattern::PingPong { connections, bytes };
    let echo = |name, title, count, bytes| sliced(name, title, Job::Echo, ping_pong(count, bytes));
    let lines =
        |name, title, count, bytes| sliced(name, title, Job::Lines, ping_pong(count, bytes));
    let accept = |name, title, connections| {
        sliced(
            name,
            title,
            Job::Echo,
            Pattern::Reconnect(Protocol::ECHO, connections),
        )
    };
    vec![
        echo("echo", "Echo, 64 B, 256 connections", 256, 64)
            .between(&EVERYONE)
            .note("The Rust servers read and write their socket. Netty has only its pipeline."),
        echo("echo-1", "Echo, 64 B, one connection", 1, 64).and(&[WITH_TOKIO, MONOIO]),
        echo("echo-4k", "Echo, 64 B, 4,000 connections", 4000, 64).slow(),
        echo("large", "Echo, 64 KiB, 16 connections", 16, 64 * 1024)
            .size(64 * 1024)
            .and(&[MONOIO, NETTY])
            .note("The io_uring floor copies each reply once, and the mio floor does not."),
        lines("line", "One line at a time, 256 connections", 256, LINE)
            .between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO_RAW, TOKIO_SEND])
            .and(&[FLOOR, URING_FLOOR])
            .against(TOKIO_RAW)
            .note("Lines are 32 B. The reference is tokio's raw echo, which looks for no lines."),
        lines("lines", "16 pipelined lines, 64 connections", 64, 16 * LINE)
            .and(&[TOKIO_SEND, NETTY])
            .note(
                "A request is all 16 lines. tokio forwards a `FramedRead` to a `FramedWrite`, \
                 which flushes only when the input would wait; its `Framed` sends each line. \
                 The floors find and copy each line, and make no `String` of it.",
            ),
        sliced(
            "http",
            "hyper hello-world, 64 connections",
            Job::Http,
            Pattern::Repeat(Script::hello().plain(), 64),
        )
        .between(&[LOOPGROUP, LOOPGROUP_URING, WITH_TOKIO, TOKIO, TOKIO_MT]),
        sliced(
            "broadcast",
            "Broadcast of a line to 1,000 connections",
            Job::Broadcast,
            Pattern::Broadcast,
        )
        .between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO, NETTY])
        .note("A request is one delivery."),
        accept("accept", "Connect, echo a line and reset, 64 at a time", 64).and(&[NETTY]),
        accept(
            "accept-boss",
            "Accept with a separate boss, 64 at a time",
            64,
        )
        .variant("boss")
        .note("Only loopgroup has a second thread, whose CPU time counts too."),
        accept(
            "accept-boss-1",
            "Accept with a separate boss, one at a time",
            1,
        )
        .variant("boss")
        .note("With no batch to share it, each connection pays for waking the worker."),
    ]
}

fn web() -> Vec<Row> {
    let row = |name, title, job, tls, method, metrics| {
        let mut row = Row::new(name, title, job, method, metrics);
        (row.is_web, row.order.tls) = (true, tls);
        row.between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO])
    };
    let sliced = |name, title, pattern: Pattern| {
        let metrics = const { &[CPU, less("resident MiB")] };
        row(
            name,
            title,
            Job::Http,
            pattern.is_tls(),
            Method::Sliced(pattern),
            metrics,
        )
    };
    let repeat =
        |name, title, protocol, count| sliced(name, title, Pattern::Repeat(protocol, count));
    let pipelined = |name, title, protocol| {
        let row = repeat(name, title, protocol, 64)
            .and(&[TOKIO_FLUSH])
            .against(TOKIO_FLUSH);
        row.note("A request is all 16.")
    };
    let idle = |name, title, job, protocol: Protocol| {
        let metrics = const { &[less("bytes"), less("MiB for a million (estimate)")] };
        row(
            name,
            title,
            job,
            protocol.tls,
            Method::IdleMemory(protocol),
            metrics,
        )
        .slow()
    };
    let socket = |name, title, script: &'static Script, count| {
        let mut row =
            repeat(name, title, script.plain(), count).and(&[FASTWEBSOCKETS, UWEBSOCKETS]);
        row.order.job = Job::WebSocket;
        row.note("tokio's WebSockets are tungstenite's.")
    };
    let room = |name, title, script| {
        let mut row = sliced(name, title, Pattern::Room(script)).and(&[UWEBSOCKETS]);
        row.order.job = Job::Room;
        row.note("A request is one member's share of the whole burst.")
    };
    let (small, burst) = (
        Script::websocket(true, 64, 1),
        Script::websocket(true, 64, 16),
    );
    let (get, sixteen) = (Script::get(1), Script::get(16));
    let (download, upload) = (Script::download(), Script::upload());
    vec![
        repeat("axum-one", "axum, 256 connections", get.plain(), 256),
        repeat(
            "axum-tls",
            "axum over TLS, 256 connections",
            get.over_tls(),
            256,
        ),
        pipelined("axum-16", "axum, 16 pipelined requests", sixteen.plain()),
        pipelined(
            "axum-16-tls",
            "axum over TLS, 16 pipelined requests",
            sixteen.over_tls(),
        ),
        sliced(
            "axum-rare",
            "axum, 1,000 clients that pause between requests",
            Pattern::Rare(get.plain()),
        )
        .slow(),
        sliced(
            "axum-rare-tls",
            "The same over TLS",
            Pattern::Rare(get.over_tls()),
        )
        .slow(),
        sliced(
            "axum-h2",
            "h2load, 4 connections of 100 streams",
            Pattern::H2load { tls: false },
        )
        .slow(),
        sliced(
            "axum-h2-tls",
            "h2load over TLS, 4 connections of 100 streams",
            Pattern::H2load { tls: true },
        )
        .slow(),
        repeat("body-down", "A download of 1 MiB", download.plain(), 4),
        repeat(
            "body-down-tls",
            "A download of 1 MiB over TLS",
            download.over_tls(),
            4,
        ),
        repeat("body-up", "An upload of 1 MiB", upload.plain(), 4),
        repeat(
            "body-up-tls",
            "An upload of 1 MiB over TLS",
            upload.over_tls(),
            4,
        ),
        sliced(
            "handshake",
            "A full TLS handshake and one request",
            Pattern::Reconnect(get.over_tls(), 16),
        ),
        idle(
            "weight-http",
            "Memory per idle HTTP/1.1 connection",
            Job::Http,
            get.plain(),
        ),
        idle(
            "weight-https",
            "Memory per idle HTTPS connection",
            Job::Http,
            get.over_tls(),
        ),
        idle(
            "weight-h2",
            "Memory per idle HTTP/2 connection",
            Job::Http,
            Script::http2().plain(),
        ),
        idle(
            "weight-tls-line",
            "Memory per idle line connection over TLS",
            Job::Lines,
            Protocol {
                tls: true,
                ..Protocol::ECHO
            },
        )
        .note("tokio's `Framed` has buffers of 512 B."),
        socket(
            "ws-echo",
            "WebSocket echo, 64 B, 256 connections",
            small,
            256,
        ),
        socket("ws-16", "WebSocket echo, 16 messages at a time", burst, 64),
        socket(
            "ws-text",
            "WebSocket echo, 16 KiB of text",
            Script::websocket(true, 16 * 1024, 1),
            16,
        ),
        socket(
            "ws-binary",
            "WebSocket echo, 16 KiB of binary",
            Script::websocket(false, 16 * 1024, 1),
            16,
        ),
        room("ws-room", "WebSocket broadcast to 1,000", small),
        room(
            "ws-room-16",
            "WebSocket broadcast to 1,000, in bursts of 16",
            burst,
        ),
        idle(
            "ws-weight",
            "Memory per idle WebSocket",
            Job::WebSocket,
            small.plain(),
        )
        .and(&[THROUGH_AXUM, FASTWEBSOCKETS, UWEBSOCKETS]),
        idle(
            "ws-weight-tls",
            "Memory per idle WebSocket over TLS",
            Job::WebSocket,
            small.over_tls(),
        ),
        row(
            "bursts",
            "Memory after three bursts of 5,000 HTTPS clients have left",
            Job::Http,
            true,
            Method::Bursts,
            const { &[less("resident MiB"), less("MiB allocated")] },
        )
        .slow()
        .note(
            "Both are growth. What is resident and not allocated is free memory that glibc keeps.",
        ),
        row(
            "storm",
            "An established client's longest wait amid 10,000 handshakes",
            Job::Http,
            true,
            Method::Storm,
            const { &[less("ms"), less("ms for all the handshakes")] },
        )
        .slow(),
    ]
}

fn datagrams() -> Vec<Row> {
    use QuicWork::{Download, Handshakes, Streams};

    let row = |name, title, job, pattern| {
        let metrics = const { &[CPU, less("resident MiB")] };
        let row = Row::new(name, title, job, Method::Sliced(pattern), metrics);
        Row {
            is_web: true,
            ..row
        }
        .between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO])
    };
    let udp = |name, title, clients, window| {
        row(
            name,
            title,
            Job::Datagrams,
            Pattern::Datagrams(clients, window),
        )
        .and(&[BATCHING_FLOOR])
    };
    let quic = |name, title, work| {
        row(name, title, Job::Quic, Pattern::Quic(work))
            .between(&[LOOPGROUP, TOKIO])
            .slow()
    };
    let on_two = |name, title, work| {
        let mut row = quic(name, title, work)
            .between(&[LOOPGROUP, TOKIO_MT])
            .against(TOKIO_MT);
        row.order.loops = 2;
        row.note("The server has two cores, and the load runs on one of them.")
    };
    vec![
        udp(
            "udp-1",
            "UDP echo, 64 B, 64 clients with one in flight",
            64,
            1,
        ),
        udp(
            "udp-16",
            "UDP echo, 64 B, 8 clients with 16 in flight",
            8,
            16,
        ),
        udp(
            "udp-alone",
            "UDP echo, 64 B, one client with one in flight",
            1,
            1,
        ),
        quic("quic-down", "A QUIC download of 1 MiB", Download),
        quic(
            "quic-streams",
            "QUIC streams of 64 B, 256 at a time",
            Streams,
        ),
        quic("quic-hello", "A QUIC handshake and one stream", Handshakes),
        on_two("quic-down-2", "A QUIC download, on two loops", Download),
        on_two("quic-streams-2", "QUIC streams, on two loops", Streams),
        on_two("quic-hello-2", "A QUIC handshake, on two loops", Handshakes),
    ]
}

fn echo() -> Vec<Row> {
    let in_rust: Vec<_> = EVERYONE.into_iter().filter(|&peer| peer != NETTY).collect();
    let count = |name, title, counter, metrics| {
        Row::new(name, title, Job::Echo, Method::Count(counter), metrics).between(&in_rust)
    };
    vec![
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
        .between(&[LOOPGROUP, WITH_TOKIO, TOKIO, TOKIO_MT, SMOL, FLOOR])
        .note("The io_uring runtimes are left out: under valgrind 3.19 they do not exit."),
        Row::new(
            "line-instructions",
            "User-space instructions per line",
            Job::Lines,
            Method::Count(Counter::Instructions),
            const { &[less("instructions")] },
        )
        .between(&[LOOPGROUP, TOKIO, FLOOR]),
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
        )
        .between(&[
            LOOPGROUP,
            LOOPGROUP_URING,
            LOOPGROUP_BUSY,
            TOKIO,
            FLOOR,
            FLOOR_SPIN,
        ]),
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

fn tasks() -> Vec<Row> {
    let local = [
        LOOPGROUP,
        LOOPGROUP_URING,
        TOKIO,
        TOKIO_MT,
        SMOL,
        MONOIO,
        GLOMMIO,
        COMPIO,
    ];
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
        .between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO, TOKIO_MT, SMOL]),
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
            "All have one length, as idle timeouts do. loopgroup keeps those in a list, \
             and others in a heap.",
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
        .between(&[LOOPGROUP, TOKIO, SMOL, GLOMMIO, COMPIO]),
    ]
}

fn scale() -> Vec<Row> {
    let loops = |name, title, loops| {
        let mut row = Row::ping_pong(name, title, Job::Compute, 256);
        row.order.loops = loops;
        row.between(&[LOOPGROUP, TOKIO_MT]).against(TOKIO_MT)
    };
    vec![
        Row::new(
            "idle",
            "Memory per idle line connection, over 15,000",
            Job::Lines,
            Method::IdleMemory(Protocol::ECHO),
            const { &[less("bytes"), less("MiB for a million (estimate)")] },
        )
        .between(&[LOOPGROUP, LOOPGROUP_URING, TOKIO, TOKIO_SMALL, NETTY, FLOOR])
        .slow()
        .note(
            "Growth in resident memory; for Netty, in the heap that survives a full collection, \
             which is a lower bound. The estimate extends that slope. The kernel's memory for \
             sockets is in neither. Most of tokio's is the buffers that its framing keeps for each \
             connection, where a pipeline borrows the loop's.",
        ),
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
        Self {
            name,
            title,
            order: Order::new(job),
            method,
            metrics,
            contestants: Vec::new(),
            reference: TOKIO,
            note: "",
            slow: false,
            is_web: false,
        }
    }

    fn ping_pong(name: &'static str, title: &'static str, job: Job, connections: usize) -> Self {
        let load = Traffic::Full(Pattern::PingPong {
            connections,
            bytes: 64,
        });
        let metrics = const { &[more("messages/s"), CPU] };
        Self::new(name, title, job, Method::Load(load), metrics)
    }

    fn timed(name: &'static str, title: &'static str, job: Job) -> Self {
        Self::new(name, title, job, Method::Workload, const { &[less("ns")] })
    }

    fn size(mut self, size: usize) -> Self {
        self.order.size = size;
        self
    }

    fn variant(mut self, variant: &str) -> Self {
        self.order.variant = variant.to_owned();
        self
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

    fn and(mut self, contestants: &[Contestant]) -> Self {
        self.contestants.extend(contestants);
        self
    }

    fn against(self, reference: Contestant) -> Self {
        Self { reference, ..self }
    }

    fn note(self, note: &'static str) -> Self {
        Self { note, ..self }
    }
}
