//! Tasks that have one owner, and are joined as they end.

use std::collections::VecDeque;
use std::fmt;
use std::future::poll_fn;
use std::panic::resume_unwind;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker, ready};

use super::blocking::spawn_blocking;
use super::id::Id;
use super::join::{AbortHandle, JoinHandle};
use super::join_error::JoinError;
use super::spawn::spawn_local;
use crate::event_loop::{EventLoop, budget, local};
use crate::panic::{self, Contained};
use crate::sync::{Mutex, lock};
use crate::table::Table;

/// A set of tasks that are joined in the order in which they end. Dropping it aborts them all.
///
/// The tasks may be on any loops, and local ones may be among them. The set is `Send` if `T` is,
/// and any executor may await it. A join costs the same however many tasks there are.
///
/// A task stays in the set, with its output, until it is joined. So does one that its loop
/// refused, whose [`JoinError`] says why.
///
/// ```
/// use loopgroup::task::JoinSet;
///
/// # loopgroup::block_on(async {
/// let mut squares = JoinSet::new();
/// for n in 1..=3 {
///     squares.spawn(async move { n * n });
/// }
/// let mut sum = 0;
/// while let Some(square) = squares.join_next().await {
///     sum += square?;
/// }
/// assert_eq!(sum, 14);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
pub struct JoinSet<T> {
    tasks: Table<SetTask<T>>,
    /// Has the key of each task that has ended. A task that ends just as it is inserted may be
    /// queued twice, so a key is only a reason to look.
    ended: JoinQueue,
}

enum SetTask<T> {
    Watched(JoinHandle<T>),
    /// The task had ended when it was inserted, so the poll that would watch it took its result.
    Ended(Box<Contained<(Id, Result<T, JoinError>)>>),
}

impl<T> JoinSet<T> {
    /// An empty set. It needs no loop.
    #[must_use]
    pub fn new() -> Self {
        Self {
            tasks: Table::default(),
            ended: JoinQueue::default(),
        }
    }

    /// How many tasks have yet to be joined, whether they have ended or not.
    #[must_use]
    pub fn len(&self) -> usize {
        self.tasks.len()
    }

    /// Whether no task is left to join.
    #[must_use]
    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    /// Starts a task on the current loop. To use other loops, see [`spawn_on`](Self::spawn_on).
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn spawn<F>(&mut self, future: F) -> AbortHandle
    where
        F: Future<Output = T> + Send + 'static,
        T: Send + 'static,
    {
        let local = local::require("`JoinSet::spawn`");
        boxed_if_large!(future: F => self.insert(local.handle.spawn(future)))
    }

    /// Starts a task on `event_loop`, from any thread.
    #[track_caller]
    pub fn spawn_on<F>(&mut self, future: F, event_loop: &EventLoop) -> AbortHandle
    where
        F: Future<Output = T> + Send + 'static,
        T: Send + 'static,
    {
        boxed_if_large!(future: F => self.insert(event_loop.spawn(future)))
    }

    /// Starts a task on the current loop. Neither the future nor its output need be `Send`.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn spawn_local<F>(&mut self, future: F) -> AbortHandle
    where
        F: Future<Output = T> + 'static,
    {
        boxed_if_large!(future: F => self.insert(spawn_local(future)))
    }

