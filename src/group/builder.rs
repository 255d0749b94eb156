//! A group's settings.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::chooser::{Chooser, ChooserFactory};
use super::event_loop_group::EventLoopGroup;
use super::loops::{Loops, OwnedLoops};
use super::per_channel::ThreadPerChannelGroup;
use super::thread::{LoopThread, ThreadConfig};
use super::watchdog::{self, Stall, StallHandler};
use crate::drain::{Drain, DrainTimes};
use crate::event_loop::{EventLoop, LoopConfig, TaskInfo};
use crate::io_error::invalid;
use crate::panic::Contained;
use crate::sync::lock;
use crate::sys::thread::CpuMask;
use crate::sys::{self, Backend, Serial};

/// Configures an [`EventLoopGroup`] or a [`ThreadPerChannelGroup`].
///
/// ```
/// use std::time::Duration;
///
/// let workers = loopgroup::EventLoopGroup::builder()
///     .size(4)
///     .name("worker")
///     .stall_threshold(Duration::from_millis(100))
///     .shutdown_timeout(Duration::from_secs(30))
///     .build()?;
/// assert_eq!(workers.loops()[3].name(), "worker-3");
/// # std::io::Result::Ok(())
/// ```
#[must_use = "a builder does nothing until it builds"]
pub struct GroupBuilder {
    size: usize,
    backend: Option<Backend>,
    config: LoopConfig,
    threads: ThreadConfig,
    chooser: Option<ChooserFactory>,
    on_stall: Option<StallHandler>,
    drain: DrainTimes,
}

impl EventLoopGroup {
    /// A group of `size` loops. Zero asks for the [default size](GroupBuilder::size).
    ///
    /// # Errors
    ///
    /// As [`GroupBuilder::build`].
    pub fn new(size: usize) -> io::Result<Self> {
        Self::builder().size(size).build()
    }

    /// A builder, for a group with other settings.
    pub fn builder() -> GroupBuilder {
        GroupBuilder::new()
    }
}

impl ThreadPerChannelGroup {
    /// A group with no loop yet, that will grow to `max_channels`. For other settings there is
    /// [`GroupBuilder::build_thread_per_channel`].
    ///
    /// # Errors
    ///
    /// Fails if `max_channels` is zero.
    pub fn new(max_channels: usize) -> io::Result<Self> {
        EventLoopGroup::builder().build_thread_per_channel(max_channels)
    }
}

impl GroupBuilder {
    fn new() -> Self {
        static GROUPS: Serial = Serial::new();
        Self {
            size: 0,
            backend: None,
            threads: ThreadConfig::default(),
            config: LoopConfig::named(format!("loopgroup-{}", GROUPS.next() + 1)),
            chooser: None,
            on_stall: None,
            drain: DrainTimes::default(),
        }
    }

    /// The number of loops. Zero, the default, means the environment variable
    /// `LOOPGROUP_THREADS`, or if that is unset, empty or zero, twice the available cores.
    pub fn size(mut self, size: usize) -> Self {
        self.size = size;
        self
    }

