//! Registering sources with a loop's selector.

use std::io;
use std::sync::Arc;

use mio::Interest;
use mio::event::Source;

use super::{EDGE_TRIGGERED, EventLoop, Local, Readiness};

impl Local {
    /// Has the loop record the events of `source` in `readiness`. Returns the source's token.
    pub(crate) fn register(
        &self,
        source: &mut dyn Source,
        interest: Interest,
        readiness: Arc<dyn AsRef<Readiness>>,
    ) -> io::Result<usize> {
        if self.tearing_down.get() {
            return Err(self.handle.stopped_error());
        }
        let token = self.sources.borrow_mut().insert(readiness);
        self.shared()
            .remote
            .register(source, token, interest)
            .inspect_err(|_| self.release(token))?;
        Ok(token)
    }

    fn release(&self, token: usize) {
        let _dropped_after_the_borrow = self.sources.borrow_mut().try_remove(token);
    }
}

impl EventLoop {
    /// Undoes [`Local::register`], from any thread.
    ///
    /// The token is freed by the loop, and never between its selecting events and its recording
    /// them. So a new source that gets the token hears nothing of the old one.
    pub(crate) fn deregister(&self, source: &mut dyn Source, token: usize) {
        // This fails only for a source that the selector has already let go of.
        let _ = self.shared.remote.deregister(source);
        self.id().with_local(move |local| local.release(token));
        self.repeat_wake_up();
    }

    /// Must follow whatever changes or rearms a registration. When another thread does that, the
    /// poll(2) selector drops a wake-up that the loop has yet to see, and no sender would repeat it.
    #[inline]
    pub(crate) fn repeat_wake_up(&self) {
        if !EDGE_TRIGGERED && !self.in_event_loop() {
            let _ = self.shared.remote.wake();
        }
    }

    /// Registers a source again, under its old token, after the selector has let go of it.
    #[cfg(unix)]
    pub(crate) fn restore(
        &self,
        source: &mut dyn Source,
        token: usize,
        interest: Interest,
    ) -> io::Result<()> {
        self.shared.remote.register(source, token, interest)
    }

    #[cold]
    pub(crate) fn stopped_error(&self) -> io::Error {
        io::Error::other(format!(
            "this channel belongs to event loop {}, which has stopped; a channel never moves to another",
            self.name()
        ))
    }
}
