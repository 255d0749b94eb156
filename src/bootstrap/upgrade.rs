//! A connection that has been upgraded to another protocol, and goes on in a new task.
//!
//! A task keeps the memory of its largest state for life. So a connection that changes to a lighter protocol
//! moves to a new one, and its permit follows when the old task ends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use super::state::{Permit, log_failure};
use crate::event_loop::TaskInfo;
use crate::net::{ChannelId, ChannelInfo};
use crate::task::{NewTask, Scope};

thread_local! {
    /// The connections of this loop that have been upgraded, each with its permit once its first task has ended.
    static UPGRADED: RefCell<BTreeMap<ChannelId, Option<Permit>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Runs `handler` for the connection, in a new task of the current loop and server.
#[cfg_attr(not(all(feature = "hyper", feature = "websocket")), expect(dead_code))]
pub(crate) fn spawn_upgraded(
    info: ChannelInfo,
    handler: impl Future<Output = io::Result<()>> + Unpin + 'static,
) {
    let (here, served) = (info.event_loop().clone(), info.as_task_connection());
    UPGRADED.with_borrow_mut(|all| all.insert(info.id(), None));
    let upgraded = UpgradedConnection(info);
    let task = async move {
        if let Err(error) = handler.await {
            log_failure(&upgraded.0, &error);
        }
        let _ = upgraded.0.ending().await;
        if upgraded.0.was_hurried_out() {
            upgraded.note_hurried_out();
        }
        drop(upgraded);
    };
    let Some(scope) = Scope::current() else {
        let name = TaskInfo::here().named("upgraded connection");
        return drop(NewTask::runtime(name).spawn_local(&here, task));
    };
    let new_task = NewTask::runtime(scope.task_info.clone());
    new_task.spawn_in_scope(&here, scope.join(&here), Some(served), task);
}

/// Keeps the connection in [`UPGRADED`], and so keeps its permit.
struct UpgradedConnection(ChannelInfo);

impl UpgradedConnection {
    fn note_hurried_out(&self) {
        UPGRADED.with_borrow(|all| match (all.get(&self.0.id()), Scope::current()) {
            (Some(Some(permit)), _) => permit.0.note_hurried_out(&self.0),
            // An HTTP/2 stream has no permit.
            (_, Some(scope)) => scope.members.note_cut(self.0.event_loop()),
            (_, None) => {}
        });
    }
}

impl Drop for UpgradedConnection {
    fn drop(&mut self) {
        let permit = UPGRADED.try_with(|all| all.borrow_mut().remove(&self.0.id()));
        if let (Ok(Some(Some(permit))), Some(reason)) = (permit, self.0.close_reason()) {
            permit.count_close(reason);
        }
    }
}

/// A connection's first task has ended. Its permit goes too, unless the connection has been upgraded.
pub(super) fn release_permit(info: &ChannelInfo, permit: Permit) {
    let mut permit = Some(permit);
    let _ = UPGRADED.try_with(|all| {
        all.borrow_mut()
            .get_mut(&info.id())
            .map(|slot| *slot = permit.take())
    });
    if let Some((permit, reason)) = permit.zip(info.close_reason()) {
        permit.count_close(reason);
    }
}
