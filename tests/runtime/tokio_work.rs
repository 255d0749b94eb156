//! tokio's work in a drain, and our calls inside tokio's tasks.

use std::io;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;

use loopgroup::net::TcpChannel;
use loopgroup::task::{spawn_local, yield_now};
use loopgroup::{LoopLocal, Runner, ServerBootstrap, block_on};
use tokio::runtime::{Builder, Handle};

use crate::fixtures::*;
use crate::support::{PATIENCE, isolated, run};

/// Starts a job of tokio's that goes on for a while after its loop has dropped tokio's tasks.
fn save_late(saved: impl FnOnce() + Send + 'static) {
    let (alive, dropped) = mpsc::channel::<()>();
    let handle = Handle::current();
    let (begin, begun) = mpsc::channel();
    handle.spawn_blocking(move || {
        begin.send(()).unwrap();
        let _ = dropped.recv();
        // That is longer than a job gets once the drain's time is up.
        thread::sleep(ms(300));
        saved();
    });
    begun.recv().unwrap();
    loopgroup::task::Builder::new()
        .background(true)
        .spawn_local(hold(alive));
}

#[test]
fn run_waits_for_tokios_jobs_on_the_workers_and_on_its_own_loop() {
    isolated(&[], || {
        let journal = Journal::new();
        let workers = builder(1).with_tokio().build().unwrap();
        let ran = Runner::new()
            .with_tokio()
            .workers(workers)
            .run(async |groups| {
                let (worker, hook) = (journal.noting("worker"), journal.noting("hook"));
                groups.workers().submit(|| save_late(worker)).await?;
                groups.after_drain(async || {
                    save_late(hook);
                    Ok(())
                });
                groups.stop();
                io::Result::Ok(())
            });
        ran.unwrap();
        assert_eq!(journal.entries(), ["worker", "hook"]);
    });
}

/// Spawns tasks of tokio's that take turns at a lock, as queries do at a pool.
fn queue_up(count: usize, saved: &Arc<AtomicUsize>) {
    let pool = Arc::new(tokio::sync::Mutex::new(()));
    for _ in 0..count {
        let (pool, saved) = (pool.clone(), saved.clone());
        tokio::spawn(async move {
            let _connection = pool.lock().await;
            tokio::time::sleep(ms(2)).await;
            saved.fetch_add(1, Ordering::Relaxed);
        });
    }
}

#[test]
fn run_waits_for_tokios_tasks_on_the_workers_and_on_its_own_loop() {
    isolated(&[], || {
        for on_workers in [true, false] {
            let saved = Arc::new(AtomicUsize::new(0));
            let ran = Runner::new().with_tokio().run(async |groups| {
                let saved = saved.clone();
                let start = move || queue_up(60, &saved);
                match on_workers {
                    true => groups.workers().submit(start).await?,
                    false => start(),
                }
                groups.stop();
                io::Result::Ok(())
            });
            ran.unwrap();
            assert_eq!(saved.load(Ordering::Relaxed), 60);
        }
    });
}

#[test]
fn a_writer_of_tokios_has_more_than_a_second_for_its_backlog_and_an_idle_task_is_logged() {
    isolated(&[], || {
        let (log, saved) = (capture_log(), Arc::new(AtomicUsize::new(0)));
        let ran = Runner::new().with_tokio().run(async |groups| {
            let (saved, began) = (saved.clone(), tokio::time::Instant::now());
            tokio::spawn(std::future::pending::<()>());
            tokio::spawn(async move {
                for row in 1..=15 {
                    tokio::time::sleep_until(began + ms(100) * row).await;
                    saved.fetch_add(1, Ordering::Relaxed);
                }
            });
            groups.stop();
            io::Result::Ok(())
        });
        ran.unwrap();
        assert_eq!(saved.load(Ordering::Relaxed), 15);
        assert_says(
            log.entries().concat(),
            "dropped 1 of tokio's tasks, and nothing else",
        );
    });
}

