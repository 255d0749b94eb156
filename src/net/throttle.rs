//! Limiting the rate at which streams are read and written.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_io::{AsyncRead, AsyncWrite};

use super::info::{Channel, PlainTcp, channel_through};
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::sync::lock;
use crate::time::{self, Sleep};

/// The most that a stream gets in one turn.
const LARGEST_SHARE: usize = 64 * 1024;
/// And the least, however many wait. It is also what a reader may take before it has paid.
const SMALLEST_SHARE: usize = 1024;

/// A number of bytes a second, for [`Throttled`] streams. Clones share it, on any loops.
///
/// Streams that wait take turns in the order in which they came. They split one burst between them, in
/// shares of 1 to 64 KiB. So with many streams, each waits about as long as 1 KiB for all of them takes,
/// and their timeouts must be longer than that.
///
/// Each stream may be one share ahead of the limit: a reader pays for its first KiB afterwards, and a
/// writer keeps a share that its peer had no room for.
#[derive(Clone, Debug)]
pub struct RateLimit(Arc<Schedule>);

#[derive(Debug)]
struct Schedule {
    bytes_per_second: u64,
    burst: usize,
    queue: Mutex<Bookings>,
}

#[derive(Debug, Default)]
struct Bookings {
    /// When all the bytes that have been promised would have passed, at the steady rate.
    booked_until: Option<Instant>,
    waiters: usize,
}

impl RateLimit {
    /// A limit whose burst is a tenth of a second's bytes.
    ///
    /// # Panics
    ///
    /// Panics if `bytes_per_second` is zero.
    #[track_caller]
    pub fn new(bytes_per_second: u64) -> Self {
        let burst = usize::try_from(bytes_per_second.div_ceil(10));
        Self::with_burst(bytes_per_second, burst.unwrap_or(usize::MAX))
    }

    /// A limit that lets `burst` bytes pass at once after a pause, however long that was.
    ///
    /// # Panics
    ///
    /// Panics if either number is zero.
    #[track_caller]
    pub fn with_burst(bytes_per_second: u64, burst: usize) -> Self {
        assert!(
            bytes_per_second > 0 && burst > 0,
            "a rate limit is {bytes_per_second} bytes a second with a burst of {burst}: both must be at least 1"
        );
        Self(Arc::new(Schedule {
            bytes_per_second,
            burst,
            queue: Mutex::default(),
        }))
    }

    fn time_for(&self, bytes: usize) -> Duration {
        let nanos = (bytes as u128 * 1_000_000_000).div_ceil(self.0.bytes_per_second.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    fn share(&self) -> usize {
        let even = self.0.burst / (lock(&self.0.queue).waiters + 1);
        even.clamp(SMALLEST_SHARE, LARGEST_SHARE).min(self.0.burst)
    }

    /// Promises `bytes`. Returns how long after `now` they may pass, and where their booking ends.
    fn book(&self, bytes: usize, now: Instant) -> (Duration, Instant) {
        let booked_until = &mut lock(&self.0.queue).booked_until;
        let until = after(
            booked_until.map_or(now, |it| it.max(now)),
            self.time_for(bytes),
        );
        *booked_until = Some(until);
        (
            (until - now).saturating_sub(self.time_for(self.0.burst)),
            until,
        )
    }

    fn give_back(&self, booked: usize, used: usize) {
        if used < booked
            && let Some(until) = &mut lock(&self.0.queue).booked_until
        {
            let unused = self.time_for(booked) - self.time_for(used);
            *until = until.checked_sub(unused).unwrap_or(*until);
        }
    }
}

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
    /// How many bytes are promised, and by how many of the limits. Once all have, they are paid for.
    bytes: usize,
    booked: usize,
    /// What was waited for is kept until it is used. Given back, its time would be booked twice.
    has_waited: bool,
    wait: Option<Sleep>,
    place: Option<QueuePlace>,
}

/// A booking that is being waited for.
#[derive(Debug)]
struct QueuePlace(RateLimit, Instant);

impl Drop for QueuePlace {
    fn drop(&mut self) {
        lock(&self.0.0.queue).waiters -= 1;
    }
}

impl Throttle {
    fn add(&mut self, limit: RateLimit) {
        let rate = limit.0.bytes_per_second;
        self.cancel();
        let slower = (self.limits).partition_point(|it| it.0.bytes_per_second <= rate);
        self.limits.insert(slower, limit);
    }

