//! A flag that is set once, and that any number of tasks on any threads can await.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use super::budget;
use crate::panic;
use crate::sync::{AtomicBool, Mutex, Ordering, lock};
use crate::table::Table;

#[derive(Default)]
pub(crate) struct Latch {
    is_set: AtomicBool,
    /// Emptied for good when the flag is set, which happens under this lock.
    waiters: Mutex<Table<Waker>>,
}

impl Latch {
    /// Returns whether this call was the one that set it.
    pub(crate) fn set(&self) -> bool {
        let mut waiters = lock(&self.waiters);
        let first = !self.is_set.swap(true, Ordering::Release); // Pairs with `is_set`.
        let woken = std::mem::take(&mut *waiters);
        drop(waiters);
        woken.into_values().for_each(panic::wake);
        first
    }

    #[inline]
    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(Ordering::Acquire)
    }

    pub(crate) fn wait(self: &Arc<Self>) -> LatchWait {
        LatchWait {
            latch: self.clone(),
            registered: Registration::None,
        }
    }

    /// Has `leader` set this latch too, for as long as the returned link is kept.
    pub(crate) fn follow(self: &Arc<Self>, leader: &Arc<Self>) -> LatchWait {
        let mut link = leader.wait();
        if link.poll_set(&self.clone().into()).is_ready() {
            self.set();
        }
        link
    }
}

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        self.set();
    }
}

impl fmt::Debug for Latch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.is_set().fmt(f)
    }
}

/// Resolves once its latch is set, and again each time that it is polled.
#[derive(Debug)]
pub(crate) struct LatchWait {
    latch: Arc<Latch>,
    registered: Registration,
}

/// A wait's slot among the waiters, and enough to know the waker in that slot again, which spares
/// repeated polls a contended lock. Every connection holds one, so it is kept to two words.
#[derive(Debug)]
enum Registration {
    None,
    /// A task's own waker is known by the task's address, which the waker in the slot keeps in use.
    Task {
        slot: u32,
        address: usize,
    },
    Other {
        slot: u32,
        copy: Box<Waker>,
    },
}

impl LatchWait {
    pub(crate) fn is_set(&self) -> bool {
        self.latch.is_set()
    }

    #[inline]
    pub(crate) fn poll_set(&mut self, waker: &Waker) -> Poll<()> {
        match &self.registered {
            _ if self.latch.is_set() => Poll::Ready(()),
            Registration::Task { address, .. } if *address == waker.data().addr() => Poll::Pending,
            Registration::Other { copy, .. } if copy.will_wake(waker) => Poll::Pending,
            _ => self.register(waker),
        }
    }

    fn register(&mut self, waker: &Waker) -> Poll<()> {
        self.deregister();
        let (stored, address) = (waker.clone(), waker.data().addr());
        let is_task = address != 0 && budget::is_running_task(waker);
        let copy = (!is_task).then(|| Box::new(waker.clone()));
        let mut waiters = lock(&self.latch.waiters);
        if self.latch.is_set() {
            return Poll::Ready(());
        }
        let slot = waiters.insert(stored) as u32;
        self.registered = match copy {
            None => Registration::Task { slot, address },
            Some(copy) => Registration::Other { slot, copy },
        };
        Poll::Pending
    }

    fn deregister(&mut self) {
        if let Registration::Task { slot, .. } | Registration::Other { slot, .. } =
            std::mem::replace(&mut self.registered, Registration::None)
        {
            let _dropped_after_the_lock = lock(&self.latch.waiters).remove(slot as usize);
        }
    }
}

impl Future for LatchWait {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        self.poll_set(cx.waker())
    }
}

impl Drop for LatchWait {
    fn drop(&mut self) {
        self.deregister();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wait_that_moves_between_tasks_and_other_wakers_wakes_only_the_last() {
        for are_tasks in [[true, true], [true, false], [false, true], [false, false]] {
            let (latch, waiters) = (Arc::<Latch>::default(), <[Arc<Latch>; 2]>::default());
            let mut wait = latch.wait();
            for (waiter, is_task) in waiters.iter().zip(are_tasks) {
                let waker = Waker::from(waiter.clone());
                budget::refill(if is_task { &waker } else { Waker::noop() });
                assert!(wait.poll_set(&waker).is_pending());
                assert!(wait.poll_set(&waker).is_pending());
            }
            assert_eq!(lock(&latch.waiters).len(), 1);
            latch.set();
            assert_eq!(waiters.map(|waiter| waiter.is_set()), [false, true]);
        }
    }
}
