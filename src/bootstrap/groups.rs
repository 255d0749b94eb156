//! What [`run`](crate::run) lends to the set-up: the groups, the readiness flag, and the hooks around the drain.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use futures_channel::oneshot;

use super::builder::ServerBootstrap;
use super::latches::until;
use crate::drain::{CleanUp, report_failure};
use crate::event_loop::{EventLoop, Latch, LatchWait, Notices, Role, TaskInfo, local};
use crate::group::EventLoopGroup;
use crate::panic::unwind_safely;
use crate::sync::{Mutex, lock};
use crate::task::{JoinHandle, NewTask};
use crate::time;

/// The groups that [`run`](crate::run) has made, or was given.
#[derive(Clone)]
pub struct Groups {
    boss: EventLoopGroup,
    workers: EventLoopGroup,
    pub(super) lifecycle: Arc<Lifecycle>,
}

impl Groups {
    pub(super) fn new(boss: EventLoopGroup, workers: EventLoopGroup) -> Self {
        let lifecycle = Arc::new(Lifecycle {
            set_up: Latch::default(),
            leaving: Arc::default(),
            replaced: Latch::default(),
            workers: workers.core().drain.notices.clone(),
            before_drain: Mutex::default(),
        });
        Self {
            boss,
            workers,
            lifecycle,
        }
    }

    /// A bootstrap that accepts on the boss and serves on the workers.
    pub fn server(&self) -> ServerBootstrap {
        ServerBootstrap::new(&self.boss, &self.workers)
    }

    /// The group that accepts.
    pub fn boss(&self) -> &EventLoopGroup {
        &self.boss
    }

    /// The group that serves. Its shutdown ends [`run`](crate::run) too, with no leaving delay.
    pub fn workers(&self) -> &EventLoopGroup {
        &self.workers
    }

    /// The flag for a health route to read.
    pub fn readiness(&self) -> ReadinessFlag {
        ReadinessFlag(self.lifecycle.clone())
    }

    /// Ends [`run`](crate::run) as SIGTERM would, from any thread. During the set-up it [tells](crate::shutting_down)
    /// that and the calling thread's other tasks at once, and waits for the set-up to return.
    pub fn stop(&self) {
        self.lifecycle.leaving.set();
    }

