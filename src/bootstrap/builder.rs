//! A server's settings.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use socket2::{SockRef, Socket};

use super::connection::{BoxedHandler, ChildSetup};
use crate::event_loop::{State, TaskInfo};
use crate::group::{AnyGroup, EventLoopGroup, WorkerGroup};
use crate::io_error::invalid;
use crate::net::{Channel, SocketOptions, checked_stall_timeout};
use crate::panic::Contained;
use crate::sys::tcp;

/// Sets up servers that accept on a boss group and serve on a worker group.
///
/// `C` is the type of channel that the [child handler](Self::child_handler) takes, and decides
/// what `bind` listens on: TCP for a [`TcpChannel`](crate::net::TcpChannel), a socket file for a
/// `UnixChannel`, [UDP](#udp) for a [`UdpChannel`](crate::net::UdpChannel), and QUIC for a `QuicChannel`.
/// Each `bind` starts another server, on the boss group's next loop.
///
/// A bootstrap holds a handle to both groups. While it is in scope, dropping your own handles does
/// not shut them down.
///
/// ```
/// use loopgroup::{EventLoopGroup, ServerBootstrap, net::TcpChannel};
///
/// let (boss, workers) = (EventLoopGroup::new(1)?, EventLoopGroup::new(0)?);
/// loopgroup::block_on(async {
///     let server = ServerBootstrap::new(&boss, &workers)
///         .child_option(|socket| socket.set_recv_buffer_size(64 * 1024))
///         .child_handler(async |channel: TcpChannel| {
///             futures::io::copy(&channel, &mut &channel).await?;
///             Ok(())
///         })
///         .bind("127.0.0.1:0")
///         .await?;
///     println!("listening on {}", server.local_addr());
///     server.shutdown_gracefully().await;
///     std::io::Result::Ok(())
/// })?;
/// # std::io::Result::Ok(())
/// ```
///
/// # UDP
///
/// A UDP server has a socket on every worker, and calls the handler once for each. The system gives all of
/// one peer's datagrams to the same socket, in order. That needs Linux and an [`EventLoopGroup`] of workers,
/// and otherwise there is one socket.
///
/// ```no_run
/// use loopgroup::{codec::BytesCodec, net::UdpChannel, pipeline::Pipeline};
///
/// async fn echo(socket: UdpChannel) -> std::io::Result<()> {
///     let pipeline = Pipeline::datagrams(socket, BytesCodec::new());
///     pipeline.run(async |datagram, ctx| ctx.write(datagram).await).await
/// }
///
/// loopgroup::run(async |groups| groups.server().child_handler(echo).bind("0.0.0.0:7000").await)?;
/// # std::io::Result::Ok(())
/// ```
///
/// The handler is [told](crate::shutting_down) as soon as the server closes or a shutdown begins, and its socket
/// closes when it has returned. If it ends before that, even by an error or a panic, it is called again, so no
/// datagram can take the server down. The rest of a pipeline's batch is lost then, and counted as dropped.
///
/// Each socket asks for a receive buffer of 2 MiB. To change that, use a [`listener_option`](Self::listener_option).
#[must_use = "a bootstrap does nothing until it binds"]
pub struct ServerBootstrap<C = ()> {
    pub(super) settings: ServerSettings,
    /// With the place where it was given, which names the connections' tasks. Only a
    /// `ServerBootstrap<()>` has none.
    pub(super) handler: Option<(BoxedHandler<C>, TaskInfo)>,
}

#[derive(Clone)]
pub(super) struct ServerSettings {
    pub(super) boss: EventLoopGroup,
    pub(super) workers: AnyGroup,
    pub(super) backlog: u32,
    pub(super) listener_options: SocketOptions,
    /// With no limit given, the server leaves a part of the process's descriptors free.
    pub(super) max_connections: Option<usize>,
    pub(super) max_connections_per_ip: Option<usize>,
    pub(super) ipv6_prefix_len: u8,
    pub(super) filters: Vec<AcceptFilter>,
    pub(super) reuse_port: bool,
    pub(super) child: ChildSetup,
}

pub(super) type AcceptFilter = Arc<Contained<Box<dyn Fn(SocketAddr) -> bool + Send + Sync>>>;

impl ServerSettings {
    /// Prepares a listener that the caller made.
    pub(super) fn adopt(&self, listener: SockRef<'_>) -> io::Result<()> {
        self.forbid_reuse_port("a listener that is already bound")?;
        if !tcp::is_listening(&listener)? {
            return Err(invalid(
                "the socket is not listening: call `listen` on it first",
            ));
        }
        listener.set_nonblocking(true)?;
        self.listener_options.apply(&*listener)
    }

