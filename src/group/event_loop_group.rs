//! A fixed number of loops, and choosers that spread work over them.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_task::{FutureObj, Spawn};

use super::chooser::{ChooserFactory, LivingChooser, ResponsiveChooser, RoundRobinChooser};
use super::dump::{self, TaskDump};
use super::loops::{Loops, OwnedLoops, Reservation};
use crate::drain::{Shutdown, Workload};
use crate::event_loop::{EventLoop, Metrics, SpawnError, State, TaskInfo};
use crate::task::{JoinError, JoinHandle, NewTask};

/// A fixed number of event loops that share tasks and channels between them.
///
/// This is a handle: clones lead to the same group. Dropping the last one starts a
/// [graceful shutdown](Self::shutdown_gracefully) and does not wait for it. A listening server
/// holds a handle of its own, and so does a bootstrap that was given the group.
///
/// Returning from `main` ends the process with no drain, so await the shutdown first.
///
/// ```
/// use loopgroup::EventLoopGroup;
///
/// let group = EventLoopGroup::new(2)?;
/// loopgroup::block_on(async {
///     assert_eq!(group.spawn(async { 6 * 7 }).await?, 42);
///     println!("{}", group.shutdown_gracefully().await);
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct EventLoopGroup(Arc<FixedGroup>);

struct FixedGroup {
    owner: OwnedLoops,
    loops: Box<[EventLoop]>,
    for_tasks: LivingChooser,
    for_channels: LivingChooser,
}

impl EventLoopGroup {
    pub(super) fn assemble(owner: OwnedLoops, make_chooser: Option<ChooserFactory>) -> Self {
        owner.seal();
        let loops = owner.loops().into_boxed_slice();
        let (for_tasks, for_channels) = match make_chooser {
            Some(make) => (make(&loops), make(&loops)),
            None => (
                Box::new(RoundRobinChooser::new(&loops)) as _,
                Box::new(ResponsiveChooser::new(&loops)) as _,
            ),
        };
        Self(Arc::new(FixedGroup {
            for_tasks: LivingChooser::new(for_tasks, &loops),
            for_channels: LivingChooser::new(for_channels, &loops),
            loops,
            owner,
        }))
    }

    pub(crate) fn core(&self) -> &Arc<Loops> {
        &self.0.owner
    }

    #[inline]
    fn for_task(&self) -> &EventLoop {
        self.0.for_tasks.choose()
    }

    /// All the loops, in order.
    pub fn loops(&self) -> &[EventLoop] {
        &self.0.loops
    }

    /// The loop that the chooser picks for the next task.
    pub fn next(&self) -> EventLoop {
        self.for_task().clone()
    }

    /// A place on the loop that the chooser picks for the next channel. Bootstraps call this.
    pub fn reserve(&self) -> Reservation {
        Reservation::on(self.0.for_channels.choose())
    }

    /// [`EventLoop::spawn`] on the [`next`](Self::next) loop.
    #[track_caller]
    pub fn spawn<F>(&self, future: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        boxed_if_large!(future: F => self.for_task().spawn(future))
    }

