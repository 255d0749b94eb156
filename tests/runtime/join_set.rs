//! Sets of tasks.

use std::future::pending;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Wake, Waker};

use futures::channel::oneshot;
use loopgroup::task::{JoinSet, spawn_local, yield_now};
use loopgroup::time::sleep;
use tokio_test::{assert_pending, task};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn tasks_are_joined_in_the_order_in_which_they_ended() {
    paused(async {
        let mut set = JoinSet::new();
        for delay in [30, 10, 20] {
            set.spawn_local(async move {
                sleep(ms(delay)).await;
                Rc::new(delay)
            });
        }
        assert!(set.try_join_next().is_none());
        sleep(ms(25)).await;
        assert_eq!(set.len(), 3);
        assert_eq!(*set.try_join_next().unwrap().unwrap(), 10);
        assert_eq!(set.join_all().await, [20, 30].map(Rc::new));
    });
}

#[test]
fn every_kind_of_task_and_of_ending_comes_with_its_id() {
    let (live, stopped) = (group(1), group(1));
    terminate(&stopped);
    run(async {
        let (mut set, ended) = (JoinSet::new(), spawn_local(async { "ended" }));
        yield_now().await;
        let aborted = set.spawn(pending());
        aborted.abort();
        let mut expected = [
            (aborted, "cancelled"),
            (set.insert(ended), "ended"),
            (set.spawn(async { "here" }), "here"),
            (set.spawn_on(async { "there" }, &live.next()), "there"),
            (set.spawn_blocking(|| "blocking"), "blocking"),
            (set.spawn(async { panic!("oops") }), "oops"),
            (set.spawn_on(pending(), &stopped.next()), "rejected"),
        ]
        .map(|(handle, text)| (handle.id(), text))
        .to_vec();
        while let Some((id, result)) = set.join_next_with_id().await {
            let position = expected.iter().position(|(known, _)| *known == id);
            assert_says(format!("{result:?}"), expected.remove(position.unwrap()).1);
        }
        assert!(expected.is_empty() && set.is_empty());
    });
}

#[test]
fn the_drop_aborts_each_task_on_its_own_loop() {
    let (group, drops, mut set) = (group(1), Journal::new(), JoinSet::new());
    for _ in 0..2 {
        set.spawn_on(hold(drops.witness()), &group.next());
        settle(&group.next());
    }
    drop(set);
    settle(&group.next());
    assert_eq!(drops.entries(), [thread_of(&group.next()); 2]);
}

#[test]
fn abort_all_keeps_outputs_and_shutdown_waits_for_the_drops() {
    run(async {
        let (mut set, drops) = (JoinSet::new(), Journal::new());
        set.spawn(async {});
        set.spawn(pending());
        yield_now().await;
        set.abort_all();
        assert!(set.join_next().await.unwrap().is_ok());
        assert!(set.join_next().await.unwrap().unwrap_err().is_cancelled());

        set.spawn(hold(drops.witness()));
        set.spawn(hold(on_drop(|| panic!("in a destructor"))));
        set.shutdown().await;
        assert_eq!((drops.entries().len(), set.len()), (1, 0));
    });
}

#[test]
fn detached_tasks_go_on_and_are_not_taken_for_later_ones() {
    run(async {
        let (mut set, (done, is_done)) = (JoinSet::new(), oneshot::channel());
        set.spawn(async { done.send(()).unwrap() });
        set.detach_all();
        assert!(set.join_next().await.is_none());
        set.spawn(pending());
        is_done.await.unwrap();
        assert!(set.try_join_next().is_none());
        assert_eq!(set.len(), 1);
    });
}

#[test]
fn a_dropped_join_loses_nothing_and_only_the_latest_waker_is_kept() {
    run(async {
        let (mut set, mut joiners) = (JoinSet::new(), [task::spawn(()), task::spawn(())]);
        let unused = joiners[0].waker_ref_count();
        set.spawn(async { 7 });
        set.spawn(pending());
        for joiner in &mut joiners {
            assert_pending!(joiner.enter(|cx, _| std::pin::pin!(set.join_next()).poll(cx)));
        }
        yield_now().await;
        assert_eq!(joiners.each_ref().map(|it| it.is_woken()), [false, true]);
        assert_eq!(set.join_next().await.unwrap().unwrap(), 7);

        assert_pending!(joiners[0].enter(|cx, _| set.poll_join_next(cx)));
        drop(set);
        assert_eq!(joiners.map(|it| it.waker_ref_count()), [unused; 2]);
    });
}

