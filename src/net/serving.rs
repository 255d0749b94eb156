//! A server's part in the ending of a connection whose handler it runs.
//!
//! A handler that fails drops its channel before its caller sees the error. So the ending of a channel
//! that is dropped in its own handler's poll is held back until that poll is over.

use std::cell::{Cell, RefCell};
use std::mem::ManuallyDrop;
use std::task::{Poll, Waker};

use super::close_reason::CloseReason;
use super::connection::flag;
use super::info::{ChannelId, ChannelInfo};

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
}
