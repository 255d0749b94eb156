//! What the selector last said about one source, and who waits to hear more.
//!
//! The selector reports edges, so a flag stays set until an operation finds it to be stale. Every
//! event also advances a tick in the same word, and a flag is cleared only under the tick at which
//! it was seen. An operation on another thread therefore cannot erase an event newer than itself.
//!
//! The usual waiter is one reader on the loop's own thread, where no event can be recorded while it
//! begins to wait. So it has a [`ReaderSlot`] that needs no lock, and only the other waiters take one.

use std::cell::Cell;
use std::collections::HashSet;
use std::ops::BitOr;
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use crate::sync::{AtomicUsize, Mutex, Ordering, lock};

/// A set of readiness flags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ready(usize);

impl Ready {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const READ: Self = Self(1);
    pub(crate) const WRITE: Self = Self(1 << 1);
    /// The peer will send no more. Never cleared.
    pub(crate) const PEER_CLOSED: Self = Self(1 << 2);
    /// A read may stop short of what has arrived, as it does at urgent data. Never cleared.
    pub(crate) const STOPS_SHORT: Self = Self(1 << 3);
    /// The selector has stopped or the source has been given up, so no event will follow. Never cleared.
    pub(crate) const STOPPED: Self = Self(1 << 4);
    /// The connection has been reset, or has timed out. Never cleared.
    pub(crate) const FAILED: Self = Self(1 << 5);
    /// The socket has been too full for output that the back end held. Never cleared.
    pub(crate) const BACKED_UP: Self = Self(1 << 6);

    pub(crate) const fn union(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    #[inline]
    pub(super) fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    pub(crate) fn ends_wait_for(self, wanted: Self) -> bool {
        self.intersects(wanted | Self::STOPPED)
    }
}

impl BitOr for Ready {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

/// The bit that says that `waiters` may hold a waker. It changes only under that lock.
const AWAITED: usize = 1 << 7;
/// The bits from this one up count events.
const TICK: usize = 1 << 8;

/// The flags and the tick at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Snapshot(usize);

impl Snapshot {
    /// Whether any of `flags` was set.
    #[inline]
    pub(crate) fn has(self, flags: Ready) -> bool {
        Ready(self.0).intersects(flags)
    }
}

/// The waker of a reader on the thread that records the events, which must wake it after [`Readiness::set`].
pub(crate) type ReaderSlot = Cell<Option<Waker>>;

pub(crate) struct Readiness {
    word: AtomicUsize,
    waiters: Mutex<Waiters>,
}

impl Readiness {
    pub(crate) fn new(assumed: Ready) -> Self {
        Self {
            word: AtomicUsize::new(assumed.0),
            waiters: Mutex::new(Waiters::default()),
        }
    }

    /// Records an event, and moves the wakers that waited for it under the lock to `woken`.
    #[inline]
    pub(crate) fn set(&self, ready: Ready, woken: &mut Vec<Waker>) {
        let record = |word: usize| Some(word.wrapping_add(TICK) | ready.0);
        // Release pairs with the Acquire in `snapshot` and `wait`.
        let (Ok(before) | Err(before)) =
            (self.word).fetch_update(Ordering::AcqRel, Ordering::Acquire, record);
        if before & AWAITED != 0 {
            self.take_waiters(ready, woken);
        }
    }

    #[inline(never)]
    fn take_waiters(&self, ready: Ready, woken: &mut Vec<Waker>) {
        let mut waiters = lock(&self.waiters);
        waiters.take(ready, woken);
        if matches!(*waiters, Waiters::List(None)) {
            self.word.fetch_and(!AWAITED, Ordering::Relaxed); // The lock orders it.
        }
    }

    #[inline]
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot(self.word.load(Ordering::Acquire))
    }

