//! The task that runs a pipeline, and the three kinds of transport that it runs over.

pub(super) mod datagrams;
mod dispatch;
mod io;
pub(super) mod messages;
pub(super) mod moving;
pub(super) mod run;
pub(super) mod transport;
