//! A socket or other source that is registered with a loop. Every kind of channel is one of these.
//!
//! The operations themselves are the back end's. This adds what a loop asks of each: the task's
//! budget, the counters, and an error that names the loop once that has stopped.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::task::{Context, Poll, Waker, ready};

use super::addresses::Addresses;
use super::info::ChannelInfo;
use crate::event_loop::{EventSource, budget, local};
use crate::io_error::Doing;
use crate::panic;
use crate::sys::{
    Attached, EDGE_TRIGGERED, IoContext, ListenerKind, Ready, SelectorHandle, Socket, SocketKind,
    Unattached,
};

pub(crate) struct Registered<S: Attached> {
    source: S,
    info: ChannelInfo,
}

impl<K: SocketKind> Registered<Socket<K>> {
    /// Registers a nonblocking socket, which has no peer's address, with the current loop.
    pub(crate) fn socket(
        socket: impl Into<Unattached<K>>,
        local: Option<SocketAddr>,
    ) -> io::Result<Self> {
        Self::socket_assuming(socket.into(), K::ASSUMED, Addresses::new(local, None))
    }

    /// As `socket`, but the socket counts as `ready` until an operation finds otherwise.
    pub(super) fn socket_assuming(
        socket: Unattached<K>,
        ready: Ready,
        addresses: Addresses,
    ) -> io::Result<Self> {
        let attach = |selector: &_, token| Socket::attach(socket, selector, token);
        Self::new(ChannelInfo::assuming(ready, addresses)?, attach)
    }
}

impl<K: ListenerKind> Registered<Socket<K>> {
    /// Accepts a connection, unless the listener's group is shutting down.
    pub(super) async fn accept(&self) -> io::Result<K::Accepted> {
        // On a thread that runs no loop the connection could not be registered, and would be lost.
        local::check("making a channel")?;
        let event_loop = self.info.event_loop();
        let mut shutdown = event_loop.notices().begun.wait();
        poll_fn(|cx| {
            if shutdown.poll_set(cx.waker()).is_pending() {
                return self.poll(cx, K::poll_accept);
            }
            ready!(budget::poll_spend(cx));
            let name = event_loop.name();
            Poll::Ready(Err(io::Error::other(format!(
                "the listener is closed: event loop {name} is shutting down"
            ))))
        })
        .await
    }
}

impl<S: Attached> Registered<S> {
    /// `info` must be new, and so of the current loop. `attach` is given the source's token.
    pub(super) fn new(
        info: ChannelInfo,
        attach: impl FnOnce(&SelectorHandle, usize) -> io::Result<S>,
    ) -> io::Result<Self> {
        let (local, event_loop) = (local::require("a channel"), info.event_loop());
        let register = || {
            let token = local.add_source(info.0.clone())?;
            attach(&event_loop.shared.selector, token)
                .inspect_err(|_| _ = local.remove_source(token))
        };
        let source = register().doing(|| {
            format!(
                "cannot register a channel with event loop {}",
                event_loop.name()
            )
        })?;
        event_loop.shared.counters.channels.increment();
        Ok(Self { source, info })
    }

    #[inline]
    pub(crate) fn source(&self) -> &S {
        &self.source
    }

    #[inline]
    pub(crate) fn info(&self) -> &ChannelInfo {
        &self.info
    }

    /// Polls one operation, if the task has the budget for it.
    #[inline]
    pub(crate) fn poll<T>(
        &self,
        cx: &Context<'_>,
        operation: impl FnOnce(&S, IoContext<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let event_loop = self.info.event_loop();
        if !event_loop.in_event_loop() {
            event_loop.shared.counters.off_loop_polls.increment();
        }
        ready!(budget::poll_proceed(cx));
        let result = ready!(self.poll_unbudgeted(cx, operation));
        budget::spend();
        Poll::Ready(result)
    }

    /// Polls an operation that costs no budget.
    #[inline]
    pub(super) fn poll_unbudgeted<T>(
        &self,
        cx: &Context<'_>,
        operation: impl FnOnce(&S, IoContext<'_>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        (self.with_context(cx.waker(), operation)).map_err(|error| self.info.explain(error))
    }

    /// Polls an operation until it is done.
    pub(crate) async fn complete<T>(
        &self,
        mut operation: impl FnMut(&S, IoContext<'_>) -> Poll<io::Result<T>>,
    ) -> io::Result<T> {
        poll_fn(|cx| self.poll(cx, &mut operation)).await
    }

    /// Runs an operation that does not wait.
    pub(crate) fn attempt<T>(
        &self,
        operation: impl FnOnce(&S, IoContext<'_>) -> io::Result<T>,
    ) -> io::Result<T> {
        let result = self.with_context(Waker::noop(), operation);
        result.map_err(|error| self.info.explain(error))
    }

    /// Runs an operation with what it needs of the loop.
    #[inline]
    pub(super) fn with_context<T>(
        &self,
        waker: &Waker,
        operation: impl FnOnce(&S, IoContext<'_>) -> T,
    ) -> T {
        let cx = IoContext {
            waker,
            readiness: &self.info.0.readiness,
            reader: self.info.0.reader(),
            selector: &self.info.event_loop().shared.selector,
        };
        let result = operation(&self.source, cx);
        self.repeat_wake_up();
        result
    }

    /// Must follow whatever may change or rearm a registration. When another thread does that, the
    /// poll(2) selector drops a wake-up that the loop has yet to see, and no sender would repeat it.
    #[inline]
    fn repeat_wake_up(&self) {
        if !EDGE_TRIGGERED && !self.info.event_loop().in_event_loop() {
            self.info.event_loop().wake();
        }
    }
}

impl<S: Attached> Drop for Registered<S> {
    fn drop(&mut self) {
        let event_loop = self.info.event_loop();
        self.info.0.socket.close();
        let token = self.source.detach(&event_loop.shared.selector);
        local::run_on(event_loop.id(), move |local| {
            local
                .remove_source(token)
                .inspect(|source| forget_waiters(&**source));
        });
        self.repeat_wake_up();
        // The count falls before the socket closes, so that a peer which reconnects at once finds the place free.
        event_loop.shared.counters.channels.decrement();
        if !event_loop.in_event_loop() {
            forget_waiters(&*self.info.0);
        }
    }
}

/// A clone of a dropped channel's info may live on, and must not keep the wakers.
fn forget_waiters(source: &dyn EventSource) {
    let mut waiters = Vec::new();
    source.record(Ready::STOPPED, &mut waiters);
    for waker in waiters {
        panic::contain("a waker", || drop(waker));
    }
}
