//! The steps of `run`'s shutdown: their order, and the time that each has.

use std::future::pending;
use std::io::{self, ErrorKind};
use std::rc::Rc;
use std::time::Duration;

use futures::channel::mpsc;
use futures::future::join_all;
use futures::{AsyncReadExt, AsyncWriteExt, StreamExt};
use loopgroup::codec::LinesCodec;
use loopgroup::net::{Channel, CloseReason, TcpChannel};
use loopgroup::pipeline::Pipeline;
use loopgroup::sim::Simulation;
use loopgroup::task::spawn_local;
use loopgroup::time::{sleep, timeout};
use loopgroup::{EventLoopGroup, Groups, LoopLocal, Pool, Runner, Server, ShutdownReport};
use loopgroup::{shutting_down, until_shutdown};

use crate::fixtures::*;

/// The steps are taken within a few hundredths of a second of their times.
fn stamp(journal: &Journal, what: &str) {
    journal.push(format!("{:.1} {what}", now().as_secs_f64() - 0.02));
}

async fn serve<H>(groups: &Groups, handler: H) -> io::Result<Server>
where
    H: AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
{
    let bootstrap = groups.server().child_handler(handler);
    bootstrap.bind("0.0.0.0:7").await
}

/// Notes the clean-up of a `LoopLocal` on the first worker.
async fn add_clean_up(groups: &Groups, journal: &Journal) -> io::Result<()> {
    let journal = journal.clone();
    let index = async || io::Result::Ok(loopgroup::EventLoop::current().unwrap().index());
    let clean_up = async move |index: Rc<usize>| {
        sleep(secs(1)).await;
        if *index == 0 {
            stamp(&journal, "cleaned up");
        }
    };
    let made = LoopLocal::with_clean_up(groups.workers(), index, clean_up);
    made.await.map(drop)
}

/// Runs `set_up` on a host that gets SIGTERM after a second. Returns its journal, which ends with its
/// exit, and its report.
fn drain<T>(
    sim: &mut Simulation,
    runner: fn() -> Runner,
    set_up: impl AsyncFn(&Groups, Journal) -> io::Result<T> + Send + Sync + 'static,
) -> (Vec<String>, ShutdownReport) {
    let (journal, (send, reports)) = (Journal::default(), std::sync::mpsc::channel());
    let notes = journal.clone();
    sim.add_host("server", move || {
        let report = runner().run_with_report(async |groups| set_up(groups, notes.clone()).await);
        stamp(&notes, "exit");
        report.map(|report| send.send(report).unwrap())
    });
    sim.run_for(secs(1)).unwrap();
    sim.terminate("server");
    sim.run_until_exit("server").unwrap();
    (journal.take(), reports.try_recv().unwrap())
}

fn cut_names(report: &ShutdownReport) -> Vec<&str> {
    let mut names = Vec::from_iter(report.cut_tasks().map(|task| task.name().unwrap_or("")));
    names.sort();
    names
}

#[test]
fn the_steps_come_in_order_and_each_ends_with_its_work() {
    check(|sim| {
        add_client(sim, "client", async || {
            let _: () = drop(connect().await?.read(&mut [0]).await);
            Ok(())
        });
        let runner = || Runner::new().leaving_delay(secs(2));
        let (steps, report) = drain(sim, runner, async |groups, journal| {
            let lasting = |name: &'static str| {
                let journal = journal.clone();
                move || async move {
                    stamp(&journal, name);
                    sleep(secs(1)).await;
                    io::Result::Ok(())
                }
            };
            groups.before_drain(lasting("before"));
            add_clean_up(groups, &journal).await?;
            groups.after_drain(lasting("after"));
            for event_loop in [groups.boss().next(), groups.workers().next()] {
                let task = lasting("task");
                event_loop.spawn_with(async move || (shutting_down().await, task().await));
            }
            let (task, handler) = (lasting("task"), lasting("handler"));
            spawn_local(async move { (shutting_down().await, task().await) });
            let helper = lasting("handler's task");
            let handler = async move |_channel: TcpChannel| {
                spawn_local(async move {
                    (shutting_down().await, sleep(secs(2)).await, helper().await)
                });
                shutting_down().await;
                handler().await
            };
            serve(groups, handler).await
        });
        let expected = [
            "1.0 before",
            "3.0 handler",
            "5.0 handler's task",
            "6.0 task",
            "6.0 task",
            "6.0 task",
            "7.0 after",
            "9.0 cleaned up",
            "9.0 exit",
        ];
        assert_eq!(steps, expected);
        assert!(
            report.is_clean() && report.elapsed().as_secs() == 8,
            "{report}"
        );
        Ok(())
    });
}