    pub(super) fn forbid_reuse_port(&self, what: &str) -> io::Result<()> {
        if self.reuse_port {
            Err(invalid(format!("reuse_port does not work with {what}")))
        } else {
            Ok(())
        }
    }

    pub(super) fn check(&self, has_ip_peers: bool) -> io::Result<()> {
        if !has_ip_peers && (!self.filters.is_empty() || self.max_connections_per_ip.is_some()) {
            return Err(invalid(
                "accept_filter and max_connections_per_ip need TCP or QUIC",
            ));
        }
        if self.max_connections_per_ip == Some(0) {
            return Err(invalid(
                "max_connections_per_ip is 0: it must be at least 1",
            ));
        }
        if self.max_connections == Some(0) {
            return Err(invalid("max_connections is 0: it must be at least 1"));
        }
        if let len @ 129.. = self.ipv6_prefix_len {
            return Err(invalid(format!(
                "ipv6_prefix_len is {len}: it must be at most 128"
            )));
        }
        for group in [self.boss.core(), self.workers.core()] {
            if group.state() >= State::ShuttingDown {
                return Err(io::Error::other(format!(
                    "{} is shutting down",
                    group.drain.name
                )));
            }
        }
        Ok(())
    }
}

impl ServerBootstrap {
    /// A bootstrap that accepts on `boss` and serves on `workers`. They may be the same group.
    pub fn new(boss: &EventLoopGroup, workers: &impl WorkerGroup) -> Self {
        let settings = ServerSettings {
            boss: boss.clone(),
            workers: AnyGroup::of(workers),
            backlog: tcp::LARGEST_BACKLOG,
            listener_options: SocketOptions::default(),
            max_connections: None,
            max_connections_per_ip: None,
            ipv6_prefix_len: 64,
            filters: Vec::new(),
            reuse_port: false,
            child: ChildSetup {
                tcp: tcp::AcceptOptions::default(),
                inherits_tcp: tcp::AcceptOptions::are_inherited(),
                options: SocketOptions::default(),
                attributes: Vec::new(),
            },
        };
        Self {
            settings,
            handler: None,
        }
    }

    /// Serves each connection with a clone of `handler`, which is called on the connection's
    /// worker. Its future need not be `Send`.
    ///
    /// Name the argument's type, as in `|channel: TcpChannel|`, since it decides which `bind` is
    /// meant. Without it the compiler finds "multiple applicable items".
    ///
    /// An error or a panic ends that connection alone, [with a reset](crate::net#how-a-connection-ends)
    /// unless the handler had closed it. It is logged through `tracing`: a reset or a timeout at the
    /// debug level, other errors as warnings, and panics as errors.
    #[track_caller]
    pub fn child_handler<C, H>(self, handler: H) -> ServerBootstrap<C>
    where
        C: Channel + 'static,
        H: AsyncFnOnce(C) -> io::Result<()> + Clone + Send + 'static,
    {
        ServerBootstrap {
            settings: self.settings,
            handler: Some((Contained::new(Box::new(handler)), TaskInfo::here())),
        }
    }
}

impl<C> ServerBootstrap<C> {
    /// How many connections the system may queue until they are accepted. The default, and the
    /// most that takes effect, is the system's maximum: `net.core.somaxconn` on Linux.
    pub fn backlog(mut self, backlog: u32) -> Self {
        self.settings.backlog = backlog;
        self
    }

    /// Adds a step that sets options on the listening socket, before it is bound.
    ///
    /// On Unix `SO_REUSEADDR` is already on. `IPV6_V6ONLY` is off, so `[::]` serves IPv4 too. Those
    /// peers show as mapped addresses, such as `::ffff:127.0.0.1`: see `IpAddr::to_canonical`.
    pub fn listener_option(
        mut self,
        set: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.settings.listener_options.push(set);
        self
    }

    /// Adds a step that sets options on each accepted socket, on its worker. If it fails, that
    /// connection is closed and the error is logged.
    pub fn child_option(
        mut self,
        set: impl Fn(&Socket) -> io::Result<()> + Send + Sync + 'static,
    ) -> Self {
        self.settings.child.options.push(set);
        self
    }

    /// Whether accepted TCP sockets have `TCP_NODELAY` on. By default they do.
    pub fn child_nodelay(mut self, nodelay: bool) -> Self {
        self.settings.child.tcp.nodelay = nodelay;
        self
    }

