//! What a served connection is doing, as its transport, its service and hyper's timer report it.
//!
//! hyper owns those three, and tells nothing itself.

use std::pin::Pin;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt;

use super::stalls::Stalls;
use super::upgrade::UpgradedChannel;
use crate::sync::lock;
use crate::time;

/// Stands for "never". hyper adds the timeout to the time, and panics if that overflows.
pub(super) const LONGEST_HEADER_TIMEOUT: Duration = Duration::from_secs(100 * 365 * 24 * 60 * 60);

/// Only the connection's task touches this until an upgrade, whose hand-over synchronises. The
/// atomics are here because hyper wants `Send` and `Sync`, so all are relaxed, and none is swapped.
#[derive(Default)]
pub(super) struct Activity {
    /// From a request's complete head until its body and its response have both ended.
    in_exchange: AtomicBool,
    /// A response waits for room in the channel.
    stalled: AtomicBool,
    requested: AtomicBool,
    upgrade_offered: AtomicBool,
    aged: AtomicBool,
    /// The transport has put a flush off, since more pipelined responses may follow in this poll.
    owes_flush: AtomicBool,
    /// That poll is over, and the next flush must not be put off.
    must_flush: AtomicBool,
    head_timeout_nanos: AtomicU64,
    upgraded: OnceLock<Box<UpgradedChannel>>,
    /// Empty until a timeout needs them.
    stalls: OnceLock<Box<Mutex<Stalls>>>,
}

impl Activity {
    pub(super) fn new(head_timeout: Duration) -> Self {
        let activity = Self::default();
        activity.set_head_timeout(head_timeout);
        activity
    }

    pub(super) fn watch_stalls(&self) {
        self.stalls.get_or_init(|| Mutex::new(Stalls::new()).into());
    }

    #[inline]
    pub(super) fn stalls(&self) -> Option<MutexGuard<'_, Stalls>> {
        self.stalls.get().map(|stalls| lock(stalls))
    }

    /// The one meaning of "busy", for both versions of HTTP.
    #[inline]
    pub(super) fn is_busy(&self) -> bool {
        self.in_exchange.load(Relaxed) || self.stalled.load(Relaxed)
    }

    #[inline]
    pub(super) fn set_in_exchange(&self, in_exchange: bool) {
        self.in_exchange.store(in_exchange, Relaxed);
    }

    #[inline]
    pub(super) fn set_stalled(&self, stalled: bool) {
        self.stalled.store(stalled, Relaxed);
    }

    #[inline]
    pub(super) fn note_request(&self) {
        self.requested.store(true, Relaxed);
    }

    /// Whether a request has arrived since the last call.
    #[inline]
    pub(super) fn take_request(&self) -> bool {
        take(&self.requested)
    }

    #[inline]
    pub(super) fn head_timeout(&self) -> Duration {
        match Duration::from_nanos(self.head_timeout_nanos.load(Relaxed)) {
            LONGEST_HEADER_TIMEOUT => Duration::MAX,
            timeout => timeout,
        }
    }

    #[inline]
    fn set_head_timeout(&self, timeout: Duration) {
        let nanos = timeout.min(LONGEST_HEADER_TIMEOUT).as_nanos() as u64;
        self.head_timeout_nanos.store(nanos, Relaxed);
    }

    /// Returns whether a flush may wait until hyper's poll is over.
    pub(super) fn put_flush_off(&self) -> bool {
        let may_wait = !take(&self.must_flush);
        self.owes_flush.store(may_wait, Relaxed);
        may_wait
    }

    /// Returns whether hyper, which flushes in every poll, must be polled once more for that.
    #[inline]
    pub(super) fn claim_flush(&self) -> bool {
        let is_owed = take(&self.owes_flush);
        self.must_flush.store(is_owed, Relaxed);
        is_owed
    }

    pub(super) fn note_aged(&self) {
        self.aged.store(true, Relaxed);
    }

    /// Whether the connection has reached its maximum age.
    #[inline]
    pub(super) fn is_aged(&self) -> bool {
        self.aged.load(Relaxed)
    }

    pub(super) fn note_upgrade_offer(&self) {
        self.upgrade_offered.store(true, Relaxed);
    }

    /// Whether any HTTP/1 request has asked for an upgrade. hyper does not tell if it was granted.
    #[inline]
    pub(super) fn was_upgrade_offered(&self) -> bool {
        self.upgrade_offered.load(Relaxed)
    }

    /// The exchange of a granted upgrade never ends.
    pub(super) fn may_be_upgraded(&self) -> bool {
        self.was_upgrade_offered() && self.in_exchange.load(Relaxed)
    }

    pub(super) fn upgraded(&self) -> &UpgradedChannel {
        self.upgraded.get_or_init(Box::default)
    }
}

#[inline]
fn take(flag: &AtomicBool) -> bool {
    let was_set = flag.load(Relaxed);
    flag.store(false, Relaxed);
    was_set
}

/// The timer of an HTTP/1 connection. It never fires, and only reports that hyper has set it.
///
/// hyper sets its timer when it begins to wait for a head, which is the only sign that the last
/// request's body has ended. But the response may then still be in hyper's buffer, and hyper's own
/// timeout would throw it away.
pub(super) struct HeadTimer {
    activity: Arc<Activity>,
    /// The time as hyper sees it. It stands still, so a deadline shows which timeout hyper was given.
    origin: Instant,
}

impl HeadTimer {
    pub(super) fn new(activity: Arc<Activity>) -> Self {
        let origin = time::now();
        Self { activity, origin }
    }

    fn note_waiting(&self, timeout: Duration) {
        self.activity.set_head_timeout(timeout);
        self.activity.set_in_exchange(false);
    }
}

impl rt::Timer for HeadTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        self.note_waiting(duration);
        Box::pin(EndlessSleep)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        self.sleep(deadline - self.origin)
    }

    fn now(&self) -> Instant {
        self.origin
    }

    fn reset(&self, _: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        self.note_waiting(deadline - self.origin);
    }
}

struct EndlessSleep;

impl Future for EndlessSleep {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

impl rt::Sleep for EndlessSleep {}
