//! The `Spawn` and `LocalSpawn` traits of the `futures` crates.

use std::marker::PhantomData;

use futures_task::{FutureObj, LocalFutureObj, LocalSpawn, Spawn, SpawnError};

use crate::event_loop::{EventLoop, State};

/// The trait has one error, "shut down", which also stands for a full loop.
impl Spawn for EventLoop {
    #[track_caller]
    fn spawn_obj(&self, future: FutureObj<'static, ()>) -> Result<(), SpawnError> {
        self.spawn(future)
            .forget()
            .map_err(|_| SpawnError::shutdown())
    }

    fn status(&self) -> Result<(), SpawnError> {
        if self.state() < State::ShutDown {
            Ok(())
        } else {
            Err(SpawnError::shutdown())
        }
    }
}

/// The current loop as a `futures::task::LocalSpawn`. It cannot leave its thread.
#[derive(Clone, Debug)]
pub struct LocalSpawner {
    event_loop: EventLoop,
    not_send: PhantomData<*const ()>,
}

impl LocalSpawner {
    /// A spawner for the loop that the calling thread runs, if it runs one.
    pub fn current() -> Option<Self> {
        EventLoop::current().map(|event_loop| Self {
            event_loop,
            not_send: PhantomData,
        })
    }
}

impl LocalSpawn for LocalSpawner {
    #[track_caller]
    fn spawn_local_obj(&self, future: LocalFutureObj<'static, ()>) -> Result<(), SpawnError> {
        // The spawner may have outlived the `block_on` that it was made in.
        if !self.event_loop.in_event_loop() {
            return Err(SpawnError::shutdown());
        }
        super::spawn::spawn_local(future)
            .forget()
            .map_err(|_| SpawnError::shutdown())
    }

    fn status_local(&self) -> Result<(), SpawnError> {
        self.event_loop.status()
    }
}
