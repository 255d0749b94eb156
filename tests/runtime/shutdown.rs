//! The steps of a graceful shutdown.

use std::pin::Pin;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::future::try_join_all;
use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::UnixChannel;
use loopgroup::task::{self, spawn_local};
use loopgroup::{State, shutting_down, time};
use tokio_test::{assert_pending, assert_ready};

use crate::fixtures::*;
use crate::support::{PATIENCE, run};

#[test]
fn a_group_and_its_loop_go_through_five_states() {
    let group = group(1);
    let states = || [group.state(), group.next().state()];
    assert_eq!(states(), [State::NotStarted; 2]);
    let release = block(&group.next());
    assert_eq!(states(), [State::Running; 2]);
    drop(group.shutdown_gracefully());
    assert_eq!(states(), [State::ShuttingDown; 2]);
    group.execute(|| {}).unwrap();
    group.shutdown_now();
    assert_eq!(states(), [State::ShutDown; 2]);
    assert!(group.execute(|| {}).unwrap_err().is_shut_down());
    drop(release);
    run(group.terminated()).unwrap();
    assert_eq!(states(), [State::Terminated; 2]);
}

#[test]
fn every_task_is_told_and_can_still_sleep_do_io_and_spawn() {
    let group = group(2);
    let wind_up = |n| async move {
        shutting_down().await;
        time::sleep(ms(2)).await;
        let (mut near, mut far) = UnixChannel::pair().unwrap();
        current().spawn(async move { far.write_all(&[n]).await });
        let mut read = [0];
        near.read_exact(&mut read).await.unwrap();
        read[0]
    };
    let tasks = [0, 1, 2, 3].map(|n| group.spawn(wind_up(n)));
    group.loops().iter().for_each(settle);
    assert!(tasks.iter().all(|task| !task.is_finished()));
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(run(try_join_all(tasks)).unwrap(), [0, 1, 2, 3]);
}

#[test]
fn until_shutdown_gives_the_output_before_a_shutdown_and_none_from_then_on() {
    let group = group(1);
    let task = group.spawn(async {
        let before = loopgroup::until_shutdown(async { 1 }).await;
        let during = loopgroup::until_shutdown(std::future::pending::<i32>()).await;
        [before, during, shutting_down().race(async { 3 }).await]
    });
    settle(&group.next());
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(run(task).unwrap(), [Some(1), None, None]);
}

#[test]
fn shutting_down_wakes_its_latest_waiter_and_keeps_no_waker() {
    let group = group(1);
    let bound = group.submit(|| {
        [(); 2].map(|()| {
            let mut signal = shutting_down();
            assert!(!signal.has_begun());
            signal
        })
    });
    let [mut kept, mut dropped] = run(bound).unwrap();
    let (mut first, mut second) = (tokio_test::task::spawn(()), tokio_test::task::spawn(()));
    assert_pending!(first.enter(|cx, _| Pin::new(&mut dropped).poll(cx)));
    assert_pending!(first.enter(|cx, _| Pin::new(&mut kept).poll(cx)));
    assert_pending!(second.enter(|cx, _| Pin::new(&mut kept).poll(cx)));
    drop(dropped);
    assert_eq!(first.waker_ref_count(), 1);
    group.shutdown_gracefully();
    assert!(second.is_woken() && !first.is_woken() && kept.has_begun());
    assert_ready!(second.enter(|cx, _| Pin::new(&mut kept).poll(cx)));
}

#[test]
fn listeners_on_the_group_and_those_that_feed_it_close() {
    for stopped in 0..2 {
        let groups = [group(1), group(1)];
        let server = echo_server(&groups[0], &groups[1]);
        greet(server.local_addr());
        assert!(run(groups[stopped].shutdown_gracefully()).is_clean());
        run(server.closed());
        assert_eq!(groups[1 - stopped].state(), State::Running);
    }
}

#[test]
fn loops_stop_together_since_a_task_may_need_another() {
    let group = group(3);
    let [first, idle, unstarted] = [0, 1, 2].map(|index| group.loops()[index].clone());
    settle(&idle);
    let task = first.spawn(async move {
        shutting_down().await;
        time::sleep(ms(60)).await;
        try_join_all([idle.submit(|| 1), unstarted.submit(|| 2)]).await
    });
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(run(task).unwrap().unwrap(), [1, 2]);
}

#[test]
fn work_that_hops_between_loops_is_never_taken_for_done() {
    fn hop(loops: [loopgroup::EventLoop; 2], left: usize, done: oneshot::Sender<()>) {
        match left {
            0 => done.send(()).unwrap(),
            _ => drop(
                loops[left % 2]
                    .clone()
                    .submit(move || hop(loops, left - 1, done)),
            ),
        }
    }
    let (group, (done, is_done)) = (group(2), oneshot::channel());
    hop([group.next(), group.next()], 3000, done);
    assert!(run(group.shutdown_gracefully()).is_clean());
    run(is_done).unwrap();
}

#[test]
fn a_background_task_runs_as_long_as_others_do_and_is_not_waited_for() {
    let (group, (ask, asked)) = (group(2), oneshot::channel::<oneshot::Sender<u8>>());
    let service = task::Builder::new().background(true);
    let service = service.spawn(&group.next(), async {
        hold(asked.await.unwrap().send(7)).await;
    });
    let client = group.spawn(async {
        shutting_down().await;
        time::sleep(ms(30)).await;
        let (answer, answered) = oneshot::channel();
        ask.send(answer).unwrap();
        answered.await
    });
    assert!(run(group.shutdown_within(Duration::MAX)).is_clean());
    assert_eq!(run(client).unwrap(), Ok(7));
    assert!(run(service).unwrap_err().is_cancelled());
}

