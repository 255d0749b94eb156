//! From a bootstrap to a server on a TCP port.

use std::io;
use std::net::SocketAddr;

use socket2::{SockRef, Type};

use super::acceptor::{NewListener, start};
use super::builder::{ServerBootstrap, ServerSettings};
use super::server::Server;
use crate::group::{AnyGroup, Reservation};
use crate::io_error::invalid;
use crate::net::resolve::Target;
use crate::net::{SocketOptions, TcpChannel, ToAddrs};
use crate::sys::bindings::{self, Binding};
use crate::sys::{Unattached, tcp};

type Listeners = Vec<NewListener<std::net::TcpListener>>;

impl ServerBootstrap<TcpChannel> {
    /// Starts a server on every address that `addr` stands for, such as both of `localhost`'s. When
    /// the future resolves, the server is accepting.
    ///
    /// The addresses share the server's limits and metrics, and for port 0 they get the same port. One
    /// that this host does not have, as when IPv6 is off, is passed over with a warning.
    ///
    /// If systemd or a [restart](crate::Runner) has passed a listener for the address, that is used. After a
    /// restart the server accepts on it only once the whole set-up has succeeded.
    ///
    /// # Errors
    ///
    /// Fails, naming the address, if it is malformed or cannot be resolved, if any of its addresses is
    /// in use or is refused, or if the host has none of them. Also fails if a setting is invalid or
    /// either group is shutting down.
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
            let listen = |addr, only_v6| {
                let listeners = bootstrap.settings.listen_on_each_loop(addr, only_v6)?;
                Ok((listeners[0].socket.local_addr()?.port(), listeners))
            };
            let listeners = target
                .listen_on_all(listen)
                .await?
                .into_iter()
                .flatten()
                .collect();
            bootstrap.start_tcp(listeners).await
        }
    }

    /// Starts a server on a socket that is already listening. Its backlog stays as it is, and a restart does
    /// not pass it on.
    ///
    /// Closing the server closes only this descriptor, so queued connections go to whoever else
    /// holds the socket.
    ///
    /// # Errors
    ///
    /// Fails if the socket is not listening, a setting is invalid, or a group is shutting down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
    pub fn listen(
        &self,
        listener: std::net::TcpListener,
    ) -> impl Future<Output = io::Result<Server>> + Send + use<> {
        let mut bootstrap = self.clone();
        // Connections may be waiting in its backlog already.
        bootstrap.settings.child.inherits_tcp = false;
        async move {
            bootstrap.settings.adopt(SockRef::from(&listener))?;
            let place = bootstrap.settings.boss.reserve();
            let listener = NewListener::new((listener, Binding::default()), place);
            bootstrap.start_tcp(vec![listener]).await
        }
    }

    async fn start_tcp(self, listeners: Listeners) -> io::Result<Server> {
        let addrs = listeners.iter().map(|it| it.socket.local_addr());
        let mut addrs = addrs.collect::<io::Result<Vec<_>>>()?;
        addrs.dedup();
        let names: Vec<_> = addrs.iter().map(SocketAddr::to_string).collect();
        Ok(Server {
            state: start(self, names.join(" and "), listeners).await?,
            addrs,
        })
    }
}

impl ServerSettings {
    fn listen_at(
        &self,
        addr: SocketAddr,
        options: &SocketOptions,
    ) -> io::Result<(Unattached<std::net::TcpListener>, Binding)> {
        tcp::listen_at(addr, self.backlog, |socket| {
            if self.child.inherits_tcp {
                self.child.tcp.apply(&socket.sock_ref())?;
            }
            options.apply(socket)
        })
    }

    /// One listener for a boss loop, or with `SO_REUSEPORT` one for each worker.
    fn listen_on_each_loop(&self, mut addr: SocketAddr, only_v6: bool) -> io::Result<Listeners> {
        let mut options = self.listener_options.clone();
        if only_v6 {
            options.push(|socket| socket.set_only_v6(true));
        }
        if !self.reuse_port {
            return Ok(vec![NewListener::new(
                self.listen_at(addr, &options)?,
                self.boss.reserve(),
            )]);
        }
        let AnyGroup::Fixed(workers) = &self.workers else {
            return Err(invalid(
                "reuse_port does not work with a thread-per-channel group",
            ));
        };
        options.push(tcp::share_port);
        let mut listeners = Vec::new();
        for (index, worker) in workers.loops().iter().cycle().enumerate() {
            // The last process may have had more loops. Closing one of its listeners could reset a client.
            if index >= workers.loops().len() && !bindings::has_unclaimed(Type::STREAM, addr) {
                break;
            }
            let listener = self.listen_at(addr, &options)?;
            // The others must join the port that the system chose for the first.
            addr = listener.0.local_addr()?;
            listeners.push(NewListener::new(listener, Reservation::on(worker)));
        }
        Ok(listeners)
    }
}

impl Server {
    /// Has the server's handler serve a connection that it has not accepted, such as one from
    /// [`TcpChannel::into_std`]. The handler reads `unread` first.
    ///
    /// The connection gets the server's options, passes its filters, and counts towards its limits, though it
    /// never waits for `max_connections`.
    ///
    /// # Errors
    ///
    /// Fails, and closes the connection, if the server has stopped listening or the socket is not connected.
    pub fn adopt(&self, stream: std::net::TcpStream, unread: Vec<u8>) -> io::Result<()> {
        stream.peer_addr()?;
        self.state.adopt_foreign(stream.into(), unread)
    }
}
