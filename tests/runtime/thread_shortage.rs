//! Blocking jobs and shutdowns while the system will start no thread.

use std::sync::mpsc;
use std::time::Duration;
use std::{fs, thread};

use futures::channel::oneshot;
use loopgroup::net::TcpChannel;
use loopgroup::task::spawn_blocking;
use loopgroup::{EventLoopGroup, ServerBootstrap, shutting_down, time};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::fixtures::*;
use crate::support::{PATIENCE, eventually, isolated, run};

/// So large that a limit on the address space can refuse a stack and leave the heap room.
const STACK: u64 = 512 << 20;

/// Gives `test` a group whose only loop has its thread already.
fn with_large_stacks(test: impl FnOnce(EventLoopGroup)) {
    isolated(&[("RUST_MIN_STACK", &STACK.to_string())], || {
        let group = group(1);
        settle(&group.next());
        test(group);
    });
}

/// No thread can start until the result is dropped. A limit on processes would not bind root.
fn shortage() -> impl Sized {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let mut words = status.split_whitespace();
    words.find(|word| *word == "VmSize:");
    let kibibytes: u64 = words.next().unwrap().parse().unwrap();
    let before = getrlimit(Resource::As);
    let current = Some(kibibytes * 1024 + STACK / 2);
    setrlimit(Resource::As, Rlimit { current, ..before }).unwrap();
    assert!(thread::Builder::new().spawn(|| {}).is_err());
    on_drop(move || setrlimit(Resource::As, before).unwrap())
}

/// Ends 300 ms into the shutdown.
async fn finish_slowly() {
    shutting_down().await;
    time::sleep(ms(300)).await;
}

#[test]
fn a_job_does_not_hold_up_its_loop_and_runs_once_threads_can_be_had() {
    with_large_stacks(|group| {
        let shortage = shortage();
        let [job] = run(group.submit(|| [spawn_blocking(|| 7)])).unwrap();
        run(group.spawn(time::sleep(ms(50)))).unwrap();
        assert!(!job.is_finished());
        drop(shortage);
        assert_eq!(run(job).unwrap(), 7);
    });
}

#[test]
fn jobs_run_side_by_side_again_afterwards() {
    with_large_stacks(|group| {
        let shortage = shortage();
        let jobs = run(group.submit(|| [(); 3].map(|()| spawn_blocking(|| {})))).unwrap();
        drop(shortage);
        assert_jobs_run_at_once(8);
        run(futures::future::try_join_all(jobs)).unwrap();
    });
}

#[test]
fn jobs_that_have_waited_for_threads_run_side_by_side() {
    with_large_stacks(|group| {
        let shortage = shortage();
        let (_releases, begun) = run(group.submit(|| held_jobs(4))).unwrap();
        drop(shortage);
        for _ in 0..4 {
            assert!(begun.recv_timeout(PATIENCE).is_ok());
        }
    });
}

#[test]
fn a_job_waits_for_a_thread_that_exists() {
    with_large_stacks(|group| {
        let (releases, begun) = run(group.submit(|| held_jobs(1))).unwrap();
        begun.recv_timeout(PATIENCE).unwrap();
        let _shortage = shortage();
        let [job] = run(group.submit(|| [spawn_blocking(|| 7)])).unwrap();
        drop(releases);
        assert_eq!(run(job).unwrap(), 7);
    });
}

#[test]
fn a_graceful_shutdown_still_waits_for_its_tasks() {
    with_large_stacks(|group| {
        let _shortage = shortage();
        let task = group.spawn(finish_slowly());
        let report = run(group.shutdown_gracefully());
        assert!(report.is_clean(), "{report}");
        run(task).unwrap();
    });
}

#[test]
fn a_graceful_shutdown_still_cuts_at_its_timeout() {
    with_large_stacks(|group| {
        let _shortage = shortage();
        let endless = group.spawn(hold(()));
        let report = run(group.shutdown_within(ms(300)));
        assert!(
            report.elapsed() >= ms(300) && !report.is_clean(),
            "{report}"
        );
        assert!(run(endless).unwrap_err().is_cancelled());
    });
}

#[test]
fn a_shutdown_neither_blocks_its_caller_nor_needs_to_be_awaited() {
    with_large_stacks(|group| {
        let _shortage = shortage();
        let (give, given) = oneshot::channel();
        let task = group.spawn(given);
        group.shutdown_within(Duration::MAX);
        give.send(7).expect("the task is still waiting");
        assert_eq!(run(task).unwrap(), Ok(7));
        run(group.terminated()).unwrap();
    });
}

#[test]
fn a_servers_drain_still_waits_for_its_handlers() {
    with_large_stacks(|group| {
        let (finish, finished) = mpsc::channel();
        let handler = async move |_: TcpChannel| {
            finish_slowly().await;
            finish.send(()).map_err(std::io::Error::other)
        };
        let bootstrap = ServerBootstrap::new(&group, &group).child_handler(handler);
        let server = run(bootstrap.bind("127.0.0.1:0")).unwrap();
        let _client = std::net::TcpStream::connect(server.local_addr()).unwrap();
        eventually("it is served", || server.metrics().open == 1);
        let _shortage = shortage();
        let report = run(server.shutdown_gracefully());
        assert!(report.is_clean(), "{report}");
        assert!(finished.try_recv().is_ok());
    });
}
