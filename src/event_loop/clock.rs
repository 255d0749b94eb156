//! A loop's time: the system's, until a test pauses it.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::sys;

const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
/// Longer delays are cut to this, which every platform's `Instant` can hold.
const FOREVER: Duration = YEAR.saturating_mul(10_000);

/// `start + delay`, for any delay.
#[inline]
pub(crate) fn after(start: Instant, delay: Duration) -> Instant {
    start.checked_add(delay.min(FOREVER)).unwrap_or(start)
}

#[derive(Clone, Copy)]
enum Mode {
    System,
    Paused(Instant),
    /// Running again since `system` time, when it showed `shown`.
    Resumed {
        shown: Instant,
        system: Instant,
    },
}

pub(crate) struct Clock {
    mode: Cell<Mode>,
    turn_start: Cell<Instant>,
    /// Jobs on other threads that a paused clock waits for.
    holds: Cell<usize>,
    /// A delay that was cut to `FOREVER` ends after this, and means "never".
    horizon: Instant,
}

impl Clock {
    pub(super) fn new() -> Self {
        let now = sys::now();
        Self {
            mode: Cell::new(Mode::System),
            turn_start: Cell::new(now),
            holds: Cell::new(0),
            horizon: after(now, FOREVER - YEAR),
        }
    }

    #[inline]
    pub(crate) fn now(&self) -> Instant {
        self.shows_at(sys::now())
    }

    /// The time at which timers were last looked at. Cheaper than `now`, and never ahead of it.
    #[inline]
    pub(crate) fn turn_start(&self) -> Instant {
        self.turn_start.get()
    }

    pub(super) fn start_turn(&self, system_now: Instant) -> Instant {
        self.turn_start.set(self.shows_at(system_now));
        self.turn_start()
    }

    #[inline]
    pub(crate) fn shows_at(&self, system_now: Instant) -> Instant {
        match self.mode.get() {
            Mode::System => system_now,
            Mode::Paused(shown) => shown,
            Mode::Resumed { shown, system } => after(shown, system_now - system),
        }
    }

    /// The system time at which this clock will show `deadline`. None while it is paused.
    pub(super) fn system_time_of(&self, deadline: Instant) -> Option<Instant> {
        match self.mode.get() {
            Mode::System => Some(deadline),
            Mode::Paused(_) => None,
            Mode::Resumed { shown, system } => Some(after(system, deadline - shown)),
        }
    }

    pub(crate) fn is_paused(&self) -> bool {
        matches!(self.mode.get(), Mode::Paused(_))
    }

    pub(crate) fn pause(&self) {
        self.jump_to(self.now());
    }

    pub(crate) fn resume(&self) {
        if let Mode::Paused(shown) = self.mode.get() {
            self.mode.set(Mode::Resumed {
                shown,
                system: sys::now(),
            });
        }
    }

    /// Leaves the clock paused at `time`.
    pub(crate) fn jump_to(&self, time: Instant) {
        self.mode.set(Mode::Paused(time));
        self.turn_start.set(time);
    }

    /// Whether a loop with nothing to do skips ahead to `deadline` instead of waiting for it.
    pub(super) fn may_skip_to(&self, deadline: Instant) -> bool {
        let now = self.turn_start();
        // Short delays go on working on a clock that has been advanced past the horizon.
        let is_never = || deadline >= self.horizon && (now < self.horizon || deadline - now > YEAR);
        self.is_paused() && !self.is_held() && !is_never()
    }

    pub(crate) fn is_held(&self) -> bool {
        self.holds.get() > 0
    }

    pub(crate) fn hold(&self) {
        self.holds.update(|holds| holds + 1);
    }

    pub(crate) fn release(&self) {
        self.holds.update(|holds| holds - 1);
    }
}
