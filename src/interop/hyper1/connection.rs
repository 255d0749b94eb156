//! One served connection, from its first byte to its close.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_io::{AsyncRead, AsyncWrite};

use super::activity::Activity;
use super::server::Settings;
use super::service::sealed::Servable;
use super::service::{Informed, Tracked};
use super::transport::{Opening, Transport};
use crate::event_loop::clock;
use crate::io_error::timed_out;
use crate::net::Channel;
use crate::task::ShuttingDown;
use crate::time::{self, Sleep};

/// How long an idle HTTP/2 client has to answer a GOAWAY. hyper would wait for ever.
const GOAWAY_PATIENCE: Duration = Duration::from_millis(500);

pub(super) struct Connection {
    settings: Arc<Settings>,
    activity: Arc<Activity>,
    shutting_down: ShuttingDown,
    /// When the client's time to send a request runs out.
    deadline: Sleep,
}

impl Connection {
    pub(super) fn new(settings: Arc<Settings>) -> Self {
        Self {
            activity: Arc::default(),
            shutting_down: crate::shutting_down(),
            deadline: time::sleep(settings.header_timeout),
            settings,
        }
    }

    pub(super) async fn serve<C, S>(mut self, channel: C, service: S) -> io::Result<()>
    where
        C: AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
        S: Servable,
    {
        let service = Informed {
            service,
            info: self.settings.channel_info.then(|| channel.info().clone()),
            activity: self.activity.clone(),
        };
        let mut transport = Transport::new(channel, self.activity.clone());
        let opening = poll_fn(|cx| match transport.poll_opening(cx) {
            Poll::Pending => self.poll_give_up(cx).map_ok(|()| Opening::Nothing),
            opening => opening,
        });
        match opening.await? {
            Opening::Nothing => Ok(()),
            Opening::Http1 => self.http1(transport, service).await,
            // Its state is several times the size, which HTTP/1 connections should not pay for.
            Opening::Http2 => {
                Box::pin(self.http2(&mut transport, service)).await?;
                transport.finish().await
            }
        }
    }

    /// Resolves when a client that has not yet made a request should be dropped.
    fn poll_give_up(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        if self.poll_shutting_down(cx) {
            return Poll::Ready(Ok(()));
        }
        ready!(Pin::new(&mut self.deadline).poll(cx));
        let timeout = self.settings.header_timeout;
        let problem = format!("the client sent no complete request head within {timeout:?}");
        Poll::Ready(Err(timed_out(problem)))
    }

    #[inline]
    fn poll_shutting_down(&mut self, cx: &mut Context<'_>) -> bool {
        Pin::new(&mut self.shutting_down).poll(cx).is_ready()
    }

    async fn http1<C, S>(
        &mut self,
        mut transport: Transport<C>,
        service: Informed<S>,
    ) -> io::Result<()>
    where
        C: AsyncRead + AsyncWrite + Channel + Unpin + Send + 'static,
        S: Servable,
    {
        transport.hold_for_life();
        let mut http1 = self
            .settings
            .http1
            .serve_connection(transport, service)
            .with_upgrades();
        let (mut requested, mut closing) = (false, false);
        // hyper is polled first, so that a request which has already arrived is served.
        let ended = poll_fn(|cx| {
            loop {
                let ended = Pin::new(&mut http1).poll(cx);
                requested = requested || self.activity.take_request();
                if ended.is_ready() {
                    return ended.map_err(to_io_error);
                }
                // From the first request on, hyper keeps the deadline and knows when it is idle.
                if !requested {
                    return self.poll_give_up(cx);
                }
                if closing || !self.poll_shutting_down(cx) {
                    return Poll::Pending;
                }
                closing = true;
                Pin::new(&mut http1).graceful_shutdown();
            }
        })
        .await;

        let Some(transport) = http1.into_parts().map(|parts| parts.io) else {
            // After an upgrade the transport lives on elsewhere.
            poll_fn(|cx| self.activity.poll_idle(cx)).await;
            return ended;
        };
        match &ended {
            Ok(()) if requested => transport.finish().await,
            // hyper has answered a malformed request with a status that says so.
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                let delivered = transport.finish().await;
                ended.and(delivered)
            }
            _ => ended,
        }
    }

    /// hyper has no header timeout for HTTP/2, so the deadline is kept here throughout.
    async fn http2<C, S>(
        &mut self,
        transport: &mut Transport<C>,
        service: Informed<S>,
    ) -> io::Result<()>
    where
        C: AsyncRead + AsyncWrite + Unpin,
        S: Servable,
    {
        let mut http2 = pin!(
            self.settings
                .http2
                .serve_connection(transport, Tracked(service))
        );
        let (mut was_busy, mut closing) = (false, false);
        poll_fn(|cx| {
            loop {
                self.activity.stop_watching();
                if let Poll::Ready(ended) = http2.as_mut().poll(cx) {
                    return Poll::Ready(ended.map_err(to_io_error));
                }
                let busy = self.activity.poll_idle(cx).is_pending();
                was_busy |= self.activity.take_request() || busy;
                if !busy && std::mem::take(&mut was_busy) {
                    self.restart_deadline(closing);
                }
                let expired = !busy && Pin::new(&mut self.deadline).poll(cx).is_ready();
                if closing {
                    return if expired {
                        Poll::Ready(Ok(()))
                    } else {
                        Poll::Pending
                    };
                }
                if !expired && !self.poll_shutting_down(cx) {
                    return Poll::Pending;
                }
                closing = true;
                http2.as_mut().graceful_shutdown();
                self.restart_deadline(closing);
            }
        })
        .await
    }

    fn restart_deadline(&mut self, closing: bool) {
        let allowed = if closing {
            GOAWAY_PATIENCE
        } else {
            self.settings.header_timeout
        };
        self.deadline.reset(clock::after(time::now(), allowed));
    }
}

/// The kind decides how loudly a server logs the failure, and a client that vanishes is routine.
#[cold]
fn to_io_error(error: hyper::Error) -> io::Error {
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

/// hyper's message leaves out the cause, and the message is all that a log shows.
#[derive(Debug)]
struct WithCause(hyper::Error);

impl fmt::Display for WithCause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.0)?;
        self.0
            .source()
            .map_or(Ok(()), |cause| write!(f, ": {cause}"))
    }
}

impl Error for WithCause {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}
