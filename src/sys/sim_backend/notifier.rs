//! What a simulated thread waits on: a selector's events, or the token of `park`.

use std::sync::Arc;

use crate::sync::{AtomicBool, Mutex, Ordering, lock};
use crate::sys::readiness::Ready;

/// Notifying wakes no real thread: it only lets the scheduler choose the waiter. The accesses are
/// relaxed because passing the baton orders them.
#[derive(Default)]
pub(crate) struct Notifier {
    is_notified: AtomicBool,
    events: Mutex<Vec<(usize, Ready)>>,
}

impl Notifier {
    pub(crate) fn notify(&self) {
        self.is_notified.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_notified(&self) -> bool {
        self.is_notified.load(Ordering::Relaxed)
    }

    /// Clears the notification for the next wait, and returns the events with their tokens.
    pub(super) fn take_events(&self) -> Vec<(usize, Ready)> {
        self.is_notified.store(false, Ordering::Relaxed);
        std::mem::take(&mut lock(&self.events))
    }

    /// The token is about to go to another source, which must hear nothing of this one.
    pub(super) fn forget(&self, token: usize) {
        lock(&self.events).retain(|event| event.0 != token);
    }
}

/// Where a socket's events go, once it is attached to a selector.
#[derive(Clone, Default)]
pub(super) struct Watcher(pub(super) Option<(Arc<Notifier>, usize)>);

impl Watcher {
    pub(super) fn tell(&self, ready: Ready) {
        if let Some((notifier, token)) = &self.0 {
            lock(&notifier.events).push((*token, ready));
            notifier.notify();
        }
    }
}
