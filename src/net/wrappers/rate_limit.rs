//! A rate that streams share, and the queue in which they wait for it.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::panic;
use crate::sync::lock;
use crate::time::{self, Sleep};

/// The most that a stream gets in one turn.
const LARGEST_SHARE: usize = 64 * 1024;
/// The least that a stream gets in one turn, however many wait. It is also what a reader may take before it has paid.
pub(super) const SMALLEST_SHARE: usize = 1024;

/// A number of bytes a second, for [`Throttled`](crate::net::Throttled) streams. Clones share it, on any loops.
///
/// Streams that wait take turns in the order in which they came. They split one burst between them, in
/// shares of 1 to 64 KiB. So with many streams, each waits about as long as 1 KiB for all of them takes,
/// and their timeouts must be longer than that. A stream that is dropped gives up its turn.
///
/// Each stream may be one share ahead of the limit: a reader pays for its first KiB afterwards, and a
/// writer keeps a share that its peer had no room for.
#[derive(Clone, Debug)]
pub struct RateLimit(Arc<Limiter>);

#[derive(Debug)]
struct Limiter {
    bytes_per_second: u64,
    burst: usize,
    /// How long a burst takes at the steady rate.
    burst_time: Duration,
    queue: Mutex<TurnQueue>,
}

/// The streams that wait for a limit. Whoever looks at the queue serves all whose time has come, so a
/// stream that is not polled holds nobody up.
#[derive(Debug, Default)]
struct TurnQueue {
    /// When the bytes that have been let through would have passed, at the steady rate.
    busy_until: Option<Instant>,
    /// The bytes of each turn and who waits for it, by position.
    turns: BTreeMap<u64, (usize, Option<Waker>)>,
    /// The sum of the bytes in `turns`.
    bytes: u64,
    /// A turn's position is the number of bytes that were ever queued before it.
    next_position: u64,
}

impl TurnQueue {
    /// Takes a turn out, and adds the waiter behind it to `woken`, since its turn may now come sooner.
    fn remove(&mut self, position: u64, woken: &mut Vec<Waker>) -> Option<Waker> {
        let (bytes, waker) = self.turns.remove(&position)?;
        self.bytes -= bytes as u64;
        let behind = self.turns.range_mut(position..).next();
        woken.extend(behind.and_then(|(_, (_, waker))| waker.take()));
        waker
    }
}

impl RateLimit {
    /// A limit whose burst is a tenth of a second's bytes.
    ///
    /// # Panics
    ///
    /// Panics if `bytes_per_second` is zero.
    #[track_caller]
    pub fn new(bytes_per_second: u64) -> Self {
        let burst = usize::try_from(bytes_per_second.div_ceil(10));
        Self::with_burst(bytes_per_second, burst.unwrap_or(usize::MAX))
    }

    /// A limit that lets `burst` bytes pass at once after a pause, however long that was.
    ///
    /// # Panics
    ///
    /// Panics if either number is zero.
    #[track_caller]
    pub fn with_burst(bytes_per_second: u64, burst: usize) -> Self {
        assert!(
            bytes_per_second > 0 && burst > 0,
            "a rate limit is {bytes_per_second} bytes a second with a burst of {burst}: both must be at least 1"
        );
        Self(Arc::new(Limiter {
            bytes_per_second,
            burst,
            burst_time: time_at(bytes_per_second, burst as u64),
            queue: Mutex::default(),
        }))
    }

    pub(super) fn bytes_per_second(&self) -> u64 {
        self.0.bytes_per_second
    }

    fn time_for(&self, bytes: u64) -> Duration {
        time_at(self.0.bytes_per_second, bytes)
    }

    /// How much of what it has `wanted` a stream may ask for in one turn.
    pub(super) fn share(&self, wanted: usize) -> usize {
        let even = match wanted {
            ..=SMALLEST_SHARE => wanted,
            _ => self.0.burst / (lock(&self.0.queue).turns.len() + 1),
        };
        even.clamp(SMALLEST_SHARE, LARGEST_SHARE)
            .min(self.0.burst)
            .min(wanted)
    }

    /// Whether `bytes` could pass now, with nobody waiting.
    pub(super) fn is_free_for(&self, bytes: usize) -> bool {
        let (now, queue) = (time::now(), lock(&self.0.queue));
        queue.turns.is_empty() && self.delay(&queue, bytes as u64, now).is_zero()
    }

    /// How long after `now` the next `bytes` may pass.
    fn delay(&self, queue: &TurnQueue, bytes: u64, now: Instant) -> Duration {
        let end = after(queue.busy_until.unwrap_or(now), self.time_for(bytes));
        end.saturating_duration_since(after(now, self.0.burst_time))
    }

