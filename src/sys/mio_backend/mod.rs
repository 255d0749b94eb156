//! The back end that asks mio for readiness, and then makes a system call.

mod alarm;
mod selector;
mod sockets;
mod source;
pub(super) mod syscall;

pub(crate) use selector::{EDGE_TRIGGERED, MioHandle, MioSelector, Wait};
pub(crate) use sockets::{MioSocket, MioStream};
pub(crate) use source::{MioContext, MioSource};
