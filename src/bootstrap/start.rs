//! From listening sockets of any transport to a running server.

use std::any::Any;
use std::io;
use std::sync::Arc;

use mio::Interest;
use socket2::SockRef;

use super::ServerBootstrap;
use super::acceptor::{Acceptor, Listening};
use super::builder::Settings;
use super::state::ServerState;
use super::transport::Transport;
use crate::event_loop::State;
use crate::event_loop::io_error::invalid;
use crate::group::Reservation;
use crate::net::Registered;
use crate::task::Spec;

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
        .named(format!("listener on {address}"))
        .in_background();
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

impl Settings {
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
            Err(invalid(format!("reuse_port does not work with {what}")))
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
                    "{} is shutting down",
                    group.name()
                )));
            }
        }
        Ok(())
    }
}
