//! A server that has a UDP socket on each worker, and no boss. UDP and QUIC servers are both this.

use std::future::poll_fn;
use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use super::builder::{ServerBootstrap, ServerSettings};
use super::connection::BoxedHandler;
use super::distributor::Listening;
use super::latches::SetOnDrop;
use super::restart::note_server;
use super::server::Server;
use super::state::ServerState;
use crate::event_loop::{LatchWait, TaskInfo};
use crate::group::{AnyGroup, Reservation};
use crate::io_error::Doing;
use crate::net::resolve::Target;
use crate::net::{Channel, CloseReason, UdpChannel};
use crate::panic;
use crate::sys::{tcp, udp};
use crate::task::NewTask;

/// One of the server's sockets, with what its loop needs in order to serve it.
pub(crate) struct ServerSocket<C> {
    pub(crate) channel: UdpChannel,
    handler: BoxedHandler<C>,
    /// `None` once a QUIC server takes no more connections.
    #[cfg_attr(not(feature = "quinn"), expect(dead_code))]
    listening: Option<Arc<Listening>>,
    pub(super) server: Arc<ServerState>,
    /// All the server's sockets share this. Its links set the server's `closing` when its drain or the boss's
    /// begins, and its drop sets `closed`. It is the last field, so that the socket is closed by then.
    _open: Arc<(SetOnDrop, [LatchWait; 2])>,
}

impl<C> ServerBootstrap<C> {
    /// Binds the sockets, and registers each with its loop. The caller starts serving them.
    pub(crate) async fn bind_sockets(
        self,
        protocol: &str,
        target: Target,
    ) -> io::Result<(Server, Vec<ServerSocket<C>>)> {
        let Self { settings, handler } = self;
        let (handler, origin) =
            handler.expect("a bootstrap for a transport comes from `child_handler`");
        settings.check(true)?;
        let channels = settings.bind_on_each_loop(&target, &origin).await?;
        let addrs = channels.iter().map(UdpChannel::local_addr);
        let mut addrs = addrs.collect::<io::Result<Vec<_>>>()?;
        addrs.dedup();
        let names: Vec<_> = addrs.iter().map(SocketAddr::to_string).collect();
        let (state, _) = ServerState::new(
            format!("{protocol} {}", names.join(" and ")),
            origin,
            settings.workers.core(),
            settings.max_connections.unwrap_or(usize::MAX),
        );
        state
            .sockets
            .get_or_init(|| channels.iter().map(|it| it.info().clone()).collect());
        note_server(&state);
        let stops = [&state.drain, &settings.boss.core().drain];
        let links = stops.map(|drain| state.closing.follow(&drain.notices.begun));
        let open = Arc::new((SetOnDrop(state.closed.clone()), links));
        let listening = Listening::new(&state, settings);
        let sockets = channels.into_iter().map(|channel| ServerSocket {
            channel,
            handler: handler.duplicate(),
            listening: Some(listening.clone()),
            server: state.clone(),
            _open: open.clone(),
        });
        let sockets = sockets.collect();
        Ok((Server { state, addrs }, sockets))
    }
}

impl ServerSettings {
    async fn bind_on_each_loop(
        &self,
        target: &Target,
        origin: &TaskInfo,
    ) -> io::Result<Vec<UdpChannel>> {
        let mut places = Vec::new();
        for place in self.places_for_sockets()? {
            // A start hook may kill a loop, whose socket would take a share of the datagrams.
            let start = NewTask::runtime(origin.clone()).spawn(place.event_loop(), async {});
            match start.await {
                Err(_) if place.event_loop().cause_of_death().is_some() => {}
                started => places.push(started.map(|()| place)?),
            }
        }
        if places.is_empty() {
            return Err(io::Error::other(format!(
                "cannot serve {target}: all the workers have died"
            )));
        }
        let bind = |addr, only_v6| {
            let sockets = udp::bind_for_server(addr, places.len(), |socket| {
                if only_v6 {
                    socket.sock_ref().set_only_v6(true)?;
                }
                if self.reuse_port {
                    tcp::share_port(&socket.sock_ref())?;
                }
                self.listener_options.apply(socket)
            })?;
            Ok((sockets[0].0.local_addr()?.port(), sockets))
        };
        let mut channels = Vec::new();
        for sockets in target.listen_on_all(bind).await? {
            for ((socket, binding), place) in sockets.into_iter().zip(places.iter().cycle()) {
                let register = async move { UdpChannel::register(socket, binding) };
                let channel = NewTask::runtime(origin.clone()).spawn(place.event_loop(), register);
                let channel = channel.await??;
                let apply = || self.child.options.apply(&channel);
                panic::to_error("a child option", apply)
                    .doing(|| format!("cannot serve {target}"))?;
                self.child.add_attributes(channel.info());
                channels.push(channel);
            }
        }
        Ok(channels)
    }

