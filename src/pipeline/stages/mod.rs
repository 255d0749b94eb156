//! The stages: the traits that users implement, the context that they are given, and the chain.
//!
//! Read `handler`, `outbound` and `context` first, which are what users see, and then `chain`, which nests the stages
//! in one type. `dynamic` and `logging` have the stages that this crate provides.

pub(super) mod chain;
#[cfg(doctest)]
mod compile_fail;
pub(super) mod context;
pub(super) mod dynamic;
pub(super) mod handler;
pub(super) mod logging;
pub(super) mod outbound;
