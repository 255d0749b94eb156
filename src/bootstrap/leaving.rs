//! The first step of [`run`](crate::run)'s shutdown, in which the server says that it is going and
//! still serves. Also the code that a program runs before its drain and after it.

use std::fmt;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures_channel::oneshot;

use crate::drain::{CleanUp, Drain, report_failure};
use crate::event_loop::{EventLoop, Latch, Notices, Role, TaskInfo, local};
use crate::panic::unwind_safely;
use crate::sync::{Mutex, lock};
use crate::task::{JoinHandle, NewTask};
use crate::time;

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
pub struct ReadinessFlag(pub(super) Arc<Lifecycle>);

impl ReadinessFlag {
    /// Whether a balancer should send clients here.
    pub fn is_ready(&self) -> bool {
        let Lifecycle {
            set_up,
            leaving,
            replaced,
            workers,
            ..
        } = &*self.0;
        // After a restart the address is served as before, so a balancer has no reason to leave it.
        set_up.is_set() && (replaced.is_set() || !leaving.is_set() && !workers.begun.is_set())
    }
}

impl fmt::Debug for ReadinessFlag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_tuple("ReadinessFlag").field(&self.is_ready())).finish()
    }
}

pub(super) struct Lifecycle {
    pub(super) set_up: Latch,
    pub(super) leaving: Arc<Latch>,
    pub(super) replaced: Latch,
    workers: Arc<Notices>,
    before_drain: Mutex<Vec<JoinHandle<()>>>,
}

impl Lifecycle {
    pub(super) fn new(workers: &Drain) -> Self {
        Self {
            set_up: Latch::default(),
            leaving: Arc::default(),
            replaced: Latch::default(),
            workers: workers.notices.clone(),
            before_drain: Mutex::default(),
        }
    }

    #[track_caller]
    pub(super) fn before_drain(&self, hook: impl AsyncFnOnce() -> io::Result<()> + 'static) {
        let (task, leaving) = (TaskInfo::here().named("before_drain"), self.leaving.wait());
        let here = local::require("`before_drain`").handle.clone();
        let started = NewTask::runtime(task.clone()).spawn_local(&here, async move {
            leaving.await;
            report_failure(task, async { unwind_safely(hook()).await }).await;
        });
        lock(&self.before_drain).push(started);
    }

    /// Resolves after the `delay`, once the hooks have ended too or have had `hooks_time`. One that
    /// goes on for longer is a task like any other.
    pub(super) async fn leave(&self, delay: Duration, hooks_time: Duration) {
        self.leaving.set();
        let (delay_passes, hooks) = (
            time::sleep(delay),
            std::mem::take(&mut *lock(&self.before_drain)),
        );
        let hooks_end = async {
            for hook in hooks {
                let _ = hook.await;
            }
        };
        let _ = time::timeout(delay.max(hooks_time), hooks_end).await;
        if !delay.is_zero() {
            delay_passes.await;
        }
    }
}

/// The hook need not be `Send`, so it waits on its own loop for the drain to say when.
#[track_caller]
pub(super) fn after_drain(drain: &Drain, hook: impl AsyncFnOnce() -> io::Result<()> + 'static) {
    struct CutIfDropped(EventLoop, Option<TaskInfo>);

    impl Drop for CutIfDropped {
        fn drop(&mut self) {
            (self.1.take().into_iter()).for_each(|task| self.0.shared.tasks.note_cut(task));
        }
    }

    let task = TaskInfo::here().named("after_drain");
    let (here, (start, started)) = (
        local::require("`after_drain`").handle.clone(),
        oneshot::channel(),
    );
    drain.add_clean_up(CleanUp::new(task.clone(), |_, pending| {
        _ = start.send(pending)
    }));
    let waiting = NewTask::runtime(task.clone().in_background()).with_role(Role::CleanUp);
    waiting.spawn_local(&here.clone(), async move {
        if let Ok(_pending) = started.await {
            let mut unfinished = CutIfDropped(here, Some(task.clone()));
            report_failure(task, async { unwind_safely(hook()).await }).await;
            unfinished.1.take();
        }
    });
}
