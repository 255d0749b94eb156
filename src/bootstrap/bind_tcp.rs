//! From a bootstrap to a server on a TCP port.

use std::io;
use std::net::SocketAddr;

use socket2::SockRef;

use super::builder::{ServerBootstrap, ServerSettings};
use super::server::Server;
use super::start::start;
use crate::group::{AnyGroup, Reservation};
use crate::io_error::invalid;
use crate::net::resolve::Target;
use crate::net::{TcpChannel, ToAddrs};
use crate::sys::tcp;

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
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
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
        let state = start(self, local_addr.to_string(), listeners, None).await?;
        Ok(Server { state, local_addr })
    }
}

impl ServerSettings {
    /// One listener for a boss loop, or with `SO_REUSEPORT` one for each worker.
    fn listen_on_each_loop(
        &self,
        mut addr: SocketAddr,
    ) -> io::Result<Vec<(std::net::TcpListener, Reservation)>> {
        let options = &self.listener_options;
        if !self.reuse_port {
            return Ok(vec![(
                tcp::listen_at(addr, self.backlog, |socket| options.apply(socket))?,
                self.boss.reserve(),
            )]);
        }
        let AnyGroup::Fixed(workers) = &self.workers else {
            return Err(invalid(
                "reuse_port does not work with a thread-per-channel group",
            ));
        };
        let mut options = options.clone();
        options.push(tcp::share_port);
        let listen = |worker| {
            let listener = tcp::listen_at(addr, self.backlog, |socket| options.apply(socket))?;
            // The others must join the port that the system chose for the first.
            addr = listener.local_addr()?;
            Ok((listener, Reservation::on(worker)))
        };
        workers.loops().iter().map(listen).collect()
    }
}
