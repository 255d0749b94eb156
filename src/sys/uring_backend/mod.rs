//! The back end that batches small transfers through io_uring.
//!
//! A system call for each message is most of what a runtime can save, and only where messages are
//! small. So every socket is registered with mio as usual, and the ring takes over two things for TCP:
//!
//! - **Small writes** are copied to a buffer, and the loop sends those of all its streams in one call.
//! - **A stream whose reads are small** gets a multishot receive. The loop copies what that
//!   delivers to the stream's buffer. Large input, or a backlog, hands the stream back to mio.
//!
//! Only the loop's thread enters the ring. It sends under the lock of the [`streams`] table, so no
//! operation is in flight on a stream's memory while anybody else can reach it.
//!
//! While there are receives the loop sleeps in the ring, which watches mio's descriptor. The other
//! way round would need an eventfd, which some kernels signal only milliseconds later.
//!
//! Read [`entry`] for one stream's buffers, and [`operations`] for the reads and writes that use them. Then
//! [`streams`] gathers the requests of all streams, and [`selector`] passes them to the [`ring`] once a turn.

mod entry;
mod operations;
mod ring;
mod selector;
mod streams;

pub(crate) use operations::UringStream;
pub(crate) use selector::{UringHandle, UringSelector};
