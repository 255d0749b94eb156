//! The buffers that a loop's thread lends to whichever connection has bytes.
//!
//! There are two kinds. A read goes to the scratch buffer, because `AsyncRead` wants initialised
//! bytes: zeroing a caller's buffer would cost its whole size on every poll, and copying from the
//! scratch costs only the bytes that arrived. Bytes that are being decoded or gathered lie in a
//! growable buffer, which goes back once it is empty.

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::BytesMut;
use futures_io::AsyncRead;

/// The most that one read takes.
pub(crate) const SIZE: usize = 64 * 1024;
const PAGE: usize = 4096;
/// A growable buffer that has grown beyond this goes back to the allocator.
pub(crate) const LARGEST_KEPT: usize = 4 * SIZE;
const MOST_KEPT: usize = 16;

/// `SIZE` bytes of plaintext fit in this as TLS records.
const LARGEST_LOAN: usize = SIZE + PAGE;

type Scratch = [u8; LARGEST_LOAN + PAGE];

thread_local! {
    static SCRATCH: Cell<Option<Box<Scratch>>> = const { Cell::new(None) };
    /// Further scratch buffers, which are needed only where readers are nested, as for HTTP over TLS.
    static SPARE: RefCell<Vec<Box<Scratch>>> = const { RefCell::new(Vec::new()) };
    static GROWABLE: RefCell<Vec<BytesMut>> = const { RefCell::new(Vec::new()) };
}

/// Reads at most `room` bytes and passes them to `deliver`. It gets none at EOF.
#[inline]
pub(crate) fn poll_read<R: AsyncRead + ?Sized, T>(
    reader: Pin<&mut R>,
    cx: &mut Context<'_>,
    room: usize,
    deliver: impl FnOnce(&[u8]) -> T,
) -> Poll<io::Result<T>> {
    lend(room.min(SIZE), |window| {
        let read = reader.poll_read(cx, window);
        read.map_ok(|len| deliver(&window[..len]))
    })
}

/// Calls `read` with a buffer of at most `room` bytes.
#[inline]
pub(crate) fn lend<T>(room: usize, read: impl FnOnce(&mut [u8]) -> T) -> T {
    // A `block_on` in the destructor of another thread-local may find this one gone.
    let first = SCRATCH.try_with(Cell::take).ok().flatten();
    let mut scratch = first.unwrap_or_else(take_spare);
    // On some processors the kernel's copy is several times slower just past the start of a page.
    let mid_page = (PAGE + PAGE / 2 - scratch.as_ptr().addr() % PAGE) % PAGE;
    let read = read(&mut scratch[mid_page..][..room.min(LARGEST_LOAN)]);
    if let Ok(Some(inner)) = SCRATCH.try_with(|first| first.replace(Some(scratch))) {
        keep_spare(inner);
    }
    read
}

#[inline(never)]
fn take_spare() -> Box<Scratch> {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop());
    spare.ok().flatten().unwrap_or_else(allocate)
}

#[inline(never)]
fn keep_spare(scratch: Box<Scratch>) {
    let _ = SPARE.try_with(|spare| spare.borrow_mut().push(scratch));
}

fn allocate() -> Box<Scratch> {
    // `Box::new` would build it on the stack.
    let zeroed = vec![0; size_of::<Scratch>()].try_into();
    zeroed.expect("it has that length")
}

/// Reads once, throws the bytes away and counts them.
pub(crate) fn poll_discard(
    reader: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
) -> Poll<io::Result<usize>> {
    poll_read(Pin::new(reader), cx, SIZE, <[u8]>::len)
}

/// Writes `bytes`, and consumes what is taken.
#[cfg(any(feature = "hyper", feature = "rustls", feature = "websocket"))]
#[inline]
pub(crate) fn poll_write_all(
    writer: &mut (impl futures_io::AsyncWrite + Unpin),
    cx: &mut Context<'_>,
    bytes: &mut impl bytes::Buf,
) -> Poll<io::Result<()>> {
    while bytes.has_remaining() {
        match std::task::ready!(Pin::new(&mut *writer).poll_write(cx, bytes.chunk()))? {
            0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
            count => bytes.advance(count),
        }
    }
    Poll::Ready(Ok(()))
}

/// An empty buffer, most often with room in it.
#[inline]
pub(crate) fn take() -> BytesMut {
    let spare = GROWABLE.try_with(|spare| spare.borrow_mut().pop());
    spare.ok().flatten().unwrap_or_default()
}

#[inline]
pub(crate) fn give_back(mut buffer: BytesMut) {
    buffer.clear();
    if buffer.capacity() > LARGEST_KEPT {
        return;
    }
    let _ = GROWABLE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < MOST_KEPT {
            spare.push(buffer);
        }
    });
}

/// Moves bytes that have to wait into a buffer of their own size, if theirs is much larger.
#[cfg(feature = "hyper")]
pub(crate) fn shrink(buffer: &mut BytesMut) {
    if buffer.capacity() > 2 * buffer.len() {
        let exact = BytesMut::from(&buffer[..]);
        give_back(std::mem::replace(buffer, exact));
    }
}
