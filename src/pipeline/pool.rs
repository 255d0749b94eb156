//! The buffers that a loop's thread lends to whichever connection has bytes.

use std::cell::{Cell, RefCell};
use std::io;

use bytes::BytesMut;

use crate::codec::WriteBuf;

/// The most that one read takes.
const READ_SIZE: usize = 64 * 1024;
/// A buffer that has grown beyond this goes back to the allocator.
pub(super) const LARGEST_KEPT: usize = 4 * READ_SIZE;
const MOST_KEPT: usize = 16;
const PAGE: usize = 4096;

thread_local! {
    static SPARE: RefCell<Vec<BytesMut>> = const { RefCell::new(Vec::new()) };
    static SCRATCH: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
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

/// Has `encode` add to a write queue: all that it wants to, or on an error nothing.
#[inline]
pub(super) fn append(
    queue: &mut WriteBuf,
    encode: impl FnOnce(&mut WriteBuf) -> io::Result<()>,
) -> io::Result<()> {
    let before = queue.len();
    if before == 0 && queue.tail().capacity() == 0 {
        queue.lend(take());
    }
    encode(queue).inspect_err(|_| queue.truncate(before))
}

/// Gives an empty queue's buffer back to the loop.
#[inline]
pub(super) fn release(queue: &mut WriteBuf) {
    let storage = queue.take_storage();
    if storage.capacity() > 0 {
        give_back(storage);
    }
}

/// Lends memory to read into. `AsyncRead` needs it initialised, and zeroing a connection's own
/// buffer for each read would cost more than copying what arrives.
#[inline]
pub(super) fn with_scratch<T>(read: impl FnOnce(&mut [u8]) -> T) -> T {
    let mut scratch = SCRATCH.take();
    scratch.resize(READ_SIZE + PAGE, 0);
    // On some processors the kernel's copy is several times slower just past the start of a page.
    let start = (PAGE + PAGE / 2 - scratch.as_ptr().addr() % PAGE) % PAGE;
    let result = read(&mut scratch[start..start + READ_SIZE]);
    SCRATCH.set(scratch);
    result
}
