//! One served connection, from its first byte to its close.
//!
//! Each poll runs hyper first, so that a request which has already arrived is served. Then the
//! machine is told what the connection is doing, and its answer is carried out.

use std::error::Error;
use std::fmt;
use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use hyper::server::conn::{http1, http2};

use super::activity::{Activity, HeadTimer};
use super::machine::{HttpAction, HttpMachine, HttpReading};
use super::runtime::{Executor, StreamName};
use super::service::ConnectionService;
use super::service::sealed::Servable;
use super::stalls::Stalled;
use super::transport::{Opening, Transport};
use super::upgrade::ServedChannel;
use super::windows::Flow;
use crate::event_loop::clock::after;
use crate::event_loop::local;
use crate::io_error::timed_out;
use crate::net::{ChannelInfo, CloseReason};
use crate::task::ShuttingDown;
use crate::time::{self, Sleep};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) header_timeout: Duration,
    pub(super) body_timeout: Option<Duration>,
    /// In place of the connection's own.
    pub(super) write_stall_timeout: Option<Duration>,
    pub(super) max_age: Option<Duration>,
    pub(super) channel_info: bool,
    pub(super) http1: http1::Builder,
    pub(super) http2: http2::Builder<Executor>,
}

pub(super) struct HttpConnection {
    settings: Arc<Settings>,
    info: ChannelInfo,
    activity: Arc<Activity>,
    machine: HttpMachine,
    shutting_down: ShuttingDown,
    timer: Sleep,
    /// None unless one of these limits is set.
    limits: Option<Box<LimitTimers>>,
}

#[derive(Default)]
struct LimitTimers {
    /// When to look for a stall next, by [`Flow`].
    looks: [Option<Sleep>; 2],
    age: Option<Sleep>,
    /// Whether an HTTP/2 connection is to take no more requests, for its age or a stalled stream.
    must_leave: bool,
}

/// Why hyper's connection needs attention before it has ended by itself.
enum Interruption {
    AskToLeave,
    Close(io::Result<()>),
}

impl HttpConnection {
    pub(super) fn new(settings: Arc<Settings>, channel: &ChannelInfo) -> Self {
        let timeout = settings.header_timeout;
        if let Some(limit) = settings.write_stall_timeout {
            channel.set_write_stall_timeout(limit);
        }
        let activity = Arc::new(Activity::new(timeout));
        settings.body_timeout.inspect(|_| activity.watch_stalls());
        let limits = || LimitTimers {
            looks: [settings.body_timeout.map(time::sleep), None],
            age: (settings.max_age).map(|age| time::sleep(channel.id().lifetime(age))),
            must_leave: false,
        };
        Self {
            limits: (settings.body_timeout.or(settings.max_age)).map(|_| Box::new(limits())),
            info: channel.clone(),
            activity,
            machine: HttpMachine::new(time::now(), timeout),
            shutting_down: crate::shutting_down(),
            timer: time::sleep(timeout),
            settings,
        }
    }

    pub(super) async fn serve(
        mut self,
        channel: impl ServedChannel,
        service: impl Servable,
    ) -> io::Result<()> {
        let mut transport = Transport::new(channel, self.activity.clone());
        let opening = poll_fn(|cx| {
            loop {
                if let Poll::Ready(opening) = transport.poll_opening(cx) {
                    return Poll::Ready(opening);
                }
                if let Interruption::Close(result) = ready!(self.poll_machine(cx)) {
                    return Poll::Ready(result.map(|()| Opening::Nothing));
                }
            }
        });
        match opening.await? {
            Opening::Nothing => Ok(()),
            Opening::Http1 => self.http1(transport, service).await,
            // Its state is several times the size, which HTTP/1 connections should not pay for.
            Opening::Http2 => Box::pin(self.http2(transport, service)).await,
        }
    }

    async fn http1(
        &mut self,
        transport: Transport<impl ServedChannel>,
        service: impl Servable,
    ) -> io::Result<()> {
        let service = ConnectionService {
            service,
            info: self.settings.channel_info.then(|| self.info.clone()),
            activity: Some(self.activity.clone()),
        };
        let mut http1 = (self.settings.http1.clone())
            .timer(HeadTimer::new(self.activity.clone()))
            .serve_connection(transport, service)
            .with_upgrades();
        let ended = poll_fn(|cx| {
            loop {
                if let Some(mut stalls) = self.activity.stalls() {
                    stalls.forget_read();
                }
                if let Poll::Ready(ended) = Pin::new(&mut http1).poll(cx) {
                    return Poll::Ready(ended.map_err(to_io_error));
                }
                if self.activity.claim_flush() {
                    continue;
                }
                match ready!(self.poll_machine(cx)) {
                    Interruption::AskToLeave => Pin::new(&mut http1).graceful_shutdown(),
                    Interruption::Close(result) => return Poll::Ready(result),
                }
            }
        })
        .await;

        let Some(transport) = http1.into_parts().map(|parts| parts.io) else {
            if let Some(mut stalls) = self.activity.stalls() {
                stalls.note_upgraded();
            }
            self.activity.upgraded().wait_until_dropped().await;
            return ended;
        };
        if self.info.ends_in_reset() {
            return ended;
        }
        if self.activity.is_aged() {
            self.info.note_closing(CloseReason::MaxAge);
        }
        let has_served = self.machine.has_served() || self.activity.take_request();
        let has_responded = match ended.as_ref().map_err(io::Error::kind) {
            Ok(()) | Err(ErrorKind::TimedOut) => has_served,
            // hyper has answered a malformed request with a status that says so.
            Err(ErrorKind::InvalidData) => true,
            // The service has failed, perhaps behind responses that are still on their way.
            Err(ErrorKind::Other) => {
                self.info.cut_short(CloseReason::Failed);
                true
            }
            Err(_) => false,
        };
        if !has_responded {
            return ended;
        }
        let delivered = transport.finish().await;
        ended.and(delivered)
    }