    /// [`EventLoop::spawn_with`] on the [`next`](Self::next) loop.
    #[track_caller]
    pub fn spawn_with<F, T>(&self, make: F) -> JoinHandle<T>
    where
        F: AsyncFnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.for_task().spawn_with(make)
    }

    /// Calls a clone of an async closure on every loop, starting now, and gathers the results in
    /// the order of the [`loops`](Self::loops).
    ///
    /// ```
    /// use loopgroup::{EventLoop, EventLoopGroup};
    ///
    /// let group = EventLoopGroup::new(3)?;
    /// let indexes = group.on_each_loop(async || EventLoop::current().map(|it| it.index()));
    /// assert_eq!(loopgroup::block_on(indexes)?, [Some(0), Some(1), Some(2)]);
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Errors
    ///
    /// Once every call has ended, fails with the first that panicked, was cancelled or was refused.
    ///
    /// # Cancel safety
    ///
    /// The calls go on if the future is dropped.
    #[track_caller]
    pub fn on_each_loop<F, T>(
        &self,
        call: F,
    ) -> impl Future<Output = Result<Vec<T>, JoinError>> + Send + use<F, T>
    where
        F: AsyncFnOnce() -> T + Clone + Send + 'static,
        T: Send + 'static,
    {
        let results = self.gather(TaskInfo::here(), call);
        async { results.await.into_iter().collect() }
    }

    pub(super) fn gather<F, T>(
        &self,
        task: TaskInfo,
        call: F,
    ) -> impl Future<Output = Vec<Result<T, JoinError>>> + Send + use<F, T>
    where
        F: AsyncFnOnce() -> T + Clone + Send + 'static,
        T: Send + 'static,
    {
        let start = |on| NewTask::user(task.clone()).spawn_with(on, call.clone());
        let tasks: Vec<_> = self.loops().iter().map(start).collect();
        async {
            let mut results = Vec::new();
            for task in tasks {
                results.push(task.await);
            }
            results
        }
    }

    /// [`EventLoop::submit`] on the [`next`](Self::next) loop.
    #[track_caller]
    pub fn submit<F, T>(&self, closure: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.for_task().submit(closure)
    }

    /// [`EventLoop::execute`] on the [`next`](Self::next) loop.
    ///
    /// # Errors
    ///
    /// Fails if that loop is full, has shut down, or cannot start its thread.
    #[track_caller]
    pub fn execute(&self, closure: impl FnOnce() + Send + 'static) -> Result<(), SpawnError> {
        self.for_task().execute(closure)
    }

    /// [`EventLoop::schedule`] on the [`next`](Self::next) loop.
    #[track_caller]
    pub fn schedule<F, T>(&self, delay: Duration, closure: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.for_task().schedule(delay, closure)
    }

    /// [`EventLoop::schedule_at_fixed_rate`] on the [`next`](Self::next) loop.
    ///
    /// # Panics
    ///
    /// Panics if `period` is zero.
    #[track_caller]
    pub fn schedule_at_fixed_rate<F>(
        &self,
        delay: Duration,
        period: Duration,
        closure: F,
    ) -> JoinHandle<()>
    where
        F: FnMut() + Send + 'static,
    {
        self.for_task()
            .schedule_at_fixed_rate(delay, period, closure)
    }

    /// [`EventLoop::schedule_with_fixed_delay`] on the [`next`](Self::next) loop.
    ///
    /// # Panics
    ///
    /// Panics if `period` is zero.
    #[track_caller]
    pub fn schedule_with_fixed_delay<F>(
        &self,
        delay: Duration,
        period: Duration,
        closure: F,
    ) -> JoinHandle<()>
    where
        F: FnMut() + Send + 'static,
    {
        self.for_task()
            .schedule_with_fixed_delay(delay, period, closure)
    }

    /// Where the group is in its life. It is running once any of its loops is.
    pub fn state(&self) -> State {
        self.core().state()
    }

    /// The sum of its loops' [metrics](EventLoop::metrics).
    pub fn metrics(&self) -> Metrics {
        self.loops().iter().map(EventLoop::metrics).sum()
    }

    /// Lists every live task, with its loop, name, spawn location and [what it serves](TaskInfo::work).
    ///
    /// A loop that does not answer within the [stall threshold](crate::GroupBuilder::stall_threshold), or
    /// within a second if there is none, is marked as stuck. That time counts on the caller's
    /// clock, so a [paused](crate::time::pause) one gives the loops none.
    ///
    /// ```
    /// let group = loopgroup::EventLoopGroup::new(1)?;
    /// group.spawn(std::future::pending::<()>());
    /// let dump = loopgroup::block_on(group.dump());
    /// assert_eq!(dump.loops()[0].tasks().len(), 1);
    /// println!("{dump}");
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if it has to wait on a thread that runs no loop.
    pub async fn dump(&self) -> TaskDump {
        dump::dump(self.core()).await
    }

    /// Begins a graceful shutdown now, whether or not the result is awaited.
    ///
    /// It goes in steps, and each ends as soon as its work has. Sleeps, I/O and spawning work throughout.
    ///
    /// | Step | What happens | Time, and by default |
    /// | --- | --- | --- |
    /// | Connections | Listeners take what is in their backlog and close. [Shutdown hooks](EventLoop::on_shutdown) run. Handlers are [told](crate::shutting_down), so pipelines finish the message in hand and close. | The [pace](crate::GroupBuilder::shutdown_pace) and the [timeout](crate::GroupBuilder::shutdown_timeout): 15 s |
    /// | Handlers' tasks | What handlers have spawned, and was told with them, can still use the other tasks | Up to a fifth of the timeout: 3 s |
    /// | Tasks | All other tasks are told. Scheduled closures are cancelled, and pools close their idle connections. [Background tasks](crate::task::Builder::background) are not waited for. tokio's tasks are, until they have been idle for a second, or have run for 3 s with none ending. | What is left, and at least a fifth |
    /// | Clean-ups | Those of [`LoopLocal`](crate::LoopLocal::with_clean_up)s run | What is left, and at least [their own](crate::GroupBuilder::clean_up_timeout): 5 s |
    /// | Stop | The loops drop their background tasks and their values, and wait for tokio's blocking jobs | What is left |
    ///
    /// Handlers and tasks that outlast their step are dropped, and the report names them. In the last
    /// fifth of the connections' time, a peer that takes no output for a tenth of it is reset, whatever its stall or close
    /// timeout. Its handler so gets an error and can finish, and the report names it too. A client from the backlog is told
    /// only after a second, or a fifth of the time left if that is less, so that its request is served.
    ///
    /// Past the time, a loop that has got nothing done for a quarter of a second is reported as
    /// stuck and no longer waited for, and one that is still dropping its tasks has two seconds. So by
    /// default a shutdown takes at most 26 s. A later call gives the same report, and can only shorten the time.
    pub fn shutdown_gracefully(&self) -> Shutdown {
        self.shutdown_within(self.core().drain.times.total())
    }

    /// [`shutdown_gracefully`](Self::shutdown_gracefully), with `timeout` for the pace and the timeout together.
    /// Tasks and clean-ups still get their least times after that, unless it is zero.
    pub fn shutdown_within(&self, timeout: Duration) -> Shutdown {
        self.core().shut_down(timeout)
    }

    /// Refuses all further work, and has each loop drop its tasks at the end of its current turn. No clean-up runs.
    pub fn shutdown_now(&self) -> Shutdown {
        self.shutdown_within(Duration::ZERO)
    }

    /// Resolves when every loop has ended, stuck ones included, and has dropped its thread-locals.
    /// It does not start a shutdown, and does not keep the group alive.
    ///
    /// # Errors
    ///
    /// Tells of a loop that died: its selector failed, or its start hook panicked. The other loops
    /// go on until the shutdown, and take its share of the work. The death is logged at once, and
    /// counted in the [metrics](Metrics::dead_loops).
    ///
    /// # Panics
    ///
    /// The future panics if one of the group's own tasks awaits it.
    pub fn terminated(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        self.core().terminated()
    }
}

/// The trait has one error, "shut down", which also stands for a full loop.
impl Spawn for EventLoopGroup {
    #[track_caller]
    fn spawn_obj(&self, future: FutureObj<'static, ()>) -> Result<(), futures_task::SpawnError> {
        self.for_task().spawn_obj(future)
    }

    fn status(&self) -> Result<(), futures_task::SpawnError> {
        let living = self.loops().iter().find(|it| it.cause_of_death().is_none());
        living.map_or(Err(futures_task::SpawnError::shutdown()), Spawn::status)
    }
}

impl fmt::Debug for EventLoopGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventLoopGroup")
            .field("name", &self.core().config.name)
            .field("size", &self.loops().len())
            .field("state", &self.state())
            .finish()
    }
}
