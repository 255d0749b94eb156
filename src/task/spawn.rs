//! Starting tasks and closures on a loop.

use std::sync::Arc;
use std::task::Waker;

use super::id::Id;
use super::join::{JoinHandle, RawTask};
use super::join_error::JoinError;
use super::loop_bound::{Deferred, LoopBound};
use super::scope::{Membership, Scoped};
use super::supervised::Supervised;
use crate::event_loop::cancel;
use crate::event_loop::task::{launch, schedule};
use crate::event_loop::{
    EventLoop, Role, Runnable, SpawnError, TaskConnection, TaskInfo, TaskMeta, TaskRecord, TaskTag,
    local,
};
use crate::panic;

/// Evaluates `$spawn` with `$future` on the heap if it is large, where async-task would put it anyway.
///
/// A debug build copies a future in every frame that passes it on, and a dozen copies of a large
/// one overflow the stack. So this belongs in the first frame that is given the future.
macro_rules! boxed_if_large {
    ($future:ident: $type:ty => $spawn:expr) => {
        if const { size_of::<$type>() >= $crate::task::LARGE_FUTURE } {
            let $future = Box::pin($future);
            $spawn
        } else {
            $spawn
        }
    };
}

pub(crate) const LARGE_FUTURE: usize = 2048;

/// Whether the future that `call` returns is large. An async closure's has no name to ask by.
pub(crate) fn makes_large<A, F>(_call: impl FnOnce(A) -> F) -> bool {
    size_of::<F>() >= LARGE_FUTURE
}

/// A task that is about to be spawned.
pub(crate) struct NewTask {
    info: TaskInfo,
    /// The limit on pending tasks applies to a user's task, and its refusal is counted and logged.
    is_users: bool,
    role: Role,
}

impl NewTask {
    #[inline]
    pub(crate) fn user(info: TaskInfo) -> Self {
        Self {
            info,
            is_users: true,
            role: cancel::current_role().passed_on(),
        }
    }

    /// A task of the runtime's own, which a full loop still takes, and a stopped one drops silently.
    #[inline]
    pub(crate) fn runtime(info: TaskInfo) -> Self {
        Self {
            is_users: false,
            ..Self::user(info)
        }
    }

    /// In place of the role that the task would inherit.
    pub(crate) fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    #[inline]
    pub(crate) fn spawn<F>(self, on: &EventLoop, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        self.spawn_then(on, future, Ok)
    }

    /// Like `spawn`, with `finish` deciding what the handle resolves to.
    #[inline]
    pub(crate) fn spawn_then<F, T, M>(self, on: &EventLoop, future: F, finish: M) -> JoinHandle<T>
    where
        F: Future + Send + 'static,
        T: Send + 'static,
        M: Fn(F::Output) -> Result<T, JoinError> + Send + 'static,
    {
        self.spawn_from(on, future, |future| future, finish)
    }

    /// Like `spawn_then`, for a future that is made from `input` only if the loop admits the task.
    #[inline]
    pub(super) fn spawn_from<I, F, T, M>(
        self,
        on: &EventLoop,
        input: I,
        make: impl FnOnce(I) -> F,
        finish: M,
    ) -> JoinHandle<T>
    where
        F: Future + Send + 'static,
        T: Send + 'static,
        M: Fn(F::Output) -> Result<T, JoinError> + Send + 'static,
    {
        self.start(on, input, |input, record, tag| {
            let future = make(input);
            builder(TaskMeta::new(tag, on.id(), None))
                .spawn(|_| Supervised::new(future, finish, record), schedule)
        })
    }