#[test]
fn a_server_that_is_leaving_says_so_and_accepts_until_its_delay_is_over() {
    check(|sim| {
        add_client(sim, "balancer", async || {
            for expected in [Ok(1), Ok(0), Ok(0), Err(ErrorKind::ConnectionRefused)] {
                let mut ready = [9];
                let asked = async { connect().await?.read_exact(&mut ready).await }.await;
                assert_eq!(asked.map(|()| ready[0]).map_err(|it| it.kind()), expected);
                sleep(ms(1400)).await;
            }
            Ok(())
        });
        let runner = || Runner::new().leaving_delay(secs(2));
        let (steps, _) = drain(sim, runner, async |groups, _| {
            let readiness = groups.readiness();
            let health = async move |mut channel: TcpChannel| {
                channel.write_all(&[readiness.is_ready().into()]).await
            };
            let server = serve(groups, health).await;
            assert!(!groups.readiness().is_ready());
            server
        });
        assert_eq!(steps, ["3.0 exit"]);
        Ok(sim.run()?)
    });
}

#[test]
fn a_server_that_was_never_ready_has_no_leaving_delay_but_runs_its_hooks() {
    check(|sim| {
        sim.add_host("server", || {
            let journal = Journal::default();
            let ran = Runner::new().leaving_delay(secs(9)).run(async |groups| {
                let (before, after) = (journal.clone(), journal.clone());
                groups.before_drain(async move || {
                    let _: () = before.push("before");
                    Ok(())
                });
                groups.after_drain(async move || {
                    let _: () = after.push("after");
                    Ok(())
                });
                Err::<(), _>(io::Error::from(ErrorKind::AddrInUse))
            });
            assert_eq!(ran.unwrap_err().kind(), ErrorKind::AddrInUse);
            assert_eq!(journal.take(), ["before", "after"]);
            assert!(now() < ms(100));
        });
        Ok(sim.run()?)
    });
}

#[test]
fn the_set_ups_writer_gets_the_line_of_a_request_that_was_in_flight() {
    check(|sim| {
        add_client(sim, "client", async || ping(&connect().await?).await);
        let (steps, report) = drain(sim, Runner::new, async |groups, journal| {
            let (audit, mut lines) = mpsc::unbounded();
            spawn_local(async move {
                while let Some(Some(line)) = until_shutdown(lines.next()).await {
                    stamp(&journal, line);
                }
            });
            let handler = async move |mut channel: TcpChannel| {
                channel.read_exact(&mut [0; 4]).await?;
                shutting_down().await;
                sleep(secs(4)).await;
                audit.unbounded_send("audited").unwrap();
                sleep(ms(1)).await;
                channel.write_all(b"ping").await
            };
            serve(groups, handler).await
        });
        assert!(report.is_clean() && steps[0] == "5.0 audited", "{steps:?}");
        Ok(sim.run()?)
    });
}

#[test]
fn a_handler_reuses_a_pooled_connection_during_the_drain_and_the_idle_one_holds_nothing_up() {
    check(|sim| {
        sim.add_host("upstream", echo_server);
        add_client(sim, "client", async || {
            let _: () = drop(connect().await?.read(&mut [0]).await);
            Ok(())
        });
        let (steps, report) = drain(sim, Runner::new, async |groups, _| {
            let make = async || {
                let connect = async |to: &'static str| TcpChannel::connect(to).await;
                io::Result::Ok(Pool::builder(connect).build())
            };
            let pools = LoopLocal::new(groups.workers(), make).await?;
            let handler = async move |_channel: TcpChannel| {
                pools.get().acquire("upstream:7").await?.release();
                shutting_down().await;
                sleep(secs(1)).await;
                let lease = pools.get().acquire("upstream:7").await?;
                assert!(lease.is_reused());
                lease.release();
                Ok(())
            };
            serve(groups, handler).await
        });
        assert!(report.is_clean() && steps == ["2.0 exit"], "{steps:?}");
        Ok(())
    });
}

