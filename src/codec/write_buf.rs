//! The queue of bytes that wait to be written.

use std::collections::VecDeque;
use std::io::IoSlice;
use std::{fmt, mem};

use bytes::{Buf, Bytes, BytesMut};

/// Below this size a copy costs less than another slice in a vectored write.
pub(super) const COPY_LIMIT: usize = 4096;
/// From this size on, bytes that have to wait keep the tail's storage, since little of that is then wasted.
const KEPT_IN_PLACE: usize = 64 * 1024;
/// Waiting bytes are joined into one chunk up to this size, so that a chunk's own cost stays small.
const JOIN_LIMIT: usize = 1024;

/// Outbound bytes, gathered for one vectored write.
///
/// ```text
/// Buf::advance <- | chunk | chunk | chunk | tail | <- put_slice, put_shared
/// ```
///
/// Small writes are copied together into the tail. A large [`Bytes`] becomes a chunk of its own,
/// with no copy. Read the bytes back, in order, through [`Buf`].
///
/// ```
/// use std::io::IoSlice;
///
/// use bytes::{Buf, Bytes};
/// use loopgroup::codec::WriteBuf;
///
/// let mut output = WriteBuf::new();
/// output.put_slice(b"$100000");
/// output.put_slice(b"\r\n");
/// output.put_shared(Bytes::from(vec![0; 100_000]));
///
/// let mut slices = [IoSlice::new(&[]); 8];
/// assert_eq!(output.chunks_vectored(&mut slices), 2);
/// assert_eq!(*slices[0], *b"$100000\r\n");
/// ```
#[derive(Default)]
pub struct WriteBuf {
    /// Boxed on first use, since every connection has a `WriteBuf` and most send nothing large.
    queue: Option<Box<Queue>>,
    tail: BytesMut,
}

/// The bytes before the tail.
#[derive(Default)]
struct Queue {
    /// No chunk is empty.
    chunks: VecDeque<Bytes>,
    /// The sum of the chunks' lengths.
    len: usize,
}

impl WriteBuf {
    /// Creates an empty buffer, without allocating.
    pub fn new() -> Self {
        Self::default()
    }

    /// Appends a copy of `bytes`.
    #[inline]
    pub fn put_slice(&mut self, bytes: &[u8]) {
        self.tail.extend_from_slice(bytes);
    }

    /// Appends `bytes`, without a copy if it is large (at present, 4 KiB or more).
    #[inline]
    pub fn put_shared(&mut self, bytes: Bytes) {
        self.put_owned(bytes);
    }

    /// Returns the end of the buffer, to append to with [`BufMut`](bytes::BufMut) or `write!`.
    ///
    /// It may already hold earlier frames: leave those bytes alone.
    #[inline]
    pub fn tail(&mut self) -> &mut BytesMut {
        &mut self.tail
    }

    /// Returns the number of bytes held.
    #[inline]
    pub fn len(&self) -> usize {
        self.queued() + self.tail.len()
    }

    /// Returns whether no bytes are held.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Like `put_shared`, but spares a small value the conversion, which may allocate.
    // With calls along this path, encoding 32 bytes takes three times as long.
    #[inline(always)]
    pub(crate) fn put_owned(&mut self, bytes: impl AsRef<[u8]> + Into<Bytes>) {
        if bytes.as_ref().len() < COPY_LIMIT {
            self.put_slice(bytes.as_ref());
        } else {
            self.put_chunk(bytes.into());
        }
    }

    /// Like `put_shared`, but spares small bytes the change of their reference count.
    #[inline]
    pub(crate) fn put_cloned(&mut self, bytes: &Bytes) {
        match bytes.len() {
            ..COPY_LIMIT => self.put_slice(bytes),
            _ => self.put_chunk(bytes.clone()),
        }
    }

    /// All the bytes in one piece, which takes a copy only if they are in several.
    pub(crate) fn into_bytes(mut self) -> Bytes {
        match self.queue {
            None => self.tail.freeze(),
            Some(_) => self.take_whole(),
        }
    }

    /// Takes all the bytes out in one piece. The tail's storage stays, unless they fill much of it.
    #[inline]
    pub(super) fn take_whole(&mut self) -> Bytes {
        let whole = match self.queue.take().map(|queue| queue.chunks) {
            None if self.tail.len() >= KEPT_IN_PLACE => mem::take(&mut self.tail).freeze(),
            None => Bytes::copy_from_slice(&self.tail),
            Some(mut chunks) if chunks.len() == 1 && self.tail.is_empty() => {
                mem::take(&mut chunks[0])
            }
            Some(chunks) => {
                let parts = chunks.iter().map(Bytes::as_ref).chain([&self.tail[..]]);
                Vec::from_iter(parts).concat().into()
            }
        };
        self.tail.clear();
        whole
    }

