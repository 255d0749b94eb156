//! What waits in a mailbox.

use std::any::{Any, TypeId};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::{io, mem};

use bytes::Bytes;

use super::flushes::Receipt;
use crate::panic;
use crate::sync::lock;

pub(super) struct Mail<M> {
    pub(super) payload: MailBody<M>,
    /// Boxed, since a broadcast has none.
    pub(super) options: Option<Box<MailOptions>>,
}

#[derive(Default)]
pub(super) struct MailOptions {
    pub(super) receipt: Option<Receipt>,
    /// Whether the receipt is for the transport's flush, and not for a place in the write queue.
    pub(super) until_flushed: bool,
    /// Where a datagram goes.
    pub(super) peer: Option<SocketAddr>,
}

pub(super) struct MailedEvent {
    pub(super) value: Box<dyn Any + Send>,
    pub(super) peer: Option<SocketAddr>,
}

pub(super) enum MailBody<M> {
    Own(M),
    /// One copy for all the members of a set.
    Shared(Arc<SharedMessage<M>>),
    /// The mail only asks for a flush.
    Nothing,
}

/// The lock lets loops share a message that is `Send` but not `Sync`.
pub(super) struct SharedMessage<M> {
    message: Mutex<M>,
    clone: fn(&M) -> M,
}

impl<M: Clone + 'static> MailBody<M> {
    /// A payload whose [`duplicate`](Self::duplicate)s hold no more memory.
    pub(super) fn for_many(message: M) -> Self {
        if !mem::needs_drop::<M>() || TypeId::of::<M>() == TypeId::of::<Bytes>() {
            return Self::Own(message);
        }
        let (message, clone) = (Mutex::new(message), M::clone);
        Self::Shared(Arc::new(SharedMessage { message, clone }))
    }

    pub(super) fn duplicate(&self) -> Self {
        match self {
            Self::Own(message) => Self::Own(message.clone()),
            Self::Shared(shared) => Self::Shared(shared.clone()),
            Self::Nothing => Self::Nothing,
        }
    }
}

impl<M> MailBody<M> {
    pub(super) fn size(&self, size_of: fn(&M) -> usize) -> usize {
        match self {
            Self::Own(message) => size_of(message),
            Self::Shared(shared) => size_of(&lock(&shared.message)),
            Self::Nothing => 0,
        }
    }

    #[inline]
    pub(super) fn into_message(self) -> io::Result<Option<M>> {
        match self {
            Self::Own(message) => Ok(Some(message)),
            // One sender's faulty message must not end the pipelines of all who were to get it.
            Self::Shared(shared) => panic::to_error("the `clone` of a broadcast", || {
                let message = (shared.clone)(&lock(&shared.message));
                panic::contain("the destructor of a broadcast", || drop(shared));
                Ok(Some(message))
            }),
            Self::Nothing => Ok(None),
        }
    }
}
