//! From a bootstrap to a server on a TCP port.

use std::collections::HashSet;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use socket2::SockRef;

use super::builder::{ServerBootstrap, ServerSettings};
use super::server::Server;
use super::start::start;
use crate::group::{AnyGroup, Reservation};
use crate::io_error::invalid;
use crate::net::resolve::Target;
use crate::net::{TcpChannel, ToAddrs};
use crate::sys::{Unattached, tcp};

/// Each with the loop that is to accept on it.
type Listeners = Vec<(Unattached<std::net::TcpListener>, Reservation)>;

impl ServerBootstrap<TcpChannel> {
    /// Starts a server on the first address of `addr` that can be bound. When the future resolves,
    /// the server is accepting.
    ///
    /// So a second server on `localhost:PORT` may get the other address family, where
    /// [`bind_all`](Self::bind_all) would fail.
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

    /// Starts one server on every address that `addr` stands for, such as both of `localhost`'s.
    ///
    /// They share its limits and its metrics, and for port 0 they get the same port. An address that
    /// this host does not have, as when IPv6 is off, is passed over with a warning.
    ///
    /// # Errors
    ///
    /// Fails as [`bind`](Self::bind) does if any address is in use or is refused, or if the host has
    /// none of them.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
    pub fn bind_all<A: ToAddrs>(
        &self,
        addr: A,
    ) -> impl Future<Output = io::Result<Server>> + Send + use<A> {
        let (mut bootstrap, target) = (self.clone(), Target::of(addr));
        async move {
            let mut addrs = target.resolve(None).await?;
            let mut seen = HashSet::new();
            addrs.retain(|addr| seen.insert(*addr));
            let settings = &mut bootstrap.settings;
            if addrs.iter().any(SocketAddr::is_ipv4) {
                // Otherwise `[::]` would take IPv4's port too. An IPv4 socket refuses this.
                (settings.listener_options).push(|socket| socket.set_only_v6(true).or(Ok(())));
            }
            // The port that the system chose for the first address may be taken on another, where
            // few are free. So they take turns to come first.
            let mut tries = if addrs[0].port() == 0 { 16 } else { 1 };
            let mut addrs = Vec::from_iter(addrs.into_iter().enumerate());
            let listeners = loop {
                tries -= 1;
                match settings.listen_on_all(&target, &addrs) {
                    Err(error) if error.kind() == ErrorKind::AddrInUse && tries > 0 => {
                        addrs.rotate_left(1);
                    }
                    listeners => break listeners?,
                }
            };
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
            bootstrap.start_tcp(vec![(listener.into(), place)]).await
        }
    }

    async fn start_tcp(self, listeners: Listeners) -> io::Result<Server> {
        let addrs = listeners.iter().map(|(listener, _)| listener.local_addr());
        let mut addrs = addrs.collect::<io::Result<Vec<_>>>()?;
        addrs.dedup();
        let names: Vec<_> = addrs.iter().map(SocketAddr::to_string).collect();
        Ok(Server {
            state: start(self, names.join(" and "), listeners, None).await?,
            local_addr: addrs.remove(0),
            other_addrs: addrs,
        })
    }
}

impl ServerSettings {
    /// Each address comes with its place in the result.
    fn listen_on_all(
        &self,
        target: &Target,
        addrs: &[(usize, SocketAddr)],
    ) -> io::Result<Listeners> {
        let (mut listeners, mut absent, mut chosen_port) = (Vec::new(), Vec::new(), 0);
        for &(place, mut addr) in addrs {
            let takes_any_port = addr.port() == 0;
            if takes_any_port {
                addr.set_port(chosen_port);
            }
            match self.listen_on_each_loop(addr) {
                Ok(more) => {
                    if takes_any_port {
                        chosen_port = more[0].0.local_addr()?.port();
                    }
                    listeners.push((place, more));
                }
                Err(error) if tcp::is_absent_address(&error) => absent.push((addr, error)),
                Err(error) => return target.all_failed("bind", vec![(addr, error)]),
            }
        }
        if listeners.is_empty() {
            return target.all_failed("bind", absent);
        }
        for (addr, error) in absent {
            log!(warn, "the server on {target} leaves out {addr}: {error}");
        }
        listeners.sort_by_key(|(place, _)| *place);
        Ok(listeners.into_iter().flat_map(|(_, more)| more).collect())
    }

    /// One listener for a boss loop, or with `SO_REUSEPORT` one for each worker.
    fn listen_on_each_loop(&self, mut addr: SocketAddr) -> io::Result<Listeners> {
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
