//! Calls to the operating system. Nothing here knows of loops or tasks.

pub(crate) mod lookup;
pub(crate) mod signal;