    /// `on` must be the calling thread's loop.
    #[inline]
    pub(crate) fn spawn_local<F: Future + 'static>(
        self,
        on: &EventLoop,
        future: F,
    ) -> JoinHandle<F::Output> {
        debug_assert!(on.in_event_loop());
        self.start(on, future, |future, record, tag| {
            let builder = builder(TaskMeta::new(tag, on.id(), None));
            builder.spawn_local(|_| Supervised::new(future, Ok, record), schedule)
        })
    }

    /// Like `spawn_local`, for a task that serves a connection. It belongs to a scope, and is aborted with it.
    pub(crate) fn spawn_in_scope<F: Future<Output = ()> + 'static>(
        self,
        on: &EventLoop,
        membership: Membership,
        connection: Option<Arc<dyn TaskConnection>>,
        future: F,
    ) {
        debug_assert!(on.in_event_loop());
        let aborted = Some(membership.scope().members.aborted.clone());
        let scoped = Scoped { future, membership };
        let mut key = None;
        let task =
            (self.with_role(Role::Connection)).start(on, scoped, |future, mut record, tag| {
                key = Some(record.list(on, Waker::noop(), connection));
                let builder = builder(TaskMeta::new(tag, on.id(), aborted));
                builder.spawn_local(|_| Supervised::new(future, Ok, record), schedule)
            });
        if let Some(key) = key {
            on.shared.tasks.set_waker(key, task.into_waker());
        }
    }

    /// Calls `code` at once, as if in this task: it has an id and the role, and its panic is contained.
    pub(crate) fn call_here(self, code: impl FnOnce()) {
        cancel::as_task(self.tag(), || panic::contain(&self.info, code));
    }

    #[inline]
    fn tag(&self) -> TaskTag {
        TaskTag::new(Id::next().0, self.role, self.info.is_background())
    }

    /// Every spawn comes through here: the loop admits the task, `allocate` makes it, and it is queued.
    #[inline]
    fn start<I, T>(
        self,
        on: &EventLoop,
        input: I,
        allocate: impl FnOnce(I, TaskRecord, TaskTag) -> (Runnable, RawTask<T>),
    ) -> JoinHandle<T> {
        let tag = self.tag();
        let users_task = self.is_users.then(|| self.info.clone());
        let error = match TaskRecord::admit(on, self.info, tag, self.is_users) {
            Ok(record) => {
                let (runnable, task) = allocate(input, record, tag);
                let waker = runnable.waker();
                match launch(on, runnable, tag) {
                    Ok(()) => return JoinHandle::spawned(task, waker),
                    Err(error) => error,
                }
            }
            Err(error) => {
                panic::contain("the destructor of a refused task", || drop(input));
                error
            }
        };
        JoinHandle::refused(on, users_task, error)
    }

    pub(crate) fn spawn_with<F, T>(self, on: &EventLoop, make: F) -> JoinHandle<T>
    where
        F: AsyncFnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        if on.in_event_loop() && !makes_large(|make: F| make()) {
            self.spawn_call(on, make)
        } else {
            self.spawn(on, Deferred::new(|| LoopBound::new(Box::pin(make()))))
        }
    }

    /// A function of its own, so that the future takes no room on the stack unless this is called.
    fn spawn_call<T: 'static>(
        self,
        on: &EventLoop,
        make: impl AsyncFnOnce() -> T + 'static,
    ) -> JoinHandle<T> {
        self.spawn_local(on, Deferred::new(|| make()))
    }
}

#[inline]
fn builder(meta: TaskMeta) -> async_task::Builder<TaskMeta> {
    async_task::Builder::new().metadata(meta)
}

/// Starts a task on the current loop. Neither the future nor its output need be `Send`.
///
/// ```
/// use std::{cell::Cell, rc::Rc};
///
/// # loopgroup::block_on(async {
/// let hits = Rc::new(Cell::new(0));
/// let shared = hits.clone();
/// loopgroup::task::spawn_local(async move { shared.set(1) }).await?;
/// assert_eq!(hits.get(), 1);
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # Panics
///
/// Panics if the calling thread runs no loop.
#[inline]
#[track_caller]
pub fn spawn_local<F: Future + 'static>(future: F) -> JoinHandle<F::Output> {
    let new_task = NewTask::user(TaskInfo::here());
    let local = local::require("`spawn_local`");
    boxed_if_large!(future: F => new_task.spawn_local(&local.handle, future))
}

impl EventLoop {
    /// Starts a task on this loop, from any thread.
    ///
    /// If the loop is full or has shut down, the future is dropped and the handle says why. If the
    /// handle is dropped unread, a warning does.
    #[inline]
    #[track_caller]
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        boxed_if_large!(future: F => NewTask::user(TaskInfo::here()).spawn(self, future))
    }

    /// Calls an async closure on this loop, as a task. What it holds across an `await` need not
    /// be `Send`.
    ///
    /// ```
    /// let group = loopgroup::EventLoopGroup::new(1)?;
    /// let task = group.next().spawn_with(async || {
    ///     let shared = std::rc::Rc::new(7);
    ///     loopgroup::task::yield_now().await;
    ///     *shared
    /// });
    /// assert_eq!(loopgroup::block_on(task)?, 7);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn spawn_with<F, T>(&self, make: F) -> JoinHandle<T>
    where
        F: AsyncFnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        NewTask::user(TaskInfo::here()).spawn_with(self, make)
    }

    /// Queues a closure, and returns a handle to its result.
    ///
    /// The closures of one submitter run in the order in which it submitted them.
    #[track_caller]
    pub fn submit<F, T>(&self, closure: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.spawn(async move { closure() })
    }

    /// Queues a closure, as [`submit`](Self::submit) does, and forgets it.
    ///
    /// # Errors
    ///
    /// Fails if the loop is full, has shut down, or cannot start its thread. That is logged as well.
    #[track_caller]
    pub fn execute(&self, closure: impl FnOnce() + Send + 'static) -> Result<(), SpawnError> {
        self.submit(closure).forget()
    }

    /// Runs a closure at once if this is the loop's thread, and [queues](Self::execute) it
    /// otherwise. Either way its panic is logged and goes no further.
    ///
    /// # Errors
    ///
    /// Fails if the closure has to be queued and the loop refuses it.
    #[track_caller]
    pub fn dispatch(&self, closure: impl FnOnce() + Send + 'static) -> Result<(), SpawnError> {
        if self.in_event_loop() {
            panic::contain(TaskInfo::here(), closure);
            return Ok(());
        }
        self.execute(closure)
    }
}
