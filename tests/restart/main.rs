//! Restarts, between real processes. Each test starts this binary again, as the [`server`].

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod connections;
mod failures;
mod listeners;
mod server;
mod service;
