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
/// Returns the first error of either stream. If that comes from a write, what that stream had
/// already sent is passed on first: a server may well answer and close before it has read all.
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
        match (&mut there.stage, &mut back.stage) {
            (Stage::Ended(first), Stage::Ended(second)) => Poll::Ready(
                first
                    .take()
                    .or(second.take())
                    .map_or(Ok((there.copied, back.copied)), Err),
            ),
            _ => Poll::Pending,
        }
    })
    .await
}

struct Direction {
    buffer: Box<[u8]>,
    unwritten: Range<usize>,
    copied: u64,
    stage: Stage,
}

enum Stage {
    Copying {
        flushed: bool,
    },
    Closing,
    /// With the writer's error, if it failed.
    Ended(Option<io::Error>),
}

enum Failure {
    Read(io::Error),
    Write(io::Error),
}

impl Direction {
    fn new() -> Self {
        Self {
            buffer: vec![0; BUFFER_SIZE].into(),
            unwritten: 0..0,
            copied: 0,
            stage: Stage::Copying { flushed: true },
        }
    }

    /// Gets as far as it can without waiting. Only a read error is returned at once.
    fn advance(
        &mut self,
        cx: &mut Context<'_>,
        from: Pin<&mut impl AsyncRead>,
        to: Pin<&mut impl AsyncWrite>,
    ) -> io::Result<()> {
        match self.poll_copy(cx, from, to) {
            Poll::Ready(Err(Failure::Read(error))) => return Err(error),
            Poll::Ready(Err(Failure::Write(error))) => self.stage = Stage::Ended(Some(error)),
            Poll::Ready(Ok(())) | Poll::Pending => {}
        }
        Ok(())
    }

    fn poll_copy(
        &mut self,
        cx: &mut Context<'_>,
        mut from: Pin<&mut impl AsyncRead>,
        mut to: Pin<&mut impl AsyncWrite>,
    ) -> Poll<Result<(), Failure>> {
        loop {
            match &mut self.stage {
                Stage::Copying { flushed } if !self.unwritten.is_empty() => {
                    let unwritten = &self.buffer[self.unwritten.clone()];
                    let count =
                        ready!(to.as_mut().poll_write(cx, unwritten)).map_err(Failure::Write)?;
                    if count == 0 {
                        return Poll::Ready(Err(Failure::Write(io::ErrorKind::WriteZero.into())));
                    }
                    self.unwritten.start += count;
                    self.copied += count as u64;
                    *flushed = false;
                }
                Stage::Copying { flushed } => match from
                    .as_mut()
                    .poll_read(cx, &mut self.buffer)
                    .map_err(Failure::Read)?
                {
                    Poll::Ready(0) => self.stage = Stage::Closing,
                    Poll::Ready(count) => self.unwritten = 0..count,
                    Poll::Pending => {
                        // The reader may be waiting for an answer to what a buffering writer holds.
                        if !*flushed {
                            ready!(to.as_mut().poll_flush(cx)).map_err(Failure::Write)?;
                            *flushed = true;
                        }
                        return Poll::Pending;
                    }
                },
                Stage::Closing => {
                    ready!(to.as_mut().poll_close(cx)).map_err(Failure::Write)?;
                    self.stage = Stage::Ended(None);
                }
                Stage::Ended(_) => return Poll::Ready(Ok(())),
            }
        }
    }
}
