//! Limiting the rate at which streams are read and written.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use futures_io::{AsyncRead, AsyncWrite};

use super::info::{Channel, channel_through};
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::sync::lock;
use crate::time::{self, Sleep};

/// The most that a stream gets in one turn.
const LARGEST_SHARE: usize = 64 * 1024;
/// What a reader asks for at first, and at least. It cannot know how much there is to read.
const SMALLEST_READ: usize = 1024;

/// A number of bytes a second, for [`Throttled`] streams. Clones share it, on any loops.
///
/// Streams that wait take turns in the order in which they came, each with at most one burst, or
/// 64 KiB if that is less.
#[derive(Clone, Debug)]
pub struct RateLimit(Arc<Schedule>);

#[derive(Debug)]
struct Schedule {
    bytes_per_second: u64,
    burst: usize,
    /// When all the bytes that have been promised would have passed, at the steady rate.
    booked_until: Mutex<Option<Instant>>,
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
            booked_until: Mutex::new(None),
        }))
    }

    fn time_for(&self, bytes: usize) -> Duration {
        let nanos = (bytes as u128 * 1_000_000_000).div_ceil(self.0.bytes_per_second.into());
        Duration::from_nanos(nanos.try_into().unwrap_or(u64::MAX))
    }

    /// Promises `bytes`, and returns how long after `now` they may pass.
    fn book(&self, bytes: usize, now: Instant) -> Duration {
        let mut booked_until = lock(&self.0.booked_until);
        let until = after(
            booked_until.map_or(now, |it| it.max(now)),
            self.time_for(bytes),
        );
        *booked_until = Some(until);
        (until - now).saturating_sub(self.time_for(self.0.burst))
    }

    fn give_back(&self, booked: usize, used: usize) {
        if used < booked
            && let Some(until) = &mut *lock(&self.0.booked_until)
        {
            let unused = self.time_for(booked) - self.time_for(used);
            *until = until.checked_sub(unused).unwrap_or(*until);
        }
    }
}

/// A stream that is read and written no faster than its limits allow.
///
/// It holds no buffer: a read or a write waits, or moves fewer bytes, and so the peer or the writer
/// feels backpressure. To timeouts, that wait looks like the peer's own slowness.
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
    /// How much the next read asks for: twice what the last got.
    appetite: usize,
}

impl<C> Throttled<C> {
    /// Wraps `stream`, with no limit yet.
    pub fn new(stream: C) -> Self {
        Self {
            stream,
            reading: Throttle::default(),
            writing: Throttle::default(),
            appetite: SMALLEST_READ,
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
    /// How many bytes are promised, and by how many of the limits.
    bytes: usize,
    booked: usize,
    wait: Option<Sleep>,
}

impl Throttle {
    fn add(&mut self, limit: RateLimit) {
        let rate = limit.0.bytes_per_second;
        self.settle(0);
        let slower = self
            .limits
            .partition_point(|it| it.0.bytes_per_second <= rate);
        self.limits.insert(slower, limit);
    }

    /// Runs `io` with the number of bytes that it may move, of those `wanted`.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        wanted: usize,
        io: impl FnOnce(&mut Context<'_>, usize) -> Poll<io::Result<usize>>,
    ) -> Poll<io::Result<usize>> {
        if self.limits.is_empty() || wanted == 0 {
            return io(cx, usize::MAX);
        }
        if self.booked == 0 {
            let bursts = self.limits.iter().map(|limit| limit.0.burst);
            self.bytes = bursts.fold(wanted.min(LARGEST_SHARE), usize::min);
        }
        loop {
            if let Some(wait) = &mut self.wait {
                ready!(Pin::new(wait).poll(cx));
                self.wait = None;
            }
            let Some(limit) = self.limits.get(self.booked) else {
                break;
            };
            let delay = limit.book(self.bytes, time::now());
            self.booked += 1;
            if !delay.is_zero() {
                self.wait = Some(time::sleep(delay));
                local::with(|local| local.shared().counters.throttled.increment());
            }
        }
        let moved = io(cx, self.bytes);
        // What is kept while the stream waits could be spent in a burst beyond the limit's.
        self.settle(if let Poll::Ready(Ok(count)) = moved {
            count
        } else {
            0
        });
        moved
    }

    fn settle(&mut self, used: usize) {
        let booked = &self.limits[..std::mem::take(&mut self.booked)];
        (booked.iter()).for_each(|limit| limit.give_back(self.bytes, used));
        self.wait = None;
    }
}

impl Drop for Throttle {
    fn drop(&mut self) {
        self.settle(0);
    }
}

impl<C: Channel> Channel for Throttled<C> {
    channel_through!(this => &this.stream);
}

impl<C: AsyncRead + Unpin> AsyncRead for Throttled<C> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        let count = ready!(
            this.reading
                .poll(cx, this.appetite.min(buf.len()), |cx, most| {
                    let len = buf.len().min(most);
                    Pin::new(&mut this.stream).poll_read(cx, &mut buf[..len])
                })
        )?;
        this.appetite = count.saturating_mul(2).max(SMALLEST_READ);
        Poll::Ready(Ok(count))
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
