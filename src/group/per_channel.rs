//! A group that grows by a loop for each channel.

use std::sync::Arc;
use std::thread::Thread;
use std::time::Duration;
use std::{fmt, io};

use super::lifecycle::{Owner, open_loop};
use super::{EventLoopGroup, Lifecycle, Reservation, Shutdown, TaskDump};
use crate::event_loop::sync::lock;
use crate::event_loop::{EventLoop, Metrics, State};

/// A group in which each channel has a loop to itself, so that its handler may block.
///
/// A loop whose channels have all closed is reused, and loops end only with the group. Past the
/// maximum a channel is refused: a server closes the connection and logs why. To have clients wait
/// instead, give the server the same [`max_connections`](crate::ServerBootstrap::max_connections).
///
/// A handler may block on anything but its own loop. So `.await` channels and timers: under another
/// executor's `block_on` they never get their events, and hang.
///
/// Like an [`EventLoopGroup`], it is a handle, and dropping the last one starts a shutdown.
///
/// ```
/// let group = loopgroup::ThreadPerChannelGroup::new(2)?;
/// let (first, second) = (group.reserve()?, group.reserve()?);
/// assert_ne!(first.event_loop(), second.event_loop());
/// assert!(group.reserve().is_err());
/// drop(first);
/// assert!(group.reserve().is_ok());
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
pub struct ThreadPerChannelGroup {
    owner: Arc<Owner>,
    max_channels: usize,
}

impl ThreadPerChannelGroup {
    /// A group with no loop yet, that will grow to `max_channels`. For other settings there is
    /// [`GroupBuilder::build_thread_per_channel`](crate::GroupBuilder::build_thread_per_channel).
    ///
    /// # Errors
    ///
    /// Fails if `max_channels` is zero.
    pub fn new(max_channels: usize) -> io::Result<Self> {
        EventLoopGroup::builder().build_thread_per_channel(max_channels)
    }

    pub(super) fn assemble(owner: Owner, max_channels: usize) -> Self {
        Self {
            owner: Arc::new(owner),
            max_channels,
        }
    }

    pub(crate) fn lifecycle(&self) -> &Arc<Lifecycle> {
        &self.owner
    }

    /// A place on a loop that has no channel. Bootstraps call this.
    ///
    /// # Errors
    ///
    /// Fails with [`QuotaExceeded`](io::ErrorKind::QuotaExceeded) if the group has all the
    /// channels that it may. Also fails if it is shutting down, or cannot open another selector.
    pub fn reserve(&self) -> io::Result<Reservation> {
        let (family, max) = (&self.owner.family, self.max_channels);
        let name = &family.config.name;
        let mut loops = lock(&self.owner.loops);
        if family.shutting_down.is_set() {
            return Err(io::Error::other(format!("group {name} is shutting down")));
        }
        // A handler may go on after its channel has closed. Its loop is the last resort.
        let tasks = |event_loop: &EventLoop| event_loop.shared.counters.foreground.live();
        let vacant = |event_loop: &&EventLoop| {
            event_loop.shared.counters.channels.get() == 0 && !event_loop.is_stopping()
        };
        match loops
            .iter()
            .filter(vacant)
            .min_by_key(|event_loop| tasks(event_loop))
        {
            Some(vacant) if tasks(vacant) == 0 || loops.len() == max => Ok(Reservation::on(vacant)),
            _ if loops.len() < max => {
                let event_loop = open_loop(family, loops.len(), loops.len() + 1)?;
                loops.push(event_loop.clone());
                self.owner
                    .watchdog
                    .get()
                    .into_iter()
                    .for_each(Thread::unpark);
                Ok(Reservation::on(&event_loop))
            }
            _ => Err(io::Error::new(
                io::ErrorKind::QuotaExceeded,
                format!("group {name} is full: it has a thread for each of its {max} channels"),
            )),
        }
    }

    /// The loops that the group has made so far, in order.
    pub fn loops(&self) -> Vec<EventLoop> {
        self.owner.loops()
    }

    /// As [`EventLoopGroup::state`].
    pub fn state(&self) -> State {
        self.owner.state()
    }

    /// As [`EventLoopGroup::metrics`].
    pub fn metrics(&self) -> Metrics {
        self.loops().iter().map(EventLoop::metrics).sum()
    }

    /// As [`EventLoopGroup::dump`], and it panics as that does.
    pub async fn dump(&self) -> TaskDump {
        self.owner.dump().await
    }

    /// As [`EventLoopGroup::shutdown_gracefully`].
    pub fn shutdown_gracefully(&self) -> Shutdown {
        self.shutdown_within(self.owner.shutdown_timeout)
    }

    /// As [`EventLoopGroup::shutdown_within`].
    pub fn shutdown_within(&self, timeout: Duration) -> Shutdown {
        self.owner.shut_down(timeout)
    }

    /// As [`EventLoopGroup::shutdown_now`].
    pub fn shutdown_now(&self) -> Shutdown {
        self.shutdown_within(Duration::ZERO)
    }

    /// As [`EventLoopGroup::terminated`], with the same errors and panics.
    pub fn terminated(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        self.owner.terminated()
    }
}

impl fmt::Debug for ThreadPerChannelGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPerChannelGroup")
            .field("name", &self.owner.family.config.name)
            .field("max_channels", &self.max_channels)
            .field("state", &self.state())
            .finish()
    }
}
