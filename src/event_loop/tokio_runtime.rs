//! The tokio runtime of a loop that has one, from when it is built to when its tasks are dropped.
//!
//! On any other loop, and without the `tokio-runtime` feature, every method does nothing.

use std::time::Duration;

#[cfg(not(feature = "tokio-runtime"))]
pub(crate) use absent::{TokioContext, TokioRuntime};
#[cfg(feature = "tokio-runtime")]
pub(crate) use present::{TokioContext, TokioRuntime};

#[derive(Clone, Copy, Default)]
pub(crate) struct TokioReading {
    pub(crate) live_tasks: u64,
    /// Tasks that were live when the runtime was shut down.
    pub(crate) dropped_tasks: u64,
    /// Threads that have a blocking job, such as a file's write, or have just had one.
    pub(crate) blocking_threads: usize,
    /// The loop's turns count too, since they run inside the runtime.
    pub(crate) busy_time: Duration,
}

#[cfg(feature = "tokio-runtime")]
mod present {
    use std::io;
    use std::sync::Arc;
    use std::time::Duration;

    use tokio::runtime::{Builder, Handle, Runtime};

    use super::TokioReading;
    use crate::event_loop::busy_mark::BusyMark;
    use crate::event_loop::config::LoopConfig;
    use crate::event_loop::task_list::PollTracker;
    use crate::sync::{AtomicUsize, Mutex, Ordering, lock};
    use crate::sys::{self, TokioWatch};

    /// tokio does not tell whether it has blocking jobs, only when its threads come and go. If idle
    /// ones leave this soon, their number says nearly the same.
    const KEEP_IDLE_THREAD: Duration = Duration::from_millis(250);

    pub(crate) struct TokioRuntime {
        state: Mutex<TokioState>,
        blocking_threads: Arc<AtomicUsize>,
    }

    enum TokioState {
        /// The loop's thread holds a second reference while it takes turns.
        Open(Arc<Runtime>),
        /// With the last reading. A loop that has no tokio is like this from the start.
        Closed(TokioReading),
    }

    /// Lets any thread run code that expects to find a loop's tokio runtime.
    #[derive(Clone, Default)]
    pub(crate) struct TokioContext(Option<Handle>);

    impl TokioContext {
        pub(crate) fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
            let _entered = self.0.as_ref().map(Handle::enter);
            code()
        }
    }

    impl TokioRuntime {
        pub(in crate::event_loop) fn open(
            config: &LoopConfig,
            tracker: Option<&Arc<PollTracker>>,
            busy: &Arc<BusyMark>,
        ) -> io::Result<Self> {
            let blocking_threads = Arc::<AtomicUsize>::default();
            let Some(tokio_task) = config.tokio_task.clone() else {
                let state = Mutex::new(TokioState::Closed(TokioReading::default()));
                return Ok(Self {
                    state,
                    blocking_threads,
                });
            };
            TokioWatch::check_support()?;
            let (mut builder, cpu_mask) = (Builder::new_current_thread(), config.cpu_mask);
            let (starts, stops) = (blocking_threads.clone(), blocking_threads.clone());
            builder.enable_all().thread_keep_alive(KEEP_IDLE_THREAD);
            // The name is asked for before the thread starts, so a job counts from its submission.
            builder.thread_name_fn(move || {
                starts.fetch_add(1, Ordering::Relaxed);
                "tokio-blocking".to_owned()
            });
            builder.on_thread_start(move || cpu_mask.apply_to_this_thread());
            builder.on_thread_stop(move || _ = stops.fetch_sub(1, Ordering::Release));

            let (parks, unparks) = (tracker.cloned(), tracker.cloned());
            let (rests, works) = (busy.clone(), busy.clone());
            builder.on_thread_park(move || {
                rests.clear();
                parks.iter().for_each(|tracker| tracker.end());
            });
            builder.on_thread_unpark(move || {
                works.set(sys::now());
                unparks.iter().for_each(|it| it.begin(&tokio_task, 0));
            });
            Ok(Self {
                state: Mutex::new(TokioState::Open(Arc::new(builder.build()?))),
                blocking_threads,
            })
        }

        pub(crate) fn context(&self) -> TokioContext {
            TokioContext(self.get().map(|runtime| runtime.handle().clone()))
        }

        pub(in crate::event_loop) fn get(&self) -> Option<Arc<Runtime>> {
            match &*lock(&self.state) {
                TokioState::Open(runtime) => Some(runtime.clone()),
                TokioState::Closed(_) => None,
            }
        }

        pub(crate) fn read(&self) -> TokioReading {
            TokioReading {
                // Pairs with the stop of a thread.
                blocking_threads: self.blocking_threads.load(Ordering::Acquire),
                ..lock(&self.state).read()
            }
        }

        /// Drops tokio's tasks on the calling thread. Its blocking jobs go on.
        pub(in crate::event_loop) fn drop_tasks(&self) {
            let mut state = lock(&self.state);
            let mut last = state.read();
            last.dropped_tasks += std::mem::take(&mut last.live_tasks);
            let before = std::mem::replace(&mut *state, TokioState::Closed(last));
            drop(state);
            if let TokioState::Open(runtime) = before
                && let Some(runtime) = Arc::into_inner(runtime)
            {
                runtime.shutdown_background();
            }
        }
    }

    impl TokioState {
        fn read(&self) -> TokioReading {
            match self {
                Self::Open(runtime) => TokioReading {
                    live_tasks: runtime.metrics().num_alive_tasks() as u64,
                    busy_time: runtime.metrics().worker_total_busy_duration(0),
                    ..TokioReading::default()
                },
                Self::Closed(last) => *last,
            }
        }
    }

    /// A plain drop would panic inside another runtime.
    impl Drop for TokioRuntime {
        fn drop(&mut self) {
            self.drop_tasks();
        }
    }
}

#[cfg(not(feature = "tokio-runtime"))]
mod absent {
    use std::io;
    use std::sync::Arc;

    use super::TokioReading;
    use crate::event_loop::busy_mark::BusyMark;
    use crate::event_loop::config::LoopConfig;
    use crate::event_loop::task_list::PollTracker;

    pub(crate) struct TokioRuntime;

    #[derive(Clone, Default)]
    pub(crate) struct TokioContext(());

    impl TokioContext {
        pub(crate) fn enter<T>(&self, code: impl FnOnce() -> T) -> T {
            code()
        }
    }

    impl TokioRuntime {
        pub(in crate::event_loop) fn open(
            _: &LoopConfig,
            _: Option<&Arc<PollTracker>>,
            _: &Arc<BusyMark>,
        ) -> io::Result<Self> {
            Ok(Self)
        }

        pub(crate) fn context(&self) -> TokioContext {
            TokioContext(())
        }

        pub(crate) fn read(&self) -> TokioReading {
            TokioReading::default()
        }

        pub(in crate::event_loop) fn drop_tasks(&self) {}
    }
}
