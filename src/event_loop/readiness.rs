//! What the selector last said about one source, and who waits to hear more.
//!
//! The selector reports edges, so a flag stays set until an operation finds it to be stale. Every
//! event also advances a tick in the same word, and a flag is cleared only under the tick at which
//! it was seen. An operation on another thread therefore cannot erase an event newer than itself.

use std::ops::{BitOr, DerefMut};
use std::task::{Poll, Waker};
use std::time::{Duration, Instant};

use super::sync::{AtomicUsize, Mutex, Ordering, lock};

/// A set of readiness flags.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Ready(usize);

impl Ready {
    pub(crate) const NONE: Self = Self(0);
    pub(crate) const READ: Self = Self(1);
    pub(crate) const WRITE: Self = Self(1 << 1);
    /// The peer will send no more. Never cleared.
    pub(crate) const PEER_CLOSED: Self = Self(1 << 2);
    /// TCP urgent data has arrived, at which a read stops short. Never cleared.
    pub(crate) const URGENT: Self = Self(1 << 3);
    /// The loop has stopped, so no event will follow. Never cleared.
    pub(crate) const STOPPED: Self = Self(1 << 4);

    #[inline]
    fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    #[inline]
    fn ends_wait_for(self, wanted: Self) -> bool {
        self.meets(wanted | Self::STOPPED)
    }
}

impl BitOr for Ready {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// The bits from this one up count events.
const TICK: usize = 1 << 5;

/// The flags and the tick at one moment.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Snapshot(usize);

impl Snapshot {
    /// Whether any of `flags` was set.
    #[inline]
    pub(crate) fn has(self, flags: Ready) -> bool {
        Ready(self.0).meets(flags)
    }
}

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

    /// Records an event, and moves the wakers that waited for it to `woken`.
    #[inline(always)]
    pub(crate) fn set(&self, ready: Ready, woken: &mut Vec<Waker>) {
        // Release pairs with the Acquire in `snapshot`.
        let _ = self
            .word
            .fetch_update(Ordering::AcqRel, Ordering::Acquire, |word| {
                Some(word.wrapping_add(TICK) | ready.0)
            });
        lock(&self.waiters).take(ready, woken);
    }

    #[inline]
    pub(crate) fn snapshot(&self) -> Snapshot {
        Snapshot(self.word.load(Ordering::Acquire))
    }

    /// Resolves when the one flag `wanted` is set, or the loop has stopped.
    #[inline(always)]
    pub(crate) fn poll(&self, wanted: Ready, waker: &Waker) -> Poll<Snapshot> {
        let seen = self.snapshot();
        if seen.has(wanted | Ready::STOPPED) {
            Poll::Ready(seen)
        } else {
            self.wait(wanted, waker)
        }
    }

    #[inline(always)]
    fn wait(&self, wanted: Ready, waker: &Waker) -> Poll<Snapshot> {
        let mut waiters = lock(&self.waiters);
        // `set` writes the word before it takes the lock, so either this look sees its flag
        // or it sees our waker.
        let seen = self.snapshot();
        if seen.has(wanted | Ready::STOPPED) {
            return Poll::Ready(seen);
        }
        if !waiters.add_inline(wanted, waker) {
            Waiters::spill(waiters, wanted, waker);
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

/// One reader and one writer wait without an allocation. Further tasks spill.
#[derive(Default)]
struct Waiters {
    reader: Option<Waker>,
    writer: Option<Waker>,
    spill: Option<Box<Spill>>,
}

impl Waiters {
    /// Returns `false` if another task has the place.
    #[inline(always)]
    fn add_inline(&mut self, wanted: Ready, waker: &Waker) -> bool {
        let place = match wanted {
            Ready::READ => &mut self.reader,
            Ready::WRITE => &mut self.writer,
            _ => return false,
        };
        match place {
            Some(known) => known.will_wake(waker),
            None => place.replace(waker.clone()).is_none(),
        }
    }

    /// Takes the lock's guard, since swept wakers must be woken without it.
    #[cold]
    fn spill(mut locked: impl DerefMut<Target = Self>, wanted: Ready, waker: &Waker) {
        let new = || {
            Box::new(Spill {
                wakers: Vec::new(),
                swept_at: Instant::now(),
            })
        };
        let swept = locked.spill.get_or_insert_with(new).add(wanted, waker);
        drop(locked);
        swept
            .into_iter()
            .flatten()
            .for_each(|(_, waker)| waker.wake());
    }

    #[inline(always)]
    fn take(&mut self, ready: Ready, woken: &mut Vec<Waker>) {
        if let Some(reader) = self.reader.take_if(|_| ready.ends_wait_for(Ready::READ)) {
            woken.push(reader);
        }
        if let Some(writer) = self.writer.take_if(|_| ready.ends_wait_for(Ready::WRITE)) {
            woken.push(writer);
        }
        if let Some(spill) = &mut self.spill {
            spill.take(ready, woken);
        }
    }
}

struct Spill {
    wakers: Vec<(Ready, Waker)>,
    swept_at: Instant,
}

impl Spill {
    const SWEEP_LENGTH: usize = 64;
    const SWEEP_PERIOD: Duration = Duration::from_secs(1);

    #[cold]
    fn take(&mut self, ready: Ready, woken: &mut Vec<Waker>) {
        let ended = self
            .wakers
            .extract_if(.., |(wanted, _)| ready.ends_wait_for(*wanted));
        woken.extend(ended.map(|(_, waker)| waker));
    }

    /// `poll_read` is not told when its caller gives up, so on a silent channel the wakers of
    /// ended tasks would pile up. A sweep wakes a long list, and only the living come back.
    fn add(&mut self, wanted: Ready, waker: &Waker) -> Option<Vec<(Ready, Waker)>> {
        if self
            .wakers
            .iter()
            .any(|(flag, known)| *flag == wanted && known.will_wake(waker))
        {
            return None;
        }
        let due = self.wakers.len() >= Self::SWEEP_LENGTH
            && self.swept_at.elapsed() >= Self::SWEEP_PERIOD;
        let swept = due.then(|| {
            self.swept_at = Instant::now();
            std::mem::take(&mut self.wakers)
        });
        self.wakers.push((wanted, waker.clone()));
        swept
    }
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
    fn wakers_of_ended_tasks_are_swept() {
        let mut spill = Spill {
            wakers: Vec::new(),
            swept_at: Instant::now(),
        };
        let mut add = |age| {
            spill.swept_at = Instant::now() - age;
            spill
                .add(Ready::READ, &Arc::new(Task).into())
                .map_or(0, |swept| swept.len())
        };
        for _ in 0..Spill::SWEEP_LENGTH {
            assert_eq!(add(Spill::SWEEP_PERIOD), 0);
        }
        assert_eq!(add(Spill::SWEEP_PERIOD), Spill::SWEEP_LENGTH);
        assert_eq!(spill.wakers.len(), 1);
    }
}
