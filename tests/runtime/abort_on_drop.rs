//! Handles that abort their task.

use futures::channel::oneshot;
use loopgroup::task::spawn_local;

use crate::fixtures::*;
use crate::support::run;

#[test]
fn the_drop_has_the_tasks_own_loop_drop_the_future() {
    let (group, drops) = (group(1), Journal::new());
    let handle = group.spawn(hold(drops.witness())).abort_on_drop();
    settle(&group.next());
    assert!(!handle.is_finished());
    drop(handle);
    settle(&group.next());
    assert_eq!(drops.entries(), [thread_of(&group.next())]);
}

#[test]
fn it_joins_and_aborts_as_the_plain_handle_does() {
    run(async {
        assert_eq!(spawn_local(async { 7 }).abort_on_drop().await.unwrap(), 7);
        let handle = spawn_local(hold(())).abort_on_drop();
        assert_eq!(handle.id(), handle.abort_handle().id());
        handle.abort();
        assert!(handle.await.unwrap_err().is_cancelled());
    });
}

#[test]
fn a_detached_task_goes_on() {
    run(async {
        let (done, is_done) = oneshot::channel();
        drop(spawn_local(async { done.send(7) }).abort_on_drop().detach());
        assert_eq!(is_done.await, Ok(7));
    });
}
