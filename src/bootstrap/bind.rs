//! From a bootstrap to a running server.

use std::any::Any;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use mio::Interest;
use socket2::SockRef;

use super::acceptor::{Acceptor, Listening};
use super::builder::Settings;
use super::state::ServerState;
use super::transport::Transport;
use super::{Server, ServerBootstrap};
use crate::event_loop::State;
use crate::group::{AnyGroup, Reservation};
use crate::net::resolve::Target;
use crate::net::socket::listen_tcp;
use crate::net::{Registered, TcpChannel, ToAddrs};
use crate::task::Spec;

impl ServerBootstrap<TcpChannel> {
    /// Starts a server on the first address of `addr` that can be bound. When the future resolves,
    /// the server is accepting.
    ///
    /// # Errors
    ///
    /// Fails, naming the address, if it is malformed, cannot be resolved or is in use. Also fails
    /// if a setting is invalid or either group is shutting down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
    pub fn bind<A: ToAddrs>(
        &self,
        addr: A,
    ) -> impl Future<Output = io::Result<Server>> + Send + use<A> {
        let (bootstrap, target) = (self.clone(), Target::of(addr));
        async move {
            let settings = &bootstrap.settings;
            let listeners = target
                .first_that_works("bind", |addr| settings.listen_on_each_loop(addr))
                .await?;
            bootstrap.start_tcp(listeners).await
        }
    }

    /// Starts a server on a socket that is already listening, such as one that systemd or an
    /// earlier process has passed on. Its backlog stays as it is.
    ///
    /// Closing the server closes only this descriptor, so queued connections go to whoever else
    /// holds the socket.
    ///
    /// # Errors
    ///
    /// Fails if the socket is not listening, a setting is invalid, or a group is shutting down.
    pub fn listen(
        &self,
        listener: std::net::TcpListener,
    ) -> impl Future<Output = io::Result<Server>> + Send + use<> {
        let bootstrap = self.clone();
        async move {
            bootstrap.settings.adopt(SockRef::from(&listener))?;
            let place = bootstrap.settings.boss.reserve();
            bootstrap.start_tcp(vec![(listener, place)]).await
        }
    }

    async fn start_tcp(
        self,
        listeners: Vec<(std::net::TcpListener, Reservation)>,
    ) -> io::Result<Server> {
        let local_addr = listeners[0].0.local_addr()?;
        let listeners = listeners
            .into_iter()
            .map(|(listener, place)| (mio::net::TcpListener::from_std(listener), place));
        let state = start(self, local_addr.to_string(), listeners.collect(), None).await?;
        Ok(Server { state, local_addr })
    }
}

impl Settings {
    /// One listener for a boss loop, or with `SO_REUSEPORT` one for each worker.
    fn listen_on_each_loop(
        &self,
        mut addr: SocketAddr,
    ) -> io::Result<Vec<(std::net::TcpListener, Reservation)>> {
        if !self.reuse_port {
            return Ok(vec![(
                listen_tcp(addr, self.backlog, &self.listener_options)?,
                self.boss.reserve(),
            )]);
        }
        let AnyGroup::Fixed(workers) = &self.workers else {
            return Err(invalid(
                "reuse_port does not work with a thread-per-channel group",
            ));
        };
        let mut options = self.listener_options.clone();
        options.push(share_port);
        let listen = |worker| {
            let listener = listen_tcp(addr, self.backlog, &options)?;
            // The others must join the port that the system chose for the first.
            addr = listener.local_addr()?;
            Ok((listener, Reservation::on(worker)))
        };
        workers.loops().iter().map(listen).collect()
    }

    /// Prepares a listener that the caller made.
    pub(super) fn adopt(&self, listener: SockRef<'_>) -> io::Result<()> {
        self.forbid_reuse_port("a listener that is already bound")?;
        #[cfg(any(target_os = "linux", target_os = "freebsd"))]
        if !listener.is_listener()? {
            return Err(invalid(
                "the socket is not listening: call `listen` on it first",
            ));
        }
        listener.set_nonblocking(true)?;
        self.listener_options.apply(&listener)
    }

    pub(super) fn forbid_reuse_port(&self, what: &str) -> io::Result<()> {
        if self.reuse_port {
            Err(invalid(&format!("reuse_port does not work with {what}")))
        } else {
            Ok(())
        }
    }

    fn check(&self) -> io::Result<()> {
        if self.max_connections == 0 {
            return Err(invalid("max_connections is 0: it must be at least 1"));
        }
        for group in [self.boss.lifecycle(), self.workers.lifecycle()] {
            if group.state() >= State::ShuttingDown {
                return Err(io::Error::other(format!(
                    "group {} is shutting down",
                    group.family.config.name
                )));
            }
        }
        Ok(())
    }
}

#[cfg(target_os = "linux")]
fn share_port(socket: &socket2::Socket) -> io::Result<()> {
    socket.set_reuse_port(true)
}

/// Other systems let the port be shared, but give every connection to one listener.
#[cfg(not(target_os = "linux"))]
fn share_port(_: &socket2::Socket) -> io::Result<()> {
    Err(io::Error::new(
        io::ErrorKind::Unsupported,
        "reuse_port needs Linux",
    ))
}

fn invalid(problem: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidInput, problem)
}

/// Registers every listener on its loop, and only then starts the acceptors.
pub(super) async fn start<C: Transport>(
    bootstrap: ServerBootstrap<C>,
    address: String,
    listeners: Vec<(C::Listener, Reservation)>,
    mut attached: Option<Box<dyn Any + Send>>,
) -> io::Result<Arc<ServerState>> {
    let ServerBootstrap { settings, handler } = bootstrap;
    let (handler, origin) =
        handler.expect("a bootstrap for a transport comes from `child_handler`");
    settings.check()?;
    // A shutdown closes a listener at once, so it need not wait for its task.
    let info = origin
        .clone()
        .with(Some(format!("listener on {address}")), true);
    let workers = settings.workers.lifecycle();
    let server = ServerState::new(address, origin, workers, settings.max_connections);
    let listening = Arc::new(Listening {
        server: server.clone(),
        _feeder: workers.feeder(),
        boss: settings.boss,
        workers: settings.workers,
        setup: Arc::new(settings.child),
        keeps_connections: settings.reuse_port,
    });

    let mut registered = Vec::new();
    for (listener, place) in listeners {
        let register = async move { Registered::socket(listener, Interest::READABLE, None) };
        registered.push(
            Spec::runtime(info.clone())
                .spawn(place.event_loop(), register)
                .await??,
        );
    }
    for listener in registered {
        let event_loop = listener.info().event_loop().clone();
        let acceptor = Acceptor::<C>::new(
            listener,
            attached.take(),
            handler.duplicate(),
            listening.clone(),
        );
        Spec::runtime(info.clone())
            .spawn(&event_loop, acceptor)
            .detach()
            .inspect_err(|_| {
                server.closing.set();
            })?;
    }
    Ok(server)
}