    /// Resets a connection whose peer takes no output for `limit`. The default is 60 s, and `None`
    /// turns it off. [`ChannelInfo::set_write_stall_timeout`](crate::net::ChannelInfo::set_write_stall_timeout)
    /// has the details, and changes it for one connection.
    ///
    /// # Panics
    ///
    /// Panics if `limit` is zero.
    #[track_caller]
    pub fn child_write_stall_timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.settings.child.tcp.stall_timeout = checked_stall_timeout(limit.into());
        self
    }

    /// Has TCP probe a peer that has been silent for `idle`, which is kept between 1 s and 9 hours.
    /// The default is 30 s, and `None` turns the probes off.
    ///
    /// A peer that is alive answers, and stays connected. Otherwise a probe goes out every 10 s, and
    /// reads fail with `TimedOut` after nine of them. On Linux that is instead once the silence has
    /// lasted for three of them and for the stall timeout, if there is one: by default, 60 s.
    pub fn child_keep_alive(mut self, idle: impl Into<Option<Duration>>) -> Self {
        self.settings.child.tcp.keep_alive = idle.into();
        self
    }

    /// Starts each channel's [attributes](crate::net::Attributes) with `value`, which they share.
    pub fn child_attribute<T: Send + Sync + 'static>(mut self, value: T) -> Self {
        self.settings
            .child
            .attributes
            .push(Contained::new(Arc::new(value)));
        self
    }

    /// Pauses accepting while this many of a server's handlers are running. Further clients wait
    /// in the backlog. Zero is refused by `bind`.
    ///
    /// By default a server pauses while four fifths of the process's descriptors are open, whoever
    /// holds them, so that the rest are left for files and upstream connections. It logs one warning
    /// then. This limit takes the place of that rule, and `usize::MAX` turns both off.
    pub fn max_connections(mut self, limit: usize) -> Self {
        self.settings.max_connections = Some(limit);
        self
    }

    /// Resets a connection from an IP address that has this many of a server's handlers running,
    /// before any worker is used. There is no limit by default, and `bind` refuses zero.
    ///
    /// The address is the socket's, since a PROXY header has not been read yet. One IPv6 client has
    /// many addresses, so all that share a [prefix](Self::ipv6_prefix_len) count as one.
    pub fn max_connections_per_ip(mut self, limit: usize) -> Self {
        self.settings.max_connections_per_ip = Some(limit);
        self
    }

    /// How many leading bits of an IPv6 address name a client, for
    /// [`max_connections_per_ip`](Self::max_connections_per_ip). The default is 64. With 128 each
    /// address counts by itself, as an IPv4 address always does, mapped or not. `bind` refuses more.
    pub fn ipv6_prefix_len(mut self, bits: u8) -> Self {
        self.settings.ipv6_prefix_len = bits;
        self
    }

    /// Resets each TCP connection for whose peer `allow` returns `false`, or panics.
    ///
    /// It runs on the loop that accepts, before any worker is used, so it must be quick. An IPv4
    /// peer is shown as such, even on a listener for both families. A peer must pass every filter that is added.
    pub fn accept_filter(
        mut self,
        allow: impl Fn(SocketAddr) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.settings
            .filters
            .push(Arc::new(Contained::new(Box::new(allow))));
        self
    }

    /// Gives each worker a TCP listener of its own, through `SO_REUSEPORT`.
    ///
    /// The kernel then spreads connections by a hash, and they never cross threads; neither the
    /// boss's loops nor the chooser take part. Any process of the same user can join the port. It
    /// needs Linux and an [`EventLoopGroup`] of workers, and `bind` fails otherwise.
    ///
    /// A UDP or QUIC server has a socket for each worker anyway. With this, another server can join its port.
    pub fn reuse_port(mut self, enabled: bool) -> Self {
        self.settings.reuse_port = enabled;
        self
    }
}

impl<C> Clone for ServerBootstrap<C> {
    fn clone(&self) -> Self {
        let handler = self
            .handler
            .as_ref()
            .map(|(handler, origin)| (handler.duplicate(), origin.clone()));
        Self {
            settings: self.settings.clone(),
            handler,
        }
    }
}

impl<C> fmt::Debug for ServerBootstrap<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ServerBootstrap")
            .field("boss", &self.settings.boss)
            .field("workers", &self.settings.workers)
            .finish_non_exhaustive()
    }
}
