//! The bounded queues between a channel's handles, on any thread, and its pipeline.
//!
//! A mailbox is bounded in bytes, and has two ways to learn a message's size. If it has a function
//! for that, messages wait here until the write queue has room. If it has none, only the encoder can
//! tell. Then the pipeline encodes them as they come, and the limit applies to the write queue.
//!
//! This file has the mailbox and what handles do with it. [`receiver`](super::receiver) is the pipeline's end.

use std::any::Any;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::{io, mem};

use bytes::{Bytes, BytesMut};
use event_listener::Event;

pub(crate) use super::batch::WritePromise;
use super::batch::{Batch, SizeOf};
use super::errors::{closed_error, repeat};
use crate::event_loop::Latch;
use crate::net::ChannelInfo;
use crate::panic;
use crate::sync::lock;
use crate::sys::Serial;
use crate::sys::udp::Route;

/// The default limit for messages, and the limit for events.
pub(crate) const DEFAULT_LIMIT: usize = 4 << 20;
/// The least that an event, or a message of unknown size, counts as. So 1,024 fit by default.
pub(super) const LEAST_GUESS: usize = DEFAULT_LIMIT / 1024;

/// How to weigh an `M`, if it is one of the usual containers of bytes.
fn known_size_of<M: 'static>() -> Option<SizeOf<M>> {
    fn of<T: 'static, M: 'static>(size_of: SizeOf<T>) -> Option<SizeOf<M>> {
        (&size_of as &dyn Any).downcast_ref().copied()
    }

    (of(String::len).or(of(Vec::<u8>::len)))
        .or(of(Bytes::len).or(of(BytesMut::len)))
        .or(of::<Arc<str>, M>(|it| it.len()))
        .or(of::<Arc<[u8]>, M>(|it| it.len()))
        .or(of::<Arc<String>, M>(|it| it.len()))
}

pub(crate) fn send_result(promise: WritePromise, result: io::Result<()>) {
    panic::contain("a waker", || _ = promise.send(result));
}

/// One write from a handle or a set.
pub(crate) struct Mail<M> {
    pub(crate) body: MailBody<M>,
    /// Boxed, so that a broadcast, which has none, takes little room in each member's mailbox.
    pub(crate) options: Option<Box<MailOptions>>,
    /// Its place in the order of all the channel's mail.
    pub(super) number: u64,
    /// What it counts as towards the mailbox's limit.
    pub(super) weight: usize,
}

pub(crate) enum MailBody<M> {
    Own(M),
    Broadcast(Arc<Batch<M>>),
    /// There is no message. The writer only waits for earlier ones to go out.
    Flush,
}

#[derive(Default)]
pub(crate) struct MailOptions {
    pub(crate) promise: Option<WritePromise>,
    /// Whether the promise is for the transport's flush, and not for a place in the write queue.
    pub(crate) until_flushed: bool,
    /// Where a datagram goes.
    pub(crate) peer: Option<Route>,
}

pub(crate) struct MailedEvent {
    pub(crate) value: Box<dyn Any + Send>,
    pub(crate) peer: Option<Route>,
    pub(crate) weight: usize,
}

/// What all of one channel's mailboxes share. It has a mailbox for each place in the pipeline from which
/// a handle has been taken.
#[derive(Default)]
pub(crate) struct MailboxGroup {
    /// How many writes have been posted. It is raised under the lock of the mailbox that gets one,
    /// and that lock publishes the write, so `Relaxed` is enough.
    pub(crate) posted: AtomicU64,
    /// Whether each broadcast must be a batch of its own. That is so with several mailboxes, since mail in one
    /// could not seal a batch in another, and with a lowered watermark, which a batch would overrun.
    pub(crate) refuses_batching: AtomicBool,
    pub(crate) closed: Arc<Latch>,
    /// Set before `closed`, if output was lost.
    pub(crate) failure: OnceLock<io::Error>,
}

