//! The error of a write that may not wait.

use std::error::Error;
use std::{fmt, io};

/// Why a `try_write` did not queue its message.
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
