//! Why a connection closed.

use std::fmt;

use crate::event_loop::{CLOSE_REASONS, Metrics};

/// Why a connection closed, as [`ChannelInfo::close_reason`](super::ChannelInfo::close_reason) tells.
///
/// The first reason stays, except that a failure replaces one of the first seven: a connection that
/// began to close in order may yet stall.
///
/// ```
/// use loopgroup::net::{ChannelInfo, CloseReason};
///
/// fn log_close(channel: &ChannelInfo) {
///     let (read, written, age) = (channel.bytes_read(), channel.bytes_written(), channel.age());
///     match channel.close_reason() {
///         Some(CloseReason::Stalled | CloseReason::SlowMember) => println!("{channel} did not read"),
///         Some(reason) => println!("{channel}: {read} B in, {written} B out in {age:?}; {reason}"),
///         None => println!("{channel} is open"),
///     }
/// }
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum CloseReason {
    /// This side was done with it first.
    Finished,
    /// The peer sent EOF first.
    PeerClosed,
    /// A TLS peer left between messages without a close_notify alert. Many do, but someone on the path
    /// could also have cut the connection there.
    PeerHungUp,
    /// Its server or group began to shut down.
    Shutdown,
    /// It reached its maximum age.
    MaxAge,
    /// Nothing moved for its idle timeout.
    Idle,
    /// It has left its loop and is still open, as when a [restart](crate::Runner) moves it to the next process.
    Moved,
    /// The peer reset it.
    PeerReset,
    /// The peer took no output for the stall timeout, or answered no keep-alive probe.
    Stalled,
    /// It fell too far behind the broadcasts of a [`ChannelSet`](crate::pipeline::ChannelSet).
    SlowMember,
    /// The program called `abort`.
    Aborted,
    /// The code that had it panicked.
    Panicked,
    /// The code that had it failed with an error.
    Failed,
    /// It was dropped in the middle of its work: in mid-write, or with a task that was aborted or
    /// that outlasted a shutdown.
    Cut,
}

impl CloseReason {
    /// In the order of their declaration, so that `reason as usize` is an index.
    pub(crate) const ALL: [Self; CLOSE_REASONS] = [
        Self::Finished,
        Self::PeerClosed,
        Self::PeerHungUp,
        Self::Shutdown,
        Self::MaxAge,
        Self::Idle,
        Self::Moved,
        Self::PeerReset,
        Self::Stalled,
        Self::SlowMember,
        Self::Aborted,
        Self::Panicked,
        Self::Failed,
        Self::Cut,
    ];

    /// Its name in snake case, such as `peer_reset`, for a label.
    pub fn name(self) -> &'static str {
        match self {
            Self::Finished => "finished",
            Self::PeerClosed => "peer_closed",
            Self::PeerHungUp => "peer_hung_up",
            Self::Shutdown => "shutdown",
            Self::MaxAge => "max_age",
            Self::Idle => "idle",
            Self::Moved => "moved",
            Self::PeerReset => "peer_reset",
            Self::Stalled => "stalled",
            Self::SlowMember => "slow_member",
            Self::Aborted => "aborted",
            Self::Panicked => "panicked",
            Self::Failed => "failed",
            Self::Cut => "cut",
        }
    }

    pub(super) fn is_failure(self) -> bool {
        self as u8 >= Self::PeerReset as u8
    }
}

/// A phrase for a log, such as `the peer reset it`.
impl fmt::Display for CloseReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Finished => "it was finished",
            Self::PeerClosed => "the peer closed it",
            Self::PeerHungUp => "the peer left without closing TLS",
            Self::Shutdown => "a shutdown closed it",
            Self::MaxAge => "it reached its maximum age",
            Self::Idle => "it was idle",
            Self::Moved => "it has moved",
            Self::PeerReset => "the peer reset it",
            Self::Stalled => "the peer stalled",
            Self::SlowMember => "it fell behind a broadcast",
            Self::Aborted => "it was aborted",
            Self::Panicked => "its owner panicked",
            Self::Failed => "its owner failed",
            Self::Cut => "it was dropped in the middle of its work",
        })
    }
}

impl Metrics {
    /// TCP and Unix connections so far, accepted or dialled, that have closed for `reason`.
    pub fn closes(&self, reason: CloseReason) -> u64 {
        self.closes[reason as usize]
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reason_is_its_own_index() {
        for (index, reason) in CloseReason::ALL.into_iter().enumerate() {
            assert_eq!(reason as usize, index);
        }
    }
}
