//! A server's `main`: set up, wait for a reason to stop, and drain.

use std::future::poll_fn;
use std::io;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use super::builder::ServerBootstrap;
use crate::drain::{self, Drain, LoopReport, ShutdownReport, Workload};
use crate::event_loop::{EventLoop, LatchWait, TaskInfo, local};
use crate::group::EventLoopGroup;
use crate::panic::{self, Payload};
use crate::signal::{self, ShutdownSignal};
use crate::sys::{self, Backend};
use crate::task;

/// Runs a server from its start to its drain. [`Runner`] has the settings.
///
/// 1. It [raises the limit on descriptors](Runner::raise_descriptor_limit), makes a boss group of one
///    loop and a worker group of the default size, and catches Ctrl-C and SIGTERM as
///    [`signal::shutdown`] does.
/// 2. It runs `set_up` on the calling thread, which is a loop as under [`block_on`](crate::block_on).
///    That should return once it has bound its servers. What it returns is kept until the end.
/// 3. It waits for a signal, for a loop to die, or for somebody to shut either group down. A signal
///    or a death that comes during `set_up` drops it.
/// 4. It **always** drains, after an error or a panic in `set_up` too: the boss, the workers, and
///    then the tasks that were spawned on the calling thread, which share the workers' timeout.
///
/// ```no_run
/// use futures::AsyncWriteExt;
/// use loopgroup::net::TcpChannel;
///
/// fn main() -> std::io::Result<()> {
///     loopgroup::run(async |groups| {
///         let greet = async |mut channel: TcpChannel| channel.write_all(b"hello").await;
///         groups.server().child_handler(greet).bind("127.0.0.1:7000").await
///     })
/// }
/// ```
///
/// # Errors
///
/// Returns the error of `set_up`, or of step 1. Otherwise it fails if the drain was not
/// [clean](ShutdownReport::is_clean): with the kind `Other` if a loop died, and else `TimedOut`.
/// That error holds the [`ShutdownReport`], which `io::Error::downcast` gives back.
/// After a clean drain it fails with `Interrupted` if a signal has cut `set_up` short.
///
/// # Panics
///
/// Panics if the calling thread already runs a loop, or under `Runner::with_tokio` a tokio runtime:
/// remove `#[tokio::main]`. A panic in `set_up` goes on after the drain.
#[track_caller]
pub fn run<T, E: From<io::Error>>(
    set_up: impl AsyncFnOnce(&Groups) -> Result<T, E>,
) -> Result<(), E> {
    Runner::new().run(set_up)
}

/// The groups that [`run`] has made, or was given.
#[derive(Clone, Debug)]
pub struct Groups {
    boss: EventLoopGroup,
    workers: EventLoopGroup,
}

impl Groups {
    /// A bootstrap that accepts on the boss and serves on the workers.
    pub fn server(&self) -> ServerBootstrap {
        ServerBootstrap::new(&self.boss, &self.workers)
    }

    /// The group that accepts.
    pub fn boss(&self) -> &EventLoopGroup {
        &self.boss
    }

    /// The group that serves. To end [`run`] from the program, start this group's shutdown.
    pub fn workers(&self) -> &EventLoopGroup {
        &self.workers
    }
}

/// [`run`] with settings.
///
/// ```
/// use loopgroup::{EventLoopGroup, Runner};
/// use std::time::Duration;
///
/// let workers = EventLoopGroup::builder().size(4).shutdown_timeout(Duration::from_secs(30));
/// Runner::new().workers(workers.build()?).run(async |groups| {
///     assert_eq!(groups.workers().loops().len(), 4);
///     groups.workers().shutdown_gracefully();
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Debug, Default)]
#[must_use = "a builder does nothing until it runs"]
pub struct Runner {
    boss: Option<EventLoopGroup>,
    workers: Option<EventLoopGroup>,
    backend: Option<Backend>,
    tokio_task: Option<TaskInfo>,
    keeps_descriptor_limit: bool,
}

impl Runner {
    /// The settings of [`run`].
    pub fn new() -> Self {
        Self::default()
    }

