//! When a served connection is sent away or closed. It is handed the time, and does no I/O.
//!
//! A busy connection has no deadline. An idle one has the header timeout, which starts again with
//! each request, and for as long as the client goes on taking its last response from the system.

use std::time::{Duration, Instant};

use crate::event_loop::clock::after;
use crate::net::Delivery;

/// How long an idle HTTP/2 client has to answer a GOAWAY. hyper would wait for ever.
const GOAWAY_PATIENCE: Duration = Duration::from_millis(500);
/// The system's queue is first read after this fraction of the timeout. To read it as the response
/// ends would cost every request a system call.
const FIRST_LOOK_DIVISOR: u32 = 8;

pub(super) struct HttpMachine {
    phase: HttpPhase,
    is_http2: bool,
    has_served: bool,
    /// Whether hyper has been told to take no more requests.
    is_leaving: bool,
}

enum HttpPhase {
    Busy,
    Idle {
        timeout: Duration,
        deadline: Instant,
        response: LastResponse,
    },
}

enum LastResponse {
    Delivered,
    /// The system may hold some of it. That is to be checked at this time.
    Written(Instant),
    Queued(Delivery),
}

/// The state of the connection at one moment.
#[derive(Clone, Copy, Debug)]
pub(super) struct HttpReading {
    /// Whether a request or a response is under way, bodies included.
    pub(super) busy: bool,
    /// Whether a request has arrived since the last step.
    pub(super) requested: bool,
    pub(super) shutting_down: bool,
    /// How long the client has for a head.
    pub(super) timeout: Duration,
    /// The connection's delivery mark, if the last step asked for it.
    pub(super) queued: Option<u64>,
}

#[derive(Debug, PartialEq)]
pub(super) enum HttpAction {
    /// Step again when the reading may have changed.
    Wait,
    /// The same, but by this time at the latest.
    WaitUntil(Instant),
    /// Step again with `queued` filled in.
    ReadQueue,
    /// Have hyper finish what it has begun and take no more, and step again.
    AskToLeave,
    Close,
    /// Close, and report that no head came in this time.
    TimeOut(Duration),
}

impl HttpMachine {
    pub(super) fn new(now: Instant, timeout: Duration) -> Self {
        Self {
            phase: HttpPhase::idle(now, timeout, false),
            is_http2: false,
            has_served: false,
            is_leaving: false,
        }
    }

    pub(super) fn speak_http2(&mut self) {
        self.is_http2 = true;
    }

    pub(super) fn is_http2(&self) -> bool {
        self.is_http2
    }

    pub(super) fn has_served(&self) -> bool {
        self.has_served
    }

    pub(super) fn is_leaving(&self) -> bool {
        self.is_leaving
    }

    /// `now` is not called for a busy connection.
    #[inline]
    pub(super) fn step(
        &mut self,
        now: impl FnOnce() -> Instant,
        reading: &HttpReading,
    ) -> HttpAction {
        self.has_served |= reading.requested;
        if reading.busy || reading.requested {
            self.phase = HttpPhase::Busy;
        }
        if reading.shutting_down && !self.is_leaving {
            // hyper would wait for the rest of a first HTTP/1 head.
            if !self.is_http2 && !self.has_served {
                return HttpAction::Close;
            }
            return self.leave();
        }
        if reading.busy {
            return HttpAction::Wait;
        }

        let allowed = if self.is_http2 && self.is_leaving {
            GOAWAY_PATIENCE
        } else {
            reading.timeout
        };
        match self
            .phase
            .wait(now(), allowed, self.has_served, reading.queued)
        {
            HttpAction::TimeOut(_) if self.is_http2 && self.is_leaving => HttpAction::Close,
            HttpAction::TimeOut(_) if self.is_http2 => self.leave(),
            action => action,
        }
    }

    fn leave(&mut self) -> HttpAction {
        self.is_leaving = true;
        // The next step that finds the connection idle starts the time afresh.
        self.phase = HttpPhase::Busy;
        HttpAction::AskToLeave
    }
}

impl HttpPhase {
    #[inline]
    fn idle(now: Instant, timeout: Duration, has_served: bool) -> Self {
        let response = if has_served {
            LastResponse::Written(after(now, timeout / FIRST_LOOK_DIVISOR))
        } else {
            LastResponse::Delivered
        };
        Self::Idle {
            timeout,
            deadline: after(now, timeout),
            response,
        }
    }

