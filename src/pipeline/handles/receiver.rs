//! The pipeline's end of a mailbox. It takes writes, events and requests out, and wakes the writers that waited for room.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::Ordering;
use std::sync::{Arc, MutexGuard};
use std::task::Waker;

use super::mailbox::{
    CloseRequest, LEAST_GUESS, Mail, Mailbox, MailboxPhase, MailboxState, MailedEvent,
    PauseRequest, SenderKind,
};
use crate::panic;
use crate::sync::lock;

/// How many writes an empty mailbox keeps room for.
const KEPT_PLACES: usize = 4;
/// For fewer writes than this, prefetching costs more than the locks that it saves.
const SMALLEST_PREFETCH: usize = 16;

pub(crate) struct MailboxReceiver<M> {
    pub(crate) shared: Arc<Mailbox<M>>,
    prefetched: RefCell<Option<Box<Prefetched<M>>>>,
}

/// Writes that have been moved out of the mailbox under one lock, so that the pipeline does not contend with a busy
/// writer for each. They all count towards the limit until the rest is put back. At least one is always left.
struct Prefetched<M> {
    writes: VecDeque<Mail<M>>,
    taken: usize,
    taken_weight: usize,
}

/// What the driver finds in a mailbox.
pub(crate) enum Found<M> {
    Nothing,
    Write(Mail<M>),
    Requests {
        close: Option<CloseRequest>,
        pause: Option<PauseRequest>,
        has_events: bool,
    },
}

/// The state of a write queue that is over its high watermark.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    pub(crate) weight: usize,
    /// Whether the transport takes no more, as opposed to the loop not having got round to it.
    pub(crate) is_blocked: bool,
    pub(crate) holds_back_mail: bool,
}

impl<M> MailboxReceiver<M> {
    pub(crate) fn new(shared: Arc<Mailbox<M>>) -> Self {
        let prefetched = RefCell::new(None);
        Self { shared, prefetched }
    }

    /// Takes the requests to close and to pause, and tells whether events wait. If there are none
    /// and it `takes_a_write`, it takes the oldest, which spares a lone write a second lock.
    /// Whatever is posted later wakes `driver`.
    #[inline]
    pub(crate) fn check(&self, driver: &Waker, takes_a_write: bool) -> Found<M> {
        let (mut state, gone) = self.lock_whole();
        match &mut state.driver {
            Some(known) => known.clone_from(driver),
            place => *place = Some(driver.clone()),
        }
        let found = match &mut state.requests {
            Some(it) => Found::Requests {
                close: it.close.take(),
                pause: it.pause.take(),
                has_events: !it.events.is_empty(),
            },
            None if takes_a_write => {
                return self.pop(state, gone).map_or(Found::Nothing, Found::Write);
            }
            None => Found::Nothing,
        };
        self.unlock_with_room_for(state, gone);
        found
    }

    /// The number of the oldest write.
    pub(crate) fn oldest(&self) -> Option<u64> {
        let number = |writes: &VecDeque<Mail<M>>| writes.front().map(|mail| mail.number);
        match &*self.prefetched.borrow() {
            Some(prefetched) => number(&prefetched.writes),
            None => number(&lock(&self.shared.state).writes),
        }
    }

    /// Takes the oldest write. If the write queue has a `backlog` of that weight, it does so only
    /// where the encoder is the one way to weigh what piles up.
    #[inline]
    pub(crate) fn take(&self, backlog: Option<usize>) -> Option<Mail<M>> {
        if let (None, Some(prefetched)) = (backlog, &mut *self.prefetched.borrow_mut())
            && prefetched.writes.len() > 1
        {
            return prefetched.take();
        }
        let (mut state, gone) = self.lock_whole();
        let needs_encoder = state.size_of.is_none() && state.unawaited > 0;
        if backlog.is_some_and(|weight| !needs_encoder || weight >= state.limit) {
            self.unlock_with_room_for(state, gone);
            return None;
        }
        // If room has just been made, `pop` must wake the writers before anything is prefetched again.
        if gone == 0 && state.size_of.is_some() && state.writes.len() >= SMALLEST_PREFETCH {
            state.seal();
            state.prefetched_weight = state.weight;
            let all = Box::new(Prefetched {
                writes: mem::take(&mut state.writes),
                taken: 0,
                taken_weight: 0,
            });
            return self.prefetched.borrow_mut().insert(all).take();
        }
        self.pop(state, gone)
    }

    pub(crate) fn take_event(&self) -> Option<MailedEvent> {
        let mut state = lock(&self.shared.state);
        let requests = state.requests.as_mut()?;
        let event = requests.events.pop_front()?;
        requests.events_weight -= event.weight;
        if requests.events.is_empty() {
            requests.events = VecDeque::new();
        }
        drop(state);
        self.shared.wake(SenderKind::Event, 1);
        Some(event)
    }

    pub(crate) fn limit(&self) -> usize {
        lock(&self.shared.state).limit
    }

