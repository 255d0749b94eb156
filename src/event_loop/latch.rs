//! A flag that is set once, and that any number of tasks on any threads can await.

use std::fmt;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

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
            registered: None,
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
    /// Our slot and a copy of the waker in it, which spares repeated polls a contended lock.
    registered: Option<(usize, Waker)>,
}

impl LatchWait {
    pub(crate) fn is_set(&self) -> bool {
        self.latch.is_set()
    }

    #[inline]
    pub(crate) fn poll_set(&mut self, waker: &Waker) -> Poll<()> {
        match &self.registered {
            _ if self.latch.is_set() => Poll::Ready(()),
            Some((_, known)) if known.will_wake(waker) => Poll::Pending,
            _ => self.register(waker),
        }
    }

    fn register(&mut self, waker: &Waker) -> Poll<()> {
        self.deregister();
        let (stored, copy) = (waker.clone(), waker.clone());
        let mut waiters = lock(&self.latch.waiters);
        if self.latch.is_set() {
            return Poll::Ready(());
        }
        self.registered = Some((waiters.insert(stored), copy));
        Poll::Pending
    }

    fn deregister(&mut self) {
        // The copy outlives the lock, so no waker's last reference is dropped under it.
        if let Some((slot, _copy)) = self.registered.take() {
            lock(&self.latch.waiters).remove(slot);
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