    /// One step of a connection that is idle now.
    #[inline]
    fn wait(
        &mut self,
        now: Instant,
        allowed: Duration,
        has_served: bool,
        queued: Option<u64>,
    ) -> HttpAction {
        let Self::Idle {
            timeout,
            deadline,
            response,
        } = self
        else {
            *self = Self::idle(now, allowed, has_served);
            return self.wait(now, allowed, has_served, None);
        };
        // hyper's own setting for HTTP/1 shows only once hyper has begun to read.
        if allowed < *timeout && after(now, allowed) < *deadline {
            (*timeout, *deadline) = (allowed, after(now, allowed));
        }
        match (&mut *response, queued) {
            (LastResponse::Written(look_at), _) if now < *look_at => {
                return HttpAction::WaitUntil(*look_at);
            }
            (LastResponse::Written(_), None) => return HttpAction::ReadQueue,
            (LastResponse::Written(_), Some(0)) => *response = LastResponse::Delivered,
            (LastResponse::Written(_), Some(mark)) => {
                let mut delivery = Delivery::new(now);
                delivery.watch(|| mark);
                *response = LastResponse::Queued(delivery);
                // If this look comes late, the next still needs time to see a change.
                *deadline = after(now, *timeout / 2).max(*deadline);
            }
            (LastResponse::Queued(_), None) if now >= *deadline => return HttpAction::ReadQueue,
            (LastResponse::Queued(delivery), Some(left)) => {
                if delivery.look(now, left) {
                    *deadline = after(delivery.moved_at(), *timeout);
                }
                if left == 0 {
                    *response = LastResponse::Delivered;
                }
            }
            (LastResponse::Queued(_) | LastResponse::Delivered, _) => {}
        }
        if now < *deadline {
            HttpAction::WaitUntil(*deadline)
        } else {
            HttpAction::TimeOut(*timeout)
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(32);

    /// A connection that does as the machine says, on a clock of its own.
    struct Simulated {
        machine: HttpMachine,
        now: Instant,
        reading: HttpReading,
        queue: u64,
        asked_to_leave: Option<Instant>,
    }

    impl Simulated {
        fn new(is_http2: bool) -> Self {
            let now = Instant::now();
            let mut machine = HttpMachine::new(now, TIMEOUT);
            machine.is_http2 = is_http2;
            let reading = HttpReading {
                busy: false,
                requested: false,
                shutting_down: false,
                timeout: TIMEOUT,
                queued: None,
            };
            Self {
                machine,
                now,
                reading,
                queue: 0,
                asked_to_leave: None,
            }
        }

        /// Lets `time` pass, or less if the connection is closed. Returns whether it is.
        fn closes_within(&mut self, time: Duration) -> bool {
            let end = self.now + time;
            for _ in 0..100 {
                let action = self.machine.step(|| self.now, &self.reading);
                (self.reading.requested, self.reading.queued) = (false, None);
                match action {
                    HttpAction::WaitUntil(at) if at <= end => self.now = at,
                    HttpAction::Wait | HttpAction::WaitUntil(_) => {
                        self.now = end;
                        return false;
                    }
                    HttpAction::ReadQueue => self.reading.queued = Some(self.queue),
                    HttpAction::AskToLeave => {
                        assert!(self.asked_to_leave.replace(self.now).is_none())
                    }
                    HttpAction::Close | HttpAction::TimeOut(_) => return true,
                }
            }
            panic!("the machine spins");
        }
    }

    #[test]
    fn a_response_that_moves_in_the_systems_queue_is_not_cut() {
        for is_http2 in [false, true] {
            let mut it = Simulated::new(is_http2);
            (it.reading.requested, it.queue) = (true, 100);
            while it.queue > 1 {
                assert!(!it.closes_within(TIMEOUT / 2) && it.asked_to_leave.is_none());
                it.queue -= 1;
            }
            assert!(it.closes_within(2 * TIMEOUT + GOAWAY_PATIENCE));
        }
    }

    proptest! {
        #[test]
        fn only_an_idle_connection_is_closed_and_on_time(
            is_http2: bool,
            events in vec((0..12u8, 0..40_000u64), 0..40),
        ) {
            let mut it = Simulated::new(is_http2);
            let (mut idle_since, mut moved_at) = (it.now, it.now);
            let last = [(3, 0), (11, 1_000_000)];
            for (event, millis) in events.into_iter().chain(last) {
                let was_busy = it.reading.busy;
                match event {
                    0..=2 => (it.reading.requested, it.reading.busy) = (true, event > 0),
                    3..=5 => it.reading.busy = false,
                    6 if was_busy => it.queue += 3,
                    7 | 8 if it.queue > 0 => (it.queue, moved_at) = (it.queue - 1, it.now),
                    9 if millis < 10_000 => it.reading.shutting_down = true,
                    _ => {}
                }
                if was_busy || it.reading.requested {
                    idle_since = it.now;
                }
                let (had_left, began) = (it.asked_to_leave.is_some(), it.now);
                let closed = it.closes_within(Duration::from_millis(millis));
                let since = idle_since.max(it.asked_to_leave.unwrap_or(idle_since));
                let is_sent_away = is_http2 && it.asked_to_leave.is_some();
                let allowed = if is_sent_away { GOAWAY_PATIENCE } else { TIMEOUT };

                if !had_left && let Some(asked) = it.asked_to_leave {
                    let is_due = !it.reading.busy && asked >= idle_since + TIMEOUT;
                    let is_on_time = if it.reading.shutting_down { asked == began } else { is_due };
                    prop_assert!(is_on_time);
                }
                if closed {
                    let is_unused = it.reading.shutting_down && !it.machine.has_served;
                    prop_assert!(!it.reading.busy);
                    prop_assert!(it.now >= since + allowed || is_unused && !is_http2);
                    return Ok(());
                }
                let latest = (since + allowed).max(moved_at + 2 * allowed);
                prop_assert!(it.reading.busy || it.now <= latest);
            }
            prop_assert!(false, "the connection never ended");
        }
    }
}
