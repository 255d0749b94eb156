//! Testing a connection's handler with no socket, no thread and no waiting.
//!
//! `stream` is the handler's end of a connection in memory. `channel` is the test's end, and runs the loop.

pub(super) mod channel;
pub(super) mod stream;
