//! What fails a run, and what the report says.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::sync::mpsc;

use loopgroup::net::{TcpListener, UdpChannel};
use loopgroup::sim::{Failure, FailureKind, Fault, Simulation};
use loopgroup::{EventLoopGroup, block_on, task, time};

use crate::fixtures::*;
use crate::support::on_drop;

#[track_caller]
fn failure_of(
    kind: FailureKind,
    main: impl AsyncFn() -> io::Result<()> + Copy + Send + Sync + 'static,
) -> Failure {
    let explored = explore(5..9, |sim| {
        add_client(sim, "host", main);
        Ok(sim.run()?)
    });
    let failure = explored.unwrap_err();
    assert_eq!((failure.kind(), failure.seed()), (kind, 5), "{failure}");
    failure
}

#[test]
fn a_panic_fails_the_run_even_where_a_loop_survives_it() {
    let in_task = failure_of(FailureKind::Panic, async || {
        let group = EventLoopGroup::builder().name("worker").build()?;
        _ = group.spawn(async { panic!("oops") }).await;
        Ok(())
    });
    assert_says(
        in_task,
        &["host/worker-0", "oops", "0.01", "LOOPGROUP_SEED=5"],
    );
    let in_main = failure_of(FailureKind::Panic, async || panic!("oops"));
    assert_says(in_main, &["host/main", "oops"]);
    failure_of(FailureKind::Panic, async || {
        _ = task::spawn_blocking(|| panic!()).await;
        Ok(())
    });
}

#[test]
fn an_error_from_main_fails_the_run() {
    let failure = failure_of(FailureKind::Error, async || {
        Err(io::Error::other("no luck"))
    });
    assert_says(failure, &["the main of host", "no luck"]);
}

#[test]
fn the_scripts_own_failures_name_the_seed_and_it_cannot_hide_those_of_a_host() {
    let failure = explore(0..9, |sim| {
        if sim.seed() < 3 {
            Ok(())
        } else {
            Err("odd".into())
        }
    });
    assert_says(failure.unwrap_err(), &["seed 3", "odd"]);
    let failure = explore(0..9, |sim| {
        sim.crash("nobody");
        Ok(())
    });
    assert_says(
        failure.unwrap_err(),
        &["seed 0", "no host named \"nobody\""],
    );
    let hidden = explore(0..1, |sim| {
        sim.add_host("host", || Err::<(), _>("no"));
        _ = sim.run();
        Ok(())
    });
    assert_eq!(hidden.unwrap_err().kind(), FailureKind::Error);
}

#[test]
fn a_deadlock_lists_where_each_task_was_spawned() {
    let failure = failure_of(FailureKind::Deadlock, async || {
        let group = EventLoopGroup::builder().name("worker").build()?;
        Ok(group.spawn(time::sleep(std::time::Duration::MAX)).await?)
    });
    let place = format!("host/worker-0: task spawned at {}:{}", file!(), line!() - 2);
    assert_says(failure, &[&place, "host/block_on", "failed at 0.01"]);
}

#[test]
fn a_program_that_never_ends_meets_the_time_limit_though_it_sleeps_or_spins() {
    failure_of(FailureKind::TimeLimit, async || {
        loop {
            time::sleep(secs(60)).await;
        }
    });
    let mut sim = Simulation::new(1);
    sim.set_time_limit(ms(20));
    add_client(&mut sim, "host", async || {
        loop {
            task::yield_now().await;
        }
    });
    assert_eq!(sim.run().unwrap_err().kind(), FailureKind::TimeLimit);
}

#[test]
fn a_thread_that_really_blocks_is_named_and_is_freed_at_the_end() {
    let (mut sim, journal) = (Simulation::new(1), Journal::default());
    let freed = journal.clone();
    sim.set_blocking_limit(secs(2));
    sim.add_host("host", move || {
        let (_farewell, group) = (freed.on_drop("freed"), EventLoopGroup::new(1).unwrap());
        let (sender, receiver) = mpsc::channel();
        group.spawn(async move { sender.send(()) });
        _ = receiver.recv();
        block_on(pending::<()>());
    });
    let failure = sim.run().unwrap_err();
    assert_eq!(failure.kind(), FailureKind::Blocked);
    assert_says(
        failure,
        &["host/main has not yielded", "set_blocking_limit"],
    );
    drop(sim);
    crate::support::eventually("the thread ends", || !journal.take().is_empty());
}

