//! What hyper asks of a runtime: tasks and time.

use std::pin::Pin;
use std::time::{Duration, Instant};

use hyper::rt;

use crate::event_loop::{TaskInfo, local};
use crate::task::Spec;
use crate::time::{self, Sleep};

/// Spawns hyper's tasks on the current loop, so they need not be `Send`.
///
/// They are [background](crate::task::Builder::background) tasks, since each works for another
/// that awaits a response or serves a connection. So a client's idle connections do not hold up a
/// graceful shutdown, and its busy ones go on for as long as a task of their group needs them. A
/// limit on pending tasks does not apply to them, as hyper could not be told of a refusal.
///
/// # Panics
///
/// Spawning panics if the calling thread runs no loop.
#[derive(Clone, Copy, Debug, Default)]
pub struct Executor(());

impl Executor {
    /// An executor for whichever loop uses it.
    pub fn new() -> Self {
        Self(())
    }
}

impl<F: Future + 'static> rt::Executor<F> for Executor {
    fn execute(&self, future: F) {
        let spec = Spec::runtime(TaskInfo::here().in_background());
        let local = local::require("hyper's executor");
        spec.spawn_local(&local.handle, future);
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
