//! A server's `main`: set up, wait for a reason to stop, and drain.

use std::future::poll_fn;
use std::io;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::groups::{Groups, Lifecycle};
use super::restart::{RestartSettings, Restarts};
use crate::drain::{LoopReport, ShutdownReport};
use crate::event_loop::{EventLoop, LatchWait, TaskInfo, local};
use crate::group::EventLoopGroup;
use crate::panic::{self, Payload};
use crate::signal::{self, ShutdownSignal};
use crate::sync::lock;
use crate::sys::{self, Backend};
use crate::task;

/// Runs a server from its start to its drain. [`Runner`] has the settings.
///
/// 1. It [raises the limit on descriptors](Runner::raise_descriptor_limit), makes a boss group of one
///    loop and a worker group of the default size, and catches Ctrl-C and SIGTERM as
///    [`signal::shutdown`] does.
/// 2. It runs `set_up` on the calling thread, which is a loop as under [`block_on`](crate::block_on).
///    That should return once it has bound its servers. What it returns is kept until the end.
/// 3. It waits for a signal, for [`Groups::stop`], for a loop to die, or for somebody to shut either group down.
///    A signal or a death that comes during `set_up` drops it.
/// 4. It leaves: [readiness](Groups::readiness) turns false, and it goes on accepting for the
///    [delay](Runner::leaving_delay) and the [hooks](Groups::before_drain), if you have set any.
/// 5. It **always** drains, after an error or a panic in `set_up` too, in the
///    [steps](EventLoopGroup::shutdown_gracefully) of the workers. The boss and the tasks that were spawned on the calling
///    thread are told with the workers' tasks, so handlers can use them to the end.
///
/// With the default settings, steps 4 and 5 take at most 29 s. Under systemd, it says when it is ready and when it is stopping.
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
/// [clean](ShutdownReport::is_clean): with the kind `Other` if a loop died or a clean-up failed, and else `TimedOut`.
/// That error holds the [`ShutdownReport`], which `io::Error::downcast` gives back, and
/// [`Runner::run_with_report`] gives a clean one too.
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
    leaving_delay: Duration,
    pub(super) restart: RestartSettings,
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

    /// Serves on this group, in place of one named `worker`. It may be the boss too. Its builder has
    /// the shutdown's [timeout](crate::GroupBuilder::shutdown_timeout) and [pace](crate::GroupBuilder::shutdown_pace).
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

    /// How long the server goes on accepting after a signal, while its [readiness](Groups::readiness) is
    /// false. Make it long enough for your balancer to notice. There is none by default, and it comes
    /// on top of the shutdown's timeouts.
    pub fn leaving_delay(mut self, delay: Duration) -> Self {
        self.leaving_delay = delay;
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
        let (report, is_set_up) = self.serve_and_drain(set_up)?;
        if report.loops().iter().any(LoopReport::has_failed) {
            Err(io::Error::other(report).into())
        } else if !report.is_clean() {
            Err(io::Error::new(io::ErrorKind::TimedOut, report).into())
        } else {
            Ok(check_set_up(is_set_up)?)
        }
    }

    /// As [`run`](Self::run), but gives the report of the drain, whether that was
    /// [clean](ShutdownReport::is_clean) or not.
    ///
    /// ```
    /// let report = loopgroup::Runner::new().run_with_report(async |groups| {
    ///     groups.stop();
    ///     std::io::Result::Ok(())
    /// })?;
    /// println!("{report}");
    /// assert!(report.is_clean());
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn run_with_report<T, E: From<io::Error>>(
        self,
        set_up: impl AsyncFnOnce(&Groups) -> Result<T, E>,
    ) -> Result<ShutdownReport, E> {
        let (report, is_set_up) = self.serve_and_drain(set_up)?;
        check_set_up(is_set_up)?;
        Ok(report)
    }

    /// Gives the report, and whether the set-up has returned without being interrupted.
    #[track_caller]
    fn serve_and_drain<T, E: From<io::Error>>(
        self,
        set_up: impl AsyncFnOnce(&Groups) -> Result<T, E>,
    ) -> Result<(ShutdownReport, bool), E> {
        local::forbid("`run`", "call it from `main`");
        if !self.keeps_descriptor_limit {
            sys::descriptors::raise_limit();
        }
        let (tokio_task, backend) = (self.tokio_task.clone(), self.backend);
        let (delay, has_own_boss) = (self.leaving_delay, self.boss.is_some());
        let restart = self.restart;
        let groups = self.into_groups()?;
        let outcome = task::try_block_on(tokio_task, backend, async {
            let here = local::require("`run`").handle.clone();
            let workers = &groups.workers().core().drain;
            *lock(&workers.main_loop) = Some(here.clone());
            let _told_with_theirs = [&here.notices().begun, &here.notices().tasks]
                .map(|notice| notice.follow(&workers.notices.tasks));

            let (set_up, mut stop) = (task::Deferred::new(|| set_up(&groups)), None);
            let mut restarts = Restarts::default();
            let prepared = restarts.prepare(restart);
            let served = match prepared.and_then(|()| StopReasons::watch(&groups)) {
                Ok(reasons) => serve(stop.insert(reasons), &mut restarts, set_up).await,
                Err(error) => Ok(Err(error.into())),
            };
            let began = sys::now();
            restarts.leave().await;
            // The delay is for a balancer, which must see readiness turn from true to false.
            let turns_false = groups.lifecycle.set_up.is_set() && !restarts.is_replaced();
            groups.leave(delay * u32::from(turns_false)).await;
            let reports = drain(&groups, &here, has_own_boss).await;
            let restarted = restarts.finish(workers.times.total()).await;
            let is_set_up = served.map(|served| served.map(|kept| kept.is_some()));
            (is_set_up, began, here, reports, restarted)
        });
        let (is_set_up, began, here, reports, restarted) = outcome?;
        let report = final_report(began, &here, reports).after_restart(restarted);
        let is_set_up = is_set_up.unwrap_or_else(|payload| resume_unwind(payload))?;
        Ok((report, is_set_up))
    }

    fn into_groups(self) -> io::Result<Groups> {
        let builder = || match self.backend {
            Some(backend) => EventLoopGroup::builder().backend(backend),
            None => EventLoopGroup::builder(),
        };
        let boss = builder().name("boss").size(1);
        let workers = builder().name("worker").tokio_task(self.tokio_task.clone());
        let boss = self.boss.map_or_else(|| boss.build(), Ok)?;
        let workers = self.workers.map_or_else(|| workers.build(), Ok)?;
        if self.tokio_task.is_some() && !workers.core().has_tokio() {
            return Err(crate::io_error::invalid(
                "the runner has `with_tokio`, but its workers were built without: add it to their builder",
            ));
        }
        Ok(Groups::new(boss, workers))
    }
}

