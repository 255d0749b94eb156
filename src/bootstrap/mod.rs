//! Setting up servers and clients, and running a server's process.
//!
//! Read a server in the order of a connection's path:
//!
//! 1. [`builder`] has the settings, and [`bind_tcp`] and `bind_unix` open the listeners. [`transport`] is
//!    what differs between those two.
//! 2. [`acceptor`] takes the connection off its listener, on a boss loop.
//! 3. [`distributor`] applies the filters, and chooses a worker.
//! 4. [`connection`] registers it there and runs its handler. After an [`upgrade`] it goes on in a new task.
//!
//! They all share the server's [`state`], which has its limits and counters, and [`server`] is the user's
//! handle to that. UDP and QUIC have no boss: see [`datagram_server`], and then [`bind_udp`].
//!
//! [`mod@run`] is a server's `main`. It lends the set-up its [`groups`], and can [`restart`] the process.
//! [`client`] makes outgoing connections, and [`pool`] keeps them.

mod acceptor;
mod bind_tcp;
mod bind_udp;
#[cfg(unix)]
mod bind_unix;
mod builder;
mod client;
mod connection;
mod datagram_server;
mod distributor;
mod groups;
mod latches;
mod pool;
mod restart;
mod run;
#[cfg(unix)]
mod run_unix;
mod server;
mod state;
mod transport;
mod upgrade;

pub use builder::ServerBootstrap;
pub use client::Bootstrap;
pub use groups::{Groups, ReadinessFlag};
#[cfg(feature = "prometheus")]
pub(crate) use pool::PoolCounters;
pub use pool::{Lease, Pool, PoolBuilder, PoolMetrics, Reusable};
pub(crate) use restart::MoveNotice;
pub use run::{Runner, run};
pub use server::Server;
pub use state::ServerMetrics;
#[cfg(all(feature = "hyper", feature = "websocket"))]
pub(crate) use upgrade::spawn_upgraded;
#[cfg(feature = "quinn")]
pub(crate) use {
    datagram_server::{HandlerClone, ServerSocket},
    latches::{SetOnDrop, until},
    restart::taking_over,
    state::{Permit, log_failure},
};
