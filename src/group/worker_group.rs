//! What a bootstrap needs of a group: a loop for one more channel.

use std::io;
use std::sync::Arc;

use super::event_loop_group::EventLoopGroup;
use super::loops::{Loops, Reservation};
use super::per_channel::ThreadPerChannelGroup;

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

    pub(crate) fn core(&self) -> &Arc<Loops> {
        match self {
            Self::Fixed(group) => group.core(),
            Self::PerChannel(group) => group.core(),
        }
    }
}
