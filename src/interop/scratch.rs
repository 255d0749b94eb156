//! Reading on behalf of a caller whose buffer is uninitialized.
//!
//! `futures_io` reads into initialized bytes only. Zeroing the caller's buffer would cost its whole
//! size on every poll, even on one that finds nothing. Reading into the thread's own buffer and
//! copying from there costs only the bytes that arrived.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};

use futures_io::AsyncRead;

const SIZE: usize = 64 * 1024;

thread_local! {
    /// There is more than one only where adapters are nested, as for TLS inside an HTTP tunnel.
    static SPARE: RefCell<Vec<Box<[u8]>>> = const { RefCell::new(Vec::new()) };
}

/// Reads at most `room` bytes and passes them to `deliver`. It gets none at EOF.
#[inline]
pub(super) fn poll_read<R: AsyncRead + ?Sized>(
    reader: Pin<&mut R>,
    cx: &mut Context<'_>,
    room: usize,
    deliver: impl FnOnce(&[u8]),
) -> Poll<io::Result<()>> {
    let spare = SPARE.with_borrow_mut(Vec::pop);
    let mut scratch = spare.unwrap_or_else(|| vec![0; SIZE].into());
    let window = &mut scratch[..room.min(SIZE)];
    let read = reader
        .poll_read(cx, window)
        .map_ok(|len| deliver(&window[..len]));
    SPARE.with_borrow_mut(|spare| spare.push(scratch));
    read
}
