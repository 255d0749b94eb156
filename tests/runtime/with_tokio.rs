//! Loops that share their thread with tokio.

use std::future::pending;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use futures::channel::oneshot;
use futures::future::{join_all, select};
use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::interop::tokio1;
use loopgroup::net::UnixChannel;
use loopgroup::task::{spawn_blocking, spawn_local, yield_now};
use loopgroup::{EventLoopGroup, LoopLocal, Runner, shutting_down, time};

use crate::fixtures::*;
use crate::support::{PATIENCE, eventually, run};

fn tokio_group(size: usize) -> EventLoopGroup {
    builder(size).with_tokio().build().unwrap()
}

/// The watch for a hang is on another thread, so nothing but `test` can wake its loop.
fn on_loop<T: Send + 'static>(test: impl AsyncFnOnce() -> T + Send + 'static) -> T {
    let group = tokio_group(1);
    let output = run(group.spawn_with(test)).unwrap();
    terminate(&group);
    output
}

/// Runs `test` as a task of tokio's, once the loop has gone to sleep.
fn beside_sleeping_loop(test: impl Future<Output = ()> + Send + 'static) {
    on_loop(async || {
        let task = tokio::spawn(async {
            tokio::time::sleep(ms(2)).await;
            test.await;
        });
        task.await.unwrap();
    });
}

#[test]
fn tokios_tasks_timers_and_sockets_run_on_the_loops_thread() {
    on_loop(async || {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let addr = listener.local_addr().unwrap();
        let server = tokio::spawn(async move {
            tokio::time::sleep(ms(1)).await;
            listener.accept().await.unwrap();
            (thread::current().id(), current())
        });
        tokio::net::TcpStream::connect(addr).await.unwrap();
        assert_eq!(server.await.unwrap(), (thread::current().id(), current()));
    });
}

#[test]
fn a_task_of_tokios_rouses_the_loop_for_a_timer() {
    beside_sleeping_loop(async { time::sleep(ms(1)).await });
}

#[test]
fn a_task_of_tokios_rouses_the_loop_for_a_timer_that_it_brings_forward() {
    beside_sleeping_loop(async {
        let mut sleep = time::sleep(HOUR);
        assert!(futures::poll!(&mut sleep).is_pending());
        tokio::time::sleep(ms(2)).await;
        sleep.reset(time::now() + ms(1));
        sleep.await;
    });
}

#[test]
fn a_task_of_tokios_rouses_the_loop_for_a_spawn_a_wake_up_and_a_job() {
    beside_sleeping_loop(async {
        let (wake, woken) = oneshot::channel();
        let task = spawn_local(woken);
        tokio::time::sleep(ms(2)).await;
        wake.send(7).unwrap();
        assert_eq!(task.await.unwrap(), Ok(7));
        assert_eq!(spawn_blocking(|| 7).await.unwrap(), 7);
    });
}

#[test]
fn a_task_of_tokios_rouses_the_loop_for_a_pause() {
    beside_sleeping_loop(async {
        let sleeper = spawn_local(time::sleep(HOUR));
        tokio::time::sleep(ms(2)).await;
        time::pause();
        sleeper.await.unwrap();
    });
}

#[test]
fn our_channels_work_in_a_task_of_tokios() {
    beside_sleeping_loop(async {
        let (mut near, mut far) = UnixChannel::pair().unwrap();
        tokio::spawn(async move { near.write_all(&vec![7; 4 << 20]).await });
        assert_eq!(far.read_to_end(&mut Vec::new()).await.unwrap(), 4 << 20);
    });
}

/// Timers and I/O of both kinds.
async fn both_kinds_get_on() {
    time::sleep(ms(1)).await;
    tokio::time::sleep(ms(1)).await;
    let (mut near, mut far) = UnixChannel::pair().unwrap();
    let mut byte = [0];
    futures::try_join!(far.read_exact(&mut byte), near.write_all(b"?")).unwrap();
    let (near, far) = tokio::net::UnixStream::pair().unwrap();
    near.writable().await.unwrap();
    near.try_write(b"?").unwrap();
    far.readable().await.unwrap();
}

/// Never waits, and uses only our channel.
async fn read_eof_for_ever() {
    let mut channel = UnixChannel::pair().unwrap().0;
    while channel.read(&mut [0]).await.unwrap() == 0 {}
}

async fn use_tokios_budget_for_ever() {
    loop {
        tokio::task::consume_budget().await;
    }
}

#[test]
fn a_task_that_is_always_ready_starves_neither_kind() {
    let hogs: [fn(); 6] = [
        || drop(tokio::spawn(read_eof_for_ever())),
        || drop(spawn_local(read_eof_for_ever())),
        || drop(tokio::spawn(use_tokios_budget_for_ever())),
        || drop(spawn_local(use_tokios_budget_for_ever())),
        || {
            drop(tokio::spawn(async {
                loop {
                    yield_now().await
                }
            }))
        },
        || {
            drop(spawn_local(async {
                loop {
                    yield_now().await
                }
            }))
        },
    ];
    for start_hog in hogs {
        on_loop(async move || {
            start_hog();
            both_kinds_get_on().await;
            tokio::spawn(both_kinds_get_on()).await.unwrap();
        });
    }
}

