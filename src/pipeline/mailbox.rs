//! The bounded queues between a channel's handles, on any thread, and its pipeline.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Poll, Waker};
use std::{io, mem};

use super::controls::PauseRequest;
use super::failure::{closed_error, repeat};
use super::mail::{Mail, MailedEvent};
use crate::event_loop::Latch;
use crate::net::ChannelInfo;
use crate::panic;
use crate::sync::lock;

/// The most events, and the most messages unless those are limited in bytes.
pub(super) const CAPACITY: usize = 1024;

pub(super) struct Mailbox<M> {
    pub(super) info: ChannelInfo,
    pub(super) closed: Arc<Latch>,
    /// Set before `closed`, if output was lost.
    pub(super) failure: Arc<OnceLock<io::Error>>,
    state: Mutex<MailboxState<M>>,
}

struct MailboxState<M> {
    writes: VecDeque<Mail<M>>,
    driver: Option<Waker>,
    /// Whether the pipeline is being run, and so takes writes out.
    started: bool,
    /// Takes no more writes or events.
    sealed: bool,
    events_ended: bool,
    peer_is_slow: bool,
    extras: Option<Box<MailboxExtras<M>>>,
}

/// What most mailboxes never need.
struct MailboxExtras<M> {
    requests: Requests,
    events: VecDeque<MailedEvent>,
    byte_limit: Option<ByteLimit<M>>,
    line: WaitingLine,
}

#[derive(Default)]
pub(super) struct Requests {
    pub(super) close: Option<CloseRequest>,
    pub(super) pause: Option<PauseRequest>,
    pub(super) has_events: bool,
}

pub(super) enum CloseRequest {
    Close,
    /// Drops the output, for this reason.
    Disconnect(io::Error),
    Abort,
}

struct ByteLimit<M> {
    limit: usize,
    size_of: fn(&M) -> usize,
    /// One for each write, and their sum.
    sizes: VecDeque<usize>,
    total: usize,
}

impl<M> ByteLimit<M> {
    /// A message's place counts too, so that empty ones are bounded.
    fn add(&mut self, mail: &Mail<M>) {
        let size = mail.payload.size(self.size_of).min(self.limit);
        let size = size.saturating_add(size_of::<(Mail<M>, usize)>());
        self.sizes.push_back(size);
        self.total = self.total.saturating_add(size);
    }
}

/// Who wants a place.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum SenderKind {
    Writer,
    /// A writer that gives up on a slow peer.
    Broadcast,
    EventSender,
}

/// Why there is no place.
pub(super) enum NoPlace {
    Closed,
    Full {
        /// Whether the peer is the cause, rather than a loop that has not got round to it.
        peer_is_slow: bool,
    },
}

/// Posters that found the mailbox full, by their numbers in the order of arrival. One is woken for
/// each item that is taken out, so that waking costs no more than the posters' number.
#[derive(Default)]
struct WaitingLine {
    arrivals: u64,
    by_kind: [BTreeMap<u64, Waker>; 3],
}

impl WaitingLine {
    fn of(&mut self, sender_kind: SenderKind) -> &mut BTreeMap<u64, Waker> {
        &mut self.by_kind[sender_kind as usize]
    }

    /// The first who wants the same kind of place as `sender_kind`.
    fn pop_first(&mut self, sender_kind: SenderKind) -> Option<Waker> {
        let mut first = |sender_kind| *self.of(sender_kind).keys().next().unwrap_or(&u64::MAX);
        let next = match sender_kind {
            SenderKind::EventSender => sender_kind,
            _ if first(SenderKind::Writer) < first(SenderKind::Broadcast) => SenderKind::Writer,
            _ => SenderKind::Broadcast,
        };
        Some(self.of(next).pop_first()?.1)
    }
}

/// A sender_kind's place in the line. If the sender_kind gives up after its wake-up, the next gets that.
struct PlaceInLine<'a, M> {
    mailbox: &'a Mailbox<M>,
    sender_kind: SenderKind,
    number: Option<u64>,
}

impl<M> Drop for PlaceInLine<'_, M> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let mut state = lock(&self.mailbox.state);
        let line = &mut state.extras().line;
        let own = line.of(self.sender_kind).remove(&number);
        let next = own
            .is_none()
            .then(|| line.pop_first(self.sender_kind))
            .flatten();
        drop(state);
        next.into_iter().for_each(panic::wake);
    }
}

impl<M> MailboxState<M> {
    fn extras(&mut self) -> &mut MailboxExtras<M> {
        self.extras.get_or_insert_with(|| {
            Box::new(MailboxExtras {
                requests: Requests::default(),
                events: VecDeque::new(),
                byte_limit: None,
                line: WaitingLine::default(),
            })
        })
    }

