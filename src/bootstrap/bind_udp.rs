//! From a bootstrap to a server on a UDP port.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use super::builder::ServerBootstrap;
use super::datagram_server::ServerSocket;
use super::restart::taking_over;
use super::server::Server;
use crate::io_error::invalid;
use crate::net::resolve::Target;
use crate::net::{Channel, ToAddrs, UdpChannel};
use crate::task::entry::until_shutdown;
use crate::task::{LAST_MOMENT, NewTask, yield_now};
use crate::time;

/// How long a handler that ends without having received anything waits for its next call.
const PAUSE: Duration = Duration::from_millis(250);

impl ServerBootstrap<UdpChannel> {
    /// Starts a [UDP server](Self#udp) on every address that `addr` stands for, such as both of `localhost`'s.
    ///
    /// If systemd or a [restart](crate::Runner) has passed sockets for the address, those are used. After a
    /// restart the handler is called for them only once the whole set-up has succeeded. The server then has as many
    /// sockets as before, even if it has more workers.
    ///
    /// # Errors
    ///
    /// Fails as for TCP. Also fails if a limit on connections or an accept filter is set, since UDP has none.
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
            bootstrap.settings.check(false)?;
            if bootstrap.settings.max_connections.is_some() {
                return Err(invalid(
                    "max_connections does not work with UDP, which has no connections",
                ));
            }
            let (server, sockets) = bootstrap.bind_sockets("UDP", target).await?;
            for socket in sockets {
                spawn_handler(socket).inspect_err(|_| drop(server.close()))?;
            }
            Ok(server)
        }
    }
}

/// Runs [`serve`] on the socket's loop. The handler is told when the server closes, whatever the pace of a drain.
fn spawn_handler(socket: ServerSocket<UdpChannel>) -> io::Result<()> {
    let (server, info) = (socket.server.clone(), socket.channel.info().clone());
    let worker = info.event_loop().clone();
    let membership = server
        .scope_told_by(server.closing.clone(), LAST_MOMENT)
        .join(&worker);
    let [outer, inner] = [(); 2].map(|()| NewTask::runtime(server.task_info.clone()));
    // The handler's future is not `Send`, so only its own loop can spawn it.
    let start = async move {
        let served = Some(info.as_task_connection());
        inner.spawn_in_scope(info.event_loop(), membership, served, serve(socket));
    };
    Ok(outer.spawn(&worker, start).detach()?)
}

/// Calls the handler until the server is closing, or the handler has given the socket to another task.
async fn serve(socket: ServerSocket<UdpChannel>) {
    let info = socket.channel.info().clone();
    if socket.channel.binding.is_borrowed() && until_shutdown(taking_over()).await.is_none() {
        return;
    }
    let log = |error: &_| log!(warn, "the handler of UDP {info} failed: {error}");
    let received = || info.datagram_metrics().map(|it| it.received);
    loop {
        let before = received();
        if let Ok(handler) = socket.handler().inspect_err(log)
            && handler.run(socket.channel.share(), log).await.is_ok()
            && Arc::strong_count(&socket.channel.io) > 1
        {
            return;
        }
        if received() == before {
            until_shutdown(time::sleep(PAUSE)).await;
        }
        yield_now().await;
        if socket.closing().is_set() {
            return;
        }
    }
}
