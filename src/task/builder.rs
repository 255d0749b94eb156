//! Tasks with a name, or that a shutdown does not wait for.

use super::join::JoinHandle;
use super::spawn::NewTask;
use crate::event_loop::{EventLoop, TaskInfo, local};

/// Starts a task with options.
///
/// ```
/// use loopgroup::{EventLoopGroup, task, time};
/// use std::time::Duration;
///
/// let group = EventLoopGroup::new(1)?;
/// task::Builder::new().name("janitor").background(true).spawn(&group.next(), async {
///     loop {
///         time::sleep(Duration::from_secs(60)).await;
///     }
/// });
/// assert!(loopgroup::block_on(group.shutdown_gracefully()).is_clean());
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use = "a builder does nothing until it spawns"]
pub struct Builder {
    name: Option<String>,
    background: bool,
}

impl Builder {
    /// An unnamed task that a graceful shutdown waits for.
    pub fn new() -> Self {
        Self::default()
    }

    /// Names the task in logs, stall reports, task dumps and shutdown reports.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = Some(name.into());
        self
    }

    /// A graceful shutdown does not wait for a background task. It runs for as long as other
    /// tasks do, and is then dropped without being reported as cut.
    pub fn background(mut self, background: bool) -> Self {
        self.background = background;
        self
    }

    /// As [`EventLoop::spawn`].
    #[track_caller]
    pub fn spawn<F>(self, event_loop: &EventLoop, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        boxed_if_large!(future: F => self.new_task().spawn(event_loop, future))
    }

    /// As [`EventLoop::spawn_with`].
    #[track_caller]
    pub fn spawn_with<F, T>(self, event_loop: &EventLoop, make: F) -> JoinHandle<T>
    where
        F: AsyncFnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.new_task().spawn_with(event_loop, make)
    }

    /// As [`spawn_local`](super::spawn_local).
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn spawn_local<F: Future + 'static>(self, future: F) -> JoinHandle<F::Output> {
        let new_task = self.new_task();
        let local = local::require("`spawn_local`");
        boxed_if_large!(future: F => new_task.spawn_local(&local.handle, future))
    }

    #[track_caller]
    fn new_task(self) -> NewTask {
        let mut info = TaskInfo::here();
        if let Some(name) = self.name {
            info = info.named(name);
        }
        if self.background {
            info = info.in_background();
        }
        NewTask::user(info)
    }
}