#[test]
fn when_everything_hangs_each_step_still_has_its_time_and_all_fit_in_29_seconds() {
    check(|sim| {
        add_client(sim, "client", async || {
            let read = connect().await?.read(&mut [0]).await;
            assert_eq!(read.unwrap_err().kind(), ErrorKind::ConnectionReset);
            assert_eq!(now().as_secs(), 19);
            Ok(())
        });
        let (steps, report) = drain(sim, Runner::new, async |groups, journal| {
            groups.before_drain(pending);
            add_clean_up(groups, &journal).await?;
            groups.after_drain(pending);
            groups.boss().spawn(pending::<()>());
            groups.workers().spawn(pending::<()>());
            spawn_local(async move { (shutting_down().await, stamp(&journal, "told")) });
            serve(groups, async |_channel| pending().await).await
        });
        assert_eq!(steps[..2], ["19.0 told", "25.5 cleaned up"]);
        assert!(report.elapsed() < secs(29), "{report}");
        let connection = "connection on 0.0.0.0:7";
        let expected = ["", "", "after_drain", "before_drain", connection];
        assert_eq!(cut_names(&report), expected, "{report}");
        assert_says(report, &["with 10.0.0.1:", "open for 19.0s"]);
        Ok(sim.run()?)
    });
}

#[test]
fn a_peer_that_reads_nothing_is_reset_in_time_for_its_handler_and_the_clean_ups() {
    for is_pipeline in [false, true] {
        check(|sim| {
            add_client(sim, "client", async || {
                let mut channel = connect().await?;
                channel.write_all(b"more\n").await?;
                pending().await
            });
            let (steps, report) = drain(sim, Runner::new, async move |groups, journal| {
                add_clean_up(groups, &journal).await?;
                let handler = async move |mut channel: TcpChannel| {
                    let (info, flood) = (channel.info().clone(), "#".repeat(1 << 20));
                    let ended = if is_pipeline {
                        let pipeline = Pipeline::new(channel).codec(LinesCodec::new(8));
                        let reply = async |_, ctx: &loopgroup::pipeline::Context<String>| {
                            ctx.write(flood.clone()).await
                        };
                        pipeline.run(reply).await
                    } else {
                        channel.write_all(flood.as_bytes()).await
                    };
                    assert_eq!(ended.unwrap_err().kind(), ErrorKind::TimedOut);
                    assert_eq!(info.close_reason(), Some(CloseReason::Stalled));
                    stamp(&journal, "reset");
                    Ok(())
                };
                serve(groups, handler).await
            });
            // It gets a tenth of the timeout from the 13th second, and an eighth more to be noticed.
            assert_eq!(steps, ["14.7 reset", "15.7 cleaned up", "15.7 exit"]);
            assert_eq!(cut_names(&report), ["connection on 0.0.0.0:7"]);
            Ok(())
        });
    }
}

