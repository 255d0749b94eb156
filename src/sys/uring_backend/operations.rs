//! The operations on a stream. Each asks the stream's buffers first, and then the system.
//!
//! They wait on the same readiness as mio's. Here `READ` also means that input has been buffered,
//! and `WRITE` that the output buffer has emptied.

use std::io::{self, IoSlice, IoSliceMut, Read};
use std::task::Poll;

use super::selector::UringHandle;
use super::streams::Buffered;
use crate::sys::mio_backend::{MioContext, MioSource, MioStream, syscall};
use crate::sys::readiness::{Ready, Snapshot};

/// A stream on a loop that has a ring, for the length of one operation.
pub(crate) struct UringStream<'a, K: MioStream> {
    pub(in crate::sys) source: &'a MioSource<K::Source>,
    pub(in crate::sys) cx: MioContext<'a>,
    pub(in crate::sys) handle: &'a UringHandle,
}

/// Inlined, the usual operations would crowd the registers and the code of mio's beside them.
impl<K: MioStream> UringStream<'_, K> {
    #[inline(never)]
    pub(crate) fn poll_read(&self, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        self.source.poll_seeing(self.cx, Ready::READ, |seen| {
            self.locked(|stream| {
                stream.yield_to_flush()?;
                self.read(stream, seen, buf)
            })
        })
    }

    pub(crate) fn try_read(&self, buf: &mut [u8]) -> io::Result<usize> {
        let seen = self.cx.readiness.snapshot();
        self.source.try_io(self.cx, Ready::READ, |_| {
            self.locked(|stream| self.read(stream, seen, buf))
        })
    }

    pub(crate) fn poll_read_vectored(
        &self,
        bufs: &mut [IoSliceMut<'_>],
    ) -> Poll<io::Result<usize>> {
        self.source.poll_io(self.cx, Ready::READ, |socket| {
            self.locked(|stream| {
                stream.yield_to_flush()?;
                let Some(mut input) = stream.input()? else {
                    return syscall::read_vectored(socket, bufs)
                        .and_then(|count| unless_reset(stream, count));
                };
                input
                    .read_vectored(bufs)
                    .inspect(|count| _ = stream.consume(*count))
            })
        })
    }

    pub(crate) fn poll_peek(&self, buf: &mut [u8]) -> Poll<io::Result<usize>> {
        self.source.poll_io(self.cx, Ready::READ, |socket| {
            self.locked(|stream| match stream.input()? {
                Some(mut input) => input.read(buf),
                None => match K::peek(socket, buf)? {
                    0 => stream.send_error().map_or(Ok(0), |errno| Err(errno.into())),
                    count => Ok(count),
                },
            })
        })
    }

    pub(crate) fn poll_readable(&self) -> Poll<io::Result<()>> {
        self.source.poll_seeing(self.cx, Ready::READ, |seen| {
            self.locked(|stream| match stream.input_or_error()? {
                false if !seen.has(Ready::PEER_CLOSED) => {
                    K::peek(self.source.get_ref(), &mut [0]).map(drop)
                }
                _ => Ok(()),
            })
        })
    }

    #[inline]
    fn read(&self, stream: &mut Buffered<'_>, seen: Snapshot, buf: &mut [u8]) -> io::Result<usize> {
        if let Some(mut input) = stream.input()? {
            let count = input.read(buf)?;
            if stream.consume(count) {
                self.cx.readiness.clear(Ready::READ, seen);
            }
            return Ok(count);
        }
        let read = K::read(self.source.get_ref(), self.cx, seen, buf);
        match &read {
            _ if !self.handle.reads_ahead() => {}
            Ok(count) => stream.note_read(*count, (1..buf.len()).contains(count)),
            Err(error) => stream.note_read(0, error.kind() == io::ErrorKind::WouldBlock),
        }
        unless_reset(stream, read?)
    }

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
    pub(crate) fn poll_write(&self, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        (self.source).poll_seeing(self.cx, Ready::WRITE, |seen| self.write(seen, slices))
    }

    pub(crate) fn try_write(&self, buf: &[u8]) -> io::Result<usize> {
        let (seen, slices) = (self.cx.readiness.snapshot(), [IoSlice::new(buf)]);
        (self.source).try_io(self.cx, Ready::WRITE, |_| self.write(seen, &slices))
    }

    #[inline]
    fn write(&self, seen: Snapshot, slices: &[IoSlice<'_>]) -> io::Result<usize> {
        // Only the system can tell whether a peer that has closed is still reading.
        let may_fail = seen.has(Ready::PEER_CLOSED);
        self.locked(|stream| match (stream.write(slices, may_fail)?, slices) {
            (Some(count), _) => Ok(count),
            (None, [only]) => syscall::write(self.source.get_ref(), only),
            (None, _) => syscall::write_vectored(self.source.get_ref(), slices),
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
            true => K::shut_down_writing(self.source),
            false => Ok(()),
        }
    }

    pub(crate) fn try_flush(&self) -> io::Result<()> {
        let socket = self.source.get_ref();
        self.locked(|stream| {
            stream.send_now(|bytes| syscall::write(socket, bytes))?;
            match stream.take_owed_eof() {
                true => K::shut_down_writing(self.source),
                false => Ok(()),
            }
        })
    }

    #[inline]
    fn locked<T>(&self, code: impl FnOnce(&mut Buffered<'_>) -> T) -> T {
        (self.handle).with_stream(self.source.token(), self.source.get_ref(), code)
    }
}

fn unless_reset(stream: &mut Buffered<'_>, count: usize) -> io::Result<usize> {
    match count {
        0 => stream.check_eof().map(|()| 0),
        _ => Ok(count),
    }
}
