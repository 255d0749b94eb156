//! A host's life: its time, its threads, its signals and its ends.

use std::fmt::{Debug, Write};
use std::future::pending;
use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::thread;

use futures::AsyncReadExt;
use loopgroup::net::TcpChannel;
use loopgroup::sim::{self, Simulation};
use loopgroup::{EventLoopGroup, block_on, task, time};

use crate::fixtures::*;
use crate::support::{descriptors, eventually, isolated, thread_names};

#[test]
fn every_kind_of_thread_is_on_the_hosts_clock() {
    check(|sim| {
        add_client(sim, "host", async || {
            let factory = |it: loopgroup::LoopThread| it.builder().spawn(|| it.run()).map(drop);
            let group = EventLoopGroup::builder().thread_factory(factory).build()?;
            group.spawn(time::sleep(secs(1000))).await?;
            task::spawn_blocking(|| block_on(time::sleep(secs(1000)))).await?;
            group.spawn(pending::<()>());
            assert!(!group.shutdown_gracefully().await.is_clean());
            assert_eq!(
                (now().as_secs(), sim::host_name().unwrap()),
                (2015, "host".into())
            );
            Ok(())
        });
        Ok(sim.run()?)
    });
}

#[test]
fn a_loops_thread_locals_are_dropped_before_its_shutdown_ends() {
    thread_local! {
        static KEPT: Mutex<Option<Box<dyn Send>>> = const { Mutex::new(None) };
    }
    check(|sim| {
        add_client(sim, "host", async || {
            let (group, journal) = (EventLoopGroup::new(1)?, Journal::default());
            let farewell = journal.on_drop("dropped");
            group.spawn(async {
                KEPT.with(|kept| *kept.lock().unwrap() = Some(Box::new(farewell)))
            });
            group.shutdown_gracefully().await;
            assert_eq!(journal.take(), ["dropped"]);
            Ok(())
        });
        Ok(sim.run()?)
    });
}

/// A server with every kind of graceful step.
fn add_polite_server(sim: &mut Simulation) -> Journal {
    let journal = Journal::default();
    let shared = journal.clone();
    sim.add_host("server", move || {
        let [stop, hook, task] = [(); 3].map(|()| shared.clone());
        let workers = EventLoopGroup::builder()
            .size(1)
            .on_thread_stop(move |_| stop.push("stop hook"));
        loopgroup::Runner::new()
            .workers(workers.build()?)
            .run(async |groups| {
                groups
                    .workers()
                    .next()
                    .on_shutdown(move || hook.push("hook"))?;
                groups.workers().spawn(async move {
                    let _farewell = task.on_drop("destructor");
                    loopgroup::shutting_down().await;
                    task.push("told");
                });
                let hold = async |_channel: TcpChannel| {
                    loopgroup::shutting_down().await;
                    Ok(())
                };
                groups.server().child_handler(hold).bind("0.0.0.0:7").await
            })
    });
    journal
}

#[test]
fn a_crash_is_silent_a_kill_closes_the_sockets_and_neither_runs_any_code() {
    for is_crash in [true, false] {
        check(|outer| {
            let mut sim = Simulation::new(outer.seed());
            let journal = add_polite_server(&mut sim);
            add_client(&mut sim, "client", async move || {
                let mut channel = connect().await?;
                let read = time::timeout(secs(5), channel.read(&mut [0])).await;
                assert_eq!(read.ok().transpose()?, (!is_crash).then_some(0));
                if is_crash {
                    assert_eq!(
                        ping(&channel).await.unwrap_err().kind(),
                        ErrorKind::ConnectionReset
                    );
                    assert_eq!(now().as_secs(), 11);
                }
                Ok(())
            });
            sim.run_for(secs(1))?;
            [Simulation::kill, Simulation::crash][usize::from(is_crash)](&mut sim, "server");
            sim.run_for(secs(10))?;
            sim.restart("server");
            sim.run_for(secs(1))?;
            sim.run_until_exit("client")?;
            assert_eq!(journal.take(), [""; 0]);
            drop(sim);
            assert_eq!(journal.take(), ["destructor"; 2]);
            Ok(())
        });
    }
}

#[test]
fn sigterm_drains_a_server_and_kills_a_program_that_does_not_catch_it() {
    check(|sim| {
        let journal = add_polite_server(sim);
        sim.add_host("deaf", || block_on(pending::<()>()));
        sim.run_for(secs(1))?;
        sim.terminate("server");
        sim.terminate("deaf");
        assert!(sim.is_running("server") && !sim.is_running("deaf"));
        sim.run()?;
        let mut steps = journal.take();
        steps.sort();
        assert_eq!(steps, ["destructor", "hook", "stop hook", "told"]);
        Ok(())
    });
}

#[test]
fn a_second_sigterm_cuts_a_drain_short_unless_it_is_a_copy_of_the_first() {
    check(|sim| {
        sim.add_host("server", || {
            loopgroup::run(async |groups| io::Result::Ok(groups.workers().spawn(pending::<()>())))
        });
        for (pause, survives) in [(100, true), (500, true), (600, false)] {
            sim.run_for(ms(pause))?;
            sim.terminate("server");
            assert_eq!(sim.is_running("server"), survives);
        }
        Ok(())
    });
}

