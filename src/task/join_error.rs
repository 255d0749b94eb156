//! Why a task gave no output.

use std::any::Any;
use std::error::Error;
use std::sync::{Mutex, PoisonError};
use std::{fmt, io};

use crate::event_loop::SpawnError;
use crate::panic::{self, Payload};
use crate::sync::lock;

/// Why a task gave no output: it panicked, it was cancelled, or its loop refused it.
pub struct JoinError(
    /// None for a cancellation. As one word, it lets most results travel in registers.
    Option<Box<JoinFailure>>,
);

enum JoinFailure {
    /// The mutex only makes the error `Sync`.
    Panicked(Mutex<Payload>),
    Rejected(SpawnError),
}

impl JoinError {
    pub(crate) fn cancelled() -> Self {
        Self(None)
    }

    #[cold]
    pub(super) fn panicked(payload: Payload) -> Self {
        Self(Some(Box::new(JoinFailure::Panicked(Mutex::new(payload)))))
    }

    /// The task was aborted, or dropped by a shutdown.
    pub fn is_cancelled(&self) -> bool {
        self.0.is_none()
    }

    /// The task panicked.
    pub fn is_panic(&self) -> bool {
        matches!(self.0.as_deref(), Some(JoinFailure::Panicked(_)))
    }

    /// The reason why the loop refused the task, if it did.
    pub fn rejection(&self) -> Option<&SpawnError> {
        match self.0.as_deref()? {
            JoinFailure::Rejected(error) => Some(error),
            JoinFailure::Panicked(_) => None,
        }
    }

    /// The panic's payload, as [`std::panic::resume_unwind`] takes it.
    ///
    /// # Errors
    ///
    /// Gives the error back if the task did not panic.
    pub fn try_into_panic(self) -> Result<Box<dyn Any + Send>, Self> {
        match self.0.map(|failure| *failure) {
            Some(JoinFailure::Panicked(payload)) => {
                Ok(payload.into_inner().unwrap_or_else(PoisonError::into_inner))
            }
            other => Err(Self(other.map(Box::new))),
        }
    }
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.as_deref() {
            None => write!(f, "the task was cancelled"),
            Some(JoinFailure::Panicked(payload)) => {
                write!(f, "the task panicked: {}", panic::message(&lock(payload)))
            }
            Some(JoinFailure::Rejected(error)) => write!(f, "the task was rejected: {error}"),
        }
    }
}

impl fmt::Debug for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "JoinError({self})")
    }
}

impl Error for JoinError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        self.rejection().map(|error| error as _)
    }
}

impl From<SpawnError> for JoinError {
    fn from(error: SpawnError) -> Self {
        Self(Some(Box::new(JoinFailure::Rejected(error))))
    }
}

impl From<JoinError> for io::Error {
    fn from(error: JoinError) -> Self {
        match error.rejection() {
            Some(refusal) => refusal.clone().into(),
            None => io::Error::other(error),
        }
    }
}
