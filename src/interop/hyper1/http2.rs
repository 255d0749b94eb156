//! Serving HTTP/2: when a client is sent away, and when its connection is closed.

use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::connection::{Awaited, Connection, HTTP2_PREFACE, left_in_mid_request, to_io_error};
use super::runtime::StreamName;
use super::service::ConnectionService;
use super::service::sealed::Servable;
use super::streams::{Flow, Http2Streams};
use super::transport::Transport;
use crate::event_loop::clock::after;
use crate::net::CloseReason;
use crate::time;

/// How long a client with no open stream has to answer a GOAWAY. hyper would wait for ever.
const GOAWAY_PATIENCE: Duration = Duration::from_millis(500);
/// Open streams are looked at this many times in each timeout for a stall.
const LOOKS_PER_TIMEOUT: u32 = 8;
const SHORTEST_PERIOD: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Watch {
    /// None while a stream is open.
    awaited: Option<Awaited>,
    next_look: Option<Instant>,
    /// Whether hyper has been told to take no more requests.
    is_leaving: bool,
}

impl Connection {
    pub(super) async fn http2(
        &mut self,
        service: ConnectionService<impl Servable>,
    ) -> io::Result<()> {
        let shared = self.shared.clone();
        shared.wire().streams = Some(Box::new(Http2Streams::new(HTTP2_PREFACE.len())));
        let mut name = StreamName::new(&shared.info);
        let mut hyper =
            pin!((shared.settings.http2).serve_connection(Transport(shared.clone()), service));
        let mut watch = Watch {
            awaited: Some(Awaited::RestOfHead),
            ..Watch::default()
        };
        let ended = poll_fn(|cx| {
            loop {
                let polled = name.enter(|| shared.poll_hyper(|| hyper.as_mut().poll(cx)));
                if let Poll::Ready(ended) = polled {
                    return Poll::Ready(ended.map_err(to_io_error));
                }
                let _ = shared.wire().poll_flush(cx)?;
                ready!(self.poll_watch(cx, &mut watch))?;
                if std::mem::replace(&mut watch.is_leaving, true) {
                    return Poll::Ready(Ok(()));
                }
                hyper.as_mut().graceful_shutdown();
                self.since = time::now();
            }
        })
        .await;

        // hyper calls that a success between frames, and an error of no known kind inside one.
        let wire = shared.wire();
        let is_unfinished = wire
            .streams
            .as_deref()
            .is_some_and(Http2Streams::expects_input);
        match wire.is_at_eof && is_unfinished && !shared.info.ends_in_reset() {
            true => Err(left_in_mid_request()),
            false => ended,
        }
    }

    /// Resolves when the client is to be sent away, and then again when its connection is to close.
    fn poll_watch(&mut self, cx: &mut Context<'_>, watch: &mut Watch) -> Poll<io::Result<()>> {
        let moment = self.look_for_drain(cx);
        let awaited = self.with_streams(|streams| match streams.is_in_head() {
            _ if streams.any_open() => None,
            false if self.shared.has_served.get() => Some(Awaited::NextRequest),
            _ => Some(Awaited::RestOfHead),
        });
        let has_changed = std::mem::replace(&mut watch.awaited, awaited) != awaited;
        if (self.shared.has_moved.take() || has_changed) && awaited.is_some() {
            self.since = time::now();
        }
        let timeouts = [
            self.shared.settings.body_timeout,
            self.shared.info.stall_timeout().unwrap_or(Duration::MAX),
        ];
        let period = (timeouts[0].min(timeouts[1]) / LOOKS_PER_TIMEOUT).max(SHORTEST_PERIOD);
        loop {
            let of_age = self.look_at_age().map(|left| after(time::now(), left));
            if self.shared.is_last.get() && !watch.is_leaving {
                return Poll::Ready(Ok(()));
            }
            if awaited.is_none() && watch.next_look.is_none() {
                watch.next_look = Some(after(time::now(), period));
            }
            let of_client = awaited.map(|awaited| match watch.is_leaving {
                true => self.since + GOAWAY_PATIENCE.min(moment.unwrap_or(GOAWAY_PATIENCE)),
                false => self.client_deadline(awaited),
            });
            let deadlines = [of_age, watch.next_look, of_client].into_iter().flatten();
            let deadline = deadlines
                .min()
                .expect("there is a look or a client's deadline");
            ready!(self.poll_timer(cx, deadline));
            if watch.next_look.take_if(|at| *at == deadline).is_some() {
                self.look_for_stalls(period, timeouts)?;
            } else if of_client == Some(deadline) {
                self.shared.info.note_closing(CloseReason::Idle);
                return Poll::Ready(Ok(()));
            }
        }
    }

    /// A stalled stream has its client sent away. The connection is reset once it has no other.
    fn look_for_stalls(&self, period: Duration, timeouts: [Duration; 2]) -> io::Result<()> {
        let spares_answered = self.shared.has_quiet_streams.get();
        match self.with_streams(|streams| streams.look(period, timeouts, spares_answered)) {
            None => {}
            Some((_, false)) => {
                self.shared.info.note_closing(CloseReason::Stalled);
                self.shared.is_last.set(true);
            }
            Some((Flow::Request, true)) => {
                return Err(self.give_up("sent nothing of a request's body", timeouts[0]));
            }
            Some((Flow::Response, true)) => {
                return Err(self.give_up("taken nothing of a response", timeouts[1]));
            }
        }
        Ok(())
    }

    fn with_streams<T>(&self, read: impl FnOnce(&mut Http2Streams) -> T) -> T {
        read(
            self.shared
                .wire()
                .streams
                .as_mut()
                .expect("HTTP/2 has them"),
        )
    }
}
