//! Handles that await and abort tasks.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Wake, Waker};

use super::id::Id;
use super::join_error::JoinError;
use crate::event_loop::cancel::AbortFlag;
use crate::event_loop::{EventLoop, LoopId, Runnable, SpawnError, TaskMeta, budget, local, task};
use crate::panic::{self, Contained};

type Task<T> = async_task::Task<Contained<Result<T, JoinError>>, TaskMeta>;

/// A future that resolves to a task's output, or to the reason why there is none.
///
/// It always resolves: also when the task panics, is aborted, is refused, or is dropped by a
/// shutdown. By then the task's future has been dropped, and a panic in its destructor counts as
/// the task's. Dropping the handle lets the task go on, unless it was made to
/// [abort on drop](Self::abort_on_drop).
///
/// ```
/// # loopgroup::block_on(async {
/// let endless = loopgroup::task::spawn_local(std::future::pending::<()>());
/// endless.abort();
/// assert!(endless.await.is_err_and(|error| error.is_cancelled()));
/// # });
/// ```
///
/// # Panics
///
/// Panics if it is polled again after it has given the task's result.
///
/// # Cancel safety
///
/// Awaiting `&mut handle` is cancel safe: the output waits for the next poll. In the `select!`
/// of `futures`, [`fuse`](https://docs.rs/futures/0.3/futures/future/trait.FutureExt.html#method.fuse)
/// the handle once, outside any loop.
pub struct JoinHandle<T>(Spawn<T>);

enum Spawn<T> {
    /// The task is only taken out by the drop.
    Spawned {
        task: Option<Task<T>>,
        waker: Waker,
    },
    Rejected(Id, SpawnError),
}

impl<T> JoinHandle<T> {
    /// Queues a new task on its loop.
    #[inline]
    pub(super) fn launch(
        event_loop: &EventLoop,
        background: bool,
        (runnable, task): (Runnable, Task<T>),
    ) -> Self {
        let waker = runnable.waker();
        match task::launch(event_loop, runnable, background) {
            Ok(()) => Self(Spawn::Spawned {
                task: Some(task),
                waker,
            }),
            Err(error) => Self::rejected(error),
        }
    }

    #[cold]
    pub(super) fn rejected(error: SpawnError) -> Self {
        Self(Spawn::Rejected(Id::next(), error))
    }

    /// The task's id. A task that its loop refused has one too.
    #[must_use]
    pub fn id(&self) -> Id {
        match &self.0 {
            Spawn::Spawned { task, .. } => {
                Id(task.as_ref().expect("only the drop takes it").metadata().id)
            }
            Spawn::Rejected(id, _) => *id,
        }
    }

    /// Lets the task go on unobserved, and tells whether its loop took it.
    ///
    /// # Errors
    ///
    /// Returns the reason why the loop refused the task, which dropping the handle would hide.
    pub fn detach(self) -> Result<(), SpawnError> {
        match &self.0 {
            Spawn::Spawned { .. } => Ok(()),
            Spawn::Rejected(_, error) => Err(error.clone()),
        }
    }

    /// Has the task's loop drop its future instead of polling it again.
    ///
    /// A task that has already finished keeps its output.
    pub fn abort(&self) {
        self.abort_handle().abort();
    }

    /// A handle that can only abort, and that is `Send` whatever the task's output is.
    pub fn abort_handle(&self) -> AbortHandle {
        let target = match &self.0 {
            Spawn::Spawned {
                task: Some(task),
                waker,
            } => {
                let meta = task.metadata();
                Some((meta.abort_flag(), meta.event_loop, waker.clone()))
            }
            _ => None,
        };
        let id = self.id();
        AbortHandle { id, target }
    }

    /// Whether the task has ended, so that awaiting this handle would not wait.
    pub fn is_finished(&self) -> bool {
        match &self.0 {
            Spawn::Spawned {
                task: Some(task), ..
            } => task.is_finished(),
            _ => true,
        }
    }

    /// Polls at no cost to the budget. `waker` must not panic.
    pub(super) fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, JoinError>> {
        match &mut self.0 {
            Spawn::Spawned { task, .. } => {
                let task = Pin::new(task.as_mut().expect("only the drop takes it"));
                let polled = task.poll(&mut Context::from_waker(waker));
                polled.map(Contained::into_inner)
            }
            Spawn::Rejected(_, error) => Poll::Ready(Err(error.clone().into())),
        }
    }

    pub(super) fn waker(&self) -> &Waker {
        match &self.0 {
            Spawn::Spawned { waker, .. } => waker,
            Spawn::Rejected(..) => Waker::noop(),
        }
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            Spawn::Spawned { task, .. } => {
                let task = Pin::new(task.as_mut().expect("only the drop takes it"));
                let polled = if budget::is_running_task(cx.waker()) || task.is_finished() {
                    task.poll(cx)
                } else {
                    task.poll(&mut Context::from_waker(&ForeignWaker::wrap(cx.waker())))
                };
                polled.map(Contained::into_inner)
            }
            // A task that retries refused spawns must still let its loop get on.
            Spawn::Rejected(_, error) => budget::poll_spend(cx).map(|()| Err(error.clone().into())),
        }
    }
}

impl<T> Drop for JoinHandle<T> {
    #[inline]
    fn drop(&mut self) {
        if let Spawn::Spawned { task, .. } = &mut self.0
            && let Some(task) = task.take()
        {
            task.detach();
        }
    }
}

impl<T> fmt::Debug for JoinHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinHandle")
            .field("id", &self.id())
            .field("is_finished", &self.is_finished())
            .finish()
    }
}

/// Stands between async-task, which aborts the process if a waker panics, and a waker that may.
struct ForeignWaker(Contained<Waker>);

impl ForeignWaker {
    fn wrap(waker: &Waker) -> Waker {
        Arc::new(Self(Contained::new(waker.clone()))).into()
    }
}

impl Wake for ForeignWaker {
    fn wake(self: Arc<Self>) {
        panic::contain("a waker", || self.0.wake_by_ref());
    }
}

/// Aborts a task from any thread. Made by [`JoinHandle::abort_handle`].
#[derive(Clone, Debug)]
pub struct AbortHandle {
    id: Id,
    /// None for a task that its loop refused.
    target: Option<(AbortFlag, LoopId, Waker)>,
}

impl AbortHandle {
    /// The task's id.
    #[must_use]
    pub fn id(&self) -> Id {
        self.id
    }

    /// Has the task's loop drop its future instead of polling it again.
    pub fn abort(&self) {
        if let Some((aborted, event_loop, waker)) = &self.target {
            aborted.store(true, Ordering::Relaxed); // The wake-up publishes it.
            waker.wake_by_ref();
            if !event_loop.is_current() {
                let waker = waker.clone();
                local::run_on(*event_loop, |_| waker.wake()); // `AbortFlag` says why.
            }
        }
    }
}
