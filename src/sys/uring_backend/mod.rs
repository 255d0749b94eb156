//! The back end that batches small transfers through io_uring.
//!
//! A system call for each message is most of what a runtime can save, and only where messages are
//! small. So every socket is registered with mio as usual, and the ring takes over two things:
//!
//! - **Small writes** are copied to a buffer, and the loop sends those of all its streams in one call.
//! - **A TCP stream whose reads are small** gets a multishot receive. The loop copies what that
//!   delivers to the stream's buffer. Large input, or a backlog, hands the stream back to mio.
//!
//! The ring is entered only by the loop's thread, under the lock of the [`streams`] table, and never
//! to wait. So no operation is in flight on a stream's memory while anybody else can reach it. To
//! wait, the loop sleeps in mio, which watches an eventfd that the ring signals.

mod operations;
mod orphans;
mod ring;
mod selector;
mod streams;

pub(crate) use operations::UringStream;
pub(crate) use selector::{UringHandle, UringSelector};
