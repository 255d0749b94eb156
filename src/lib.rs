//! An async runtime with the threading model of Netty.
//!
//! An [`EventLoopGroup`] holds [`EventLoop`]s, and each loop is one thread with its own selector,
//! tasks and timers. A task or a channel stays on one loop for life, so a handler need not be
//! `Send`. A [`ServerBootstrap`] accepts on a boss group and deals the connections to a worker group.
//!
//! ```
//! use futures::{AsyncReadExt, AsyncWriteExt};
//! use loopgroup::net::TcpChannel;
//!
//! fn main() -> std::io::Result<()> {
//!     loopgroup::run(async |groups| {
//!         let greet = async |mut channel: TcpChannel| channel.write_all(b"hello").await;
//!         let server = groups.server().child_handler(greet).bind("127.0.0.1:0").await?;
//!
//!         let mut client = TcpChannel::connect(server.local_addr()).await?;
//!         let mut greeting = String::new();
//!         client.read_to_string(&mut greeting).await?;
//!         assert_eq!(greeting, "hello");
//!
//!         groups.workers().shutdown_gracefully(); // Without this, it serves until Ctrl-C or SIGTERM.
//!         Ok(())
//!     })
//! }
//! ```
//!
//! # Where to look
//!
//! | For | See |
//! | --- | --- |
//! | Running futures | [`run`], [`block_on`], [`task`], [`time`] |
//! | Setting up loops | [`GroupBuilder`], [`Backend`], [`chooser`], [`LoopLocal`], [`ThreadPerChannelGroup`] |
//! | How a loop shares its time | [Fairness](EventLoop#fairness) |
//! | Servers, clients and sockets | [`ServerBootstrap`], [`Bootstrap`], [`Pool`], [`net`] |
//! | Protocols | [`pipeline`], [`codec`] |
//! | Stopping | [`signal`], [`EventLoopGroup::shutdown_gracefully`], [`until_shutdown`] |
//! | Seeing what goes on | [`Metrics`], [`Stall`], [`EventLoopGroup::dump`] |
//! | Testing | [`pipeline::TestChannel`], [`time::pause`], and `sim` with the feature of that name |
//! | The Cargo features: hyper, rustls, quinn, Prometheus, and tokio's traits and runtime | [`interop`] |
//!
//! The `docs` folder of the source has a guide, and pages for those who come from Netty or tokio.

#![cfg_attr(docsrs, feature(doc_cfg))]

// These two come first, for their macros.
#[macro_use]
mod panic;
#[macro_use]
pub mod task;

mod bootstrap;
pub mod codec;
mod drain;
mod event_loop;
mod group;
pub mod interop;
mod io_error;
pub mod net;
pub mod pipeline;
pub mod signal;
#[cfg(feature = "sim")]
pub mod sim;
mod sync;
mod sys;
mod table;
pub mod time;
#[cfg(feature = "websocket")]
pub mod websocket;

pub use bootstrap::{
    Bootstrap, Groups, Lease, Pool, PoolBuilder, PoolMetrics, ReadinessFlag, Reusable, Runner,
    Server, ServerBootstrap, ServerMetrics, run,
};
pub use drain::{LoopReport, Shutdown, ShutdownReport};
pub use event_loop::{EventLoop, Metrics, SpawnError, State};
pub use group::{
    EventLoopGroup, GroupBuilder, LoopLocal, LoopThread, Reservation, Stall, TaskDump,
    ThreadPerChannelGroup, WorkerGroup, chooser,
};
pub use sys::Backend;
pub use task::entry::{block_on, shutting_down, until_shutdown};