    /// Runs a closure as [`spawn_blocking`] does. An abort does not stop a job that has begun, and
    /// the join does not wait for it then.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn spawn_blocking<F>(&mut self, job: F) -> AbortHandle
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.insert(spawn_blocking(job))
    }

    /// Takes over a task that was started in any other way. `collect` and `extend` do so for many.
    ///
    /// ```
    /// use loopgroup::task::{Builder, JoinSet};
    ///
    /// let group = loopgroup::EventLoopGroup::new(2)?;
    /// let mut set: JoinSet<_> = (0..2).map(|n| group.spawn_with(async move || n)).collect();
    /// set.insert(Builder::new().name("last").spawn(&group.next(), async { 2 }));
    /// assert_eq!(loopgroup::block_on(set.join_all()).iter().sum::<i32>(), 3);
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if `handle` has already given its task's result, as do `collect` and `extend`.
    #[track_caller]
    pub fn insert(&mut self, handle: JoinHandle<T>) -> AbortHandle {
        let abort_handle = handle.abort_handle();
        self.watch(handle);
        abort_handle
    }

    fn watch(&mut self, mut handle: JoinHandle<T>) {
        if handle.is_refused() {
            // It is not polled yet, so that the refusal is logged if nobody ever joins it.
            let key = self.tasks.insert(SetTask::Watched(handle));
            return self.ended.waker_for(key).wake();
        }
        // A used handle panics here, before the set has changed.
        let early = handle
            .is_finished()
            .then(|| handle.poll_with(Waker::noop()));
        let (id, key) = (handle.id(), self.tasks.insert(SetTask::Watched(handle)));
        let (task, waker) = (&mut self.tasks[key], self.ended.waker_for(key));
        if let SetTask::Watched(handle) = task
            && let Poll::Ready(result) = early.unwrap_or_else(|| handle.poll_with(&waker))
        {
            *task = SetTask::Ended(Box::new(Contained::new((id, result))));
            waker.wake();
        }
    }

    /// Waits for a task to end, and takes it out. Returns `None` if the set is empty.
    ///
    /// Like a read, this yields to the loop now and then even if it never has to wait.
    ///
    /// # Cancel safety
    ///
    /// No task is taken out if this future is dropped.
    pub async fn join_next(&mut self) -> Option<Result<T, JoinError>> {
        poll_fn(|cx| self.poll_join_next(cx)).await
    }

    /// As [`join_next`](Self::join_next), with the id of the task, whether it succeeded or not.
    ///
    /// ```
    /// # loopgroup::block_on(async {
    /// let mut set = loopgroup::task::JoinSet::new();
    /// let endless = set.spawn(std::future::pending::<()>());
    /// endless.abort();
    /// let (id, result) = set.join_next_with_id().await.unwrap();
    /// assert_eq!(id, endless.id());
    /// assert!(result.is_err_and(|error| error.is_cancelled()));
    /// # });
    /// ```
    ///
    /// # Cancel safety
    ///
    /// No task is taken out if this future is dropped.
    pub async fn join_next_with_id(&mut self) -> Option<(Id, Result<T, JoinError>)> {
        poll_fn(|cx| self.poll_with_id(cx)).await
    }

    /// Takes out a task that has ended, without waiting. Returns `None` if there is none.
    #[must_use = "the task's result is lost"]
    pub fn try_join_next(&mut self) -> Option<Result<T, JoinError>> {
        self.take_ended(None).map(|(_, result)| result)
    }

    /// [`join_next`](Self::join_next), for a hand-written future or stream. Only the waker of the
    /// latest call is woken.
    pub fn poll_join_next(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<T, JoinError>>> {
        Poll::Ready(ready!(self.poll_with_id(cx)).map(|(_, result)| result))
    }

    /// Waits for all the tasks, and returns their outputs in the order in which they ended.
    ///
    /// # Panics
    ///
    /// Passes on the panic of a task, and panics if a task was cancelled or refused. The other
    /// tasks are then aborted. To handle such errors, use [`join_next`](Self::join_next).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future aborts the tasks, and loses the outputs gathered so far.
    pub async fn join_all(mut self) -> Vec<T> {
        let mut outputs = Vec::with_capacity(self.len());
        while let Some(result) = self.join_next().await {
            let error = match result {
                Ok(output) => {
                    outputs.push(Contained::new(output));
                    continue;
                }
                Err(error) => error,
            };
            match error.try_into_panic() {
                Ok(payload) => resume_unwind(payload),
                Err(error) => panic!("`JoinSet::join_all` got no output: {error}"),
            }
        }
        outputs.into_iter().map(Contained::into_inner).collect()
    }

    /// Aborts every task. They stay in the set, and one that had ended keeps its output.
    pub fn abort_all(&mut self) {
        for task in self.tasks.values() {
            if let SetTask::Watched(handle) = task
                && !handle.is_finished()
            {
                handle.abort();
            }
        }
    }

    /// Empties the set, and lets its tasks go on unobserved.
    pub fn detach_all(&mut self) {
        self.ended = JoinQueue::default();
        self.tasks = Table::default();
    }

    /// Aborts every task, and waits until their futures have been dropped. It discards their
    /// results, panics included, and leaves the set empty.
    ///
    /// # Cancel safety
    ///
    /// If this future is dropped, the tasks that it has yet to join stay in the set.
    pub async fn shutdown(&mut self) {
        self.abort_all();
        while let Some(result) = self.join_next().await {
            drop(Contained::new(result));
        }
    }

    fn poll_with_id(&mut self, cx: &Context<'_>) -> Poll<Option<(Id, Result<T, JoinError>)>> {
        if self.is_empty() {
            return Poll::Ready(None);
        }
        ready!(budget::poll_proceed(cx));
        let Some(joined) = self.take_ended(Some(cx.waker())) else {
            return Poll::Pending;
        };
        budget::spend();
        Poll::Ready(Some(joined))
    }

    fn take_ended(&mut self, owner: Option<&Waker>) -> Option<(Id, Result<T, JoinError>)> {
        loop {
            let key = self.ended.pop(owner)?;
            if matches!(self.tasks.get(key), Some(SetTask::Watched(it)) if !it.is_finished()) {
                continue;
            }
            match self.tasks.remove(key) {
                Some(SetTask::Watched(mut handle)) => match handle.poll_with(Waker::noop()) {
                    Poll::Ready(result) => return Some((handle.id(), result)),
                    Poll::Pending => unreachable!("a finished task has a result"),
                },
                Some(SetTask::Ended(joined)) => return Some(joined.into_inner()),
                None => {}
            }
        }
    }
}

