//! One thread's turn, and everything that the turn is made of.
//!
//! A loop's state has two owners. [`handle::Shared`] is what any thread may touch, and [`Local`] is
//! what only the loop's thread touches. A loop is given a [`LoopConfig`] and a [`LoopObserver`], and
//! knows nothing else of the world.
//!
//! | To learn | Read, in this order |
//! | --- | --- |
//! | What a turn is | `driver`, `local`, `handle`, `inbox`, `timers` |
//! | How a task is polled, made to yield and cancelled | `task`, `budget`, `cancel` |
//! | What a loop does at a shutdown | `notices`, `role`, `teardown` |
//! | What other threads can see of it | `counters`, `metrics`, `task_list` |
//! | How it shares its thread with tokio | `run`, `in_tokio`, `tokio_runtime`, `sleeper` |

pub(crate) mod budget;
mod busy_mark;
pub(crate) mod cancel;
pub(crate) mod clock;
mod config;
mod counters;
pub(crate) mod directory;
mod driver;
mod error;
mod handle;
mod id;
#[cfg(feature = "tokio-runtime")]
mod in_tokio;
mod inbox;
mod latch;
pub(crate) mod local;
mod metrics;
mod notices;
mod role;
mod run;
mod sleeper;
pub(crate) mod task;
mod task_info;
mod task_list;
mod teardown;
mod timers;
mod tokio_runtime;

pub(crate) use cancel::{Runnable, TaskMeta};
pub(crate) use config::LoopConfig;
pub(crate) use counters::{CLOSE_REASONS, Counter, Counters, TaskCounts};
pub(crate) use driver::Driver;
pub use error::SpawnError;
pub(crate) use handle::LoopObserver;
pub use handle::{EventLoop, State};
pub(crate) use id::LoopId;
pub(crate) use latch::{Latch, LatchWait};
pub(crate) use local::{EventSource, Local};
pub use metrics::Metrics;
pub(crate) use notices::{Batches, Notices};
pub(crate) use role::{Cut, Role, TaskTag};
pub(crate) use run::run_until;
pub(crate) use task::TaskRecord;
pub use task_info::TaskInfo;
pub(crate) use task_list::TaskConnection;
pub(crate) use timers::TimerKey;
pub(crate) use tokio_runtime::TokioContext;
