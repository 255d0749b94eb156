//! The simulation itself, and the rest of the library under its faults.

#[path = "../support/mod.rs"]
mod support;

mod determinism;
mod endings;
mod failures;
mod fixtures;
mod hosts;
mod network;
mod seeded;
mod steps;
#[cfg(feature = "websocket")]
mod websocket;
