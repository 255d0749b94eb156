//! The way into a pipeline from other threads: a handle posts to a mailbox, and a set holds handles.
//!
//! Read `handle` first, then `mailbox` and the pipeline's end of it, `receiver`. A `set` posts a `batch` to many
//! mailboxes. `errors` has what a writer gets from a channel that is full or closed.

pub(super) mod batch;
pub(super) mod errors;
pub(super) mod handle;
pub(super) mod mailbox;
pub(super) mod receiver;
pub(super) mod set;
