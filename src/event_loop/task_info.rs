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
    work: Option<String>,
    background: bool,
    /// Stands for whichever of tokio's tasks is running.
    of_tokio: bool,
}

/// What the clones of one [`TaskInfo`] have in common, and no other has while one of them lives.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct InfoId(usize);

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

    /// Any task of the tokio runtime that the caller asks for.
    #[cfg(feature = "tokio-runtime")]
    #[track_caller]
    pub(crate) fn for_tokio() -> Self {
        let task = Self::here().named("tokio");
        task.with(|options| options.of_tokio = true)
    }

    /// Names unfinished work of the tokio runtime that this stands for.
    pub(crate) fn part_of_tokio(&self, name: &str) -> Self {
        let part = self.clone().named(name);
        part.with(|options| options.of_tokio = false)
    }

    pub(crate) fn named(self, name: impl Into<String>) -> Self {
        self.with(|options| options.name = Some(name.into()))
    }

    pub(crate) fn in_background(self) -> Self {
        self.with(|options| options.background = true)
    }

    pub(crate) fn doing(self, work: Option<String>) -> Self {
        match work.is_some() || self.work().is_some() {
            true => self.with(|options| options.work = work),
            false => self,
        }
    }

    /// Whether both are clones of one named task's.
    pub(crate) fn is(&self, other: &Self) -> bool {
        let both = self.options.as_ref().zip(other.options.as_ref());
        both.is_some_and(|(ours, theirs)| Arc::ptr_eq(ours, theirs))
    }

    /// Options are never shared between two locations, so either address is enough.
    pub(super) fn id(&self) -> InfoId {
        InfoId(match &self.options {
            Some(options) => Arc::as_ptr(options).addr(),
            None => std::ptr::from_ref(self.location).addr(),
        })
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
    /// the tasks that it spawns for listeners, connections and blocking jobs. In a stall, any task
    /// of tokio's is named `tokio`, and has the location of the `with_tokio` call.
    pub fn name(&self) -> Option<&str> {
        self.options.as_ref()?.name.as_deref()
    }

    /// What the task was serving when a dump, a stall or a group's shutdown came upon it: the peer, the
    /// connection's age, and for HTTP the method and the path. Those two are escaped, have no query, and
    /// end after 200 characters.
    ///
    /// ```text
    /// channel 7 with 127.0.0.1:50412, open for 3.2s: POST /upload
    /// ```
    pub fn work(&self) -> Option<&str> {
        self.options.as_ref()?.work.as_deref()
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
        if self.options.as_ref().is_some_and(|it| it.of_tokio) {
            return f.write_str("a task of tokio's");
        }
        f.write_str(if self.is_background() {
            "background task"
        } else {
            "task"
        })?;
        if let Some(name) = self.name() {
            write!(f, " {name:?}")?;
        }
        write!(f, " spawned at {}", self.location)?;
        (self.work()).map_or(Ok(()), |work| write!(f, ", serving {work}"))
    }
}
