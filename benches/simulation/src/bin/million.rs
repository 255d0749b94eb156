//! Holds a million pipelines in a simulation, with heartbeats, a broadcast and a drain. It checks what
//! every client gets, and prints the heap for each connection and the real time of each step.
//!
//! `cargo run --release --manifest-path benches/simulation/Cargo.toml --bin million [CONNECTIONS] [SEED]`

use std::alloc::{GlobalAlloc, Layout, System};
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{env, io};

use loopgroup::codec::LinesCodec;
use loopgroup::net::{TcpChannel, TcpListener};
use loopgroup::pipeline::{ChannelSet, Context, Handler, Idle, Next, Pipeline};
use loopgroup::signal::{self, Signal, Signals};
use loopgroup::sim::Simulation;
use loopgroup::{EventLoopGroup, ServerBootstrap, task, time};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

/// Every size up to a million has as many threads to schedule, so that their times compare.
const FEWEST_HOSTS: usize = 40;
/// A host has 28,232 ports for its connections to one server.
const MOST_PER_HOST: usize = 25_000;
/// Every poll takes a microsecond of the one clock, so a step takes virtual seconds. The next
/// heartbeat must not come within one.
const HEARTBEAT: Duration = Duration::from_secs(600);
const ON_REAL_SOCKETS: usize = 4096;

static HEAP: AtomicUsize = AtomicUsize::new(0);

