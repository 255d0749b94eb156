//! Handles that await and abort tasks.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, Wake, Waker};

use super::id::Id;
use super::join_error::JoinError;
use crate::event_loop::cancel::AbortFlag;
use crate::event_loop::{EventLoop, LoopId, SpawnError, TaskInfo, TaskMeta, budget, local};
use crate::panic::{self, Contained};

const HELD: &str = "a handle keeps its task until it is detached or dropped";

pub(super) type RawTask<T> = async_task::Task<Contained<Result<T, JoinError>>, TaskMeta>;

/// A future that resolves to a task's output, or to the reason why there is none.
///
/// It always resolves: also when the task panics, is aborted, is refused, or is dropped by a
/// shutdown. By then the task's future has been dropped, and a panic in its destructor counts as
/// the task's. Dropping the handle lets the task go on, unless it was made to
/// [abort on drop](Self::abort_on_drop).
///
/// If the handle of a refused task is dropped without having been awaited or
/// [detached](Self::detach), a warning names the task and the cause. A loop logs at most one of
/// those in ten seconds, and counts every refusal in its [metrics](crate::Metrics::tasks_refused).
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
    /// `task` is an `Option` so that the drop can detach it.
    Spawned {
        task: Option<RawTask<T>>,
        waker: Waker,
    },
    Refused(Box<RefusedTask>),
}

struct RefusedTask {
    id: Id,
    error: SpawnError,
    /// Kept until the program has been given the error. What is still here at the drop is logged.
    unreported: Option<(EventLoop, TaskInfo)>,
}

impl RefusedTask {
    fn take_error(&mut self) -> SpawnError {
        self.unreported = None;
        self.error.clone()
    }
}

impl Drop for RefusedTask {
    fn drop(&mut self) {
        if let Some((event_loop, task)) = &self.unreported {
            event_loop.shared.refusals.warn(task, &self.error);
        }
    }
}

impl<T> JoinHandle<T> {
    #[inline]
    pub(super) fn spawned(task: RawTask<T>, waker: Waker) -> Self {
        let task = Some(task);
        Self(Spawn::Spawned { task, waker })
    }

    /// `users_task` is `None` for a task of the runtime's own, which is neither counted nor logged.
    #[cold]
    pub(super) fn refused(on: &EventLoop, users_task: Option<TaskInfo>, error: SpawnError) -> Self {
        let unreported = users_task.map(|task| (on.clone(), task));
        on.shared.refusals.count.add(unreported.is_some().into());
        let id = Id::next();
        Self(Spawn::Refused(Box::new(RefusedTask {
            id,
            error,
            unreported,
        })))
    }

    pub(super) fn is_refused(&self) -> bool {
        matches!(self.0, Spawn::Refused(_))
    }

    /// As `detach`, but a refusal is logged too, since callers that forget a task often ignore errors.
    pub(super) fn forget(self) -> Result<(), SpawnError> {
        match &self.0 {
            Spawn::Spawned { .. } => Ok(()),
            Spawn::Refused(refused) => Err(refused.error.clone()),
        }
    }

    /// The task's id. A task that its loop refused has one too.
    #[must_use]
    pub fn id(&self) -> Id {
        match &self.0 {
            Spawn::Spawned { task, .. } => Id(task.as_ref().expect(HELD).metadata().tag.id()),
            Spawn::Refused(refused) => refused.id,
        }
    }

