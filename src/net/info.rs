//! A channel's identity, apart from its socket.

use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::{Poll, Waker};
use std::{fmt, io};

use super::attributes::Attributes;
use crate::event_loop::{EventLoop, local};
use crate::sys::{Readiness, Ready};

/// Something with a channel's identity. Implement it for a wrapper around a channel, by passing
/// on the inner one's, so that a pipeline can run over the wrapper.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a `Channel`",
    note = "implement `Channel` for a wrapper around one; `Pipeline::with_info` takes any stream"
)]
pub trait Channel {
    /// The channel's id, peer, loop and attributes.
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
}

macro_rules! through_pointer {
    ($($pointer:ty),+) => {$(
        impl<C: Channel + ?Sized> Channel for $pointer {
            fn info(&self) -> &ChannelInfo {
                (**self).info()
            }

            fn unacknowledged_bytes(&self) -> Option<usize> {
                (**self).unacknowledged_bytes()
            }

            fn queued_bytes(&self) -> Option<usize> {
                (**self).queued_bytes()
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

/// A channel's id, peer, loop and attributes. Clones share them, and do not keep the channel open.
#[derive(Clone)]
pub struct ChannelInfo(pub(super) Arc<ChannelShared>);

/// One allocation holds all that a channel shares, with its loop as with its clones.
/// With its reference counts it is 120 bytes, and one more word would cost 16.
pub(super) struct ChannelShared {
    pub(super) readiness: Readiness,
    id: ChannelId,
    event_loop: EventLoop,
    peer: PeerAddr,
    attributes: Attributes,
}

/// An `Option<SocketAddr>` in a word less.
enum PeerAddr {
    Unknown,
    Plain(IpAddr, u16),
    /// An IPv6 address with a scope or a flow label, which few have.
    Extended(Box<SocketAddr>),
}

impl PeerAddr {
    fn new(addr: SocketAddr) -> Self {
        if addr == SocketAddr::new(addr.ip(), addr.port()) {
            Self::Plain(addr.ip(), addr.port())
        } else {
            Self::Extended(Box::new(addr))
        }
    }

    fn get(&self) -> Option<SocketAddr> {
        match self {
            Self::Unknown => None,
            Self::Plain(ip, port) => Some(SocketAddr::new(*ip, *port)),
            Self::Extended(addr) => Some(**addr),
        }
    }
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
        Self::assuming(Ready::NONE, peer)
    }

    pub(super) fn assuming(ready: Ready, peer: Option<SocketAddr>) -> io::Result<Self> {
        static CHANNELS: AtomicU64 = AtomicU64::new(1);
        let event_loop = local::check("making a channel")?;
        let id = ChannelId(CHANNELS.fetch_add(1, Ordering::Relaxed));
        Ok(Self(Arc::new(ChannelShared {
            readiness: Readiness::new(ready),
            id,
            event_loop,
            peer: peer.map_or(PeerAddr::Unknown, PeerAddr::new),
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
        self.0.peer.get()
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
