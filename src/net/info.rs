//! A channel's identity, apart from its socket.

use std::net::{SocketAddr, TcpStream};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;
use std::{fmt, io};

use socket2::SockRef;

use super::addresses::Addresses;
use super::attributes::Attributes;
use crate::event_loop::{EventLoop, budget, local};
use crate::sys::{EDGE_TRIGGERED, IoContext, Readiness, Ready, Serial, Socket};

/// Something with a channel's identity. Implement it for a wrapper around a channel, by passing
/// every method on to the inner one, so that a pipeline can run over the wrapper.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Channel`",
    note = "implement `Channel` for a wrapper around one; `Pipeline::with_info` takes any stream"
)]
pub trait Channel {
    /// The channel's id, addresses, loop and attributes.
    fn info(&self) -> &ChannelInfo;

    /// How many written bytes a reset could still keep from the peer, if that is known.
    ///
    /// TCP channels on Linux and Unix channels know. With it a pipeline can close as soon as that
    /// is safe.
    fn unacknowledged_bytes(&self) -> Option<usize> {
        None
    }

    /// How much of what was written the system still holds, if that is known.
    ///
    /// Timeouts watch it change, to tell a slow peer from a stalled one. By default it is
    /// [`unacknowledged_bytes`](Self::unacknowledged_bytes). On Linux a Unix channel gives the
    /// memory taken by what its peer has not read, which falls in steps of up to 36 KiB.
    fn queued_bytes(&self) -> Option<usize> {
        self.unacknowledged_bytes()
    }

    /// Gives up the output that has not been delivered, and has the channel's drop reset the
    /// connection, so that the peer does not take what it got for the whole.
    ///
    /// Only TCP has a reset. For other channels, and by default, this does nothing.
    fn reset_on_drop(&self) {}

    /// The TCP socket that reads and writes reach unchanged, if there is one. [Files](super::send_file)
    /// and [relays](super::relay) then use it directly, with no copy.
    ///
    /// A wrapper passes this on only while it changes, counts and holds no bytes in either direction.
    fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
        None
    }
}

/// The socket of a [`TcpChannel`](super::TcpChannel), as [`Channel::as_plain_tcp`] passes it on.
#[derive(Clone, Copy)]
pub struct PlainTcp<'a> {
    pub(super) socket: &'a Socket<TcpStream>,
    pub(super) info: &'a ChannelInfo,
}

impl fmt::Debug for PlainTcp<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PlainTcp").field(self.info).finish()
    }
}

impl<'a> PlainTcp<'a> {
    pub(super) fn socket(self) -> SockRef<'a> {
        self.socket.get_ref().into()
    }

    pub(super) fn event_loop(self) -> &'a EventLoop {
        self.info.event_loop()
    }

    /// Has `send` make its own system call, behind all that was written, until that does not block.
    pub(super) fn poll_send_directly<T>(
        self,
        cx: &Context<'_>,
        send: impl FnMut(SockRef<'_>) -> io::Result<T>,
    ) -> Poll<io::Result<T>> {
        (self.info).poll_io(cx, |cx| self.socket.poll_send_directly(cx, send))
    }

    /// Has `take` make its own system call, unless a read is called for, in which case this gives 0.
    pub(super) fn poll_take_directly(
        self,
        cx: &Context<'_>,
        take: impl FnOnce(SockRef<'_>) -> io::Result<usize>,
    ) -> Poll<io::Result<usize>> {
        let take = || take(self.socket());
        (self.info).poll_io(cx, |cx| Poll::Ready(self.socket.take_directly(cx, take)))
    }
}

/// The methods of a wrapper's `Channel`, which passes each on to the channel inside.
macro_rules! channel_through {
    ($this:ident => $inner:expr) => {
        fn info(&self) -> &$crate::net::ChannelInfo {
            let $this = self;
            $crate::net::Channel::info($inner)
        }

        fn unacknowledged_bytes(&self) -> Option<usize> {
            let $this = self;
            $crate::net::Channel::unacknowledged_bytes($inner)
        }

        fn queued_bytes(&self) -> Option<usize> {
            let $this = self;
            $crate::net::Channel::queued_bytes($inner)
        }

        fn reset_on_drop(&self) {
            let $this = self;
            $crate::net::Channel::reset_on_drop($inner)
        }
    };
}

/// The methods of a wrapper's `AsyncWrite`, which passes each on to one of its fields.
macro_rules! write_through {
    ($field:tt) => {
        fn poll_write(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buf: &[u8],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write(cx, buf)
        }

        fn poll_write_vectored(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            bufs: &[io::IoSlice<'_>],
        ) -> Poll<io::Result<usize>> {
            Pin::new(&mut self.$field).poll_write_vectored(cx, bufs)
        }

        fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_flush(cx)
        }

        fn poll_close(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
            Pin::new(&mut self.$field).poll_close(cx)
        }
    };
}

pub(crate) use {channel_through, write_through};

macro_rules! through_pointer {
    ($($pointer:ty),+) => {$(
        impl<C: Channel + ?Sized> Channel for $pointer {
            channel_through!(this => &**this);

            fn as_plain_tcp(&self) -> Option<PlainTcp<'_>> {
                (**self).as_plain_tcp()
            }
        }
    )+};
}

through_pointer!(&C, &mut C, Box<C>, Pin<&mut C>, Pin<Box<C>>);

