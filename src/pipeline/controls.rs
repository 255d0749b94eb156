//! What contexts and handles have asked of a running pipeline, for its driver to act on.

use std::cell::{Cell, RefCell};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use slab::Slab;

use super::deadlines::DeadlineKind;
use super::events::EventQueue;
use super::files::QueuedFiles;
use crate::sys::Serial;

#[derive(Default)]
pub(super) struct Controls {
    pub(super) events: RefCell<EventQueue>,
    pub(super) files: RefCell<QueuedFiles>,
    /// The newest pause or resume that has arrived.
    pause: Cell<PauseRequest>,
    /// Whether a pause has left input that may hold whole frames.
    pub(super) frames_wait: Cell<bool>,
    /// Whether the connection is to end with a reset.
    pub(super) resets: Cell<bool>,
    /// At most one for each kind.
    pub(super) new_periods: RefCell<Vec<NewPeriod>>,
    /// Whom a datagram pipeline writes to now: as a rule, the sender of the message in hand.
    pub(super) peer: Cell<Option<SocketAddr>>,
    /// The peers that clones of contexts stand for.
    pub(super) kept_peers: RefCell<Slab<Option<SocketAddr>>>,
}

/// A pause or a resume. Those from handles arrive late, so each has its number in the order of all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct PauseRequest {
    number: u64,
    pauses: bool,
}

impl PauseRequest {
    pub(super) fn now(pauses: bool) -> Self {
        static REQUESTS: Serial = Serial::new();
        let number = REQUESTS.next() + 1; // The default, 0, stands for no request.
        Self { number, pauses }
    }
}

pub(super) struct NewPeriod {
    pub(super) kind: DeadlineKind,
    pub(super) period: Option<Duration>,
    pub(super) from: Instant,
}

impl Controls {
    pub(super) fn has_due_event(&self) -> bool {
        self.events.borrow().has_due()
    }

    pub(super) fn is_paused(&self) -> bool {
        self.pause.get().pauses
    }

    pub(super) fn note_pause(&self, request: PauseRequest) {
        self.pause.update(|latest| latest.max(request));
    }

    /// An event may hold a context, and so the channel.
    pub(super) fn drop_events(&self) {
        self.events.take().discard();
    }

    pub(super) fn change_period(&self, new: NewPeriod) {
        let mut periods = self.new_periods.borrow_mut();
        periods.retain(|old| old.kind != new.kind);
        periods.push(new);
    }

    /// Runs `write` with another peer, which a panic must not leave in place.
    pub(super) fn writing_to<R>(&self, peer: Option<SocketAddr>, write: impl FnOnce() -> R) -> R {
        struct Restore<'a>(&'a Controls, Option<SocketAddr>);

        impl Drop for Restore<'_> {
            fn drop(&mut self) {
                self.0.peer.set(self.1);
            }
        }

        let _restore = Restore(self, self.peer.replace(peer));
        write()
    }
}