#[test]
fn a_drain_that_runs_out_of_time_while_tokios_tasks_are_ending_is_not_clean() {
    let workers = builder(1).with_tokio().shutdown_timeout(ms(5000));
    let workers = workers.build().unwrap();
    run(workers.submit(|| queue_up(10_000, &Arc::default()))).unwrap();
    let report = run(workers.shutdown_gracefully());
    assert!(!report.is_clean());
    assert_says(report, "the work of tokio's tasks");
}

#[test]
fn a_job_that_outlasts_the_drain_on_runs_own_loop_is_an_error() {
    isolated(&[], || {
        let (_release, released) = mpsc::channel::<()>();
        let workers = builder(1).with_tokio().shutdown_timeout(ms(10));
        let runner = Runner::new().with_tokio().workers(workers.build().unwrap());
        let ran = runner.run(async |groups| {
            let (begin, begun) = tokio::sync::oneshot::channel();
            tokio::task::spawn_blocking(move || (begin.send(()), released.recv()));
            begun.await.unwrap();
            groups.stop();
            io::Result::Ok(())
        });
        assert_says(ran.unwrap_err(), "a blocking job of tokio's");
    });
}

#[test]
fn what_a_server_and_a_clean_up_have_captured_is_dropped_in_tokios_context() {
    let (boss, workers) = (group(1), builder(1).with_tokio().build().unwrap());
    let journal = Journal::new();
    let witness = || {
        let journal = journal.clone();
        Arc::new(on_drop(move || journal.note(Handle::try_current().is_ok())))
    };
    let (in_handler, in_filter, in_clean_up) = (witness(), witness(), witness());
    let bootstrap = ServerBootstrap::new(&boss, &workers)
        .child_attribute(witness())
        .accept_filter(move |_| Arc::strong_count(&in_filter) > 0)
        .child_handler(async move |_: TcpChannel| {
            drop(in_handler);
            Ok(())
        });
    run(bootstrap.bind("127.0.0.1:0")).unwrap();
    drop(bootstrap);
    let clean_up = async move |_: Rc<()>| drop(in_clean_up);
    let made = LoopLocal::with_clean_up(&workers, async || io::Result::Ok(()), clean_up);
    run(made).unwrap();
    assert!(run(workers.shutdown_gracefully()).is_clean());
    assert_eq!(journal.entries(), [true; 4]);
}

#[test]
fn block_on_inside_a_task_of_tokios_is_not_stopped_by_that_tasks_budget() {
    async fn lock_often() {
        let lock = tokio::sync::Mutex::new(());
        for _ in 0..500 {
            drop(lock.lock().await);
        }
        yield_now().await;
    }

    let blocks = || async {
        block_on(async {
            lock_often().await;
            spawn_local(lock_often()).await.unwrap();
        })
    };
    let (finish, finished) = mpsc::channel();
    thread::spawn(move || {
        for mut builder in [Builder::new_current_thread(), Builder::new_multi_thread()] {
            let runtime = builder.worker_threads(1).build().unwrap();
            runtime.block_on(blocks());
            runtime.block_on(runtime.spawn(blocks())).unwrap();
        }
        finish.send(())
    });
    finished.recv_timeout(PATIENCE).unwrap();
}

#[test]
fn our_yield_in_a_task_of_tokios_gives_the_loop_its_turn() {
    let group = builder(1).with_tokio().build().unwrap();
    let yields = group.spawn_with(async || {
        let count = async {
            let (has_run, mut yields) = (Arc::new(AtomicBool::new(false)), 0);
            let raise = has_run.clone();
            spawn_local(async move { raise.store(true, Ordering::Relaxed) });
            while !has_run.load(Ordering::Relaxed) {
                yield_now().await;
                yields += 1;
            }
            yields
        };
        tokio::spawn(count).await.unwrap()
    });
    let yields = run(yields).unwrap();
    assert!(yields <= 2, "{yields} yields");
}