/// A number that no other channel in the process has. Later channels have greater ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ChannelId(u64);

impl fmt::Display for ChannelId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl ChannelId {
    /// This channel's moment in the last tenth of `max_age`. Steps of the golden ratio spread any run of
    /// ids evenly over that tenth.
    pub(crate) fn lifetime(self, max_age: Duration) -> Duration {
        let fraction = (self.0.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 48) as u32;
        max_age - max_age / (10 << 16) * fraction
    }
}

/// A channel's id, addresses, loop and attributes. Clones share them, and do not keep the channel open.
#[derive(Clone)]
pub struct ChannelInfo(pub(super) Arc<ChannelShared>);

/// One allocation holds all that a channel shares, with its loop as with its clones.
/// With its reference counts it is 120 bytes, and one more word would cost 16.
pub(super) struct ChannelShared {
    pub(super) readiness: Readiness,
    id: ChannelId,
    event_loop: EventLoop,
    addresses: Addresses,
    attributes: Attributes,
}

/// The attribute that changes a channel's addresses. Users cannot name it.
struct Proxied {
    peer: SocketAddr,
    local: SocketAddr,
}

impl AsRef<Readiness> for ChannelShared {
    fn as_ref(&self) -> &Readiness {
        &self.readiness
    }
}

impl ChannelInfo {
    /// A new identity on the current loop, for a stream that is not one of this crate's channels.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn new(peer: Option<SocketAddr>) -> io::Result<Self> {
        Self::assuming(Ready::NONE, Addresses::new(None, peer))
    }

    /// As [`new`](Self::new), for a stream whose two ends are both known.
    ///
    /// # Errors
    ///
    /// Fails if the calling thread runs no loop.
    pub fn between(local: SocketAddr, peer: SocketAddr) -> io::Result<Self> {
        Self::assuming(Ready::NONE, Addresses::new(Some(local), Some(peer)))
    }

    pub(super) fn assuming(ready: Ready, addresses: Addresses) -> io::Result<Self> {
        static CHANNELS: Serial = Serial::new();
        let event_loop = local::check("making a channel")?;
        let id = ChannelId(CHANNELS.next() + 1);
        Ok(Self(Arc::new(ChannelShared {
            readiness: Readiness::new(ready),
            id,
            event_loop,
            addresses,
            attributes: Attributes::new(),
        })))
    }

    /// A number that no other channel in the process has.
    pub fn id(&self) -> ChannelId {
        self.0.id
    }

    /// The loop that the channel belongs to for life.
    #[inline]
    pub fn event_loop(&self) -> &EventLoop {
        &self.0.event_loop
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

    fn proxied(&self) -> Option<Arc<Proxied>> {
        self.attributes().get()
    }

    pub(super) fn set_proxied(&self, peer: SocketAddr, local: SocketAddr) {
        self.attributes().insert(Proxied { peer, local });
    }

    /// The address at this end of a TCP channel, or the one that a TCP listener or a UDP channel was
    /// bound to. It stays known after the channel has closed.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        let named = self.proxied().map(|ends| ends.local);
        named.or_else(|| self.0.addresses.local())
    }

    /// Values that code has attached to the channel, by type.
    pub fn attributes(&self) -> &Attributes {
        &self.0.attributes
    }

    /// Whether the selector has heard that the peer will send no more. If it hears so later,
    /// `waker` is woken.
    pub(crate) fn has_peer_closed(&self, waker: &Waker) -> bool {
        let seen = self.0.readiness.poll(Ready::PEER_CLOSED, waker);
        matches!(seen, Poll::Ready(seen) if seen.has(Ready::PEER_CLOSED))
    }
}

/// What a loop asks of each operation on a channel's source.
impl ChannelInfo {
    /// Polls one operation, if the task has the budget for it.
    #[inline(always)]
    pub(super) fn poll_io<T>(
        &self,
        cx: &Context<'_>,
        operation: impl FnOnce(IoContext<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let event_loop = self.event_loop();
        if !event_loop.in_event_loop() {
            event_loop.shared.counters.off_loop_polls.increment();
        }
        ready!(budget::poll_proceed(cx));
        let result = ready!(self.lend(cx.waker(), operation));
        budget::spend();
        Poll::Ready(result.map_err(|error| self.explain(error)))
    }

    /// Runs an operation with what it needs of the loop.
    #[inline(always)]
    pub(super) fn lend<T>(&self, waker: &Waker, operation: impl FnOnce(IoContext<'_>) -> T) -> T {
        let result = operation(IoContext {
            waker,
            readiness: &self.0.readiness,
            selector: &self.event_loop().shared.selector,
        });
        self.repeat_wake_up();
        result
    }

    #[cold]
    pub(super) fn explain(&self, error: io::Error) -> io::Error {
        if self.0.readiness.snapshot().has(Ready::STOPPED) {
            return self.event_loop().stopped_error();
        }
        error
    }

    /// Must follow whatever may change or rearm a registration. When another thread does that, the
    /// poll(2) selector drops a wake-up that the loop has yet to see, and no sender would repeat it.
    #[inline]
    pub(super) fn repeat_wake_up(&self) {
        if !EDGE_TRIGGERED && !self.event_loop().in_event_loop() {
            self.event_loop().wake();
        }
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
