//! Why a task gave no output.

use std::any::Any;
use std::error::Error;
use std::sync::{Mutex, PoisonError};
use std::{fmt, io};

use crate::event_loop::SpawnError;
use crate::event_loop::panic::{self, Payload};

/// Why a task gave no output: it panicked, it was cancelled, or its loop refused it.
pub struct JoinError(Cause);

enum Cause {
    Cancelled,
    Panicked(Box<Panic>),
    Rejected(SpawnError),
}

struct Panic {
    message: String,
    /// The mutex only makes the error `Sync`.
    payload: Mutex<Payload>,
}

impl JoinError {
    pub(crate) fn cancelled() -> Self {
        Self(Cause::Cancelled)
    }

    #[cold]
    pub(super) fn panicked(payload: Payload) -> Self {
        let message = panic::message(&payload).to_owned();
        Self(Cause::Panicked(Box::new(Panic {
            message,
            payload: Mutex::new(payload),
        })))
    }

    /// The task was aborted, or dropped by a shutdown.
    pub fn is_cancelled(&self) -> bool {
        matches!(self.0, Cause::Cancelled)
    }

    /// The task panicked.
    pub fn is_panic(&self) -> bool {
        matches!(self.0, Cause::Panicked(_))
    }

    /// The reason why the loop refused the task, if it did.
    pub fn rejection(&self) -> Option<&SpawnError> {
        match &self.0 {
            Cause::Rejected(error) => Some(error),
            _ => None,
        }
    }

    /// The panic's payload, as [`std::panic::resume_unwind`] takes it.
    ///
    /// # Errors
    ///
    /// Gives the error back if the task did not panic.
    pub fn try_into_panic(self) -> Result<Box<dyn Any + Send>, Self> {
        match self.0 {
            Cause::Panicked(panic) => Ok(panic
                .payload
                .into_inner()
                .unwrap_or_else(PoisonError::into_inner)),
            _ => Err(self),
        }
    }
}

impl fmt::Display for JoinError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Cause::Cancelled => write!(f, "the task was cancelled"),
            Cause::Panicked(panic) => write!(f, "the task panicked: {}", panic.message),
            Cause::Rejected(error) => write!(f, "the task was rejected: {error}"),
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
        Self(Cause::Rejected(error))
    }
}

impl From<JoinError> for io::Error {
    fn from(error: JoinError) -> Self {
        match error.0 {
            Cause::Rejected(error) => error.into(),
            _ => io::Error::other(error),
        }
    }
}
