//! Races against the end of a loop. A mistake here aborts or leaks, so the tests are isolated.

use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, Barrier, mpsc};
use std::task::{Poll, Waker};
use std::{process, thread};

use futures::channel::oneshot;
use futures::future::join_all;
use futures::{AsyncReadExt, FutureExt};
use loopgroup::net::UnixChannel;
use loopgroup::task::spawn_local;
use loopgroup::time::sleep;

use crate::fixtures::*;
use crate::support::{descriptors, eventually, isolated, run, thread_names};

#[test]
fn a_foreign_thread_may_wake_and_drop_wakers_during_and_after_shutdown() {
    isolated(&[], || {
        for round in 0..2000 {
            let (group, drops, (share, shared)) = (group(1), Journal::new(), mpsc::channel());
            for _ in 0..4 {
                let (witness, mut share) = (drops.witness(), Some(share.clone()));
                let parked = poll_fn(move |cx| {
                    if let Some(share) = share.take() {
                        share
                            .send((cx.waker().clone(), thread::current().id()))
                            .unwrap();
                    }
                    Poll::<()>::Pending
                });
                group.spawn_with(async || (Rc::new(witness), parked.await).1);
            }
            let (mut wakers, threads): (Vec<Waker>, Vec<_>) = shared.iter().take(4).unzip();
            let mut terminated = Box::pin(group.terminated());
            group.shutdown_now();
            for _ in 0..round % 200 {
                wakers.iter().for_each(Waker::wake_by_ref);
            }
            wakers.drain(..2).for_each(Waker::wake);
            run(&mut terminated).unwrap();
            wakers.pop().unwrap().wake();
            assert_eq!(drops.entries(), threads);
        }
    });
}

#[test]
fn a_destructor_may_spawn_wake_and_drop_a_socket_and_a_timer() {
    isolated(&[], || {
        let (group, (tell, told)) = (group(1), mpsc::channel());
        let (wake, woken) = oneshot::channel::<()>();
        group.spawn_with(async move || {
            let ((mut socket, peer), mut timer) = (UnixChannel::pair().unwrap(), sleep(HOUR));
            assert!(socket.read(&mut [0]).now_or_never().is_none());
            assert!((&mut timer).now_or_never().is_none());
            hold(on_drop(move || {
                drop((wake, socket, peer, timer));
                let spawned = [spawn_local(async {}), current().spawn(async {})];
                tell.send((spawned, UnixChannel::pair().is_err())).unwrap();
            }))
            .await;
        });
        let sibling = group.spawn(woken);
        settle(&group.next());
        terminate(&group);

        let (spawned, channel_refused) = told.try_recv().unwrap();
        for result in run(join_all(spawned)) {
            assert!(result.unwrap_err().rejection().unwrap().is_shut_down());
        }
        assert!(channel_refused && run(sibling).unwrap_err().is_cancelled());
        let left = group.metrics();
        assert_eq!(
            [left.panics, left.channels, left.timers, left.tasks_live],
            [0; 4]
        );
    });
}

#[test]
fn two_hundred_groups_leave_no_descriptor_thread_or_future_behind() {
    isolated(&[], || {
        let threads = || thread_names(process::id()).len();
        let (before, drops, mut kept) = ((descriptors(), threads()), Journal::new(), Vec::new());
        for _ in 0..200 {
            let group = builder(2).stall_threshold(HOUR).build().unwrap();
            let [a, b, c] = [(); 3].map(|()| drops.witness());
            group.spawn(async {
                let (mut socket, _peer) = UnixChannel::pair().unwrap();
                hold((socket.read(&mut [0]).await, a)).await;
            });
            group.spawn(sleep(HOUR).then(|()| hold(b)));
            group.spawn(hold(c));
            group.loops().iter().for_each(settle);
            terminate(&group);
            kept.push(group);
        }
        assert_eq!(drops.entries().len(), 600);
        eventually("all is given back", || (descriptors(), threads()) == before);
    });
}

#[test]
fn every_handle_resolves_though_threads_spawn_during_and_after_shutdown() {
    isolated(&[], || {
        for round in 0..100 {
            let (group, drops, start) = (group(2), Journal::new(), Barrier::new(3));
            let spawn_many = || {
                start.wait();
                [(); 100].map(|()| {
                    let witness = drops.witness();
                    group.spawn_with(async || drop(witness))
                })
            };
            let mut handles = thread::scope(|scope| {
                let spawners = [scope.spawn(spawn_many), scope.spawn(spawn_many)];
                start.wait();
                group.shutdown_within(ms(round % 2));
                Vec::from_iter(spawners.into_iter().flat_map(|s| s.join().unwrap()))
            });
            run(group.terminated()).unwrap();
            handles.push(group.submit(|| {}));
            assert!(handles.iter().all(|handle| handle.is_finished()));
            assert!(run(join_all(handles)).last().unwrap().is_err());
            assert_eq!(
                (drops.entries().len(), group.metrics().tasks_live),
                (200, 0)
            );
        }
    });
}

#[test]
fn a_group_is_freed_though_its_report_names_its_loop() {
    let held = Arc::new(());
    let by_the_hook = held.clone();
    let group = builder(1).on_thread_start(move |_| _ = by_the_hook.clone());
    let group = group.build().unwrap();
    group.spawn(std::future::pending::<()>());
    assert!(!run(group.shutdown_within(ms(1))).is_clean());
    drop(group);
    eventually("the hook is dropped", || Arc::strong_count(&held) == 1);
}
