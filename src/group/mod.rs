//! Many loops: how they are built, chosen, watched and shut down together.
//!
//! `builder` makes a group, and `event_loop_group` and `per_channel` are its two kinds. Both are handles to
//! the state in `loops`, whose threads `thread` starts and ends. `chooser` and `least_busy` pick a loop for
//! new work. `dump` and `watchdog` show what the loops are doing.

mod builder;
pub mod chooser;
mod dump;
mod event_loop_group;
mod least_busy;
mod loop_local;
mod loops;
mod offload;
mod per_channel;
mod thread;
mod watchdog;
mod worker_group;

pub use builder::GroupBuilder;
pub use dump::TaskDump;
pub use event_loop_group::EventLoopGroup;
pub use loop_local::LoopLocal;
pub(crate) use loops::Loops;
pub use loops::Reservation;
pub(crate) use offload::OffloadTarget;
pub use per_channel::ThreadPerChannelGroup;
pub use thread::LoopThread;
pub use watchdog::Stall;
pub(crate) use worker_group::AnyGroup;
pub use worker_group::WorkerGroup;
