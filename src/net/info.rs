//! What a channel shares with its loop and with the clones of its [`ChannelInfo`].
//!
//! This file has the data and the channel's identity. [`connection`](super::connection) has the
//! rules by which a connection's part of the data changes.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex, OnceLock};
use std::task::Waker;
use std::time::{Duration, Instant};
use std::{fmt, io};

use bytes::BytesMut;

use super::addresses::Addresses;
use super::attributes::Attributes;
use super::delivery::Delivery;
use crate::event_loop::{EventLoop, EventSource, local};
use crate::sys::{ReaderSlot, Readiness, Ready, Serial, SocketLink};
use crate::time::{self, Sleep};

/// A number that no other channel in the process has. Later channels have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(u64);

impl fmt::Display for ChannelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ChannelId {
    /// A number below `count`. Steps of the golden ratio spread any run of ids evenly over those.
    pub(crate) fn place_among(self, count: usize) -> usize {
        let fraction = self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48;
        ((fraction * count as u64) >> 16) as usize
    }

    /// How long this channel may live. It is within the last tenth of `max_age`, so that channels do not all end at once.
    pub(crate) fn lifetime(self, max_age: Duration) -> Duration {
        max_age - max_age / (10 << 16) * self.place_among(1 << 16) as u32
    }
}

/// A channel's id, addresses, loop and attributes, and for a connection its counters, its stall
/// timeout and why it closed.
///
/// Clones share all of that, work on any thread, and do not keep the channel open.
#[derive(Clone)]
pub struct ChannelInfo(pub(super) Arc<ChannelShared>);

/// One allocation for each channel. With its reference counts it is 168 bytes, and one more word
/// would cost 16. What every read and write uses comes first, to lie on the fewest cache lines.
#[repr(C)]
pub(super) struct ChannelShared {
    pub(super) readiness: Readiness,
    reader: LoopReader,
    id: ChannelId,
    event_loop: EventLoop,
    pub(super) bytes_read: AtomicU64,
    pub(super) bytes_written: AtomicU64,
    /// The stall timeout. Zero stands for none.
    pub(super) stall_millis: AtomicU32,
    /// The constants in [`connection::flag`](super::connection::flag).
    pub(super) flags: AtomicU16,
    /// Zero, or one more than the index of a `CloseReason`.
    pub(super) reason: AtomicU8,
    addresses: Addresses,
    /// When the channel was made, in nanoseconds from `EPOCH`, since an `Instant` takes two words.
    opened: i64,
    pub(super) socket: SocketLink,
    pub(super) extras: OnceLock<Box<ChannelExtras>>,
}

/// What most channels never need.
#[derive(Default)]
pub(super) struct ChannelExtras {
    attributes: Attributes,
    /// What other threads than the loop's have added to `bytes_read` and `bytes_written`.
    pub(super) read_off_loop: AtomicU64,
    pub(super) written_off_loop: AtomicU64,
    /// Output that a wrapper left behind when it was dropped, and that the back end has not taken yet.
    pub(super) handed_over: Mutex<BytesMut>,
    /// While a write waits for the peer: when output last moved, and the timer for the next look.
    pub(super) stall: Mutex<Option<Box<(Delivery, Sleep)>>>,
    /// The tasks that wait for the socket to be closed.
    pub(super) awaiting_close: Mutex<Vec<Waker>>,
}

/// The attribute that changes a channel's addresses. Users cannot name it.
pub(super) struct Proxied {
    pub(super) peer: SocketAddr,
    pub(super) local: SocketAddr,
}

/// Only [`ChannelShared::reader`] may touch the slot.
#[derive(Default)]
struct LoopReader(ReaderSlot);

// SAFETY: `ChannelShared::reader` lends the cell only to the thread that has entered the channel's loop.
// That is always the same thread. No two loops share an id, not even in a simulation. Only `Local::enter`
// makes an id current, and a loop has one `Local`, which is not `Send`. The reference cannot leave the
// thread, since a `Cell` is not `Sync`. The drop may be anywhere, but has the only reference, and a waker is `Send`.
#[expect(
    unsafe_code,
    reason = "an echo takes 7 locked instructions, and 11 with a lock here"
)]
unsafe impl Sync for LoopReader {}

impl ChannelShared {
    /// `None` on any thread but the loop's.
    #[inline]
    pub(super) fn reader(&self) -> Option<&ReaderSlot> {
        self.event_loop.in_event_loop().then_some(&self.reader.0)
    }
}

