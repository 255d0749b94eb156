//! The bounded queues between a channel's handles, on any thread, and its pipeline.
//!
//! A mailbox is bounded in bytes, and has two ways to learn a message's size. If it has a function
//! for that, messages wait here until the write queue has room. If it has none, only the encoder can
//! tell. Then the pipeline encodes them as they come, and the limit applies to the write queue.

use std::any::Any;
use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::Waker;
use std::{io, mem};

use bytes::{Bytes, BytesMut};
use event_listener::Event;

pub(crate) use super::batch::Receipt;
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
const LEAST_GUESS: usize = DEFAULT_LIMIT / 1024;
const KEPT_PLACES: usize = 4;
/// For fewer writes than this, a [`Loan`] costs more than the locks that it saves.
const SMALLEST_LOAN: usize = 16;

/// How to weigh an `M`, if it is one of the usual containers of bytes.
pub(super) fn known_size_of<M: 'static>() -> Option<SizeOf<M>> {
    fn of<T: 'static, M: 'static>(size_of: SizeOf<T>) -> Option<SizeOf<M>> {
        (&size_of as &dyn Any).downcast_ref().copied()
    }

    (of(String::len).or(of(Vec::<u8>::len)))
        .or(of(Bytes::len).or(of(BytesMut::len)))
        .or(of::<Arc<str>, M>(|it| it.len()))
        .or(of::<Arc<[u8]>, M>(|it| it.len()))
        .or(of::<Arc<String>, M>(|it| it.len()))
}

pub(crate) fn send_result(receipt: Receipt, result: io::Result<()>) {
    panic::contain("a waker", || _ = receipt.send(result));
}

pub(crate) struct Mail<M> {
    pub(crate) body: MailBody<M>,
    /// Boxed, since a broadcast has none.
    pub(crate) options: Option<Box<MailOptions>>,
    /// Its place in the order of all the channel's mail.
    number: u64,
    weight: usize,
}

pub(crate) enum MailBody<M> {
    Own(M),
    Broadcast(Arc<Batch<M>>),
    /// The mail only asks for a flush.
    Nothing,
}

#[derive(Default)]
pub(crate) struct MailOptions {
    pub(crate) receipt: Option<Receipt>,
    /// Whether the receipt is for the transport's flush, and not for a place in the write queue.
    pub(crate) until_flushed: bool,
    /// Where a datagram goes.
    pub(crate) peer: Option<Route>,
}

pub(crate) struct MailedEvent {
    pub(crate) value: Box<dyn Any + Send>,
    pub(crate) peer: Option<Route>,
    pub(crate) weight: usize,
}

/// What all of one channel's mailboxes share. There is one for each place in the pipeline from which
/// a handle has been taken.
#[derive(Default)]
pub(crate) struct MailboxGroup {
    /// How many writes have been posted. It is raised under the lock of the mailbox that gets one,
    /// and that lock publishes the write, so `Relaxed` is enough.
    pub(crate) posted: AtomicU64,
    /// Whether broadcasts must come one by one. With several mailboxes, mail in one could not seal a batch in
    /// another. And a batch would overrun a low watermark.
    pub(crate) refuses_bursts: AtomicBool,
    pub(crate) closed: Arc<Latch>,
    /// Set before `closed`, if output was lost.
    pub(crate) failure: OnceLock<io::Error>,
}

pub(crate) struct Mailbox<M> {
    pub(crate) info: ChannelInfo,
    pub(super) group: Arc<MailboxGroup>,
    /// What a message of unknown size counts as. It is only a guess, so `Relaxed` is enough.
    guess: AtomicUsize,
    /// Those who wait for room, by `SenderKind`. It is made for the first who does.
    waiting: OnceLock<Box<[Event; 3]>>,
    state: Mutex<MailboxState<M>>,
}

