//! `run`, which catches signals, and so is tested in a process of its own.

use std::error::Error;
use std::future::pending;
use std::io::{self, Read};

use futures::AsyncWriteExt;
use loopgroup::net::TcpChannel;
use loopgroup::task::spawn_local;
use loopgroup::{Groups, Runner, ShutdownReport, State, shutting_down, time};
use rustix::process::{Resource, Signal, getpid, getrlimit, kill_process};

use crate::fixtures::*;
use crate::support::{isolated, set_descriptor_limit};

fn send_sigterm() {
    kill_process(getpid(), Signal::TERM).unwrap();
}

/// Work on each kind of loop that ends a moment after the drain has begun.
fn start_work(groups: &Groups, journal: &Journal<&'static str>) {
    let work = |name| {
        let finished = journal.noting(name);
        async {
            shutting_down().await;
            time::sleep(ms(20)).await;
            finished();
        }
    };
    groups.boss().spawn(work("boss"));
    groups.workers().spawn(work("worker"));
    spawn_local(work("main"));
}

fn assert_drained(journal: &Journal<&'static str>) {
    let mut finished = journal.entries();
    finished.sort();
    assert_eq!(finished, ["boss", "main", "worker"]);
}

#[test]
fn a_signal_drains_the_connections_and_every_loop() {
    isolated(&[], || {
        let (journal, mut client) = (Journal::new(), None);
        let ran = loopgroup::run(async |groups| {
            let handler = async |mut channel: TcpChannel| {
                send_sigterm();
                shutting_down().await;
                channel.write_all(b"bye").await
            };
            let server = groups.server().child_handler(handler).bind("127.0.0.1:0");
            client = Some(std::net::TcpStream::connect(server.await?.local_addr())?);
            start_work(groups, &journal);
            io::Result::Ok(())
        });
        ran.unwrap();
        assert_drained(&journal);
        let mut farewell = String::new();
        client.unwrap().read_to_string(&mut farewell).unwrap();
        assert_eq!(farewell, "bye");
    });
}

#[test]
fn a_signal_during_the_set_up_drops_it_drains_and_is_an_error() {
    isolated(&[], || {
        let journal = Journal::new();
        let ran = loopgroup::run(async |groups| {
            start_work(groups, &journal);
            send_sigterm();
            pending::<io::Result<()>>().await
        });
        assert_eq!(ran.unwrap_err().kind(), io::ErrorKind::Interrupted);
        assert_drained(&journal);
    });
}

#[test]
fn an_error_in_the_set_up_comes_back_after_the_drain() {
    isolated(&[], || {
        let journal = Journal::new();
        let ran: Result<(), Box<dyn Error>> = loopgroup::run(async |groups| {
            start_work(groups, &journal);
            Ok("x".parse::<u8>()?)
        });
        assert!(ran.unwrap_err().is::<std::num::ParseIntError>());
        assert_drained(&journal);
    });
}

#[test]
fn a_panic_in_the_set_up_goes_on_after_the_drain() {
    isolated(&[], || {
        let journal = Journal::new();
        let message = panic_of(|| {
            loopgroup::run(async |groups| -> io::Result<()> {
                start_work(groups, &journal);
                panic!("no disk")
            })
        });
        assert_eq!(message, "no disk");
        assert_drained(&journal);
    });
}

#[test]
fn a_first_signal_during_a_drain_lets_it_finish() {
    isolated(&[], || {
        let ran = loopgroup::run(async |groups| {
            groups.workers().spawn(async {
                shutting_down().await;
                send_sigterm();
                time::sleep(ms(50)).await;
            });
            Err::<(), _>(io::Error::other("no disk"))
        });
        assert_says(ran.unwrap_err(), "no disk");
    });
}

#[test]
fn a_drain_that_cuts_work_on_any_loop_is_an_error_that_holds_the_report() {
    isolated(&[], || {
        let starters: [fn(&Groups); 3] = [
            |groups| drop(groups.boss().spawn(pending::<()>())),
            |groups| drop(groups.workers().spawn(pending::<()>())),
            |_| drop(spawn_local(pending::<()>())),
        ];
        for start in starters {
            let hasty = || builder(1).shutdown_timeout(ms(50)).build().unwrap();
            let runner = Runner::new().boss(hasty()).workers(hasty());
            let ran = runner.run(async |groups| {
                start(groups);
                io::Result::Ok(groups.workers().shutdown_gracefully())
            });
            let error = ran.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::TimedOut);
            assert_says(format!("{error:?}"), "left work undone");
            let report = error.downcast::<ShutdownReport>().unwrap();
            assert_eq!(report.cut_tasks().count(), 1);
        }
    });
}

#[test]
fn a_loops_death_drains_the_others_and_is_an_error() {
    isolated(&[], || {
        for set_up_ends in [true, false] {
            let workers = builder(2).on_thread_start(|it| assert!(it.index() == 0, "no licence"));
            let journal = Journal::new();
            let runner = Runner::new().workers(workers.build().unwrap());
            let ran = runner.run(async |groups| {
                start_work(groups, &journal);
                groups.workers().loops()[1].spawn(async {});
                if !set_up_ends {
                    pending::<()>().await;
                }
                io::Result::Ok(())
            });
            let error = ran.unwrap_err();
            assert_eq!(error.kind(), io::ErrorKind::Other);
            assert_says(error, "test-1 died: it panicked: no licence");
            assert_drained(&journal);
        }
    });
}

#[test]
fn a_set_up_may_await_the_shutdown_and_what_it_returns_outlives_the_drain() {
    isolated(&[], || {
        let (boss, journal) = (group(1), Journal::new());
        let runner = Runner::new().boss(boss.clone());
        let ran = runner.run(async |groups| {
            groups.workers().spawn(time::sleep(ms(10)));
            groups.workers().shutdown_gracefully().await;
            io::Result::Ok(on_drop(|| journal.note(boss.state())))
        });
        ran.unwrap();
        assert_eq!(journal.entries(), [State::Terminated]);
    });
}

#[test]
fn a_set_up_hears_of_the_workers_shutdown() {
    isolated(&[], || {
        let ran = loopgroup::run(async |groups| {
            groups.workers().shutdown_gracefully();
            let heard =
                loopgroup::time::timeout(crate::support::PATIENCE, loopgroup::shutting_down());
            heard.await.map_err(io::Error::other)
        });
        ran.unwrap();
    });
}

#[test]
fn the_descriptor_limit_is_raised_unless_that_is_turned_off() {
    isolated(&[], || {
        set_descriptor_limit(512);
        let off = Runner::new().raise_descriptor_limit(false);
        for (runner, expected) in [
            (off, Some(512)),
            (Runner::new(), getrlimit(Resource::Nofile).maximum),
        ] {
            let ran = runner.run(async |groups| {
                assert_eq!(getrlimit(Resource::Nofile).current, expected);
                groups.workers().shutdown_gracefully();
                io::Result::Ok(())
            });
            ran.unwrap();
        }
    });
}
