//! A loop outside any group, as `block_on` and the test channel use.

use std::io;

use super::sync::Ordering;
use super::{Config, Driver, EventLoop, Family};

impl Driver {
    /// A loop for the calling thread to run.
    pub(crate) fn standalone(name: &str) -> io::Result<Self> {
        let family = Family::new(Config::named(name.to_owned()));
        let event_loop = EventLoop::open(&family, name.to_owned(), 0)?;
        event_loop
            .shared
            .startup
            .started
            .store(true, Ordering::Relaxed);
        Ok(event_loop
            .take_driver()
            .expect("a new loop has its selector"))
    }

    /// Ends a standalone loop. It must be entered.
    pub(crate) fn shut_down(self) {
        self.local.shared().family.shutting_down.set();
        self.tear_down(Ok(()));
    }
}
