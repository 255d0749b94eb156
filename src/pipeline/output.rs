//! The bytes that have been encoded and not yet written.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Buf;
use futures_io::AsyncWrite;

use super::pool;
use crate::codec::WriteBuf;

/// Has `encode` add to a write queue: all that it wants to, or on an error or a panic nothing.
#[inline]
pub(super) fn append(
    queue: &mut WriteBuf,
    encode: impl FnOnce(&mut WriteBuf) -> io::Result<()>,
) -> io::Result<()> {
    let before = queue.len();
    if before == 0 && queue.tail().capacity() == 0 {
        queue.lend(pool::take());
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
#[inline(always)]
pub(super) fn release(queue: &mut WriteBuf) {
    let storage = queue.take_storage();
    if storage.capacity() > 0 {
        pool::give_back(storage);
    }
}

/// One write, of as much of the queue as the transport takes. Returns how much that was.
#[inline]
pub(super) fn poll_write_some(
    cx: &mut Context<'_>,
    transport: Pin<&mut impl AsyncWrite>,
    queue: &mut WriteBuf,
) -> Poll<io::Result<usize>> {
    let count = if queue.chunk().len() == queue.len() {
        ready!(transport.poll_write(cx, queue.chunk()))?
    } else {
        let mut slices = [IoSlice::new(&[]); 64];
        let filled = queue.chunks_vectored(&mut slices);
        ready!(transport.poll_write_vectored(cx, &slices[..filled]))?
    };
    queue.advance(count);
    Poll::Ready(if count == 0 {
        Err(io::ErrorKind::WriteZero.into())
    } else {
        Ok(count)
    })
}
