//! The stages: the traits that users implement, the context that they are given, and the chain.

pub(super) mod chain;
#[cfg(doctest)]
mod compile_fail;
pub(super) mod context;
pub(super) mod dynamic;
pub(super) mod handler;
pub(super) mod logging;
pub(super) mod outbound;