#[test]
fn a_set_whose_tasks_have_always_ended_still_yields() {
    run(async {
        let mut set: JoinSet<_> = (0..1000).map(|_| spawn_local(async {})).collect();
        spawn_local(async {}).await.unwrap();
        let other = spawn_local(async {});
        while set.join_next().await.is_some() {}
        assert!(other.is_finished());
    });
}

/// A join that looked at every task would take five billion steps, and exhaust the test's patience.
#[test]
fn joining_one_of_a_hundred_thousand_tasks_leaves_the_others_alone() {
    const TASKS: usize = 100_000;
    run(async {
        let mut set = JoinSet::new();
        let handles = Vec::from_iter((0..TASKS).map(|_| set.spawn(pending::<()>())));
        for handle in handles.iter().rev() {
            handle.abort();
            assert_eq!(set.join_next_with_id().await.unwrap().0, handle.id());
        }
        assert!(current().metrics().polls < 4 * TASKS as u64);
    });
}

#[test]
fn tasks_that_end_while_a_plain_thread_inserts_them_are_joined_once_each() {
    let (group, mut set, mut outputs) = (group(2), JoinSet::new(), Vec::new());
    for n in 0..20_000 {
        set.spawn_on(async move { n }, &group.next());
        outputs.extend(set.try_join_next().map(Result::unwrap));
    }
    outputs.extend(futures::executor::block_on(set.join_all()));
    outputs.sort_unstable();
    assert!(outputs.into_iter().eq(0..20_000));
}

#[test]
fn a_graceful_shutdown_waits_for_the_tasks_and_a_cut_cancels_them() {
    let (drained, cut, mut set) = (group(1), group(1), JoinSet::new());
    set.spawn_on(async { loopgroup::shutting_down().await }, &drained.next());
    set.spawn_on(pending(), &cut.next());
    assert!(run(drained.shutdown_gracefully()).is_clean());
    terminate(&cut);
    assert!(set.try_join_next().unwrap().is_ok());
    assert!(set.try_join_next().unwrap().unwrap_err().is_cancelled());
}

#[test]
fn join_all_passes_a_panic_on_and_aborts_the_rest() {
    let (group, drops, mut set) = (group(1), Journal::new(), JoinSet::new());
    set.spawn_on(hold(drops.witness()), &group.next());
    set.spawn_on(async { panic!("oops") }, &group.next());
    assert_eq!(panic_of(|| run(set.join_all())), "oops");
    settle(&group.next());
    assert_eq!(drops.entries().len(), 1);

    let mut set = JoinSet::new();
    set.spawn_on(pending::<()>(), &group.next()).abort();
    assert_says(panic_of(|| run(set.join_all())), "cancelled");
}

#[test]
fn outputs_and_wakers_that_panic_cost_nothing_else() {
    struct Faulty;

    impl Wake for Faulty {
        fn wake(self: Arc<Self>) {
            panic!("in a waker");
        }
    }

    run(async {
        let faulty_output = || async { on_drop(|| panic!("in a destructor")) };
        let (mut set, early) = (JoinSet::new(), spawn_local(faulty_output()));
        set.spawn(faulty_output());
        let waker = Waker::from(Arc::new(Faulty));
        assert!(
            set.poll_join_next(&mut Context::from_waker(&waker))
                .is_pending()
        );
        yield_now().await;
        set.insert(early);
        drop(set);
        assert_eq!(current().metrics().panics, 3);
    });
}

#[test]
fn misuse_panics_and_leaves_the_set_as_it_was() {
    let (group, mut set) = (group(1), JoinSet::new());
    assert_says(panic_of(|| set.spawn(async {})), "`JoinSet::spawn`");
    let mut used = group.spawn(async {});
    run(&mut used).unwrap();
    panic_of(|| set.insert(used));
    assert!(set.is_empty());
}
