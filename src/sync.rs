//! A lock that ignores poison, and the types that the loom models replace.
//!
//! The loom models compile the inbox and a socket's readiness against a `sync` module of their own.

pub(crate) use std::sync::Mutex;
pub(crate) use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering, fence};
use std::sync::{MutexGuard, PoisonError};

/// Locks a mutex and ignores poison: no lock in this crate is held across a half-made change.
#[inline]
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
