//! Loops, tasks, time and groups, through the public API.

#![cfg(target_os = "linux")]

#[path = "../support/mod.rs"]
mod support;

mod abort_on_drop;
mod big_futures;
mod block_on;
mod blocking;
mod builder;
mod choosers;
mod clean_ups;
mod dead_loops;
mod dump;
mod examples;
mod faulty_log;
mod fixtures;
mod foreign_executors;
mod interval_resets;
mod join_set;
mod loop_locals;
mod metrics;
mod panics;
mod random_lives;
mod refusals;
mod report;
mod run;
mod scheduling;
mod shutdown;
mod task_ids;
mod tasks;
mod teardown;
mod thread_locals;
mod thread_shortage;
mod threads;
mod timers;
#[cfg(all(feature = "tokio-runtime", not(mio_unsupported_force_poll_poll)))]
mod tokio_work;
mod turn;
mod virtual_time;
mod watchdog;
#[cfg(all(feature = "tokio-runtime", not(mio_unsupported_force_poll_poll)))]
mod with_tokio;
