//! From a bootstrap to a server on a Unix socket.

use std::io;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::path::Path;

use socket2::SockRef;

use super::acceptor::{NewListener, start};
use super::builder::ServerBootstrap;
use super::server::Server;
use crate::net::UnixChannel;
use crate::sys::bindings::Binding;
use crate::sys::unix;

impl ServerBootstrap<UnixChannel> {
    /// Starts a server on a Unix socket at `path`. Closing it removes the socket file.
    ///
    /// # Errors
    ///
    /// Fails as [`UnixListener::bind`](crate::net::UnixListener::bind) does, and if a setting is
    /// invalid or either group is shutting down.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
    pub fn bind<P: AsRef<Path>>(
        &self,
        path: P,
    ) -> impl Future<Output = io::Result<Server<SocketAddr>>> + Send + use<P> {
        let (bootstrap, path) = (self.clone(), path.as_ref().to_owned());
        async move {
            let settings = &bootstrap.settings;
            settings.forbid_reuse_port("a Unix socket")?;
            let (listener, binding) = unix::listen_at(&path, settings.backlog, |socket| {
                settings.listener_options.apply(socket)
            })?;
            bootstrap.start_unix(listener, binding).await
        }
    }

    /// Starts a server on a Unix socket that is already listening. Its file is left in place.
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
        listener: UnixListener,
    ) -> impl Future<Output = io::Result<Server<SocketAddr>>> + Send + use<> {
        let bootstrap = self.clone();
        async move {
            bootstrap.settings.adopt(SockRef::from(&listener))?;
            bootstrap.start_unix(listener, Binding::default()).await
        }
    }

    async fn start_unix(
        self,
        listener: UnixListener,
        binding: Binding,
    ) -> io::Result<Server<SocketAddr>> {
        let local_addr = listener.local_addr()?;
        let name = local_addr.as_pathname().map_or_else(
            || format!("{local_addr:?}"),
            |path| path.display().to_string(),
        );
        let listeners = vec![NewListener::new(
            (listener, binding),
            self.settings.boss.reserve(),
        )];
        Ok(Server {
            state: start(self, name, listeners).await?,
            addrs: vec![local_addr],
        })
    }
}

impl Server<SocketAddr> {
    /// As for a TCP server, with a connection such as one from [`UnixChannel::into_std`].
    ///
    /// # Errors
    ///
    /// Fails, and closes the connection, if the server has stopped listening.
    pub fn adopt(&self, stream: UnixStream, unread: Vec<u8>) -> io::Result<()> {
        self.state.adopt_foreign(stream.into(), unread)
    }
}
