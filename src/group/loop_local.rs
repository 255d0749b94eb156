//! State of which each loop of a group has its own.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::{fmt, io};

use super::event_loop_group::EventLoopGroup;
use crate::drain::{CleanUp, Workload, report_failure};
use crate::event_loop::{EventLoop, Role, TaskInfo, local};
use crate::io_error::{BoxError, Doing};
use crate::task::NewTask;
use crate::{panic, until_shutdown};

/// The key to a value of which each loop of a group has its own: a pool, a cache, a client.
///
/// The key is `Copy` and `Send`. The values need be neither, and are reached with no lock. Each
/// lives until its loop ends, and is dropped there after the loop's tasks. Make them before you
/// `bind`, and no connection is accepted until every worker has its value.
///
/// ```
/// use loopgroup::{EventLoopGroup, LoopLocal};
/// use std::{cell::Cell, io};
///
/// let workers = EventLoopGroup::new(2)?;
/// loopgroup::block_on(async {
///     let hits = LoopLocal::new(&workers, async || io::Result::Ok(Cell::new(0))).await?;
///     workers.spawn(async move { hits.get().set(7) }).await?;
///     assert_eq!(workers.on_each_loop(async move || hits.get().get()).await?, [7, 0]);
///     io::Result::Ok(())
/// })?;
/// # io::Result::Ok(())
/// ```
pub struct LoopLocal<T> {
    key: u64,
    value: PhantomData<fn() -> T>,
}

impl<T: 'static> LoopLocal<T> {
    /// Calls a clone of `make` on each of the group's loops, starting now, and resolves when all
    /// have returned.
    ///
    /// # Errors
    ///
    /// Fails if `make` fails or panics on any loop, or if a loop has stopped. A shutdown drops a
    /// call that has not returned. The error names the loop, has the cause as its source, and
    /// keeps the kind of an `io::Error`.
    ///
    /// # Cancel safety
    ///
    /// The calls go on if the future is dropped. Then, as after an error, the values that were
    /// made stay until their loops end.
    #[track_caller]
    pub fn new<F, E>(
        group: &EventLoopGroup,
        make: F,
    ) -> impl Future<Output = io::Result<Self>> + Send + use<T, F, E>
    where
        F: AsyncFnOnce() -> Result<T, E> + Clone + Send + 'static,
        E: Into<BoxError>,
    {
        Self::unused().fill(group, make, TaskInfo::here())
    }

    /// As [`new`](Self::new), and a graceful shutdown calls `clean_up` on each loop that has a value.
    ///
    /// That happens last, when the group's connections and tasks have ended or have been cut. Background
    /// tasks and tokio's still run. Keys are cleaned up one after another, the newest first, and have
    /// [their own time](crate::GroupBuilder::clean_up_timeout). One that takes more than an equal share of it goes on
    /// beside the next. The report lists a clean-up that panicked or did not end in time, and is then not clean.
    ///
    /// ```
    /// # use std::{io, rc::Rc};
    /// # struct Pool;
    /// # impl Pool {
    /// #     async fn connect() -> io::Result<Self> { Ok(Self) }
    /// #     async fn close(&self) {}
    /// # }
    /// # let workers = loopgroup::EventLoopGroup::new(2)?;
    /// # loopgroup::block_on(async {
    /// let close = async |pool: Rc<Pool>| pool.close().await;
    /// let pools = loopgroup::LoopLocal::with_clean_up(&workers, Pool::connect, close).await?;
    /// # assert!(workers.shutdown_gracefully().await.is_clean());
    /// # io::Result::Ok(()) })?;
    /// # io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn with_clean_up<F, E, C>(
        group: &EventLoopGroup,
        make: F,
        clean_up: C,
    ) -> impl Future<Output = io::Result<Self>> + Send + use<T, F, E, C>
    where
        F: AsyncFnOnce() -> Result<T, E> + Clone + Send + 'static,
        E: Into<BoxError>,
        C: AsyncFnOnce(Rc<T>) + Clone + Send + 'static,
    {
        let (key, origin) = (Self::unused(), TaskInfo::here());
        let task = origin.clone().named("clean-up of a LoopLocal");
        let drain = group.core().drain();
        drain.add_clean_up(CleanUp::new(task.clone(), move |loops, _| {
            for event_loop in loops {
                let (clean_up, task) = (clean_up.clone(), task.clone());
                let new_task = NewTask::runtime(task.clone()).with_role(Role::CleanUp);
                let work = async move || {
                    if let Some(value) = key.try_get() {
                        panic::unwind_safely(clean_up(value)).await;
                    }
                    Ok(())
                };
                new_task.spawn_with(event_loop, async || report_failure(task, work()).await);
            }
        }));
        key.fill(group, make, origin)
    }

    /// The calling loop's value. In a future that must be `Send`, such as an axum handler, let go
    /// of the `Rc` before the next `await`: `let pool = Pool::clone(&pools.get());`.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread is not one of the group's loops.
    #[track_caller]
    pub fn get(self) -> Rc<T> {
        let Some(value) = self.try_get() else {
            let here = EventLoop::current().map(|it| format!("event loop {}", it.name()));
            let here = here.unwrap_or_else(|| "a thread that runs no loop".to_owned());
            panic!(
                "{self:?} has no value on {here}: use it in a task of its group, as with `spawn_with`"
            );
        };
        value
    }

    /// The calling loop's value, if the calling thread is one of the group's loops.
    pub fn try_get(self) -> Option<Rc<T>> {
        local::with(|local| local.value(self.key))??.downcast().ok()
    }

    fn unused() -> Self {
        static KEYS: AtomicU64 = AtomicU64::new(0);
        Self {
            key: KEYS.fetch_add(1, Ordering::Relaxed),
            value: PhantomData,
        }
    }

    fn fill<F, E>(
        self,
        group: &EventLoopGroup,
        make: F,
        origin: TaskInfo,
    ) -> impl Future<Output = io::Result<Self>> + Send + use<T, F, E>
    where
        F: AsyncFnOnce() -> Result<T, E> + Clone + Send + 'static,
        E: Into<BoxError>,
    {
        let task = origin.named("set-up of a LoopLocal");
        let made = group.gather(task, async move || {
            let made = panic::unwind_safely(until_shutdown(make())).await;
            let made = made.ok_or_else(|| io::Error::other("the loop is shutting down"))?;
            let value = Rc::new(made.map_err(into_io_error)?);
            local::with(|local| local.set_value(self.key, value));
            io::Result::Ok(())
        });
        let loops = group.loops().to_vec();
        async move {
            for (made, event_loop) in made.await.into_iter().zip(loops) {
                let made = made.unwrap_or_else(|unfinished| Err(unfinished.into()));
                let name = event_loop.name();
                made.doing(|| format!("cannot set up the state of event loop {name}"))?;
            }
            Ok(self)
        }
    }
}

fn into_io_error(error: impl Into<BoxError>) -> io::Error {
    let error = error.into().downcast();
    error.map_or_else(io::Error::other, |error| *error)
}

impl<T> Clone for LoopLocal<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for LoopLocal<T> {}

impl<T> fmt::Debug for LoopLocal<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "LoopLocal<{}>", std::any::type_name::<T>())
    }
}