struct MailboxState<M> {
    phase: MailboxPhase,
    driver: Option<Waker>,
    writes: VecDeque<Mail<M>>,
    /// The sum of the writes' weights, and of `lent_weight`.
    weight: usize,
    /// The weight of the [`Loan`] that the pipeline has.
    lent_weight: usize,
    limit: usize,
    size_of: Option<SizeOf<M>>,
    /// Whether the newest write is a batch that may have grown since it was weighed.
    has_open_batch: bool,
    /// How many writes there are, up to the last one whose writer does not wait for it.
    unawaited: usize,
    /// Whether the write queue has reached the limit, where that applies to it.
    is_queue_full: bool,
    peer_is_slow: bool,
    requests: Option<Box<Requests>>,
}

/// The pipeline's end of a mailbox.
pub(crate) struct MailboxReceiver<M> {
    pub(crate) shared: Arc<Mailbox<M>>,
    loan: RefCell<Option<Box<Loan<M>>>>,
}

/// The oldest writes, which the pipeline takes with no lock, so that it does not contend with a busy
/// writer for each. They all count towards the limit until the rest is put back, which is never empty.
struct Loan<M> {
    writes: VecDeque<Mail<M>>,
    taken: usize,
    taken_weight: usize,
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
struct Requests {
    close: Option<CloseRequest>,
    pause: Option<PauseRequest>,
    events: VecDeque<MailedEvent>,
    events_weight: usize,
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

/// The state of a write queue that is over its high watermark.
#[derive(Clone, Copy)]
pub(crate) struct Backlog {
    pub(crate) weight: usize,
    /// Whether the transport takes no more, as opposed to the loop not having got round to it.
    pub(crate) is_blocked: bool,
    pub(crate) holds_back_mail: bool,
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

/// Room for one item. The mailbox is locked meanwhile.
pub(super) struct Room<'a, M> {
    mailbox: &'a Mailbox<M>,
    state: MutexGuard<'a, MailboxState<M>>,
}

impl<M> Room<'_, M> {
    pub(super) fn has_started(&self) -> bool {
        self.state.phase > MailboxPhase::New
    }

    #[inline]
    pub(super) fn post(mut self, body: MailBody<M>, options: Option<Box<MailOptions>>) {
        self.mailbox.push(&mut self.state, body, options);
        wake_driver(self.state);
    }

    /// Posts a batch, whose first message has `size` by a measure. Returns the driver's waker for the caller
    /// to wake, and how much more the batch could weigh by that measure.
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
        self.mailbox.push_weighing(state, body, options, weight);
        // Relaxed: the pipeline sets it before it takes this lock to seal.
        state.has_open_batch =
            common.is_some() && !self.mailbox.group.refuses_bursts.load(Ordering::Relaxed);
        let room = if state.has_open_batch {
            state.limit.saturating_sub(state.weight)
        } else {
            0
        };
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

#[inline(always)]
fn wake_driver<M>(mut state: MutexGuard<'_, MailboxState<M>>) {
    let driver = state.driver.take();
    drop(state);
    driver.into_iter().for_each(panic::wake);
}

impl<M> MailboxState<M> {
    /// Has the newest write stop growing, and weighs it.
    #[inline]
    fn seal(&mut self) {
        if mem::take(&mut self.has_open_batch)
            && let Some(Mail {
                body: MailBody::Broadcast(batch),
                weight,
                ..
            }) = self.writes.back_mut()
        {
            let added = batch.seal();
            (*weight, self.weight) = (*weight + added, self.weight.saturating_add(added));
        }
    }

    fn lend(&mut self) -> Box<Loan<M>> {
        self.seal();
        self.lent_weight = self.weight;
        Box::new(Loan {
            writes: mem::take(&mut self.writes),
            taken: 0,
            taken_weight: 0,
        })
    }

