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

#[inline(always)]
pub(super) fn take() -> BytesMut {
    // A `block_on` in the destructor of another thread-local may find this one gone.
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
    spare.ok().flatten().unwrap_or_default()
}

#[inline]
pub(super) fn give_back(mut buffer: BytesMut) {
    buffer.clear();
    if buffer.capacity() > LARGEST_KEPT {
        return;
    }
    let _ = SPARE.try_with(
        #[inline(always)]
        |spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MOST_KEPT {
                spare.push(buffer);
            }
        },
    );
}
