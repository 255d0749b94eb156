//! The tokio runtime of a loop that has one, from when it is built to when its tasks are dropped.
//!
//! On any other loop, and without the `tokio-runtime` feature, every method does nothing.

use std::time::Duration;

#[cfg(not(feature = "tokio-runtime"))]
pub(crate) use absent::TokioRuntime;
#[cfg(feature = "tokio-runtime")]
pub(crate) use present::TokioRuntime;

#[derive(Clone, Copy, Default)]
pub(crate) struct TokioReading {
    pub(crate) live_tasks: u64,
    /// Tasks that were live when the runtime was shut down.
    pub(crate) dropped_tasks: u64,
    /// The loop's turns count too, since they run inside the runtime.
    pub(crate) busy_time: Duration,
}

#[cfg(feature = "tokio-runtime")]
mod present {
    use std::io;
    use std::sync::Arc;
    use std::time::Duration;

    use tokio::runtime::{Builder, Runtime};

    use super::TokioReading;
    use crate::event_loop::config::LoopConfig;
    use crate::event_loop::task_list::PollTracker;
    use crate::sync::{Mutex, lock};
    use crate::sys::TokioWatch;

    /// How long a loop that ends waits for tokio's blocking jobs, such as the last write to a
    /// `tokio::fs::File`. A drain takes a loop for stuck a little later.
    const BLOCKING_GRACE: Duration = Duration::from_millis(200);

    pub(crate) struct TokioRuntime(Mutex<TokioState>);

    enum TokioState {
        /// The loop's thread holds a second reference while it takes turns.
        Open {
            runtime: Arc<Runtime>,
            has_run: bool,
        },
        /// With the last reading. A loop that has no tokio is like this from the start.
        Closed(TokioReading),
    }

    impl TokioRuntime {
        pub(in crate::event_loop) fn open(
            config: &LoopConfig,
            tracker: Option<&Arc<PollTracker>>,
        ) -> io::Result<Self> {
            let Some(tokio_task) = config.tokio_task.clone() else {
                return Ok(Self(Mutex::new(
                    TokioState::Closed(TokioReading::default()),
                )));
            };
            TokioWatch::check_support()?;
            let (mut builder, cpu_mask) = (Builder::new_current_thread(), config.cpu_mask);
            builder.enable_all().thread_name("tokio-blocking");
            builder.on_thread_start(move || cpu_mask.apply_to_this_thread());
            if let Some(tracker) = tracker {
                let (parks, unparks) = (tracker.clone(), tracker.clone());
                builder.on_thread_park(move || parks.end());
                builder.on_thread_unpark(move || unparks.begin(&tokio_task));
            }
            let (runtime, has_run) = (Arc::new(builder.build()?), false);
            Ok(Self(Mutex::new(TokioState::Open { runtime, has_run })))
        }

        /// Runs `code` in tokio's context, where hooks and destructors expect to find a runtime.
        pub(crate) fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
            let handle = self.get().map(|runtime| runtime.handle().clone());
            let _entered = handle.as_ref().map(|handle| handle.enter());
            code()
        }

        pub(in crate::event_loop) fn get(&self) -> Option<Arc<Runtime>> {
            match &*lock(&self.0) {
                TokioState::Open { runtime, .. } => Some(runtime.clone()),
                TokioState::Closed(_) => None,
            }
        }

        /// Before this call `shut_down` does not wait for blocking jobs, since a loop that never ran
        /// may be ended by a task of another runtime, which must not block.
        pub(in crate::event_loop) fn note_running(&self) {
            if let TokioState::Open { has_run, .. } = &mut *lock(&self.0) {
                *has_run = true;
            }
        }

        pub(crate) fn read(&self) -> TokioReading {
            lock(&self.0).read()
        }

        /// Drops tokio's tasks on the calling thread.
        pub(in crate::event_loop) fn shut_down(&self) {
            let mut state = lock(&self.0);
            let mut last = state.read();
            last.dropped_tasks += std::mem::take(&mut last.live_tasks);
            let before = std::mem::replace(&mut *state, TokioState::Closed(last));
            drop(state);
            if let TokioState::Open { runtime, has_run } = before
                && let Some(runtime) = Arc::into_inner(runtime)
            {
                runtime.shutdown_timeout(BLOCKING_GRACE * u32::from(has_run));
            }
        }
    }

    impl TokioState {
        fn read(&self) -> TokioReading {
            match *self {
                Self::Open { ref runtime, .. } => TokioReading {
                    live_tasks: runtime.metrics().num_alive_tasks() as u64,
                    dropped_tasks: 0,
                    busy_time: runtime.metrics().worker_total_busy_duration(0),
                },
                Self::Closed(last) => last,
            }
        }
    }

    /// A plain drop would panic inside another runtime.
    impl Drop for TokioRuntime {
        fn drop(&mut self) {
            self.shut_down();
        }
    }
}

#[cfg(not(feature = "tokio-runtime"))]
mod absent {
    use std::io;
    use std::sync::Arc;

    use super::TokioReading;
    use crate::event_loop::config::LoopConfig;
    use crate::event_loop::task_list::PollTracker;

    pub(crate) struct TokioRuntime;

    impl TokioRuntime {
        pub(in crate::event_loop) fn open(
            _: &LoopConfig,
            _: Option<&Arc<PollTracker>>,
        ) -> io::Result<Self> {
            Ok(Self)
        }

        pub(crate) fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
            code()
        }

        pub(crate) fn read(&self) -> TokioReading {
            TokioReading::default()
        }

        pub(in crate::event_loop) fn shut_down(&self) {}
    }
}