    /// Resolves when the one flag `wanted` is set, or the selector has stopped. Only a caller on the
    /// thread that records the events has a `slot` to give.
    #[inline(always)] // Without the crate's forced inlining, an echo took 934 instructions in place of 812.
    pub(crate) fn poll(
        &self,
        wanted: Ready,
        waker: &Waker,
        slot: Option<&ReaderSlot>,
    ) -> Poll<Snapshot> {
        let seen = self.snapshot();
        if seen.has(wanted | Ready::STOPPED) {
            return Poll::Ready(seen);
        }
        if let Some(slot) = slot.filter(|_| wanted == Ready::READ) {
            let known = slot.take();
            let is_ours = known.as_ref().is_none_or(|known| known.will_wake(waker));
            slot.set(known.or_else(|| Some(waker.clone())));
            if is_ours {
                return Poll::Pending;
            }
        }
        self.wait(wanted, waker)
    }

    #[inline(never)]
    fn wait(&self, wanted: Ready, waker: &Waker) -> Poll<Snapshot> {
        let mut waiters = lock(&self.waiters);
        // This and `set` update one word. So either this sees its flag, or it sees `AWAITED` and
        // takes the lock after us.
        let seen = Snapshot(self.word.fetch_or(AWAITED, Ordering::Acquire));
        if seen.has(wanted | Ready::STOPPED) {
            return Poll::Ready(seen);
        }
        match &*waiters {
            Waiters::Writer(known) if wanted == Ready::WRITE && known.will_wake(waker) => {}
            Waiters::List(None) if wanted == Ready::WRITE => {
                *waiters = Waiters::Writer(waker.clone());
            }
            _ => {
                let now = crate::sys::now();
                let swept = waiters.list(now).add(wanted, waker, now);
                drop(waiters);
                (swept.into_iter()).for_each(|(_, waker)| crate::panic::wake(waker));
            }
        }
        Poll::Pending
    }

    /// Clears `stale`, unless an event has come since `seen`.
    #[inline]
    pub(crate) fn clear(&self, stale: Ready, seen: Snapshot) {
        // The comparison and the write are one atomic step against the update in `set`.
        let _ = self
            .word
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |word| {
                (word / TICK == seen.0 / TICK).then_some(word & !stale.0)
            });
    }
}

/// One writer waits without an allocation. Any other task goes in a list, and the writer then joins it.
enum Waiters {
    Writer(Waker),
    List(Option<Box<WaiterList>>),
}

impl Default for Waiters {
    fn default() -> Self {
        Self::List(None)
    }
}

impl Waiters {
    /// Makes the list if there is none, and moves the writer to it.
    fn list(&mut self, now: Instant) -> &mut WaiterList {
        if let Self::Writer(writer) = self {
            let mut list = WaiterList::new(now);
            list.push(
                Ready::WRITE,
                std::mem::replace(writer, Waker::noop().clone()),
            );
            *self = Self::List(Some(list.into()));
        }
        match self {
            Self::List(list) => list.get_or_insert_with(|| WaiterList::new(now).into()),
            Self::Writer(_) => unreachable!("the writer has just been moved"),
        }
    }

    fn take(&mut self, ready: Ready, woken: &mut Vec<Waker>) {
        if let Self::List(list) = self {
            WaiterList::take(list, ready, woken);
        } else if ready.ends_wait_for(Ready::WRITE)
            && let Self::Writer(writer) = std::mem::take(self)
        {
            woken.push(writer);
        }
    }
}

struct WaiterList {
    wakers: Vec<(Ready, Waker)>,
    /// The identity of each entry of `wakers`, so that a repeated poll is known at once.
    known: HashSet<[usize; 3]>,
    /// Every flag that any of `wakers` waits for.
    wanted: Ready,
    swept_at: Instant,
    swept_length: usize,
}

impl WaiterList {
    const SWEEP_LENGTH: usize = 64;
    const SHORTEST_PERIOD: Duration = Duration::from_secs(1);
    const LONGEST_PERIOD: Duration = Duration::from_secs(15);

    fn new(now: Instant) -> Self {
        Self {
            wakers: Vec::new(),
            known: HashSet::new(),
            wanted: Ready::NONE,
            swept_at: now,
            swept_length: 0,
        }
    }

    /// Moves the wakers that waited for `ready` to `woken`, and frees a list that is left empty.
    fn take(place: &mut Option<Box<Self>>, ready: Ready, woken: &mut Vec<Waker>) {
        let Some(list) = place.take_if(|list| ready.ends_wait_for(list.wanted)) else {
            return;
        };
        for (wanted, waker) in list.wakers {
            if ready.ends_wait_for(wanted) {
                woken.push(waker);
            } else {
                let rest = place.get_or_insert_with(|| Self::new(list.swept_at).into());
                rest.push(wanted, waker);
            }
        }
    }

