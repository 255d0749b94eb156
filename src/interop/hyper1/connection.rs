//! One served connection, from its first byte to its close: what both versions of HTTP have in common.
//!
//! Each poll looks at the input before the deadlines, so that a request which has arrived is served.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use super::exchange::ConnectionService;
use super::service::sealed::Servable;
use super::state::{HttpState, Settings};
use crate::bootstrap::MoveNotice;
use crate::event_loop::clock::after;
use crate::event_loop::{Cut, cancel, local};
use crate::io_error::{invalid, timed_out};
use crate::net::{BoxChannel, Channel, CloseReason, Resumption, buffers, close_gracefully};
use crate::task::{Scope, ShuttingDown, last_moment};
use crate::time::{self, Sleep};

pub(super) const HTTP2_PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
pub(super) const NO_BODY: &str = "sent nothing of a request's body";

pub(super) struct Connection {
    pub(super) shared: Arc<HttpState>,
    drain: DrainNotice,
    /// `None` if the connection cannot move to the next process.
    pub(super) move_notice: Option<Box<MoveNotice>>,
    timer: Sleep,
    /// When the connection began to wait for what it waits for now.
    pub(super) since: Instant,
}

enum DrainNotice {
    NotBegun(ShuttingDown),
    /// From now on, a client with no request in progress has only this long for its next.
    Begun(Duration),
}

/// What the connection expects from a client that has no request in progress.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Awaited {
    NextRequest,
    RestOfHead,
}

impl Connection {
    pub(super) fn new(channel: BoxChannel, settings: Arc<Settings>) -> Self {
        // The next process calls the handler anew, which would repeat whatever it has read or written before this.
        let may_move = channel.info().is_untouched() && channel.as_bare_socket().is_some();
        let shared = HttpState::new(channel, settings);
        if let Some(limit) = shared.settings.write_stall_timeout {
            shared.info.set_write_stall_timeout(limit);
        }
        let since = time::now();
        Self {
            timer: time::sleep_until(after(since, shared.settings.header_timeout)),
            drain: DrainNotice::NotBegun(crate::shutting_down()),
            move_notice: may_move.then(|| MoveNotice::of(&shared.info)).flatten(),
            since,
            shared,
        }
    }

    /// Serves the connection to its end. The steps are boxed, to keep all that hyper needs out of an idle connection's task.
    pub(super) async fn serve(&mut self, service: impl Servable) -> io::Result<()> {
        if self.shared.info.moved_state().is_some() {
            return Err(invalid(
                "this connection has moved here as a pipeline or a WebSocket, and speaks no HTTP: look at its `moved_state` before `serve`",
            ));
        }
        let shared = self.shared.clone();
        let service = ConnectionService { service, shared };
        let ended = match poll_fn(|cx| self.poll_version(cx)).await {
            Ok(None) => Ok(()),
            Ok(Some(false)) => self.http1(service).await,
            Ok(Some(true)) => {
                self.move_notice = None;
                Box::pin(self.http2(service)).await
            }
            Err(error) => Err(error),
        };
        match ended {
            Ok(()) if self.shared.is_moving.get() => Box::pin(self.move_away()).await,
            ended => Box::pin(self.close(ended)).await,
        }
    }

    /// Whether the connection is to move as soon as it has no request in hand.
    #[inline]
    pub(super) fn is_due_to_move(&mut self, cx: &Context<'_>) -> bool {
        let is_draining = self.last_moment().is_some();
        (self.move_notice.as_mut())
            .is_some_and(|it| it.is_due(&self.shared.info, cx.waker(), is_draining))
    }

    async fn move_away(&mut self) -> io::Result<()> {
        let (channel, unread) = {
            let mut io = self.shared.io();
            (io.channel.take(), std::mem::take(&mut io.unread))
        };
        let bare = channel.as_ref().and_then(BoxChannel::as_bare_socket);
        let movable = bare.zip(self.move_notice.take());
        let (bare, notice) = movable.expect("only such a connection moves");
        let (socket, unseen) = bare.detach().await?;
        drop(channel);
        let unread = [&unread[..], &unseen].concat();
        notice.send(socket, self.shared.info.pack(unread, Resumption::Http));
        Ok(())
    }

