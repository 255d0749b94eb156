//! One run of a host's program, and the signals that it catches.

use std::collections::{BTreeSet, VecDeque};
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use super::medium::HostId;
use crate::sync::{Mutex, lock};
use crate::sys::signal::{STOP_SIGNALS, StopState};

pub(crate) const SIGTERM: i32 = 15;

pub(crate) struct Process {
    pub(crate) host: HostId,
    pub(crate) name: Arc<str>,
    handlers: Mutex<SignalHandlers>,
    pub(in crate::sys) stop: StopState,
}

#[derive(Default)]
struct SignalHandlers {
    /// As in a real process, a signal never gets its default action back.
    caught: BTreeSet<i32>,
    queues: Vec<Weak<Mutex<SignalQueue>>>,
}

struct SignalQueue {
    wanted: Vec<i32>,
    pending: VecDeque<i32>,
    waker: Option<Waker>,
}

impl Process {
    pub(super) fn new(host: HostId, name: Arc<str>) -> Arc<Self> {
        Arc::new(Self {
            host,
            name,
            handlers: Mutex::default(),
            stop: StopState::new(),
        })
    }

    pub(crate) fn catch(&self, wanted: &[i32]) -> SimSignals {
        let mut handlers = lock(&self.handlers);
        handlers.caught.extend(wanted);
        let queue = Arc::new(Mutex::new(SignalQueue {
            wanted: wanted.to_vec(),
            pending: VecDeque::new(),
            waker: None,
        }));
        handlers.queues.retain(|queue| queue.strong_count() > 0);
        handlers.queues.push(Arc::downgrade(&queue));
        SimSignals(queue)
    }

    /// Returns whether the process survives it.
    pub(super) fn deliver(&self, signal: i32, now: Duration) -> bool {
        let handlers = lock(&self.handlers);
        let is_guarded = lock(&self.stop.guards).is_some() && STOP_SIGNALS.contains(&signal);
        if !handlers.caught.contains(&signal) || (is_guarded && self.stop.request(now)) {
            return false;
        }
        let mut woken = Vec::new();
        for queue in handlers.queues.iter().filter_map(Weak::upgrade) {
            let mut queue = lock(&queue);
            if queue.wanted.contains(&signal) && !queue.pending.contains(&signal) {
                queue.pending.push_back(signal);
                woken.extend(queue.waker.take());
            }
        }
        drop(handlers);
        woken.into_iter().for_each(crate::panic::wake);
        true
    }
}

/// A stream of the signals that a simulated process gets.
pub(crate) struct SimSignals(Arc<Mutex<SignalQueue>>);

impl SimSignals {
    pub(crate) fn poll_next(&self, waker: &Waker) -> Poll<i32> {
        let _dropped_after_the_lock;
        let (waker, mut queue) = (waker.clone(), lock(&self.0));
        _dropped_after_the_lock = queue.waker.replace(waker);
        queue.pending.pop_front().map_or(Poll::Pending, Poll::Ready)
    }
}
