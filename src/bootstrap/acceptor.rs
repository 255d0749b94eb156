//! The tasks that take a server's connections off its listeners.
//!
//! By default a server leaves a fifth of the process's descriptors free. It counts none of them:
//! the number of each accepted socket tells how many are open, whoever holds them. When that is too
//! many, the server's open connections become its ceiling. It then accepts one for each that closes,
//! and raises the ceiling by one whenever a check finds a descriptor to spare.

use std::future::poll_fn;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures_channel::mpsc;
use futures_core::Stream;
use socket2::SockRef;

use super::builder::{ServerBootstrap, ServerSettings};
use super::distributor::{Distributor, Listening};
use super::latches::SetOnDrop;
use super::restart::{note_server, taking_over};
use super::state::{AdoptedSocket, ServerState};
use super::transport::ServerChannel;
use crate::drain::{MayBring, PendingWork};
use crate::event_loop::{LatchWait, TaskInfo, budget};
use crate::group::Reservation;
use crate::io_error::Doing;
use crate::net::Registered;
use crate::sys::bindings::Binding;
use crate::sys::{ListenerKind, Ready, Socket, Unattached, descriptors};
use crate::task::NewTask;
use crate::time::{self, Sleep};

const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);
/// So that a flood cannot keep a listener from closing. Linux's largest backlog is 4,096 by default.
const MOST_FROM_BACKLOG: usize = 65_536;

/// A listener, and the loop that is to accept on it.
pub(super) struct NewListener<L> {
    binding: Binding,
    pub(super) socket: Unattached<L>,
    place: Reservation,
}

impl<L> NewListener<L> {
    pub(super) fn new(
        (socket, binding): (impl Into<Unattached<L>>, Binding),
        place: Reservation,
    ) -> Self {
        Self {
            binding,
            socket: socket.into(),
            place,
        }
    }
}

/// Registers every listener on its loop, and only then starts the acceptors.
pub(super) async fn start<C: ServerChannel>(
    bootstrap: ServerBootstrap<C>,
    address: String,
    listeners: Vec<NewListener<C::Listener>>,
) -> io::Result<Arc<ServerState>> {
    let ServerBootstrap { settings, handler } = bootstrap;
    let (handler, origin) =
        handler.expect("a bootstrap for a transport comes from `child_handler`");
    settings.check(C::address(&listeners[0].socket).is_some())?;
    // A shutdown closes a listener at once, so it need not wait for its task.
    let info = origin
        .clone()
        .named(format!("listener on {address}"))
        .in_background();
    let listeners = on_living_loops(&settings, &info, listeners).await;
    let listeners = listeners.doing(|| format!("cannot serve {address}"))?;
    let workers = settings.workers.core();
    let (server, adopted) = ServerState::new(
        address,
        origin,
        workers,
        settings.max_connections.unwrap_or(usize::MAX),
    );
    let pending = (settings.boss.core().drain).pending_work(MayBring::Connections);
    let open = Arc::new((SetOnDrop(server.closed.clone()), pending));
    let boss = settings.boss.core().drain.notices.clone();
    let descriptor_limit = descriptors::limit().filter(|_| settings.max_connections.is_none());
    let listening = Listening::new(&server, settings);

    let mut registered = Vec::new();
    for new in listeners {
        let local = C::address(&new.socket);
        let register = async move { Registered::socket(new.socket, local) };
        let listener = NewTask::runtime(info.clone()).spawn(new.place.event_loop(), register);
        registered.push((new.binding, listener.await??));
    }
    note_server(&server);
    let mut adopted = Some(adopted);
    for (binding, listener) in registered {
        let event_loop = listener.info().event_loop().clone();
        let acceptor = AcceptLoop::<C> {
            taking_over: binding.is_borrowed().then(taking_over),
            binding,
            adopted: adopted.take(),
            server: server.clone(),
            _open: open.clone(),
            distributor: Distributor::new(&listening, &handler, listener.info()),
            listener,
            stops: [
                server.closing.wait(),
                server.drain.notices.begun.wait(),
                boss.begun.wait(),
            ],
            backoff: None,
            next_backoff: FIRST_BACKOFF,
            descriptor_limit,
            recheck: None,
        };
        let task = NewTask::runtime(info.clone()).spawn(&event_loop, acceptor.run());
        task.detach().inspect_err(|_| _ = server.closing.set())?;
    }
    Ok(server)
}

