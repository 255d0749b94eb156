//! Graceful shutdown, for a group and a server alike.
//!
//! [`machine`] decides what happens when, and does nothing itself. A [`Drain`] holds one machine
//! and the count of work that is still to come. [`supervisor`] feeds the machine with readings of a
//! [`Workload`], and carries out its answers.

mod machine;
mod report;
mod shared;
mod supervisor;

pub(crate) use machine::DrainTimes;
pub use report::{LoopReport, ShutdownReport};
pub(crate) use shared::{CleanUp, Drain, MayBring, PendingWork, report_failure};
pub use supervisor::Shutdown;
pub(crate) use supervisor::{Workload, begin_waiting, set_timeout, shut_down};