pub(crate) struct Mailbox<M> {
    pub(crate) info: ChannelInfo,
    pub(super) group: Arc<MailboxGroup>,
    /// What a message of unknown size counts as. It is only a guess, so `Relaxed` is enough.
    pub(super) guess: AtomicUsize,
    /// Those who wait for room, by `SenderKind`. It is made for the first who does.
    pub(super) waiting: OnceLock<Box<[Event; 3]>>,
    pub(super) state: Mutex<MailboxState<M>>,
}

pub(super) struct MailboxState<M> {
    pub(super) phase: MailboxPhase,
    pub(super) driver: Option<Waker>,
    pub(super) writes: VecDeque<Mail<M>>,
    /// The sum of the writes' weights, and of `prefetched_weight`.
    pub(super) weight: usize,
    /// The weight of the writes that the pipeline has prefetched.
    pub(super) prefetched_weight: usize,
    pub(super) limit: usize,
    pub(super) size_of: Option<SizeOf<M>>,
    /// Whether the newest write is a batch that may have grown since it was weighed.
    has_open_batch: bool,
    /// How many writes there are, up to the last one whose writer does not wait for it.
    pub(super) unawaited: usize,
    /// Whether the write queue has reached the limit, where that applies to it.
    pub(super) is_queue_full: bool,
    /// Whether the mailbox fills because the peer takes no more, and not because the loop is behind.
    pub(super) peer_is_slow: bool,
    pub(super) requests: Option<Box<Requests>>,
}

/// Phases only advance, in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum MailboxPhase {
    /// The pipeline is not being run yet, so nothing is taken out.
    New,
    Running,
    RefusesEvents,
    RefusesAll,
}

/// All that handles ask for besides writes.
#[derive(Default)]
pub(super) struct Requests {
    pub(super) close: Option<CloseRequest>,
    pub(super) pause: Option<PauseRequest>,
    pub(super) events: VecDeque<MailedEvent>,
    pub(super) events_weight: usize,
}

/// A later one in this order overrides an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum CloseRequest {
    Close,
    Abort,
    SlowMember,
}

/// A pause or a resume. Those from handles arrive late, so each has its number in the order of all.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PauseRequest {
    number: u64,
    pub(crate) pauses: bool,
}

impl PauseRequest {
    pub(crate) fn now(pauses: bool) -> Self {
        static REQUESTS: Serial = Serial::new();
        let number = REQUESTS.next() + 1; // The default, 0, stands for no request.
        Self { number, pauses }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum SenderKind {
    Writer,
    /// A writer that gives up on a slow peer.
    Broadcast,
    Event,
}

pub(super) enum NoRoom {
    Closed,
    Full { peer_is_slow: bool },
}

/// The right to post one write or event. It holds the mailbox's lock.
pub(super) struct MailboxPermit<'a, M> {
    mailbox: &'a Mailbox<M>,
    state: MutexGuard<'a, MailboxState<M>>,
}

impl<M> MailboxPermit<'_, M> {
    pub(super) fn has_started(&self) -> bool {
        self.state.phase > MailboxPhase::New
    }

    #[inline]
    pub(super) fn post(mut self, body: MailBody<M>, options: Option<Box<MailOptions>>) {
        let weight = self.mailbox.weigh(&self.state, &body);
        self.mailbox.push(&mut self.state, body, options, weight);
        wake_driver(self.state);
    }

    /// Posts a batch. Returns the driver's waker, for the caller to wake, and how much more weight the batch may gain.
    ///
    /// `size` is that of the batch's first message, with the function that measured it. The first member sets it, and
    /// members with the same function reuse it. The batch can grow only if all of them have that function.
    #[inline]
    pub(super) fn post_batch(
        mut self,
        batch: &Arc<Batch<M>>,
        size: &mut Option<(usize, SizeOf<M>)>,
        options: Option<Box<MailOptions>>,
    ) -> (Option<Waker>, usize) {
        let (state, body) = (&mut *self.state, MailBody::Broadcast(batch.clone()));
        let common = state.size_of.and_then(|own| {
            let (size, measure) = *size.get_or_insert_with(|| (batch.size_of_first(own), own));
            std::ptr::fn_addr_eq(own, measure).then_some(size)
        });
        let weight = match common {
            Some(size) => state.weight_of(size),
            None => self.mailbox.weigh(state, &body),
        };
        self.mailbox.push(state, body, options, weight);
        // Relaxed: the pipeline sets it before it takes this lock to seal.
        state.has_open_batch =
            common.is_some() && !self.mailbox.group.refuses_batching.load(Ordering::Relaxed);
        let room = state.limit.saturating_sub(state.weight);
        let room = if state.has_open_batch { room } else { 0 };
        (state.driver.take(), room)
    }

