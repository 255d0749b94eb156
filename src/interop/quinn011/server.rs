//! A QUIC server: an endpoint on each worker, and a task for each connection.

use std::io;
use std::net::SocketAddr;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use quinn::{Endpoint, EndpointConfig, Incoming, ServerConfig};

use super::channel::{QuicChannel, at_once};
use super::runtime;
use super::socket::QuicSocket;
use super::steering::{EndpointIds, PacketRouter, Steering};
use crate::bootstrap::{Permit, Server, ServerBootstrap, ServerSocket, SetOnDrop, until};
use crate::event_loop::TaskInfo;
use crate::io_error::{Doing, invalid};
use crate::net::resolve::Target;
use crate::net::{Channel, ChannelInfo, CloseReason, ToAddrs};
use crate::sys::bindings;
use crate::task::entry::until_shutdown;
use crate::task::{NewTask, yield_now};
use crate::time;

/// A TCP server is limited by its descriptors, but a QUIC connection needs none.
const DEFAULT_MAX_CONNECTIONS: usize = 100_000;
/// How long a drain waits for a handshake, whose client may never have been there.
const LAST_HANDSHAKES: Duration = Duration::from_secs(3);
/// How long a closing endpoint repeats its connections' closes for peers that have missed them.
const LONGEST_LINGER: Duration = Duration::from_secs(1);

/// quinn's two configurations, and a QUIC server's limits on handshakes.
#[derive(Clone, Debug)]
#[must_use]
pub struct QuicSettings {
    endpoint: EndpointConfig,
    server: ServerConfig,
    max_handshakes: usize,
    handshake_timeout: Duration,
}

impl QuicSettings {
    /// Every worker's endpoint gets a clone of the two. The server replaces the generator of connection IDs,
    /// since its own tell which worker a packet is for.
    pub fn new(endpoint: EndpointConfig, server: ServerConfig) -> Self {
        Self {
            endpoint,
            server,
            max_handshakes: 4096,
            handshake_timeout: Duration::from_secs(10),
        }
    }

    /// Refuses new clients while a worker has this many handshakes under way. The default is 4,096, and `bind`
    /// refuses zero.
    ///
    /// From a quarter of the limit, a client must first prove its address, which takes one more round trip.
    /// So packets with forged addresses cannot keep others out.
    pub fn max_handshakes(mut self, limit: usize) -> Self {
        self.max_handshakes = limit;
        self
    }

    /// Closes a connection whose handshake takes longer than this. The default is 10 s, `None` turns
    /// it off, and `bind` refuses zero.
    pub fn handshake_timeout(mut self, limit: impl Into<Option<Duration>>) -> Self {
        self.handshake_timeout = limit.into().unwrap_or(Duration::MAX);
        self
    }
}

impl ServerBootstrap<QuicChannel> {
    /// Starts a QUIC server on every address that `addr` stands for. Its sockets are those of a [UDP server](Self#udp).
    ///
    /// The handler is called for each connection once its handshake is done. The connection stays on that
    /// loop, also if its client's address changes. A client is refused at
    /// [`max_connections`](Self::max_connections), which here is 100,000 by default, and once the server is closing.
    /// The limit for each address and the filters work as for TCP. TCP's options and timeouts do not apply:
    /// quinn's `TransportConfig` has the idle timeout and the limits on streams.
    ///
    /// In a [restart](crate::Runner) the new process takes the new clients, and the old one drains its connections.
    /// Their packets reach it through the new process, which therefore does not finish a shutdown before it has.
    ///
    /// # Errors
    ///
    /// Fails as for TCP.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future leaves no server behind.
    pub fn bind<A: ToAddrs>(
        &self,
        addr: A,
        settings: QuicSettings,
    ) -> impl Future<Output = io::Result<Server>> + Send + use<A> {
        let bootstrap = self
            .clone()
            .with_default_max_connections(DEFAULT_MAX_CONNECTIONS);
        let target = Target::of(addr);
        async move {
            if settings.max_handshakes == 0 || settings.handshake_timeout.is_zero() {
                return Err(invalid(
                    "max_handshakes or handshake_timeout is 0: both must be more",
                ));
            }
            let (server, sockets) = bootstrap.bind_sockets("QUIC", target).await?;
            start(sockets, server.local_addr(), &settings)
                .inspect_err(|_| drop(server.close()))
                .doing(|| format!("cannot serve QUIC on {}", server.local_addr()))?;
            Ok(server)
        }
    }
}

