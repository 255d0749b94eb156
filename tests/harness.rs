//! The helpers in `support` must fail a test that hangs.

#![cfg(unix)]

mod support;

use std::future::poll_fn;
use std::task::Poll;
use std::time::Duration;

#[test]
#[should_panic(expected = "the test hangs")]
fn a_future_that_never_wakes_its_task_fails_though_it_is_ready() {
    let mut polled = false;
    let forgetful = poll_fn(|_| {
        if std::mem::replace(&mut polled, true) {
            Poll::Ready(())
        } else {
            Poll::Pending
        }
    });
    support::run_within(Duration::from_millis(100), forgetful);
}