    /// Keeps only the first `len` bytes.
    pub(crate) fn truncate(&mut self, len: usize) {
        self.tail.truncate(len.saturating_sub(self.queued()));
        if let Some(queue) = &mut self.queue {
            queue.truncate(len);
        }
    }

    /// Makes the capacity of `storage` the tail, unless the tail holds bytes. Whichever of the two
    /// is not used is dropped.
    #[inline]
    pub(crate) fn lend(&mut self, mut storage: BytesMut) {
        if self.tail.is_empty() {
            storage.clear();
            self.tail = storage;
        }
    }

    /// Returns the tail's storage, and keeps any bytes in about as much memory as they need. An empty
    /// buffer is left with no heap memory.
    #[inline]
    pub(crate) fn take_storage(&mut self) -> BytesMut {
        if self.tail.len() >= KEPT_IN_PLACE {
            let tail = mem::take(&mut self.tail).freeze();
            self.queue.get_or_insert_default().push(tail);
        } else if !self.tail.is_empty() {
            self.copy_tail_to_queue();
        } else if self.queue.as_ref().is_some_and(|queue| queue.len == 0) {
            self.queue = None;
        }
        let mut storage = mem::take(&mut self.tail);
        // Partial writes and chunks eat capacity from the front. Asking for more wins it back, and
        // fails only if there is none to win.
        let _ = storage.try_reclaim(storage.capacity() + 1);
        storage
    }

    fn put_chunk(&mut self, chunk: Bytes) {
        if self.tail.len() >= COPY_LIMIT {
            let tail = self.tail.split().freeze();
            self.queue.get_or_insert_default().push(tail);
        } else if !self.tail.is_empty() {
            // A header must not keep all of the tail's storage alive while its body waits.
            self.copy_tail_to_queue();
        }
        self.queue.get_or_insert_default().push(chunk);
    }

    fn copy_tail_to_queue(&mut self) {
        let (queue, tail) = (self.queue.get_or_insert_default(), &mut self.tail);
        let is_small = |last: &mut Bytes| last.len() + tail.len() <= JOIN_LIMIT;
        let last = queue.chunks.pop_back_if(is_small).unwrap_or_default();
        queue.len -= last.len();
        queue.push([&last[..], &tail[..]].concat().into());
        tail.clear();
    }

    #[inline]
    fn queued(&self) -> usize {
        self.queue.as_ref().map_or(0, |queue| queue.len)
    }
}

impl Buf for WriteBuf {
    #[inline]
    fn remaining(&self) -> usize {
        self.len()
    }

    #[inline]
    fn chunk(&self) -> &[u8] {
        match self.queue.as_ref().and_then(|queue| queue.chunks.front()) {
            Some(chunk) => chunk,
            None => &self.tail,
        }
    }

    fn chunks_vectored<'a>(&'a self, dst: &mut [IoSlice<'a>]) -> usize {
        let chunks = self.queue.iter().flat_map(|queue| &queue.chunks);
        let tail = (!self.tail.is_empty()).then_some(&self.tail[..]);
        let mut filled = 0;
        for (slot, bytes) in dst.iter_mut().zip(chunks.map(Bytes::as_ref).chain(tail)) {
            *slot = IoSlice::new(bytes);
            filled += 1;
        }
        filled
    }

    #[inline]
    fn advance(&mut self, count: usize) {
        let len = self.len();
        assert!(
            count <= len,
            "cannot advance by {count} bytes in a buffer of {len}"
        );
        let from_tail = count.saturating_sub(self.queued());
        if let Some(queue) = &mut self.queue {
            queue.advance(count - from_tail);
        }
        if from_tail == self.tail.len() {
            // Unlike advancing, this keeps the capacity.
            self.tail.clear();
        } else {
            self.tail.advance(from_tail);
        }
    }
}

impl fmt::Debug for WriteBuf {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteBuf")
            .field("len", &self.len())
            .finish_non_exhaustive()
    }
}

impl Queue {
    fn push(&mut self, chunk: Bytes) {
        self.len += chunk.len();
        self.chunks.push_back(chunk);
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(first) = self.chunks.front_mut() {
            if count < first.len() {
                return first.advance(count);
            }
            count -= first.len();
            self.chunks.pop_front();
        }
    }

    fn truncate(&mut self, len: usize) {
        let mut excess = self.len.saturating_sub(len);
        self.len -= excess;
        while let Some(last) = self.chunks.back_mut() {
            if excess < last.len() {
                return last.truncate(last.len() - excess);
            }
            excess -= last.len();
            self.chunks.pop_back();
        }
    }
}

#[cfg(test)]
mod tests;
