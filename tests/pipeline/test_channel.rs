//! The test channel itself.

use std::thread;

use futures::AsyncWriteExt;
use loopgroup::{task, time};

use crate::fixtures::*;

#[test]
fn the_handler_runs_on_the_tests_thread_and_time_moves_only_when_told() {
    let test = thread::current().id();
    let (mut channel, log) = start(async move |_stream, log| {
        assert_eq!(thread::current().id(), test);
        let began = time::now();
        for _ in 0..3 {
            time::sleep(secs(3600)).await;
            log.push((time::now() - began).as_secs().to_string());
        }
        Ok(())
    });
    assert!(channel.result().is_none());
    channel.advance(secs(3599));
    assert!(log.take().is_empty());
    channel.advance(secs(10_000));
    assert_eq!(log.take(), ["3600", "7200", "10800"]);
    assert_ended_well(&mut channel);
}

#[test]
fn a_blocking_job_is_waited_for() {
    let (mut channel, _) = start(async |mut stream, _| {
        stream
            .write_all(task::spawn_blocking(|| b"done").await?)
            .await
    });
    assert_eq!(channel.take(), "done");
}

#[test]
#[should_panic = "seems never to wait"]
fn a_handler_that_never_waits_fails_the_test() {
    start(async |_, _| {
        loop {
            task::yield_now().await;
        }
    });
}