    /// Reads until the input is, or can no longer become, the HTTP/2 preface, and gives whether it is.
    /// Gives `None` if the connection is to close without a request, as after a health check.
    fn poll_version(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Option<bool>>> {
        loop {
            let was_silent = self.shared.io().unread.is_empty();
            let awaited = match was_silent && self.shared.info.attribute::<Resumption>().is_some() {
                true => Awaited::NextRequest,
                false => Awaited::RestOfHead,
            };
            let has_more = ready!(self.poll_input(cx, awaited))?;
            if was_silent {
                self.since = time::now();
            }
            let mut io = self.shared.io();
            let is_http2 = io.unread.starts_with(HTTP2_PREFACE);
            if !has_more {
                return Poll::Ready(Ok((io.is_at_eof && !was_silent).then_some(false)));
            } else if is_http2 || !HTTP2_PREFACE.starts_with(&io.unread) {
                return Poll::Ready(Ok(Some(is_http2)));
            }
            buffers::shrink(&mut io.unread);
        }
    }

    /// Reads while hyper does not. Gives false at EOF, and if the connection is to move or to close in order.
    pub(super) fn poll_input(
        &mut self,
        cx: &mut Context<'_>,
        awaited: Awaited,
    ) -> Poll<io::Result<bool>> {
        if let Poll::Ready(len) = self.shared.io().poll_read_ahead(cx)? {
            return Poll::Ready(Ok(len > 0));
        }
        self.check_drain(cx);
        if self.is_due_to_move(cx) {
            self.shared.is_moving.set(true);
            return Poll::Ready(Ok(false));
        }
        self.poll_client_timeout(cx, awaited).map_ok(|()| false)
    }

    /// Returns how long the client has for its next request, if a drain has begun.
    #[inline]
    pub(super) fn check_drain(&mut self, cx: &mut Context<'_>) -> Option<Duration> {
        if let DrainNotice::NotBegun(shutting_down) = &mut self.drain {
            if Pin::new(shutting_down).poll(cx).is_pending() {
                return None;
            }
            self.drain = DrainNotice::Begun(last_moment());
        }
        if !self.is_due_to_move(cx) {
            self.shared.is_last.set(true);
            self.shared.info.note_closing(CloseReason::Shutdown);
        }
        self.last_moment()
    }

    fn last_moment(&self) -> Option<Duration> {
        match self.drain {
            DrainNotice::NotBegun(_) => None,
            DrainNotice::Begun(moment) => Some(moment),
        }
    }

    /// Has the connection leave if it has reached its maximum age. Until then, returns how long that is off.
    #[inline]
    pub(super) fn check_age(&self) -> Option<Duration> {
        let shared = &*self.shared;
        let lifetime = shared.info.id().lifetime(shared.settings.max_age?);
        let left = lifetime.saturating_sub(shared.info.age());
        if left.is_zero() && !shared.is_last.get() {
            shared.is_last.set(true);
            shared.info.note_closing(CloseReason::MaxAge);
            local::with(|local| local.shared().counters.aged_out.increment());
        }
        Some(left).filter(|left| !left.is_zero())
    }

    /// When a client with no request in progress runs out of time.
    pub(super) fn client_deadline(&self, awaited: Awaited) -> Instant {
        let timeout = match awaited {
            Awaited::NextRequest => self.shared.settings.idle_timeout,
            Awaited::RestOfHead => self.shared.settings.header_timeout,
        };
        let in_drain = self.last_moment().unwrap_or(Duration::MAX);
        after(self.since, timeout.min(in_drain))
    }

    /// Resolves at the [`client_deadline`](Self::client_deadline), with an error if a head is overdue.
    pub(super) fn poll_client_timeout(
        &mut self,
        cx: &mut Context<'_>,
        awaited: Awaited,
    ) -> Poll<io::Result<()>> {
        ready!(self.poll_timer(cx, self.client_deadline(awaited)));
        if self.last_moment().is_some() {
            return Poll::Ready(Ok(()));
        }
        self.shared.info.note_closing(CloseReason::Idle);
        let timeout = self.shared.settings.header_timeout;
        Poll::Ready(match awaited {
            Awaited::NextRequest => Ok(()),
            Awaited::RestOfHead => Err(timed_out(format!(
                "the client sent no complete request head within {timeout:?}"
            ))),
        })
    }

    #[inline]
    pub(super) fn poll_timer(&mut self, cx: &mut Context<'_>, deadline: Instant) -> Poll<()> {
        self.timer.reset(deadline);
        Pin::new(&mut self.timer).poll(cx)
    }

    /// Resets the connection, since the client `has` stalled.
    #[cold]
    pub(super) fn give_up(&self, has: &str, timeout: Duration) -> io::Error {
        self.shared.info.abandon(CloseReason::Stalled);
        timed_out(format!("the client has {has} for {timeout:?}"))
    }

    /// Delivers what hyper has written, and ends the connection as `ended` calls for.
    async fn close(&mut self, ended: io::Result<()>) -> io::Result<()> {
        // While this is held, a restart waits for the connection to move.
        self.move_notice = None;
        let shared = &*self.shared;
        if self.last_moment().is_some() {
            shared.info.note_closing(CloseReason::Shutdown);
        }
        if shared.may_upgrade.get() {
            let _guard = ReleaseIfCut(shared, Scope::current());
            poll_fn(|cx| shared.poll_released(cx)).await;
            return ended;
        } else if shared.info.ends_in_reset() {
            return ended;
        }
        shared.info.prepare_to_await_ending();
        let flushed = poll_fn(|cx| shared.io().poll_flush(cx)).await;
        let ended = ended.and(flushed);
        match ended.as_ref().map_err(io::Error::kind) {
            // hyper has answered what was malformed, with a status or a GOAWAY.
            Ok(()) | Err(ErrorKind::TimedOut | ErrorKind::InvalidData) => {
                let channel = shared.io().channel.take();
                // A client that has left can only have missed TLS's alert. A stall shows below.
                let _ = close_gracefully(channel.expect("only an upgrade takes it")).await;
            }
            // The service has failed, perhaps behind responses that are still on their way.
            Err(ErrorKind::Other) => shared.info.cut_short(CloseReason::Failed),
            Err(_) => return ended,
        }
        shared.release();
        ended.and(shared.info.ending().await)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        if !self.shared.may_upgrade.get() {
            self.shared.release();
        }
    }
}

/// An upgraded channel is its new owner's to drop, unless a server's drain cuts the task that waits for that.
struct ReleaseIfCut<'a>(&'a HttpState, Option<Arc<Scope>>);