    pub(super) fn post_event<E: Any + Send>(mut self, event: E, peer: Option<Route>) {
        let held = known_size_of().map_or(0, |size_of| size_of(&event));
        let (value, weight) = (Box::new(event), LEAST_GUESS.max(size_of::<E>() + held));
        let requests = self.state.requests.get_or_insert_default();
        requests.events_weight += weight;
        (requests.events).push_back(MailedEvent {
            value,
            peer,
            weight,
        });
        wake_driver(self.state);
    }
}

#[inline]
fn wake_driver<M>(mut state: MutexGuard<'_, MailboxState<M>>) {
    let driver = state.driver.take();
    drop(state);
    driver.into_iter().for_each(panic::wake);
}

impl<M> MailboxState<M> {
    /// If the newest write is an open batch, this stops it from growing, and adds what it has gained to the weights.
    #[inline]
    pub(super) fn seal(&mut self) {
        if mem::take(&mut self.has_open_batch)
            && let Some(newest) = self.writes.back_mut()
            && let MailBody::Broadcast(batch) = &newest.body
        {
            let added = batch.seal();
            newest.weight += added;
            self.weight = self.weight.saturating_add(added);
        }
    }

    /// A message's place in the queue counts too, so that empty ones are bounded.
    #[inline]
    fn weight_of(&self, size: usize) -> usize {
        size.min(self.limit).saturating_add(size_of::<Mail<M>>())
    }

    fn check_room(&self, sender: SenderKind) -> Result<(), NoRoom> {
        let is_full = match sender {
            _ if self.phase == MailboxPhase::RefusesAll => return Err(NoRoom::Closed),
            SenderKind::Event if self.phase == MailboxPhase::RefusesEvents => {
                return Err(NoRoom::Closed);
            }
            SenderKind::Event => {
                (self.requests.as_ref()).is_some_and(|it| it.events_weight >= DEFAULT_LIMIT)
            }
            _ => self.weight >= self.limit || self.is_queue_full,
        };
        // Nothing tells when a pipeline that is not being run will take its mail.
        let peer_is_slow = self.peer_is_slow || self.phase == MailboxPhase::New;
        match is_full {
            true => Err(NoRoom::Full { peer_is_slow }),
            false => Ok(()),
        }
    }
}

impl<M> Mailbox<M> {
    pub(crate) fn new(
        info: ChannelInfo,
        group: Arc<MailboxGroup>,
        size_of: Option<SizeOf<M>>,
    ) -> Self
    where
        M: 'static,
    {
        let state = MailboxState {
            phase: MailboxPhase::New,
            driver: None,
            writes: VecDeque::new(),
            weight: 0,
            prefetched_weight: 0,
            limit: DEFAULT_LIMIT,
            size_of: size_of.or_else(known_size_of),
            has_open_batch: false,
            unawaited: 0,
            is_queue_full: false,
            peer_is_slow: false,
            requests: None,
        };
        Self {
            info,
            group,
            guess: AtomicUsize::new(LEAST_GUESS),
            waiting: OnceLock::new(),
            state: Mutex::new(state),
        }
    }

