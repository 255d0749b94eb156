//! How the tasks of a set tell its owner, from any thread, which of them have ended.

use std::collections::VecDeque;
use std::sync::Arc;
use std::task::{Wake, Waker};

use crate::panic;
use crate::sync::{Mutex, lock};

/// The keys of the tasks that have ended, in that order.
#[derive(Default)]
pub(super) struct JoinQueue(Arc<Mutex<EndedKeys>>);

#[derive(Default)]
struct EndedKeys {
    keys: VecDeque<usize>,
    owner: Option<Waker>,
}

impl JoinQueue {
    /// An empty queue gives back any room beyond this, so that a burst leaves nothing behind.
    const KEPT_ROOM: usize = 1024;

    /// A waker that queues `key`. It never panics, whatever the owner's waker does.
    pub(super) fn waker_for(&self, key: usize) -> Waker {
        let queue = self.0.clone();
        Arc::new(KeyWaker { key, queue }).into()
    }

    /// If there is no key, `owner` is woken when there is one.
    pub(super) fn pop(&self, owner: Option<&Waker>) -> Option<usize> {
        let mut ended = lock(&self.0);
        let key = ended.keys.pop_front();
        if ended.keys.is_empty() {
            ended.keys.shrink_to(Self::KEPT_ROOM);
        }
        if let (None, Some(owner)) = (key, owner)
            && !(ended.owner.as_ref()).is_some_and(|known| known.will_wake(owner))
        {
            let _dropped_after_the_lock = ended.owner.replace(owner.clone());
            drop(ended);
        }
        key
    }
}

/// Tasks may outlive the queue, and must neither keep nor wake the owner.
impl Drop for JoinQueue {
    fn drop(&mut self) {
        let owner = lock(&self.0).owner.take();
        panic::contain("a waker", || drop(owner));
    }
}

struct KeyWaker {
    key: usize,
    queue: Arc<Mutex<EndedKeys>>,
}

impl Wake for KeyWaker {
    fn wake(self: Arc<Self>) {
        let mut ended = lock(&self.queue);
        ended.keys.push_back(self.key);
        let owner = ended.owner.take();
        drop(ended);
        owner.into_iter().for_each(panic::wake);
    }
}
