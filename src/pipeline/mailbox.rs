//! The bounded queue between a channel's handles, on any thread, and its pipeline.

use std::cell::Cell;
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::sync::{Arc, Mutex, OnceLock};
use std::task::Waker;

use futures_channel::oneshot;

use super::outbound::Position;
use super::outbox::{Outbox, Phase, closed_error, copy_of};
use crate::event_loop::{Latch, LatchWait};
use crate::net::ChannelInfo;
use crate::sync::lock;

/// Counted in messages: their size is unknown until the loop has encoded them.
pub(super) const CAPACITY: usize = 1024;

pub(super) struct QueuedWrite<M> {
    pub(super) message: M,
    /// Told whether the message got into the write queue.
    pub(super) receipt: Option<oneshot::Sender<io::Result<()>>>,
}

/// Why a letter was not taken.
pub(super) enum NotPosted<M> {
    Closed(M),
    Full {
        letter: QueuedWrite<M>,
        /// Whether the peer is the cause, rather than a loop that has not got round to it.
        peer_is_slow: bool,
        /// Resolves when it is worth trying again.
        change: LatchWait,
    },
}

pub(super) struct Mailbox<M> {
    pub(super) info: ChannelInfo,
    pub(super) closed: Arc<Latch>,
    /// Set before `closed`, if output was lost.
    pub(super) failure: Arc<OnceLock<io::Error>>,
    state: Mutex<MailboxState<M>>,
}

struct MailboxState<M> {
    letters: VecDeque<QueuedWrite<M>>,
    driver: Option<Waker>,
    change: Option<Arc<Latch>>,
    /// Takes no more letters.
    sealed: bool,
    request: Option<Request>,
    peer_is_slow: bool,
}

pub(super) enum Request {
    Close,
    Abort(io::Error),
}

impl<M: 'static> Mailbox<M> {
    pub(super) fn open(outbox: &Outbox, position: &Rc<Position<M>>) -> Arc<Self> {
        let state = MailboxState {
            letters: VecDeque::new(),
            driver: None,
            change: None,
            sealed: false,
            request: None,
            peer_is_slow: false,
        };
        let mailbox = Arc::new(Self {
            info: outbox.info.clone(),
            closed: Arc::default(),
            failure: Arc::default(),
            state: Mutex::new(state),
        });
        outbox.add_outlet(Rc::new(MailboxReader {
            mailbox: mailbox.clone(),
            position: position.clone(),
            peer_is_slow: Cell::new(false),
        }));
        mailbox
    }
}

impl<M> Mailbox<M> {
    pub(super) fn post(&self, letter: QueuedWrite<M>) -> Result<(), NotPosted<M>> {
        let mut state = lock(&self.state);
        if state.sealed {
            // The receipt is dropped without the lock.
            drop(state);
            return Err(NotPosted::Closed(letter.message));
        }
        if state.letters.len() >= CAPACITY {
            let change = state.change.get_or_insert_default().wait();
            return Err(NotPosted::Full {
                letter,
                peer_is_slow: state.peer_is_slow,
                change,
            });
        }
        state.letters.push_back(letter);
        let driver = state.driver.take();
        drop(state);
        driver.into_iter().for_each(Waker::wake);
        Ok(())
    }

    pub(super) fn request(&self, request: Request) {
        let driver = self.change(|state| {
            state.sealed = true;
            if !matches!(state.request, Some(Request::Abort(_))) {
                state.request = Some(request);
            }
            state.driver.take()
        });
        driver.into_iter().for_each(Waker::wake);
    }

    pub(super) fn has_room(&self) -> bool {
        let state = lock(&self.state);
        !state.sealed && state.letters.len() < CAPACITY
    }

    pub(super) fn closed_error(&self) -> io::Error {
        self.failure
            .get()
            .map_or_else(|| closed_error(&self.info), copy_of)
    }

    /// Makes a change that writers who found the mailbox full must hear of.
    fn change<T>(&self, apply: impl FnOnce(&mut MailboxState<M>) -> T) -> T {
        let mut state = lock(&self.state);
        let (result, change) = (apply(&mut state), state.change.take());
        drop(state);
        if let Some(change) = change {
            change.set();
        }
        result
    }

    fn take(&self) -> Option<QueuedWrite<M>> {
        let mut state = lock(&self.state);
        let letter = state.letters.pop_front();
        if state.letters.is_empty() {
            // An idle member of a set keeps room for one broadcast, not for its largest burst.
            state.letters.shrink_to(4);
        }
        // Writers are woken for half a mailbox at a time.
        let room = state.change.is_some() && state.letters.len() <= CAPACITY / 2;
        drop(state);
        if room {
            self.change(|_| ());
        }
        letter
    }
}

/// A mailbox as the driver sees it, whatever the type of its messages.
pub(super) trait AnyMailbox {
    /// Carries out requests, and encodes letters while the channel is writable. If writers have
    /// just been `resumed`, the first letter goes in anyway.
    fn collect(&self, outbox: &Outbox, driver: &Waker, resumed: bool);
    /// Notes whether the peer is what keeps the channel from being writable.
    fn set_peer_is_slow(&self, slow: bool);
    /// Catches up with the channel's phase.
    fn follow(&self, outbox: &Outbox);
}

struct MailboxReader<M> {
    mailbox: Arc<Mailbox<M>>,
    position: Rc<Position<M>>,
    /// What the mailbox was last told, which spares every poll its lock.
    peer_is_slow: Cell<bool>,
}

impl<M> AnyMailbox for MailboxReader<M> {
    fn collect(&self, outbox: &Outbox, driver: &Waker, resumed: bool) {
        // A handle that outlives the pipeline must not be left with its task's waker.
        if outbox.phase() == Phase::Closed {
            return;
        }
        let mut state = lock(&self.mailbox.state);
        state
            .driver
            .get_or_insert_with(|| driver.clone())
            .clone_from(driver);
        let (request, waiting) = (state.request.take(), state.letters.len());
        drop(state);
        match request {
            Some(Request::Close) => outbox.close(),
            Some(Request::Abort(error)) => outbox.abort(error),
            None => {}
        }
        // Only the letters that were there: senders could keep this going for ever, and a later
        // letter wakes the driver anyway.
        for index in 0..waiting {
            let admitted = outbox.is_writable() || resumed && index == 0;
            let Some(letter) = admitted.then(|| self.mailbox.take()).flatten() else {
                break;
            };
            match (
                outbox.put(&self.position.stages, letter.message),
                letter.receipt,
            ) {
                (result, Some(receipt)) => drop(receipt.send(result)),
                (Err(error), None) => {
                    log!(warn, "a message for {} was refused: {error}", outbox.info)
                }
                (Ok(()), None) => {}
            }
        }
    }

    fn set_peer_is_slow(&self, slow: bool) {
        if self.peer_is_slow.replace(slow) != slow {
            self.mailbox.change(|state| state.peer_is_slow = slow);
        }
    }

    fn follow(&self, outbox: &Outbox) {
        if outbox.phase() == Phase::Closing {
            self.mailbox.change(|state| state.sealed = true);
        } else if outbox.phase() == Phase::Closed {
            if let Some(failure) = outbox.failure() {
                let _ = self.mailbox.failure.set(failure);
            }
            let _undelivered = self.mailbox.change(|state| {
                state.sealed = true;
                (std::mem::take(&mut state.letters), state.driver.take())
            });
            self.mailbox.closed.set();
        }
    }
}