#[cfg(unix)]
#[test]
fn other_signals_reach_their_streams() {
    use loopgroup::signal::{Signal, Signals};
    check(|sim| {
        add_client(sim, "host", async || {
            let mut signals = Signals::new([Signal::HANGUP])?;
            assert_eq!(
                (signals.recv().await, now().as_secs()),
                (Some(Signal::HANGUP), 1)
            );
            Ok(())
        });
        sim.run_for(secs(1))?;
        sim.signal("host", Signal::HANGUP);
        Ok(sim.run()?)
    });
}

#[test]
fn a_paused_host_takes_connections_and_answers_once_it_is_resumed() {
    check(|sim| {
        sim.add_host("server", echo_server);
        add_client(sim, "client", async || {
            let channel = connect().await?;
            assert_eq!(now().as_secs(), 0);
            ping(&channel).await?;
            assert_eq!(now().as_secs(), 30);
            Ok(())
        });
        sim.run_for(ms(5))?;
        sim.pause("server");
        sim.run_for(secs(30))?;
        sim.resume("server");
        Ok(sim.run_until_exit("client")?)
    });
}

#[test]
fn a_destructor_that_waits_does_not_abort_the_end() {
    struct Waits;

    impl Drop for Waits {
        fn drop(&mut self) {
            block_on(time::sleep(secs(1)));
        }
    }

    isolated(&[], || {
        let mut sim = Simulation::new(1);
        sim.add_host("host", || {
            let _waits = Waits;
            block_on(pending::<()>());
        });
        sim.run_for(secs(1)).unwrap();
    });
}

#[test]
fn a_simulation_leaves_no_thread_and_no_descriptor() {
    isolated(&[], || {
        let before = (descriptors(), thread_names(std::process::id()).len());
        check(|sim| {
            sim.add_host("server", echo_server);
            add_client(sim, "client", async || {
                loop {
                    _ = async { ping(&connect().await?).await }.await;
                }
            });
            Ok(sim.run_with_faults(ms(300), &["server", "client"], &[sim::Fault::Crash])?)
        });
        eventually("all is freed", || {
            (descriptors(), thread_names(std::process::id()).len()) == before
        });
    });
}

/// Keeps the fields of the span that each event is in.
#[derive(Default)]
struct SpanLog {
    spans: Mutex<Vec<String>>,
    entered: Mutex<Vec<(thread::ThreadId, u64)>>,
    journal: Journal,
}

impl tracing::Subscriber for SpanLog {
    fn enabled(&self, _: &tracing::Metadata<'_>) -> bool {
        true
    }

    fn new_span(&self, span: &tracing::span::Attributes<'_>) -> tracing::Id {
        let (mut spans, mut text) = (self.spans.lock().unwrap(), String::new());
        span.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(text, "{field}={value:?} ").unwrap();
        });
        spans.push(text);
        tracing::Id::from_u64(spans.len() as u64)
    }

    fn enter(&self, span: &tracing::Id) {
        let mut entered = self.entered.lock().unwrap();
        entered.push((thread::current().id(), span.into_u64()));
    }

    fn event(&self, _: &tracing::Event<'_>) {
        let (spans, entered) = (self.spans.lock().unwrap(), self.entered.lock().unwrap());
        let latest = entered.iter().rfind(|it| it.0 == thread::current().id());
        self.journal.push(&spans[latest.unwrap().1 as usize - 1]);
    }

    fn exit(&self, _: &tracing::Id) {}
    fn record(&self, _: &tracing::Id, _: &tracing::span::Record<'_>) {}
    fn record_follows_from(&self, _: &tracing::Id, _: &tracing::Id) {}
}

#[test]
fn logs_carry_the_host_and_the_time_and_the_end_logs_nothing() {
    isolated(&[], || {
        let log = SpanLog::default();
        let journal = log.journal.clone();
        let _logger = tracing::subscriber::set_default(log);
        let mut sim = Simulation::new(1);
        add_client(&mut sim, "db", async || {
            let group = EventLoopGroup::new(1)?;
            group.spawn(time::sleep(secs(90))).await?;
            group.spawn(async { tracing::warn!("late") });
            pending().await
        });
        sim.run_for(secs(100)).unwrap();
        drop(sim);
        let logged = journal.take();
        assert_eq!(logged.len(), 1, "{logged:?}");
        assert_says(&logged[0], &["host=\"db\"", "time=90.01", "seed=1"]);
    });
}

#[test]
fn pinning_and_busy_polling_are_ignored() {
    check(|sim| {
        add_client(sim, "host", async || {
            let builder = EventLoopGroup::builder().size(1).pin_to_cpus([100_000]);
            let group = builder.busy_poll(secs(1)).build()?;
            group.spawn(time::sleep(secs(1))).await?;
            assert!(group.metrics().turns < 100);
            Ok(())
        });
        Ok(sim.run()?)
    });
}
