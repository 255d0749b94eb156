//! What the test suites share.

// Each suite is a crate of its own, and uses only some of this.
#![allow(dead_code, unreachable_pub, unused_imports)]

mod example;
mod process;

use std::time::{Duration, Instant};

pub use example::Example;
pub use process::{descriptors, isolated, resident_bytes, set_descriptor_limit, thread_names};

/// Long enough that reaching it means a hang, even on a loaded machine under a sanitizer.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// `block_on`, but a hang fails the test. Not for a paused clock, which would jump to the limit.
#[track_caller]
pub fn run<T>(future: impl Future<Output = T>) -> T {
    loopgroup::block_on(loopgroup::time::timeout(PATIENCE, future)).expect("the test hangs")
}

/// Blocks until a condition holds that no event announces.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(1));
    }
}