    fn share_of(&self, wanted: usize) -> usize {
        self.limits
            .iter()
            .map(RateLimit::share)
            .fold(wanted, usize::min)
    }

    fn poll_wait(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if let Some(wait) = &mut self.wait {
            ready!(Pin::new(wait).poll(cx));
            (self.wait, self.place) = (None, None);
        }
        Poll::Ready(())
    }

    fn begin_wait(&mut self, delay: Duration) {
        self.wait = Some(time::sleep(delay));
        local::with(|local| local.shared().counters.throttle_waits.increment());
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
        if self.booked == 0 {
            (self.bytes, self.has_waited) = (self.share_of(wanted), false);
        }
        while let Some(limit) = self.limits.get(self.booked) {
            let (delay, until) = limit.book(self.bytes, time::now());
            self.booked += 1;
            if !delay.is_zero() {
                lock(&limit.0.queue).waiters += 1;
                (self.place, self.has_waited) = (Some(QueuePlace(limit.clone(), until)), true);
                self.begin_wait(delay);
                ready!(self.poll_wait(cx));
            }
        }
        let moved = io(cx, self.bytes);
        let used = if let Poll::Ready(Ok(count)) = moved {
            count.min(self.bytes)
        } else {
            0
        };
        if self.has_waited && used < self.bytes {
            self.bytes -= used;
        } else {
            (self.limits.iter()).for_each(|limit| limit.give_back(self.bytes, used));
            self.booked = 0;
        }
        moved
    }

    /// As `poll`, but pays afterwards, and the next call waits for that. So a reader that finds
    /// nothing has booked nothing.
    fn poll_on_credit(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        io: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.limits.is_empty() || self.booked > 0 {
            return self.poll(cx, wanted, io);
        }
        ready!(self.poll_wait(cx));
        let count = ready!(io(cx, self.share_of(wanted)))?;
        let delays = self
            .limits
            .iter()
            .map(|limit| limit.book(count, time::now()).0);
        if let Some(delay) = delays.max().filter(|delay| count > 0 && !delay.is_zero()) {
            self.begin_wait(delay);
        }
        Poll::Ready(Ok(count))
    }

    /// Only the last booking can be taken back, since those behind any other keep their times.
    fn cancel(&mut self) {
        if let Some(QueuePlace(limit, until)) = &self.place.take()
            && lock(&limit.0.queue).booked_until == Some(*until)
        {
            limit.give_back(self.bytes, 0);
        }
        (self.booked, self.wait) = (0, None);
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        self.cancel();
    }
}

impl<C: Channel> Channel for Throttled<C> {
    channel_through!(this => &this.stream);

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
            Some(next_read_size) => this.reading.poll(cx, next_read_size.min(room), read),
            None => this.reading.poll_on_credit(cx, SMALLEST_SHARE, read),
        }
    }
}

impl<C: AsyncWrite + Unpin> AsyncWrite for Throttled<C> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self {
            stream, writing, ..
        } = self.get_mut();
        writing.poll(cx, buf.len(), |cx, most| {
            Pin::new(stream).poll_write(cx, &buf[..buf.len().min(most)])
        })
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self {
            stream, writing, ..
        } = self.get_mut();
        let wanted = bufs.iter().map(|buf| buf.len()).sum();
        writing.poll(cx, wanted, |cx, mut most| {
            if most >= wanted {
                return Pin::new(stream).poll_write_vectored(cx, bufs);
            }
            let allowed = bufs.iter().map(|buf| {
                let len = buf.len().min(most);
                most -= len;
                IoSlice::new(&buf[..len])
            });
            Pin::new(stream).poll_write_vectored(cx, &allowed.collect::<Vec<_>>())
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_close(cx)
    }
}
