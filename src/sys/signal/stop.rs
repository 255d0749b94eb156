//! Which requests to stop end the process.

use std::io;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use crate::sync::{Mutex, lock};

/// For this long, further requests count as copies of the first. timeout(1), for one, signals its
/// child and then its process group, and a wrapper may pass on a Ctrl-C that its child also got.
const GRACE: Duration = Duration::from_secs(1);

/// One process's state. A signal handler calls `request`, so that takes no lock and allocates nothing.
pub(in crate::sys) struct StopState {
    /// Whether the program waits for the next request.
    awaited: AtomicBool,
    /// When the grace of the last awaited request ends, in nanoseconds on the handler's clock.
    grace_ends: AtomicU64,
    /// How many `StopGuard`s exist. `None` until the handler has been installed, which is for good.
    pub(in crate::sys) guards: Mutex<Option<usize>>,
}

// The orderings are `SeqCst` so that a handler which finds `awaited` cleared by a handler on
// another thread also finds the `grace_ends` which that handler stored.
impl StopState {
    pub(in crate::sys) const fn new() -> Self {
        Self {
            awaited: AtomicBool::new(false),
            grace_ends: AtomicU64::new(0),
            guards: Mutex::new(None),
        }
    }

    /// Has the next request awaited. The first call to succeed has run `install_handler`.
    pub(super) fn add_guard(
        &self,
        install_handler: impl FnOnce() -> io::Result<()>,
    ) -> io::Result<()> {
        let mut guards = lock(&self.guards);
        self.set_awaited(true);
        if guards.is_none() {
            install_handler().inspect_err(|_| self.set_awaited(false))?;
        }
        *guards.get_or_insert(0) += 1;
        Ok(())
    }

    pub(super) fn remove_guard(&self) {
        let mut guards = lock(&self.guards);
        *guards = guards.map(|count| count - 1);
        if *guards == Some(0) {
            self.set_awaited(false);
        }
    }

    fn set_awaited(&self, awaited: bool) {
        self.awaited.store(awaited, Ordering::SeqCst);
    }

    /// Records a request that came at `now`, and returns whether it must end the process.
    pub(in crate::sys) fn request(&self, now: Duration) -> bool {
        let nanos = |time: Duration| time.as_nanos() as u64;
        if self.awaited.load(Ordering::SeqCst) {
            self.grace_ends.store(nanos(now + GRACE), Ordering::SeqCst);
            self.set_awaited(false);
            return false;
        }
        nanos(now) >= self.grace_ends.load(Ordering::SeqCst)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grace_counts_from_the_awaited_request_and_not_from_its_copies() {
        let state = StopState::new();
        let is_fatal_at = |millis| state.request(Duration::from_millis(millis));
        assert!(is_fatal_at(0));
        for start in [5000, 9000] {
            state.set_awaited(true);
            assert_eq!(
                [0, 0, 600, 999, 1000].map(|millis| is_fatal_at(start + millis)),
                [false, false, false, false, true]
            );
        }
    }
}
