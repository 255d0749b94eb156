//! A simulated loop's selector, which waits by passing the baton on.

use std::io;
use std::sync::Arc;

use super::notifier::Notifier;
use super::process::Process;
use super::thread::SimThread;
use crate::sys::mio_backend::{MioHandle, Wait};
use crate::sys::readiness::Ready;

pub(crate) struct SimSelector(Arc<Notifier>);

pub(crate) struct SimHandle {
    pub(crate) notifier: Arc<Notifier>,
    pub(crate) process: Arc<Process>,
    /// It is closed, since nothing real is registered in a simulation.
    pub(crate) mio: MioHandle,
}

impl SimHandle {
    pub(crate) fn is_of_this_process(&self) -> bool {
        SimThread::current().is_some_and(|it| Arc::ptr_eq(&it.slot.process, &self.process))
    }
}

impl SimSelector {
    #[cold]
    pub(crate) fn after_poll(&self) {
        SimThread::current().inspect(|sim| sim.after_poll());
    }

    pub(crate) fn open(sim: &SimThread) -> (Self, SimHandle) {
        let handle = SimHandle {
            notifier: Arc::default(),
            process: sim.slot.process.clone(),
            mio: MioHandle::closed(),
        };
        (Self(handle.notifier.clone()), handle)
    }

    pub(crate) fn wait(&self, wait: Wait, mut record: impl FnMut(usize, Ready)) -> io::Result<()> {
        let outside = || io::Error::other("a simulated loop cannot run outside its simulation");
        let sim = SimThread::current().ok_or_else(outside)?;
        let until = match wait {
            Wait::No => Some(sim.slot.world.epoch),
            Wait::Until(deadline) => Some(deadline),
            Wait::Forever => None,
        };
        sim.wait(&self.0, until);
        (self.0.take_events().into_iter()).for_each(|(token, ready)| record(token, ready));
        Ok(())
    }
}