    /// Accepts on this group, in place of one loop named `boss`.
    pub fn boss(mut self, group: EventLoopGroup) -> Self {
        self.boss = Some(group);
        self
    }

    /// Serves on this group, in place of one named `worker`. It may be the boss too.
    ///
    /// To serve on a [`ThreadPerChannelGroup`](crate::ThreadPerChannelGroup), make the bootstrap and
    /// shut that group down yourself.
    pub fn workers(mut self, group: EventLoopGroup) -> Self {
        self.workers = Some(group);
        self
    }

    /// The back end of the calling thread and of the groups that the runner makes, in place of
    /// `LOOPGROUP_BACKEND`. A group of your own keeps the one that it was built with.
    pub fn backend(mut self, backend: Backend) -> Self {
        self.backend = Some(backend);
        self
    }

    /// Whether to raise the process's soft limit on descriptors to its hard one, or on macOS to at most
    /// 10,240. By default it is raised.
    ///
    /// Child processes inherit the limit. Turn this off if one of them, or a C library in this process,
    /// calls select(2), which takes only the first 1,024 descriptors.
    pub fn raise_descriptor_limit(mut self, raise: bool) -> Self {
        self.keeps_descriptor_limit = !raise;
        self
    }

    /// Lets crates written for tokio run in the set-up and on the workers. A group of your own
    /// must have been built [`with_tokio`](crate::GroupBuilder::with_tokio) to be the workers.
    #[cfg(feature = "tokio-runtime")]
    #[track_caller]
    pub fn with_tokio(mut self) -> Self {
        self.tokio_task = Some(TaskInfo::for_tokio());
        self
    }

    /// As [`run`], whose errors and panics it has.
    #[track_caller]
    pub fn run<T, E: From<io::Error>>(
        self,
        set_up: impl AsyncFnOnce(&Groups) -> Result<T, E>,
    ) -> Result<(), E> {
        local::forbid("`run`", "call it from `main`");
        if !self.keeps_descriptor_limit {
            sys::descriptors::raise_limit();
        }
        let (tokio_task, backend) = (self.tokio_task.clone(), self.backend);
        let groups = self.into_groups()?;
        let outcome = task::try_block_on(tokio_task, backend, async {
            let mut stop = None;
            let served = match StopReasons::watch(&groups) {
                Ok(reasons) => {
                    serve(
                        stop.insert(reasons),
                        task::Deferred::new(|| set_up(&groups)),
                    )
                    .await
                }
                Err(error) => Ok(Err(error.into())),
            };
            let drained = drain(&groups).await;
            served.map(|served| served.and_then(|kept| Ok(drained.and(finished(kept))?)))
        });
        outcome?.unwrap_or_else(|payload| resume_unwind(payload))
    }

    fn into_groups(self) -> io::Result<Groups> {
        let builder = || match self.backend {
            Some(backend) => EventLoopGroup::builder().backend(backend),
            None => EventLoopGroup::builder(),
        };
        let boss = builder().name("boss").size(1);
        let workers = builder().name("worker").tokio_task(self.tokio_task.clone());
        let groups = Groups {
            boss: self.boss.map_or_else(|| boss.build(), Ok)?,
            workers: self.workers.map_or_else(|| workers.build(), Ok)?,
        };
        if self.tokio_task.is_some() && !groups.workers.core().has_tokio() {
            return Err(crate::io_error::invalid(
                "the runner has `with_tokio`, but its workers were built without: add it to their builder",
            ));
        }
        Ok(groups)
    }
}

/// What makes `run` begin its drain. It outlives the drain, so that a first signal during the drain
/// does not end the process.
struct StopReasons {
    signal: ShutdownSignal,
    deaths: [LatchWait; 2],
    shutdowns: [LatchWait; 2],
}

impl StopReasons {
    fn watch(groups: &Groups) -> io::Result<Self> {
        let both = [groups.boss.core(), groups.workers.core()];
        Ok(Self {
            signal: signal::shutdown()?,
            deaths: both.map(|group| group.first_death()),
            shutdowns: both.map(|group| group.drain.begun.wait()),
        })
    }

