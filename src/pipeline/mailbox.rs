//! The bounded queue between a channel's handles, on any thread, and its pipeline.

use std::collections::{BTreeMap, VecDeque};
use std::future::poll_fn;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::task::{Poll, Waker};

use futures_channel::oneshot;

use super::failure::{closed_error, repeat};
use crate::event_loop::Latch;
use crate::net::ChannelInfo;
use crate::panic;
use crate::sync::lock;

/// Counted in messages: their size is unknown until the loop has encoded them.
pub(super) const CAPACITY: usize = 1024;

pub(super) struct QueuedWrite<M> {
    pub(super) message: M,
    /// Told whether the message got into the write queue.
    pub(super) receipt: Option<oneshot::Sender<io::Result<()>>>,
}

/// Why a write was not taken.
pub(super) enum NotPosted<M> {
    Closed(M),
    Full {
        write: QueuedWrite<M>,
        /// Whether the peer is the cause, rather than a loop that has not got round to it.
        peer_is_slow: bool,
    },
}

pub(super) enum CloseRequest {
    Close,
    Abort(io::Error),
}

pub(super) struct Mailbox<M> {
    pub(super) info: ChannelInfo,
    pub(super) closed: Arc<Latch>,
    /// Set before `closed`, if output was lost.
    pub(super) failure: Arc<OnceLock<io::Error>>,
    state: Mutex<MailboxState<M>>,
}

struct MailboxState<M> {
    writes: VecDeque<QueuedWrite<M>>,
    driver: Option<Waker>,
    request: Option<CloseRequest>,
    /// Whether the pipeline is being run, and so takes writes out.
    started: bool,
    /// Takes no more writes.
    sealed: bool,
    peer_is_slow: bool,
    waiting: Option<Box<WaitingWriters>>,
}

/// Writers that found the mailbox full, by their numbers in the order of arrival. One is woken for
/// each message that is taken out, so that waking costs no more than the writers' number.
#[derive(Default)]
struct WaitingWriters {
    arrivals: u64,
    patient: BTreeMap<u64, Waker>,
    /// Broadcasts, which give up on a slow peer.
    impatient: BTreeMap<u64, Waker>,
}

impl WaitingWriters {
    fn of(&mut self, patient: bool) -> &mut BTreeMap<u64, Waker> {
        if patient {
            &mut self.patient
        } else {
            &mut self.impatient
        }
    }

    fn pop_first(&mut self) -> Option<Waker> {
        let first = |writers: &BTreeMap<_, _>| *writers.keys().next().unwrap_or(&u64::MAX);
        let patient = first(&self.patient) < first(&self.impatient);
        Some(self.of(patient).pop_first()?.1)
    }
}

/// A writer's place among the waiting. If the writer gives up after its wake-up, the next gets it.
struct PlaceInLine<'a, M> {
    mailbox: &'a Mailbox<M>,
    patient: bool,
    number: Option<u64>,
}

impl<M> Drop for PlaceInLine<'_, M> {
    fn drop(&mut self) {
        let Some(number) = self.number else { return };
        let mut state = lock(&self.mailbox.state);
        let Some(waiting) = &mut state.waiting else {
            return;
        };
        let own = waiting.of(self.patient).remove(&number);
        let next = own.is_none().then(|| waiting.pop_first()).flatten();
        drop(state);
        next.into_iter().for_each(panic::wake);
    }
}

/// The handles' side.
impl<M> Mailbox<M> {
    pub(super) fn new(info: ChannelInfo) -> Self {
        let state = MailboxState {
            writes: VecDeque::new(),
            driver: None,
            request: None,
            started: false,
            sealed: false,
            peer_is_slow: false,
            waiting: None,
        };
        Self {
            info,
            closed: Arc::default(),
            failure: Arc::default(),
            state: Mutex::new(state),
        }
    }

    /// Returns whether the pipeline is being run. Until then no receipt would come.
    pub(super) fn post(&self, mut write: QueuedWrite<M>) -> Result<bool, NotPosted<M>> {
        let mut state = lock(&self.state);
        if state.sealed {
            return Err(NotPosted::Closed(write.message));
        }
        if state.writes.len() >= CAPACITY {
            let peer_is_slow = state.peer_is_slow;
            return Err(NotPosted::Full {
                write,
                peer_is_slow,
            });
        }
        write.receipt.take_if(|_| !state.started);
        state.writes.push_back(write);
        let (driver, started) = (state.driver.take(), state.started);
        drop(state);
        driver.into_iter().for_each(panic::wake);
        Ok(started)
    }