    /// Has `hook` run on the calling loop when the server begins to leave, while it still accepts: to
    /// take it out of a registry, say.
    ///
    /// The drain waits for the hooks during the [leaving delay](crate::Runner::leaving_delay), and for at least a fifth
    /// of the workers' timeout. A hook's error or panic is in the report, and fails `run`. The hooks also run
    /// after a restart, where [readiness](Self::readiness) stays true, since the address is still served.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn before_drain(&self, hook: impl AsyncFnOnce() -> io::Result<()> + 'static) {
        let task = TaskInfo::here().named("before_drain");
        let here = local::require("`before_drain`").handle.clone();
        let leaving = self.lifecycle.leaving.wait();
        let started = NewTask::runtime(task.clone()).spawn_local(&here, async move {
            leaving.await;
            report_failure(task, async { unwind_safely(hook()).await }).await;
        });
        lock(&self.lifecycle.before_drain).push(started);
    }

    /// Has `hook` run on the calling loop once the connections and tasks have ended or have been cut: to
    /// flush what they have shared, say.
    ///
    /// It is one of the workers' [clean-ups](crate::LoopLocal::with_clean_up), which run the newest first.
    /// Its error or panic is in the report, and fails `run`.
    ///
    /// ```
    /// loopgroup::run(async |groups| {
    ///     groups.before_drain(async || Ok(println!("leaving the registry")));
    ///     groups.after_drain(async || Ok(println!("flushing the last spans")));
    ///     groups.stop();
    ///     std::io::Result::Ok(())
    /// })?;
    /// # std::io::Result::Ok(())
    /// ```
    ///
    /// # Panics
    ///
    /// Panics if the calling thread runs no loop.
    #[track_caller]
    pub fn after_drain(&self, hook: impl AsyncFnOnce() -> io::Result<()> + 'static) {
        let task = TaskInfo::here().named("after_drain");
        let here = local::require("`after_drain`").handle.clone();
        // The hook need not be `Send`, so it waits on its own loop for the drain to say when.
        let (start, started) = oneshot::channel();
        let clean_up = CleanUp::new(task.clone(), |_, pending| _ = start.send(pending));
        self.workers.core().drain.add_clean_up(clean_up);
        let waiting = NewTask::runtime(task.clone().in_background()).with_role(Role::CleanUp);
        waiting.spawn_local(&here.clone(), async move {
            if let Ok(_pending) = started.await {
                let mut unfinished = CutIfDropped(here, Some(task.clone()));
                report_failure(task, async { unwind_safely(hook()).await }).await;
                unfinished.1.take();
            }
        });
    }

    /// The first step of a shutdown, in which the server says that it is going and still serves. It lasts
    /// for the `delay` and for the `before_drain` hooks, unless a group shuts down, which closes the listeners.
    pub(super) async fn leave(&self, delay: Duration) {
        self.lifecycle.leaving.set();
        let hooks = std::mem::take(&mut *lock(&self.lifecycle.before_drain));
        let hooks_time = delay.max(self.workers.core().drain.times.fifth());
        let delay_passes = time::sleep(delay);
        let hooks_end = async {
            for hook in hooks {
                let _ = hook.await;
            }
        };
        let left = async {
            // A hook that goes on for longer is a task like any other.
            let _ = time::timeout(hooks_time, hooks_end).await;
            if !delay.is_zero() {
                delay_passes.await;
            }
        };
        let [boss, workers] = self.shutdowns();
        until(boss, until(workers, left)).await;
    }

    /// They resolve when the shutdowns of the boss and of the workers begin.
    pub(super) fn shutdowns(&self) -> [LatchWait; 2] {
        [&self.boss, &self.workers].map(|group| group.core().drain.notices.begun.wait())
    }
}

impl fmt::Debug for Groups {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Groups")
            .field("boss", &self.boss)
            .field("workers", &self.workers)
            .finish_non_exhaustive()
    }
}

/// Whether [`run`](crate::run) wants new clients, for a health route. Any thread can read it.
///
/// It is true from when the set-up has returned until the server begins to
/// [leave](crate::Runner::leaving_delay). It stays true if another process has taken over in a restart.
///
/// ```no_run
/// use axum::{Router, http::StatusCode, routing::get};
///
/// fn health(groups: &loopgroup::Groups) -> Router {
///     let readiness = groups.readiness();
///     Router::new().route("/ready", get(async move || match readiness.is_ready() {
///         true => StatusCode::OK,
///         false => StatusCode::SERVICE_UNAVAILABLE,
///     }))
/// }
/// ```
#[derive(Clone)]
pub struct ReadinessFlag(Arc<Lifecycle>);

impl ReadinessFlag {
    /// Whether a balancer should send clients here.
    pub fn is_ready(&self) -> bool {
        let now = &*self.0;
        let is_leaving = now.leaving.is_set() || now.workers.begun.is_set();
        // After a restart the address is served as before, so a balancer has no reason to leave it.
        now.set_up.is_set() && (now.replaced.is_set() || !is_leaving)
    }
}

impl fmt::Debug for ReadinessFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("ReadinessFlag").field(&self.is_ready())).finish()
    }
}

/// How far `run` has got.
pub(super) struct Lifecycle {
    /// The set-up has succeeded.
    pub(super) set_up: Latch,
    /// The shutdown's first step has begun, or has been asked for.
    pub(super) leaving: Arc<Latch>,
    /// Another process has taken over in a restart.
    pub(super) replaced: Latch,
    workers: Arc<Notices>,
    before_drain: Mutex<Vec<JoinHandle<()>>>,
}

/// Reports a hook as cut if it is dropped unfinished. Its task is a background one, which no report names.
struct CutIfDropped(EventLoop, Option<TaskInfo>);

impl Drop for CutIfDropped {
    fn drop(&mut self) {
        if let Some(task) = self.1.take() {
            self.0.shared.tasks.note_cut(task);
        }
    }
}
