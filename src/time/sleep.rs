//! A future that waits for a deadline.

use std::cell::Cell;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use crate::event_loop::{Local, LoopId, TimerKey, budget, clock, local};

thread_local! {
    /// Sleeps made on this thread. A counter for the process would have all loops contend for it.
    static CREATED: Cell<u64> = const { Cell::new(0) };
}

/// The time on the current loop's clock, which is the system's unless it has been
/// [`pause`](super::pause)d or is simulated.
///
/// `Instant::elapsed` always reads the system's clock, so write `time::now() - start` for that.
#[inline]
pub fn now() -> Instant {
    local::with(|local| local.clock.now()).unwrap_or_else(crate::sys::now)
}

/// Waits until `duration` has passed since this call.
///
/// ```
/// use loopgroup::time;
/// use std::time::Duration;
///
/// # loopgroup::block_on(async {
/// let start = time::now();
/// time::sleep(Duration::from_millis(2)).await;
/// assert!(time::now() - start >= Duration::from_millis(2));
/// # });
/// ```
#[inline]
pub fn sleep(duration: Duration) -> Sleep {
    sleep_until(clock::after(now(), duration))
}

/// Waits until `deadline`.
#[inline]
pub fn sleep_until(deadline: Instant) -> Sleep {
    Sleep {
        deadline,
        order: CREATED.replace(CREATED.get() + 1),
        timer: None,
    }
}

/// The future of [`sleep`] and [`sleep_until`].
///
/// It can be made anywhere, and uses a timer of whichever loop polled it last. Dropping it cancels
/// that timer. In the `select!` of `futures`, write `(&mut sleep).fuse()`, which leaves it free to
/// be [reset](Self::reset).
///
/// # Panics
///
/// Panics if it is polled on a thread that runs no loop.
#[derive(Debug)]
#[must_use = "futures do nothing unless awaited"]
pub struct Sleep {
    deadline: Instant,
    order: u64,
    /// Fires no later than `deadline`. If that is too early, the next poll arms another.
    timer: Option<(LoopId, TimerKey)>,
}

impl Sleep {
    /// When this sleep ends.
    pub fn deadline(&self) -> Instant {
        self.deadline
    }

    /// Gives the sleep a new deadline, even if it has ended.
    ///
    /// Moving the deadline later is only a store, so it is cheap to do for every message. The
    /// waiting task is then polled once more, at the old deadline.
    #[inline]
    pub fn reset(&mut self, deadline: Instant) {
        if deadline < self.deadline
            && let Some((event_loop, key)) = self.timer
        {
            local::run_on(event_loop, move |local| {
                local.timers.borrow_mut().bring_forward(key, deadline);
                local.sleeper.rouse();
            });
        }
        self.deadline = deadline;
    }

    #[inline]
    fn poll_on(&mut self, local: &Local, waker: &Waker) -> Poll<()> {
        // A sleep that has waited is exempt from the budget, so that a timeout fires even around
        // a future that uses all of it.
        if self.deadline <= local.clock.turn_start()
            && (self.timer.is_some() || !budget::is_spent())
        {
            if self.timer.is_none() {
                budget::spend();
            }
            self.disarm();
            return Poll::Ready(());
        }
        if !self.renew_waker(local, waker) {
            self.disarm();
            let key = local
                .timers
                .borrow_mut()
                .arm(self.deadline, self.order, waker.clone());
            self.timer = Some((local.handle.id(), key));
            local.sleeper.rouse();
        }
        Poll::Pending
    }

    /// Returns `false` if this sleep has no timer waiting on the current loop.
    #[inline]
    fn renew_waker(&self, local: &Local, waker: &Waker) -> bool {
        let Some((_, key)) = self.timer.as_ref().filter(|(owner, _)| owner.is_current()) else {
            return false;
        };
        let _dropped_after_the_borrow = match local.timers.borrow_mut().waker_mut(*key) {
            None => return false,
            Some(known) if known.will_wake(waker) => return true,
            Some(known) => std::mem::replace(known, waker.clone()),
        };
        true
    }

    #[inline]
    fn disarm(&mut self) {
        if let Some((event_loop, key)) = self.timer.take() {
            local::run_on(event_loop, move |local| {
                let _dropped_after_the_borrow = local.timers.borrow_mut().cancel(key);
            });
        }
    }
}

impl Future for Sleep {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        let local = local::require("polling a `Sleep`");
        self.poll_on(&local, cx.waker())
    }
}

impl Drop for Sleep {
    #[inline]
    fn drop(&mut self) {
        self.disarm();
    }
}