impl Drop for ReleaseIfCut<'_> {
    fn drop(&mut self) {
        let is_cut = |it: &Scope| it.members.is_aborted() || cancel::current_cut() > Cut::Nothing;
        if self.1.as_deref().is_some_and(is_cut) {
            self.0.info.abandon(CloseReason::Cut);
            self.0.release();
        }
    }
}

/// The kind decides how loudly a server logs the failure, and a client that vanishes is routine.
#[cold]
pub(super) fn to_io_error(error: hyper::Error) -> io::Error {
    let io_cause = error.source().and_then(|cause| cause.downcast_ref());
    let kind = match io_cause.map(io::Error::kind) {
        _ if error.is_user() => ErrorKind::Other,
        _ if error.is_timeout() => ErrorKind::TimedOut,
        _ if error.is_incomplete_message() => ErrorKind::ConnectionAborted,
        Some(ErrorKind::UnexpectedEof) => ErrorKind::ConnectionAborted,
        Some(kind) => kind,
        None => ErrorKind::InvalidData,
    };
    io::Error::new(kind, WithCause(error))
}

#[cold]
pub(super) fn left_in_mid_request() -> io::Error {
    let problem = "the client left in the middle of a request";
    io::Error::new(ErrorKind::ConnectionAborted, problem)
}

/// hyper's message leaves out the cause, and the message is all that a log shows.
#[derive(Debug)]
struct WithCause(hyper::Error);

impl fmt::Display for WithCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0.source() {
            Some(cause) => write!(f, "{}: {cause}", self.0),
            None => self.0.fmt(f),
        }
    }
}

impl Error for WithCause {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}
