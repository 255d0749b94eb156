//! Another executor inside a task cannot yield to the loop, so the task's budget must not stop it.
//!
//! A mistake here leaves a thread spinning, so the tests are isolated.

use futures::executor::block_on;
use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::UnixChannel;
use loopgroup::shutting_down;

use crate::fixtures::*;
use crate::support::{isolated, run};

/// Many times what one poll of a task may do.
const OPERATIONS: usize = 1000;

/// Gives `blocking` a pair of channels that belong to another loop than the one that it runs on.
fn with_foreign_pair(blocking: fn(UnixChannel, UnixChannel)) {
    isolated(&[], || {
        let (home, group) = (group(1), group(1));
        let (near, far) = run(home.submit(UnixChannel::pair)).unwrap().unwrap();
        run(group.submit(move || blocking(near, far))).unwrap();
    });
}

async fn pass_a_byte(mut from: &UnixChannel, mut to: &UnixChannel) {
    let mut byte = [0];
    from.write_all(b"x").await.unwrap();
    to.read_exact(&mut byte).await.unwrap();
    assert_eq!(&byte, b"x");
}

#[test]
fn a_task_may_block_on_another_loops_channel_again_and_again() {
    with_foreign_pair(|near, far| {
        for _ in 0..OPERATIONS {
            block_on(pass_a_byte(&near, &far));
        }
    });
}

#[test]
fn a_task_may_block_on_a_long_exchange_over_another_loops_channel() {
    with_foreign_pair(|near, far| {
        block_on(async {
            for _ in 0..OPERATIONS {
                pass_a_byte(&near, &far).await;
            }
        });
    });
}

#[test]
fn a_task_may_block_on_the_shutdown_again_and_again() {
    isolated(&[], || {
        let group = group(1);
        let told = group.submit(|| {
            let mut kept = shutting_down();
            for _ in 0..OPERATIONS {
                block_on(&mut kept);
                block_on(shutting_down());
            }
        });
        assert!(run(group.shutdown_gracefully()).is_clean());
        run(told).unwrap();
    });
}

#[test]
fn a_task_may_block_on_refused_spawns_again_and_again() {
    isolated(&[], || {
        let (stopped, group) = (group(1), group(1));
        terminate(&stopped);
        let is_refused = move |_: &usize| block_on(stopped.submit(|| {})).is_err();
        let refusals = group.submit(|| (0..OPERATIONS).filter(is_refused).count());
        assert_eq!(run(refusals).unwrap(), OPERATIONS);
    });
}
