//! Finding a running loop by its id.
//!
//! Every task and every armed timer must be able to reach its loop from any thread. They hold an
//! id rather than a handle, which spares each two updates of a count that all of them share.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{PoisonError, RwLock};

use super::handle::Message;
use super::{EventLoop, Local, local};

/// Enough that senders to different loops rarely meet at one lock.
const SHARDS: usize = 64;

#[repr(align(64))]
struct Shard(RwLock<Vec<EventLoop>>);

static DIRECTORY: [Shard; SHARDS] = [const { Shard(RwLock::new(Vec::new())) }; SHARDS];

/// Never used twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct LoopId(u64);

impl LoopId {
    pub(super) const NONE: Self = Self(0);

    pub(super) fn next() -> Self {
        static LOOPS: AtomicU64 = AtomicU64::new(1);
        Self(LOOPS.fetch_add(1, Ordering::Relaxed))
    }

    #[inline]
    pub(crate) fn is_current(self) -> bool {
        local::current_id() == self
    }

    /// Runs `chore` on the loop: at once if this is its thread, and never if it is not running.
    #[inline]
    pub(crate) fn with_local(self, chore: impl FnOnce(&Local) + Send + 'static) {
        if self.is_current() {
            local::with(chore);
        } else {
            let _ = self.send(Message::Chore(Box::new(chore)));
        }
    }

    /// Hands a message to the loop, or gives it back if the loop is not running.
    #[inline(never)]
    pub(super) fn send(self, message: Message) -> Result<(), Message> {
        let loops = self.shard().read().unwrap_or_else(PoisonError::into_inner);
        match loops.iter().find(|event_loop| event_loop.id() == self) {
            Some(event_loop) => event_loop.send(message),
            None => Err(message),
        }
    }

    fn shard(self) -> &'static RwLock<Vec<EventLoop>> {
        &DIRECTORY[self.0 as usize % SHARDS].0
    }
}

/// A loop is listed from before its first poll until its inbox has closed.
pub(super) struct Listing(LoopId);

impl Listing {
    pub(super) fn new(event_loop: &EventLoop) -> Self {
        let id = event_loop.id();
        id.shard()
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .push(event_loop.clone());
        Self(id)
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let mut loops = self
            .0
            .shard()
            .write()
            .unwrap_or_else(PoisonError::into_inner);
        loops.retain(|event_loop| event_loop.id() != self.0);
        loops.shrink_to_fit();
    }
}
