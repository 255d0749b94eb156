//! Serving HTTP/2: when a client is sent away, and when its connection is closed.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::connection::{
    Awaited, Connection, HTTP2_PREFACE, NO_BODY, left_in_mid_request, to_io_error,
};
use super::exchange::ConnectionService;
use super::runtime::StreamName;
use super::service::sealed::Servable;
use super::streams::{Flow, Http2Streams};
use super::transport::Transport;
use crate::event_loop::clock::after;
use crate::net::CloseReason;
use crate::time;

/// How long a client with no open stream has to answer a GOAWAY. hyper would wait for ever.
const GOAWAY_TIMEOUT: Duration = Duration::from_millis(500);
/// Open streams are checked for a stall this many times in each timeout.
const CHECKS_PER_TIMEOUT: u32 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

/// What the connection waits for.
#[derive(Default)]
struct Http2Wait {
    /// It is `None` while a stream is open.
    awaited: Option<Awaited>,
    /// When the open streams are next checked for a stall.
    next_check: Option<Instant>,
    /// Whether hyper has been told to take no more requests.
    is_leaving: bool,
}

impl Connection {
    pub(super) async fn http2(
        &mut self,
        service: ConnectionService<impl Servable>,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        shared.io().streams = Some(Box::new(Http2Streams::new(HTTP2_PREFACE.len())));
        let mut name = StreamName::new(&shared.info);
        let mut hyper =
            pin!((shared.settings.http2).serve_connection(Transport(shared.clone()), service));
        let mut wait = Http2Wait {
            awaited: Some(Awaited::RestOfHead),
            ..Http2Wait::default()
        };
        let ended = poll_fn(|cx| {
            loop {
                let polled = name.enter(|| shared.poll_hyper(|| hyper.as_mut().poll(cx)));
                if let Poll::Ready(ended) = polled {
                    return Poll::Ready(ended.map_err(to_io_error));
                }
                let _ = shared.io().poll_flush(cx)?;
                ready!(self.poll_deadlines(cx, &mut wait))?;
                if std::mem::replace(&mut wait.is_leaving, true) {
                    return Poll::Ready(Ok(()));
                }
                hyper.as_mut().graceful_shutdown();
                self.since = time::now();
            }
        })
        .await;

        // hyper calls that a success between frames, and an error of no known kind inside one.
        let io = shared.io();
        let is_unfinished = io.streams.as_ref().is_some_and(|it| it.expects_input());
        match io.is_at_eof && is_unfinished && !shared.info.ends_in_reset() {
            true => Err(left_in_mid_request()),
            false => ended,
        }
    }

    /// Resolves when the client is to be sent away, and then again when its connection is to close.
    fn poll_deadlines(
        &mut self,
        cx: &mut Context<'_>,
        wait: &mut Http2Wait,
    ) -> Poll<io::Result<()>> {
        let moment = self.check_drain(cx);
        let awaited = self.with_streams(|streams| match streams.is_in_head() {
            _ if streams.any_open() => None,
            false if self.shared.has_served.get() => Some(Awaited::NextRequest),
            _ => Some(Awaited::RestOfHead),
        });
        let has_changed = std::mem::replace(&mut wait.awaited, awaited) != awaited;
        if (self.shared.has_new_request.take() || has_changed) && awaited.is_some() {
            self.since = time::now();
        }
        let timeouts = [
            self.shared.settings.body_timeout,
            self.shared.info.stall_timeout().unwrap_or(Duration::MAX),
        ];
        let period = (timeouts[0].min(timeouts[1]) / CHECKS_PER_TIMEOUT).max(SHORTEST_PERIOD);
        loop {
            let of_age = self.check_age().map(|left| after(time::now(), left));
            if self.shared.is_last.get() && !wait.is_leaving {
                return Poll::Ready(Ok(()));
            }
            if awaited.is_none() && wait.next_check.is_none() {
                wait.next_check = Some(after(time::now(), period));
            }
            let of_client = awaited.map(|awaited| match wait.is_leaving {
                true => self.since + GOAWAY_TIMEOUT.min(moment.unwrap_or(GOAWAY_TIMEOUT)),
                false => self.client_deadline(awaited),
            });
            let deadlines = [of_age, wait.next_check, of_client].into_iter().flatten();
            let deadline = deadlines.min().expect("a check or the client is due");
            ready!(self.poll_timer(cx, deadline));
            if wait.next_check.take_if(|at| *at == deadline).is_some() {
                self.check_for_stalls(period, timeouts)?;
            } else if of_client == Some(deadline) {
                self.shared.info.note_closing(CloseReason::Idle);
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// A stalled stream has its client sent away. The connection is reset once it has no other.
    fn check_for_stalls(&self, period: Duration, timeouts: [Duration; 2]) -> io::Result<()> {
        let spares_answered = self.shared.has_quiet_streams.get();
        match self.with_streams(|streams| streams.find_stall(period, timeouts, spares_answered)) {
            None => Ok(()),
            Some((_, false)) => {
                self.shared.info.note_closing(CloseReason::Stalled);
                self.shared.is_last.set(true);
                Ok(())
            }
            Some((Flow::Request, true)) => Err(self.give_up(NO_BODY, timeouts[0])),
            Some((Flow::Response, true)) => {
                Err(self.give_up("taken nothing of a response", timeouts[1]))
            }
        }
    }

    fn with_streams<T>(&self, read: impl FnOnce(&mut Http2Streams) -> T) -> T {
        let streams = &mut self.shared.io().streams;
        read(streams.as_mut().expect("HTTP/2 has them"))
    }
}
