//! Senders against a loop that sleeps or stops. A model returns whether its promise was kept.

use std::iter;
use std::sync::Arc;

use loom::sync::atomic::{AtomicBool, Ordering};

use super::inbox::{Inbox, Pushed};
use crate::race::{First, race};

/// A sender pushes twice while the loop drains, sleeps and is woken, as often as it takes.
pub fn no_message_is_left_with_a_sleeping_loop(first: First) -> bool {
    let event_loop = Arc::new(Loop {
        inbox: Inbox::new(),
        bell: AtomicBool::new(false),
    });
    let (mut received, ()) = race(
        first,
        &event_loop,
        |event_loop| event_loop.run_until_blocked(),
        |event_loop| (0..2).for_each(|message| event_loop.send(message)),
    );
    if event_loop.is_woken() {
        received.extend(event_loop.run_until_blocked());
    }
    received == [0, 1]
}

/// Two senders push while the loop falls asleep. If it does, exactly one pays to wake it.
pub fn one_of_two_senders_wakes_the_loop(first: First) -> bool {
    let send = |inbox: &Arc<Inbox<()>>| u8::from(inbox.push(()) == Ok(Pushed::MustWake));
    let (asleep, (one, other)) = race(
        first,
        &Arc::new(Inbox::new()),
        |inbox| inbox.fall_asleep(),
        move |inbox| race(first, inbox, send, send),
    );
    if asleep {
        one + other == 1
    } else {
        one + other <= 1
    }
}

/// A sender pushes twice while the loop closes. Each message comes out once, on one side or the other.
pub fn each_message_is_refused_or_drained(first: First) -> bool {
    let (drained, refused) = race(
        first,
        &Arc::new(Inbox::new()),
        |inbox| Vec::from_iter(inbox.close()),
        |inbox| Vec::from_iter((0..2).filter_map(|message| inbox.push(message).err())),
    );
    [drained, refused].concat() == [0, 1]
}

struct Loop {
    inbox: Inbox<u8>,
    /// The selector's waker: it stays rung until the loop next blocks.
    bell: AtomicBool,
}

impl Loop {
    fn send(&self, message: u8) {
        if self.inbox.push(message) == Ok(Pushed::MustWake) {
            self.bell.swap(true, Ordering::Release);
        }
    }

    fn run_until_blocked(&self) -> Vec<u8> {
        let mut received = Vec::new();
        loop {
            received.extend(iter::from_fn(|| self.inbox.pop()));
            if self.inbox.fall_asleep() && !self.is_woken() {
                return received;
            }
        }
    }

    fn is_woken(&self) -> bool {
        let rung = self.bell.swap(false, Ordering::Acquire);
        if rung {
            self.inbox.mark_awake();
        }
        rung
    }
}