    fn places_for_sockets(&self) -> io::Result<Vec<Reservation>> {
        Ok(match &self.workers {
            AnyGroup::Fixed(workers) => workers.loops().iter().map(Reservation::on).collect(),
            one_for_each_channel => vec![one_for_each_channel.reserve()?],
        })
    }
}

impl<C: 'static> ServerSocket<C> {
    /// Resolves when the server has been closed, or a shutdown has begun.
    pub(crate) fn closing(&self) -> LatchWait {
        self.server.closing.wait()
    }

    /// A clone of the handler, for one call.
    pub(crate) fn handler(&self) -> io::Result<HandlerClone<C>> {
        self.handler.try_duplicate().map(HandlerClone)
    }
}

/// What QUIC needs, since it has connections.
#[cfg(feature = "quinn")]
mod connections {
    use std::task::Waker;
    use std::time::Duration;

    use super::*;
    use crate::bootstrap::state::Permit;
    use crate::drain::{MayBring, PendingWork};
    use crate::net::ChannelInfo;

    impl<C> ServerBootstrap<C> {
        pub(crate) fn with_default_max_connections(mut self, limit: usize) -> Self {
            self.settings.max_connections.get_or_insert(limit);
            self
        }
    }

    impl<C> ServerSocket<C> {
        /// Whether a client's address decides on its admission, and so must be proved first.
        pub(crate) fn limits_each_ip(&self) -> bool {
            (self.listening.iter()).any(|it| it.settings.max_connections_per_ip.is_some())
        }

        /// Counts a new connection, unless a limit or a filter turns it away.
        pub(crate) fn admit(&self, connection: &ChannelInfo) -> Option<Permit> {
            let listening = self.listening.as_ref()?;
            if self.server.poll_room(Waker::noop()).is_pending() {
                self.note_refused();
                return None;
            }
            let mut permit = listening.permit();
            listening.settings.child.add_attributes(connection);
            listening
                .lets_in(connection.peer_addr()?, &mut permit)
                .then_some(permit)
        }

        pub(crate) fn note_refused(&self) {
            self.server.note_refused();
        }

        /// Runs `task` on the current loop, as one of the server's connections.
        pub(crate) fn spawn_connection(
            &self,
            connection: &ChannelInfo,
            task: impl Future<Output = ()> + 'static,
        ) {
            let (server, here) = (&self.server, connection.event_loop());
            let membership = server.scope.clone().join(here);
            let served = connection.as_task_connection();
            let new_task = NewTask::runtime(server.task_info.clone());
            new_task.spawn_in_scope(here, membership, Some(served), task);
        }

        /// Lets a drain go on to its next steps. It is not over until the returned value is dropped.
        pub(crate) fn stop_listening(&mut self) -> PendingWork {
            let pending = self.server.drain.pending_work(MayBring::Tasks);
            self.listening = None;
            pending
        }

        pub(crate) fn fifth_of_time_left(&self) -> Duration {
            self.server.drain.fifth_of_time_left()
        }
    }
}

/// The child handler, for one call.
pub(crate) struct HandlerClone<C>(BoxedHandler<C>);

impl<C: Channel> HandlerClone<C> {
    /// Runs the handler. If that fails, `log` gets its error. A panic is logged here.
    pub(crate) async fn run(
        self,
        channel: C,
        log: impl FnOnce(&io::Error),
    ) -> Result<(), CloseReason> {
        let info = channel.info().clone();
        let mut call = pin!(Some(async {
            panic::unwind_safely(self.0.into_inner().call(channel)).await
        }));
        match poll_fn(|cx| panic::poll_or_unwind(call.as_mut(), cx)).await {
            Ok(ended) => ended.inspect_err(log).or(Err(CloseReason::Failed)),
            Err(payload) => {
                panic::dismiss(&format_args!("the handler of {info}"), payload);
                Err(CloseReason::Panicked)
            }
        }
    }
}
