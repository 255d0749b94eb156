//! User events and timers. An event is a timer that is due at once, so one queue orders them all.

use std::any::Any;
use std::collections::BTreeMap;
use std::fmt;
use std::pin::Pin;
use std::task::Context;
use std::time::{Duration, Instant};

use crate::event_loop::clock::after;
use crate::panic;
use crate::sys::Serial;
use crate::sys::udp::Route;
use crate::time::{self, Sleep};

/// A value of any type on its way past the handlers, [sent](crate::pipeline::Context::send_event) to them or
/// set as a [timer](crate::pipeline::Context::set_timer). [`Handler::on_event`](crate::pipeline::Handler::on_event) has
/// an example.
pub struct UserEvent {
    /// None once a handler has taken it.
    value: Option<Box<dyn Any>>,
    timer: Option<TimerId>,
    /// Whom the handlers of a datagram pipeline write to meanwhile.
    pub(crate) peer: Option<Route>,
    /// What it counts as towards the limit for events that come through handles. Zero for any other.
    weight: usize,
}

impl UserEvent {
    /// Whether the value is a `T`.
    pub fn is<T: Any>(&self) -> bool {
        self.get::<T>().is_some()
    }

    /// The value, if it is a `T`. Later handlers see it too.
    pub fn get<T: Any>(&self) -> Option<&T> {
        self.value.as_ref()?.downcast_ref()
    }

    /// Takes the value, if it is a `T`. No later handler then hears of the event.
    pub fn take<T: Any>(&mut self) -> Option<T> {
        let value = self.value.take_if(|value| value.is::<T>())?;
        value.downcast().ok().map(|value| *value)
    }

    /// The timer that this comes from, if one.
    pub fn timer(&self) -> Option<TimerId> {
        self.timer
    }

    pub(crate) fn is_taken(&self) -> bool {
        self.value.is_none()
    }
}

impl fmt::Debug for UserEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("UserEvent")
            .field("timer", &self.timer)
            .finish_non_exhaustive()
    }
}

/// Names a [timer](crate::pipeline::Context::set_timer), and no other in the process or simulation. Dropping it leaves the
/// timer set.
///
/// Ids are ordered by when their timers are due, and then by when those were set.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TimerId {
    at: Instant,
    number: u64,
}

impl TimerId {
    pub(crate) fn new(at: Instant) -> Self {
        static TIMERS: Serial = Serial::new();
        let number = TIMERS.next();
        Self { at, number }
    }
}

impl fmt::Debug for TimerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("TimerId").field(&self.number).finish()
    }
}

/// Its methods return the events that they remove, since a value's destructor may use a context.
#[derive(Default)]
pub(crate) struct EventQueue {
    by_time: BTreeMap<TimerId, Box<UserEvent>>,
    /// Events up to this time are due. Keeping it spares each message a look at the clock.
    due_until: Option<Instant>,
    /// The weight of those that came through handles.
    pub(super) mailed_weight: usize,
    alarm: Option<Sleep>,
}

impl EventQueue {
    pub(crate) fn send(&mut self, value: Box<dyn Any>, peer: Option<Route>, weight: usize) {
        let (now, value, timer) = (time::now(), Some(value), None);
        self.due_until = self.due_until.max(Some(now));
        self.mailed_weight += weight;
        let event = Box::new(UserEvent {
            value,
            timer,
            peer,
            weight,
        });
        self.by_time.insert(TimerId::new(now), event);
    }

    pub(crate) fn set_timer(
        &mut self,
        delay: Duration,
        value: Box<dyn Any>,
        peer: Option<Route>,
    ) -> TimerId {
        let id = TimerId::new(after(time::now(), delay));
        let (value, timer, weight) = (Some(value), Some(id), 0);
        let event = Box::new(UserEvent {
            value,
            timer,
            peer,
            weight,
        });
        self.by_time.insert(id, event);
        id
    }

    pub(crate) fn cancel(&mut self, timer: TimerId) -> Option<Box<UserEvent>> {
        self.by_time.remove(&timer)
    }

    pub(crate) fn discard(self) {
        for event in self.by_time.into_values() {
            panic::contain("the destructor of an event", || drop(event));
        }
    }

    pub(crate) fn has_due(&self) -> bool {
        let first = self.by_time.keys().next();
        first.is_some_and(|first| Some(first.at) <= self.due_until)
    }

    pub(crate) fn pop_due(&mut self) -> Option<Box<UserEvent>> {
        let (_, event) = self.has_due().then(|| self.by_time.pop_first())??;
        self.mailed_weight -= event.weight;
        Some(event)
    }

    /// Notes which timers have fallen due, and has the task woken when the next does.
    pub(crate) fn watch(&mut self, cx: &mut Context<'_>) {
        if self.by_time.is_empty() {
            // An emptied map keeps its node.
            (self.by_time, self.alarm) = (BTreeMap::new(), None);
        }
        while let Some(next) = self.first_not_due() {
            let alarm = self.alarm.get_or_insert_with(|| time::sleep_until(next));
            alarm.reset(next);
            if Pin::new(alarm).poll(cx).is_pending() {
                return;
            }
            self.due_until = Some(time::now().max(next));
        }
    }

    fn first_not_due(&self) -> Option<Instant> {
        let number = u64::MAX;
        let first = match self.due_until {
            Some(at) => self.by_time.range(TimerId { at, number }..).next(),
            None => self.by_time.first_key_value(),
        };
        first.map(|(id, _)| id.at)
    }
}