    pub(super) fn try_reserve(&self, sender: SenderKind) -> Result<MailboxPermit<'_, M>, NoRoom> {
        let (mailbox, mut state) = (self, lock(&self.state));
        state.seal();
        state.check_room(sender)?;
        Ok(MailboxPermit { mailbox, state })
    }

    /// Resolves when it is worth asking for room again.
    pub(super) async fn wait_for_room(&self, sender: SenderKind) {
        let change = {
            // Listening under the lock means that no change is missed.
            let state = lock(&self.state);
            match state.check_room(sender) {
                Ok(()) | Err(NoRoom::Closed) => return,
                Err(NoRoom::Full { peer_is_slow: true }) if sender == SenderKind::Broadcast => {
                    return;
                }
                Err(NoRoom::Full { .. }) => {
                    self.waiting.get_or_init(Box::default)[sender as usize].listen()
                }
            }
        };
        change.await;
    }

    #[inline]
    fn push(
        &self,
        state: &mut MailboxState<M>,
        body: MailBody<M>,
        options: Option<Box<MailOptions>>,
        weight: usize,
    ) {
        if options.as_ref().is_none_or(|it| it.promise.is_none()) {
            state.unawaited = state.writes.len() + 1;
        }
        state.weight = state.weight.saturating_add(weight);
        state.writes.push_back(Mail {
            body,
            options,
            number: self.group.posted.fetch_add(1, Ordering::Relaxed),
            weight,
        });
    }

    /// Of a batch, this weighs only the first message.
    #[inline]
    fn weigh(&self, state: &MailboxState<M>, body: &MailBody<M>) -> usize {
        state.weight_of(match (body, state.size_of) {
            (MailBody::Flush, _) => 0,
            (_, None) => return self.guess.load(Ordering::Relaxed),
            (MailBody::Own(message), Some(size_of)) => size_of(message),
            (MailBody::Broadcast(batch), Some(size_of)) => batch.size_of_first(size_of),
        })
    }

    /// Refuses all mail after `last`, which gets in however full the mailbox is. Gives `last` back
    /// if it comes too late, for the caller to drop outside the lock.
    pub(super) fn request_close(
        &self,
        request: CloseRequest,
        mut last: Option<(M, Box<MailOptions>)>,
    ) -> Option<(M, Box<MailOptions>)> {
        let mut state = lock(&self.state);
        state.seal();
        let was_open = state.phase < MailboxPhase::RefusesAll;
        state.phase = MailboxPhase::RefusesAll;
        if let Some((message, options)) = last.take_if(|_| was_open) {
            let body = MailBody::Own(message);
            let weight = self.weigh(&state, &body);
            self.push(&mut state, body, Some(options), weight);
        }
        let close = &mut state.requests.get_or_insert_default().close;
        *close = Some(request).max(*close);
        wake_driver(state);
        self.wake_everyone();
        last
    }

    pub(super) fn request_pause(&self, pauses: bool) {
        let mut state = lock(&self.state);
        state.requests.get_or_insert_default().pause = Some(PauseRequest::now(pauses));
        wake_driver(state);
    }

    pub(super) fn set_limit(&self, limit: usize, size_of: SizeOf<M>) {
        let mut state = lock(&self.state);
        (state.limit, state.size_of, state.has_open_batch) = (limit, Some(size_of), false);
        (state.weight, state.is_queue_full) = (state.prefetched_weight, false);
        for index in 0..state.writes.len() {
            let body = &state.writes[index].body;
            let added = match body {
                MailBody::Broadcast(batch) => batch.seal(),
                _ => 0,
            };
            let weight = self.weigh(&state, body).saturating_add(added);
            state.writes[index].weight = weight;
            state.weight = state.weight.saturating_add(weight);
        }
        // The driver judges anew whether the peer is slow.
        wake_driver(state);
        self.wake_everyone();
    }

    pub(super) fn closed_error(&self) -> io::Error {
        match self.group.failure.get() {
            Some(failure) => repeat(failure, self.info.id()),
            None => closed_error(&self.info),
        }
    }

    pub(super) fn wake(&self, sender: SenderKind, count: usize) {
        if let Some(waiting) = self.waiting.get() {
            let event = &waiting[sender as usize];
            panic::contain("a waker", || _ = event.notify_additional(count));
        }
    }

    pub(super) fn wake_everyone(&self) {
        for sender in [SenderKind::Writer, SenderKind::Broadcast, SenderKind::Event] {
            self.wake(sender, usize::MAX);
        }
    }
}
