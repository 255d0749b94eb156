//! Many loops: how they are built, chosen, watched and shut down together.

mod builder;
mod channel_group;
pub mod chooser;
mod dump;
mod event_loop_group;
mod lifecycle;
mod per_channel;
mod report;
pub(crate) mod supervisor;
mod watchdog;

pub use builder::GroupBuilder;
pub(crate) use channel_group::AnyGroup;
pub use channel_group::{ChannelGroup, Reservation};
pub use dump::TaskDump;
pub use event_loop_group::EventLoopGroup;
pub(crate) use lifecycle::{Feeder, Lifecycle};
pub use per_channel::ThreadPerChannelGroup;
pub use report::{LoopReport, ShutdownReport};
pub use supervisor::Shutdown;
pub use watchdog::Stall;
