//! The buffers that a loop's thread lends to whichever connection has bytes.

use std::cell::RefCell;
use std::io;

use bytes::BytesMut;

use crate::codec::WriteBuf;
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

/// Has `encode` add to a write queue: all that it wants to, or on an error or a panic nothing.
#[inline]
pub(super) fn append(
    queue: &mut WriteBuf,
    encode: impl FnOnce(&mut WriteBuf) -> io::Result<()>,
) -> io::Result<()> {
    let before = queue.len();
    if before == 0 && queue.tail().capacity() == 0 {
        queue.lend(take());
    }
    let mut undo = Undo {
        queue,
        keep: Some(before),
    };
    encode(undo.queue)?;
    undo.keep = None;
    Ok(())
}

/// A panic may end only the writer's task, while the channel goes on.
struct Undo<'a> {
    queue: &'a mut WriteBuf,
    keep: Option<usize>,
}

impl Drop for Undo<'_> {
    #[inline]
    fn drop(&mut self) {
        if let Some(len) = self.keep {
            self.queue.truncate(len);
        }
    }
}

/// Gives an empty queue's buffer back to the loop.
#[inline]
pub(super) fn release(queue: &mut WriteBuf) {
    let storage = queue.take_storage();
    if storage.capacity() > 0 {
        give_back(storage);
    }
}