    async fn http2(
        &mut self,
        mut transport: Transport<impl ServedChannel>,
        service: impl Servable,
    ) -> io::Result<()> {
        self.machine.speak_http2();
        let mut name = StreamName::new(&self.info);
        if let Some(limit) = self.info.stall_timeout() {
            self.limits.get_or_insert_default().looks[Flow::Response as usize] =
                Some(time::sleep(limit));
        }
        let service = ConnectionService {
            service,
            info: self.settings.channel_info.then(|| self.info.clone()),
            activity: None,
        };
        let ended = {
            let mut http2 = pin!(
                self.settings
                    .http2
                    .serve_connection(&mut transport, service)
            );
            poll_fn(|cx| {
                loop {
                    if let Poll::Ready(ended) = name.enter(|| http2.as_mut().poll(cx)) {
                        return Poll::Ready(ended.map_err(to_io_error));
                    }
                    match ready!(self.poll_machine(cx)) {
                        Interruption::AskToLeave => http2.as_mut().graceful_shutdown(),
                        Interruption::Close(result) => return Poll::Ready(result),
                    }
                }
            })
            .await
        };
        if self.info.ends_in_reset() {
            return ended;
        }
        // hyper calls that a success between frames, and an error of no known kind inside one.
        if transport.ended_in_mid_request() {
            let problem = "the client left in the middle of a request";
            return Err(io::Error::new(ErrorKind::ConnectionAborted, problem));
        }
        match ended.as_ref().map_err(io::Error::kind) {
            // hyper has answered a protocol error with a GOAWAY.
            Ok(()) | Err(ErrorKind::InvalidData) => ended.and(transport.finish().await),
            Err(_) => ended,
        }
    }

    /// Returns whether the connection is to take no more requests, or the error of a stall.
    fn check_limits(&mut self, cx: &mut Context<'_>) -> io::Result<bool> {
        let Some(limits) = &mut self.limits else {
            return Ok(false);
        };
        if (limits.age.take_if(|age| Pin::new(age).poll(cx).is_ready())).is_some() {
            limits.must_leave = true;
            self.activity.note_aged();
            local::with(|local| local.shared().counters.aged_out.increment());
        }
        for (flow, timeout, what) in [
            (
                Flow::Request,
                self.settings.body_timeout,
                "sent nothing of a request's body",
            ),
            (
                Flow::Response,
                self.info.stall_timeout(),
                "taken nothing of a response",
            ),
        ] {
            while let Some(timeout) = timeout
                && let Some(look) = &mut limits.looks[flow as usize]
                && Pin::new(&mut *look).poll(cx).is_ready()
                && let Some(mut stalls) = self.activity.stalls()
            {
                look.reset(after(time::now(), timeout));
                match stalls.look(flow) {
                    Stalled::Nothing => {}
                    Stalled::SomeStreams => limits.must_leave = true,
                    Stalled::Everything => {
                        self.info.abandon(CloseReason::Stalled);
                        return Err(timed_out(format!("the client has {what} for {timeout:?}")));
                    }
                }
            }
        }
        Ok(limits.must_leave)
    }

    fn note_leaving(&self, is_told_to: bool, by_a_limit: bool) {
        self.info.note_closing(match (is_told_to, by_a_limit) {
            (true, false) => CloseReason::Shutdown,
            (true, true) if self.activity.is_aged() => CloseReason::MaxAge,
            (true, true) => CloseReason::Stalled,
            (false, _) => CloseReason::Idle,
        });
    }

    #[inline]
    fn poll_machine(&mut self, cx: &mut Context<'_>) -> Poll<Interruption> {
        let must_leave = match self.limits.is_some().then(|| self.check_limits(cx)) {
            None => false,
            Some(Ok(must_leave)) => must_leave && self.machine.is_http2(),
            Some(Err(stall)) => return Poll::Ready(Interruption::Close(Err(stall))),
        };
        let mut queued = None;
        loop {
            let reading = HttpReading {
                busy: self.activity.is_busy(),
                requested: self.activity.take_request(),
                shutting_down: !self.machine.is_leaving()
                    && (must_leave || Pin::new(&mut self.shutting_down).poll(cx).is_ready()),
                timeout: self.activity.head_timeout(),
                queued: queued.take(),
            };
            return Poll::Ready(match self.machine.step(time::now, &reading) {
                HttpAction::Wait => return Poll::Pending,
                HttpAction::WaitUntil(deadline) => {
                    self.timer.reset(deadline);
                    ready!(Pin::new(&mut self.timer).poll(cx));
                    continue;
                }
                HttpAction::ReadQueue => {
                    queued = Some(self.info.delivery_mark());
                    continue;
                }
                HttpAction::AskToLeave => {
                    self.note_leaving(reading.shutting_down, must_leave);
                    Interruption::AskToLeave
                }
                HttpAction::Close => {
                    self.note_leaving(reading.shutting_down, must_leave);
                    Interruption::Close(Ok(()))
                }
                HttpAction::TimeOut(timeout) => {
                    self.info.note_closing(CloseReason::Idle);
                    let problem =
                        format!("the client sent no complete request head within {timeout:?}");
                    Interruption::Close(Err(timed_out(problem)))
                }
            });
        }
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
