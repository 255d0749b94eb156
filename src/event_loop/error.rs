//! Why a loop refused work.

use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fmt, io};

use super::counters::SharedCounter;
use super::task_info::TaskInfo;
use crate::sync::{Mutex, lock};
use crate::sys;

/// A full loop may refuse millions of tasks in a second, so it warns of one in this much time.
const WARNING_PERIOD: Duration = Duration::from_secs(10);

/// The user's tasks that one loop has refused.
#[derive(Default)]
pub(crate) struct Refusals {
    pub(crate) count: SharedCounter,
    warned_at: Mutex<Option<Instant>>,
}

impl Refusals {
    /// Logs that `task` is lost, unless another has been logged lately.
    pub(crate) fn warn(&self, task: &TaskInfo, error: &SpawnError) {
        let (now, mut warned_at) = (sys::now(), lock(&self.warned_at));
        if warned_at.is_none_or(|at| now - at >= WARNING_PERIOD) {
            *warned_at = Some(now);
            drop(warned_at);
            let count = self.count.get();
            log!(
                warn,
                "{task} will never run: {error} ({count} refused so far)"
            );
        }
    }
}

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
