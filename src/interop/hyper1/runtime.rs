//! What hyper asks of a runtime: tasks and time.

use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::rt;

use crate::event_loop::{TaskConnection, TaskInfo, local};
use crate::net::ChannelInfo;
use crate::task::{NewTask, Scope};
use crate::time::{self, Sleep};

/// Spawns hyper's tasks on the current loop, so they need not be `Send`.
///
/// They are [background](crate::task::Builder::background) tasks, since each works for another
/// that awaits a response or serves a connection. So a client's idle connections do not hold up a
/// graceful shutdown, and its busy ones go on for as long as a task of their group needs them. A
/// limit on pending tasks does not apply to them, as hyper could not be told of a refusal.
///
/// One server's drain covers the streams of [`serve`](super::serve), but not the tasks of an
/// executor that you make, even in that server's handler.
///
/// # Panics
///
/// Spawning panics if the calling thread runs no loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Executor {
    /// Whether its tasks serve a connection, and so are part of that connection's server.
    for_streams: bool,
}

impl Executor {
    /// An executor for whichever loop uses it.
    pub fn new() -> Self {
        Self::default()
    }

    /// A client that a handler uses must not get this one: its pool outlives the handler's server.
    pub(super) fn for_streams() -> Self {
        Self { for_streams: true }
    }
}

impl<F: Future + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        // A stream's future holds its whole request, and a spawn would move that several times.
        let (local, future) = (local::require("hyper's executor"), Box::pin(future));
        let (name, scope) = if self.for_streams {
            (StreamName::current(), Scope::current())
        } else {
            (None, None)
        };
        let (name, connection) = name.unzip();
        let new_task = NewTask::runtime(name.unwrap_or_else(|| TaskInfo::here().in_background()));
        match scope {
            Some(scope) => {
                let membership = scope.join(&local.handle).unreported();
                let stream = async move { drop(future.await) };
                new_task.spawn_in_scope(&local.handle, membership, connection, stream);
            }
            None => drop(new_task.spawn_local(&local.handle, future)),
        }
    }
}

/// What the tasks of one HTTP/2 connection's streams are called in logs and dumps.
///
/// All connections share one executor, so it learns the name from the thread.
pub(super) struct StreamName(Option<NameAndConnection>);

type NameAndConnection = (TaskInfo, Arc<dyn TaskConnection>);

impl StreamName {
    pub(super) fn new(channel: &ChannelInfo) -> Self {
        let name = format!("HTTP/2 stream of {channel}");
        let name = TaskInfo::here().named(name).in_background();
        Self(Some((name, channel.as_task_connection())))
    }

    /// Gives the name to the streams that start while `code` runs.
    pub(super) fn enter<T>(&mut self, code: impl FnOnce() -> T) -> T {
        struct Entered<'a>(&'a mut StreamName);

        impl Drop for Entered<'_> {
            fn drop(&mut self) {
                self.0.swap_with_current();
            }
        }

        self.swap_with_current();
        let _entered = Entered(self);
        code()
    }

    fn current() -> Option<NameAndConnection> {
        let mut name = Self(None);
        name.swap_with_current();
        let current = name.0.clone();
        name.swap_with_current();
        current
    }

    fn swap_with_current(&mut self) {
        thread_local! {
            /// Empty between polls, so it needs no destructor.
            static CURRENT: Cell<ManuallyDrop<Option<NameAndConnection>>> = const { Cell::new(ManuallyDrop::new(None)) };
        }
        self.0 = ManuallyDrop::into_inner(CURRENT.replace(ManuallyDrop::new(self.0.take())));
    }
}

/// Gives hyper the timers and the clock of the current loop.
///
/// A hyper builder that has no timer leaves out its default header timeout without a word. hyper
/// moves that deadline for every request, which here is only a store.
#[derive(Clone, Copy, Debug, Default)]
pub struct Timer(());

impl Timer {
    /// A timer for whichever loop uses it.
    pub fn new() -> Self {
        Self(())
    }
}

impl rt::Sleep for Sleep {}

impl rt::Timer for Timer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep(duration))
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn rt::Sleep>> {
        Box::pin(time::sleep_until(deadline))
    }

    fn now(&self) -> Instant {
        time::now()
    }

    fn reset(&self, sleep: &mut Pin<Box<dyn rt::Sleep>>, deadline: Instant) {
        match sleep.as_mut().downcast_mut_pin::<Sleep>() {
            Some(ours) => ours.get_mut().reset(deadline),
            None => *sleep = self.sleep_until(deadline),
        }
    }
}
