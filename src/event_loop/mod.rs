//! One thread's turn, and everything that the turn is made of.
//!
//! A loop's state has two owners. [`handle::Shared`] is what any thread may touch, and
//! [`Local`] is what only the loop's thread touches. Start reading at [`turn`].

mod alarm;
pub(crate) mod budget;
pub(crate) mod clock;
mod counters;
mod cpu;
mod directory;
mod error;
mod family;
mod handle;
mod inbox;
pub(crate) mod io_error;
mod latch;
pub(crate) mod local;
mod metrics;
pub(crate) mod panic;
mod probe;
mod readiness;
pub(crate) mod runnable;
mod selector;
mod sources;
mod standalone;
pub(crate) mod sync;
mod task_info;
mod teardown;
mod thread;
mod ticket;
mod timers;
mod turn;

pub(crate) use cpu::CpuMask;
pub(crate) use directory::LoopId;
pub use error::SpawnError;
pub(crate) use family::{Config, Family};
pub use handle::{EventLoop, State};
pub(crate) use latch::{Latch, LatchWait};
pub(crate) use local::Local;
pub use metrics::Metrics;
pub(crate) use readiness::{Readiness, Ready, Snapshot};
pub(crate) use runnable::{Runnable, TaskMeta};
pub(crate) use selector::EDGE_TRIGGERED;
pub use task_info::TaskInfo;
pub use thread::LoopThread;
pub(crate) use ticket::Ticket;
pub(crate) use timers::TimerKey;
pub(crate) use turn::Driver;