#[test]
fn work_is_taken_during_the_quiet_period_and_the_timeout_still_holds() {
    let group = builder(1).quiet_period(HOUR).build().unwrap();
    let shutdown = group.shutdown_gracefully();
    thread::sleep(ms(30));
    assert_eq!(run(group.submit(|| 7)).unwrap(), 7);
    group.shutdown_within(ms(10));
    assert_eq!(run(shutdown).cut_tasks().count(), 0);
}

#[test]
fn the_quiet_period_counts_from_the_last_task() {
    let group = builder(1).quiet_period(ms(80)).build().unwrap();
    let last = group.spawn(async {
        shutting_down().await;
        time::sleep(ms(40)).await;
        Instant::now()
    });
    assert!(run(group.shutdown_gracefully()).is_clean());
    let ended = Instant::now();
    assert!(ended - run(last).unwrap() >= ms(80));
}

#[test]
fn hooks_run_once_in_order_on_the_loop_and_their_tasks_are_waited_for() {
    let (group, journal) = (group(1), Journal::new());
    let (event_loop, last) = (group.next(), journal.noting("task"));
    event_loop.on_shutdown(journal.noting("first")).unwrap();
    event_loop.on_shutdown(|| panic!("stops no other")).unwrap();
    let spawns = || drop(spawn_local(async { (time::sleep(ms(30)).await, last()) }));
    event_loop.on_shutdown(spawns).unwrap();
    event_loop.on_shutdown(journal.noting("second")).unwrap();
    group.shutdown_gracefully();
    assert!(event_loop.on_shutdown(|| {}).unwrap_err().is_shut_down());
    assert!(run(group.shutdown_gracefully()).is_clean());
    assert_eq!(journal.entries(), ["first", "second", "task"]);
}

#[test]
fn shutdown_now_runs_hooks_and_does_not_report_them_as_cut() {
    for _ in 0..50 {
        let (group, journal) = (group(1), Journal::new());
        group.next().on_shutdown(journal.noting("hook")).unwrap();
        let report = run(group.shutdown_now());
        assert_eq!(report.cut_tasks().count(), 0, "{report}");
        run(group.terminated()).unwrap();
        assert_eq!(journal.entries(), ["hook"]);
    }
}

#[test]
fn a_second_caller_does_not_end_the_shutdown_before_the_hooks_are_queued() {
    let ((enter, entered), (release, released)) = (mpsc::channel(), mpsc::channel::<()>());
    let released = std::sync::Mutex::new(released);
    let group = builder(2).thread_factory(move |thread| {
        enter.send(()).unwrap();
        let _ = released.lock().unwrap().recv();
        thread.builder().spawn(|| thread.run()).map(drop)
    });
    let group = group.build().unwrap();
    group.loops()[1].on_shutdown(|| {}).unwrap();
    thread::scope(|scope| {
        scope.spawn(|| group.shutdown_gracefully());
        entered.recv_timeout(PATIENCE).unwrap();
        group.shutdown_gracefully();
        thread::sleep(ms(50));
        let state = group.loops()[0].state();
        drop(release);
        assert_eq!(state, State::ShuttingDown);
    });
    run(group.terminated()).unwrap();
}

#[test]
fn a_slow_stop_hook_is_waited_for_until_the_timeout() {
    let group = builder(1).on_thread_stop(|_| thread::sleep(ms(400)));
    let group = group.build().unwrap();
    settle(&group.next());
    let report = run(group.shutdown_gracefully());
    assert!(report.is_clean(), "{report}");
    assert_eq!(group.state(), State::Terminated);
}

#[test]
fn a_task_may_start_its_own_groups_shutdown_but_not_await_it() {
    let group = group(1);
    let (own, terminated) = (group.clone(), group.terminated());
    let awaits_the_end = group.spawn(terminated);
    let awaits_the_report = group.spawn(async move { own.shutdown_gracefully().await });
    let advice = "start the shutdown without `.await`";
    assert_says(run(awaits_the_end).unwrap_err(), advice);
    assert_says(run(awaits_the_report).unwrap_err(), advice);
    run(group.terminated()).unwrap();
}

#[test]
fn dropping_the_last_handle_starts_a_graceful_shutdown_without_blocking() {
    let group = group(1);
    let (event_loop, terminated, last) = (group.next(), group.terminated(), group.clone());
    let release = block(&event_loop);
    let queued = group.submit(|| 7);
    drop(group);
    assert_eq!(event_loop.state(), State::Running);
    drop(last);
    assert_eq!(event_loop.state(), State::ShuttingDown);
    drop(release);
    run(terminated).unwrap();
    assert_eq!(run(queued).unwrap(), 7);
}

#[test]
fn the_last_handle_may_be_dropped_on_its_own_loop() {
    let group = group(1);
    let terminated = group.terminated();
    run(group.next().submit(move || drop(group))).unwrap();
    run(terminated).unwrap();
}

#[test]
fn a_listening_server_keeps_its_group_alive() {
    let group = group(1);
    let (event_loop, terminated) = (group.next(), group.terminated());
    let server = echo_server(&group, &group);
    drop(group);
    assert_eq!(event_loop.state(), State::Running);
    run(server.close());
    run(terminated).unwrap();
}
