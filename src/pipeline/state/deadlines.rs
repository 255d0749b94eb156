//! The table of a pipeline's deadlines, and the one timer that serves them all.
//!
//! Activity only stores its time. Each deadline is worked out from that when it is asked for.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use crate::event_loop::clock::after;
use crate::event_loop::{budget, local};
use crate::net::{ChannelInfo, Delivery};
use crate::time::{self, Sleep};

pub(super) const DEFAULT_CLOSE_TIMEOUT: Duration = Duration::from_secs(30);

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
pub(crate) enum DeadlineKind {
    Event(Idle),
    IdleTimeout,
    CloseTimeout,
    MaxAge,
}

struct Deadline {
    kind: DeadlineKind,
    period: Duration,
    /// The period counts from here at the earliest: from when it was set, or last fired.
    from: Instant,
}

pub(crate) struct Deadlines {
    table: Vec<Deadline>,
    pub(crate) close_timeout: Duration,
    /// Whether the handlers are done with the last message. From then on the close timeout always runs.
    is_closing: bool,
    /// Whether an [`Idle::Writer`] event waits for the handlers to be free.
    pub(crate) owes_writer_idle: bool,
    last_read: Instant,
    delivery: Delivery,
    timer: Sleep,
}

impl Deadlines {
    pub(super) fn new() -> Self {
        let now = time::now();
        Self {
            table: Vec::new(),
            close_timeout: DEFAULT_CLOSE_TIMEOUT,
            is_closing: false,
            owes_writer_idle: false,
            last_read: now,
            delivery: Delivery::new(now),
            timer: time::sleep_until(now),
        }
    }

    /// Sets a deadline anew, counting from now, or with `None` removes it.
    pub(crate) fn set(&mut self, kind: DeadlineKind, period: Option<Duration>) {
        self.table.retain(|deadline| deadline.kind != kind);
        self.owes_writer_idle &= kind != DeadlineKind::Event(Idle::Writer);
        if let Some(period) = period {
            let from = time::now();
            self.table.reserve_exact(1);
            self.table.push(Deadline { kind, period, from });
        }
    }

    pub(crate) fn period(&self, kind: DeadlineKind) -> Option<Duration> {
        Some(self.table.iter().find(|it| it.kind == kind)?.period)
    }

    /// Has every deadline count from now, since the pipeline may have been built long before it is run.
    pub(crate) fn start(&mut self) {
        let now = time::now();
        self.table.iter_mut().for_each(|it| it.from = now);
    }

    pub(crate) fn begin_closing(&mut self) {
        self.is_closing = true;
        self.set(DeadlineKind::CloseTimeout, Some(self.close_timeout));
    }

    /// The handlers may take their time over the last message, but its output may not. So until
    /// they are done, the close timeout runs only while output waits.
    pub(crate) fn watch_last_message(&mut self, output_waits: bool) {
        let kind = DeadlineKind::CloseTimeout;
        if !self.is_closing && output_waits != self.period(kind).is_some() {
            self.set(kind, output_waits.then_some(self.close_timeout));
        }
    }

    /// Like `note_written`, this reads the clock. The start of the turn will not do, since a handler may have blocked.
    pub(crate) fn note_read(&mut self) {
        self.last_read = time::now();
    }

    pub(crate) fn note_written(&mut self) {
        self.delivery.note_written(time::now());
        self.owes_writer_idle = false;
    }

    /// Resolves to a deadline that has come, with its period.
    ///
    /// A pipeline that is not `reading` cannot know that its peer is silent, so the events that
    /// would say so are left out.
    pub(crate) fn poll_due(
        &mut self,
        cx: &mut Context<'_>,
        info: &ChannelInfo,
        reading: bool,
        output_waits: bool,
    ) -> Poll<(DeadlineKind, Duration)> {
        if output_waits || self.is_closing {
            self.delivery.watch(|| info.delivery_mark());
        }
        // The loop knows of all that arrived before its turn began, and of nothing later.
        let known_until = local::require("a pipeline").clock.turn_start();
        while let Some((at, index)) = self.earliest(reading) {
            if at > known_until {
                self.timer.reset(at);
                ready!(Pin::new(&mut self.timer).poll(cx));
            }
            // If tokio's budget is spent, the last read was not tried, and the peer may not be silent.
            if reading {
                ready!(budget::poll_tokio_has_some(cx));
            }
            let Deadline { kind, period, .. } = self.table[index];
            let counts_output = !matches!(
                kind,
                DeadlineKind::MaxAge | DeadlineKind::Event(Idle::Reader)
            );
            if counts_output && self.delivery.look(time::now(), info.delivery_mark()) {
                continue;
            }
            match kind {
                DeadlineKind::IdleTimeout | DeadlineKind::MaxAge => _ = self.table.remove(index),
                _ => self.table[index].from = time::now(),
            }
            return Poll::Ready((kind, period));
        }
        Poll::Pending
    }

    /// When the next deadline is due, and its index in the table.
    fn earliest(&self, reading: bool) -> Option<(Instant, usize)> {
        let last_write = self.delivery.moved_at();
        let due = |(index, deadline): (usize, &Deadline)| {
            let since = match deadline.kind {
                DeadlineKind::Event(Idle::Reader | Idle::All) if !reading => return None,
                DeadlineKind::Event(Idle::Reader) => self.last_read,
                DeadlineKind::Event(Idle::Writer) | DeadlineKind::CloseTimeout => last_write,
                DeadlineKind::Event(Idle::All) | DeadlineKind::IdleTimeout => {
                    self.last_read.max(last_write)
                }
                DeadlineKind::MaxAge => deadline.from,
            };
            Some((after(since.max(deadline.from), deadline.period), index))
        };
        self.table.iter().enumerate().filter_map(due).min()
    }
}
