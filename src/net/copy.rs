//! Copying two streams to each other.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use futures_io::{AsyncRead, AsyncWrite};

use super::delivery::AsChannel;
use super::pipes::SparePipes;
use super::scratch;
use crate::event_loop::budget;
use crate::sys::zero_copy::Pipe;

/// After a transfer of this size the next is spliced. For less, a copy is cheaper.
const BULK: usize = 16 * 1024;

/// Copies `a` to `b` and `b` to `a` until both have reached EOF. Returns the two byte counts, in
/// that order.
///
/// When one side reaches EOF the other is closed for writing, and the opposite direction goes on.
/// A direction holds only what its writer has not taken yet, at most 64 KiB, so a slow reader slows
/// its writer down. Between channels, [`relay`](super::relay) costs less, and ends more carefully.
///
/// ```no_run
/// use loopgroup::net::{TcpChannel, copy_bidirectional};
///
/// async fn relay(client: TcpChannel) -> std::io::Result<()> {
///     let upstream = TcpChannel::connect("localhost:5432").await?;
///     copy_bidirectional(client, upstream).await?;
///     Ok(())
/// }
/// ```
///
/// # Errors
///
/// Fails if either stream does, but first passes on what that stream had already sent: a server
/// may well answer and close before it has read all. Meanwhile input that can no longer be
/// delivered is read and dropped, since its sender may not read until it has written.
///
/// # Cancel safety
///
/// Dropping the future loses what has been read and not written.
pub async fn copy_bidirectional<A, B>(a: A, b: B) -> io::Result<(u64, u64)>
where
    A: AsyncRead + AsyncWrite + Unpin,
    B: AsyncRead + AsyncWrite + Unpin,
{
    let (a, b) = (
        RelayEnd(a, AsChannel::unknown()),
        RelayEnd(b, AsChannel::unknown()),
    );
    let mut copier = Copier::new(a, b, false);
    poll_fn(|cx| copier.poll(cx)).await
}

pub(super) struct RelayEnd<S>(pub(super) S, pub(super) AsChannel<S>);

/// Both directions between two streams.
pub(super) struct Copier<A, B> {
    pub(super) a: RelayEnd<A>,
    pub(super) b: RelayEnd<B>,
    there: Direction,
    back: Direction,
    swapped: bool,
    /// Whether the EOF that follows a reset counts as that reset. The system tells of one only once,
    /// and a write may have been the first to hear.
    remembers_resets: bool,
}