fn start(
    sockets: Vec<ServerSocket<QuicChannel>>,
    addr: SocketAddr,
    settings: &QuicSettings,
) -> io::Result<()> {
    // Two releases must agree on this name, whose number is the version of what is sent there.
    let detour = format!("quic 1 {addr}");
    let router = PacketRouter::new(sockets.len(), bindings::detours_to_earlier(&detour)?);
    // Its latch is set when the server takes no more connections and has none. Until then every endpoint
    // stays, since any of them may get a packet for another.
    let serving = Arc::new(SetOnDrop(Arc::default()));
    let name = TaskInfo::here()
        .named(format!("QUIC endpoint on {addr}"))
        .in_background();
    if let Some((detour, binding)) = bindings::detour_from_next(&detour)? {
        let (router, ended) = (router.clone(), serving.0.wait());
        NewTask::runtime(name.clone()).spawn(sockets[0].channel.event_loop(), async move {
            if let Some(Err(error)) = until(ended, router.relay(detour)).await {
                log!(
                    warn,
                    "QUIC on {addr} can get no packets after a restart: {error}"
                );
            }
            drop(binding);
        });
    }
    if router.has_earlier_process() {
        // The earlier processes get their packets through this one, which stays for them unless it has been replaced.
        let (router, serving) = (router.clone(), serving.clone());
        let (closing, binding) = (sockets[0].closing(), sockets[0].channel.binding.clone());
        NewTask::runtime(name.clone()).spawn(sockets[0].channel.event_loop(), async move {
            closing.await;
            while !binding.is_borrowed() && router.has_earlier_process() {
                time::sleep(Duration::from_millis(20)).await;
            }
            drop(serving);
        });
    }
    for (index, socket) in sockets.into_iter().enumerate() {
        let (steering, mut config) = (Steering::new(&router, index), settings.endpoint.clone());
        let ids = EndpointIds::of(&steering);
        config.cid_generator(move || Box::new(ids.clone()));
        let for_quinn = QuicSocket::new(socket.channel.share(), Some(steering))?;
        let acceptor = QuicAcceptor {
            endpoint: runtime::start(for_quinn, config, Some(settings.server.clone()))?,
            settings: settings.clone(),
            socket,
        };
        let worker = acceptor.socket.channel.event_loop().clone();
        let serving = serving.clone();
        let run = async move || acceptor.run(serving).await;
        let task = NewTask::runtime(name.clone()).spawn_with(&worker, run);
        task.detach()?;
    }
    Ok(())
}

struct QuicAcceptor {
    endpoint: Endpoint,
    settings: QuicSettings,
    socket: ServerSocket<QuicChannel>,
}

impl QuicAcceptor {
    async fn run(mut self, serving: Arc<SetOnDrop>) {
        // Each handshake holds a clone.
        let (handshakes, ended) = (Rc::new(()), serving.0.clone());
        while let Some(Some(incoming)) = until(self.socket.closing(), self.endpoint.accept()).await
        {
            self.admit(incoming, &handshakes, &serving);
            // `admit` has done the costly half of a handshake, so the loop's other tasks go next.
            yield_now().await;
        }
        // Those that quinn has queued came before the close, like the clients in a listener's backlog.
        while let Some(Some(incoming)) = at_once(self.endpoint.accept()) {
            self.admit(incoming, &handshakes, &serving);
        }
        let pending = self.socket.stop_listening();
        drop(serving);
        while let Some(Some(incoming)) = until(ended.wait(), self.endpoint.accept()).await {
            incoming.refuse();
        }
        self.endpoint.close(0u8.into(), b"");
        let linger = LONGEST_LINGER.min(self.socket.fifth_of_time_left() / 2);
        let _ = time::timeout(linger, self.endpoint.wait_idle()).await;
        // quinn's driver lets go of the socket at its next poll.
        drop(self.endpoint);
        yield_now().await;
        drop((self.socket, pending));
    }

    fn admit(&self, incoming: Incoming, handshakes: &Rc<()>, serving: &Arc<SetOnDrop>) {
        let under_way = Rc::strong_count(handshakes) - 1;
        let limit = self.settings.max_handshakes;
        let wants_proof = under_way >= limit / 4 || self.socket.limits_each_ip();
        if wants_proof && !incoming.remote_address_validated() {
            return drop(incoming.retry());
        } else if under_way >= limit {
            return self.socket.note_refused();
        }
        let local = self.socket.channel.info().local_addr();
        let local =
            local.map(|bound| (incoming.local_ip().unwrap_or(bound.ip()), bound.port()).into());
        // Dropping `incoming` refuses it.
        let Ok(info) = ChannelInfo::new(local, Some(incoming.remote_address())) else {
            return;
        };
        let Some(permit) = self.socket.admit(&info) else {
            return;
        };
        let handler = match self.socket.handler() {
            Ok(handler) => handler,
            Err(error) => {
                log!(warn, "{info} is refused: {error}");
                return self.socket.note_refused();
            }
        };
        let (handshake, timeout) = (incoming.into_future(), self.settings.handshake_timeout);
        let mut open = OpenConnection {
            info: info.clone(),
            permit,
            reason: CloseReason::Cut,
            _serving: serving.clone(),
        };
        let under_way = handshakes.clone();
        self.socket.spawn_connection(&info, async move {
            let mut handshake = pin!(time::timeout(timeout, handshake));
            let connected = match until_shutdown(&mut handshake).await {
                Some(connected) => connected,
                None => time::timeout(LAST_HANDSHAKES, handshake).await.flatten(),
            };
            drop(under_way);
            open.reason = match connected {
                Ok(Ok(connection)) => {
                    QuicChannel::serve(connection, open.info.clone(), handler).await
                }
                Ok(Err(error)) => {
                    let (info, cause) = (&open.info, error.to_string());
                    log!(debug, "the handshake of {info} failed: {cause:?}");
                    CloseReason::PeerReset
                }
                Err(_) => CloseReason::Stalled,
            };
            drop(open);
        });
    }
}

/// What a connection holds of its server. The drop counts why it has ended, also if its task is cut.
struct OpenConnection {
    info: ChannelInfo,
    permit: Permit,
    reason: CloseReason,
    _serving: Arc<SetOnDrop>,
}

impl Drop for OpenConnection {
    fn drop(&mut self) {
        self.info.note_closing(self.reason);
        let reason = self.info.close_reason().unwrap_or(self.reason);
        self.permit.count_close(reason);
    }
}
