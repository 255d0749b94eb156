//! The task that runs a pipeline, and the three kinds of transport that it runs over.
//!
//! Start at `run`, the task's loop. It has `dispatch` call the handlers, while `io` writes and watches the deadlines.
//! `transport` says what they ask of a transport, and how a stream of bytes does it. `messages` and `datagrams` are the
//! other two kinds, and `moving` takes a connection to the next process at a restart.

pub(super) mod datagrams;
mod dispatch;
mod io;
pub(super) mod messages;
pub(super) mod moving;
pub(super) mod run;
pub(super) mod transport;
