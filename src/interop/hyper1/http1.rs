//! Serving HTTP/1.
//!
//! hyper holds two buffers of 8 KiB for a connection. So its connection is built when a request's first
//! byte arrives, and is taken apart again when the client is quiet.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use bytes::BytesMut;
use hyper::rt;

use super::connection::{Awaited, Connection, NO_BODY, left_in_mid_request, to_io_error};
use super::exchange::ConnectionService;
use super::service::sealed::Servable;
use super::state::{Http1Phase, HttpState};
use super::transport::Transport;
use crate::event_loop::clock::after;
use crate::time;

/// A client that comes back within this time is busy, and keeps hyper's connection until it is quiet for
/// as long. Any other loses it at once, so that a crowd of new clients never holds all those buffers.
const QUIET: Duration = Duration::from_millis(100);

/// What the connection waits for while hyper has it.
#[derive(Clone, Copy, PartialEq)]
enum Http1Wait {
    Client(Awaited),
    Body,
    /// The connection waits for the service, or for room in the channel, which has its own deadline.
    Server,
}

impl Connection {
    pub(super) async fn http1<S: Servable>(
        &mut self,
        mut service: ConnectionService<S>,
    ) -> io::Result<()> {
        let mut is_busy = false;
        while let Some(rested) = Box::pin(self.until_quiet(service, is_busy)).await? {
            service = rested;
            if self.shared.is_moving.get() {
                break;
            }
            let has_input = !self.shared.io().unread.is_empty();
            if !has_input && !poll_fn(|cx| self.poll_input(cx, Awaited::NextRequest)).await? {
                break;
            }
            let now = time::now();
            (is_busy, self.since) = (now - self.since < QUIET, now);
        }
        Ok(())
    }

    /// Has hyper serve requests. Gives the service back, unless the connection is over.
    async fn until_quiet<S: Servable>(
        &mut self,
        service: ConnectionService<S>,
        is_busy: bool,
    ) -> io::Result<Option<ConnectionService<S>>> {
        self.shared.has_served.set(false);
        self.shared.has_new_request.set(false);
        let timer = HeadTimer(self.shared.clone(), self.since);
        let mut hyper = (self.shared.settings.http1.clone().timer(timer))
            .serve_connection(Transport(self.shared.clone()), service)
            .with_upgrades();
        let mut wait = Http1Wait::Client(Awaited::RestOfHead);
        let is_quiet = poll_fn(|cx| {
            self.check_drain(cx);
            self.check_age();
            // A client that pipelines would otherwise never leave hyper without a request.
            let is_due = self.is_due_to_move(cx);
            let may_want_body = self.shared.phase() == Http1Phase::Responded;
            (self.shared.withholds_requests).set(is_due && !may_want_body);
            match self.shared.poll_hyper(|| Pin::new(&mut hyper).poll(cx)) {
                Poll::Ready(ended) => Poll::Ready(ended.map(|()| false).map_err(to_io_error)),
                Poll::Pending => self.poll_wait(cx, &mut wait, is_busy, is_due),
            }
        })
        .await;

        // There are no parts after an upgrade.
        let Some(parts) = hyper.into_parts() else {
            return is_quiet.map(|_| None);
        };
        self.shared.may_upgrade.set(false);
        // Some clients send an empty line behind a body.
        if !parts.read_buf.iter().all(|byte| b"\r\n".contains(byte)) {
            let unread = &mut self.shared.io().unread;
            *unread = BytesMut::from_iter([&parts.read_buf[..], unread].concat());
        }
        Ok(is_quiet?.then_some(parts.service))
    }