    /// Returns how many writes have been taken from the loan.
    fn put_back(&mut self, mut loan: Loan<M>) -> usize {
        (self.weight, self.lent_weight) = (self.weight.saturating_sub(loan.taken_weight), 0);
        // The shorter queue is moved into the longer, so the lock is held briefly.
        if loan.writes.len() > self.writes.len() {
            loan.writes.append(&mut self.writes);
            self.writes = loan.writes;
        } else {
            loan.writes
                .into_iter()
                .rev()
                .for_each(|mail| self.writes.push_front(mail));
        }
        loan.taken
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
        (!is_full)
            .then_some(())
            .ok_or(NoRoom::Full { peer_is_slow })
    }
}

impl<M> Loan<M> {
    #[inline]
    fn take(&mut self) -> Option<Mail<M>> {
        let mail = self.writes.pop_front()?;
        self.taken += 1;
        self.taken_weight = self.taken_weight.saturating_add(mail.weight);
        Some(mail)
    }
}

/// The handles' side.
impl<M> Mailbox<M> {
    pub(super) fn room_for(&self, sender: SenderKind) -> Result<Room<'_, M>, NoRoom> {
        let (mailbox, mut state) = (self, lock(&self.state));
        state.seal();
        state.check_room(sender).map(|()| Room { mailbox, state })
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

    #[inline(always)]
    fn push(
        &self,
        state: &mut MailboxState<M>,
        body: MailBody<M>,
        options: Option<Box<MailOptions>>,
    ) {
        let weight = self.weigh(state, &body);
        self.push_weighing(state, body, options, weight);
    }

