//! mio's `Poll`, and the handle through which other threads reach it.

use std::io;
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Registry, Token};

use super::alarm::Alarm;
use crate::sys::readiness::Ready;

/// Whether every change of a source is reported. The poll(2) and Windows selectors instead fall
/// silent after an event, until an operation on the source has returned `WouldBlock`.
pub(crate) const EDGE_TRIGGERED: bool = cfg!(all(
    any(
        target_os = "linux",
        target_os = "android",
        target_os = "freebsd",
        target_vendor = "apple"
    ),
    not(mio_unsupported_force_poll_poll)
));

/// Its events end a wait, and are not recorded.
const WAKER: Token = Token(usize::MAX - 1);
const ALARM: Token = Token(usize::MAX - 2);
const EVENTS_PER_CALL: usize = 1024;

/// How long a selector may block.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Wait {
    No,
    Until(Instant),
    Forever,
}

pub(crate) struct MioSelector {
    pub(in crate::sys) poll: Poll,
    events: Events,
    alarm: Alarm,
}

impl MioSelector {
    pub(crate) fn open() -> io::Result<(Self, MioHandle)> {
        let poll = Poll::new()?;
        let registry = poll.registry().try_clone()?;
        let waker = mio::Waker::new(poll.registry(), WAKER)?;
        let selector = Self {
            poll,
            events: Events::with_capacity(EVENTS_PER_CALL),
            alarm: Alarm::default(),
        };
        Ok((selector, MioHandle(RwLock::new(Some((registry, waker))))))
    }

    /// Returns the timeout to wait with. There is none if an event will end the wait in time.
    #[inline]
    pub(crate) fn prepare_wait(&mut self, wait: Wait) -> Option<Duration> {
        match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Until(deadline) if self.alarm.set(deadline, self.poll.registry(), ALARM) => None,
            Wait::Until(deadline) => Some(deadline.saturating_duration_since(crate::sys::now())),
            Wait::Forever => None,
        }
    }

    /// Timers fire next, and a timeout must not beat data that has arrived. So a wait that was
    /// interrupted, or that had more events than fit in one call, is followed by another look.
    pub(crate) fn wait(
        &mut self,
        wait: Wait,
        sources: usize,
        mut record: impl FnMut(usize, Ready),
    ) -> io::Result<()> {
        let mut timeout = self.prepare_wait(wait);
        // Enough calls to hear of every source once, however busy the sources are.
        let mut calls_left = sources / EVENTS_PER_CALL + 2;
        while calls_left > 0 {
            let limit = timeout.replace(Duration::ZERO);
            match self.poll.poll(&mut self.events, limit) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result?,
            }
            for event in &self.events {
                match event.token() {
                    WAKER => {}
                    ALARM => self.alarm.rang(),
                    Token(token) => record(token, flags(event)),
                }
            }
            let was_full =
                sources + 2 >= EVENTS_PER_CALL && self.events.iter().count() >= EVENTS_PER_CALL;
            calls_left = if was_full { calls_left - 1 } else { 0 };
        }
        Ok(())
    }
}

/// An error or a hang-up makes a source ready: the next operation then tells what happened.
#[inline]
fn flags(event: &Event) -> Ready {
    let when = |happened, flags| if happened { flags } else { Ready::NONE };
    let usual = when(event.is_readable(), Ready::READ) | when(event.is_writable(), Ready::WRITE);
    let has_ended = event.is_error() || event.is_read_closed() || event.is_write_closed();
    if !has_ended && !event.is_priority() {
        return usual;
    }
    std::hint::cold_path();
    usual
        | when(event.is_write_closed(), Ready::WRITE)
        | when(event.is_error(), Ready::READ | Ready::WRITE)
        | when(event.is_read_closed(), Ready::READ | Ready::PEER_CLOSED)
        | when(event.is_error() && event.is_read_closed(), Ready::FAILED)
        | when(event.is_priority(), Ready::STOPS_SHORT)
}

/// Once it has been closed, its methods do nothing.
pub(crate) struct MioHandle(RwLock<Option<(Registry, mio::Waker)>>);

impl MioHandle {
    #[cfg(feature = "sim")]
    pub(crate) fn closed() -> Self {
        Self(RwLock::new(None))
    }

    pub(crate) fn wake(&self) -> io::Result<()> {
        let open = self.0.read().unwrap_or_else(PoisonError::into_inner);
        open.as_ref().map_or(Ok(()), |(_, waker)| waker.wake())
    }

    pub(in crate::sys) fn with_registry(
        &self,
        call: impl FnOnce(&Registry) -> io::Result<()>,
    ) -> io::Result<()> {
        let open = self.0.read().unwrap_or_else(PoisonError::into_inner);
        open.as_ref().map_or(Ok(()), |(registry, _)| call(registry))
    }

    pub(crate) fn close(&self) {
        *self.0.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}
