//! The way into a pipeline from other threads: a handle posts to a mailbox, and a set holds handles.

pub(super) mod batch;
pub(super) mod errors;
pub(super) mod handle;
pub(super) mod mailbox;
pub(super) mod set;
