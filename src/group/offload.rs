//! Having another group do work that would hold up a connection's loop.

use super::event_loop_group::EventLoopGroup;
use crate::event_loop::{EventLoop, TaskInfo};
use crate::task::{AbortOnDropHandle, NewTask};

/// A group that takes heavy work, and the name of its tasks.
#[derive(Clone, Debug)]
pub(crate) struct OffloadTarget {
    group: EventLoopGroup,
    task: TaskInfo,
}

impl OffloadTarget {
    #[track_caller]
    pub(crate) fn new(group: &EventLoopGroup) -> Self {
        let (group, task) = (group.clone(), TaskInfo::here().named("offloaded work"));
        Self { group, task }
    }

    /// Jobs differ in length, so the loop with the fewest gets it. Each caller awaits its own, and
    /// that bounds their number.
    pub(crate) fn start<T: Send + 'static>(
        &self,
        work: impl AsyncFnOnce() -> T + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        let load = |it: &&EventLoop| (it.is_stopping(), it.shared.counters.foreground.live());
        let on = self.group.loops().iter().min_by_key(load);
        let on = on.expect("a group has at least one loop");
        let started = NewTask::runtime(self.task.clone()).spawn_with(on, work);
        started.abort_on_drop()
    }
}