    /// The group's name. Its loops and their threads are named `NAME-0`, `NAME-1` and so on.
    /// The default is `loopgroup-N`. Linux shows the first 15 bytes of a thread's name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.config.name = name.into();
        self
    }

    /// How the loops move bytes. The default is `LOOPGROUP_BACKEND`, or else mio. A
    /// thread-per-channel group ignores the variable, since handlers that block would hold back
    /// buffered writes.
    ///
    /// ```
    /// use loopgroup::{Backend, EventLoopGroup};
    ///
    /// let on = |backend| EventLoopGroup::builder().backend(backend).build();
    /// let group = on(Backend::IoUring).or_else(|_| on(Backend::Mio))?;
    /// println!("running on {}", group.next().backend());
    /// # std::io::Result::Ok(())
    /// ```
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// The stack size of each loop's thread, in bytes. The default is the standard library's.
    pub fn stack_size(mut self, bytes: usize) -> Self {
        self.threads.stack_size = Some(bytes);
        self
    }

    /// Starts the loops' threads in place of the standard library.
    ///
    /// The factory is called when a loop is first used, and must have a new thread call
    /// [`LoopThread::run`]. It must not submit work to that loop, even through a shutdown hook. If
    /// it fails, the submission is refused with its error, and the next one tries again.
    ///
    /// ```
    /// let group = loopgroup::EventLoopGroup::builder()
    ///     .thread_factory(|thread| {
    ///         thread.builder().name("custom".into()).spawn(|| thread.run())?;
    ///         Ok(())
    ///     })
    ///     .build()?;
    /// let name = group.submit(|| std::thread::current().name().map(String::from));
    /// assert_eq!(loopgroup::block_on(name)?.as_deref(), Some("custom"));
    /// # std::io::Result::Ok(())
    /// ```
    pub fn thread_factory(
        mut self,
        factory: impl Fn(LoopThread) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.threads.factory = Some(Contained::new(Box::new(factory)));
        self
    }

    /// Adds a hook that each loop runs on its thread before its first task. If it panics, that
    /// loop dies with the work that it had been sent. The group gives it no more, and
    /// [`terminated`](EventLoopGroup::terminated) tells of it.
    pub fn on_thread_start(mut self, hook: impl Fn(&EventLoop) + Send + Sync + 'static) -> Self {
        self.threads.on_start.push(Contained::new(Box::new(hook)));
        self
    }

    /// Adds a hook that each loop runs on its thread after its last task has been dropped.
    ///
    /// The thread's thread-locals are dropped after the hooks, and the shutdown waits for that. So
    /// their destructors must not wait for the shutdown. They run outside the loop, and as on any
    /// thread, a panic in one aborts the process.
    pub fn on_thread_stop(mut self, hook: impl Fn(&EventLoop) + Send + Sync + 'static) -> Self {
        self.threads.on_stop.push(Contained::new(Box::new(hook)));
        self
    }

    /// Makes the group's [`Chooser`]s from its loops. It is called twice: for tasks and for
    /// channels. The default is round robin, in which channels pass over a loop that has been stuck in a
    /// poll for 25 ms.
    pub fn chooser<C: Chooser>(
        mut self,
        make: impl Fn(&[EventLoop]) -> C + Send + 'static,
    ) -> Self {
        self.chooser = Some(Box::new(move |loops| Box::new(make(loops))));
        self
    }

    /// Pins the loops to these CPUs in order, starting over if there are more loops than CPUs.
    ///
    /// Unpinned loops may run wherever the thread that builds the group may. macOS treats pinning
    /// as a hint at most.
    pub fn pin_to_cpus(mut self, cpus: impl IntoIterator<Item = usize>) -> Self {
        self.threads.cpus = cpus.into_iter().collect();
        self
    }

    /// The percentage of a full turn that goes to tasks woken by I/O and timers, from 1 to 99.
    /// All other tasks share the rest. The default is 50.
    ///
    /// It matters only while both kinds have more to do than fits in a turn, and while polls are
    /// much shorter than a turn's millisecond.
    pub fn io_ratio(mut self, percent: u32) -> Self {
        self.config.io_ratio = percent;
        self
    }

    /// Makes each loop refuse new tasks and closures while this many wait for their first poll.
    /// There is no limit by default. Wake-ups and a server's connections are never refused.
    pub fn max_pending_tasks(mut self, limit: usize) -> Self {
        self.config.max_pending_tasks = Some(limit);
        self
    }

    /// Has each loop keep asking its selector for this long after its last work, before it sleeps.
    ///
    /// That trades CPU time for latency, and pays only when the loop has a core to itself. A loop
    /// that has been idle for longer still sleeps. It is off by default.
    pub fn busy_poll(mut self, duration: Duration) -> Self {
        self.config.busy_poll = duration;
        self
    }

    /// Starts a watchdog thread that reports every poll that lasts longer than `threshold`, while
    /// it is still stuck. The least threshold is a millisecond.
    ///
    /// A poll is reported within one and a half times the threshold, and again each time its
    /// duration has doubled. Reports are `tracing` warnings, unless there is an
    /// [`on_stall`](Self::on_stall) callback. The watchdog sleeps while the loops do.
    pub fn stall_threshold(mut self, threshold: Duration) -> Self {
        self.config.stall_threshold = Some(threshold);
        self
    }

    /// Has the watchdog call `callback`, on its own thread, instead of logging. It needs a
    /// [`stall_threshold`](Self::stall_threshold).
    pub fn on_stall(mut self, callback: impl Fn(&Stall) + Send + 'static) -> Self {
        self.on_stall = Some(Box::new(callback));
        self
    }

    /// How long a [graceful shutdown](EventLoopGroup::shutdown_gracefully) waits for connections and tasks
    /// before it drops them. The default is 15 s. Zero skips every step, the clean-ups included.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.drain.timeout = timeout;
        self
    }

    /// Has a graceful shutdown tell its connections one after another, evenly over `period`, so that
    /// their clients do not all come back at once. Each is served as usual until its turn. By default
    /// all are told at once.
    ///
    /// The [timeout](Self::shutdown_timeout) runs from the end of the period. The shutdown of one server
    /// is paced alike.
    pub fn shutdown_pace(mut self, period: Duration) -> Self {
        self.drain.pace = period;
        self
    }

    /// The least time that the [clean-ups](crate::LoopLocal::with_clean_up) have between them, even if the
    /// connections and tasks have used up the timeout. The default is 5 s.
    pub fn clean_up_timeout(mut self, timeout: Duration) -> Self {
        self.drain.clean_ups = timeout;
        self
    }

    /// How long a graceful shutdown must have seen no task before it goes on to the clean-ups, so that
    /// work from other threads can still come in. The default is none. The timeout holds all the same.
    pub fn quiet_period(mut self, period: Duration) -> Self {
        self.drain.quiet_period = period;
        self
    }

    /// Gives each loop a tokio runtime that shares its thread, so that any crate written for tokio
    /// runs on the loops. See [`tokio1`](crate::interop::tokio1#tokio-on-the-loops).
    ///
    /// ```
    /// let group = loopgroup::EventLoopGroup::builder().size(2).with_tokio().build()?;
    /// let answer = group.spawn(async { tokio::spawn(async { 42 }).await });
    /// assert_eq!(loopgroup::block_on(answer)??, 42);
    /// # std::io::Result::Ok(())
    /// ```
    #[cfg(feature = "tokio-runtime")]
    #[track_caller]
    pub fn with_tokio(self) -> Self {
        self.tokio_task(Some(TaskInfo::for_tokio()))
    }

    pub(crate) fn tokio_task(mut self, task: Option<TaskInfo>) -> Self {
        self.config.tokio_task = task;
        self
    }

    /// Opens the loops' selectors. Each thread starts when its loop is first used.
    ///
    /// # Errors
    ///
    /// Fails if a setting, `LOOPGROUP_THREADS` or `LOOPGROUP_BACKEND` is invalid, if the back end
    /// is not available, or if a selector cannot be opened. The earlier ones are then closed.
    pub fn build(mut self) -> io::Result<EventLoopGroup> {
        let size = match self.size {
            0 => sys::thread::default_count()?,
            size => size,
        };
        self.backend = Some(self.backend.map_or_else(Backend::from_env, Ok)?);
        let make_chooser = self.chooser.take();
        let owner = self.start(size)?;
        Ok(EventLoopGroup::assemble(owner, make_chooser))
    }

    /// Builds a group that gives each channel a loop of its own, and has at most `max_channels`.
    /// The size and the chooser do not apply.
    ///
    /// # Errors
    ///
    /// Fails if a setting is invalid, or if `max_channels` is zero.
    pub fn build_thread_per_channel(
        self,
        max_channels: usize,
    ) -> io::Result<ThreadPerChannelGroup> {
        if max_channels == 0 {
            return Err(invalid("max_channels is 0: it must be at least 1"));
        }
        let owner = self.start(0)?;
        Ok(ThreadPerChannelGroup::assemble(owner, max_channels))
    }

    fn start(mut self, size: usize) -> io::Result<OwnedLoops> {
        self.check()?;
        self.config.busy_poll = sys::thread::spin_time(self.config.busy_poll);
        self.config.backend = self.backend.unwrap_or_default();
        self.config.cpu_mask = CpuMask::of_this_thread();
        let name = format!("group {}", self.config.name);
        let drain = Drain::new(name, self.drain);
        let loops = Arc::new(Loops::new(self.config, self.threads, drain));
        for _ in 0..size {
            loops.add(&mut lock(&loops.list), size)?;
        }
        watchdog::start(&loops, self.on_stall)?;
        Ok(OwnedLoops(loops))
    }

    fn check(&self) -> io::Result<()> {
        let (config, least) = (&self.config, watchdog::LEAST_THRESHOLD);
        let (name, io_ratio, stall_threshold) =
            (&config.name, config.io_ratio, config.stall_threshold);
        let problem = if name.contains('\0') {
            format!("the name {name:?} contains a NUL, which a thread's name cannot")
        } else if !(1..=99).contains(&io_ratio) {
            format!("io_ratio is {io_ratio}: it must be from 1 to 99")
        } else if config.max_pending_tasks == Some(0) {
            "max_pending_tasks is 0: it must be at least 1".to_owned()
        } else if let Some(threshold) = stall_threshold.filter(|it| *it < least) {
            format!("stall_threshold is {threshold:?}: it must be at least {least:?}")
        } else if self.on_stall.is_some() && stall_threshold.is_none() {
            "on_stall needs a stall_threshold".to_owned()
        } else {
            return sys::thread::check_cpus(&self.threads.cpus);
        };
        Err(invalid(problem))
    }
}

impl fmt::Debug for GroupBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("GroupBuilder")
            .field("name", &self.config.name)
            .field("size", &self.size)
            .finish_non_exhaustive()
    }
}
