//! Loops, tasks, time and groups, through the public API.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod block_on;
mod blocking;
mod builder;
mod choosers;
mod dump;
mod examples;
mod fixtures;
mod metrics;
mod panics;
mod random_lives;
mod report;
mod scheduling;
mod shutdown;
mod tasks;
mod teardown;
mod threads;
mod timers;
mod turn;
mod virtual_time;
mod watchdog;
