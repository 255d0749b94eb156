//! The pipeline, through its public API.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

mod fixtures;
mod metered;
mod spy;

mod aborting;
mod backpressure;
mod batching;
mod byte_limits;
mod closing;
mod confirming;
mod datagrams;
mod deadlines;
mod dynamic;
mod ending;
mod errors;
mod events;
mod examples;
mod fairness;
mod files;
mod flushing;
mod framed;
mod handles;
mod idle;
mod input;
mod logging;
mod max_age;
mod messages;
mod pausing;
mod properties;
mod sets;
mod shutdown;
mod stacked;
mod stages;
mod switching;
mod test_channel;
mod unfinished;
