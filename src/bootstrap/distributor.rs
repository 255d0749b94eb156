//! What becomes of an accepted socket: it is turned away, or sent to a worker with a clone of the handler.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use super::builder::ServerSettings;
use super::connection::{BoxedHandler, ChildSetup, Handoff};
use super::state::{Admission, Adoptee, Permit, ServerState};
use super::transport::ServerChannel;
use crate::drain::{MayBring, PendingWork, Workload};
use crate::event_loop::TokioContext;
use crate::group::Reservation;
use crate::net::{CarriedOver, ChannelInfo};
use crate::panic;
use crate::task::NewTask;

/// Deals one listener's connections to the workers.
///
/// The user's values are cloned and dropped in the workers' tokio context, though the boss may have none.
pub(super) struct Distributor<C> {
    /// `None` once it has passed to the distributor of the backlog.
    distribution: Option<Distribution<C>>,
    tokio: TokioContext,
}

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
            distribution: Some(Distribution {
                handler: handler.duplicate(),
                listening: listening.clone(),
                listener: listener.clone(),
            }),
            tokio: worker.map_or_else(TokioContext::default, |it| it.shared.tokio.context()),
        }
    }

    /// The server must have admitted the connection.
    pub(super) fn deal(&self, accepted: C::Accepted) {
        if let Some(distribution) = &self.distribution {
            self.tokio.enter(|| distribution.hand_off(accepted, None));
        }
    }

    pub(super) fn adopt(&self, (socket, carried): Adoptee) {
        // A connection that its peer has reset on the way has no address any more.
        if let (Some(distribution), Ok(accepted)) = (&self.distribution, C::as_accepted(socket)) {
            distribution.listening.server.admit_anyway();
            self.tokio
                .enter(|| distribution.hand_off(accepted, Some(Box::new(carried))));
        }
    }

    /// Admits and deals the listener's last connections. Those that have to wait for room do so on a
    /// worker, since the boss may be about to end.
    pub(super) fn deal_backlog(
        &mut self,
        mut backlog: VecDeque<C::Accepted>,
        cx: &mut Context<'_>,
    ) {
        let Some(distribution) = self.distribution.take() else {
            return;
        };
        let server = distribution.listening.server.clone();
        let (distribution, tokio, admitter) =
            (Some(distribution), self.tokio.clone(), server.clone());
        let distributor = Self {
            distribution,
            tokio,
        };
        let mut deal = Box::pin(poll_fn(move |cx| {
            while !backlog.is_empty() {
                let next = || Poll::Ready(Ok(backlog.pop_front()));
                let admitted = admitter.poll_admit(cx.waker(), next);
                if let Ok(Some(accepted)) = ready!(admitted.unwrap_or(Poll::Pending)) {
                    distributor.deal(accepted);
                }
            }
            Poll::Ready(())
        }));
        let polled = Pin::new(&mut deal).poll(cx);
        if polled.is_pending()
            && let Some(worker) = server.loops().iter().find(|it| !it.is_stopping())
        {
            let name = format!("the backlog of {}", server.address);
            NewTask::runtime(server.task_info.clone().named(name)).spawn(worker, deal);
        }
    }
}

impl<C> Drop for Distributor<C> {
    fn drop(&mut self) {
        self.tokio.enter(|| self.distribution = None);
    }
}

impl<C: ServerChannel> Distribution<C> {
    /// Only an adopted connection has carried anything over.
    fn hand_off(&self, accepted: C::Accepted, carried: Option<Box<CarriedOver>>) {
        let mut permit = Permit(self.listening.admission.clone());
        let listening = &*self.listening;
        if let Some((socket, peer)) = C::inspect(&accepted)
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
        let prepared = panic::to_error("the chooser", choose).and_then(|place| {
            let handler = panic::to_error("the handler's `clone`", || Ok(self.handler.duplicate()));
            Ok((place, handler?))
        });
        let sent = match prepared {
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
    pub(super) admission: Arc<Admission>,
    /// Its handles keep the boss and the workers alive.
    pub(super) settings: ServerSettings,
    setup: Arc<ChildSetup>,
    _pending: PendingWork,
}

impl Listening {
    pub(super) fn new(server: &Arc<ServerState>, settings: ServerSettings) -> Arc<Self> {
        Arc::new(Self {
            server: server.clone(),
            admission: Admission::to(server),
            setup: Arc::new(settings.child.clone()),
            _pending: server.drain.pending_work(MayBring::Connections),
            settings,
        })
    }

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