    #[inline(always)]
    fn push_weighing(
        &self,
        state: &mut MailboxState<M>,
        body: MailBody<M>,
        options: Option<Box<MailOptions>>,
        weight: usize,
    ) {
        if options.as_ref().is_none_or(|it| it.receipt.is_none()) {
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
    #[inline(always)]
    fn weigh(&self, state: &MailboxState<M>, body: &MailBody<M>) -> usize {
        state.weight_of(match (body, state.size_of) {
            (MailBody::Nothing, _) => 0,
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
        let was_open =
            mem::replace(&mut state.phase, MailboxPhase::RefusesAll) < MailboxPhase::RefusesAll;
        if let Some((message, options)) = last.take_if(|_| was_open) {
            self.push(&mut state, MailBody::Own(message), Some(options));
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
        (state.weight, state.is_queue_full) = (state.lent_weight, false);
        for index in 0..state.writes.len() {
            let body = &state.writes[index].body;
            let added = if let MailBody::Broadcast(batch) = body {
                batch.seal()
            } else {
                0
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

    fn wake(&self, sender: SenderKind, count: usize) {
        if let Some(waiting) = self.waiting.get() {
            panic::contain("a waker", || {
                _ = waiting[sender as usize].notify_additional(count)
            });
        }
    }

    fn wake_everyone(&self) {
        for sender in [SenderKind::Writer, SenderKind::Broadcast, SenderKind::Event] {
            self.wake(sender, usize::MAX);
        }
    }
}

/// The pipeline's side.
impl<M: 'static> Mailbox<M> {
    pub(crate) fn new(
        info: ChannelInfo,
        group: Arc<MailboxGroup>,
        size_of: Option<SizeOf<M>>,
    ) -> Self {
        let state = MailboxState {
            phase: MailboxPhase::New,
            driver: None,
            writes: VecDeque::new(),
            weight: 0,
            lent_weight: 0,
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

    pub(crate) fn limit(&self) -> usize {
        lock(&self.state).limit
    }

    /// Takes the oldest write, and wakes writers for its room and for that of those `also_gone`.
    #[inline(always)]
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

    #[inline(always)]
    fn unlock_with_room_for(&self, state: MutexGuard<'_, MailboxState<M>>, writes: usize) {
        // Writers are let in only at half full, so that each finds room for many messages.
        let has_room = state.weight <= state.limit / 2 && !state.is_queue_full;
        drop(state);
        if has_room && writes > 0 && self.waiting.get().is_some() {
            self.wake_next_writers(writes);
        }
    }

    /// One is woken for each write that is taken out, so waking costs no more than their number.
    fn wake_next_writers(&self, count: usize) {
        self.wake(SenderKind::Writer, count);
        self.wake(SenderKind::Broadcast, count);
    }

    pub(crate) fn take_event(&self) -> Option<MailedEvent> {
        let mut state = lock(&self.state);
        let requests = state.requests.as_mut()?;
        let event = requests.events.pop_front()?;
        requests.events_weight -= event.weight;
        if requests.events.is_empty() {
            requests.events = VecDeque::new();
        }
        drop(state);
        self.wake(SenderKind::Event, 1);
        Some(event)
    }

    pub(crate) fn set_backlog(&self, backlog: Option<Backlog>) {
        let mut state = lock(&self.state);
        let is_weighed = state.size_of.is_some();
        let is_queue_full = !is_weighed && backlog.is_some_and(|it| it.weight >= state.limit);
        let is_slow = backlog
            .is_some_and(|it| it.is_blocked && (is_weighed || is_queue_full || it.holds_back_mail));
        let was_queue_full = mem::replace(&mut state.is_queue_full, is_queue_full);
        let was_slow = mem::replace(&mut state.peer_is_slow, is_slow);
        drop(state);
        if is_slow && !was_slow {
            self.wake(SenderKind::Broadcast, usize::MAX);
        }
        if was_queue_full && !is_queue_full {
            self.wake_next_writers(1);
        }
    }

    pub(crate) fn advance_to(&self, phase: MailboxPhase) {
        let mut state = lock(&self.state);
        state.phase = state.phase.max(phase);
        state.seal();
        drop(state);
        self.wake_everyone();
    }
}

impl<M: 'static> MailboxReceiver<M> {
    pub(crate) fn new(shared: Arc<Mailbox<M>>) -> Self {
        let loan = RefCell::new(None);
        Self { shared, loan }
    }

    /// Locks the mailbox, and puts what is left of the loan back. Also returns how many of its writes have gone.
    #[inline(always)]
    fn lock_whole(&self) -> (MutexGuard<'_, MailboxState<M>>, usize) {
        let mut state = lock(&self.shared.state);
        let gone = self.loan.take().map_or(0, |loan| state.put_back(*loan));
        (state, gone)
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
                return self
                    .shared
                    .pop(state, gone)
                    .map_or(Found::Nothing, Found::Write);
            }
            None => Found::Nothing,
        };
        self.shared.unlock_with_room_for(state, gone);
        found
    }

    pub(crate) fn oldest(&self) -> Option<u64> {
        let number = |writes: &VecDeque<Mail<M>>| writes.front().map(|mail| mail.number);
        match &*self.loan.borrow() {
            Some(loan) => number(&loan.writes),
            None => number(&lock(&self.shared.state).writes),
        }
    }

    /// Takes the oldest write. If the write queue has a `backlog` of that weight, it does so only
    /// where the encoder is the one way to weigh what piles up.
    #[inline]
    pub(crate) fn take(&self, backlog: Option<usize>) -> Option<Mail<M>> {
        if let (None, Some(loan)) = (backlog, &mut *self.loan.borrow_mut())
            && loan.writes.len() > 1
        {
            return loan.take();
        }
        let (mut state, gone) = self.lock_whole();
        let needs_encoder = state.size_of.is_none() && state.unawaited > 0;
        if backlog.is_some_and(|weight| !needs_encoder || weight >= state.limit) {
            self.shared.unlock_with_room_for(state, gone);
            return None;
        }
        // Room that has just been made goes to the writers first.
        if gone == 0 && state.size_of.is_some() && state.writes.len() >= SMALLEST_LOAN {
            return self.loan.borrow_mut().insert(state.lend()).take();
        }
        self.shared.pop(state, gone)
    }

    /// A message has encoded to `weight`, so the next ones may be as large.
    pub(crate) fn note_encoded(&self, weight: usize) {
        // A mailbox that lends needs no guess, whose cache line its writers are using.
        if self.loan.borrow().is_none() {
            let guess = &self.shared.guess;
            let fading = guess.load(Ordering::Relaxed) / 2;
            guess.store(weight.max(fading).max(LEAST_GUESS), Ordering::Relaxed);
        }
    }

    /// Drops all that waits. A handle that lives on must not keep the driver's waker either.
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
}
