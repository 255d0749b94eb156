//! Idle events and timeouts, all on one timer.
//!
//! Activity only stores the time. The timer may therefore fire early, and is then set again.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::Idle;
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::time::{self, Sleep};

pub(super) const DEFAULT_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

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
    /// While output waits for the peer: since when, and how much the system held at that time.
    blocked: Option<(Instant, Option<usize>)>,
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
            close_timeout: DEFAULT_CLOSE_TIMEOUT,
            last_read: now,
            last_write: now,
            blocked: None,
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
        (self.last_write, self.blocked) = (turn_start(), None);
    }

    pub(super) fn note_blocked(&mut self, unacknowledged: impl FnOnce() -> Option<usize>) {
        self.blocked
            .get_or_insert_with(|| (turn_start(), unacknowledged()));
    }

    /// Resolves to an alarm that is due, and its limit. Events are left out unless `with_events`.
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        with_events: bool,
        unacknowledged: impl Fn() -> Option<usize>,
    ) -> Poll<(Alarm, Duration)> {
        loop {
            let wanted = |(_, watch): &(usize, &Watch)| {
                with_events || !matches!(watch.alarm, Alarm::Event(_))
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
            // The system says "writable" only when much of its buffer is free, so a slow peer can
            // go on reading for long without any write succeeding.
            if let Some((_, before)) = self.blocked
                && let held = unacknowledged()
                && held < before
            {
                self.note_written();
                self.note_blocked(|| held);
                continue;
            }
            let watch = &mut self.watches[index];
            watch.went_off = turn_start();
            return Poll::Ready((watch.alarm, watch.limit));
        }
    }

    fn deadline(&self, watch: &Watch) -> Option<Instant> {
        let since = match watch.alarm {
            Alarm::Event(Idle::Reader) => self.last_read,
            Alarm::Event(Idle::Writer) => self.last_write,
            Alarm::Event(Idle::All) | Alarm::IdleTimeout => self.last_read.max(self.last_write),
            Alarm::WriteStall => self.blocked?.0,
        };
        Some(after(since.max(watch.went_off), watch.limit))
    }
}
