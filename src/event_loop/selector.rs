//! The only module that knows mio's `Poll`.

use std::io;
use std::sync::{PoisonError, RwLock};
use std::time::{Duration, Instant};

use mio::event::{Event, Source};
use mio::{Events, Interest, Poll, Registry, Token};

use super::alarm::Alarm;
use super::readiness::Ready;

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

const WAKER: Token = Token(usize::MAX - 1);
const ALARM: Token = Token(usize::MAX - 2);
const EVENTS_PER_TURN: usize = 1024;

/// How long the selector may block.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Wait {
    No,
    Until(Instant),
    Forever,
}

/// The side of a selector that the loop's thread owns.
pub(super) struct Selector {
    poll: Poll,
    events: Events,
    alarm: Alarm,
}

impl Selector {
    pub(super) fn open() -> io::Result<(Self, Remote)> {
        let poll = Poll::new()?;
        let remote = Handles {
            registry: poll.registry().try_clone()?,
            waker: mio::Waker::new(poll.registry(), WAKER)?,
        };
        let events = Events::with_capacity(EVENTS_PER_TURN);
        Ok((
            Self {
                poll,
                events,
                alarm: Alarm::default(),
            },
            Remote(RwLock::new(Some(remote))),
        ))
    }

    /// Waits for events and passes each source's token and readiness to `record`.
    pub(super) fn select(
        &mut self,
        wait: Wait,
        mut record: impl FnMut(usize, Ready),
    ) -> io::Result<()> {
        let timeout = match wait {
            Wait::No => Some(Duration::ZERO),
            Wait::Until(deadline) if self.alarm.set(deadline, self.poll.registry(), ALARM) => None,
            Wait::Until(deadline) => Some(deadline.saturating_duration_since(Instant::now())),
            Wait::Forever => None,
        };
        match self.poll.poll(&mut self.events, timeout) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => return Ok(()),
            result => result?,
        }
        for event in &self.events {
            match event.token() {
                WAKER => {}
                ALARM => self.alarm.rang(),
                Token(token) => record(token, flags(event)),
            }
        }
        Ok(())
    }
}

/// An error or a hang-up makes a source ready: the next operation then tells what happened.
#[inline]
fn flags(event: &Event) -> Ready {
    let when = |happened, flags| if happened { flags } else { Ready::NONE };
    when(event.is_readable(), Ready::READ)
        | when(event.is_writable() || event.is_write_closed(), Ready::WRITE)
        | when(event.is_error(), Ready::READ | Ready::WRITE)
        | when(event.is_read_closed(), Ready::READ | Ready::PEER_CLOSED)
        | when(event.is_priority(), Ready::URGENT)
}

/// The side of a selector that any thread may use.
///
/// It is closed when the loop ends, so that a handle kept for longer holds no descriptor.
pub(super) struct Remote(RwLock<Option<Handles>>);

struct Handles {
    registry: Registry,
    waker: mio::Waker,
}

impl Remote {
    pub(super) fn wake(&self) -> io::Result<()> {
        self.unless_closed(|handles| handles.waker.wake())
    }

    pub(super) fn register(
        &self,
        source: &mut dyn Source,
        token: usize,
        interest: Interest,
    ) -> io::Result<()> {
        self.unless_closed(|handles| handles.registry.register(source, Token(token), interest))
    }

    pub(super) fn deregister(&self, source: &mut dyn Source) -> io::Result<()> {
        self.unless_closed(|handles| handles.registry.deregister(source))
    }

    pub(super) fn close(&self) {
        self.0
            .write()
            .unwrap_or_else(PoisonError::into_inner)
            .take();
    }

    fn unless_closed(&self, call: impl FnOnce(&Handles) -> io::Result<()>) -> io::Result<()> {
        self.0
            .read()
            .unwrap_or_else(PoisonError::into_inner)
            .as_ref()
            .map_or(Ok(()), call)
    }
}