/// What makes `run` begin its drain. It outlives the drain, so that a first signal during the drain
/// does not end the process.
struct StopReasons {
    signal: ShutdownSignal,
    deaths: [LatchWait; 2],
    shutdowns: [LatchWait; 2],
    stop: LatchWait,
    lifecycle: Arc<Lifecycle>,
}

impl StopReasons {
    fn watch(groups: &Groups) -> io::Result<Self> {
        Ok(Self {
            signal: signal::shutdown()?,
            deaths: [groups.boss(), groups.workers()].map(|group| group.core().first_death()),
            shutdowns: groups.shutdowns(),
            stop: groups.lifecycle.leaving.wait(),
            lifecycle: groups.lifecycle.clone(),
        })
    }

    /// A group's shutdown does not interrupt the set-up, which may be awaiting that very shutdown.
    /// The set-up is told through `shutting_down`, and the drain begins once it has returned.
    fn poll(&mut self, cx: &mut Context<'_>, is_set_up: bool) -> Poll<()> {
        let mut is_set = |latch: &mut LatchWait| latch.poll_set(cx.waker()).is_ready();
        let [boss, workers] = self.shutdowns.each_mut().map(&mut is_set);
        let is_stopped = is_set(&mut self.stop);
        if boss || workers {
            // The workers wait for the hooks, and the set-up may be waiting for the workers.
            self.lifecycle.leaving.set();
        }
        if !is_set_up && !workers && (boss || is_stopped) {
            local::with(|local| local.handle.notices().tell_all());
        }
        if is_set_up && (boss || workers || is_stopped) || self.deaths.iter_mut().any(is_set) {
            return Poll::Ready(());
        }
        Pin::new(&mut self.signal).poll(cx)
    }
}

/// Resolves when it is time to leave. `None` stands for a set-up that was interrupted.
async fn serve<T, E: From<io::Error>>(
    stop: &mut StopReasons,
    restarts: &mut Restarts,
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
        stop.lifecycle.set_up.set();
        if let Err(error) = restarts.announce() {
            return Ok(Err(error.into()));
        }
        poll_fn(|cx| match stop.poll(cx, true) {
            Poll::Ready(()) => Poll::Ready(()),
            Poll::Pending => restarts
                .poll_replaced(cx)
                .map(|()| _ = stop.lifecycle.replaced.set()),
        })
        .await;
    }
    outcome
}

fn check_set_up(has_returned: bool) -> io::Result<()> {
    let cause = "a signal came before the set-up had returned, and cut it short: \
        if it awaits something that never ends, spawn that instead";
    let interrupted = || io::Error::new(io::ErrorKind::Interrupted, cause);
    has_returned.then_some(()).ok_or_else(interrupted)
}

/// Shuts the workers down, and the boss once their connections have ended.
async fn drain(groups: &Groups, here: &EventLoop, has_own_boss: bool) -> Vec<ShutdownReport> {
    let (boss, drain) = (groups.boss(), &groups.workers().core().drain);
    let time_left = || {
        let deadline = drain.notices.deadline().expect("the drain has begun");
        deadline.saturating_duration_since(sys::now())
    };
    let workers = (groups.workers().core()).shut_down_unless_begun(drain.times.total());
    drain.notices.tasks.wait().await;
    let boss = (!Arc::ptr_eq(boss.core(), groups.workers().core())).then(|| {
        boss.core().shut_down_unless_begun(match has_own_boss {
            true => boss.core().drain.times.total(),
            false => time_left().max(drain.times.fifth()),
        })
    });
    let mut reports = vec![workers.await];
    if let Some(boss) = boss {
        reports.push(boss.await);
    }
    // The workers have waited for this loop's tasks, unless one of those has awaited the workers.
    poll_fn(|cx| {
        if here.shared.counters.foreground.live() == 0 || time_left().is_zero() {
            return Poll::Ready(());
        }
        local::retry_later(cx.waker());
        Poll::Pending
    })
    .await;
    here.notices().set_deadline(sys::now() + time_left());
    reports
}

/// Joins the groups' reports, which they have logged, with that of the calling thread's loop, which has ended.
fn final_report(began: Instant, here: &EventLoop, groups: Vec<ShutdownReport>) -> ShutdownReport {
    let own = [LoopReport::of_shutdown(here, Vec::new())].into_iter();
    let own = ShutdownReport::new("`run`".to_owned(), sys::now() - began, own);
    own.log();
    groups.into_iter().fold(own, ShutdownReport::joined_with)
}
