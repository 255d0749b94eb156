//! What hyper and a served connection's task share.
//!
//! hyper owns the transport, the service and the timer that it is given, and tells nothing of its state.
//! So those three report to a [`HttpState`], where the task reads what the connection is doing.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU8};
use std::sync::{Arc, Mutex, MutexGuard};
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::server::conn::{http1, http2};

use super::buffered::BufferedChannel;
use super::runtime::Executor;
use crate::net::{BoxChannel, Channel, ChannelInfo, CloseReason};
use crate::panic;
use crate::sync::lock;

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub(super) header_timeout: Duration,
    pub(super) idle_timeout: Duration,
    pub(super) body_timeout: Duration,
    /// If set, this replaces the connection's own stall timeout.
    pub(super) write_stall_timeout: Option<Duration>,
    pub(super) max_age: Option<Duration>,
    pub(super) channel_info: bool,
    /// Whether the user allows a half-close. hyper's own setting is always on.
    pub(super) half_close: bool,
    pub(super) http1: http1::Builder,
    pub(super) http2: http2::Builder<Executor>,
}

/// The flags are atomic only because hyper wants `Sync`. No other task looks at them before an upgrade.
pub(super) struct HttpState {
    pub(super) settings: Arc<Settings>,
    pub(super) info: ChannelInfo,
    io: Mutex<BufferedChannel>,
    phase: AtomicU8,
    /// The task is polling hyper, and will send what that writes.
    is_polling: Flag,
    /// In this poll, hyper has found nothing to read.
    pub(super) wants_input: Flag,
    /// A request's head has arrived since the task last looked.
    pub(super) has_new_request: Flag,
    /// In this poll, hyper has got some of an HTTP/1 body, and may be about to ask for more.
    pub(super) has_read_body: Flag,
    /// Any request's head has arrived since hyper's connection was built.
    pub(super) has_served: Flag,
    /// The client is to be sent away: by `Connection: close` in the next response, or by a GOAWAY.
    pub(super) is_last: Flag,
    /// In this poll hyper gets no further request, since the connection is to move after those that hyper has.
    pub(super) withholds_requests: Flag,
    /// The connection has stopped between two requests, to move to the next process.
    pub(super) is_moving: Flag,
    /// The HTTP/1 request in hand offers an upgrade, so the transport may pass to a task of the user's.
    pub(super) may_upgrade: Flag,
    /// The service has accepted an HTTP/2 tunnel or a gRPC call, in which the client may be silent.
    pub(super) has_quiet_streams: Flag,
}

/// Where an HTTP/1 connection is between one request and the next.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Http1Phase {
    /// hyper holds nothing but the start of the next head.
    Waiting,
    /// The service is making a response, or its body.
    Responding,
    /// hyper has all of the response. The request's body may still be arriving.
    Responded,
    /// hyper waits for the next head, but may hold some of the last response.
    Flushing,
}

#[derive(Default)]
pub(super) struct Flag(AtomicBool);

impl Flag {
    #[inline]
    pub(super) fn get(&self) -> bool {
        self.0.load(Relaxed)
    }

    #[inline]
    pub(super) fn set(&self, value: bool) {
        self.0.store(value, Relaxed);
    }

    /// A load and a store, since a swap would be a locked instruction.
    #[inline]
    pub(super) fn take(&self) -> bool {
        let value = self.get();
        self.set(false);
        value
    }
}

impl HttpState {
    pub(super) fn new(channel: BoxChannel, settings: Arc<Settings>) -> Arc<Self> {
        Arc::new(Self {
            settings,
            info: channel.info().clone(),
            io: Mutex::new(BufferedChannel {
                channel: Some(channel),
                ..BufferedChannel::default()
            }),
            phase: AtomicU8::new(Http1Phase::Waiting as u8),
            is_polling: Flag::default(),
            wants_input: Flag::default(),
            has_new_request: Flag::default(),
            has_read_body: Flag::default(),
            has_served: Flag::default(),
            is_last: Flag::default(),
            withholds_requests: Flag::default(),
            is_moving: Flag::default(),
            may_upgrade: Flag::default(),
            has_quiet_streams: Flag::default(),
        })
    }

    #[inline]
    pub(super) fn io(&self) -> MutexGuard<'_, BufferedChannel> {
        lock(&self.io)
    }

    #[inline]
    pub(super) fn phase(&self) -> Http1Phase {
        use Http1Phase::*;
        [Waiting, Responding, Responded, Flushing][usize::from(self.phase.load(Relaxed) & 3)]
    }

    #[inline]
    pub(super) fn enter(&self, phase: Http1Phase) {
        self.phase.store(phase as u8, Relaxed);
    }

    /// What hyper writes during `poll` is gathered. The caller must then [flush](BufferedChannel::poll_flush).
    #[inline]
    pub(super) fn poll_hyper<T>(&self, poll: impl FnOnce() -> T) -> T {
        self.wants_input.set(false);
        self.has_read_body.set(false);
        self.is_polling.set(true);
        let polled = poll();
        self.is_polling.set(false);
        polled
    }

    /// Whether hyper has dropped a response's body because it is done with it, and is not being dropped.
    #[inline]
    pub(super) fn is_polling(&self) -> bool {
        self.is_polling.get()
    }

    /// Whether hyper's output can wait for the end of its poll. After an upgrade nobody would send it.
    #[inline]
    pub(super) fn gathers(&self) -> bool {
        self.is_polling.get() && !self.may_upgrade.get()
    }

    /// Resolves when the owner of an upgraded channel has dropped it.
    pub(super) fn poll_released(&self, cx: &Context<'_>) -> Poll<()> {
        let mut io = self.io();
        if io.channel.is_none() {
            return Poll::Ready(());
        }
        io.awaits_release = Some(cx.waker().clone());
        Poll::Pending
    }

    /// Drops the channel. If a response is unfinished, the peer gets a reset.
    pub(super) fn release(&self) {
        let mut io = self.io();
        let is_responding = match &io.streams {
            Some(streams) => streams.any_open(),
            None => self.phase() == Http1Phase::Responding,
        };
        let (channel, waiter) = (io.channel.take(), io.awaits_release.take());
        if channel.is_some() && (is_responding || io.is_mid_write || !io.unsent.is_empty()) {
            self.info.note_writer_dropped();
            self.info.cut_short(CloseReason::Cut);
        }
        drop((io, channel));
        waiter.into_iter().for_each(panic::wake);
    }
}