    /// Resolves when it is worth posting again: when there is room, when the mailbox is sealed, or
    /// unless the caller is `patient`, when the peer is slow.
    pub(super) async fn change(&self, patient: bool) {
        let mut place = PlaceInLine {
            mailbox: self,
            patient,
            number: None,
        };
        poll_fn(|cx| {
            let waker = cx.waker().clone();
            let mut state = lock(&self.state);
            let is_full = state.writes.len() >= CAPACITY;
            if state.sealed || !is_full || (state.peer_is_slow && !patient) {
                let place = (state.waiting.as_mut()).zip(place.number.take());
                let _dropped_after_the_lock = place.map(|(all, own)| all.of(patient).remove(&own));
                drop(state);
                return Poll::Ready(());
            }
            // A writer that was woken in vain keeps its number.
            let waiting = state.waiting.get_or_insert_default();
            waiting.arrivals += 1;
            let number = *place.number.get_or_insert(waiting.arrivals);
            let _dropped_after_the_lock = waiting.of(patient).insert(number, waker);
            drop(state);
            Poll::Pending
        })
        .await;
    }

    pub(super) fn request(&self, request: CloseRequest) {
        let mut state = lock(&self.state);
        if !matches!(state.request, Some(CloseRequest::Abort(_))) {
            state.request = Some(request);
        }
        let driver = state.driver.take();
        Self::seal_locked(state);
        driver.into_iter().for_each(panic::wake);
    }

    pub(super) fn has_room(&self) -> bool {
        let state = lock(&self.state);
        !state.sealed && state.writes.len() < CAPACITY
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

    /// Returns the request and the number of writes that wait now. What comes later wakes `driver`.
    pub(super) fn check(&self, driver: &Waker) -> (Option<CloseRequest>, usize) {
        let mut state = lock(&self.state);
        let known = state.driver.get_or_insert_with(|| driver.clone());
        known.clone_from(driver);
        (state.request.take(), state.writes.len())
    }

    pub(super) fn take(&self) -> Option<QueuedWrite<M>> {
        let mut state = lock(&self.state);
        let write = state.writes.pop_front();
        if state.writes.is_empty() && state.writes.capacity() > 4 {
            // An idle member of a set keeps room for one broadcast, not for its largest burst.
            state.writes.shrink_to(4);
        }
        // Writers are let in only at half full, so that each finds room for many messages.
        let has_room = state.writes.len() <= CAPACITY / 2;
        let waiting = state.waiting.as_mut().filter(|_| has_room);
        let next = waiting.and_then(|waiting| waiting.pop_first());
        drop(state);
        next.into_iter().for_each(panic::wake);
        write
    }

    pub(super) fn set_peer_is_slow(&self, slow: bool) {
        let mut state = lock(&self.state);
        state.peer_is_slow = slow;
        let waiting = state.waiting.as_mut().filter(|_| slow);
        let giving_up = waiting.map(|waiting| std::mem::take(&mut waiting.impatient));
        drop(state);
        giving_up
            .into_iter()
            .flat_map(BTreeMap::into_values)
            .for_each(panic::wake);
    }

    pub(super) fn seal(&self) {
        Self::seal_locked(lock(&self.state));
    }

    fn seal_locked(mut state: MutexGuard<'_, MailboxState<M>>) {
        state.sealed = true;
        let Some(waiting) = state.waiting.take() else {
            return;
        };
        drop(state);
        let writers = waiting
            .patient
            .into_values()
            .chain(waiting.impatient.into_values());
        writers.for_each(panic::wake);
    }

    /// Nothing more will be taken out. A handle that lives on must not keep the driver's waker.
    pub(super) fn close(&self, failure: Option<io::Error>) {
        if let Some(failure) = failure {
            let _ = self.failure.set(failure);
        }
        self.seal();
        let mut state = lock(&self.state);
        let (undelivered, _driver) = (std::mem::take(&mut state.writes), state.driver.take());
        drop(state);
        self.closed.set();
        for write in undelivered {
            panic::contain("a waker, or the destructor of a message,", || drop(write));
        }
    }
}
