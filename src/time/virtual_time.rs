//! Pausing and advancing a loop's clock.

use std::future::poll_fn;
use std::pin::Pin;
use std::time::Duration;

use crate::event_loop::local;

/// Stops the current loop's clock, for a test.
///
/// From now on it moves only by [`advance`], and by jumping to the next timer whenever all the
/// loop's tasks wait. It does not jump while a [blocking job](crate::task::spawn_blocking) runs,
/// but it cannot know that a task waits for a socket or for another loop. Other loops keep their
/// own time. A timer that is due 10,000 years or more after the loop's start, as one of
/// `Duration::MAX` is, means "never" and is not jumped to.
///
/// ```
/// use loopgroup::time;
/// use std::time::Duration;
///
/// loopgroup::block_on(async {
///     time::pause();
///     let start = time::now();
///     time::sleep(Duration::from_secs(3600)).await; // returns at once
///     assert_eq!(time::now() - start, Duration::from_secs(3600));
/// });
/// ```
///
/// # Panics
///
/// Panics if the calling thread runs no loop.
#[track_caller]
pub fn pause() {
    let local = local::require("`time::pause`");
    local.clock.pause();
    local.sleeper.rouse();
}

/// Lets a [`pause`]d clock run on from the time that it shows.
///
/// # Panics
///
/// Panics if the calling thread runs no loop.
#[track_caller]
pub fn resume() {
    let local = local::require("`time::resume`");
    local.clock.resume();
    local.sleeper.rouse();
}

/// Moves the current loop's [`pause`]d clock ahead in one step, and returns once the tasks whose
/// timers came due have been polled.
///
/// # Panics
///
/// Panics if the calling thread runs no loop, or if its clock is not paused.
pub async fn advance(duration: Duration) {
    // Of all the timers that come due, this one fires last.
    let mut last = super::sleep(duration);
    poll_fn(|cx| {
        let waiting = Pin::new(&mut last).poll(cx);
        let local = local::require("`time::advance`");
        assert!(
            local.clock.is_paused(),
            "`time::advance` needs a paused clock: call `time::pause` first"
        );
        local
            .clock
            .jump_to(last.deadline().max(local.clock.turn_start()));
        waiting
    })
    .await;
}
