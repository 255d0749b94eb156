//! Task ids.

use std::collections::HashSet;
use std::thread;

use loopgroup::task::{self, spawn_blocking, spawn_local, yield_now};

use crate::fixtures::*;
use crate::support::run;

#[test]
fn a_task_and_its_handles_agree_across_polls_however_it_was_spawned() {
    async fn own_id() -> task::Id {
        let id = task::id();
        assert_ne!(spawn_local(async { task::id() }).await.unwrap(), id);
        assert_eq!(task::id(), id);
        id
    }

    let group = group(1);
    run(async {
        for mut handle in [
            spawn_local(own_id()),
            group.spawn(own_id()),
            group.spawn_with(own_id),
            group.submit(task::id),
        ] {
            let id = (&mut handle).await.unwrap();
            assert_eq!([handle.id(), handle.abort_handle().id()], [id; 2]);
        }
    });
}

#[test]
fn no_id_is_used_twice_by_any_thread_though_the_memory_is() {
    const EACH: usize = 2500;
    let spawn_many = || {
        run(async {
            let mut ids = Vec::new();
            for _ in 0..EACH {
                ids.push(spawn_local(async { task::id() }).await.unwrap());
            }
            ids
        })
    };
    let threads = [(); 3].map(|()| thread::spawn(spawn_many));
    let ids: HashSet<_> = threads
        .into_iter()
        .flat_map(|it| it.join().unwrap())
        .collect();
    assert_eq!(ids.len(), 3 * EACH);
}

#[test]
fn destructors_see_the_id_after_an_abort_and_after_a_shutdown() {
    let (group, seen) = (group(1), Journal::new());
    let handles = [(); 2].map(|()| {
        let seen = seen.clone();
        group.spawn(hold(on_drop(move || seen.note(task::try_id()))))
    });
    handles[0].abort();
    settle(&group.next());
    terminate(&group);
    assert_eq!(seen.entries(), handles.map(|handle| Some(handle.id())));
}

#[test]
fn refused_tasks_have_ids_of_their_own() {
    let group = group(1);
    terminate(&group);
    let [first, second] = [(); 2].map(|()| group.spawn(async {}));
    assert_ne!(first.id(), second.id());
    assert_eq!(first.id(), first.abort_handle().id());
    assert!(first.id().to_string().parse::<u64>().is_ok());
}

#[test]
fn there_is_no_id_outside_a_task() {
    assert_eq!(
        run(async { spawn_blocking(task::try_id).await }).unwrap(),
        None
    );
    assert_eq!(task::try_id(), None);
    panic_of(|| run(async { panic!("in block_on") }));
    assert_says(panic_of(task::id), "outside a loopgroup task");
}

#[test]
fn the_future_of_block_on_has_an_id_of_its_own() {
    let own_id = async || {
        let id = task::id();
        assert_ne!(spawn_local(async {}).id(), id);
        yield_now().await;
        assert_eq!(task::id(), id);
        id
    };
    assert_ne!(run(own_id()), run(own_id()));
}
