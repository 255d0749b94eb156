//! Closures that a loop runs later, once or again and again.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::Poll;
use std::time::{Duration, Instant};

use super::interval::check_period;
use super::{now, sleep_until};
use crate::event_loop::clock::after;
use crate::event_loop::{EventLoop, LatchWait, TaskInfo, local};
use crate::panic;
use crate::task::{JoinError, JoinHandle, NewTask, yield_now};

impl EventLoop {
    /// Runs a closure on this loop once `delay` has passed.
    ///
    /// The handle [aborts](JoinHandle::abort) it, or resolves to its result. Scheduled closures
    /// are cancelled as soon as the group begins to shut down.
    ///
    /// ```
    /// let group = loopgroup::EventLoopGroup::new(1)?;
    /// let later = group.next().schedule(std::time::Duration::from_millis(1), || 7);
    /// assert_eq!(loopgroup::block_on(later)?, 7);
    /// # std::io::Result::Ok(())
    /// ```
    #[track_caller]
    pub fn schedule<F, T>(&self, delay: Duration, closure: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        let (called, mut shutdown) = (self.moment(), self.notices().for_caller());
        self.spawn_scheduled(async move {
            wait(after(called.on_this_loop(), delay), &mut shutdown).await?;
            Ok(closure())
        })
    }

    /// Runs a closure after `delay`, and then every `period` counted from that first time. Runs
    /// that are late follow each other at once, and never overlap.
    ///
    /// It goes on until it is aborted, it panics or the group begins to shut down, and the handle
    /// resolves to the error that says which.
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
        self.repeat(delay, period, closure, |due| due)
    }

    /// Like [`schedule_at_fixed_rate`](Self::schedule_at_fixed_rate), but `period` is counted from
    /// the end of each run.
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
        self.repeat(delay, period, closure, |_| now())
    }

    #[track_caller]
    fn repeat<F: FnMut() + Send + 'static>(
        &self,
        delay: Duration,
        period: Duration,
        closure: F,
        period_start: fn(Instant) -> Instant,
    ) -> JoinHandle<()> {
        check_period(period);
        let (called, mut shutdown) = (self.moment(), self.notices().for_caller());
        self.spawn_scheduled(async move {
            let mut closure = Some(closure);
            let mut due = after(called.on_this_loop(), delay);
            loop {
                wait(due, &mut shutdown).await?;
                let call = |slot: &mut &mut Option<_>| slot.iter_mut().for_each(|it: &mut F| it());
                panic::drop_on_unwind(&mut closure, call, |slot| **slot = None);
                due = after(period_start(due), period);
                // An abort takes effect here, even while late runs are catching up.
                yield_now().await;
            }
        })
    }

    #[track_caller]
    fn spawn_scheduled<T: Send + 'static>(
        &self,
        future: impl Future<Output = Result<T, JoinError>> + Send + 'static,
    ) -> JoinHandle<T> {
        let info = TaskInfo::here().named("scheduled closure").in_background();
        NewTask::user(info).spawn_then(self, future, std::convert::identity)
    }

    fn moment(&self) -> Moment {
        if self.in_event_loop() {
            Moment::Own(now())
        } else {
            Moment::System(crate::sys::now())
        }
    }
}

/// When a closure was scheduled. Its loop's clock may have been paused or advanced, and so may the
/// caller's, but another thread cannot read either.
enum Moment {
    Own(Instant),
    System(Instant),
}

impl Moment {
    fn on_this_loop(self) -> Instant {
        match self {
            Self::Own(time) => time,
            Self::System(time) => local::with(|local| local.clock.shows_at(time)).unwrap_or(time),
        }
    }
}

async fn wait(due: Instant, shutdown: &mut LatchWait) -> Result<(), JoinError> {
    let mut sleep = sleep_until(due);
    poll_fn(|cx| match shutdown.poll_set(cx.waker()) {
        Poll::Ready(()) => Poll::Ready(Err(JoinError::cancelled())),
        Poll::Pending => Pin::new(&mut sleep).poll(cx).map(Ok),
    })
    .await
}
