//! A loop's sleep inside tokio, which tokio's tasks can end.
//!
//! Those tasks run on the loop's thread while the loop sleeps, so they bypass the inbox. Whatever
//! they can do that gives the loop work, or an earlier deadline, must call [`Sleeper::rouse`].

use std::cell::Cell;
use std::task::Waker;

#[derive(Default)]
pub(crate) struct Sleeper {
    asleep: Cell<bool>,
    waker: Cell<Option<Waker>>,
}

impl Sleeper {
    #[inline]
    pub(crate) fn rouse(&self) {
        if cfg!(feature = "tokio-runtime") && self.is_asleep() {
            self.wake();
        }
    }

    #[inline]
    pub(super) fn is_asleep(&self) -> bool {
        self.asleep.get()
    }

    #[cold]
    fn wake(&self) {
        self.end().into_iter().for_each(Waker::wake);
    }

    #[cfg(feature = "tokio-runtime")]
    pub(super) fn begin(&self, waker: Waker) {
        self.asleep.set(true);
        self.waker.set(Some(waker));
    }

    pub(super) fn end(&self) -> Option<Waker> {
        self.asleep.set(false);
        self.waker.take()
    }
}