#[test]
fn two_tasks_that_wake_each_other_across_the_kinds_starve_neither() {
    async fn relay(from: async_channel::Receiver<()>, to: async_channel::Sender<()>) {
        while from.recv().await.is_ok() && to.send(()).await.is_ok() {}
    }
    on_loop(async || {
        let ((ping, pinged), (pong, ponged)) =
            (async_channel::bounded(1), async_channel::bounded(1));
        ping.send(()).await.unwrap();
        tokio::spawn(relay(pinged, pong));
        spawn_local(relay(ponged, ping));
        both_kinds_get_on().await;
    });
}

#[test]
fn many_tasks_in_one_turn_are_not_polled_in_vain_for_want_of_tokios_budget() {
    on_loop(async || {
        let receive = |_| {
            let (send, mut received) = tokio::sync::mpsc::unbounded_channel();
            send.send(()).unwrap();
            spawn_local(async move { received.recv().await })
        };
        let tasks: Vec<_> = (0..1000).map(receive).collect();
        let before = current().metrics().polls;
        for task in tasks.into_iter().rev() {
            task.await.unwrap();
        }
        yield_now().await;
        let polls = current().metrics().polls - before;
        assert!(polls < 1100, "{polls} polls");
    });
}

#[test]
fn events_that_use_up_tokios_budget_leave_some_for_the_other_queues() {
    on_loop(async || {
        for _ in 0..300 {
            spawn_local(async {
                loop {
                    time::sleep(ms(1) / 1000).await;
                    tokio::task::consume_budget().await;
                }
            });
        }
        for _ in 0..100 {
            yield_now().await;
            tokio::task::consume_budget().await;
        }
    });
}

#[test]
fn an_idle_loop_takes_no_turns() {
    let group = tokio_group(1);
    run(group.spawn_with(both_kinds_get_on)).unwrap();
    at_rest("the loop sleeps", || group.metrics().turns);
    assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
}

#[test]
fn tokios_tasks_run_through_a_drain_do_not_hold_it_up_and_are_dropped_after_ours() {
    let (group, journal) = (tokio_group(1), Journal::new());
    let (ours, theirs) = (journal.noting("ours"), journal.noting("tokio's"));
    let started = group.spawn_with(async || {
        let in_context = |note: Box<dyn FnOnce() + Send>| {
            on_drop(|| {
                assert!(tokio::runtime::Handle::try_current().is_ok() && current().index() == 0);
                note();
            })
        };
        tokio::spawn(hold(in_context(Box::new(theirs))));
        let background = loopgroup::task::Builder::new().background(true);
        background.spawn_local(hold(in_context(Box::new(ours))));
        let in_drain = tokio::spawn(async {
            shutting_down().await;
            tokio::time::sleep(ms(5)).await;
        });
        Some(spawn_local(in_drain))
    });
    let waiter = run(started).unwrap().unwrap();
    assert_eq!(group.metrics().tokio_tasks, 2);
    assert_says(run(group.dump()), "2 × task of tokio's");

    let report = run(group.shutdown_gracefully());
    run(waiter).unwrap().unwrap();
    assert!(
        report.is_clean() && report.dropped_tokio_tasks() == 1,
        "{report}"
    );
    assert_says(report, "dropped 1 of tokio's tasks");
    assert_eq!(journal.entries(), ["ours", "tokio's"]);
    assert_eq!(group.metrics().tokio_tasks, 0);
}

#[test]
fn hooks_values_and_tasks_that_are_cut_find_tokios_context() {
    let journal = Journal::new();
    let check = {
        let journal = journal.clone();
        move || journal.note(tokio::runtime::Handle::try_current().is_ok())
    };
    let (start, stop, value) = (check.clone(), check.clone(), check.clone());
    let group = builder(1).with_tokio().on_thread_start(move |_| start());
    let group = group.on_thread_stop(move |_| stop()).build().unwrap();
    run(LoopLocal::new(&group, async || {
        std::io::Result::Ok(on_drop(value))
    }))
    .unwrap();
    group.spawn(hold(on_drop(check)));
    terminate(&group);
    assert_eq!(journal.entries(), [true; 4]);
}

#[test]
fn a_blocking_job_of_tokios_that_outlasts_a_drain_is_in_the_report() {
    let group = builder(1).with_tokio().shutdown_timeout(ms(100));
    let group = group.clean_up_timeout(ms(100)).build().unwrap();
    let (_release, released) = mpsc::channel::<()>();
    let job = || drop(tokio::task::spawn_blocking(move || released.recv()));
    run(group.submit(job)).unwrap();
    let report = run(group.shutdown_gracefully());
    assert!(!report.is_clean());
    assert_says(report, "blocking job");
}

