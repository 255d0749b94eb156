//! Counting a channel on a loop before it has got there.

use crate::event_loop::EventLoop;

/// A place on a loop for a channel that is not registered yet.
///
/// It counts as one of the loop's [channels](crate::Metrics::channels) until it is dropped. So
/// send it to the loop along with the socket, and drop it once the channel has been made.
#[derive(Debug)]
#[must_use = "the place is given up when this is dropped"]
pub struct Reservation(EventLoop);

impl Reservation {
    pub(crate) fn on(event_loop: &EventLoop) -> Self {
        event_loop.shared.counters.channels.increment();
        Self(event_loop.clone())
    }

    /// The loop on which to make the channel.
    pub fn event_loop(&self) -> &EventLoop {
        &self.0
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.0.shared.counters.channels.decrement();
    }
}
