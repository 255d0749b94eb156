//! The search for a frame's terminator, resumed across reads.

use std::ops::Range;
use std::{io, mem};

use bytes::{Buf, Bytes, BytesMut};

use super::{FrameError, end_input};

/// The result of one search, in offsets from the start of the bytes searched.
pub(super) enum Terminator {
    /// The first terminator.
    At(Range<usize>),
    /// There is none yet, and whatever arrives next, none will start before this offset.
    NotBefore(usize),
}

/// Enforces the limit for codecs whose frames end at a terminator, and remembers how far the
/// search has got.
#[derive(Clone, Debug)]
pub(super) struct Scanner {
    max: usize,
    /// Bytes at the front of the buffer in which no terminator starts.
    searched: usize,
    /// Bytes dropped of an over-long frame that has not ended yet. Zero for any other frame.
    discarded: u64,
}

impl Scanner {
    pub(super) const fn new(max: usize) -> Self {
        Self {
            max,
            searched: 0,
            discarded: 0,
        }
    }

    /// Finds the terminator of the frame at the front of `src`. The caller consumes both.
    // Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
    #[inline(always)]
    pub(super) fn scan(
        &mut self,
        src: &mut BytesMut,
        search: impl Fn(&[u8]) -> Terminator,
    ) -> io::Result<Option<Range<usize>>> {
        if self.discarded > 0 && !self.discard(src, search(src)) {
            return Ok(None);
        }
        let from = mem::take(&mut self.searched).min(src.len());
        match search(&src[from..]).after(from) {
            Terminator::At(range) if range.start <= self.max => Ok(Some(range)),
            Terminator::NotBefore(offset) if offset <= self.max => {
                self.searched = offset;
                Ok(None)
            }
            too_far => {
                self.discard(src, too_far);
                Err(self.too_long())
            }
        }
    }

    /// Ends the input, once `scan` has found no further frame.
    pub(super) fn finish<T>(&mut self, src: &mut BytesMut) -> io::Result<Option<T>> {
        self.searched = 0;
        end_input(src, mem::take(&mut self.discarded))
    }

    /// Like `finish`, but the end of the input counts as the terminator of what is left.
    pub(super) fn take_rest(&mut self, src: &mut BytesMut) -> io::Result<Option<Bytes>> {
        self.searched = 0;
        let rest = src.split().freeze();
        // A frame that is being discarded has had its error.
        if mem::take(&mut self.discarded) > 0 || rest.is_empty() {
            Ok(None)
        } else if rest.len() > self.max {
            Err(self.too_long())
        } else {
            Ok(Some(rest))
        }
    }

    #[cold]
    fn too_long(&self) -> io::Error {
        // How much more has arrived depends on the reads, and the error must not.
        let (size, limit) = (self.max as u64 + 1, self.max);
        FrameError::TooLong { size, limit }.into()
    }

    /// Drops what `src` holds of an over-long frame, and returns whether that frame has ended.
    #[cold]
    fn discard(&mut self, src: &mut BytesMut, terminator: Terminator) -> bool {
        match terminator {
            Terminator::At(range) => {
                src.advance(range.end);
                self.discarded = 0;
                true
            }
            Terminator::NotBefore(offset) => {
                src.advance(offset);
                self.discarded += offset as u64;
                false
            }
        }
    }
}

impl Terminator {
    #[inline]
    fn after(self, skipped: usize) -> Self {
        match self {
            Self::At(range) => Self::At(skipped + range.start..skipped + range.end),
            Self::NotBefore(offset) => Self::NotBefore(skipped + offset),
        }
    }
}

/// In few bytes, a search that is inlined is over before `memchr` has chosen its routine.
// Forced inlining along this path cuts a line's cost from 3,524 instructions to 3,280.
#[inline(always)]
pub(super) fn find_byte(byte: u8, bytes: &[u8]) -> Option<usize> {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() <= 1024
        && let Some(finder) = memchr::arch::x86_64::sse2::memchr::One::new(byte)
    {
        return finder.find(bytes);
    }
    memchr::memchr(byte, bytes)
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;
    use crate::codec::{delimiter, lines};

    const SIZE: usize = 10_000;

    /// Counts the bytes searched while an unfinished frame of `byte` arrives a byte at a time.
    fn bytes_searched(byte: u8, max: usize, search: impl Fn(&[u8]) -> Terminator) -> usize {
        let count = Cell::new(0);
        let mut scanner = Scanner::new(max);
        let mut src = BytesMut::new();
        for _ in 0..SIZE {
            src.extend_from_slice(&[byte]);
            let found = scanner.scan(&mut src, |bytes| {
                count.set(count.get() + bytes.len());
                search(bytes)
            });
            assert!(!matches!(found, Ok(Some(_))));
        }
        count.get()
    }

    #[test]
    fn a_frame_arriving_a_byte_at_a_time_takes_linear_work() {
        for max in [SIZE, SIZE / 2] {
            assert_eq!(bytes_searched(b'a', max, lines::search), SIZE);
            assert_eq!(
                bytes_searched(b'a', max, |bytes| delimiter::search(bytes, b"##!")),
                SIZE
            );
        }
    }

    #[test]
    fn only_a_possible_start_of_the_terminator_is_searched_again() {
        for max in [SIZE, SIZE / 2] {
            assert!(bytes_searched(b'\r', max, lines::search) <= 2 * SIZE);
            assert!(
                bytes_searched(b'#', max, |bytes| delimiter::search(bytes, b"##!")) <= 3 * SIZE
            );
        }
    }
}
