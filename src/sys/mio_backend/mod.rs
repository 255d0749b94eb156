//! The back end that asks mio for readiness, and then makes a system call.
//!
//! [`selector`] waits for events, with [`alarm`] for timeouts under a millisecond. [`source`] has the rule by which
//! an operation is tried or waits, [`kinds`] says how the sockets differ, and [`syscall`] makes the calls.

mod alarm;
mod kinds;
mod selector;
mod source;
pub(super) mod syscall;

pub(crate) use kinds::{SocketKind, StreamKind};
pub(crate) use selector::{EDGE_TRIGGERED, MioHandle, MioSelector, Wait};
pub(crate) use source::{MioContext, MioSource};
