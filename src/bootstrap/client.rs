//! Setting up outgoing connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::Socket;

use crate::event_loop::{EventLoop, TaskInfo};
use crate::group::{AnyGroup, Reservation, WorkerGroup};
use crate::net::connect::TcpConnector;
use crate::net::resolve::Target;
use crate::net::{Attribute, Channel, TcpChannel, ToAddrs};
use crate::task::NewTask;

/// Sets up outgoing connections. One bootstrap can make any number of them.
///
/// A connection belongs to the loop that makes it, unless a [`group`](Self::group) or an
/// [`event_loop`](Self::event_loop) is given. So a proxy has both sides of a connection on one loop.
///
/// ```
/// use std::time::Duration;
///
/// # loopgroup::block_on(async {
/// # let listener = loopgroup::net::TcpListener::bind("127.0.0.1:0").await?;
/// # let port = listener.local_addr()?.port();
/// let channel = loopgroup::Bootstrap::new()
///     .connect_timeout(Duration::from_secs(5))
///     .option(|socket| socket.set_keepalive(true))
///     .connect(("localhost", port))
///     .await?;
/// assert!(channel.event_loop().in_event_loop());
/// # std::io::Result::Ok(()) })?;
/// # std::io::Result::Ok(())
/// ```
#[derive(Clone)]
#[must_use = "a bootstrap does nothing until it connects"]
pub struct Bootstrap {
    placement: Placement,
    connector: TcpConnector,
    attributes: Vec<Attribute>,
}

/// Which loop a new connection belongs to.
#[derive(Clone, Debug)]
enum Placement {
    Caller,
    Loop(EventLoop),
    Group(AnyGroup),
}

impl Bootstrap {
    /// A bootstrap for the caller's loop, with `TCP_NODELAY` on and no timeout but the system's.
    pub fn new() -> Self {
        Self {
            placement: Placement::Caller,
            connector: TcpConnector::new(),
            attributes: Vec::new(),
        }
    }

    /// Puts each connection on the loop that `group` chooses. Use it from a task on that
    /// [loop](TcpChannel::event_loop), or every event has to cross threads.
    ///
    /// The bootstrap holds a handle to the group. While it is in scope, dropping your own handles
    /// does not shut the group down.
    pub fn group(mut self, group: &impl WorkerGroup) -> Self {
        self.placement = Placement::Group(AnyGroup::of(group));
        self
    }

    /// Puts each connection on `event_loop`.
    pub fn event_loop(mut self, event_loop: &EventLoop) -> Self {
        self.placement = Placement::Loop(event_loop.clone());
        self
    }

    /// Adds a step that sets options on each socket, before it is bound or connected.
    pub fn option(
        mut self,
        set: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.connector.options.push(set);
        self
    }

    /// Whether TCP sockets have `TCP_NODELAY` on. By default they do.
    pub fn nodelay(mut self, nodelay: bool) -> Self {
        self.connector.nodelay = nodelay;
        self
    }

    /// Binds each TCP socket to `addr` before it connects. Port 0 lets the system choose.
    pub fn local_addr(mut self, addr: SocketAddr) -> Self {
        self.connector.local_addr = Some(addr);
        self
    }

    /// Gives up after `timeout`, which covers the lookup and all the addresses.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connector.timeout = Some(timeout);
        self
    }

    /// Looks host names up with `resolve`, which is given the name and the port, in place of the
    /// system. It runs on the connection's loop, within the timeout, and is not asked for an IP address.
    ///
    /// ```
    /// use std::{io, net::SocketAddr};
    ///
    /// let bootstrap = loopgroup::Bootstrap::new().resolver(|host, port| async move {
    ///     match &*host {
    ///         "database" => Ok(vec![SocketAddr::from(([10, 0, 0, 7], port))]),
    ///         _ => loopgroup::net::resolve((host, port)).await,
    ///     }
    /// });
    /// ```
    pub fn resolver<F>(mut self, resolve: impl Fn(String, u16) -> F + Send + Sync + 'static) -> Self
    where
        F: Future<Output = io::Result<Vec<SocketAddr>>> + Send + 'static,
    {
        self.connector.resolver = Some(Arc::new(move |host, port| Box::pin(resolve(host, port))));
        self
    }

    /// Starts each channel's [attributes](crate::net::Attributes) with `value`, which they share.
    pub fn attribute<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.attributes.push(Arc::new(value));
        self
    }

    /// Connects over TCP, racing several addresses as [`TcpChannel::connect`] does.
    ///
    /// # Errors
    ///
    /// Fails if there is no loop for the channel or that loop refuses the task, or if no address can
    /// be reached in time. The error then lists what was tried.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the attempts that are under way.
    #[track_caller]
    pub fn connect<A: ToAddrs>(
        &self,
        addr: A,
    ) -> impl Future<Output = io::Result<TcpChannel>> + Send + use<A> {
        let (connector, target) = (self.connector.clone(), Target::of(addr));
        self.clone().on_its_loop(TaskInfo::here(), async move {
            Ok(TcpChannel {
                io: connector.connect(target).await?,
            })
        })
    }

    /// Connects to the Unix socket at `path`.
    ///
    /// # Errors
    ///
    /// Fails if there is no loop for the channel or that loop refuses the task, if nothing listens
    /// at `path`, or if the listener's backlog stays full for the whole timeout.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future closes the socket.
    #[cfg(unix)]
    #[track_caller]
    pub fn connect_unix<P: AsRef<std::path::Path>>(
        &self,
        path: P,
    ) -> impl Future<Output = io::Result<crate::net::UnixChannel>> + Send + use<P> {
        use crate::io_error::Doing;
        use crate::net::{UnixChannel, connect::out_of_time};

        let (connector, path) = (self.connector.clone(), path.as_ref().to_owned());
        self.clone().on_its_loop(TaskInfo::here(), async move {
            let limit = connector.timeout.unwrap_or(Duration::MAX);
            let connecting = UnixChannel::connect_with(&path, &connector.options);
            let doing = || format!("cannot connect to {}", path.display());
            let connected = crate::time::timeout(limit, connecting).await;
            connected.unwrap_or_else(|_| Err(out_of_time(limit)).doing(doing))
        })
    }

    /// Runs `connect` on the loop that the channel is to belong to.
    async fn on_its_loop<C: Channel + Send + 'static>(
        self,
        caller: TaskInfo,
        connect: impl Future<Output = io::Result<C>> + Send + 'static,
    ) -> io::Result<C> {
        let place = match &self.placement {
            Placement::Caller => None,
            Placement::Loop(event_loop) => Some(Reservation::on(event_loop)),
            Placement::Group(group) => Some(group.reserve()?),
        };
        let channel = match &place {
            Some(place) if !place.event_loop().in_event_loop() => {
                let task =
                    NewTask::user(caller.named("connect")).spawn(place.event_loop(), connect);
                task.abort_on_drop().await??
            }
            _ => connect.await?,
        };
        for value in self.attributes {
            channel.info().attributes().insert_shared(value);
        }
        Ok(channel)
    }
}

impl Default for Bootstrap {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Bootstrap {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bootstrap")
            .field("placement", &self.placement)
            .field("timeout", &self.connector.timeout)
            .finish_non_exhaustive()
    }
}