impl<A, B> Copier<A, B>
where
    A: AsyncRead + AsyncWrite + Unpin,
    B: AsyncRead + AsyncWrite + Unpin,
{
    pub(super) fn new(a: RelayEnd<A>, b: RelayEnd<B>, remembers_resets: bool) -> Self {
        Self {
            a,
            b,
            there: Direction::new(),
            back: Direction::new(),
            swapped: false,
            remembers_resets,
        }
    }

    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(u64, u64)>> {
        // The two take turns at going first, since the first may use up the task's budget.
        self.swapped = !self.swapped;
        let Self {
            a, b, there, back, ..
        } = self;
        for goes_back in [self.swapped, !self.swapped] {
            if goes_back {
                back.reader_was_reset = self.remembers_resets && there.writer_was_reset();
                back.advance(cx, b, a)?;
            } else {
                there.reader_was_reset = self.remembers_resets && back.writer_was_reset();
                there.advance(cx, a, b)?;
            }
        }
        if !(there.is_over() && back.is_over()) {
            return Poll::Pending;
        }
        let failure = there.write_error.take().or(back.write_error.take());
        Poll::Ready(failure.map_or(Ok((there.copied, back.copied)), Err))
    }

    pub(super) fn copied(&self) -> u64 {
        self.there.copied + self.back.copied
    }

    /// What has become of the output to `a`, and of that to `b`.
    pub(super) fn outputs(&self) -> [RelayOutput; 2] {
        [(&self.back, &self.there), (&self.there, &self.back)].map(|(to, from)| match to.stage {
            _ if to.has_write_failed || matches!(from.stage, Stage::Flushing) => {
                RelayOutput::Broken
            }
            Stage::Ended => RelayOutput::Whole,
            _ => RelayOutput::CutShort,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum RelayOutput {
    Whole,
    CutShort,
    /// Its own stream has failed.
    Broken,
}

struct Direction {
    unwritten: Unwritten,
    /// Whether the last transfer was large.
    is_bulk: bool,
    pipes: Option<Arc<SparePipes>>,
    copied: u64,
    stage: Stage,
    read_error: Option<io::Error>,
    write_error: Option<io::Error>,
    has_write_failed: bool,
    reader_was_reset: bool,
}

enum Unwritten {
    Nothing,
    Copied(Bytes),
    Spliced(Pipe, usize),
}

enum Stage {
    Copying {
        flushed: bool,
    },
    /// The reader has reached EOF.
    Closing,
    /// The reader has failed. A close would pass for the end of a complete stream.
    Flushing,
    /// The writer has failed.
    Discarding,
    Ended,
}

impl Direction {
    fn new() -> Self {
        Self {
            unwritten: Unwritten::Nothing,
            is_bulk: false,
            pipes: None,
            copied: 0,
            stage: Stage::Copying { flushed: true },
            read_error: None,
            write_error: None,
            has_write_failed: false,
            reader_was_reset: false,
        }
    }

    fn writer_was_reset(&self) -> bool {
        (self.write_error.as_ref()).is_some_and(|it| it.kind() == io::ErrorKind::ConnectionReset)
    }

    /// Whether it will pass nothing more on.
    fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Discarding | Stage::Ended)
    }

    /// Gets as far as it can without waiting. A read error ends the whole relay, so it is returned.
    fn advance(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut RelayEnd<impl AsyncRead + Unpin>,
        to: &mut RelayEnd<impl AsyncWrite + Unpin>,
    ) -> io::Result<()> {
        let Poll::Ready(written) = self.poll_copy(cx, from, to) else {
            return Ok(());
        };
        if let Some(error) = self.read_error.take() {
            return Err(error);
        }
        if let Err(error) = written {
            (self.write_error, self.has_write_failed) = (Some(error), true);
            (self.stage, self.unwritten) = (Stage::Discarding, Unwritten::Nothing);
        }
        if let Stage::Discarding = self.stage {
            match scratch::poll_discard(&mut from.0, cx) {
                Poll::Ready(Ok(0) | Err(_)) => self.stage = Stage::Ended,
                // One buffer a poll, since no writer holds an endless reader back any more.
                Poll::Ready(Ok(_)) => cx.waker().wake_by_ref(),
                Poll::Pending => {}
            }
        }
        Ok(())
    }

    /// Resolves when there is nothing more to write, or with the writer's error.
    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut RelayEnd<impl AsyncRead + Unpin>,
        to: &mut RelayEnd<impl AsyncWrite + Unpin>,
    ) -> Poll<io::Result<()>> {
        loop {
            match self.stage {
                Stage::Copying { .. } if !matches!(self.unwritten, Unwritten::Nothing) => {
                    ready!(self.poll_write_rest(cx, to))?;
                }
                Stage::Copying { flushed } => {
                    if self.poll_transfer(cx, from, to)?.is_pending() {
                        // The reader may be waiting for an answer to what a buffering writer holds.
                        if !flushed && matches!(self.unwritten, Unwritten::Nothing) {
                            ready!(Pin::new(&mut to.0).poll_flush(cx))?;
                            self.stage = Stage::Copying { flushed: true };
                        }
                        return Poll::Pending;
                    }
                }
                Stage::Closing => {
                    ready!(Pin::new(&mut to.0).poll_close(cx))?;
                    self.stage = Stage::Ended;
                }
                Stage::Flushing => return Pin::new(&mut to.0).poll_flush(cx),
                Stage::Discarding | Stage::Ended => return Poll::Ready(Ok(())),
            }
        }
    }

    /// Reads once. What the writer does not take straight from the loop's buffer is kept.
    fn poll_transfer(
        &mut self,
        cx: &mut Context<'_>,
        from: &mut RelayEnd<impl AsyncRead + Unpin>,
        to: &mut RelayEnd<impl AsyncWrite + Unpin>,
    ) -> Poll<io::Result<()>> {
        match ready!(self.poll_splice(cx, from, to)) {
            Ok(0) => {}
            spliced => {
                self.note_read(spliced);
                return Poll::Ready(Ok(()));
            }
        }
        scratch::lend(scratch::SIZE, |buf| {
            let read = ready!(Pin::new(&mut from.0).poll_read(cx, buf));
            let mut rest = &buf[..self.note_read(read)];
            if rest.is_empty() {
                return Poll::Ready(Ok(()));
            }
            let written = Pin::new(&mut to.0).poll_write(cx, rest)?;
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
    fn poll_splice<A, B>(
        &mut self,
        cx: &mut Context<'_>,
        from: &RelayEnd<A>,
        to: &RelayEnd<B>,
    ) -> Poll<io::Result<usize>> {
        let is_worth_it = self.is_bulk && to.1.plain_tcp(&to.0).is_some();
        let Some(source) = from.1.plain_tcp(&from.0).filter(|_| is_worth_it) else {
            return Poll::Ready(Ok(0));
        };
        let pipes = self.pipes.get_or_insert_with(SparePipes::of_this_thread);
        let spliced = source.poll_take_directly(cx, |socket| {
            let Some(pipe) = pipes.take() else {
                return Ok(0);
            };
            let count = pipe.fill_from(socket)?;
            match count {
                0 => pipes.give_back(pipe),
                _ => self.unwritten = Unwritten::Spliced(pipe, count),
            }
            Ok(count)
        });
        if let Poll::Ready(Ok(count)) = spliced {
            budget::spend_on_bytes(count);
        }
        spliced
    }

    fn poll_write_rest(
        &mut self,
        cx: &mut Context<'_>,
        to: &mut RelayEnd<impl AsyncWrite + Unpin>,
    ) -> Poll<io::Result<()>> {
        let (count, left) = match &mut self.unwritten {
            Unwritten::Nothing => return Poll::Ready(Ok(())),
            Unwritten::Copied(bytes) => {
                let count = ready!(Pin::new(&mut to.0).poll_write(cx, bytes))?;
                bytes.advance(count);
                (count, bytes.len())
            }
            Unwritten::Spliced(pipe, left) => {
                let gone = || io::Error::other("a channel has stopped being plain TCP in a relay");
                let target = to.1.plain_tcp(&to.0).ok_or_else(gone)?;
                let count = ready!(target.poll_send_directly(cx, |it| pipe.drain_to(it, *left)))?;
                (target.event_loop().shared.counters.zero_copy_bytes).add(count);
                *left -= count;
                (count, *left)
            }
        };
        if left == 0
            && let Unwritten::Spliced(pipe, _) =
                std::mem::replace(&mut self.unwritten, Unwritten::Nothing)
            && let Some(pipes) = &self.pipes
        {
            pipes.give_back(pipe);
        }
        Poll::Ready(self.note_written(count))
    }

    /// Returns how many bytes there are to pass on.
    fn note_read(&mut self, read: io::Result<usize>) -> usize {
        match read {
            Ok(0) if self.reader_was_reset => {
                return self.note_read(Err(io::ErrorKind::ConnectionReset.into()));
            }
            Ok(0) => self.stage = Stage::Closing,
            Ok(count) => {
                self.is_bulk = count >= BULK;
                return count;
            }
            Err(error) => (self.stage, self.read_error) = (Stage::Flushing, Some(error)),
        }
        0
    }

    fn note_written(&mut self, count: usize) -> io::Result<()> {
        self.copied += count as u64;
        self.stage = Stage::Copying { flushed: false };
        match count {
            0 => Err(io::ErrorKind::WriteZero.into()),
            _ => Ok(()),
        }
    }
}