/// Starts each listener's loop, which a start hook may kill. A boss's listener then moves to
/// another loop, and with `reuse_port` the other listeners take its share.
async fn on_living_loops<L>(
    settings: &ServerSettings,
    info: &TaskInfo,
    mut waiting: Vec<NewListener<L>>,
) -> io::Result<Vec<NewListener<L>>> {
    let mut living = Vec::new();
    while let Some(listener) = waiting.pop() {
        let event_loop = &listener.place.event_loop().clone();
        let started = NewTask::runtime(info.clone()).spawn(event_loop, async {});
        let Err(error) = started.await else {
            living.push(listener);
            continue;
        };
        let Some(cause) = event_loop.cause_of_death() else {
            return Err(error.into());
        };
        if !settings.reuse_port {
            let other = Some(settings.boss.reserve());
            let other = other.filter(|other| other.event_loop().cause_of_death().is_none());
            waiting.extend(other.map(|place| NewListener { place, ..listener }));
        }
        if living.is_empty() && waiting.is_empty() {
            let name = event_loop.name();
            return Err(io::Error::other(format!("event loop {name} died: {cause}")));
        }
    }
    Ok(living)
}

/// How many descriptors may be open, under the process's `limit`, before accepting pauses.
fn usable_descriptors(limit: u64) -> u64 {
    limit - limit / 5
}

/// One listener's task. Its fields are dropped in order, so the listener is closed before the server says so.
struct AcceptLoop<C: ServerChannel> {
    binding: Binding,
    listener: Registered<Socket<C::Listener>>,
    distributor: Distributor<C>,
    server: Arc<ServerState>,
    /// All the server's acceptors share this. It keeps the boss running, and then sets the server's `closed`.
    _open: Arc<(SetOnDrop, PendingWork)>,
    /// For a listener from a restart. Until it resolves, the last process accepts the clients.
    taking_over: Option<LatchWait>,
    /// The connections that the server adopts. Only one of its acceptors has them.
    adopted: Option<mpsc::UnboundedReceiver<AdoptedSocket>>,
    /// The server's closing, its drain and the boss's.
    stops: [LatchWait; 3],
    /// The pause after a failure to accept.
    backoff: Option<Sleep>,
    next_backoff: Duration,
    /// The process's limit when it was last read, if the server is to stay clear of it.
    descriptor_limit: Option<u64>,
    /// At the server's ceiling, when to look for a spare descriptor.
    recheck: Option<Sleep>,
}

impl<C: ServerChannel> AcceptLoop<C> {
    async fn run(mut self) {
        poll_fn(|cx| self.poll_until_stopped(cx)).await;
        self.adopted.iter_mut().for_each(|it| it.close());
        let backlog = poll_fn(|cx| {
            self.send_adopted(cx);
            Poll::Ready(self.take_backlog(cx))
        });
        let backlog = backlog.await;
        // A client that connects between the last accept and the close is reset, so nothing comes between them.
        drop((self.binding, self.listener));
        self.distributor.send_backlog(&self.server, backlog).await;
    }

    fn poll_until_stopped(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.send_adopted(cx);
        while (self.stops.iter_mut()).all(|stop| stop.poll_set(cx.waker()).is_pending()) {
            match ready!(self.poll_accept(cx)) {
                Ok(accepted) => {
                    (self.next_backoff, self.recheck) = (FIRST_BACKOFF, None);
                    self.watch_descriptors(&accepted);
                    self.distributor.send(accepted, None);
                }
                Err(error) => self.recover(&error),
            }
        }
        Poll::Ready(())
    }

