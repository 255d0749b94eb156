//! The buffers that a loop's thread lends to whichever connection has bytes.

use std::cell::RefCell;

use bytes::BytesMut;

use crate::net::scratch;

/// A buffer that has grown beyond this goes back to the allocator.
pub(super) const LARGEST_KEPT: usize = 4 * scratch::SIZE;
const MOST_KEPT: usize = 16;

thread_local! {
    static SPARE: RefCell<Vec<BytesMut>> = const { RefCell::new(Vec::new()) };
}

#[inline]
pub(super) fn take() -> BytesMut {
    SPARE.with_borrow_mut(Vec::pop).unwrap_or_default()
}

#[inline]
pub(super) fn give_back(mut buffer: BytesMut) {
    buffer.clear();
    SPARE.with_borrow_mut(|spare| {
        if spare.len() < MOST_KEPT && buffer.capacity() <= LARGEST_KEPT {
            spare.push(buffer);
        }
    });
}
