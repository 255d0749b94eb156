//! The operations on a stream. Each asks the stream's buffers first, and then the system.
//!
//! [`Socket`](crate::sys::Socket) tries them by the same rule as mio's. Here `READ` also means that input has been buffered,
//! and `WRITE` that the output buffer has emptied.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::task::Poll;

use super::entry::StreamEntry;
use super::selector::UringHandle;
use crate::sys::mio_backend::{MioContext, MioSource, StreamKind, syscall};
use crate::sys::readiness::{Ready, Snapshot};

/// A stream on a loop that has a ring, for the length of one operation.
pub(crate) struct UringStream<'a, K: StreamKind> {
    pub(in crate::sys) source: &'a MioSource<K::Source>,
    pub(in crate::sys) cx: MioContext<'a>,
    pub(in crate::sys) handle: &'a UringHandle,
}

/// The common operations are never inlined, since they would take registers from mio's path in the caller.
impl<K: StreamKind> UringStream<'_, K> {
    /// If it `may_yield`, it can fail with `Interrupted`, as [`StreamEntry::yield_to_flush`] explains.
    #[inline(never)]
    pub(crate) fn read(
        &self,
        seen: Snapshot,
        buf: &mut [u8],
        may_yield: bool,
    ) -> io::Result<usize> {
        self.locked(|stream| {
            if may_yield {
                stream.yield_to_flush()?;
            }
            if let Some(mut input) = stream.input()? {
                let count = input.read(buf)?;
                if stream.consume(count) {
                    self.cx.readiness.clear(Ready::READ, seen);
                }
                return Ok(count);
            }
            let read = K::read(self.socket(), self.cx.readiness, seen, buf);
            match &read {
                _ if !self.handle.reads_ahead() => {}
                Ok(count) => stream.note_read(*count, (1..buf.len()).contains(count)),
                Err(error) => stream.note_read(0, error.kind() == io::ErrorKind::WouldBlock),
            }
            stream.unless_reset(read?)
        })
    }

    pub(crate) fn read_vectored(&self, bufs: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        self.locked(|stream| {
            stream.yield_to_flush()?;
            let Some(mut input) = stream.input()? else {
                return stream.unless_reset(syscall::read_vectored(self.socket(), bufs)?);
            };
            let count = input.read_vectored(bufs)?;
            stream.consume(count);
            Ok(count)
        })
    }

    pub(crate) fn peek(&self, buf: &mut [u8]) -> io::Result<usize> {
        self.locked(|stream| match stream.input()? {
            Some(mut input) => input.read(buf),
            None => match K::peek(self.socket(), buf)? {
                0 => stream.send_error().map_or(Ok(0), |errno| Err(errno.into())),
                count => Ok(count),
            },
        })
    }

    /// Fails with `WouldBlock` if a read would.
    pub(crate) fn check_readable(&self, seen: Snapshot) -> io::Result<()> {
        self.locked(|stream| match stream.input_or_error()? {
            false if !seen.has(Ready::PEER_CLOSED) => K::peek(self.socket(), &mut [0]).map(drop),
            _ => Ok(()),
        })
    }

    /// Cancels the receive, and then moves the buffered input to `unread`.
    ///
    /// It leaves no waker, since a cancellation ends at the ring's next exchange or soon after.
    pub(crate) fn poll_return_input(&self, unread: &mut Vec<u8>) -> Poll<io::Result<()>> {
        self.locked(|stream| {
            if !stream.stop_receiving() {
                return Poll::Pending;
            }
            while let Some(input) = stream.input()? {
                let count = input.len();
                unread.extend_from_slice(input);
                stream.consume(count);
            }
            Poll::Ready(Ok(()))
        })
    }

    pub(crate) fn take_directly(
        &self,
        take: impl FnOnce() -> io::Result<usize>,
    ) -> io::Result<usize> {
        self.locked(|stream| match stream.input_or_error() {
            Ok(false) => take(),
            Ok(true) | Err(_) => Ok(0),
        })
    }

    #[inline(never)]
    pub(crate) fn write(&self, seen: Snapshot, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // Only the system can tell whether a peer that has closed is still reading.
        let may_fail = seen.has(Ready::PEER_CLOSED);
        self.locked(|stream| match (stream.write(slices, may_fail)?, slices) {
            (Some(count), _) => Ok(count),
            (None, [only]) => syscall::write(self.socket(), only),
            (None, _) => syscall::write_vectored(self.socket(), slices),
        })
    }

    /// Never inlined, so that mio's flush, which does nothing, is.
    #[inline(never)]
    pub(crate) fn poll_flush(&self) -> Poll<io::Result<()>> {
        loop {
            // A full socket leaves `WRITE` clear, and is no reason for a flush to wait. So the
            // buffer is asked first.
            let seen = self.cx.readiness.snapshot();
            match self.locked(|stream| stream.check_flushed()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    self.cx.readiness.clear(Ready::WRITE, seen);
                    std::task::ready!(self.cx.poll_ready(Ready::WRITE))?;
                }
                result => return Poll::Ready(result),
            }
        }
    }

    pub(crate) fn shut_down_writing(&self) -> io::Result<()> {
        match self.locked(|stream| stream.end_output()) {
            true => syscall::shut_down_writing(self.socket()),
            false => Ok(()),
        }
    }

    pub(crate) fn try_flush(&self) -> io::Result<()> {
        self.locked(|stream| {
            stream.send_now(|bytes| syscall::write(self.socket(), bytes))?;
            match stream.take_owed_eof() {
                true => syscall::shut_down_writing(self.socket()),
                false => Ok(()),
            }
        })
    }

    /// A receive in the ring keeps the socket open after its descriptor is closed, until the loop's next turn
    /// cancels it. Meanwhile the system would go on sending output that has been given up, and an EOF behind it.
    pub(crate) fn reset_if_receiving(&self) {
        if self.locked(|stream| stream.is_receiving()) {
            // Disconnecting resets at once. If the system refuses, the close still resets.
            let _ = rustix::net::connect_unspec(self.socket());
        }
    }

    #[inline]
    fn socket(&self) -> &K::Source {
        self.source.get_ref()
    }

    #[inline]
    fn locked<T>(&self, code: impl FnOnce(&mut StreamEntry<'_>) -> T) -> T {
        (self.handle).with_stream(self.source.token(), self.socket(), code)
    }
}
