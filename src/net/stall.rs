//! The stall deadline, which resets a connection whose peer has stopped taking output.
//!
//! Its timer runs only while a write or a flush waits. At other times the system's own timeout applies.

use std::io;
use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::close_reason::CloseReason;
use super::connection::flag;
use super::delivery::Delivery;
use super::info::ChannelInfo;
use crate::event_loop::{clock::after, local};
use crate::sync::lock;
use crate::sys::Ready;
use crate::sys::tcp::{self, DEFAULT_STALL_TIMEOUT};
use crate::time;

/// No event tells that a peer has taken some output, so a write that waits looks this many times in
/// each stall timeout.
const LOOKS_PER_TIMEOUT: u32 = 8;
/// About 49 days, which is the most that a connection can store.
const LONGEST_LIMIT: Duration = Duration::from_millis(u32::MAX as u64);

impl ChannelInfo {
    /// Resets the connection if output is waiting and the peer takes none of it for `limit`. The
    /// write that waits then fails with `TimedOut`. `None` turns this off.
    ///
    /// An accepted connection starts with 60 s, or with its
    /// [server's setting](crate::ServerBootstrap::child_write_stall_timeout). One that you have
    /// connected starts with none. A stall can take an eighth longer to notice. While no write waits,
    /// only TCP on Linux notices, and after 60 s at the soonest.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn set_write_stall_timeout(&self, limit: impl Into<Option<Duration>>) {
        let (before, limit) = (self.stall_timeout(), checked_stall_timeout(limit.into()));
        self.change_stall_timeout(limit);
        let in_system = |limit: Option<Duration>| Some(limit?.max(DEFAULT_STALL_TIMEOUT));
        if in_system(before) != in_system(limit) {
            // This fails for a Unix socket, which has no such timeout.
            let _ = (self.0.socket).with(|socket| tcp::set_stall_timeout(socket, limit));
        }
    }

    /// Zero if no output is queued, and otherwise a number that changes whenever the peer takes some.
    /// The queue's length would not do, since a writer may keep that the same.
    pub(crate) fn delivery_mark(&self) -> u64 {
        match self.queued_bytes() {
            None | Some(0) => 0,
            Some(queued) => self.bytes_written().wrapping_sub(queued as u64) | 1 << 63,
        }
    }

    /// A limit above [`LONGEST_LIMIT`] counts as no limit.
    pub(super) fn store_stall_timeout(&self, limit: Option<Duration>) {
        let millis = limit.and_then(|limit| limit.as_nanos().div_ceil(1_000_000).try_into().ok());
        self.0.stall_millis.store(millis.unwrap_or(0), Relaxed);
    }

    /// A write that waits is woken, so that it starts its timer anew.
    fn change_stall_timeout(&self, limit: Option<Duration>) {
        self.store_stall_timeout(limit);
        self.end_stall();
        self.announce(Ready::WRITE);
    }

    /// The connection is closing, and its peer may from now on stall for at most `limit`.
    pub(crate) fn limit_ending(&self, limit: Duration) {
        if self.stall_timeout().is_none_or(|known| known > limit) {
            self.change_stall_timeout(Some(limit.max(Duration::from_nanos(1))));
        }
    }

    /// A close is about to wait until the peer has all the output. A channel that was connected has no stall
    /// timeout by default, and gets one now. An accepted one lacks it only by the user's choice, so it is waited for.
    pub(crate) fn prepare_to_await_ending(&self) {
        if self.stall_timeout().is_none() {
            self.limit_ending(match self.was_accepted() {
                true => LONGEST_LIMIT,
                false => DEFAULT_STALL_TIMEOUT,
            });
        }
    }

    /// For an operation that waits for the peer. Resolves if the peer has taken no output for the stall timeout.
    #[inline(never)]
    pub(super) fn poll_stall(&self, cx: &mut Context<'_>) -> Poll<io::Error> {
        // A thread that runs no loop has no timers, and relies on the system's timeout.
        let (Some(limit), Some(now)) = (self.stall_timeout(), local::with(|it| it.clock.now()))
        else {
            return Poll::Pending;
        };
        self.raise(flag::BLOCKED);
        let (period, mut stall) = (limit / LOOKS_PER_TIMEOUT, lock(&self.extras().stall));
        let begin = || Box::new((Delivery::new(now), time::sleep(period)));
        let (delivery, timer) = &mut **stall.get_or_insert_with(begin);
        loop {
            ready!(Pin::new(&mut *timer).poll(cx));
            delivery.look(now, self.delivery_mark());
            let deadline = after(delivery.moved_at(), limit);
            if deadline <= now {
                break;
            }
            timer.reset(deadline.min(after(now, period)));
        }
        drop(stall);
        self.abandon(CloseReason::Stalled);
        Poll::Ready(self.reset_error())
    }

    /// Stops the timer, if it is running.
    pub(super) fn end_stall(&self) {
        if self.has(flag::BLOCKED) {
            self.lower(flag::BLOCKED);
            let _dropped_after_the_lock = lock(&self.extras().stall).take();
        }
    }
}

#[track_caller]
pub(crate) fn checked_stall_timeout(limit: Option<Duration>) -> Option<Duration> {
    assert!(
        limit != Some(Duration::ZERO),
        "a write stall timeout is zero: it must be at least 1ns"
    );
    limit
}