impl<T> Default for JoinSet<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> Extend<JoinHandle<T>> for JoinSet<T> {
    fn extend<I: IntoIterator<Item = JoinHandle<T>>>(&mut self, handles: I) {
        handles.into_iter().for_each(|handle| self.watch(handle));
    }
}

impl<T> FromIterator<JoinHandle<T>> for JoinSet<T> {
    fn from_iter<I: IntoIterator<Item = JoinHandle<T>>>(handles: I) -> Self {
        let mut set = Self::new();
        set.extend(handles);
        set
    }
}

impl<T> Drop for JoinSet<T> {
    fn drop(&mut self) {
        self.abort_all();
    }
}

impl<T> fmt::Debug for JoinSet<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinSet").field("len", &self.len()).finish()
    }
}

/// The keys of a set's tasks that have ended, in that order. A task adds its own, from any thread.
#[derive(Default)]
struct JoinQueue(Arc<Mutex<EndedKeys>>);

#[derive(Default)]
struct EndedKeys {
    keys: VecDeque<usize>,
    owner: Option<Waker>,
}

impl JoinQueue {
    /// An empty queue gives back any room beyond this, so that a burst leaves nothing behind.
    const KEPT_ROOM: usize = 1024;

    /// A waker that queues `key`. It never panics, whatever the owner's waker does.
    fn waker_for(&self, key: usize) -> Waker {
        let queue = self.0.clone();
        Arc::new(KeyWaker { key, queue }).into()
    }

    /// If there is no key, `owner` is woken when there is one.
    fn pop(&self, owner: Option<&Waker>) -> Option<usize> {
        let mut ended = lock(&self.0);
        let key = ended.keys.pop_front();
        if ended.keys.is_empty() {
            ended.keys.shrink_to(Self::KEPT_ROOM);
        }
        if let (None, Some(owner)) = (key, owner)
            && !(ended.owner.as_ref()).is_some_and(|known| known.will_wake(owner))
        {
            let _dropped_after_the_lock = ended.owner.replace(owner.clone());
            drop(ended);
        }
        key
    }
}

/// Tasks may outlive the queue, and must neither keep nor wake the owner.
impl Drop for JoinQueue {
    fn drop(&mut self) {
        let owner = lock(&self.0).owner.take();
        panic::contain("a waker", || drop(owner));
    }
}

struct KeyWaker {
    key: usize,
    queue: Arc<Mutex<EndedKeys>>,
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let mut ended = lock(&self.queue);
        ended.keys.push_back(self.key);
        let owner = ended.owner.take();
        drop(ended);
        owner.into_iter().for_each(panic::wake);
    }
}
