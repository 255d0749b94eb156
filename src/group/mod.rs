//! Many loops: how they are built, chosen, watched and shut down together.

mod builder;
pub mod chooser;
mod dump;
mod event_loop_group;
mod lifecycle;
mod per_channel;
mod report;
mod reservation;
mod shutdown;
pub(crate) mod supervisor;
mod watchdog;
mod worker_group;

pub use builder::GroupBuilder;
pub use dump::TaskDump;
pub use event_loop_group::EventLoopGroup;
pub(crate) use lifecycle::{Feeder, Lifecycle};
pub use per_channel::ThreadPerChannelGroup;
pub use report::{LoopReport, ShutdownReport};
pub use reservation::Reservation;
pub use shutdown::Shutdown;
pub use watchdog::Stall;
pub(crate) use worker_group::AnyGroup;
pub use worker_group::WorkerGroup;
