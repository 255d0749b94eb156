//! The task that takes connections off one listener.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::builder::AcceptFilter;
use super::connection::{BoxedHandler, ChildSetup, Handoff};
use super::state::{Admission, Permit, ServerState};
use super::transport::ServerChannel;
use crate::drain::PendingWork;
use crate::event_loop::LatchWait;
use crate::group::{AnyGroup, EventLoopGroup, Reservation};
use crate::net::Registered;
use crate::panic;
use crate::sys::{ListenerKind, Socket};
use crate::time::{self, Sleep};

const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// What a server holds for as long as any of its listeners is open.
pub(super) struct Listening {
    pub(super) server: Arc<ServerState>,
    pub(super) admission: Arc<Admission>,
    pub(super) filters: Vec<AcceptFilter>,
    pub(super) max_connections_per_ip: Option<usize>,
    /// These two handles keep the groups alive.
    pub(super) boss: EventLoopGroup,
    pub(super) workers: AnyGroup,
    pub(super) setup: Arc<ChildSetup>,
    /// Whether each listener serves its connections on its own loop.
    pub(super) keeps_connections: bool,
    pub(super) _pending: PendingWork,
}

impl Listening {
    fn lets_in(&self, mut peer: SocketAddr, permit: &mut Permit) -> bool {
        peer.set_ip(peer.ip().to_canonical());
        for allow in &self.filters {
            let allowed = panic::to_error("the accept filter", || Ok(allow(peer)));
            match &allowed {
                Ok(true) => {}
                Ok(false) => self.server.note_filtered(),
                Err(error) => self.server.refuse(error),
            }
            if !allowed.unwrap_or(false) {
                return false;
            }
        }
        (self.max_connections_per_ip).is_none_or(|limit| permit.count_against(peer.ip(), limit))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.server.closed.set();
    }
}

/// Its fields are dropped in order, so the listener is closed before the server says so.
pub(super) struct AcceptTask<C: ServerChannel> {
    /// Such as a socket file, to be cleaned up with the listener.
    _attached: Option<Box<dyn Any + Send>>,
    listener: Registered<Socket<C::Listener>>,
    handler: BoxedHandler<C>,
    /// The server's closing, its drain and the boss's.
    stops: [LatchWait; 3],
    backoff: Option<Sleep>,
    next_backoff: Duration,
    listening: Arc<Listening>,
}

impl<C: ServerChannel> Unpin for AcceptTask<C> {}

impl<C: ServerChannel> AcceptTask<C> {
    pub(super) fn new(
        listener: Registered<Socket<C::Listener>>,
        attached: Option<Box<dyn Any + Send>>,
        handler: BoxedHandler<C>,
        listening: Arc<Listening>,
    ) -> Self {
        let stops = [
            listening.server.closing.wait(),
            listening.boss.core().drain.begun.wait(),
            listening.server.drain.begun.wait(),
        ];
        Self {
            _attached: attached,
            listener,
            handler,
            stops,
            backoff: None,
            next_backoff: FIRST_BACKOFF,
            listening,
        }
    }

    /// A pause leaves the listener's readiness set, so accepting resumes with no new event.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<(C::Accepted, Permit)>> {
        if let Some(backoff) = &mut self.backoff {
            ready!(Pin::new(backoff).poll(cx));
            self.backoff = None;
        }
        let accept = || self.listener.poll(cx, C::Listener::poll_accept);
        let Listening {
            server, admission, ..
        } = &*self.listening;
        server.poll_admit(admission, cx.waker(), accept)
    }

    fn hand_off(&mut self, accepted: C::Accepted, mut permit: Permit) {
        self.next_backoff = FIRST_BACKOFF;
        let listening = &*self.listening;
        if let Some((socket, peer)) = C::inspect(&accepted)
            && !listening.lets_in(*peer, &mut permit)
        {
            // A reset leaves nothing behind in the system, as a close would for a minute.
            socket.reset_on_drop();
            // The peer hears of it after the server has.
            drop(permit);
            return;
        }
        let choose = || match listening.keeps_connections {
            true => Ok(Reservation::on(self.listener.info().event_loop())),
            false => listening.workers.reserve(),
        };
        // The socket outlives a failure, so that its peer hears of it after the server has.
        let prepared = panic::to_error("the chooser", choose).and_then(|place| {
            let handler = panic::to_error("the handler's `clone`", || Ok(self.handler.duplicate()));
            Ok((place, handler?))
        });
        let sent = match prepared {
            Ok((place, handler)) => Handoff::<C> {
                accepted,
                listener: self.listener.info().local_addr(),
                setup: listening.setup.clone(),
                handler,
                permit,
            }
            .send(place),
            Err(error) => Err(error),
        };
        if let Err(error) = sent {
            listening.server.refuse(&error);
        }
    }

    fn recover(&mut self, error: &io::Error) {
        let server = &self.listening.server;
        server.accept_errors.fetch_add(1, Ordering::Relaxed);
        // That one connection is gone. Any other cause, such as no descriptors, may last.
        if matches!(
            error.kind(),
            io::ErrorKind::ConnectionAborted | io::ErrorKind::ConnectionReset
        ) {
            return;
        }
        if self.next_backoff == FIRST_BACKOFF {
            log!(
                warn,
                "the server on {} cannot accept, and keeps trying: {error}",
                server.address
            );
        }
        self.backoff = Some(time::sleep(self.next_backoff));
        self.next_backoff = LONGEST_BACKOFF.min(self.next_backoff * 2);
    }
}

impl<C: ServerChannel> Future for AcceptTask<C> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        while self
            .stops
            .iter_mut()
            .all(|stop| stop.poll_set(cx.waker()).is_pending())
        {
            match ready!(self.poll_accept(cx)) {
                Ok((accepted, permit)) => self.hand_off(accepted, permit),
                Err(error) => self.recover(&error),
            }
        }
        Poll::Ready(())
    }
}