    /// Lets the task go on unobserved, and tells whether its loop took it.
    ///
    /// # Errors
    ///
    /// Returns the reason why the loop refused the task, which is then not logged.
    pub fn detach(mut self) -> Result<(), SpawnError> {
        match &mut self.0 {
            Spawn::Spawned { .. } => Ok(()),
            Spawn::Refused(refused) => Err(refused.take_error()),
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

    /// Turns this into a handle that aborts the task when it is dropped.
    ///
    /// ```
    /// use futures::channel::oneshot;
    ///
    /// # loopgroup::block_on(async {
    /// let (alive, ended) = oneshot::channel::<()>();
    /// let heartbeat = loopgroup::task::spawn_local(async move {
    ///     let _alive = alive;
    ///     std::future::pending::<()>().await
    /// });
    /// drop(heartbeat.abort_on_drop());
    /// assert!(ended.await.is_err());
    /// # });
    /// ```
    pub fn abort_on_drop(self) -> AbortOnDropHandle<T> {
        AbortOnDropHandle(Some(self))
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

    /// Polls at no cost to the calling task's budget. `waker` must not panic.
    pub(super) fn poll_with(&mut self, waker: &Waker) -> Poll<Result<T, JoinError>> {
        match &mut self.0 {
            Spawn::Spawned { task, .. } => {
                let task = Pin::new(task.as_mut().expect(HELD));
                let polled = task.poll(&mut Context::from_waker(waker));
                polled.map(Contained::into_inner)
            }
            Spawn::Refused(refused) => Poll::Ready(Err(refused.take_error().into())),
        }
    }

    /// Detaches the task.
    pub(super) fn into_waker(mut self) -> Waker {
        match &mut self.0 {
            Spawn::Spawned { waker, .. } => std::mem::replace(waker, Waker::noop().clone()),
            Spawn::Refused(_) => Waker::noop().clone(),
        }
    }

    pub(super) fn waker(&self) -> &Waker {
        match &self.0 {
            Spawn::Spawned { waker, .. } => waker,
            Spawn::Refused(_) => Waker::noop(),
        }
    }
}

impl<T> Future for JoinHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        match &mut self.0 {
            Spawn::Spawned { task, .. } => {
                let task = Pin::new(task.as_mut().expect(HELD));
                let polled = if budget::is_running_task(cx.waker()) || task.is_finished() {
                    task.poll(cx)
                } else {
                    task.poll(&mut Context::from_waker(&ForeignWaker::wrap(cx.waker())))
                };
                polled.map(Contained::into_inner)
            }
            // A task that retries refused spawns must still let its loop get on.
            Spawn::Refused(refused) => {
                budget::poll_spend(cx).map(|()| Err(refused.take_error().into()))
            }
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
                local::run_on(*event_loop, |_| waker.wake()); // The first can be lost: see `AbortFlag`.
            }
        }
    }
}

/// A [`JoinHandle`] that aborts its task when it is dropped. Made by [`JoinHandle::abort_on_drop`].
///
/// The drop does not wait: the task's own loop drops the future, in a later poll.
///
/// # Panics
///
/// Panics if it is polled again after it has given the task's result.
///
/// # Cancel safety
///
/// Awaiting `&mut handle` is cancel safe. Dropping a future that owns the handle aborts the task.
#[must_use = "dropping the handle aborts the task"]
pub struct AbortOnDropHandle<T>(Option<JoinHandle<T>>);

impl<T> AbortOnDropHandle<T> {
    /// Gives back the plain handle, whose drop lets the task go on.
    pub fn detach(mut self) -> JoinHandle<T> {
        self.0.take().expect(HELD)
    }

    /// As [`JoinHandle::abort`].
    pub fn abort(&self) {
        self.handle().abort();
    }

    /// As [`JoinHandle::abort_handle`].
    #[must_use]
    pub fn abort_handle(&self) -> AbortHandle {
        self.handle().abort_handle()
    }

    /// As [`JoinHandle::id`].
    #[must_use]
    pub fn id(&self) -> Id {
        self.handle().id()
    }

    /// As [`JoinHandle::is_finished`].
    #[must_use]
    pub fn is_finished(&self) -> bool {
        self.handle().is_finished()
    }

    fn handle(&self) -> &JoinHandle<T> {
        self.0.as_ref().expect(HELD)
    }
}

impl<T> Future for AbortOnDropHandle<T> {
    type Output = Result<T, JoinError>;

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(self.0.as_mut().expect(HELD)).poll(cx)
    }
}

impl<T> Drop for AbortOnDropHandle<T> {
    fn drop(&mut self) {
        if let Some(handle) = self.0.take_if(|handle| !handle.is_finished()) {
            handle.abort();
        }
    }
}

impl<T> fmt::Debug for AbortOnDropHandle<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AbortOnDropHandle")
            .field(self.handle())
            .finish()
    }
}
