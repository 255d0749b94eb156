//! Spawning, joining and aborting.

use std::cell::Cell;
use std::future::pending;
use std::rc::Rc;
use std::{io, thread};

use futures::channel::oneshot;
use futures::task::{LocalSpawnExt, Spawn, SpawnExt};
use loopgroup::task::{self, AbortHandle, JoinHandle, LocalSpawner, spawn_local, yield_now};
use loopgroup::{EventLoop, EventLoopGroup, Shutdown, SpawnError, time};
use tokio_test::{assert_pending, assert_ready_ok};

use crate::fixtures::*;
use crate::support::{eventually, run};

const _: fn() = || {
    fn travels<T: Send + Sync + Unpin>() {}
    fn is_error<T: std::error::Error + Send + Sync + Into<io::Error>>() {}
    travels::<(EventLoop, EventLoopGroup, Shutdown, AbortHandle)>();
    travels::<(JoinHandle<u8>, time::Sleep, time::Interval)>();
    is_error::<SpawnError>();
    is_error::<task::JoinError>();
    is_error::<time::Elapsed>();
};

#[test]
fn a_task_stays_on_one_thread_whoever_wakes_it() {
    let (group, others) = (group(2), group(2));
    for event_loop in group.loops() {
        let others = others.clone();
        let task = event_loop.spawn_with(async move || {
            let not_send = Rc::new(Journal::new());
            for _ in 0..10 {
                others.submit(|| {}).await.unwrap();
                not_send.note(thread::current().id());
                time::sleep(ms(1)).await;
                not_send.note(thread::current().id());
            }
            not_send.entries()
        });
        assert_eq!(run(task).unwrap(), [thread_of(event_loop); 20]);
    }
}

#[test]
fn a_thread_knows_its_own_loop_only() {
    let group = group(2);
    let loops = group.loops().to_vec();
    assert_eq!(EventLoop::current(), None);
    assert!(!loops[0].in_event_loop());
    let seen = move || {
        (
            current(),
            loops[0].in_event_loop(),
            loops[1].in_event_loop(),
        )
    };
    let seen = run(group.loops()[1].submit(seen)).unwrap();
    assert_eq!(seen, (group.loops()[1].clone(), false, true));
}

#[test]
fn nothing_of_a_local_task_need_be_send() {
    let value = Rc::new(7);
    let from_spawn_local = run(async { spawn_local(async { value }).await });
    assert_eq!(*from_spawn_local.unwrap(), 7);
    let with_on_own_loop = run(async {
        let task = current().spawn_with(async || {
            let value = Rc::new(8);
            yield_now().await;
            *value
        });
        task.await
    });
    assert_eq!(with_on_own_loop.unwrap(), 8);
}

#[test]
fn what_needs_a_loop_says_what_to_do_without_one() {
    let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
    let error = loopgroup::net::UdpChannel::from_std(socket).unwrap_err();
    for message in [
        error.to_string(),
        panic_of(|| spawn_local(async {})),
        panic_of(|| task::spawn_blocking(|| {})),
        panic_of(|| tokio_test::task::spawn(time::sleep(HOUR)).poll()),
        panic_of(|| tokio_test::task::spawn(loopgroup::shutting_down()).poll()),
        panic_of(time::pause),
    ] {
        assert_says(&message, "needs an event loop");
        assert_says(&message, "inside `loopgroup::block_on`");
    }
}

#[test]
fn each_submitters_closures_run_in_order() {
    let (group, journal) = (group(1), Journal::new());
    let submit_all = |submitter| {
        let (event_loop, journal) = (group.next(), journal.clone());
        move || (0..3000).for_each(|n| event_loop.execute(journal.noting((submitter, n))).unwrap())
    };
    group.execute(submit_all(0)).unwrap();
    thread::scope(|scope| {
        scope.spawn(submit_all(1));
        scope.spawn(submit_all(2));
    });
    assert!(run(group.shutdown_gracefully()).is_clean());
    for submitter in 0..3 {
        let own = journal.entries().into_iter().filter(|e| e.0 == submitter);
        assert!(own.map(|(_, n)| n).eq(0..3000));
    }
}

