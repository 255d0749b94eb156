//! The queue through which other threads reach a loop, and the handshake that lets it sleep.
//!
//! A sender pushes, then looks whether the loop sleeps. The loop says that it sleeps, then looks
//! whether anything was pushed. Each side has a `SeqCst` fence between its two steps, so at least
//! one of them sees the other: a message is never left with a sleeping loop, and a busy loop costs
//! its senders no system call.

use concurrent_queue::ConcurrentQueue;

use crate::sync::{AtomicBool, Ordering, fence};

pub(crate) struct Inbox<T> {
    queue: ConcurrentQueue<T>,
    asleep: AtomicBool,
}

/// What a sender owes the loop after a push.
#[must_use]
#[derive(Debug, PartialEq)]
pub(crate) enum Pushed {
    /// The loop will find the message by itself.
    Noticed,
    /// The loop sleeps, and this sender is the one to wake it.
    MustWake,
}

impl<T> Inbox<T> {
    pub(crate) fn new() -> Self {
        Self {
            queue: ConcurrentQueue::unbounded(),
            asleep: AtomicBool::new(false),
        }
    }

    /// Queues a message, or gives it back if the inbox is closed.
    #[inline]
    pub(crate) fn push(&self, message: T) -> Result<Pushed, T> {
        self.queue
            .push(message)
            .map_err(|closed| closed.into_inner())?;
        fence(Ordering::SeqCst); // Pairs with the fence in `fall_asleep`.
        let first_to_notice =
            self.asleep.load(Ordering::Relaxed) && self.asleep.swap(false, Ordering::Relaxed);
        Ok(if first_to_notice {
            Pushed::MustWake
        } else {
            Pushed::Noticed
        })
    }

    #[inline]
    pub(crate) fn pop(&self) -> Option<T> {
        self.queue.pop().ok()
    }

    /// Announces that the loop is about to block. Returns `false` if it must not.
    pub(crate) fn fall_asleep(&self) -> bool {
        self.asleep.store(true, Ordering::Relaxed);
        fence(Ordering::SeqCst); // Pairs with the fence in `push`.
        let may_sleep = self.queue.is_empty();
        if !may_sleep {
            self.mark_awake();
        }
        may_sleep
    }

    /// A sender that misses this store only makes a needless system call.
    pub(crate) fn mark_awake(&self) {
        self.asleep.store(false, Ordering::Relaxed);
    }

    /// Refuses all later messages, and yields every one that was accepted.
    pub(crate) fn close(&self) -> impl Iterator<Item = T> {
        self.queue.close();
        self.queue.try_iter()
    }

    pub(crate) fn is_asleep(&self) -> bool {
        self.asleep.load(Ordering::Relaxed)
    }

    pub(crate) fn len(&self) -> usize {
        self.queue.len()
    }
}
