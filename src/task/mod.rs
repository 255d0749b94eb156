//! Tasks: futures that a loop runs to their end.
//!
//! A task stays on one loop for life. Which call starts it depends on what is `Send`:
//!
//! | Call | Runs on | Must be `Send` |
//! | --- | --- | --- |
//! | [`spawn_local`] | the current loop | nothing |
//! | [`spawn_with`](crate::EventLoop::spawn_with) | any loop | the closure and the output |
//! | [`spawn`](crate::EventLoop::spawn) | any loop | the future and the output |
//! | [`spawn_blocking`] | a thread outside the loops | the closure and the output |
//!
//! A panic ends only its own task. It is logged through `tracing`, counted in the
//! [metrics](crate::Metrics::panics), and returned by the task's [`JoinHandle`].
//!
//! A task outlives its handle. To tie tasks to an owner, keep them in a [`JoinSet`] or an
//! [`AbortOnDropHandle`].

// To follow a task, read `spawn`, which starts it, `supervised`, which polls it and catches its panics,
// and `join`, which hands its result over. `scope` counts the tasks of one server.

#[macro_use]
mod spawn;

mod block_on;
mod blocking;
mod builder;
mod id;
mod join;
mod join_error;
mod join_set;
mod loop_bound;
mod scope;
mod shutting_down;
mod spawner;
mod supervised;
mod yield_now;

pub(crate) use block_on::try_block_on;
pub use blocking::spawn_blocking;
pub(crate) use blocking::unblock;
pub use builder::Builder;
pub use id::{Id, id, try_id};
pub use join::{AbortHandle, AbortOnDropHandle, JoinHandle};
pub use join_error::JoinError;
pub use join_set::JoinSet;
pub(crate) use loop_bound::Deferred;
#[cfg(any(
    feature = "hyper",
    feature = "quinn",
    feature = "rustls",
    feature = "websocket"
))]
pub(crate) use scope::last_moment;
pub(crate) use scope::{LAST_MOMENT, Membership, Scope, ScopeTasks};
pub use shutting_down::{ShuttingDown, UntilShutdown};
pub use spawn::spawn_local;
pub(crate) use spawn::{LARGE_FUTURE, NewTask, makes_large};
pub use spawner::LocalSpawner;
pub use yield_now::yield_now;

pub use crate::event_loop::TaskInfo;

/// What the crate's root exports.
pub(crate) mod entry {
    pub use super::block_on::block_on;
    pub use super::shutting_down::{shutting_down, until_shutdown};
}
