//! A stream that waits for its [rate limits](RateLimit) before it reads or writes.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_io::{AsyncRead, AsyncWrite};

use super::rate_limit::{RateLimit, SMALLEST_SHARE, Turn};
use crate::net::{Channel, ChannelInfo, PlainTcp};

/// A stream that is read and written no faster than its limits allow.
///
/// It holds no buffer: a read or a write waits, or moves fewer bytes, and so the peer or the writer
/// feels backpressure. To timeouts, that wait looks like the peer's own slowness. A read that waits does
/// not notice a close either, so throttle a pool's lease, as `&mut *lease`, and not the connection that lies in it.
///
/// ```
/// use loopgroup::net::{RateLimit, TcpChannel, Throttled};
///
/// /// 1 MB a second for each client, and whatever `all` allows for them together.
/// fn throttle(client: TcpChannel, all: &RateLimit) -> Throttled<TcpChannel> {
///     Throttled::new(client).write_limit(RateLimit::new(1_000_000)).write_limit(all.clone())
/// }
/// ```
///
/// # Panics
///
/// A read or a write panics if it has to wait for a limit on a thread that runs no loop.
#[derive(Debug)]
pub struct Throttled<C> {
    stream: C,
    reading: Throttle,
    writing: Throttle,
    /// How much the next read asks for: twice what the last got, if that seems to have left some.
    next_read_size: Option<usize>,
}

impl<C> Throttled<C> {
    /// Wraps `stream`, with no limit yet.
    pub fn new(stream: C) -> Self {
        Self {
            stream,
            reading: Throttle::default(),
            writing: Throttle::default(),
            next_read_size: None,
        }
    }

    /// Adds a limit on reading. All that are added hold.
    #[must_use]
    pub fn read_limit(mut self, limit: RateLimit) -> Self {
        self.reading.add(limit);
        self
    }

    /// Adds a limit on writing. All that are added hold.
    #[must_use]
    pub fn write_limit(mut self, limit: RateLimit) -> Self {
        self.writing.add(limit);
        self
    }

    /// The stream.
    pub fn get_ref(&self) -> &C {
        &self.stream
    }

    /// The stream, with no limits any more.
    pub fn into_inner(self) -> C {
        self.stream
    }
}

/// One direction's limits. They are waited for one after another, so that a stream which its own
/// limit holds back takes no place in a shared one.
#[derive(Debug, Default)]
struct Throttle {
    limits: Vec<RateLimit>,
    /// The size of the share that is being paid for, and how many of the limits it was asked of.
    bytes: usize,
    asked: usize,
    /// A share that was waited for is kept until it is used, since its time has gone by.
    has_waited: bool,
    turns: Vec<Turn>,
}

impl Throttle {
    fn add(&mut self, limit: RateLimit) {
        let rate = limit.bytes_per_second();
        self.turns.clear();
        self.asked = 0;
        let slower = (self.limits).partition_point(|it| it.bytes_per_second() <= rate);
        self.limits.insert(slower, limit);
    }

    fn share_of(&self, wanted: usize) -> usize {
        (self.limits.iter()).fold(wanted, |wanted, limit| limit.share(wanted))
    }

    /// Whether a share of what is `wanted` could be had with no wait.
    fn is_free_for(&self, wanted: usize) -> bool {
        let share = self.share_of(wanted);
        self.limits.iter().all(|limit| limit.is_free_for(share))
    }

    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        while let Some(turn) = self.turns.last_mut() {
            ready!(turn.poll(cx));
            self.turns.pop();
        }
        Poll::Ready(())
    }

    /// Pays for some of the bytes that are `wanted`, and runs `io` with their number.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        io: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.limits.is_empty() || wanted == 0 {
            return io(cx, usize::MAX);
        }
        ready!(self.poll_wait(cx));
        if self.asked == 0 {
            (self.bytes, self.has_waited) = (self.share_of(wanted), false);
        }
        while let Some(limit) = self.limits.get(self.asked) {
            self.asked += 1;
            if let Some(turn) = limit.take(self.bytes, false) {
                self.turns.push(turn);
                self.has_waited = true;
                ready!(self.poll_wait(cx));
            }
        }
        let moved = io(cx, self.bytes);
        let used = match moved {
            Poll::Ready(Ok(count)) => count.min(self.bytes),
            _ => 0,
        };
        if self.has_waited && used < self.bytes {
            self.bytes -= used;
        } else {
            (self.limits.iter()).for_each(|limit| limit.give_back(self.bytes, used));
            self.asked = 0;
        }
        moved
    }

    /// As `poll`, but pays afterwards, and the next call waits for that. So a reader that finds
    /// nothing takes no turn.
    fn poll_on_credit(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        io: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.limits.is_empty() || self.asked > 0 {
            return self.poll(cx, wanted, io);
        }
        ready!(self.poll_wait(cx));
        let count = ready!(io(cx, self.share_of(wanted)))?;
        if count > 0 {
            let debts = self.limits.iter().filter_map(|it| it.take(count, true));
            self.turns.extend(debts);
        }
        Poll::Ready(Ok(count))
    }
}

impl<C: Channel> Channel for Throttled<C> {
    fn info(&self) -> &ChannelInfo {
        self.stream.info()
    }

    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        let is_free = self.reading.limits.is_empty() && self.writing.limits.is_empty();
        self.stream.as_plain_tcp().filter(|_| is_free)
    }
}

impl<C: AsyncRead + Unpin> AsyncRead for Throttled<C> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let (room, next_read_size) = (buf.len(), this.next_read_size);
        let read = |cx: &mut Context<'_>, most: usize| {
            let len = room.min(most);
            let read = Pin::new(&mut this.stream).poll_read(cx, &mut buf[..len]);
            let is_full = matches!(read, Poll::Ready(Ok(count @ 1..)) if count == len);
            this.next_read_size = is_full.then(|| len.saturating_mul(2));
            read
        };
        match next_read_size {
            // A share that needs no wait is given back as far as it is not used, so the read can ask for all its room.
            Some(size) if size < room && this.reading.is_free_for(room) => {
                this.reading.poll(cx, room, read)
            }
            Some(next_read_size) => this.reading.poll(cx, next_read_size.min(room), read),
            None => this.reading.poll_on_credit(cx, SMALLEST_SHARE, read),
        }
    }
}

impl<C: Channel + Unpin> Throttled<C> {
    /// Runs `write` with as many of the `wanted` bytes as the limits allow.
    fn poll_write_some(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        write: impl FnOnce(Pin<&mut C>, &mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        let stream = Pin::new(&mut self.stream);
        let written = (self.writing).poll(cx, wanted, |cx, most| write(stream, cx, most));
        if !matches!(written, Poll::Ready(Ok(count)) if count == wanted) {
            // The connection has seen only the part that was allowed, and takes that for the whole.
            self.stream.info().note_mid_write();
        }
        written
    }
}

impl<C: Channel + AsyncWrite + Unpin> AsyncWrite for Throttled<C> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_some(cx, buf.len(), |stream, cx, most| {
            stream.poll_write(cx, &buf[..buf.len().min(most)])
        })
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let wanted = bufs.iter().map(|buf| buf.len()).sum();
        self.poll_write_some(cx, wanted, |stream, cx, mut most| {
            if most >= wanted {
                return stream.poll_write_vectored(cx, bufs);
            }
            let allowed = bufs.iter().map(|buf| {
                let len = buf.len().min(most);
                most -= len;
                IoSlice::new(&buf[..len])
            });
            stream.poll_write_vectored(cx, &allowed.collect::<Vec<_>>())
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
