//! Sleeps, timeouts and intervals, and virtual time for tests.
//!
//! Each loop keeps its own timers. None fires early, and those with equal deadlines fire in the
//! order in which their thread created them. On Linux a timer is as fine as the kernel's; with
//! the poll(2) and Windows selectors it is rounded up to a millisecond. Any duration is accepted:
//! one of over 10,000 years is cut to that.

mod interval;
mod schedule;
mod sleep;
mod timeout;
mod virtual_time;

pub use interval::{Interval, MissedTicks, interval, interval_at};
pub use sleep::{Sleep, now, sleep, sleep_until};
pub use timeout::{Elapsed, Timeout, timeout, timeout_at};
pub use virtual_time::{advance, pause, resume};