#[test]
fn what_would_reach_the_real_system_is_refused() {
    #[track_caller]
    fn assert_refused<T>(result: io::Result<T>) {
        let error = result.map(drop).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Unsupported, "{error}");
        assert_says(error, &["in a simulation"]);
    }

    check(|sim| {
        add_client(sim, "host", async || {
            assert_refused(TcpListener::from_std(std::net::TcpListener::bind(
                "127.0.0.1:0",
            )?));
            assert_refused(UdpChannel::from_std(std::net::UdpSocket::bind(
                "127.0.0.1:0",
            )?));
            let (udp, any) = (UdpChannel::bind("0.0.0.0:0").await?, [0; 4].into());
            assert_refused(udp.join_multicast_v4([224, 0, 0, 1].into(), any));
            #[cfg(feature = "tokio-runtime")]
            assert_refused(EventLoopGroup::builder().with_tokio().build());
            #[cfg(unix)]
            {
                use loopgroup::net::{SourceChannel, UnixChannel, UnixListener, mio};
                assert_refused(UnixChannel::pair());
                assert_refused(UnixListener::bind("never-made.sock"));
                let (_, pipe) = mio::unix::pipe::new()?;
                assert_refused(SourceChannel::new(pipe, mio::Interest::READABLE));
            }
            Ok(())
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_group_from_outside_is_refused_and_still_works_outside() {
    let group = EventLoopGroup::new(1).unwrap();
    let (mut sim, outside) = (Simulation::new(1), group.clone());
    sim.add_host("host", move || {
        block_on(outside.spawn(async {})).map_err(|it| it.to_string())
    });
    assert_says(sim.run().unwrap_err(), &["must build its own groups"]);
    assert_eq!(
        block_on(group.spawn(async { loopgroup::sim::elapsed() })).unwrap(),
        None
    );
}

#[test]
fn a_test_cannot_pass_by_not_running_its_hosts() {
    let never_run = explore(0..1, |sim| {
        sim.add_host("early", || ());
        sim.run()?;
        sim.add_host("late", || ());
        Ok(sim.run_for(secs(0))?)
    });
    assert_says(never_run.unwrap_err(), &["before late had run"]);
    assert!(std::panic::catch_unwind(|| explore([], |_| Ok(()))).is_err());
    for end in [Simulation::crash, Simulation::kill, Simulation::terminate] {
        let mut sim = Simulation::new(1);
        add_client(&mut sim, "host", async || pending().await);
        sim.run_for(secs(1)).unwrap();
        end(&mut sim, "host");
        assert_eq!(
            sim.run_until_exit("host").unwrap_err().kind(),
            FailureKind::Killed
        );
    }
}

#[test]
fn a_drawn_sigterm_is_given_the_time_to_drain() {
    let explored = explore(0..1, |sim| {
        add_client(sim, "host", async || {
            loopgroup::signal::shutdown()?.await;
            time::sleep(secs(5)).await;
            panic!("late in the drain");
        });
        sim.run_for(secs(7200))?; // The drain is waited for even beyond the time limit.
        Ok(sim.run_with_faults(secs(1), &["host"], &[Fault::Terminate])?)
    });
    assert_says(explored.unwrap_err(), &["late in the drain"]);
}

#[test]
fn a_report_keeps_faults_and_notes_from_before_its_last_events() {
    let explored = explore(0..1, |sim| {
        sim.add_host("server", echo_server);
        add_client(sim, "client", async || {
            loopgroup::sim::note("the client's note");
            let channel = connect().await?;
            for _ in 0..500 {
                ping(&channel).await?;
            }
            panic!("oops");
        });
        sim.note("the script's note");
        sim.restart("server");
        Ok(sim.run()?)
    });
    let failure = explored.unwrap_err();
    assert_eq!(failure.events().len(), 1000);
    let words = [
        "client's note",
        "script's note",
        "restarts server",
        "client is 10.0.0.2",
    ];
    assert_says(failure, &words);
}

#[test]
fn a_blocking_job_that_nobody_awaits_fails_the_run_by_its_panic() {
    let explored = explore(0..1, |sim| {
        sim.add_host("host", || {
            block_on(async {
                let (begun, has_begun) = futures::channel::oneshot::channel();
                task::spawn_blocking(|| {
                    begun.send(()).unwrap();
                    block_on(time::sleep(secs(1)));
                    panic!("unheard");
                });
                has_begun.await.unwrap();
            });
            block_on(time::sleep(secs(9)));
        });
        Ok(sim.run()?)
    });
    assert_says(explored.unwrap_err(), &["unheard"]);
}

#[test]
fn a_failure_is_reported_though_a_destructor_would_abort() {
    let explored = explore(0..1, |sim| {
        sim.add_host("host", || {
            let _guard = on_drop(|| panic!("in a destructor"));
            block_on(pending::<()>());
        });
        Ok(sim.run()?)
    });
    assert_eq!(explored.unwrap_err().kind(), FailureKind::Deadlock);
}

#[test]
fn a_running_group_from_outside_is_refused() {
    let group = EventLoopGroup::new(1).unwrap();
    block_on(group.submit(|| ())).unwrap();
    let mut sim = Simulation::new(1);
    add_client(&mut sim, "host", async move || {
        Ok(group.submit(|| ()).await?)
    });
    assert_says(sim.run().unwrap_err(), &["must build its own groups"]);
}

#[test]
fn a_main_that_catches_its_unwinding_is_stopped() {
    let (mut sim, journal) = (Simulation::new(1), Journal::default());
    let tries = journal.clone();
    sim.add_host("host", move || {
        while std::panic::catch_unwind(|| block_on(pending::<()>())).is_err() {
            tries.push("again");
        }
    });
    sim.run_for(secs(1)).unwrap();
    drop(sim);
    assert!(journal.take().len() <= 100);
}