    /// Sends what hyper has written, and keeps the deadline of what it waits for. Gives true once hyper's
    /// connection can be taken apart, and false if the connection is to close.
    #[inline]
    fn poll_wait(
        &mut self,
        cx: &mut Context<'_>,
        wait: &mut Http1Wait,
        is_busy: bool,
        is_due_to_move: bool,
    ) -> Poll<io::Result<bool>> {
        let (shared, mut io) = (&*self.shared, self.shared.io());
        let is_sent = io.poll_flush(cx)?.is_ready() && !io.is_mid_write;
        let now_for = match shared.phase() {
            Http1Phase::Waiting | Http1Phase::Flushing if !is_sent => Http1Wait::Server,
            Http1Phase::Waiting if shared.has_served.get() => {
                Http1Wait::Client(Awaited::NextRequest)
            }
            Http1Phase::Waiting | Http1Phase::Flushing => Http1Wait::Client(Awaited::RestOfHead),
            // hyper is told to allow a half-close, so that in a request it reads only for the body.
            _ if shared.wants_input.get() => Http1Wait::Body,
            // Reading ahead of a body would feed it to hyper in small pieces, so that waits for a pause.
            Http1Phase::Responding if shared.has_read_body.get() => {
                cx.waker().wake_by_ref();
                Http1Wait::Server
            }
            // Since hyper does not, a client that leaves while the service works is looked for here.
            Http1Phase::Responding if !shared.settings.half_close && io.unread.is_empty() => {
                match io.poll_read_ahead(cx)? {
                    Poll::Ready(0) => return Poll::Ready(Err(left_in_mid_request())),
                    _ => Http1Wait::Server,
                }
            }
            _ => Http1Wait::Server,
        };
        drop(io);
        // The bytes of a head do not count as progress, or it could trickle for ever.
        let has_progressed = (shared.has_new_request.take() || shared.has_read_body.get())
            && now_for != Http1Wait::Client(Awaited::RestOfHead);
        if std::mem::replace(wait, now_for) != now_for || has_progressed {
            self.since = time::now();
        }
        // A connection can move in the middle of a head, since hyper gives back what it has of that.
        if is_due_to_move
            && matches!(now_for, Http1Wait::Client(_))
            && self.shared.phase() == Http1Phase::Waiting
        {
            self.shared.is_moving.set(true);
            return Poll::Ready(Ok(true));
        }
        match now_for {
            Http1Wait::Server => Poll::Pending,
            Http1Wait::Body => {
                let timeout = self.shared.settings.body_timeout;
                ready!(self.poll_timer(cx, after(self.since, timeout)));
                Poll::Ready(Err(self.give_up(NO_BODY, timeout)))
            }
            Http1Wait::Client(awaited @ Awaited::RestOfHead) => {
                self.poll_client_timeout(cx, awaited).map_ok(|()| false)
            }
            Http1Wait::Client(Awaited::NextRequest) if !is_busy => Poll::Ready(Ok(true)),
            Http1Wait::Client(Awaited::NextRequest) => {
                let deadline = self.client_deadline(Awaited::NextRequest);
                let deadline = deadline.min(self.since + QUIET);
                self.poll_timer(cx, deadline).map(|()| Ok(true))
            }
        }
    }
}

/// hyper sets its timer when it begins to wait for a head, which is its only sign that a request and its
/// response are both over. This timer reports that, and never fires.
struct HeadTimer(Arc<HttpState>, Instant);

impl HeadTimer {
    #[inline]
    fn report(&self) {
        self.0.may_upgrade.set(false);
        self.0.enter(Http1Phase::Flushing);
    }
}

impl rt::Timer for HeadTimer {
    fn sleep(&self, _: Duration) -> Pin<Box<dyn rt::Sleep>> {
        self.report();
        Box::pin(Never)
    }

    fn sleep_until(&self, _: Instant) -> Pin<Box<dyn rt::Sleep>> {
        self.sleep(Duration::MAX)
    }

    fn reset(&self, _: &mut Pin<Box<dyn rt::Sleep>>, _: Instant) {
        self.report();
    }

    /// The deadline that hyper makes from this is ignored, so the clock need not be read.
    fn now(&self) -> Instant {
        self.1
    }
}

struct Never;

impl Future for Never {
    type Output = ();

    fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<()> {
        Poll::Pending
    }
}

impl rt::Sleep for Never {}
