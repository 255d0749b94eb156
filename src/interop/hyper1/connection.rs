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
use crate::net::ChannelInfo;
use crate::task::ShuttingDown;
use crate::time::{self, Sleep};

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) header_timeout: Duration,
    /// By [`Flow`].
    pub(super) stall_timeouts: [Option<Duration>; 2],
    pub(super) max_age: Option<Duration>,
    pub(super) channel_info: bool,
    pub(super) http1: http1::Builder,
    pub(super) http2: http2::Builder<Executor>,
}

pub(super) struct HttpConnection {
    settings: Arc<Settings>,
    activity: Arc<Activity>,
    machine: HttpMachine,
    shutting_down: ShuttingDown,
    timer: Sleep,
    /// None unless one of these limits is set.
    limits: Option<Box<LimitTimers>>,
}

struct LimitTimers {
    /// When to look for a stall next, by [`Flow`].
    looks: [Option<Sleep>; 2],
    age: Option<Sleep>,
    /// Whether an HTTP/2 connection is to take no more requests, for its age or a stalled stream.
    must_leave: bool,
    has_stalled: bool,
}

/// Why hyper's connection needs attention before it has ended by itself.
enum Interruption {
    /// Poll hyper again: the transport has been asked a question.
    PollAgain,
    AskToLeave,
    Close(io::Result<()>),
}

impl HttpConnection {
    pub(super) fn new(settings: Arc<Settings>, channel: &ChannelInfo) -> Self {
        let timeout = settings.header_timeout;
        let watches_stalls = settings.stall_timeouts != [None; 2];
        let limits = || LimitTimers {
            looks: settings.stall_timeouts.map(|it| it.map(time::sleep)),
            age: settings
                .max_age
                .map(|age| time::sleep(channel.id().lifetime(age))),
            must_leave: false,
            has_stalled: false,
        };
        Self {
            limits: (watches_stalls || settings.max_age.is_some()).then(|| Box::new(limits())),
            activity: Arc::new(Activity::new(timeout, watches_stalls)),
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
        let info = channel.info().clone();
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
            Opening::Http1 => self.http1(transport, service, info).await,
            // Its state is several times the size, which HTTP/1 connections should not pay for.
            Opening::Http2 => Box::pin(self.http2(transport, service, info)).await,
        }
    }

    async fn http1(
        &mut self,
        transport: Transport<impl ServedChannel>,
        service: impl Servable,
        info: ChannelInfo,
    ) -> io::Result<()> {
        let service = ConnectionService {
            service,
            info: self.settings.channel_info.then_some(info),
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
                match ready!(self.poll_machine(cx)) {
                    Interruption::PollAgain => {}
                    Interruption::AskToLeave => Pin::new(&mut http1).graceful_shutdown(),
                    Interruption::Close(result) => return Poll::Ready(result),
                }
            }
        })
        .await;

        let Some(mut transport) = http1.into_parts().map(|parts| parts.io) else {
            if let Some(mut stalls) = self.activity.stalls() {
                stalls.note_upgraded();
            }
            self.activity.upgraded().wait_until_dropped().await;
            return ended;
        };
        if self.has_stalled() {
            transport.reset();
            return ended;
        }
        let has_served = self.machine.has_served() || self.activity.take_request();
        let has_responded = match ended.as_ref().map_err(io::Error::kind) {
            Ok(()) | Err(ErrorKind::TimedOut) => has_served,
            // hyper has answered a malformed request with a status that says so.
            Err(ErrorKind::InvalidData) => true,
            // The service has failed, perhaps behind responses that are still on their way.
            Err(ErrorKind::Other) => {
                transport.withhold_eof();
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
        info: ChannelInfo,
    ) -> io::Result<()> {
        self.machine.speak_http2();
        let mut name = StreamName::new(&info);
        let service = ConnectionService {
            service,
            info: self.settings.channel_info.then_some(info),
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
                        Interruption::PollAgain => {}
                        Interruption::AskToLeave => http2.as_mut().graceful_shutdown(),
                        Interruption::Close(result) => return Poll::Ready(result),
                    }
                }
            })
            .await
        };
        if self.has_stalled() {
            transport.reset();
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

    fn has_stalled(&self) -> bool {
        self.limits.as_ref().is_some_and(|it| it.has_stalled)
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
        for (flow, what) in [
            (Flow::Request, "sent nothing of a request's body"),
            (Flow::Response, "taken nothing of a response"),
        ] {
            while let Some(timeout) = self.settings.stall_timeouts[flow as usize]
                && let Some(look) = &mut limits.looks[flow as usize]
                && Pin::new(&mut *look).poll(cx).is_ready()
                && let Some(mut stalls) = self.activity.stalls()
            {
                look.reset(after(time::now(), timeout));
                match stalls.look(flow) {
                    Stalled::Nothing => {}
                    Stalled::SomeStreams => limits.must_leave = true,
                    Stalled::Everything => {
                        limits.has_stalled = true;
                        local::with(|local| local.shared().counters.stalled_peers.increment());
                        return Err(timed_out(format!("the client has {what} for {timeout:?}")));
                    }
                }
            }
        }
        Ok(limits.must_leave)
    }

    #[inline]
    fn poll_machine(&mut self, cx: &mut Context<'_>) -> Poll<Interruption> {
        let must_leave = match self.limits.is_some().then(|| self.check_limits(cx)) {
            None => false,
            Some(Ok(must_leave)) => must_leave && self.machine.is_http2(),
            Some(Err(stall)) => return Poll::Ready(Interruption::Close(Err(stall))),
        };
        loop {
            let reading = HttpReading {
                busy: self.activity.is_busy(),
                requested: self.activity.take_request(),
                shutting_down: !self.machine.is_leaving()
                    && (must_leave || Pin::new(&mut self.shutting_down).poll(cx).is_ready()),
                timeout: self.activity.head_timeout(),
                queued: self.activity.take_queued(),
            };
            return Poll::Ready(match self.machine.step(time::now, &reading) {
                HttpAction::Wait => return Poll::Pending,
                HttpAction::WaitUntil(deadline) => {
                    self.timer.reset(deadline);
                    ready!(Pin::new(&mut self.timer).poll(cx));
                    continue;
                }
                HttpAction::ReadQueue => {
                    self.activity.ask_for_queued();
                    Interruption::PollAgain
                }
                HttpAction::AskToLeave => Interruption::AskToLeave,
                HttpAction::Close => Interruption::Close(Ok(())),
                HttpAction::TimeOut(timeout) => Interruption::Close(Err(timed_out(format!(
                    "the client sent no complete request head within {timeout:?}"
                )))),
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