#[test]
fn a_hooks_error_fails_run_and_the_other_steps_go_on() {
    check(|sim| {
        sim.add_host("server", || {
            let ran = loopgroup::run(async |groups| {
                groups.before_drain(async || Err(io::Error::other("no registry")));
                groups.after_drain(async || Err(io::Error::other("no collector")));
                groups.stop();
                io::Result::Ok(())
            });
            let error = ran.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Other);
            let report = error.downcast::<ShutdownReport>().unwrap();
            assert_eq!(report.failures().count(), 2);
            assert_says(report, &["before_drain", "no registry", "no collector"]);
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_set_up_that_awaits_the_workers_shutdown_has_its_hooks_run() {
    check(|sim| {
        sim.add_host("server", || {
            let journal = Journal::default();
            loopgroup::run(async |groups| {
                let (before, after) = (journal.clone(), journal.clone());
                groups.before_drain(async move || {
                    let _: () = before.push("before");
                    Ok(())
                });
                groups.after_drain(async move || {
                    let _: () = after.push("after");
                    Ok(())
                });
                groups.workers().shutdown_gracefully().await;
                assert_eq!(journal.take(), ["before", "after"]);
                assert!(now() < secs(1));
                io::Result::Ok(())
            })
        });
        Ok(sim.run()?)
    });
}

#[test]
fn run_keeps_the_timeout_of_a_shutdown_that_the_program_has_begun() {
    check(|sim| {
        sim.add_host("server", || {
            loopgroup::run(async |groups| {
                for group in [groups.boss(), groups.workers()] {
                    group.spawn(async { sleep(secs(50)).await });
                    group.shutdown_within(secs(60));
                }
                io::Result::Ok(())
            })
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_shutdown_of_the_boss_ends_the_readiness_and_skips_the_delay() {
    check(|sim| {
        sim.add_host("server", || {
            Runner::new().leaving_delay(secs(9)).run(async |groups| {
                let groups = groups.clone();
                spawn_local(async move {
                    sleep(secs(1)).await;
                    assert!(groups.readiness().is_ready());
                    groups.boss().shutdown_gracefully();
                    shutting_down().await;
                    assert!(!groups.readiness().is_ready() && now().as_secs() == 1);
                });
                io::Result::Ok(())
            })
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_paced_drain_closes_evenly_and_serves_each_connection_until_its_turn() {
    const CLIENTS: usize = 100;

    async fn stay() -> Duration {
        let mut channel = connect().await.unwrap();
        while timeout(secs(1), channel.read(&mut [0])).await.is_err() {
            let _ = channel.write_all(b"?\n").await;
            if channel.read_exact(&mut [0; 2]).await.is_err() {
                break;
            }
        }
        now()
    }

    explore(0..2, |sim| {
        add_client(sim, "clients", async || {
            let ends = join_all((0..CLIENTS).map(|_| stay())).await;
            for quarter in 0..4 {
                let span = secs(1 + 5 * quarter)..secs(6 + 5 * quarter);
                let closed = ends.iter().filter(|end| span.contains(end)).count();
                assert!((15..=35).contains(&closed), "{closed} in {span:?}");
            }
            Ok(())
        });
        let runner = || {
            let workers = EventLoopGroup::builder().shutdown_pace(secs(20));
            Runner::new().workers(workers.shutdown_timeout(secs(2)).build().unwrap())
        };
        let (_, report) = drain(sim, runner, async |groups, _| {
            let handler = async |channel: TcpChannel| {
                let pipeline = Pipeline::new(channel).codec(LinesCodec::new(8));
                pipeline.run(async |line, ctx| ctx.write(line).await).await
            };
            serve(groups, handler).await
        });
        assert!(report.is_clean(), "{report}");
        Ok(sim.run()?)
    })
    .unwrap();
}

#[test]
fn a_silent_client_from_the_backlog_is_told_after_a_second_or_in_time_for_a_shorter_timeout() {
    for (limit, tenths) in [(secs(15), 20), (ms(500), 11)] {
        check(|sim| {
            add_client(sim, "clients", async || {
                let _both = (connect().await?, connect().await?);
                pending().await
            });
            sim.add_host("server", move || {
                loopgroup::run(async |groups| {
                    let bootstrap = groups.server().max_connections(1);
                    let handler = async |_channel: TcpChannel| {
                        let _: () = shutting_down().await;
                        Ok(())
                    };
                    let server = bootstrap.child_handler(handler).bind("0.0.0.0:7").await?;
                    sleep(ms(1020)).await;
                    groups.workers().shutdown_within(limit).await;
                    let served = (server.metrics().accepted, now().as_millis() / 100);
                    assert_eq!(served, (2, tenths));
                    io::Result::Ok(())
                })
            });
            Ok(sim.run_until_exit("server")?)
        });
    }
}
