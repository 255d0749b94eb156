//! Testing a connection's handler with no socket, no thread and no waiting.

pub(super) mod channel;
pub(super) mod stream;