#[test]
fn on_its_own_loop_dispatch_runs_at_once_and_execute_queues() {
    let journal = Journal::new();
    run(async {
        current().execute(journal.noting("executed")).unwrap();
        current().dispatch(journal.noting("dispatched")).unwrap();
        journal.note("went on");
        yield_now().await;
    });
    assert_eq!(journal.entries(), ["dispatched", "went on", "executed"]);
}

#[test]
fn dispatch_from_another_thread_queues() {
    let (group, journal) = (group(1), Journal::new());
    let witness = journal.witness();
    group.next().dispatch(|| drop(witness)).unwrap();
    let loop_thread = thread_of(&group.next());
    assert_eq!(journal.entries(), [loop_thread]);
}

#[test]
fn yielding_tasks_take_turns() {
    let journal = Journal::new();
    let take_turns = async |name, journal: Journal<char>| {
        for _ in 0..3 {
            journal.note(name);
            yield_now().await;
        }
    };
    run(async {
        spawn_local(take_turns('a', journal.clone()));
        spawn_local(take_turns('b', journal.clone())).await.unwrap();
    });
    assert_eq!(String::from_iter(journal.entries()), "ababab");
}

#[test]
fn dropping_a_handle_lets_the_task_go_on() {
    let group = group(1);
    let ((ask, asked), (answer, answered)) = (oneshot::channel(), oneshot::channel());
    drop(group.spawn(async { answer.send(asked.await) }));
    settle(&group.next());
    ask.send(7).unwrap();
    assert_eq!(run(answered), Ok(Ok(7)));
}

#[test]
fn a_handle_wakes_its_latest_waiter_and_keeps_no_waker() {
    let group = group(1);
    let release = block(&group.next());
    let mut handle = group.submit(|| 7);
    let (mut first, mut second) = (tokio_test::task::spawn(()), tokio_test::task::spawn(()));
    assert_pending!(first.enter(|cx, _| std::pin::pin!(&mut handle).poll(cx)));
    assert_pending!(second.enter(|cx, _| std::pin::pin!(&mut handle).poll(cx)));
    assert!(!handle.is_finished());
    drop(release);
    settle(&group.next());
    assert!(second.is_woken() && handle.is_finished());
    let output = assert_ready_ok!(second.enter(|cx, _| std::pin::pin!(&mut handle).poll(cx)));
    assert_eq!(output, 7);
    assert_eq!((first.waker_ref_count(), second.waker_ref_count()), (1, 1));
}

#[test]
fn an_abort_from_another_thread_drops_the_future_on_its_loop() {
    let (group, drops) = (group(1), Journal::new());
    let (first, second) = (drops.witness(), drops.witness());
    let tasks = [
        group.spawn(hold(first)),
        group.spawn_with(async || hold(Rc::new(second)).await),
    ];
    settle(&group.next());
    for task in tasks {
        task.abort();
        assert!(run(task).unwrap_err().is_cancelled());
    }
    assert_eq!(drops.entries(), [thread_of(&group.next()); 2]);
}

#[test]
fn an_abort_that_races_the_start_of_a_poll_is_not_lost() {
    // A loop that never sleeps takes each task at once, so the aborts fall all around that moment.
    let group = builder(1).busy_poll(crate::support::NEVER).build().unwrap();
    for _ in 0..100 {
        let race = |spins| {
            let task = group.spawn(hold(()));
            let abort = task.abort_handle();
            (0..spins).for_each(|_| std::hint::spin_loop());
            abort.abort();
            task
        };
        let tasks: Vec<_> = (0..100).map(race).collect();
        let ended = run(futures::future::join_all(tasks));
        assert!(ended.into_iter().all(|it| it.unwrap_err().is_cancelled()));
    }
    terminate(&group);
}

