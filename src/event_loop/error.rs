//! Why a loop refused work.

use std::error::Error;
use std::sync::Arc;
use std::{fmt, io};

/// A loop refused a task or a closure, which has been dropped.
#[derive(Clone)]
pub struct SpawnError(Arc<Refusal>);

struct Refusal {
    event_loop: String,
    cause: Cause,
}

pub(crate) enum Cause {
    Full { limit: usize },
    ShutDown,
    Died(String),
    NoThread(io::Error),
    OtherProcess,
}

impl SpawnError {
    #[cold]
    pub(crate) fn new(event_loop: &str, cause: Cause) -> Self {
        Self(Arc::new(Refusal {
            event_loop: event_loop.to_owned(),
            cause,
        }))
    }

    /// The loop has as many [pending tasks](crate::GroupBuilder::max_pending_tasks) as it may.
    pub fn is_full(&self) -> bool {
        matches!(self.0.cause, Cause::Full { .. })
    }

    /// The loop has shut down or died, and will take no more work.
    pub fn is_shut_down(&self) -> bool {
        matches!(self.0.cause, Cause::ShutDown | Cause::Died(_))
    }
}

impl fmt::Display for SpawnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "event loop {} ", self.0.event_loop)?;
        match &self.0.cause {
            Cause::Full { limit } => write!(f, "is full: its limit is {limit} pending tasks"),
            Cause::ShutDown => write!(f, "has shut down"),
            Cause::Died(why) => write!(f, "died: {why}"),
            Cause::NoThread(error) => write!(f, "cannot start its thread: {error}"),
            Cause::OtherProcess => write!(
                f,
                "is another process's: a simulated host must build its own groups, and nothing else may use them"
            ),
        }
    }
}

/// `main` prints its error with `Debug`, so this has the message.
impl fmt::Debug for SpawnError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SpawnError")
            .field(&self.to_string())
            .finish()
    }
}

impl Error for SpawnError {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match &self.0.cause {
            Cause::NoThread(error) => Some(error),
            Cause::Full { .. } | Cause::ShutDown | Cause::Died(_) | Cause::OtherProcess => None,
        }
    }
}

impl From<SpawnError> for io::Error {
    fn from(error: SpawnError) -> Self {
        let kind = match &error.0.cause {
            Cause::Full { .. } => io::ErrorKind::QuotaExceeded,
            Cause::ShutDown | Cause::Died(_) | Cause::OtherProcess => io::ErrorKind::Other,
            Cause::NoThread(error) => error.kind(),
        };
        io::Error::new(kind, error)
    }
}
