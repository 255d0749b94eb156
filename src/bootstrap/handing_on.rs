//! A connection that outlives its handler, in a task that takes the handler's place.
//!
//! A task keeps the memory of its largest state for life. So a connection that changes to a lighter protocol
//! moves to a new one, and its permit follows when the old task ends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;

use super::state::Permit;
use crate::event_loop::TaskInfo;
use crate::io_error::is_tls_hang_up;
use crate::net::{ChannelId, ChannelInfo};
use crate::task::{NewTask, Scope};

thread_local! {
    /// The connections of this loop that have been handed on, each with its permit once that has followed.
    static HANDED_ON: RefCell<BTreeMap<ChannelId, Option<Permit>>> = const { RefCell::new(BTreeMap::new()) };
}

/// Runs `handler` for the connection, in a new task of the current loop and server.
#[cfg_attr(not(all(feature = "hyper", feature = "websocket")), expect(dead_code))]
pub(crate) fn hand_on(
    info: ChannelInfo,
    handler: impl Future<Output = io::Result<()>> + Unpin + 'static,
) {
    let (here, subject) = (info.event_loop().clone(), info.as_subject());
    HANDED_ON.with_borrow_mut(|all| all.insert(info.id(), None));
    let place = HandedOn(info);
    let task = async move {
        if let Err(error) = handler.await {
            log_failure(&place.0, &error);
        }
        let _ = place.0.ending().await;
        if place.0.was_hurried_out() {
            place.note_hurried_out();
        }
        drop(place);
    };
    let Some(scope) = Scope::current() else {
        let name = TaskInfo::here().named("upgraded connection");
        return drop(NewTask::runtime(name).spawn_local(&here, task));
    };
    let new_task = NewTask::runtime(scope.task_info.clone());
    new_task.spawn_in_scope(&here, scope.join(&here), Some(subject), task);
}

struct HandedOn(ChannelInfo);

impl HandedOn {
    fn note_hurried_out(&self) {
        HANDED_ON.with_borrow(|all| match (all.get(&self.0.id()), Scope::current()) {
            (Some(Some(permit)), _) => permit.0.note_hurried_out(&self.0),
            // An HTTP/2 stream has no permit.
            (_, Some(scope)) => scope.members.note_cut(self.0.event_loop()),
            (_, None) => {}
        });
    }
}

impl Drop for HandedOn {
    fn drop(&mut self) {
        let permit = HANDED_ON.try_with(|all| all.borrow_mut().remove(&self.0.id()));
        if let (Ok(Some(Some(permit))), Some(reason)) = (permit, self.0.close_reason()) {
            permit.count_close(reason);
        }
    }
}

/// A connection's first task has ended. Its permit goes too, unless the connection has been handed on.
pub(super) fn release(info: &ChannelInfo, permit: Permit) {
    let mut permit = Some(permit);
    let _ = HANDED_ON.try_with(|all| {
        all.borrow_mut()
            .get_mut(&info.id())
            .map(|place| *place = permit.take())
    });
    if let Some((permit, reason)) = permit.zip(info.close_reason()) {
        permit.count_close(reason);
    }
}

/// Peers vanish and fall silent all the time, which is no cause for a warning.
#[cold]
pub(crate) fn log_failure(channel: &dyn std::fmt::Display, error: &io::Error) {
    use io::ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, TimedOut};
    if is_tls_hang_up(error)
        || matches!(
            error.kind(),
            BrokenPipe | ConnectionAborted | ConnectionReset | TimedOut
        )
    {
        log!(debug, "the handler of {channel} failed: {error}");
    } else {
        log!(warn, "the handler of {channel} failed: {error}");
    }
}
