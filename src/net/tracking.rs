//! Every read, write and flush of a connection passes its result through here.
//!
//! That is how the [connection](super::connection) counts its bytes, and learns that it is broken or that a write
//! is unfinished. A write that waits starts the [stall deadline](super::stall).

use std::io::{self, ErrorKind};
use std::task::{Context, Poll, Waker};

use super::close_reason::CloseReason;
use super::connection::flag;
use super::info::ChannelInfo;
use crate::event_loop::budget;
use crate::io_error::Doing;
use crate::sys::Ready;

impl ChannelInfo {
    /// Returns whether the caller is to track the connection, which it is if nothing beneath it does.
    pub(crate) fn begin_tracking(&self) -> bool {
        self.raise(flag::TRACKED) & flag::TRACKED == 0
    }

    /// For a stream that is not a socket: resolves once the connection has been abandoned.
    pub(crate) fn poll_abandoned(&self, waker: &Waker) -> Poll<io::Error> {
        // Such a stream is never ready, so only the stop that `abandon` sets ends this wait.
        (self.0.readiness.poll(Ready::READ, waker, self.0.reader())).map(|_| self.reset_error())
    }

    /// Notes the result of a read into a buffer that had `room`.
    #[inline]
    pub(crate) fn track_read(&self, room: usize, read: io::Result<usize>) -> io::Result<usize> {
        match read {
            Ok(0) if room > 0 => self.note_eof().map(|()| 0),
            Ok(count) => {
                self.count(count, &self.0.bytes_read, |it| &it.read_off_loop);
                Ok(count)
            }
            Err(error) => Err(self.note_error(error)),
        }
    }

    /// The system reports a broken connection once, perhaps to a write, and then only gives EOF.
    #[cold]
    fn note_eof(&self) -> io::Result<()> {
        match self.close_reason().filter(|_| self.has(flag::BROKEN)) {
            Some(CloseReason::Stalled) => return Err(ErrorKind::TimedOut.into()),
            Some(_) => return Err(ErrorKind::ConnectionReset.into()),
            None => self.raise(flag::INPUT_ENDED),
        };
        Ok(())
    }

    /// Notes the result of a write that offered `len` bytes, and keeps the stall deadline if it waits.
    #[inline]
    pub(crate) fn track_write(
        &self,
        cx: &mut Context<'_>,
        len: usize,
        written: Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        match written {
            Poll::Ready(written) => Poll::Ready(self.track_try_write(len, written)),
            Poll::Pending => {
                self.note_mid_write();
                self.track_flush(cx, Poll::Pending)
            }
        }
    }

    /// A writer waits for room. If it gives up, its output is not whole.
    pub(super) fn note_mid_write(&self) {
        self.raise(flag::MID_WRITE);
    }

    #[inline]
    pub(super) fn track_try_write(
        &self,
        len: usize,
        written: io::Result<usize>,
    ) -> io::Result<usize> {
        let count = written.map_err(|error| self.note_error(error))?;
        self.count(count, &self.0.bytes_written, |it| &it.written_off_loop);
        if count < len || self.has(flag::MID_WRITE | flag::BLOCKED) {
            std::hint::cold_path();
            self.note_uneven_write(count, len);
        }
        Ok(count)
    }

    /// Counts bytes that the system has moved to the socket from a file or a pipe.
    pub(super) fn note_spliced(&self, count: usize) {
        self.count(count, &self.0.bytes_written, |it| &it.written_off_loop);
        self.event_loop().shared.counters.zero_copy_bytes.add(count);
    }

    /// For a write that was short, or that followed one which was short or had to wait.
    #[inline(never)]
    fn note_uneven_write(&self, count: usize, len: usize) {
        if count < len {
            self.note_mid_write();
        } else if count > 0 {
            self.lower(flag::MID_WRITE);
        }
        if count > 0 {
            self.end_stall();
        }
    }

    /// Notes the result of an operation that waits until the peer has made room, such as a flush.
    pub(crate) fn track_flush<T>(
        &self,
        cx: &mut Context<'_>,
        flushed: Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        match flushed {
            // The task waits for its budget, and not for the peer.
            Poll::Pending if budget::has_refused() => Poll::Pending,
            Poll::Pending => self.poll_stall(cx).map(Err),
            Poll::Ready(flushed) => {
                if !self.has(flag::MID_WRITE) {
                    self.end_stall();
                }
                Poll::Ready(flushed.map_err(|error| self.note_error(error)))
            }
        }
    }

    /// Records what an error says of the connection, and gives the error back.
    #[cold]
    pub(super) fn note_error(&self, error: io::Error) -> io::Error {
        match error.kind() {
            _ if self.ends_in_reset() => {}
            ErrorKind::ConnectionReset => {
                self.note_closing(CloseReason::PeerReset);
                self.raise(flag::BROKEN);
            }
            // The peer had sent EOF before its reset, so the input is whole.
            ErrorKind::BrokenPipe if !self.has(flag::OUTPUT_ENDED) => {
                self.note_closing(CloseReason::PeerReset);
            }
            ErrorKind::TimedOut | ErrorKind::HostUnreachable | ErrorKind::NetworkUnreachable => {
                self.note_closing(CloseReason::Stalled);
                self.raise(flag::BROKEN);
                let cause = || "the peer has stopped taking output, or has vanished".to_owned();
                return Err::<(), _>(error).doing(cause).unwrap_err();
            }
            _ => {}
        }
        error
    }
}
