//! Jobs on threads outside the loops.

use std::sync::mpsc;
use std::time::Duration;

use futures::channel::oneshot;
use loopgroup::task::spawn_blocking;
use loopgroup::{EventLoop, EventLoopGroup, time};

use crate::fixtures::*;
use crate::support::{PATIENCE, isolated, run};

#[test]
fn the_loop_goes_on_during_a_job_and_gets_its_result() {
    run(async {
        let (give, given) = mpsc::channel();
        let job = spawn_blocking(move || (given.recv(), EventLoop::current()));
        time::sleep(ms(1)).await;
        give.send(7).unwrap();
        assert_eq!(job.await.unwrap(), (Ok(7), None));
    });
}

#[test]
fn a_jobs_panic_is_a_join_error() {
    let error = run(async { spawn_blocking(|| panic!("oops")).await }).unwrap_err();
    assert!(error.is_panic());
    assert_says(error, "oops");
}

#[test]
fn an_aborted_job_runs_to_its_end_and_its_result_is_dropped() {
    run(async {
        let (release, released) = mpsc::channel::<()>();
        let ((begin, begun), (result, dropped)) = (oneshot::channel(), oneshot::channel::<()>());
        let job = spawn_blocking(move || (begin.send(()), released.recv(), result));
        begun.await.unwrap();
        job.abort();
        assert!(job.await.unwrap_err().is_cancelled());
        release.send(()).unwrap();
        dropped.await.unwrap_err();
    });
}

#[test]
fn a_graceful_shutdown_waits_for_a_detached_job() {
    let (group, journal) = (group(1), Journal::new());
    let done = journal.noting("done");
    let job = || {
        std::thread::sleep(ms(30));
        done();
    };
    group.execute(|| drop(spawn_blocking(job))).unwrap();
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(journal.entries(), ["done"]);
}

#[test]
fn a_long_job_does_not_hold_up_a_short_timeout_and_is_reported() {
    let group = group(1);
    let (release, released) = mpsc::channel::<()>();
    let (job, line) = (move || released.recv_timeout(PATIENCE), line!());
    run(group.submit(|| drop(spawn_blocking(job)))).unwrap();
    settle(&group.next());
    let report = run(group.shutdown_within(ms(100)));
    release.send(()).expect("the job is still running");
    assert!((ms(100)..Duration::from_secs(10)).contains(&report.elapsed()));
    let place = format!("{}:{}", file!(), line + 1);
    assert_says(report, &format!("\"blocking job\" spawned at {place}"));
}

#[test]
fn a_job_begins_before_its_caller_waits() {
    run(async {
        let (begin, begun) = mpsc::channel();
        let job = spawn_blocking(move || begin.send(()));
        // This holds the loop, so the job's task cannot have been polled.
        begun.recv_timeout(PATIENCE).unwrap();
        job.await.unwrap().unwrap();
    });
}

#[test]
fn a_refused_job_is_dropped_and_never_runs() {
    let group = EventLoopGroup::builder()
        .size(1)
        .max_pending_tasks(1)
        .build()
        .unwrap();
    let refusal = group.spawn(async {
        loopgroup::task::spawn_local(async {});
        let (ran, heard) = mpsc::channel();
        let job = spawn_blocking(move || ran.send(()));
        assert_eq!(heard.try_recv(), Err(mpsc::TryRecvError::Disconnected));
        job.await.unwrap_err()
    });
    assert_says(run(refusal).unwrap(), "full");
}

#[test]
fn the_variable_limits_the_jobs_that_run_at_once() {
    isolated(&[("BLOCKING_MAX_THREADS", "2")], || {
        run(async {
            let (releases, begun) = held_jobs(3);
            let first = begun.recv_timeout(PATIENCE).unwrap();
            begun.recv_timeout(PATIENCE).unwrap();
            assert!(begun.recv_timeout(ms(100)).is_err());
            releases[first].send(()).unwrap();
            begun.recv_timeout(PATIENCE).unwrap();
        });
    });
}

#[test]
fn an_empty_variable_is_as_good_as_none() {
    isolated(&[("BLOCKING_MAX_THREADS", "")], || {
        assert_jobs_run_at_once(20);
    });
}
