//! Finding a running loop by its id, from any thread.

use std::sync::{PoisonError, RwLock};

use super::handle::{EventLoop, Message};
use super::id::LoopId;

/// Enough that senders to different loops rarely meet at one lock.
const SHARDS: usize = 64;

#[repr(align(64))]
struct Shard(RwLock<Vec<EventLoop>>);

static DIRECTORY: [Shard; SHARDS] = [const { Shard(RwLock::new(Vec::new())) }; SHARDS];

/// Every loop that is running, oldest first.
#[cfg(feature = "sim")]
pub(crate) fn running_loops() -> Vec<EventLoop> {
    let read = |shard: &Shard| {
        shard
            .0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .clone()
    };
    let mut loops: Vec<_> = DIRECTORY.iter().flat_map(read).collect();
    loops.sort_by_key(|event_loop| event_loop.id().0);
    loops
}

fn shard(id: LoopId) -> &'static RwLock<Vec<EventLoop>> {
    &DIRECTORY[id.0 as usize % SHARDS].0
}

/// Hands a message to a loop, or gives it back if that loop is not running.
#[inline(never)]
pub(super) fn send(to: LoopId, message: Message) -> Result<(), Message> {
    let loops = shard(to).read().unwrap_or_else(PoisonError::into_inner);
    match loops.iter().find(|event_loop| event_loop.id() == to) {
        Some(event_loop) => event_loop.send(message),
        None => Err(message),
    }
}

/// A loop is in the directory from before its first poll until its inbox has closed.
pub(super) struct DirectoryEntry(LoopId);

impl DirectoryEntry {
    pub(super) fn new(event_loop: &EventLoop) -> Self {
        let id = event_loop.id();
        let mut loops = shard(id).write().unwrap_or_else(PoisonError::into_inner);
        loops.push(event_loop.clone());
        Self(id)
    }
}

impl Drop for DirectoryEntry {
    fn drop(&mut self) {
        let id = self.0;
        let mut loops = shard(id).write().unwrap_or_else(PoisonError::into_inner);
        loops.retain(|event_loop| event_loop.id() != id);
        loops.shrink_to_fit();
    }
}
