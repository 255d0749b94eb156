//! An async runtime with the threading model of Netty.

#![cfg_attr(docsrs, feature(doc_cfg))]

mod bootstrap;
pub mod codec;
mod event_loop;
mod group;
pub mod interop;
pub mod net;
pub mod pipeline;
pub mod signal;
pub mod task;
pub mod time;

pub use bootstrap::{Bootstrap, Server, ServerBootstrap, ServerMetrics};
pub use event_loop::{EventLoop, LoopThread, Metrics, SpawnError, State};
pub use group::{
    ChannelGroup, EventLoopGroup, GroupBuilder, LoopReport, Reservation, Shutdown, ShutdownReport,
    Stall, TaskDump, ThreadPerChannelGroup, chooser,
};
pub use task::entry::{block_on, shutting_down};
