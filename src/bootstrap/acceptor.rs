//! The tasks that take a server's connections off its listeners.
//!
//! By default a server leaves a fifth of the process's descriptors free. It counts none of them:
//! the number of each accepted socket tells how many are open, whoever holds them. When that is too
//! many, the server's open connections become its ceiling. It then accepts one for each that closes,
//! and raises the ceiling by one whenever a check finds a descriptor to spare.

use std::any::Any;
use std::io;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use socket2::SockRef;

use super::builder::{ServerBootstrap, ServerSettings};
use super::connection::{BoxedHandler, ChildSetup, Handoff};
use super::state::{Admission, Permit, ServerState};
use super::transport::ServerChannel;
use crate::drain::PendingWork;
use crate::event_loop::{LatchWait, TaskInfo};
use crate::group::Reservation;
use crate::io_error::Doing;
use crate::net::Registered;
use crate::panic;
use crate::sys::{ListenerKind, Socket, Unattached, descriptors};
use crate::task::NewTask;
use crate::time::{self, Sleep};

const FIRST_BACKOFF: Duration = Duration::from_millis(1);
const LONGEST_BACKOFF: Duration = Duration::from_millis(250);

/// Registers every listener on its loop, and only then starts the acceptors.
pub(super) async fn start<C: ServerChannel>(
    bootstrap: ServerBootstrap<C>,
    address: String,
    listeners: Vec<(Unattached<C::Listener>, Reservation)>,
    mut attached: Option<Box<dyn Any + Send>>,
) -> io::Result<Arc<ServerState>> {
    let ServerBootstrap { settings, handler } = bootstrap;
    let (handler, origin) =
        handler.expect("a bootstrap for a transport comes from `child_handler`");
    settings.check(C::address(&listeners[0].0).is_some())?;
    // A shutdown closes a listener at once, so it need not wait for its task.
    let info = origin
        .clone()
        .named(format!("listener on {address}"))
        .in_background();
    let listeners = on_living_loops(&settings, &info, listeners).await;
    let listeners = listeners.doing(|| format!("cannot serve {address}"))?;
    let workers = settings.workers.core();
    let server = ServerState::new(
        address,
        origin,
        workers,
        settings.max_connections.unwrap_or(usize::MAX),
    );
    let listening = Arc::new(Listening {
        server: server.clone(),
        admission: Admission::to(&server),
        setup: Arc::new(settings.child.clone()),
        _pending: server.drain.pending_work(),
        settings,
    });

    let mut registered = Vec::new();
    for (listener, place) in listeners {
        let local = C::address(&listener);
        let register = async move { Registered::socket(listener, local) };
        registered.push(
            NewTask::runtime(info.clone())
                .spawn(place.event_loop(), register)
                .await??,
        );
    }
    for listener in registered {
        let event_loop = listener.info().event_loop().clone();
        let acceptor = AcceptTask::<C> {
            _attached: attached.take(),
            listener,
            handler: handler.duplicate(),
            stops: [
                server.closing.wait(),
                server.drain.begun.wait(),
                listening.settings.boss.core().drain.begun.wait(),
            ],
            backoff: None,
            next_backoff: FIRST_BACKOFF,
            descriptor_limit: descriptors::limit()
                .filter(|_| listening.settings.max_connections.is_none()),
            recheck: None,
            listening: listening.clone(),
        };
        NewTask::runtime(info.clone())
            .spawn(&event_loop, acceptor)
            .detach()
            .inspect_err(|_| {
                server.closing.set();
            })?;
    }
    Ok(server)
}

/// Starts each listener's loop, which a start hook may kill. A boss's listener then moves to
/// another loop, and with `reuse_port` the other listeners take its share.
async fn on_living_loops<L>(
    settings: &ServerSettings,
    info: &TaskInfo,
    mut waiting: Vec<(L, Reservation)>,
) -> io::Result<Vec<(L, Reservation)>> {
    let mut living = Vec::new();
    while let Some((listener, place)) = waiting.pop() {
        let event_loop = place.event_loop();
        let started = NewTask::runtime(info.clone()).spawn(event_loop, async {});
        let Err(error) = started.await else {
            living.push((listener, place));
            continue;
        };
        let Some(cause) = event_loop.cause_of_death() else {
            return Err(error.into());
        };
        if !settings.reuse_port {
            let other = Some(settings.boss.reserve());
            let other = other.filter(|other| other.event_loop().cause_of_death().is_none());
            waiting.extend(other.map(|other| (listener, other)));
        }
        if living.is_empty() && waiting.is_empty() {
            let name = event_loop.name();
            return Err(io::Error::other(format!("event loop {name} died: {cause}")));
        }
    }
    Ok(living)
}

/// What a server holds for as long as any of its listeners is open.
struct Listening {
    server: Arc<ServerState>,
    admission: Arc<Admission>,
    /// Its handles keep the boss and the workers alive.
    settings: ServerSettings,
    setup: Arc<ChildSetup>,
    _pending: PendingWork,
}

