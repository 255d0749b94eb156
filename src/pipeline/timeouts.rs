//! Idle events and timeouts, all on one timer.
//!
//! Activity only stores the time. The timer may therefore fire early, and is then set again.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::Idle;
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::net::linger::CLOSE_TIMEOUT;
use crate::time::{self, Sleep};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Alarm {
    Event(Idle),
    IdleTimeout,
    WriteStall,
}

struct Watch {
    alarm: Alarm,
    limit: Duration,
    /// It goes off again only after another whole period.
    went_off: Instant,
}

pub(super) struct Timeouts {
    watches: Vec<Watch>,
    pub(super) close_timeout: Duration,
    last_read: Instant,
    last_write: Instant,
    /// Since when output has been waiting for the peer.
    blocked: Option<Instant>,
    /// What the system had yet to deliver when last asked. 0 if it has not been since the last write.
    unacknowledged: usize,
    timer: Sleep,
}

/// The loop has read its clock for this turn already.
#[inline]
fn turn_start() -> Instant {
    local::with(|local| local.clock.turn_start()).unwrap_or_else(Instant::now)
}

impl Timeouts {
    pub(super) fn new() -> Self {
        let now = time::now();
        Self {
            watches: Vec::new(),
            close_timeout: CLOSE_TIMEOUT,
            last_read: now,
            last_write: now,
            blocked: None,
            unacknowledged: 0,
            timer: time::sleep_until(now),
        }
    }

    pub(super) fn watch(&mut self, alarm: Alarm, limit: Duration) {
        self.watches.retain(|watch| watch.alarm != alarm);
        self.watches.reserve_exact(1);
        self.watches.push(Watch {
            alarm,
            limit,
            went_off: self.last_read,
        });
    }

    #[inline]
    pub(super) fn note_read(&mut self) {
        self.last_read = turn_start();
    }

    #[inline]
    pub(super) fn note_written(&mut self) {
        (self.last_write, self.blocked, self.unacknowledged) = (turn_start(), None, 0);
    }

    pub(super) fn note_blocked(&mut self, unacknowledged: impl FnOnce() -> Option<usize>) {
        if self.blocked.is_none() {
            self.blocked = Some(turn_start());
            self.unacknowledged = unacknowledged().unwrap_or(0);
        }
    }

    /// Resolves to an alarm that is due, and its limit. Unless the pipeline is `reading`, it
    /// cannot know that the peer is silent, so the events that say so are left out.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        reading: bool,
        unacknowledged: impl Fn() -> Option<usize>,
    ) -> Poll<(Alarm, Duration)> {
        loop {
            let wanted = |(_, watch): &(usize, &Watch)| {
                reading || !matches!(watch.alarm, Alarm::Event(Idle::Reader | Idle::All))
            };
            let watches = self.watches.iter().enumerate().filter(wanted);
            let Some((deadline, index)) = watches
                .filter_map(|(index, watch)| Some((self.deadline(watch)?, index)))
                .min()
            else {
                return Poll::Pending;
            };
            self.timer.reset(deadline);
            ready!(Pin::new(&mut self.timer).poll(cx));
            if self.watches[index].alarm != Alarm::Event(Idle::Reader)
                && self.note_delivery(unacknowledged().unwrap_or(0))
            {
                continue;
            }
            let watch = &mut self.watches[index];
            watch.went_off = turn_start();
            return Poll::Ready((watch.alarm, watch.limit));
        }
    }

    /// Counts a change in what the system holds as a write, and returns whether there was one.
    ///
    /// It can hold megabytes, and says "writable" only when much of that has gone. So a slow peer
    /// can go on reading for long after the last write that succeeded.
    fn note_delivery(&mut self, unacknowledged: usize) -> bool {
        let moved = std::mem::replace(&mut self.unacknowledged, unacknowledged) != unacknowledged;
        if moved {
            self.last_write = turn_start();
            self.blocked = self.blocked.and(Some(self.last_write));
        }
        moved
    }

    fn deadline(&self, watch: &Watch) -> Option<Instant> {
        let since = match watch.alarm {
            Alarm::Event(Idle::Reader) => self.last_read,
            Alarm::Event(Idle::Writer) => self.last_write,
            Alarm::Event(Idle::All) | Alarm::IdleTimeout => self.last_read.max(self.last_write),
            Alarm::WriteStall => self.blocked?,
        };
        Some(after(since.max(watch.went_off), watch.limit))
    }
}
