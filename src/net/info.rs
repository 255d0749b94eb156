//! A channel's identity, apart from its socket.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};
use std::{fmt, io};

use super::addresses::Addresses;
use super::attributes::Attributes;
use crate::event_loop::{EventLoop, local};
use crate::sys::{Readiness, Ready};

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

pub(crate) use channel_through;

macro_rules! through_pointer {
    ($($pointer:ty),+) => {$(
        impl<C: Channel + ?Sized> Channel for $pointer {
            channel_through!(this => &**this);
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
        static CHANNELS: AtomicU64 = AtomicU64::new(1);
        let event_loop = local::check("making a channel")?;
        let id = ChannelId(CHANNELS.fetch_add(1, Ordering::Relaxed));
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
    pub fn peer_addr(&self) -> Option<SocketAddr> {
        self.0.addresses.peer()
    }

    /// The address at this end of a TCP channel, or the one that a TCP listener or a UDP channel was
    /// bound to. It stays known after the channel has closed.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.0.addresses.local()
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
