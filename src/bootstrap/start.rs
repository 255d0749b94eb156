//! From listening sockets of any transport to a running server.

use std::any::Any;
use std::io;
use std::sync::Arc;

use super::acceptor::{AcceptTask, Listening};
use super::builder::ServerBootstrap;
use super::state::ServerState;
use super::transport::ServerChannel;
use crate::group::Reservation;
use crate::net::Registered;
use crate::task::Spec;

/// Registers every listener on its loop, and only then starts the acceptors.
pub(super) async fn start<C: ServerChannel>(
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
    let workers = settings.workers.core();
    let server = ServerState::new(address, origin, workers, settings.max_connections);
    let listening = Arc::new(Listening {
        server: server.clone(),
        _pending: server.drain.pending_work(),
        boss: settings.boss,
        workers: settings.workers,
        setup: Arc::new(settings.child),
        keeps_connections: settings.reuse_port,
    });

    let mut registered = Vec::new();
    for (listener, place) in listeners {
        let register = async move { Registered::socket(listener, None) };
        registered.push(
            Spec::runtime(info.clone())
                .spawn(place.event_loop(), register)
                .await??,
        );
    }
    for listener in registered {
        let event_loop = listener.info().event_loop().clone();
        let acceptor = AcceptTask::<C>::new(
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