// How many connections have come how far.
static CONNECTED: AtomicUsize = AtomicUsize::new(0);
static JOINED: AtomicUsize = AtomicUsize::new(0);
static ANSWERED: AtomicUsize = AtomicUsize::new(0);
static INFORMED: AtomicUsize = AtomicUsize::new(0);
static DISMISSED: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HEAP.fetch_add(layout.size(), Relaxed);
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        HEAP.fetch_sub(layout.size(), Relaxed);
        unsafe { System.dealloc(block, layout) }
    }

    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        HEAP.fetch_add(size.wrapping_sub(layout.size()), Relaxed);
        unsafe { System.realloc(block, layout, size) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Heartbeat;

impl Handler<String, String> for Heartbeat {
    type Out = String;

    async fn on_message(
        &mut self,
        line: String,
        _: &Context<String>,
        next: &mut impl Next<String>,
    ) -> io::Result<()> {
        next.send(line).await
    }

    async fn on_idle(
        &mut self,
        _: Idle,
        ctx: &Context<String>,
        _: &mut impl Next<String>,
    ) -> io::Result<()> {
        ctx.write("ping").await
    }
}

fn serve(channel: TcpChannel, room: ChannelSet<String>) -> impl Future<Output = io::Result<()>> {
    let pipeline = Pipeline::new(channel).codec(LinesCodec::new(64));
    let pipeline = pipeline
        .idle_event(Idle::Writer, HEARTBEAT)
        .handler(Heartbeat);
    room.insert(pipeline.handle());
    JOINED.fetch_add(1, Relaxed);
    pipeline.run(async |line, _| {
        assert_eq!(line, "pong");
        ANSWERED.fetch_add(1, Relaxed);
        Ok(())
    })
}

/// Broadcasts at SIGUSR1, and drains at SIGTERM.
fn server(connections: usize) -> io::Result<()> {
    let (boss, workers) = (EventLoopGroup::new(1)?, EventLoopGroup::new(2)?);
    loopgroup::block_on(async {
        let (mut news, stop) = (Signals::new([Signal::USER_1])?, signal::shutdown()?);
        let room = ChannelSet::new();
        let members = room.clone();
        let bootstrap = ServerBootstrap::new(&boss, &workers);
        let server = bootstrap.child_handler(move |channel| serve(channel, members));
        let server = server.bind("0.0.0.0:7000").await?;
        news.recv().await;
        assert_eq!(room.broadcast("news").await.queued, connections);
        stop.await;
        let report = server.shutdown_within(HEARTBEAT / 2).await;
        assert!(report.is_clean() && room.is_empty(), "{report}");
        Ok(())
    })
}

async fn expect(channel: &mut TcpChannel, line: &[u8; 5]) -> io::Result<()> {
    let mut read = [0; 5];
    channel.read_exact(&mut read).await?;
    assert_eq!(&read, line);
    Ok(())
}

async fn client() -> io::Result<()> {
    // Boxed, so that the task does not keep room for it.
    let mut channel = Box::pin(TcpChannel::connect("server:7000")).await?;
    CONNECTED.fetch_add(1, Relaxed);
    for _ in 0..2 {
        expect(&mut channel, b"ping\n").await?;
        channel.write_all(b"pong\n").await?;
    }
    expect(&mut channel, b"news\n").await?;
    INFORMED.fetch_add(1, Relaxed);
    assert_eq!(channel.read(&mut [0]).await?, 0);
    DISMISSED.fetch_add(1, Relaxed);
    Ok(())
}

fn clients(count: usize) -> io::Result<()> {
    loopgroup::block_on(async {
        time::sleep(Duration::from_secs(2)).await;
        for client in Vec::from_iter((0..count).map(|_| task::spawn_local(client()))) {
            client.await??;
        }
        Ok(())
    })
}

/// The heap for each of the same pipelines on a real socket, which has none of the simulation's.
fn heap_on_real_sockets() -> io::Result<usize> {
    loopgroup::block_on(async {
        let (listener, room) = (TcpListener::bind("127.0.0.1:0").await?, ChannelSet::new());
        let mut clients = Vec::with_capacity(ON_REAL_SOCKETS);
        let before = HEAP.load(Relaxed);
        for _ in 0..ON_REAL_SOCKETS {
            clients.push(std::net::TcpStream::connect(listener.local_addr()?)?);
            task::spawn_local(serve(listener.accept().await?.0, room.clone()));
        }
        time::sleep(Duration::from_millis(100)).await;
        Ok((HEAP.load(Relaxed) - before) / JOINED.swap(0, Relaxed))
    })
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |place, default| env::args().nth(place).map_or(Ok(default), |it| it.parse());
    let (connections, seed): (usize, usize) = (argument(1, 1_000_000)?, argument(2, 0)?);
    if connections == 0 {
        return Err("there must be at least one connection".into());
    }
    match heap_on_real_sockets() {
        Ok(bytes) => println!("a server's pipeline on a real socket: {bytes} B"),
        Err(error) => println!("cannot measure on real sockets: {error}"),
    }
    JOINED.store(0, Relaxed);

    let mut sim = Simulation::new(seed as u64);
    sim.set_blocking_limit(Duration::from_secs(60));
    sim.add_host("server", move || server(connections));
    let per_host = connections.div_ceil(FEWEST_HOSTS).min(MOST_PER_HOST);
    for first in (0..connections).step_by(per_host) {
        let count = per_host.min(connections - first);
        sim.add_host(&format!("clients-{first}"), move || clients(count));
    }
    sim.run_for(Duration::from_secs(1))?;

    println!("{connections} connections, seed {seed}");
    println!(
        "{:<28} {:>8} {:>8} {:>14}",
        "step", "seconds", "µs each", "heap, B each"
    );
    let empty = HEAP.load(Relaxed);
    let step = |sim: &mut Simulation, name: &str, count: &AtomicUsize, times: usize| {
        let (began, deadline) = (Instant::now(), sim.elapsed() + 2 * HEARTBEAT);
        while count.load(Relaxed) < times * connections && sim.elapsed() < deadline {
            sim.run_for(Duration::from_secs(1))?;
        }
        sim.run_for(Duration::from_secs(1))?;
        assert_eq!(count.load(Relaxed), times * connections, "{name}");
        let (seconds, heap) = (
            began.elapsed().as_secs_f64(),
            HEAP.load(Relaxed).saturating_sub(empty) / connections,
        );
        let each = seconds * 1e6 / connections as f64;
        println!("{name:<28} {seconds:>8.2} {each:>8.2} {heap:>14}");
        Ok::<_, Box<dyn Error>>(heap)
    };

    // A paused server's connections wait in its backlog, so what it takes for them can be told apart.
    sim.pause("server");
    let without_server = step(&mut sim, "connect", &CONNECTED, 1)?;
    sim.resume("server");
    let with_server = step(&mut sim, "accept and start pipelines", &JOINED, 1)?;
    step(&mut sim, "first heartbeat", &ANSWERED, 1)?;
    step(&mut sim, "second heartbeat", &ANSWERED, 2)?;
    sim.signal("server", Signal::USER_1);
    step(&mut sim, "broadcast", &INFORMED, 1)?;
    sim.terminate("server");
    step(&mut sim, "drain", &DISMISSED, 1)?;
    sim.run()?;

    println!("a client and the simulated network: {without_server} B");
    println!(
        "a server's pipeline with its simulated socket: {} B",
        with_server - without_server
    );
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    if let Some(peak) = status.lines().find_map(|line| line.strip_prefix("VmHWM:")) {
        println!("peak resident size: {}", peak.trim());
    }
    println!("digest {:016x}", sim.digest());
    Ok(())
}
