//! Two threads over shared state.

use std::sync::Arc;

/// Which side of a race loom runs first.
///
/// loom looks for other schedules by comparing an access with the last one to the same atomic, so
/// a thread's own load can hide an earlier conflict. Starting from each end finds schedules that
/// one alone misses: without that, the `relaxed_snapshot` weakening goes unnoticed.
#[derive(Clone, Copy)]
pub enum First {
    Left,
    Right,
}

pub(crate) fn race<S: 'static, L: 'static, R: 'static>(
    first: First,
    shared: &Arc<S>,
    left: impl FnOnce(&Arc<S>) -> L + 'static,
    right: impl FnOnce(&Arc<S>) -> R + 'static,
) -> (L, R) {
    let theirs = shared.clone();
    match first {
        First::Left => {
            let right = loom::thread::spawn(move || right(&theirs));
            (left(shared), right.join().unwrap())
        }
        First::Right => {
            let left = loom::thread::spawn(move || left(&theirs));
            let right = right(shared);
            (left.join().unwrap(), right)
        }
    }
}