    fn charge(&self, queue: &mut TurnQueue, bytes: usize, now: Instant) {
        let start = queue.busy_until.unwrap_or(now);
        queue.busy_until = Some(after(start, self.time_for(bytes as u64)));
    }

    /// Serves the turns that are due at `now`, and then runs `look` on the queue.
    fn serve<T>(&self, now: Instant, look: impl FnOnce(&mut TurnQueue) -> T) -> T {
        let (mut queue, mut woken) = (lock(&self.0.queue), Vec::new());
        while let Some((&position, &(bytes, _))) = queue.turns.first_key_value()
            && self.delay(&queue, bytes as u64, now).is_zero()
        {
            self.charge(&mut queue, bytes, now);
            let served = queue.remove(position, &mut woken);
            woken.extend(served);
        }
        let result = look(&mut queue);
        drop(queue);
        woken.into_iter().for_each(panic::wake);
        result
    }

    /// Lets `bytes` pass at once, or else returns a turn to wait for. With `is_debt` they have passed already.
    pub(super) fn take(&self, bytes: usize, is_debt: bool) -> Option<Turn> {
        let now = time::now();
        let position = self.serve(now, |queue| {
            if queue.turns.is_empty() {
                // Time in which nothing passed earns no more than the burst.
                queue.busy_until = queue.busy_until.max(Some(now));
                if self.delay(queue, bytes as u64, now).is_zero() {
                    self.charge(queue, bytes, now);
                    return None;
                }
            }
            let position = queue.next_position;
            queue.turns.insert(position, (bytes, None));
            queue.bytes += bytes as u64;
            queue.next_position += bytes as u64;
            Some(position)
        })?;
        local::with(|local| local.shared().counters.throttle_waits.increment());
        Some(Turn {
            limit: self.clone(),
            position,
            is_debt,
            timer: time::sleep_until(now),
        })
    }

    /// Frees what a stream has `taken` but not `used`.
    pub(super) fn give_back(&self, taken: usize, used: usize) {
        if used >= taken {
            return;
        }
        let mut queue = lock(&self.0.queue);
        if let Some(until) = &mut queue.busy_until {
            let unused = self.time_for(taken as u64) - self.time_for(used as u64);
            *until = until.checked_sub(unused).unwrap_or(*until);
        }
        // A stream on another loop may have begun to wait for what is now free again.
        let first = queue.turns.values_mut().next();
        let waiter = first.and_then(|(_, waker)| waker.take());
        drop(queue);
        waiter.into_iter().for_each(panic::wake);
    }
}

/// How long `bytes` take to pass, rounded up.
fn time_at(bytes_per_second: u64, bytes: u64) -> Duration {
    let nanos = (u128::from(bytes) * 1_000_000_000).div_ceil(bytes_per_second.into());
    Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
}

/// A stream's place in the queue of one limit.
#[derive(Debug)]
pub(super) struct Turn {
    limit: RateLimit,
    position: u64,
    /// Whether the bytes have passed already, so that the turn cannot be given up.
    is_debt: bool,
    timer: Sleep,
}

impl Turn {
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        loop {
            let now = time::now();
            let waiting = self.limit.serve(now, |queue| {
                let first = *queue.turns.first_key_value()?.0;
                let (bytes, waker) = queue.turns.get_mut(&self.position)?;
                let old_waker = waker.replace(cx.waker().clone());
                // This is exact for the first turn. For another it may count turns that were given
                // up, but that waiter is woken to look again before it is the first.
                let ahead = (self.position - first + *bytes as u64).min(queue.bytes);
                Some((self.limit.delay(queue, ahead, now), old_waker))
            });
            let Some((delay, _dropped_after_the_lock)) = waiting else {
                return Poll::Ready(());
            };
            self.timer.reset(after(now, delay));
            ready!(Pin::new(&mut self.timer).poll(cx));
        }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let (mut queue, mut woken) = (lock(&self.limit.0.queue), Vec::new());
        let _dropped_after_the_lock = match self.is_debt {
            true => (queue.turns.get_mut(&self.position)).and_then(|(_, waker)| waker.take()),
            false => queue.remove(self.position, &mut woken),
        };
        drop(queue);
        woken.into_iter().for_each(panic::wake);
    }
}

#[cfg(test)]
mod tests {
    use futures::future::{join, poll_fn};

    use super::*;

    #[test]
    fn bytes_that_are_given_back_serve_a_waiting_turn_at_once() {
        crate::block_on(async {
            time::pause();
            let (limit, began) = (RateLimit::with_burst(100, 1000), time::now());
            assert!(limit.take(1000, false).is_none());
            let mut turn = limit.take(500, false).unwrap();
            join(poll_fn(|cx| turn.poll(cx)), async {
                limit.give_back(1000, 0)
            })
            .await;
            assert_eq!(time::now(), began);
        });
    }
}
