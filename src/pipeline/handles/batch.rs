//! Broadcasts that travel together.
//!
//! A set posts a batch to each member's mailbox once, and adds later broadcasts to it for as long as nobody
//! has looked at it. Whoever takes it out, or posts anything behind it, seals it first. So a burst costs
//! each member what one message does, and every mailbox keeps its order.

use std::any::TypeId;
use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock};

use bytes::Bytes;
use futures_channel::oneshot;

use crate::sync::lock;

/// A batch takes no more messages beyond this weight, which is what a write queue holds by default.
const MAX_WEIGHT: usize = 64 * 1024;
const UNSEALED: usize = usize::MAX;

pub(crate) type SizeOf<M> = fn(&M) -> usize;

/// Tells one writer how its write went. If it is dropped, the channel has closed.
pub(crate) type WritePromise = oneshot::Sender<io::Result<()>>;

/// Names a way to encode. Stages with equal ones make the same bytes of any message.
pub(crate) type Encoding = (TypeId, u64);

pub(crate) struct Batch<M> {
    /// The lock lets loops share messages that are `Send` but not `Sync`.
    state: Mutex<BatchState<M>>,
    clone: fn(&M) -> M,
    /// `UNSEALED`, or once the batch is sealed the weight of the messages behind the first.
    added: AtomicUsize,
    /// The bytes of all the messages, in each of the first three encodings that members ask for. `None` if a
    /// message was refused.
    encoded: [OnceLock<(Encoding, Option<Bytes>)>; 3],
}

struct BatchState<M> {
    /// Each with the promise for the first member that refuses it.
    messages: Vec<(M, Option<WritePromise>)>,
    /// How much weight every member has room for behind the first message, and the function that measures it.
    room: Option<(usize, SizeOf<M>)>,
    added: usize,
}

impl<M> Batch<M> {
    pub(super) fn new(first: M, refusal: WritePromise) -> Self
    where
        M: Clone,
    {
        Self {
            state: Mutex::new(BatchState {
                messages: vec![(first, Some(refusal))],
                room: None,
                added: 0,
            }),
            clone: M::clone,
            added: AtomicUsize::new(UNSEALED),
            encoded: Default::default(),
        }
    }

    pub(super) fn size_of_first(&self, size_of: SizeOf<M>) -> usize {
        size_of(&lock(&self.state).messages[0].0)
    }

    /// Lets more messages in, unless it has been sealed.
    pub(super) fn open(&self, room: usize, size_of: SizeOf<M>) {
        lock(&self.state).room = Some((room.min(MAX_WEIGHT), size_of));
    }

    /// Gives the message back if the batch is sealed or full. It weighs its size, and `overhead`.
    pub(super) fn add(
        &self,
        message: M,
        refusal: WritePromise,
        overhead: usize,
    ) -> Result<(), (M, WritePromise)> {
        let mut state = lock(&self.state);
        // Relaxed: it is set under this lock.
        let is_sealed = self.added.load(Ordering::Relaxed) != UNSEALED;
        let weight = |(room, size_of): (usize, SizeOf<M>)| {
            Some(size_of(&message).saturating_add(overhead))
                .filter(|weight| *weight <= room - state.added)
        };
        let Some(weight) = state.room.filter(|_| !is_sealed).and_then(weight) else {
            return Err((message, refusal));
        };
        state.added += weight;
        state.messages.push((message, Some(refusal)));
        Ok(())
    }

    /// Lets no more messages in. Returns the weight of those behind the first.
    #[inline]
    pub(crate) fn seal(&self) -> usize {
        // Relaxed: the messages are read under the lock, and `encoded` publishes itself.
        match self.added.load(Ordering::Relaxed) {
            UNSEALED => {
                let state = lock(&self.state);
                self.added.store(state.added, Ordering::Relaxed);
                state.added
            }
            added => added,
        }
    }

    pub(crate) fn len(&self) -> usize {
        lock(&self.state).messages.len()
    }

    pub(crate) fn copy(&self, index: usize) -> M {
        (self.clone)(&lock(&self.state).messages[index].0)
    }

    pub(crate) fn take_refusal(&self, index: usize) -> Option<WritePromise> {
        lock(&self.state).messages[index].1.take()
    }

    /// The bytes of all the messages. Only the first caller with this `encoding` has to `encode` them.
    #[inline]
    pub(crate) fn encoded(
        &self,
        encoding: Encoding,
        encode: impl Fn() -> Option<Bytes>,
    ) -> Option<&Bytes> {
        let mut known = (self.encoded.iter()).map(|it| it.get_or_init(|| (encoding, encode())));
        known.find(|(known, _)| *known == encoding)?.1.as_ref()
    }
}
