//! A loop's thread, from its lazy start to its end.

use std::sync::Arc;
use std::{fmt, io, thread};

use super::error::Cause;
use super::handle::Message;
use super::selector::Selector;
use super::sync::{AtomicBool, Mutex, Ordering, lock};
use super::{Driver, EventLoop, SpawnError, local, panic, runnable};

/// What a loop keeps until its thread has started.
pub(super) struct Startup {
    pub(super) started: AtomicBool,
    /// Held while the thread is being started, and while a loop without one is being ended.
    deciding: Mutex<()>,
    selector: Mutex<Option<Selector>>,
}

impl Startup {
    pub(super) fn new(selector: Selector) -> Self {
        Self {
            started: AtomicBool::new(false),
            deciding: Mutex::new(()),
            selector: Mutex::new(Some(selector)),
        }
    }

    #[inline]
    pub(super) fn has_started(&self) -> bool {
        // Relaxed: it guards no data, and a stale `false` leads to the lock.
        self.started.load(Ordering::Relaxed)
    }
}

/// An event loop that needs a thread. It is what a
/// [thread factory](crate::GroupBuilder::thread_factory) is given.
pub struct LoopThread {
    event_loop: EventLoop,
    /// Raised by this value's drop and by the factory's successful return. Whichever comes second
    /// learns that the loop will never be run.
    abandoned: Option<Arc<AtomicBool>>,
}

impl LoopThread {
    /// The loop that is to be run.
    pub fn event_loop(&self) -> &EventLoop {
        &self.event_loop
    }

    /// A thread builder with the loop's name and the group's stack size.
    pub fn builder(&self) -> thread::Builder {
        let builder = thread::Builder::new().name(self.event_loop.name().to_owned());
        match self.event_loop.shared.family.config.stack_size {
            Some(bytes) => builder.stack_size(bytes),
            None => builder,
        }
    }

    /// Runs the loop on the calling thread until it has terminated.
    ///
    /// # Panics
    ///
    /// Panics if the calling thread already runs a loop.
    #[track_caller]
    pub fn run(mut self) {
        local::forbid("`LoopThread::run`", "give each loop a thread of its own");
        self.abandoned = None;
        let Some(mut driver) = self.event_loop.take_driver() else {
            return;
        };
        let _entered = driver.enter();
        let outcome = match panic::catch(|| self.serve(&mut driver)) {
            Ok(result) => result.map_err(|error| format!("its selector failed: {error}")),
            Err(payload) => Err(format!("it panicked: {}", panic::message(&payload))),
        };
        driver.tear_down(outcome);
    }

    fn serve(&self, driver: &mut Driver) -> io::Result<()> {
        let event_loop = &self.event_loop;
        self.pin();
        event_loop
            .shared
            .family
            .config
            .on_thread_start
            .iter()
            .for_each(|hook| hook(event_loop));
        while !event_loop.is_stopping() {
            driver.turn(runnable::run)?;
        }
        Ok(())
    }

    fn pin(&self) {
        let family = &self.event_loop.shared.family;
        if let Some(&id) = family
            .config
            .cpus
            .iter()
            .cycle()
            .nth(self.event_loop.index())
            && !core_affinity::set_for_current(core_affinity::CoreId { id })
        {
            tracing::warn!(
                "cannot pin event loop {} to CPU {id}",
                self.event_loop.name()
            );
        }
    }
}

impl Drop for LoopThread {
    fn drop(&mut self) {
        if self
            .abandoned
            .take()
            .is_some_and(|flag| flag.swap(true, Ordering::Relaxed))
        {
            self.event_loop
                .end_without_thread(Err(NEVER_RUN.to_owned()));
        }
    }
}

impl fmt::Debug for LoopThread {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoopThread").field(&self.event_loop).finish()
    }
}

const NEVER_RUN: &str = "the thread factory dropped the loop without running it";

impl EventLoop {
    /// If this fails the loop stays as it was, and the next submission tries again.
    #[inline]
    pub(crate) fn ensure_started(&self) -> Result<(), SpawnError> {
        if self.shared.startup.has_started() {
            Ok(())
        } else {
            self.start()
        }
    }

    #[cold]
    fn start(&self) -> Result<(), SpawnError> {
        let startup = &self.shared.startup;
        let _deciding = lock(&startup.deciding);
        if self.is_stopping() {
            return Err(self.refusal(Cause::ShutDown));
        }
        if !startup.has_started() {
            self.spawn_thread()
                .map_err(|error| self.refusal(Cause::NoThread(error)))?;
            startup.started.store(true, Ordering::Relaxed);
        }
        Ok(())
    }

    fn spawn_thread(&self) -> io::Result<()> {
        let abandoned = Arc::new(AtomicBool::new(false));
        let thread = LoopThread {
            event_loop: self.clone(),
            abandoned: Some(abandoned.clone()),
        };
        let family = &self.shared.family;
        family
            .cpu_mask
            .lend_to_this_thread(|| match &family.config.thread_factory {
                Some(factory) => panic::catch(|| factory(thread)).unwrap_or_else(|payload| {
                    Err(io::Error::other(format!(
                        "the thread factory panicked: {}",
                        panic::message(&payload)
                    )))
                }),
                None => thread.builder().spawn(|| thread.run()).map(drop),
            })?;
        if abandoned.swap(true, Ordering::Relaxed) {
            return Err(io::Error::other(NEVER_RUN));
        }
        Ok(())
    }

    pub(super) fn stop_if_never_started(&self) -> bool {
        let deciding = lock(&self.shared.startup.deciding);
        if self.shared.startup.has_started() {
            return false;
        }
        self.shared.stopping.store(true, Ordering::Relaxed);
        drop(deciding);
        self.end_without_thread(Ok(()));
        true
    }

    /// No task has ever been polled, so all that is queued is `Send` and may be dropped here.
    fn end_without_thread(&self, outcome: Result<(), String>) {
        self.shared.stopping.store(true, Ordering::Relaxed);
        self.shared.inbox.close().for_each(Message::disown);
        let counters = &self.shared.counters;
        for counts in [&counters.foreground, &counters.background] {
            counts.ended.set(counts.spawned());
        }
        lock(&self.shared.startup.selector).take();
        self.end(outcome);
    }

    pub(super) fn take_driver(&self) -> Option<Driver> {
        let selector = lock(&self.shared.startup.selector).take()?;
        Some(Driver::new(self.clone(), selector))
    }
}
