//! The table of a connection's deadlines. It is handed the time, and does no I/O.
//!
//! Activity only stores its time. Each deadline is worked out from that when it is asked for.

use std::time::{Duration, Instant};

use crate::event_loop::clock::after;
use crate::net::Delivery;
use crate::net::linger::{CLOSE_TIMEOUT, LingerLimits};

/// What has not happened for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Idle {
    /// No byte has been read.
    Reader,
    /// No byte has been written.
    Writer,
    /// Neither.
    All,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DeadlineKind {
    Event(Idle),
    IdleTimeout,
    WriteStall,
    CloseTimeout,
    MaxAge,
}

struct Deadline {
    kind: DeadlineKind,
    period: Duration,
    /// The period counts from here at the earliest: from when it was set, or last fired.
    from: Instant,
}

pub(super) struct Deadlines {
    table: Vec<Deadline>,
    /// Enters the table when the connection begins to close.
    pub(super) close_timeout: Duration,
    last_read: Instant,
    delivery: Delivery,
    /// Since when the transport has taken no more.
    blocked_since: Option<Instant>,
    pub(super) has_aged: bool,
}

impl Deadlines {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            table: Vec::new(),
            close_timeout: CLOSE_TIMEOUT,
            last_read: now,
            delivery: Delivery::new(now),
            blocked_since: None,
            has_aged: false,
        }
    }

    pub(super) fn set(&mut self, kind: DeadlineKind, period: Duration, from: Instant) {
        self.unset(kind);
        self.table.reserve_exact(1);
        self.table.push(Deadline { kind, period, from });
    }

    pub(super) fn unset(&mut self, kind: DeadlineKind) {
        self.table.retain(|deadline| deadline.kind != kind);
    }

    /// The pipeline begins to run, and may have been built long ago.
    pub(super) fn start(&mut self, now: Instant) {
        (self.last_read, self.delivery) = (now, Delivery::new(now));
        self.table
            .iter_mut()
            .for_each(|deadline| deadline.from = now);
    }

    /// Starts the close timeout, unless it is running.
    pub(super) fn begin_closing(&mut self, now: Instant) {
        if !self.is_closing() {
            self.set(DeadlineKind::CloseTimeout, self.close_timeout, now);
        }
    }

    pub(super) fn is_closing(&self) -> bool {
        let mut table = self.table.iter();
        table.any(|deadline| deadline.kind == DeadlineKind::CloseTimeout)
    }

    /// The timeouts go on while the system delivers the last output.
    pub(super) fn linger_limits(&self) -> LingerLimits {
        let period = |kind| {
            let deadline = self.table.iter().find(|it| it.kind == kind);
            deadline.map_or(Duration::MAX, |it| it.period)
        };
        LingerLimits {
            stall: self.close_timeout.min(period(DeadlineKind::WriteStall)),
            idle: period(DeadlineKind::IdleTimeout),
        }
    }

    #[inline]
    pub(super) fn note_read(&mut self, now: Instant) {
        self.last_read = now;
    }

    #[inline]
    pub(super) fn note_written(&mut self, now: Instant) {
        self.delivery.note_written(now);
        self.blocked_since = None;
    }

    pub(super) fn note_blocked(&mut self, now: Instant) {
        self.blocked_since.get_or_insert(now);
    }

    /// The connection is about to wait. `queued` reads the system's queue, if a deadline needs it.
    pub(super) fn note_waiting(&mut self, queued: impl FnOnce() -> Option<usize>) {
        if self.blocked_since.is_some() || self.is_closing() {
            self.delivery.watch(queued);
        }
    }

    /// The earliest deadline. A pipeline that is not `reading` cannot know that its peer is silent,
    /// so the events that would say so are left out.
    #[inline]
    pub(super) fn next(&self, reading: bool) -> Option<(Instant, DeadlineKind)> {
        let last_write = self.delivery.moved_at();
        let due = |deadline: &Deadline| {
            let since = match deadline.kind {
                DeadlineKind::Event(Idle::Reader | Idle::All) if !reading => return None,
                DeadlineKind::Event(Idle::Reader) => self.last_read,
                DeadlineKind::Event(Idle::Writer) | DeadlineKind::CloseTimeout => last_write,
                DeadlineKind::Event(Idle::All) | DeadlineKind::IdleTimeout => {
                    self.last_read.max(last_write)
                }
                DeadlineKind::MaxAge => deadline.from,
                DeadlineKind::WriteStall => self.blocked_since?.max(last_write),
            };
            let at = after(since.max(deadline.from), deadline.period);
            Some((at, deadline.kind))
        };
        self.table.iter().filter_map(due).min_by_key(|(at, _)| *at)
    }

    /// Fires a deadline that has come, and returns its period. If the system's queue shows that
    /// output has moved after all, the deadline is put off instead.
    pub(super) fn fire(
        &mut self,
        kind: DeadlineKind,
        now: Instant,
        queued: impl FnOnce() -> Option<usize>,
    ) -> Option<Duration> {
        if kind == DeadlineKind::MaxAge {
            self.has_aged = true;
        } else if kind != DeadlineKind::Event(Idle::Reader) && self.delivery.look(now, queued()) {
            return None;
        }
        let deadline = self.table.iter_mut().find(|it| it.kind == kind)?;
        deadline.from = now;
        let period = deadline.period;
        if let DeadlineKind::IdleTimeout | DeadlineKind::MaxAge = kind {
            // The handlers' goodbye has the close timeout.
            self.unset(kind);
        }
        Some(period)
    }
}
