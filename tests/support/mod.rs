//! What the test suites share.

// Each suite is a crate of its own, and uses only some of this.
#![allow(dead_code, unreachable_pub, unused_imports)]

mod example;
mod log;
mod process;
mod values;

use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use loopgroup::time::timeout_at;

pub use example::{Example, Restarted};
pub use log::{on_log, text_of};
pub use process::{
    descriptors, hoard_descriptors, isolated, resident_bytes, set_descriptor_limit, thread_names,
};
pub use values::{ms, on_drop, pattern, secs};

/// Long enough that reaching it means a hang, even on a loaded machine under a sanitizer.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// For a timeout of the library's that a test must not reach. One within [`PATIENCE`] would end a
/// hang, and the test could go on to pass.
pub const NEVER: Duration = Duration::from_secs(3600);

/// `block_on`, but a hang fails the test. Not for a paused clock, which would jump to the limit.
#[track_caller]
pub fn run<T>(future: impl Future<Output = T>) -> T {
    run_within(PATIENCE, future)
}

/// [`run`] with another limit.
#[track_caller]
pub fn run_within<T>(limit: Duration, future: impl Future<Output = T>) -> T {
    let deadline = Instant::now() + limit;
    let mut future = pin!(future);
    // `timeout_at` polls its future once more when the time is up, which would make up for a lost
    // wake-up.
    let until_deadline = poll_fn(|cx| {
        if Instant::now() < deadline {
            future.as_mut().poll(cx)
        } else {
            Poll::Pending
        }
    });
    loopgroup::block_on(timeout_at(deadline, until_deadline)).expect("the test hangs")
}

/// Runs a future under a paused clock.
pub fn paused<T>(future: impl Future<Output = T>) -> T {
    loopgroup::block_on(async {
        loopgroup::time::pause();
        future.await
    })
}

/// What the back ends under test take for each stream, beyond what mio does.
pub fn backend_bytes() -> usize {
    // A word in the socket and one in its link, each of which can cost its allocation 16 bytes.
    let for_simulation = if cfg!(feature = "sim") { 32 } else { 0 };
    match run(async { loopgroup::EventLoop::current().unwrap().backend() }) {
        loopgroup::Backend::IoUring => for_simulation + 24,
        _ => for_simulation,
    }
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

/// The seeds of a test under faults: 100, or as many as `LOOPGROUP_TEST_SEEDS` says.
pub fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("LOOPGROUP_TEST_SEEDS").map_or(100, |count| count.parse().unwrap())
}

/// A property test's settings, with the same cases on every run.
pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

/// [`eventually`], for a task.
pub async fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        loopgroup::time::sleep(Duration::from_millis(1)).await;
    }
}

/// A group whose shutdown ends only when its tasks do.
pub fn patient_group(size: usize) -> loopgroup::EventLoopGroup {
    let builder = loopgroup::EventLoopGroup::builder().size(size);
    builder.shutdown_timeout(NEVER).build().unwrap()
}

/// Keeps a loop from running until the result is dropped.
#[track_caller]
pub fn block(event_loop: &loopgroup::EventLoop) -> std::sync::mpsc::Sender<()> {
    let ((enter, entered), (release, released)) =
        (std::sync::mpsc::channel(), std::sync::mpsc::channel());
    event_loop.submit(move || (enter.send(()), released.recv()));
    entered.recv_timeout(PATIENCE).unwrap();
    release
}