    /// A message has encoded to `weight`, so the next ones may be as large.
    pub(crate) fn note_encoded(&self, weight: usize) {
        // Only a mailbox that can weigh its messages prefetches. It needs no guess, and its writers use that cache line.
        if self.prefetched.borrow().is_none() {
            let guess = &self.shared.guess;
            let fading = guess.load(Ordering::Relaxed) / 2;
            guess.store(weight.max(fading).max(LEAST_GUESS), Ordering::Relaxed);
        }
    }

    /// Works out from the write queue's `backlog` whether writers must wait, and whether the peer is slow.
    pub(crate) fn set_backlog(&self, backlog: Option<Backlog>) {
        let mut state = lock(&self.shared.state);
        let is_weighed = state.size_of.is_some();
        let is_queue_full = !is_weighed && backlog.is_some_and(|it| it.weight >= state.limit);
        let is_slow = backlog
            .is_some_and(|it| it.is_blocked && (is_weighed || is_queue_full || it.holds_back_mail));
        let was_queue_full = mem::replace(&mut state.is_queue_full, is_queue_full);
        let was_slow = mem::replace(&mut state.peer_is_slow, is_slow);
        drop(state);
        if is_slow && !was_slow {
            self.shared.wake(SenderKind::Broadcast, usize::MAX);
        }
        if was_queue_full && !is_queue_full {
            self.wake_next_writers(1);
        }
    }

    pub(crate) fn advance_to(&self, phase: MailboxPhase) {
        let mut state = lock(&self.shared.state);
        state.phase = state.phase.max(phase);
        state.seal();
        drop(state);
        self.shared.wake_everyone();
    }

    /// Drops all that waits, and the driver's waker, which a handle that lives on must not keep.
    pub(crate) fn clear(&self) {
        let (mut state, _) = self.lock_whole();
        state.seal();
        let (writes, _driver) = (mem::take(&mut state.writes), state.driver.take());
        let events = state.requests.take().map(|it| it.events);
        drop(state);
        for mail in writes {
            panic::contain("a waker, or the destructor of a message,", || drop(mail));
        }
        for event in events.into_iter().flatten() {
            panic::contain("the destructor of an event", || drop(event));
        }
    }

    /// Locks the mailbox, and puts back the prefetched writes that are left. Also returns how many had been taken.
    #[inline]
    fn lock_whole(&self) -> (MutexGuard<'_, MailboxState<M>>, usize) {
        let mut state = lock(&self.shared.state);
        let gone = (self.prefetched.take()).map_or(0, |it| it.put_back(&mut state));
        (state, gone)
    }

    /// Takes the oldest write, and wakes writers for its room and for that of those `also_gone`.
    #[inline]
    fn pop(&self, mut state: MutexGuard<'_, MailboxState<M>>, also_gone: usize) -> Option<Mail<M>> {
        // Once a batch is out, a write that is posted behind it could no longer seal it.
        if state.writes.len() == 1 {
            state.seal();
        }
        let mail = state.writes.pop_front()?;
        state.weight = state.weight.saturating_sub(mail.weight);
        state.unawaited = state.unawaited.saturating_sub(1);
        if state.writes.is_empty() {
            // This rewinds the ring, so that lone writes all use one cache line.
            state.writes.clear();
            // An idle member of a set keeps room for a few broadcasts, not for its largest burst.
            if state.writes.capacity() > KEPT_PLACES {
                state.writes.shrink_to(KEPT_PLACES);
            }
        }
        self.unlock_with_room_for(state, also_gone + 1);
        Some(mail)
    }

    #[inline]
    fn unlock_with_room_for(&self, state: MutexGuard<'_, MailboxState<M>>, writes: usize) {
        // Writers are let in only at half full, so that each finds room for many messages.
        let has_room = state.weight <= state.limit / 2 && !state.is_queue_full;
        drop(state);
        if has_room && writes > 0 && self.shared.waiting.get().is_some() {
            self.wake_next_writers(writes);
        }
    }

    /// One writer is woken for each write that is taken out, so a crowd of them is never woken for one place.
    fn wake_next_writers(&self, count: usize) {
        self.shared.wake(SenderKind::Writer, count);
        self.shared.wake(SenderKind::Broadcast, count);
    }
}

impl<M> Prefetched<M> {
    #[inline]
    fn take(&mut self) -> Option<Mail<M>> {
        let mail = self.writes.pop_front()?;
        self.taken += 1;
        self.taken_weight = self.taken_weight.saturating_add(mail.weight);
        Some(mail)
    }

    /// Puts the writes that are left ahead of any newer ones. Returns how many had been taken.
    fn put_back(mut self, state: &mut MailboxState<M>) -> usize {
        state.weight = state.weight.saturating_sub(self.taken_weight);
        state.prefetched_weight = 0;
        // The shorter queue is moved into the longer, so the lock is held briefly.
        if self.writes.len() > state.writes.len() {
            self.writes.append(&mut state.writes);
            state.writes = self.writes;
        } else {
            while let Some(mail) = self.writes.pop_back() {
                state.writes.push_front(mail);
            }
        }
        self.taken
    }
}
