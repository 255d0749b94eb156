//! Finding a running loop by its id, from any thread.

use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use super::handle::{EventLoop, Message};
use super::id::LoopId;

/// Enough that senders to different loops rarely meet at one lock.
const SHARDS: usize = 64;

#[repr(align(64))]
pub(crate) struct Shard(RwLock<Vec<EventLoop>>);

impl Shard {
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Vec<EventLoop>> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Vec<EventLoop>> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Every loop that is running.
pub(crate) static DIRECTORY: [Shard; SHARDS] = [const { Shard(RwLock::new(Vec::new())) }; SHARDS];

fn shard(id: LoopId) -> &'static Shard {
    &DIRECTORY[id.0 as usize % SHARDS]
}

/// Hands a message to a loop, or gives it back if that loop is not running.
#[inline(never)]
pub(super) fn send(to: LoopId, message: Message) -> Result<(), Message> {
    let loops = shard(to).read();
    match loops.iter().find(|event_loop| event_loop.id() == to) {
        Some(event_loop) => event_loop.send(message),
        None => Err(message),
    }
}

/// A loop is in the directory from before its first poll until its inbox has closed.
pub(super) struct DirectoryEntry(LoopId);

impl DirectoryEntry {
    pub(super) fn new(event_loop: &EventLoop) -> Self {
        shard(event_loop.id()).write().push(event_loop.clone());
        Self(event_loop.id())
    }
}

impl Drop for DirectoryEntry {
    fn drop(&mut self) {
        let mut loops = shard(self.0).write();
        loops.retain(|event_loop| event_loop.id() != self.0);
        loops.shrink_to_fit();
    }
}
