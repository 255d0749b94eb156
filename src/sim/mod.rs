//! Runs a whole cluster of unchanged programs from a seed, in virtual time. Needs the `sim` feature.
//!
//! Each host runs an ordinary `main`. Its groups, timers, blocking jobs, TCP and UDP sockets, name
//! lookups and signals are simulated, and with them pipelines, pools, TLS and HTTP. The seed decides
//! which loop runs next, how long each packet takes, and where reads and writes are split, so the same
//! seed gives the same run. The test is the *script*: it lets time pass, and brings on faults.
//!
//! ```
//! use futures::{AsyncReadExt, AsyncWriteExt};
//! use loopgroup::net::TcpChannel;
//! use loopgroup::{sim, time};
//! use std::{io, time::Duration};
//!
//! fn server() -> io::Result<()> {
//!     loopgroup::run(async |groups| {
//!         let greet = async |mut channel: TcpChannel| channel.write_all(b"hello").await;
//!         groups.server().child_handler(greet).bind("0.0.0.0:80").await
//!     })
//! }
//!
//! fn client() -> io::Result<()> {
//!     loopgroup::block_on(async {
//!         time::sleep(Duration::from_secs(1)).await;
//!         let mut greeting = String::new();
//!         TcpChannel::connect("server:80").await?.read_to_string(&mut greeting).await?;
//!         assert_eq!(greeting, "hello");
//!         Ok(())
//!     })
//! }
//!
//! sim::explore_in_parallel(0..20, |sim| {
//!     sim.add_host("server", server);
//!     sim.add_host("client", client);
//!     sim.partition(&["client"], &["server"]);
//!     sim.run_for(Duration::from_secs(60))?;
//!     sim.heal();
//!     sim.run_until_exit("client")?;
//!     sim.terminate("server");
//!     Ok(sim.run()?)
//! })?;
//! # Ok::<(), sim::Failure>(())
//! ```
//!
//! # What fails a run
//!
//! A `main` that returns an error, a panic on any host (also one that a loop would survive), a deadlock,
//! the [time limit](Simulation::set_time_limit), and a thread that [blocks](Simulation::set_blocking_limit).
//! The [`Failure`] has the seed and the last events. `LOOPGROUP_SEED=N` has [`explore`] run that seed alone.
//!
//! # The model
//!
//! - Loops are real threads, of which one runs at a time. Another may get its turn between any two
//!   polls, but never within one. A poll takes a microsecond, and when all wait the clock jumps.
//! - Hosts have the addresses `10.0.0.1`, `10.0.0.2` and so on, and a loopback of their own. To be
//!   reached by its name, a server binds `0.0.0.0`. A group's default size is 2.
//! - TCP behaves as Linux's does. It delivers everything once a partition heals, unless a connect has
//!   waited 127 seconds or data 15 minutes. A connection can be accepted as soon as its first packet
//!   has come. Socket options are accepted, but only `IPV6_V6ONLY`, `SO_REUSEPORT` and a zero `SO_LINGER`
//!   on a stream that is dropped have an effect. [`Link`] sets the buffers.
//! - Ephemeral ports are 32768 to 60999, so a host can have 28,232 connections to each address and port. One
//!   more fails with `AddrNotAvailable`, and a bind to port 0 that finds none free with `AddrInUse`. A port is
//!   free as soon as its socket is closed: there is no `TIME_WAIT`.
//! - A socket has no descriptor until the program asks for one: by `AsFd`, a closure such as `child_option`'s,
//!   `nodelay`, `set_broadcast` or `reuse_port`, or by listening on both `0.0.0.0` and `[::]`. If the test's
//!   process has none left then, the run fails.
//! - All hosts have one clock, with no skew. Busy polling and pinning are ignored.
//! - When a process ends, its threads stop where they are. Their destructors run when the
//!   [`Simulation`] is dropped, and no shutdown hook ever does. Until then each of them keeps a real
//!   thread. They are dropped as by a panic: locks that are held
//!   are poisoned, a destructor that panics aborts the process, and one that waits keeps its thread for good.
//! - A host's logs go to the script's `tracing` subscriber, within a span `sim` that has the `seed`, the
//!   `host` and the virtual `time`. A span of your own keeps the time at which it was made; [`elapsed`] is exact.
//!
//! # What stays outside
//!
//! `with_tokio`, `SourceChannel`, Unix sockets, multicast, broadcast, and sockets that you have made
//! yourself are refused with an error, and so is a group that another host or the test has built.
//! These are the real ones, which all hosts share:
//!
//! | Real | So |
//! | --- | --- |
//! | `Instant::now`, `Instant::elapsed`, `SystemTime` | Use [`time::now`](crate::time::now), and subtract. Clippy's `disallowed-methods` can find the others. |
//! | Statics, files and the environment | Install a log subscriber in the test, and not in a host's `main` |
//! | `std::process` | Return from `main`: `exit` ends the test's process |
//! | `std::thread` | The run does not wait for such a thread, and on it loopgroup's loops and sockets are real too |
//! | `std::net`, and a channel's descriptor | That descriptor is an unconnected socket, good only for options |
//!
//! A run repeats only if the program does. [`check_determinism`] looks for where it does not: a `HashMap`'s
//! order, the system's clock, or unseeded randomness, as in `futures::select!`. For TLS use Ed25519 or RSA
//! keys, since ECDSA's signatures vary in length. `hyper1::serve` leaves out its `Date` header, which is by
//! the system's clock. Another version of loopgroup may give a seed another run.

// Read `simulation` first, and then `faults`, which adds to it. `runner` repeats a script over seeds, and
// `failure` is the report. The threads, the clock and the network are in `sys::sim_backend`.
mod failure;
mod faults;
mod runner;
mod simulation;

use std::fmt::Display;
use std::time::Duration;

use crate::sys::sim_backend::SimThread;
pub use crate::sys::sim_backend::{FailureKind, Link, Random};
pub use failure::Failure;
pub use faults::Fault;
pub use runner::{check_determinism, explore, explore_in_parallel};
pub use simulation::{MainOutput, Simulation};

/// A new generator, drawn from the seed.
///
/// # Panics
///
/// Panics outside a simulated host. A script has [`Simulation::random`]. For a program that has no
/// `sim` feature, draw a seed in the host's closure, and pass it in as configuration.
#[must_use]
#[track_caller]
pub fn random() -> Random {
    let sim = SimThread::current().expect("`sim::random` was called outside a simulated host");
    sim.lock().random.fork()
}

/// The name of the simulated host that the calling thread belongs to, if any.
pub fn host_name() -> Option<String> {
    Some(SimThread::current()?.slot.process.name.to_string())
}

/// The virtual time since the start, if the calling thread belongs to a simulated host.
pub fn elapsed() -> Option<Duration> {
    Some(SimThread::current()?.elapsed())
}

/// Adds an event of your own to the run's record. A [`Failure`] shows the latest of those and of the
/// faults, however old they are. Outside a simulated host it does nothing.
pub fn note(what: impl Display) {
    if let Some(sim) = SimThread::current() {
        let what = what.to_string();
        (sim.lock().network.medium).note_landmark(format_args!("{what}"));
    }
}