impl Listening {
    fn lets_in(&self, mut peer: SocketAddr, permit: &mut Permit) -> bool {
        peer.set_ip(peer.ip().to_canonical());
        for allow in &self.settings.filters {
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
        let client = client_of(peer.ip(), self.settings.ipv6_prefix_len);
        (self.settings.max_connections_per_ip)
            .is_none_or(|limit| permit.count_against(client, limit))
    }
}

/// The address that stands for all those which count as one client with `ip`.
fn client_of(ip: IpAddr, ipv6_prefix_len: u8) -> IpAddr {
    let host_bits = u128::MAX.checked_shr(ipv6_prefix_len.into()).unwrap_or(0);
    match ip.to_canonical() {
        IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() & !host_bits).into(),
        ipv4 => ipv4,
    }
}

/// How many descriptors may be open, under the process's `limit`, before accepting pauses.
fn usable_descriptors(limit: u64) -> u64 {
    limit - limit / 5
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.server.closed.set();
    }
}

/// Its fields are dropped in order, so the listener is closed before the server says so.
struct AcceptTask<C: ServerChannel> {
    /// Such as a socket file, to be cleaned up with the listener.
    _attached: Option<Box<dyn Any + Send>>,
    listener: Registered<Socket<C::Listener>>,
    handler: BoxedHandler<C>,
    /// The server's closing, its drain and the boss's.
    stops: [LatchWait; 3],
    /// The pause after a failure to accept.
    backoff: Option<Sleep>,
    next_backoff: Duration,
    /// The process's limit when it was last read, if the server is to stay clear of it.
    descriptor_limit: Option<u64>,
    /// At the server's ceiling, when to look for a spare descriptor.
    recheck: Option<Sleep>,
    listening: Arc<Listening>,
}

impl<C: ServerChannel> Unpin for AcceptTask<C> {}

impl<C: ServerChannel> AcceptTask<C> {
    /// A pause leaves the listener's readiness set, so accepting resumes with no new event.
    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<C::Accepted>> {
        if let Some(backoff) = &mut self.backoff {
            ready!(Pin::new(backoff).poll(cx));
            self.backoff = None;
        }
        loop {
            let accept = || self.listener.poll(cx, C::Listener::poll_accept);
            if let Some(accepted) = self.listening.server.poll_admit(cx.waker(), accept) {
                return accepted;
            }
            let delay = self.next_backoff;
            ready!(Pin::new(self.recheck.get_or_insert_with(|| time::sleep(delay))).poll(cx));
            self.recheck = None;
            self.next_backoff = LONGEST_BACKOFF.min(delay * 2);
            if self.has_spare_descriptor() {
                self.listening.server.raise_ceiling();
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
        let open = descriptors::open_with(&C::accepted_socket(accepted));
        let is_short = |limit: &u64| open >= usable_descriptors(*limit);
        if self.descriptor_limit.as_ref().is_some_and(is_short) {
            // The program may have raised the limit since it was read.
            self.descriptor_limit = descriptors::limit();
            if let Some(limit) = self.descriptor_limit.filter(is_short) {
                self.listening.server.set_ceiling(limit);
            }
        }
    }

    fn hand_off(&mut self, accepted: C::Accepted) {
        let mut permit = Permit(self.listening.admission.clone());
        (self.next_backoff, self.recheck) = (FIRST_BACKOFF, None);
        self.watch_descriptors(&accepted);
        let listening = &*self.listening;
        if let Some((socket, peer)) = C::inspect(&accepted)
            && !listening.lets_in(*peer, &mut permit)
        {
            // A reset leaves nothing behind in the system, as a close would for a minute.
            socket.reset_on_drop();
            // The server's counts are right by the time that the peer sees the reset.
            drop(permit);
            return;
        }
        let choose = || match listening.settings.reuse_port {
            true => Ok(Reservation::on(self.listener.info().event_loop())),
            false => listening.settings.workers.reserve(),
        };
        // After a failure the socket is dropped last, so the refusal is counted before the peer sees it.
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
                Ok(accepted) => self.hand_off(accepted),
                Err(error) => self.recover(&error),
            }
        }
        Poll::Ready(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ipv6_addresses_that_share_a_prefix_are_one_client() {
        for (first, second, prefix_len, are_one) in [
            ("2001:db8:0:1::1", "2001:db8:0:1:ffff::2", 64, true),
            ("2001:db8:0:1::1", "2001:db8::1", 64, false),
            ("2001:db8:0:1::1", "2001:db8::1", 48, true),
            ("2001:db8::1", "2001:db8::", 128, false),
            ("2001:db8::1", "fe80::1", 0, true),
            ("::ffff:10.0.0.1", "::ffff:10.0.0.2", 64, false),
            ("::ffff:10.0.0.1", "10.0.0.1", 64, true),
        ] {
            let client = |ip: &str| client_of(ip.parse().unwrap(), prefix_len);
            assert_eq!(client(first) == client(second), are_one, "{first} {second}");
        }
    }
}
