//! What becomes of an accepted socket: it is turned away, or sent to a worker with a clone of the handler.

use std::future::poll_fn;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::task::Poll;

use super::builder::ServerSettings;
use super::connection::{BoxedHandler, ChildSetup, Handoff};
use super::state::{Permit, PermitIssuer, ServerState};
use super::transport::ServerChannel;
use crate::drain::{MayBring, PendingWork, Workload};
use crate::event_loop::TokioContext;
use crate::group::Reservation;
use crate::net::{CarriedOver, ChannelInfo};
use crate::panic;
use crate::task::NewTask;

/// Sends one listener's connections to the workers.
///
/// The user's values are cloned and dropped in the workers' tokio context, though the boss may have none.
pub(super) struct Distributor<C> {
    /// Only the drop takes it.
    inner: Option<Distribution<C>>,
    tokio: TokioContext,
}

/// The part of a [`Distributor`] that holds the user's values.
struct Distribution<C> {
    handler: BoxedHandler<C>,
    listening: Arc<Listening>,
    listener: ChannelInfo,
}

impl<C: ServerChannel> Distributor<C> {
    pub(super) fn new(
        listening: &Arc<Listening>,
        handler: &BoxedHandler<C>,
        listener: &ChannelInfo,
    ) -> Self {
        let worker = listening.server.loops().into_iter().next();
        Self {
            inner: Some(Distribution {
                handler: handler.duplicate(),
                listening: listening.clone(),
                listener: listener.clone(),
            }),
            tokio: worker.map_or_else(TokioContext::default, |it| it.shared.tokio.context()),
        }
    }

    /// The server must have admitted the connection. Only an adopted one has `carried` anything over.
    pub(super) fn send(&self, accepted: C::Accepted, carried: Option<Box<CarriedOver>>) {
        let inner = self.inner.as_ref().expect("only the drop takes it");
        self.tokio.enter(|| inner.hand_off(accepted, carried));
    }

    /// Admits and sends the listener's last connections. Those that have to wait for room do so on a
    /// worker, since the boss may be about to end.
    pub(super) async fn send_backlog(self, server: &Arc<ServerState>, backlog: Vec<C::Accepted>) {
        let (limits, send) = (server.clone(), move |accepted| self.send(accepted, None));
        let mut send_all = Box::pin(async move { limits.admit_backlog(backlog, send).await });
        let first_poll = poll_fn(|cx| Poll::Ready(send_all.as_mut().poll(cx))).await;
        if first_poll.is_pending()
            && let Some(worker) = server.loops().iter().find(|it| !it.is_stopping())
        {
            let name = format!("the backlog of {}", server.address);
            NewTask::runtime(server.task_info.clone().named(name)).spawn(worker, send_all);
        }
    }
}

impl<C> Drop for Distributor<C> {
    fn drop(&mut self) {
        self.tokio.enter(|| self.inner = None);
    }
}

impl<C: ServerChannel> Distribution<C> {
    fn hand_off(&self, accepted: C::Accepted, carried: Option<Box<CarriedOver>>) {
        let mut permit = self.listening.permit();
        let listening = &*self.listening;
        if let Some((socket, peer)) = C::as_tcp(&accepted)
            && !listening.lets_in(*peer, &mut permit)
        {
            // A reset leaves nothing behind in the system, as a close would for a minute.
            socket.reset_on_close();
            // The server's counts are right by the time that the peer sees the reset.
            drop(permit);
            return;
        }
        let choose = || match listening.settings.reuse_port && carried.is_none() {
            true => Ok(Reservation::on(self.listener.event_loop())),
            false => listening.settings.workers.reserve(),
        };
        // After a failure the socket is dropped last, so the refusal is counted before the peer sees it.
        let place = panic::to_error("the chooser", choose);
        let sent = match place.and_then(|place| Ok((place, self.handler.try_duplicate()?))) {
            Ok((place, handler)) => Handoff::<C> {
                accepted,
                listener: self.listener.local_addr().filter(|_| carried.is_none()),
                carried,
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
}

/// What a server holds for as long as it may take another connection.
pub(super) struct Listening {
    server: Arc<ServerState>,
    issuer: Arc<PermitIssuer>,
    /// Its handles keep the boss and the workers alive.
    pub(super) settings: ServerSettings,
    setup: Arc<ChildSetup>,
    _pending: PendingWork,
}

impl Listening {
    pub(super) fn new(server: &Arc<ServerState>, settings: ServerSettings) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            issuer: PermitIssuer::new(server.clone(), None),
            setup: Arc::new(settings.child.clone()),
            _pending: server.drain.pending_work(MayBring::Connections),
            settings,
        })
    }

    /// The permit of a connection that the server has just admitted.
    pub(super) fn permit(&self) -> Permit {
        Permit(self.issuer.clone())
    }

    /// Whether the peer passes the filters, and is within the limit on its address.
    pub(super) fn lets_in(&self, mut peer: SocketAddr, permit: &mut Permit) -> bool {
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
