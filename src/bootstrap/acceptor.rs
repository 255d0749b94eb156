//! The task that takes connections off one listener.

use std::any::Any;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use super::connection::{ChildHandler, ChildSetup, Handoff};
use super::state::{Permit, ServerState};
use super::transport::Transport;
use crate::event_loop::{LatchWait, Ready};
use crate::group::{AnyGroup, EventLoopGroup, Feeder, Reservation};
use crate::net::Registered;
use crate::time::{self, Sleep};

const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// What a server holds for as long as any of its listeners is open.
pub(super) struct Listening {
    pub(super) server: Arc<ServerState>,
    /// These two handles keep the groups alive.
    pub(super) boss: EventLoopGroup,
    pub(super) workers: AnyGroup,
    pub(super) setup: Arc<ChildSetup>,
    /// Whether each listener serves its connections on its own loop.
    pub(super) keeps_connections: bool,
    pub(super) _feeder: Feeder,
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.server.closed.set();
        self.server.tell_supervisor();
    }
}

/// Its fields are dropped in order, so the listener is closed before the server says so.
pub(super) struct Acceptor<C: Transport> {
    /// Such as a socket file, to be cleaned up with the listener.
    _attached: Option<Box<dyn Any + Send>>,
    listener: Registered<C::Listener>,
    handler: Box<dyn ChildHandler<C>>,
    /// The server's closing and the two groups' shutdowns.
    stops: [LatchWait; 3],
    backoff: Option<Sleep>,
    next_backoff: Duration,
    listening: Arc<Listening>,
}

impl<C: Transport> Unpin for Acceptor<C> {}

impl<C: Transport> Acceptor<C> {
    pub(super) fn new(
        listener: Registered<C::Listener>,
        attached: Option<Box<dyn Any + Send>>,
        handler: Box<dyn ChildHandler<C>>,
        listening: Arc<Listening>,
    ) -> Self {
        let stops = [
            listening.server.closing.wait(),
            listening.boss.lifecycle().family.shutting_down.wait(),
            listening.workers.lifecycle().family.shutting_down.wait(),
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
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<(Permit, io::Result<C::Accepted>)> {
        if let Some(backoff) = &mut self.backoff {
            ready!(Pin::new(backoff).poll(cx));
            self.backoff = None;
        }
        let permit = ready!(self.listening.server.poll_permit(cx.waker()));
        Poll::Ready((
            permit,
            ready!(self.listener.poll_io(cx, Ready::READ, C::accept)),
        ))
    }

    fn hand_off(&mut self, accepted: C::Accepted, permit: Permit) {
        let Listening {
            server,
            workers,
            setup,
            keeps_connections,
            ..
        } = &*self.listening;
        self.next_backoff = FIRST_BACKOFF;
        server.count_accepted();
        let own_loop = self.listener.info().event_loop();
        match if *keeps_connections {
            Ok(Reservation::on(own_loop))
        } else {
            workers.reserve()
        } {
            Ok(place) => Handoff::<C> {
                accepted,
                setup: setup.clone(),
                handler: self.handler.duplicate(),
                permit,
            }
            .send(place),
            Err(error) => server.refuse(&error),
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
            tracing::warn!(
                "the server on {} cannot accept, and keeps trying: {error}",
                server.address
            );
        }
        self.backoff = Some(time::sleep(self.next_backoff));
        self.next_backoff = LONGEST_BACKOFF.min(self.next_backoff * 2);
    }
}

impl<C: Transport> Future for Acceptor<C> {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        while self
            .stops
            .iter_mut()
            .all(|stop| stop.poll_set(cx.waker()).is_pending())
        {
            match ready!(self.poll_accept(cx)) {
                (permit, Ok(accepted)) => self.hand_off(accepted, permit),
                (_, Err(error)) => self.recover(&error),
            }
        }
        Poll::Ready(())
    }
}
