//! What a bootstrap needs of a group: a loop for one more channel.

use std::io;
use std::sync::Arc;

use super::{EventLoopGroup, Lifecycle, ThreadPerChannelGroup};
use crate::event_loop::EventLoop;

/// A place on a loop for a channel that is not registered yet.
///
/// It counts as one of the loop's [channels](crate::Metrics::channels) until it is dropped. So
/// send it to the loop along with the socket, and drop it once the channel has been made.
#[derive(Debug)]
#[must_use = "the place is given up when this is dropped"]
pub struct Reservation(EventLoop);

impl Reservation {
    pub(crate) fn on(event_loop: &EventLoop) -> Self {
        event_loop.shared.counters.channels.increment();
        Self(event_loop.clone())
    }

    /// The loop on which to make the channel.
    pub fn event_loop(&self) -> &EventLoop {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.shared.counters.channels.decrement();
    }
}

/// A group that a bootstrap can put channels on: an [`EventLoopGroup`] or a
/// [`ThreadPerChannelGroup`]. This trait is sealed.
pub trait WorkerGroup: sealed::Sealed {}

impl WorkerGroup for EventLoopGroup {}
impl WorkerGroup for ThreadPerChannelGroup {}

pub(crate) use sealed::AnyGroup;

mod sealed {
    use super::{EventLoopGroup, ThreadPerChannelGroup};

    #[derive(Clone, Debug)]
    pub enum AnyGroup {
        Fixed(EventLoopGroup),
        PerChannel(ThreadPerChannelGroup),
    }

    pub trait Sealed {
        fn any(&self) -> AnyGroup;
    }

    impl Sealed for EventLoopGroup {
        fn any(&self) -> AnyGroup {
            AnyGroup::Fixed(self.clone())
        }
    }

    impl Sealed for ThreadPerChannelGroup {
        fn any(&self) -> AnyGroup {
            AnyGroup::PerChannel(self.clone())
        }
    }
}

impl AnyGroup {
    pub(crate) fn of(group: &impl WorkerGroup) -> Self {
        group.any()
    }

    pub(crate) fn reserve(&self) -> io::Result<Reservation> {
        match self {
            Self::Fixed(group) => Ok(group.reserve()),
            Self::PerChannel(group) => group.reserve(),
        }
    }

    pub(crate) fn lifecycle(&self) -> &Arc<Lifecycle> {
        match self {
            Self::Fixed(group) => group.lifecycle(),
            Self::PerChannel(group) => group.lifecycle(),
        }
    }
}