    /// Returns the wakers that a sweep took.
    ///
    /// `poll_read` is not told when its caller gives up, so on a silent channel the wakers of ended
    /// tasks would pile up. A sweep wakes every task in a long list, and only those that still wait
    /// add themselves again. That alone does not double the list, and so starts no further sweep.
    fn add(&mut self, wanted: Ready, waker: &Waker, now: Instant) -> Vec<(Ready, Waker)> {
        if self.known.contains(&identity(wanted, waker)) {
            return Vec::new();
        }
        let length = self.wakers.len();
        let period = if length >= 2 * self.swept_length {
            Self::SHORTEST_PERIOD
        } else {
            Self::LONGEST_PERIOD
        };
        let mut swept = Vec::new();
        if length >= Self::SWEEP_LENGTH && now - self.swept_at >= period {
            swept = std::mem::replace(self, Self::new(now)).wakers;
            self.swept_length = length;
        }
        self.push(wanted, waker.clone());
        swept
    }

    fn push(&mut self, wanted: Ready, waker: Waker) {
        self.known.insert(identity(wanted, &waker));
        self.wanted = self.wanted | wanted;
        self.wakers.push((wanted, waker));
    }
}

/// Equal for two wakers exactly when `Waker::will_wake` says so.
fn identity(wanted: Ready, waker: &Waker) -> [usize; 3] {
    let vtable = std::ptr::from_ref(waker.vtable());
    [wanted.0, waker.data().addr(), vtable.addr()]
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::task::Wake;

    use super::*;

    struct Task;

    impl Wake for Task {
        fn wake(self: Arc<Self>) {
            drop(self);
        }
    }

    #[test]
    fn clearing_keeps_a_newer_event() {
        let readiness = Readiness::new(Ready::READ);
        let seen = readiness.snapshot();
        readiness.set(Ready::READ, &mut Vec::new());
        readiness.clear(Ready::READ, seen);
        assert!(readiness.snapshot().has(Ready::READ));

        readiness.clear(Ready::READ, readiness.snapshot());
        assert!(!readiness.snapshot().has(Ready::READ));
    }

    #[test]
    fn a_writer_is_woken_once_and_only_for_writing_whether_it_comes_before_a_list_or_after() {
        for order in [
            [Ready::WRITE, Ready::PEER_CLOSED],
            [Ready::PEER_CLOSED, Ready::WRITE],
        ] {
            let (readiness, waker) = (Readiness::new(Ready::NONE), Arc::new(Task).into());
            for wanted in order.repeat(2) {
                assert!(readiness.poll(wanted, &waker, None).is_pending());
            }
            let woken_by =
                [Ready::READ, Ready::WRITE, Ready::WRITE, Ready::PEER_CLOSED].map(|event| {
                    let mut woken = Vec::new();
                    readiness.set(event, &mut woken);
                    woken.len()
                });
            assert_eq!(woken_by, [0, 1, 0, 1]);
        }
    }

    #[test]
    fn a_sweep_waits_until_the_list_has_doubled_or_a_long_time_has_passed() {
        let mut now = Instant::now();
        let mut list = WaiterList::new(now);
        let mut add_after = |pause| {
            now += pause;
            list.add(Ready::READ, &Arc::new(Task).into(), now).len()
        };
        let mut swept = Vec::new();
        for _ in 0..=3 * WaiterList::SWEEP_LENGTH {
            swept.push(add_after(WaiterList::SHORTEST_PERIOD / 50));
        }
        swept.retain(|length| *length > 0);
        assert_eq!(
            swept,
            [WaiterList::SWEEP_LENGTH, 2 * WaiterList::SWEEP_LENGTH]
        );

        (1..WaiterList::SWEEP_LENGTH).for_each(|_| assert_eq!(add_after(Duration::ZERO), 0));
        assert_eq!(
            add_after(WaiterList::LONGEST_PERIOD),
            WaiterList::SWEEP_LENGTH
        );
    }
}