#[test]
fn a_socket_of_tokios_made_on_one_loop_works_on_another_through_the_drain() {
    let group = tokio_group(2);
    let (near, far) = run(group.submit(tokio::net::UnixStream::pair))
        .unwrap()
        .unwrap();
    let task = group.spawn(async move {
        shutting_down().await;
        near.writable().await?;
        near.try_write(b"?")?;
        far.readable().await
    });
    assert!(run(group.shutdown_gracefully()).is_clean());
    run(task).unwrap().unwrap();
}

fn watched_group(threshold: u64) -> (EventLoopGroup, mpsc::Receiver<loopgroup::Stall>) {
    let (report, reported) = mpsc::channel();
    let group = builder(1).with_tokio().stall_threshold(ms(threshold));
    let group = group.on_stall(move |stall| drop(report.send(stall.clone())));
    (group.build().unwrap(), reported)
}

#[test]
fn the_watchdog_says_that_a_task_of_tokios_blocks_the_loop() {
    for after_a_sleep in [false, true] {
        let ((group, reported), (_release, released)) = (watched_group(20), mpsc::channel::<()>());
        let blocker = async move {
            if after_a_sleep {
                tokio::time::sleep(ms(5)).await;
            }
            released.recv()
        };
        run(group.submit(|| drop(tokio::spawn(blocker)))).unwrap();
        let mut stalls = std::iter::repeat_with(|| reported.recv_timeout(PATIENCE).unwrap());
        let stall = stalls.find(|stall| stall.task().name() == Some("tokio"));
        assert_says(stall.unwrap(), "in a task of tokio's");
    }
}

#[test]
fn the_watchdog_tells_many_short_polls_of_tokios_from_one_long_one() {
    let (group, _) = watched_group(20);
    let stop = Arc::new(AtomicBool::new(false));
    let stopped = stop.clone();
    let busy = async move {
        while !stopped.load(Ordering::Relaxed) {
            tokio::task::yield_now().await;
        }
    };
    run(group.submit(|| drop(tokio::spawn(busy)))).unwrap();
    // Each turn ends the poll that the watchdog sees.
    eventually("the loop takes turns", || group.metrics().turns > 20);
    stop.store(true, Ordering::Relaxed);
    at_rest("the watchdog sleeps", || group.metrics().turns);
}

#[test]
fn blocking_on_a_loop_panics_with_the_documented_messages() {
    on_loop(async || {
        let in_place = panic_of(|| tokio::task::block_in_place(|| {}));
        let wordings = [
            "from a `current_thread` runtime",
            "on the multi-threaded runtime",
        ];
        assert!(
            wordings.iter().any(|it| in_place.contains(it)),
            "{in_place}"
        );
        let nested = panic_of(|| tokio::runtime::Handle::current().block_on(async {}));
        assert_says(nested, "Cannot start a runtime from within a runtime");
        assert_says(
            panic_of(|| tokio1::block_on(async {})),
            "would block event loop",
        );
        both_kinds_get_on().await;
    });
}

#[test]
fn our_paused_clock_leaves_tokios_timers_in_real_time() {
    tokio1::block_on(async {
        time::pause();
        let (ours, tokios) = (time::sleep(HOUR), Box::pin(tokio::time::sleep(HOUR / 2)));
        assert!(matches!(
            select(ours, tokios).await,
            futures::future::Either::Left(_)
        ));
    });
}

#[test]
fn block_on_drops_tokios_tasks_and_passes_a_panic_on() {
    let journal = Journal::new();
    let message = panic_of(|| {
        tokio1::block_on(async {
            tokio::spawn(hold(journal.witness()));
            join_all([both_kinds_get_on(), both_kinds_get_on()]).await;
            panic!("given up");
        })
    });
    assert_eq!(message, "given up");
    assert_eq!(journal.entries(), [thread::current().id()]);
}

#[test]
fn groups_come_and_go_inside_another_runtime() {
    let outer = tokio::runtime::Builder::new_current_thread().build();
    outer.unwrap().block_on(async {
        drop(tokio_group(2));
        let group = tokio_group(2);
        group.spawn_with(both_kinds_get_on).await.unwrap();
        group.spawn(pending::<()>()).abort();
        assert!(group.shutdown_gracefully().await.is_clean());
        assert_says(panic_of(|| tokio1::block_on(async {})), "within a runtime");
    });
}

#[test]
fn a_runner_gives_tokio_to_the_set_up_and_the_workers() {
    crate::support::isolated(&[], || {
        let ran = Runner::new().with_tokio().run(async |groups| {
            both_kinds_get_on().await;
            groups.workers().on_each_loop(both_kinds_get_on).await?;
            std::io::Result::Ok(groups.workers().shutdown_gracefully())
        });
        ran.unwrap();
        let mixed = Runner::new().with_tokio().workers(group(1));
        let refused = mixed.run(async |_| std::io::Result::Ok(()));
        assert_says(refused.unwrap_err(), "built without");
    });
}
