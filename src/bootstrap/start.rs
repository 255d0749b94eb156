//! From listening sockets of any transport to a running server.

use std::any::Any;
use std::io;
use std::sync::Arc;

use super::acceptor::{AcceptTask, Listening};
use super::builder::{ServerBootstrap, ServerSettings};
use super::state::{Admission, ServerState};
use super::transport::ServerChannel;
use crate::event_loop::TaskInfo;
use crate::group::Reservation;
use crate::io_error::Doing;
use crate::net::Registered;
use crate::sys::Unattached;
use crate::task::NewTask;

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
    let server = ServerState::new(address, origin, workers, settings.max_connections);
    let listening = Arc::new(Listening {
        server: server.clone(),
        admission: Admission::to(&server),
        filters: settings.filters,
        max_connections_per_ip: settings.max_connections_per_ip,
        _pending: server.drain.pending_work(),
        boss: settings.boss,
        workers: settings.workers,
        setup: Arc::new(settings.child),
        keeps_connections: settings.reuse_port,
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
        let acceptor = AcceptTask::<C>::new(
            listener,
            attached.take(),
            handler.duplicate(),
            listening.clone(),
        );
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