    /// How much is in use of the room for writes, and how much room there is.
    fn fill(&self) -> (usize, usize) {
        match self.extras.as_ref().and_then(|it| it.byte_limit.as_ref()) {
            Some(bytes) => (bytes.total, bytes.limit),
            None => (self.writes.len(), CAPACITY),
        }
    }

    fn check_room(&self, sender_kind: SenderKind) -> Result<(), NoPlace> {
        let (used, room) = match sender_kind {
            _ if self.sealed => return Err(NoPlace::Closed),
            SenderKind::EventSender if self.events_ended => return Err(NoPlace::Closed),
            SenderKind::EventSender => {
                let events = self.extras.as_ref().map_or(0, |it| it.events.len());
                (events, CAPACITY)
            }
            SenderKind::Writer | SenderKind::Broadcast => self.fill(),
        };
        let peer_is_slow = self.peer_is_slow;
        match used < room {
            true => Ok(()),
            false => Err(NoPlace::Full { peer_is_slow }),
        }
    }

    fn push(&mut self, mail: Mail<M>) {
        if let Some(bytes) = self.extras.as_mut().and_then(|it| it.byte_limit.as_mut()) {
            bytes.add(&mail);
        }
        self.writes.push_back(mail);
    }

    fn request_close(&mut self, request: CloseRequest) {
        let close = &mut self.extras().requests.close;
        if matches!(close, None | Some(CloseRequest::Close)) {
            *close = Some(request);
        }
    }
}

/// Room for one item. The mailbox is locked meanwhile.
pub(super) struct FreePlace<'a, M>(MutexGuard<'a, MailboxState<M>>);

impl<M> FreePlace<'_, M> {
    /// Whether the pipeline is being run. Until then no receipt would come.
    pub(super) fn has_started(&self) -> bool {
        self.0.started
    }

    pub(super) fn post(mut self, mail: Mail<M>) {
        self.0.push(mail);
        wake_driver(self.0);
    }

    pub(super) fn post_event(mut self, event: MailedEvent) {
        self.0.extras().events.push_back(event);
        wake_driver(self.0);
    }
}

fn wake_driver<M>(mut state: MutexGuard<'_, MailboxState<M>>) {
    let driver = state.driver.take();
    drop(state);
    driver.into_iter().for_each(panic::wake);
}

/// Wakes all of these kinds who wait, and `also`.
fn wake_all<M>(
    mut state: MutexGuard<'_, MailboxState<M>>,
    kinds: &[SenderKind],
    also: Option<Waker>,
) {
    let mut woken = BTreeMap::new();
    if let Some(extras) = &mut state.extras {
        for kind in kinds {
            woken.append(extras.line.of(*kind));
        }
    }
    drop(state);
    woken.into_values().chain(also).for_each(panic::wake);
}

const EVERYONE: &[SenderKind] = &[
    SenderKind::Writer,
    SenderKind::Broadcast,
    SenderKind::EventSender,
];

/// The handles' side.
impl<M> Mailbox<M> {
    pub(super) fn new(info: ChannelInfo) -> Self {
        let state = MailboxState {
            writes: VecDeque::new(),
            driver: None,
            started: false,
            sealed: false,
            events_ended: false,
            peer_is_slow: false,
            extras: None,
        };
        Self {
            info,
            closed: Arc::default(),
            failure: Arc::default(),
            state: Mutex::new(state),
        }
    }

    pub(super) fn place_for(&self, sender_kind: SenderKind) -> Result<FreePlace<'_, M>, NoPlace> {
        let state = lock(&self.state);
        state.check_room(sender_kind).map(|()| FreePlace(state))
    }

    /// Resolves when it is worth asking for a place again.
    pub(super) async fn change(&self, sender_kind: SenderKind) {
        let mut place = PlaceInLine {
            mailbox: self,
            sender_kind,
            number: None,
        };
        poll_fn(|cx| {
            let waker = cx.waker().clone();
            let mut state = lock(&self.state);
            let waits = match state.check_room(sender_kind) {
                Err(NoPlace::Full { peer_is_slow }) => {
                    !peer_is_slow || sender_kind != SenderKind::Broadcast
                }
                Ok(()) | Err(NoPlace::Closed) => false,
            };
            let line = &mut state.extras().line;
            let _dropped_after_the_lock = if waits {
                // A sender_kind that was woken in vain keeps its number.
                line.arrivals += 1;
                let number = *place.number.get_or_insert(line.arrivals);
                line.of(sender_kind).insert(number, waker)
            } else {
                let number = place.number.take();
                number.and_then(|own| line.of(sender_kind).remove(&own))
            };
            drop(state);
            if waits {
                Poll::Pending
            } else {
                Poll::Ready(())
            }
        })
        .await;
    }

    /// Takes no more after `last`, which gets in however full the mailbox is. Gives `last` back if
    /// it comes too late.
    pub(super) fn request_close(
        &self,
        request: CloseRequest,
        mut last: Option<Mail<M>>,
    ) -> Option<Mail<M>> {
        let mut state = lock(&self.state);
        if let Some(mail) = last.take_if(|_| !state.sealed) {
            state.push(mail);
        }
        state.request_close(request);
        state.sealed = true;
        let driver = state.driver.take();
        wake_all(state, EVERYONE, driver);
        last
    }

    pub(super) fn request_pause(&self, pause: bool) {
        let mut state = lock(&self.state);
        state.extras().requests.pause = Some(PauseRequest::now(pause));
        wake_driver(state);
    }

    pub(super) fn set_byte_limit(&self, limit: usize, size_of: fn(&M) -> usize) {
        let mut state = lock(&self.state);
        let mut bytes = ByteLimit {
            limit,
            size_of,
            sizes: VecDeque::new(),
            total: 0,
        };
        state.writes.iter().for_each(|mail| bytes.add(mail));
        state.extras().byte_limit = Some(bytes);
        wake_all(state, &[SenderKind::Writer, SenderKind::Broadcast], None);
    }

    /// How far behind a full mailbox is, in words.
    pub(super) fn describe_limit(&self) -> String {
        match &lock(&self.state).extras().byte_limit {
            Some(bytes) => format!("{} bytes", bytes.limit),
            None => format!("{CAPACITY} broadcasts"),
        }
    }

    pub(super) fn closed_error(&self) -> io::Error {
        match self.failure.get() {
            Some(failure) => repeat(failure, self.info.id()),
            None => closed_error(&self.info),
        }
    }
}

