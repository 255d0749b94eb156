//! A connection as the task that serves it sees it: in dumps, in a drain, and at its ending.
//!
//! A handler that fails drops its channel before its caller sees the error. So the ending of a channel
//! that is dropped in its own handler's poll is held back until that poll is over.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use super::close_reason::CloseReason;
use super::connection::flag;
use super::info::{ChannelId, ChannelInfo, ChannelShared};
use crate::event_loop::TaskConnection;

type HeldBack = Vec<Box<dyn FnOnce()>>;

thread_local! {
    /// The channel whose handler is being polled.
    static SERVING: Cell<Option<ChannelId>> = const { Cell::new(None) };
    /// It is empty between polls, so it needs no destructor, and is the quicker to reach for that.
    static HELD_BACK: RefCell<ManuallyDrop<HeldBack>> = const { RefCell::new(ManuallyDrop::new(Vec::new())) };
}

/// Calls `end` now, unless the running handler's result has yet to show whether the output is whole.
pub(super) fn after_handler_poll(info: &ChannelInfo, end: impl FnOnce() + 'static) {
    let is_settled = info.has(flag::OUTPUT_ENDED | flag::ABANDONED) || info.was_reset_by_peer();
    if SERVING.get() == Some(info.id()) && !is_settled {
        HELD_BACK.with_borrow_mut(|held| held.push(Box::new(end)));
    } else {
        end();
    }
}

impl ChannelInfo {
    pub(crate) fn begin_serving(&self) {
        self.raise(flag::SERVED);
    }

    /// Runs `poll`, which must not unwind. If that drops the channel and `has_failed`, the peer gets
    /// a reset behind what was written, in place of EOF.
    #[inline]
    pub(crate) fn serve<T>(&self, poll: impl FnOnce() -> T, has_failed: impl Fn(&T) -> bool) -> T {
        SERVING.set(Some(self.id()));
        let polled = poll();
        SERVING.set(None);
        if HELD_BACK.with_borrow(|held| !held.is_empty()) {
            if has_failed(&polled) {
                self.cut_short(CloseReason::Failed);
            }
            let held = HELD_BACK.with_borrow_mut(|held| std::mem::take(&mut **held));
            held.into_iter().for_each(|end| end());
        }
        polled
    }

    /// The handler has ended. Resolves when its channel has too, or at once if the channel has not been dropped.
    pub(crate) fn poll_served(&self, waker: &Waker) -> Poll<()> {
        self.lower(flag::SERVED);
        self.poll_ended(waker)
    }

    /// The connection in the form in which its loop's task list keeps it.
    pub(crate) fn as_task_connection(&self) -> Arc<dyn TaskConnection> {
        self.0.clone()
    }

    /// Whether a drain has given up the output before the connection's own timeout would have.
    pub(crate) fn was_hurried_out(&self) -> bool {
        self.has(flag::HURRIED) && self.close_reason() == Some(CloseReason::Stalled)
    }
}

impl TaskConnection for ChannelShared {
    fn describe(self: Arc<Self>) -> String {
        let info = ChannelInfo(self);
        format!("{info}, open for {:.1?}", info.age())
    }

    fn hurry(self: Arc<Self>, limit: Duration) {
        let info = ChannelInfo(self);
        if info.stall_timeout().is_none_or(|own| own > limit) {
            info.raise(flag::HURRIED);
            info.limit_ending(limit);
        }
    }
}