#[test]
fn an_abort_handle_travels_though_the_output_cannot() {
    run(async {
        let task = spawn_local(pending::<Rc<()>>());
        let abort = task.abort_handle();
        yield_now().await;
        thread::spawn(move || abort.abort());
        assert!(task.await.unwrap_err().is_cancelled());
    });
}

#[test]
fn an_abort_prevents_a_first_poll_and_spares_a_finished_task() {
    run(async {
        let polled = Rc::new(Cell::new(false));
        let flag = polled.clone();
        let (early, late) = (
            spawn_local(async move { flag.set(true) }),
            spawn_local(async { 7 }),
        );
        early.abort();
        yield_now().await;
        late.abort();
        assert!(early.await.unwrap_err().is_cancelled() && !polled.get());
        assert_eq!(late.await.unwrap(), 7);
    });
}

#[test]
fn a_loop_at_its_limit_says_full_and_later_shut_down() {
    let group = builder(1).max_pending_tasks(3).build().unwrap();
    let release = block(&group.next());
    let accepted = [(); 3].map(|()| group.submit(|| {}));
    let error = group.execute(|| {}).unwrap_err();
    assert!(error.is_full() && !error.is_shut_down());
    assert_says(&error, "test-0 is full: its limit is 3 pending tasks");
    assert_eq!(io::Error::from(error).kind(), io::ErrorKind::QuotaExceeded);
    let rejected = run(group.spawn(async {})).unwrap_err();
    assert!(rejected.rejection().unwrap().is_full());

    accepted[0].abort();
    drop(release);
    run(futures::future::join_all(accepted));
    let release = block(&group.next());
    (0..3).for_each(|_| group.execute(|| {}).unwrap());
    drop(release);

    terminate(&group);
    let error = group.execute(|| {}).unwrap_err();
    assert!(error.is_shut_down() && !error.is_full());
    assert_says(error, "test-0 has shut down");
}

#[test]
fn the_limit_bounds_neither_live_tasks_nor_wake_ups() {
    let group = builder(1).max_pending_tasks(2).build().unwrap();
    let start_one = |_| {
        let (wake, woken) = oneshot::channel();
        let task = group.spawn(woken);
        settle(&group.next());
        (wake, task)
    };
    let (wakes, tasks): (Vec<_>, Vec<_>) = (0..50).map(start_one).unzip();
    let release = block(&group.next());
    wakes.into_iter().for_each(|wake| wake.send(()).unwrap());
    drop(release);
    assert_eq!(
        run(futures::future::try_join_all(tasks)).unwrap(),
        [Ok(()); 50]
    );
}

#[test]
fn groups_and_loops_are_spawners_for_the_futures_crate() {
    let group = group(1);
    let spawners: [&dyn Spawn; 2] = [&group, &group.next()];
    for spawner in spawners {
        assert_eq!(run(spawner.spawn_with_handle(async { 7 }).unwrap()), 7);
    }
    terminate(&group);
    for spawner in spawners {
        assert!(spawner.status().is_err());
        assert!(
            SpawnExt::spawn(spawner, async {})
                .unwrap_err()
                .is_shutdown()
        );
    }
}

#[test]
fn the_current_loop_is_a_local_spawner_for_as_long_as_it_runs() {
    assert!(LocalSpawner::current().is_none());
    let spawner = run(async {
        let spawner = LocalSpawner::current().unwrap();
        let task = spawner.spawn_local_with_handle(async { Rc::new(7) });
        assert_eq!(*task.unwrap().await, 7);
        spawner
    });
    assert!(run(async { spawner.spawn_local(async {}) }).is_err());
}

#[test]
fn a_finished_task_lets_go_of_its_future_though_its_handle_is_kept() {
    let (group, drops) = (group(1), Journal::new());
    let witness = drops.witness();
    let task = group.spawn(std::future::poll_fn(move |_| {
        let _kept = &witness;
        std::task::Poll::Ready(())
    }));
    eventually("it finishes", || task.is_finished());
    assert_eq!(drops.entries().len(), 1);
}