impl EventSource for ChannelShared {
    /// Only the loop's thread can wake the reader in the slot, so any other must have the loop repeat this call.
    #[inline]
    fn record(&self, ready: Ready, woken: &mut Vec<Waker>) {
        self.readiness.set(ready, woken);
        if ready.ends_wait_for(Ready::READ)
            && let Some(reader) = self.reader().and_then(ReaderSlot::take)
        {
            woken.push(reader);
        }
    }
}

/// The loop's time, in nanoseconds from a fixed moment. A simulation's time may be before that.
fn nanos_now() -> i64 {
    static EPOCH: LazyLock<Instant> = LazyLock::new(Instant::now);
    let (now, nanos) = (time::now(), |it: Duration| it.as_nanos().try_into());
    match now.checked_duration_since(*EPOCH) {
        Some(after) => nanos(after).unwrap_or(i64::MAX),
        None => -nanos(*EPOCH - now).unwrap_or(i64::MAX),
    }
}

impl ChannelInfo {
    /// A new identity on the current loop, for a stream that is not one of this crate's channels.
    /// [`WithInfo`](super::WithInfo) joins the two.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn new(local: Option<SocketAddr>, peer: Option<SocketAddr>) -> io::Result<Self> {
        Self::assuming(Ready::NONE, Addresses::new(local, peer))
    }

    pub(super) fn assuming(ready: Ready, addresses: Addresses) -> io::Result<Self> {
        static CHANNELS: Serial = Serial::new();
        Ok(Self(Arc::new(ChannelShared {
            readiness: Readiness::new(ready),
            reader: LoopReader::default(),
            event_loop: local::check("making a channel")?,
            id: ChannelId(CHANNELS.next() + 1),
            addresses,
            opened: nanos_now(),
            bytes_read: AtomicU64::new(0),
            bytes_written: AtomicU64::new(0),
            socket: SocketLink::default(),
            stall_millis: AtomicU32::new(0),
            flags: AtomicU16::new(0),
            reason: AtomicU8::new(0),
            extras: OnceLock::new(),
        })))
    }

    /// A number that no other channel in the process has.
    #[inline]
    pub fn id(&self) -> ChannelId {
        self.0.id
    }

    /// The loop that the channel belongs to for life.
    #[inline]
    pub fn event_loop(&self) -> &EventLoop {
        &self.0.event_loop
    }

    /// How long ago the channel was made. It goes on growing after the channel has closed.
    pub fn age(&self) -> Duration {
        let nanos = nanos_now().saturating_sub(self.0.opened);
        Duration::from_nanos(nanos.try_into().unwrap_or(0))
    }

    /// The address at the other end of a TCP channel. It stays known after the peer has gone.
    ///
    /// Once a [PROXY header](super::Peekable::read_proxy_header) has named the client, this is the
    /// client, and the local address is the one that it connected to.
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        let named = self.proxied().map(|ends| ends.peer);
        named.or_else(|| self.socket_peer_addr())
    }

    /// The address at the other end of the socket itself, which may be a proxy's.
    pub fn socket_peer_addr(&self) -> Option<SocketAddr> {
        self.0.addresses.peer()
    }

    /// The address at this end of a TCP channel, or the one that a TCP listener or a UDP channel was
    /// bound to. It stays known after the channel has closed.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        let named = self.proxied().map(|ends| ends.local);
        named.or_else(|| self.0.addresses.local())
    }

    pub(crate) fn stall_timeout(&self) -> Option<Duration> {
        let millis = self.0.stall_millis.load(Relaxed);
        (millis > 0).then(|| Duration::from_millis(millis.into()))
    }

    pub(super) fn proxied(&self) -> Option<Arc<Proxied>> {
        self.attribute()
    }

    pub(super) fn set_proxied(&self, peer: SocketAddr, local: SocketAddr) {
        self.attributes().insert(Proxied { peer, local });
    }

    /// As `attributes().get()`, but it allocates nothing for a channel that has no attributes.
    pub(crate) fn attribute<T: Send + Sync + 'static>(&self) -> Option<Arc<T>> {
        self.0.extras.get()?.attributes.get()
    }

    /// Values that code has attached to the channel, by type.
    pub fn attributes(&self) -> &Attributes {
        &self.extras().attributes
    }

    pub(super) fn extras(&self) -> &ChannelExtras {
        self.0.extras.get_or_init(Box::default)
    }
}

/// Such as `channel 7 with 127.0.0.1:50412`, for logs.
impl fmt::Display for ChannelInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "channel {}", self.id())?;
        self.peer_addr()
            .map_or(Ok(()), |peer| write!(f, " with {peer}"))
    }
}

impl fmt::Debug for ChannelInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self} on {}", self.event_loop().name())
    }
}
