//! What a simulated thread waits on: a selector's events, or the token of `park`.

use std::sync::Arc;

use crate::sync::{AtomicBool, Mutex, Ordering, lock};
use crate::sys::readiness::Ready;

/// Ringing wakes no real thread. It only lets the waiter be chosen for the baton, which also orders
/// all these accesses.
#[derive(Default)]
pub(crate) struct Bell {
    has_rung: AtomicBool,
    events: Mutex<Vec<(usize, Ready)>>,
}

impl Bell {
    pub(crate) fn ring(&self) {
        self.has_rung.store(true, Ordering::Relaxed);
    }

    pub(super) fn has_rung(&self) -> bool {
        self.has_rung.load(Ordering::Relaxed)
    }

    /// Readies it for the next wait, and returns the events that came with their tokens.
    pub(super) fn answer(&self) -> Vec<(usize, Ready)> {
        self.has_rung.store(false, Ordering::Relaxed);
        std::mem::take(&mut lock(&self.events))
    }

    /// The token is about to go to another source, which must hear nothing of this one.
    pub(super) fn forget(&self, token: usize) {
        lock(&self.events).retain(|event| event.0 != token);
    }
}

/// Where a socket's events go, once it is attached to a selector.
#[derive(Default)]
pub(super) struct Watcher(pub(super) Option<(Arc<Bell>, usize)>);

impl Watcher {
    pub(super) fn tell(&self, ready: Ready) {
        if let Some((bell, token)) = &self.0 {
            lock(&bell.events).push((*token, ready));
            bell.ring();
        }
    }
}
