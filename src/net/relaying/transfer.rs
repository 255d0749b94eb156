//! One direction of a relay: from one channel's input to the other's output.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_io::{AsyncRead, AsyncWrite};

use super::pipes::{BorrowedPipe, Pipes};
use crate::event_loop::budget;
use crate::net::{Channel, buffers};

/// After a read of this size the next is spliced. For less, a copy is cheaper.
const BULK: usize = 16 * 1024;

#[derive(Default)]
pub(super) struct Transfer {
    pub(super) copied: u64,
    pub(super) stage: TransferStage,
    unwritten: Unwritten,
    is_unflushed: bool,
    /// Whether the last read was large.
    is_bulk: bool,
    pipes: Option<Arc<Pipes>>,
}

#[derive(Default)]
pub(super) enum TransferStage {
    #[default]
    Copying,
    /// The reader has reached EOF, and the writer is being closed.
    Closing,
    /// All the input has been passed on, and EOF behind it.
    Whole,
    /// The reader has failed, and the writer is being flushed. A close would pass for a whole stream.
    Flushing(io::Error),
    /// The reader has failed, and what it had sent has been passed on.
    ReadFailed(io::Error),
    /// The writer has failed. Input is thrown away until it ends, since its sender may not read until it has written.
    WriteFailed { error: io::Error, discards: bool },
}

#[derive(Default)]
enum Unwritten {
    #[default]
    Nothing,
    Copied(Bytes),
    Spliced(BorrowedPipe, usize),
}

impl Transfer {
    /// Whether a reset of the reader would show in a read that is waiting.
    pub(super) fn is_reading(&self) -> bool {
        matches!(self.stage, TransferStage::Copying) && matches!(self.unwritten, Unwritten::Nothing)
    }

    /// Gets as far as it can without waiting.
    pub(super) fn advance(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl Channel + AsyncRead + Unpin),
        to: &mut (impl Channel + AsyncWrite + Unpin),
    ) {
        if let Poll::Ready(written) = self.poll_copy(cx, from, to) {
            self.unwritten = Unwritten::Nothing;
            self.stage = match (std::mem::take(&mut self.stage), written) {
                (TransferStage::Flushing(error), _) => TransferStage::ReadFailed(error),
                (_, Err(error)) => TransferStage::WriteFailed {
                    error,
                    discards: true,
                },
                (TransferStage::Closing, Ok(())) => TransferStage::Whole,
                (ended, Ok(())) => ended,
            };
        }
        if let TransferStage::WriteFailed {
            discards: discards @ true,
            ..
        } = &mut self.stage
        {
            match buffers::poll_discard(from, cx) {
                Poll::Ready(Ok(0) | Err(_)) => *discards = false,
                // One buffer a poll, since no writer holds an endless reader back any more.
                Poll::Ready(Ok(_)) => cx.waker().wake_by_ref(),
                Poll::Pending => {}
            }
        }
    }

    /// Resolves when there is nothing more to write, or with the writer's error.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl Channel + AsyncRead + Unpin),
        to: &mut (impl Channel + AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        while let TransferStage::Copying = self.stage {
            if !self.is_reading() {
                ready!(self.poll_write_rest(cx, to))?;
            } else if self.poll_read(cx, from, to)?.is_pending() {
                // The reader may be waiting for an answer to what a buffering writer holds.
                if self.is_unflushed && self.is_reading() {
                    ready!(Pin::new(to).poll_flush(cx))?;
                    self.is_unflushed = false;
                }
                return Poll::Pending;
            }
        }
        match self.stage {
            TransferStage::Closing => Pin::new(to).poll_close(cx),
            TransferStage::Flushing(_) => Pin::new(to).poll_flush(cx),
            _ => Poll::Ready(Ok(())),
        }
    }

    /// Reads once. What the writer does not take straight from the loop's buffer is kept.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut (impl Channel + AsyncRead + Unpin),
        to: &mut (impl Channel + AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        match ready!(self.poll_splice(cx, from, to)) {
            Ok(0) => {}
            spliced => {
                self.note_read(spliced);
                return Poll::Ready(Ok(()));
            }
        }
        buffers::lend(buffers::SIZE, |buf| {
            let read = ready!(Pin::new(from).poll_read(cx, buf));
            let mut rest = &buf[..self.note_read(read)];
            if rest.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let written = Pin::new(to).poll_write(cx, rest)?;
            if let Poll::Ready(count) = written {
                self.note_written(count)?;
                rest.advance(count);
            }
            if !rest.is_empty() {
                self.unwritten = Unwritten::Copied(Bytes::copy_from_slice(rest));
            }
            written.map(|_| Ok(()))
        })
    }

    /// Moves input into a pipe. Gives 0 if a read is called for instead.
    fn poll_splice(
        &mut self,
        cx: &mut Context<'_>,
        from: &impl Channel,
        to: &impl Channel,
    ) -> Poll<io::Result<usize>> {
        let is_worth_it = self.is_bulk && to.as_plain_tcp().is_some();
        let Some(source) = from.as_plain_tcp().filter(|_| is_worth_it) else {
            return Poll::Ready(Ok(0));
        };
        let pipes = self.pipes.get_or_insert_with(Pipes::of_this_thread);
        let count = ready!(source.0.poll_take_directly(cx, |socket| {
            let Some(pipe) = pipes.lend() else {
                return Ok(0);
            };
            let count = pipe.get().fill_from(socket)?;
            match count {
                0 => pipe.give_back(),
                _ => self.unwritten = Unwritten::Spliced(pipe, count),
            }
            Ok(count)
        }))?;
        budget::spend_on_bytes(count);
        Poll::Ready(Ok(count))
    }

    fn poll_write_rest(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut (impl Channel + AsyncWrite + Unpin),
    ) -> Poll<io::Result<()>> {
        let (count, left) = match &mut self.unwritten {
            Unwritten::Nothing => return Poll::Ready(Ok(())),
            Unwritten::Copied(bytes) => {
                let count = ready!(Pin::new(to).poll_write(cx, bytes))?;
                bytes.advance(count);
                (count, bytes.len())
            }
            Unwritten::Spliced(pipe, left) => {
                let gone = || io::Error::other("a channel has stopped being plain TCP in a relay");
                let target = to.as_plain_tcp().ok_or_else(gone)?.0;
                let count =
                    ready!(target.poll_send_directly(cx, |it| pipe.get().drain_to(it, *left)))?;
                to.info().note_spliced(count);
                *left -= count;
                (count, *left)
            }
        };
        if left == 0
            && let Unwritten::Spliced(pipe, _) = std::mem::take(&mut self.unwritten)
        {
            pipe.give_back();
        }
        Poll::Ready(self.note_written(count))
    }

    /// Returns how many bytes there are to pass on.
    fn note_read(&mut self, read: io::Result<usize>) -> usize {
        match read {
            Ok(0) => self.stage = TransferStage::Closing,
            Ok(count) => {
                self.is_bulk = count >= BULK;
                return count;
            }
            Err(error) => self.stage = TransferStage::Flushing(error),
        }
        0
    }

    fn note_written(&mut self, count: usize) -> io::Result<()> {
        self.copied += count as u64;
        self.is_unflushed = true;
        match count {
            0 => Err(io::ErrorKind::WriteZero.into()),
            _ => Ok(()),
        }
    }
}
