//! The simulation itself, and the rest of the library under its faults.

#[path = "../support/mod.rs"]
mod support;

#[cfg(target_os = "linux")]
mod descriptors;
mod determinism;
mod endings;
mod failures;
mod fixtures;
mod hosts;
mod network;
mod ports;
mod seeded;
mod steps;
#[cfg(feature = "websocket")]
mod websocket;
