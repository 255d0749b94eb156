//! Relaying two streams to each other.

use std::future::poll_fn;
use std::io;
use std::ops::Range;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

const BUFFER_SIZE: usize = 16 * 1024;

/// Copies `a` to `b` and `b` to `a` until both have reached EOF. Returns the two byte counts, in
/// that order.
///
/// When one side reaches EOF the other is closed for writing, and the opposite direction goes on.
/// Each direction has one buffer of 16 KiB, so a slow reader slows its writer down.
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
/// Dropping the future loses what is in the buffers.
pub async fn copy_bidirectional<A, B>(mut a: A, mut b: B) -> io::Result<(u64, u64)>
where
    A: AsyncRead + AsyncWrite + Unpin,
    B: AsyncRead + AsyncWrite + Unpin,
{
    let (mut there, mut back) = (Direction::new(), Direction::new());
    let mut swapped = false;
    poll_fn(|cx| {
        // The two take turns at going first, since the first may use up the task's budget.
        swapped = !swapped;
        if swapped {
            back.advance(cx, Pin::new(&mut b), Pin::new(&mut a))?;
        }
        there.advance(cx, Pin::new(&mut a), Pin::new(&mut b))?;
        if !swapped {
            back.advance(cx, Pin::new(&mut b), Pin::new(&mut a))?;
        }
        if !(there.is_over() && back.is_over()) {
            return Poll::Pending;
        }
        let failure = there.write_error.take().or(back.write_error.take());
        Poll::Ready(failure.map_or(Ok((there.copied, back.copied)), Err))
    })
    .await
}

struct Direction {
    buffer: Box<[u8]>,
    unwritten: Range<usize>,
    copied: u64,
    stage: Stage,
    read_error: Option<io::Error>,
    write_error: Option<io::Error>,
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
            buffer: vec![0; BUFFER_SIZE].into(),
            unwritten: 0..0,
            copied: 0,
            stage: Stage::Copying { flushed: true },
            read_error: None,
            write_error: None,
        }
    }

    /// Whether it will pass nothing more on.
    fn is_over(&self) -> bool {
        matches!(self.stage, Stage::Discarding | Stage::Ended)
    }

    /// Gets as far as it can without waiting. A read error ends the whole relay, so it is returned.
    fn advance(
        &mut self,
        cx: &mut Context<'_>,
        mut from: Pin<&mut impl AsyncRead>,
        to: Pin<&mut impl AsyncWrite>,
    ) -> io::Result<()> {
        let Poll::Ready(written) = self.poll_copy(cx, from.as_mut(), to) else {
            return Ok(());
        };
        if let Some(error) = self.read_error.take() {
            return Err(error);
        }
        if let Err(error) = written {
            self.write_error = Some(error);
            self.stage = Stage::Discarding;
        }
        if let Stage::Discarding = self.stage {
            match from.poll_read(cx, &mut self.buffer) {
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
        mut from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<()>> {
        loop {
            match &mut self.stage {
                Stage::Copying { flushed } if !self.unwritten.is_empty() => {
                    let unwritten = &self.buffer[self.unwritten.clone()];
                    let count = ready!(to.as_mut().poll_write(cx, unwritten))?;
                    if count == 0 {
                        return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
                    }
                    self.unwritten.start += count;
                    self.copied += count as u64;
                    *flushed = false;
                }
                Stage::Copying { flushed } => match from.as_mut().poll_read(cx, &mut self.buffer) {
                    Poll::Ready(Ok(0)) => self.stage = Stage::Closing,
                    Poll::Ready(Ok(count)) => self.unwritten = 0..count,
                    Poll::Ready(Err(error)) => {
                        self.read_error = Some(error);
                        self.stage = Stage::Flushing;
                    }
                    Poll::Pending => {
                        // The reader may be waiting for an answer to what a buffering writer holds.
                        if !*flushed {
                            ready!(to.as_mut().poll_flush(cx))?;
                            *flushed = true;
                        }
                        return Poll::Pending;
                    }
                },
                Stage::Closing => {
                    ready!(to.as_mut().poll_close(cx))?;
                    self.stage = Stage::Ended;
                }
                Stage::Flushing => return to.poll_flush(cx),
                Stage::Discarding | Stage::Ended => return Poll::Ready(Ok(())),
            }
        }
    }
}