/// The pipeline's side.
impl<M> Mailbox<M> {
    pub(super) fn start(&self) {
        lock(&self.state).started = true;
    }

    /// Returns the requests and the number of writes that wait now. What comes later wakes `driver`.
    pub(super) fn check(&self, driver: &Waker) -> (Option<Requests>, usize) {
        let mut state = lock(&self.state);
        let known = state.driver.get_or_insert_with(|| driver.clone());
        known.clone_from(driver);
        let requests = state.extras.as_mut().map(|extras| Requests {
            has_events: !extras.events.is_empty(),
            ..mem::take(&mut extras.requests)
        });
        (requests, state.writes.len())
    }

    pub(super) fn take(&self) -> Option<Mail<M>> {
        let mut state = lock(&self.state);
        let mail = state.writes.pop_front();
        let is_empty = state.writes.is_empty();
        if is_empty && state.writes.capacity() > 4 {
            // An idle member of a set keeps room for one broadcast, not for its largest burst.
            state.writes.shrink_to(4);
        }
        let Some(extras) = &mut state.extras else {
            return mail;
        };
        if let Some(bytes) = &mut extras.byte_limit {
            let size = bytes.sizes.pop_front().unwrap_or(0);
            bytes.total = bytes.total.saturating_sub(size);
            if is_empty {
                bytes.sizes.shrink_to(4);
            }
        }
        // Writers are let in only at half full, so that each finds room for many messages.
        let (used, room) = state.fill();
        let next = (used <= room / 2).then(|| state.extras().line.pop_first(SenderKind::Writer));
        drop(state);
        next.flatten().into_iter().for_each(panic::wake);
        mail
    }

    pub(super) fn take_event(&self) -> Option<MailedEvent> {
        let mut state = lock(&self.state);
        let extras = state.extras.as_mut()?;
        let event = extras.events.pop_front()?;
        if extras.events.is_empty() {
            extras.events = VecDeque::new();
        }
        let next = extras.line.pop_first(SenderKind::EventSender);
        drop(state);
        next.into_iter().for_each(panic::wake);
        Some(event)
    }

    pub(super) fn set_peer_is_slow(&self, slow: bool) {
        let mut state = lock(&self.state);
        state.peer_is_slow = slow;
        if slow {
            wake_all(state, &[SenderKind::Broadcast], None);
        }
    }

    pub(super) fn end_events(&self) {
        let mut state = lock(&self.state);
        state.events_ended = true;
        wake_all(state, &[SenderKind::EventSender], None);
    }

    pub(super) fn seal(&self) {
        let mut state = lock(&self.state);
        state.sealed = true;
        wake_all(state, EVERYONE, None);
    }

    /// Nothing more will be taken out. A handle that lives on must not keep the driver's waker.
    pub(super) fn close(&self, failure: Option<io::Error>) {
        if let Some(failure) = failure {
            let _ = self.failure.set(failure);
        }
        self.seal();
        let mut state = lock(&self.state);
        let (writes, _driver) = (mem::take(&mut state.writes), state.driver.take());
        let events = state.extras.take().map(|extras| extras.events);
        drop(state);
        self.closed.set();
        for mail in writes {
            panic::contain("a waker, or the destructor of a message,", || drop(mail));
        }
        for event in events.into_iter().flatten() {
            panic::contain("the destructor of an event", || drop(event));
        }
    }
}
