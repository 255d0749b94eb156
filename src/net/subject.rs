//! A connection as its task's loop sees it, in dumps and in a drain.

use std::sync::Arc;
use std::time::Duration;

use super::close_reason::CloseReason;
use super::connection::flag;
use super::info::{ChannelInfo, ChannelShared};
use crate::event_loop::Subject;

impl Subject for ChannelShared {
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

impl ChannelInfo {
    pub(crate) fn as_subject(&self) -> Arc<dyn Subject> {
        self.0.clone()
    }

    /// Whether a drain has given up the output before the connection's own timeout would have.
    pub(crate) fn was_hurried_out(&self) -> bool {
        self.has(flag::HURRIED) && self.close_reason() == Some(CloseReason::Stalled)
    }
}
