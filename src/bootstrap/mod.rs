//! Setting up servers and clients.
//!
//! A connection's path through a server: [`acceptor`] takes it off the listener on a boss loop and
//! sends the bare socket to a worker, where [`connection`] registers it and runs its handler. UDP and
//! QUIC have no boss, and start at [`datagram_server`].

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
mod handing_on;
mod leaving;
mod pool;
mod restart;
#[cfg(unix)]
mod restart_on;
mod run;
mod server;
mod state;
mod transport;

pub use builder::ServerBootstrap;
pub use client::Bootstrap;
#[cfg(all(feature = "hyper", feature = "websocket"))]
pub(crate) use handing_on::hand_on;
pub use leaving::ReadinessFlag;
#[cfg(feature = "prometheus")]
pub(crate) use pool::PoolCounters;
pub use pool::{Lease, Pool, PoolBuilder, PoolMetrics, Reusable};
pub(crate) use restart::MoveNotice;
pub use run::{Groups, Runner, run};
pub use server::Server;
pub use state::ServerMetrics;
#[cfg(feature = "quinn")]
pub(crate) use {
    datagram_server::{HandlerClone, ServerSocket},
    handing_on::log_failure,
    restart::taking_over,
    state::Permit,
};
