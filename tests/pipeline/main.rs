//! The pipeline, through its public API.

#![cfg(unix)]

#[path = "../support/mod.rs"]
mod support;

mod fixtures;
mod metered;
mod spy;

mod backpressure;
mod closing;
mod deadlines;
mod ending;
mod errors;
mod examples;
mod fairness;
mod flushing;
mod framed;
mod handles;
mod idle;
mod input;
mod logging;
mod properties;
mod sets;
mod shutdown;
mod stages;
mod switching;
mod test_channel;
