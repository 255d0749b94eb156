//! How a task is named in logs and reports.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

/// Where a task was spawned, and its name if it has one.
#[derive(Clone, Debug)]
pub struct TaskInfo {
    location: &'static Location<'static>,
    /// Most tasks have neither option, and pay one word for them.
    options: Option<Arc<Options>>,
}

#[derive(Clone, Debug, Default)]
struct Options {
    name: Option<String>,
    background: bool,
}

impl TaskInfo {
    /// An unnamed task that is being spawned by the caller.
    #[inline]
    #[track_caller]
    pub(crate) fn here() -> Self {
        Self {
            location: Location::caller(),
            options: None,
        }
    }

    pub(crate) fn named(self, name: impl Into<String>) -> Self {
        self.with(|options| options.name = Some(name.into()))
    }

    pub(crate) fn in_background(self) -> Self {
        self.with(|options| options.background = true)
    }

    fn with(mut self, change: impl FnOnce(&mut Options)) -> Self {
        change(Arc::make_mut(self.options.get_or_insert_default()));
        self
    }

    /// The place in the source code that spawned the task.
    pub fn location(&self) -> &'static Location<'static> {
        self.location
    }

    /// The name given by [`task::Builder::name`](crate::task::Builder::name). The runtime names
    /// the tasks that it spawns for listeners, connections and blocking jobs.
    pub fn name(&self) -> Option<&str> {
        self.options.as_ref()?.name.as_deref()
    }

    /// Whether a graceful shutdown goes ahead without waiting for the task.
    #[inline]
    pub(crate) fn is_background(&self) -> bool {
        self.options
            .as_ref()
            .is_some_and(|options| options.background)
    }
}

impl fmt::Display for TaskInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_background() {
            "background task"
        } else {
            "task"
        })?;
        if let Some(name) = self.name() {
            write!(f, " {name:?}")?;
        }
        write!(f, " spawned at {}", self.location)
    }
}
