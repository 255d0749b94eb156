//! The pipes through which relays splice.

use std::cell::RefCell;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::lock;
use crate::sys::zero_copy::Pipe;

/// The most pipes that a thread's relays have. A pipe takes two descriptors, and a relay whose
/// receiver does not read keeps one. Relays that find none copy instead.
const MOST_PIPES: usize = 8;
const MOST_SPARE_PIPES: usize = 2;

/// The pipes that a thread's relays share. The last of those relays to end closes them.
#[derive(Default)]
pub(super) struct Pipes(Mutex<PipeStock>);

#[derive(Default)]
struct PipeStock {
    empty: Vec<Pipe>,
    lent: usize,
}

/// Dropping it closes the pipe, which may hold bytes. An empty one should be given back instead.
pub(super) struct BorrowedPipe(Option<Pipe>, Arc<Pipes>);

impl Pipes {
    pub(super) fn of_this_thread() -> Arc<Self> {
        thread_local! {
            static SHARED: RefCell<Weak<Pipes>> = const { RefCell::new(Weak::new()) };
        }
        let shared = SHARED.try_with(|shared| {
            let pipes = shared.borrow().upgrade().unwrap_or_default();
            shared.replace(Arc::downgrade(&pipes));
            pipes
        });
        shared.unwrap_or_default()
    }

    /// None if all are lent, or the system gives none, as when descriptors have run out.
    pub(super) fn lend(self: &Arc<Self>) -> Option<BorrowedPipe> {
        let mut stock = lock(&self.0);
        if stock.lent == MOST_PIPES {
            return None;
        }
        let pipe = stock.empty.pop().or_else(|| Pipe::new().ok())?;
        stock.lent += 1;
        Some(BorrowedPipe(Some(pipe), self.clone()))
    }
}

impl BorrowedPipe {
    pub(super) fn get(&self) -> &Pipe {
        self.0.as_ref().expect("only `give_back` takes the pipe")
    }

    /// The pipe must be empty.
    pub(super) fn give_back(mut self) {
        let empty = &mut lock(&self.1.0).empty;
        empty.extend(self.0.take_if(|_| empty.len() < MOST_SPARE_PIPES));
    }
}

impl Drop for BorrowedPipe {
    fn drop(&mut self) {
        lock(&self.1.0).lent -= 1;
    }
}
