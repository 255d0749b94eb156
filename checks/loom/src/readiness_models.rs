//! Tasks on other threads against the loop's events. A model returns whether its promise was kept.

use std::sync::Arc;
use std::task::{Wake, Waker};

use loom::sync::atomic::{AtomicBool, Ordering};

use super::readiness::{Readiness, Ready};
use crate::race::{First, race};

/// A read finds nothing and clears the flag while input arrives. Unread input must stay flagged.
pub fn clearing_keeps_a_newer_event(first: First) -> bool {
    let socket = Arc::new(Socket {
        readiness: Readiness::new(Ready::READ),
        has_input: AtomicBool::new(false),
    });
    let (was_read, ()) = race(
        first,
        &socket,
        |socket| socket.read(),
        |socket| socket.receive(),
    );
    was_read || socket.readiness.snapshot().has(Ready::READ)
}

/// Two readers begin to wait while input arrives.
pub fn waiters_hear_of_an_event(first: First) -> bool {
    waiters_hear_of(Ready::READ, first)
}

/// Two readers begin to wait while their loop stops.
pub fn waiters_hear_of_a_stop(first: First) -> bool {
    waiters_hear_of(Ready::STOPPED, first)
}

fn waiters_hear_of(event: Ready, first: First) -> bool {
    let wait = |readiness: &Arc<Readiness>| {
        let waker = Waker::from(Arc::new(Task));
        readiness
            .poll(Ready::READ, &waker, None)
            .is_pending()
            .then_some(waker)
    };
    let (woken, (one, other)) = race(
        first,
        &Arc::new(Readiness::new(Ready::NONE)),
        move |readiness| {
            let mut woken = Vec::new();
            readiness.set(event, &mut woken);
            woken
        },
        move |readiness| race(first, readiness, wait, wait),
    );
    let is_woken = |waiter: Waker| woken.iter().any(|waker| waker.data() == waiter.data());
    one.into_iter().chain(other).all(is_woken)
}

struct Socket {
    readiness: Readiness,
    /// Relaxed, so that any ordering has to come from the code under test.
    has_input: AtomicBool,
}

impl Socket {
    fn receive(&self) {
        self.has_input.store(true, Ordering::Relaxed);
        self.readiness.set(Ready::READ, &mut Vec::new());
    }

    fn read(&self) -> bool {
        let seen = self.readiness.snapshot();
        let found = self.has_input.load(Ordering::Relaxed);
        if !found {
            self.readiness.clear(Ready::READ, seen);
        }
        found
    }
}

/// Each is an allocation of its own, which tells the wakers apart.
struct Task;

impl Wake for Task {
    fn wake(self: Arc<Self>) {
        drop(self);
    }
}