    /// A pause leaves the listener's readiness set, so accepting resumes with no new event.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<C::Accepted>> {
        if let Some(taking_over) = &mut self.taking_over {
            ready!(taking_over.poll_set(cx.waker()));
        }
        if let Some(backoff) = &mut self.backoff {
            ready!(Pin::new(backoff).poll(cx));
            self.backoff = None;
        }
        loop {
            let accept = || self.listener.poll(cx, C::Listener::poll_accept);
            if let Some(accepted) = self.server.poll_admit(cx.waker(), accept) {
                return accepted;
            }
            let delay = self.next_backoff;
            ready!(Pin::new(self.recheck.get_or_insert_with(|| time::sleep(delay))).poll(cx));
            self.recheck = None;
            self.next_backoff = LONGEST_BACKOFF.min(delay * 2);
            if self.has_spare_descriptor() {
                self.server.raise_ceiling();
            }
        }
    }

    fn send_adopted(&mut self, cx: &mut Context<'_>) {
        while let Some(adopted) = &mut self.adopted
            && let Poll::Ready(Some((socket, carried))) = Pin::new(adopted).poll_next(cx)
        {
            // A connection that its peer has reset on the way has no address any more.
            if let Ok(accepted) = C::as_accepted(socket) {
                self.server.admit_anyway();
                self.distributor.send(accepted, Some(Box::new(carried)));
            }
        }
    }

    /// Opens a descriptor for a moment, to see which number the next connection would get.
    fn has_spare_descriptor(&mut self) -> bool {
        self.descriptor_limit = descriptors::limit();
        let usable = usable_descriptors(self.descriptor_limit.unwrap_or(u64::MAX));
        let probe = SockRef::from(self.listener.source().get_ref()).try_clone();
        probe.is_ok_and(|probe| descriptors::open_with(&SockRef::from(&probe)) <= usable)
    }

    fn watch_descriptors(&mut self, accepted: &C::Accepted) {
        let open = || descriptors::open_with(&C::accepted_socket(accepted));
        let is_short = |limit: &u64| open() >= usable_descriptors(*limit);
        if self.descriptor_limit.as_ref().is_some_and(is_short) {
            // The program may have raised the limit since it was read.
            self.descriptor_limit = descriptors::limit();
            if let Some(limit) = self.descriptor_limit.filter(is_short) {
                self.server.set_ceiling(limit);
            }
        }
    }

    /// Closing a listener would reset the clients in its backlog, which take themselves for connected.
    /// They are all accepted now, so that it can close at once, and served as the limits allow.
    fn take_backlog(&self, cx: &mut Context<'_>) -> Vec<C::Accepted> {
        if self.taking_over.as_ref().is_some_and(|it| !it.is_set()) {
            return Vec::new();
        }
        // The selector may not have told of the newest yet.
        self.listener.info().announce(Ready::READ);
        let accept = || budget::apart(|| self.listener.poll(cx, C::Listener::poll_accept)).0;
        let backlog = std::iter::repeat_with(accept).take(MOST_FROM_BACKLOG);
        backlog
            .filter(|polled| !matches!(polled, Poll::Ready(Err(error)) if has_gone(error)))
            .map_while(|polled| match polled {
                Poll::Ready(accepted) => accepted.ok(),
                Poll::Pending => None,
            })
            .collect()
    }

    fn recover(&mut self, error: &io::Error) {
        if has_gone(error) {
            return;
        }
        if self.next_backoff == FIRST_BACKOFF {
            log!(
                warn,
                "the server on {} cannot accept, and keeps trying: {error}",
                self.server.address
            );
        }
        self.backoff = Some(time::sleep(self.next_backoff));
        self.next_backoff = LONGEST_BACKOFF.min(self.next_backoff * 2);
    }
}

/// Whether a failure to accept concerns one connection. Any other cause, such as no descriptors, may last.
fn has_gone(error: &io::Error) -> bool {
    use io::ErrorKind::{ConnectionAborted, ConnectionReset};
    matches!(error.kind(), ConnectionAborted | ConnectionReset)
}
