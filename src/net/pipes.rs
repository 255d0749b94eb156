//! The pipes that relays borrow while they have bytes in flight.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;
use crate::sys::zero_copy::Pipe;

const MOST_SPARE: usize = 2;

thread_local! {
    static SHARED: RefCell<Weak<SparePipes>> = const { RefCell::new(Weak::new()) };
}

/// Empty pipes. A thread's relays share them, and the last of those to end closes them.
#[derive(Default)]
pub(super) struct SparePipes(Mutex<Vec<Pipe>>);

impl SparePipes {
    pub(super) fn of_this_thread() -> Arc<Self> {
        let shared = SHARED.try_with(|shared| {
            let spares = shared.borrow().upgrade().unwrap_or_default();
            shared.replace(Arc::downgrade(&spares));
            spares
        });
        shared.unwrap_or_default()
    }

    /// None if the system gives none, as when descriptors have run out.
    pub(super) fn take(&self) -> Option<Pipe> {
        let spare = lock(&self.0).pop();
        spare.or_else(|| Pipe::new().ok())
    }

    pub(super) fn give_back(&self, pipe: Pipe) {
        let mut spares = lock(&self.0);
        if spares.len() < MOST_SPARE {
            spares.push(pipe);
        }
    }
}
