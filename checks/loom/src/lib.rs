//! loom models of the library's own source files. Run them with `scripts/slow-checks loom`.
//!
//! Each model is compiled against the real file, and again against each copy that `build.rs` has
//! weakened. The queue is the real `concurrent-queue`, on loom's atomics too.
//!
//! Limits: loom treats a `SeqCst` access as `AcqRel`, though it does model `SeqCst` fences, and it
//! does not try every reordering that the memory model allows. No model fills a block of the queue.
//! The selector and the kernel are stand-ins, and so is the turn that calls the inbox.

#![cfg(loom)]
#![expect(clippy::duplicate_mod, reason = "the models run against each copy")]

#[expect(dead_code, reason = "the models use a part of it")]
#[path = "../../../src/event_loop/inbox.rs"]
mod inbox;
#[expect(dead_code, reason = "the models use a part of it")]
#[path = "../../../src/sys/readiness.rs"]
mod readiness;

mod inbox_models;
mod race;
mod readiness_models;

pub use race::First;

/// The models, on the library's code as it is.
pub mod real {
    pub use crate::inbox_models::*;
    pub use crate::readiness_models::*;
}

include!(concat!(env!("OUT_DIR"), "/weakened.rs"));

/// Stands in for `src/panic.rs`.
mod panic {
    pub(crate) fn wake(waker: std::task::Waker) {
        waker.wake();
    }
}

/// Stands in for `src/sys/mod.rs`.
mod sys {
    pub(crate) fn now() -> std::time::Instant {
        std::time::Instant::now()
    }
}

/// Stands in for `src/sync.rs`.
mod sync {
    pub(crate) use loom::sync::Mutex;
    pub(crate) use loom::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};

    pub(crate) fn lock<T>(mutex: &Mutex<T>) -> loom::sync::MutexGuard<'_, T> {
        mutex.lock().unwrap()
    }
}