    /// A group's shutdown does not interrupt the set-up, which may be awaiting that very shutdown.
    /// The set-up is told through `shutting_down`, and the drain begins once it has returned.
    fn poll(&mut self, cx: &mut Context<'_>, is_set_up: bool) -> Poll<()> {
        let mut is_set = |latch: &mut LatchWait| latch.poll_set(cx.waker()).is_ready();
        let is_shut_down = self.shutdowns.iter_mut().any(&mut is_set);
        if is_shut_down {
            local::with(|local| local.handle.shutting_down().set());
        }
        if (is_shut_down && is_set_up) || self.deaths.iter_mut().any(is_set) {
            return Poll::Ready(());
        }
        Pin::new(&mut self.signal).poll(cx)
    }
}

/// Resolves when it is time to drain. `None` stands for a set-up that was interrupted.
async fn serve<T, E>(
    stop: &mut StopReasons,
    set_up: impl Future<Output = Result<T, E>>,
) -> Result<Result<Option<T>, E>, Payload> {
    let mut set_up = Box::pin(Some(set_up));
    let outcome = poll_fn(|cx| match panic::poll_or_unwind(set_up.as_mut(), cx) {
        Poll::Pending => stop.poll(cx, false).map(|()| Ok(Ok(None))),
        Poll::Ready(outcome) => Poll::Ready(outcome.map(|result| result.map(Some))),
    });
    let outcome = outcome.await;
    panic::contain("a destructor in the set-up", || drop(set_up));
    if matches!(outcome, Ok(Ok(Some(_)))) {
        poll_fn(|cx| stop.poll(cx, true)).await;
    }
    outcome
}

fn finished<T>(set_up: Option<T>) -> io::Result<()> {
    let cause = "a signal came before the set-up had returned, and cut it short: \
        spawn what is to go on running, and do not await it there";
    let interrupted = || io::Error::new(io::ErrorKind::Interrupted, cause);
    set_up.map(drop).ok_or_else(interrupted)
}

async fn drain(groups: &Groups) -> io::Result<()> {
    let event_loop = local::check("`run`")?;
    event_loop.shutting_down().set();
    let boss = groups.boss.shutdown_gracefully().await;
    let (began, timeout) = (sys::now(), groups.workers.core().drain.timeout);
    let workers = groups.workers.shutdown_gracefully().await;

    let drain = Drain::new("the loop of `run`".to_owned(), timeout, Duration::ZERO);
    let time_left = timeout.saturating_sub(sys::now() - began);
    let main = drain::shut_down(Arc::new(MainLoop { drain, event_loop }), time_left).await;

    let has_death = |report: &ShutdownReport| {
        let mut loops = report.loops().iter();
        loops.any(|it| it.event_loop().cause_of_death().is_some())
    };
    let unclean = [workers, boss, main]
        .into_iter()
        .filter(|it| !it.is_clean());
    match unclean.min_by_key(|report| !has_death(report)) {
        None => Ok(()),
        Some(report) if has_death(&report) => Err(io::Error::other(report)),
        Some(report) => Err(io::Error::new(io::ErrorKind::TimedOut, report)),
    }
}

/// The tasks of the calling thread's loop. What is left of them is dropped when `run` returns.
struct MainLoop {
    drain: Drain,
    event_loop: EventLoop,
}

impl Workload for MainLoop {
    fn drain(&self) -> &Drain {
        &self.drain
    }

    fn loops(&self) -> Vec<EventLoop> {
        vec![self.event_loop.clone()]
    }

    fn includes_caller(&self) -> bool {
        false
    }

    fn idle_generation(&self) -> Option<u64> {
        (self.event_loop.shared.counters.foreground.live() == 0).then_some(0)
    }

    fn cut(&self) {}

    fn is_finished_on(&self, _: &EventLoop) -> bool {
        true
    }

    fn leftovers(&self, event_loop: &EventLoop) -> LoopReport {
        let mut tasks = event_loop.shared.tasks.listed();
        tasks.retain(|task| !task.is_background());
        LoopReport::new(event_loop, tasks)
    }
}
