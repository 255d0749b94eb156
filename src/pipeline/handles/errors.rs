//! The errors of a write to a channel that is closed or full.

use std::error::Error;
use std::{fmt, io};

use crate::net::{ChannelId, ChannelInfo};

pub(crate) fn closed_error(channel: &ChannelInfo) -> io::Error {
    io::Error::new(io::ErrorKind::BrokenPipe, format!("{channel} is closed"))
}

/// The kind and message of the `failure` that ended a channel, for one more of its writers.
pub(crate) fn repeat(failure: &io::Error, channel: ChannelId) -> io::Error {
    let copy = copy_of(failure);
    io::Error::new(failure.kind(), RepeatedFailure { channel, copy })
}

/// An error of the system's is copied by its number, since looking up its message is slow.
pub(crate) fn copy_of(error: &io::Error) -> io::Error {
    match error.raw_os_error() {
        Some(code) => io::Error::from_raw_os_error(code),
        None => io::Error::new(error.kind(), error.to_string()),
    }
}

/// Whether `error` was made by [`repeat`], for this channel.
pub(crate) fn is_repetition(error: &io::Error, channel: ChannelId) -> bool {
    let repeated = error.get_ref().and_then(|cause| cause.downcast_ref());
    repeated.is_some_and(|repeated: &RepeatedFailure| repeated.channel == channel)
}

struct RepeatedFailure {
    channel: ChannelId,
    copy: io::Error,
}

impl fmt::Display for RepeatedFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.copy.fmt(f)
    }
}

impl fmt::Debug for RepeatedFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.copy.to_string().fmt(f)
    }
}

impl Error for RepeatedFailure {}

/// Why a `try_write` did not queue its message, or a `try_send_event` its event.
#[non_exhaustive]
pub enum TryWriteError<M> {
    /// It would have had to wait. This is the message.
    Full(M),
    /// The channel takes no more. This is the message, and the reason.
    Closed(M, io::Error),
    /// An outbound stage or the encoder has refused the message.
    Refused(io::Error),
}

impl<M> fmt::Display for TryWriteError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full(_) => f.write_str("the channel's write queue is full"),
            Self::Closed(_, error) | Self::Refused(error) => error.fmt(f),
        }
    }
}

impl<M> fmt::Debug for TryWriteError<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Full(_) => f.write_str("Full(..)"),
            Self::Closed(_, error) => write!(f, "Closed(.., {error:?})"),
            Self::Refused(error) => f.debug_tuple("Refused").field(error).finish(),
        }
    }
}

impl<M> Error for TryWriteError<M> {}

/// A full queue becomes an error of kind `WouldBlock`.
impl<M> From<TryWriteError<M>> for io::Error {
    fn from(error: TryWriteError<M>) -> Self {
        match error {
            TryWriteError::Full(_) => io::Error::new(io::ErrorKind::WouldBlock, error.to_string()),
            TryWriteError::Closed(_, error) | TryWriteError::Refused(error) => error,
        }
    }
}
