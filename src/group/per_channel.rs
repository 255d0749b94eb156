//! A group that grows by a loop for each channel.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use super::dump::{self, TaskDump};
use super::loops::{Loops, OwnedLoops, Reservation};
use crate::drain::{Shutdown, Workload};
use crate::event_loop::{EventLoop, Metrics, State};
use crate::sync::lock;

/// A group in which each channel has a loop to itself, so that its handler may block.
///
/// A loop whose channels have all closed is reused, and loops end only with the group. Past the
/// maximum a channel is refused: a server closes the connection and logs why. To have clients wait
/// instead, give the server the same [`max_connections`](crate::ServerBootstrap::max_connections).
///
/// A handler may block on anything but its own loop. So `.await` channels and timers: under another
/// executor's `block_on` they never get their events, and hang.
///
/// Like an [`EventLoopGroup`](crate::EventLoopGroup), it is a handle, and dropping the last one starts a shutdown.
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
    owner: Arc<OwnedLoops>,
    max_channels: usize,
}

impl ThreadPerChannelGroup {
    pub(super) fn assemble(owner: OwnedLoops, max_channels: usize) -> Self {
        Self {
            owner: Arc::new(owner),
            max_channels,
        }
    }

    pub(crate) fn core(&self) -> &Arc<Loops> {
        &self.owner
    }

    /// A place on a loop that has no channel. Bootstraps call this.
    ///
    /// # Errors
    ///
    /// Fails with [`QuotaExceeded`](io::ErrorKind::QuotaExceeded) if the group has all the
    /// channels that it may. Also fails once a shutdown is past its connections, or if the group
    /// cannot open another selector.
    pub fn reserve(&self) -> io::Result<Reservation> {
        let (name, max) = (&self.owner.config.name, self.max_channels);
        let mut loops = lock(&self.owner.list);
        // A shutdown first serves the clients in its listeners' backlogs.
        if self.owner.drain.notices.tasks.is_set() {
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
                let size = loops.len() + 1;
                Ok(Reservation::on(&self.owner.add(&mut loops, size)?))
            }
            _ => {
                let mut problem =
                    format!("group {name} is full: it has a thread for each of its {max} channels");
                if let Some(cause) = loops.iter().find_map(EventLoop::cause_of_death) {
                    problem += &format!(", and at least one of those has died: {cause}");
                }
                Err(io::Error::new(io::ErrorKind::QuotaExceeded, problem))
            }
        }
    }

    /// The loops that the group has made so far, in order.
    pub fn loops(&self) -> Vec<EventLoop> {
        self.owner.loops()
    }

    /// As [`EventLoopGroup::state`](crate::EventLoopGroup::state).
    pub fn state(&self) -> State {
        self.owner.state()
    }

    /// As [`EventLoopGroup::metrics`](crate::EventLoopGroup::metrics).
    pub fn metrics(&self) -> Metrics {
        self.loops().iter().map(EventLoop::metrics).sum()
    }

    /// As [`EventLoopGroup::dump`](crate::EventLoopGroup::dump), and it panics as that does.
    pub async fn dump(&self) -> TaskDump {
        dump::dump(&self.owner).await
    }

    /// As [`EventLoopGroup::shutdown_gracefully`](crate::EventLoopGroup::shutdown_gracefully).
    pub fn shutdown_gracefully(&self) -> Shutdown {
        self.shutdown_within(self.owner.drain.times.total())
    }

    /// As [`EventLoopGroup::shutdown_within`](crate::EventLoopGroup::shutdown_within).
    pub fn shutdown_within(&self, timeout: Duration) -> Shutdown {
        self.owner.shut_down(timeout)
    }

    /// As [`EventLoopGroup::shutdown_now`](crate::EventLoopGroup::shutdown_now).
    pub fn shutdown_now(&self) -> Shutdown {
        self.shutdown_within(Duration::ZERO)
    }

    /// As [`EventLoopGroup::terminated`](crate::EventLoopGroup::terminated), with the same errors and panics.
    pub fn terminated(&self) -> impl Future<Output = io::Result<()>> + Send + Sync + use<> {
        self.owner.terminated()
    }
}

impl fmt::Debug for ThreadPerChannelGroup {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ThreadPerChannelGroup")
            .field("name", &self.owner.config.name)
            .field("max_channels", &self.max_channels)
            .field("state", &self.state())
            .finish()
    }
}
