//! A loop's tasks and timers, as quinn asks for them.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use quinn::{AsyncTimer, AsyncUdpSocket, Endpoint, EndpointConfig, Runtime, ServerConfig};

use super::socket::QuicSocket;
use crate::event_loop::{EventLoop, TaskInfo, local};
use crate::net::UdpChannel;
use crate::sys;
use crate::task::NewTask;
use crate::time::{self, Sleep};

/// One endpoint on `socket`, for a client or, with a `server` configuration, for a peer that also accepts.
///
/// Its timers and the tasks that drive it and all its connections run on the socket's loop, while its
/// handles can be used from anywhere. Those are [background](crate::task::Builder::background) tasks: they
/// run for as long as any other task of the group does, and do not hold up a graceful shutdown. So that peers
/// hear of a close, await `Endpoint::wait_idle` before the last task ends.
///
/// An error in receiving does not end the endpoint. If it lasts, the socket is tried four times a second,
/// and one warning is logged.
///
/// ```
/// use loopgroup::{interop::quinn011, net::UdpChannel};
/// use std::{error::Error, net::SocketAddr};
///
/// async fn ask(config: quinn::ClientConfig, server: SocketAddr) -> Result<Vec<u8>, Box<dyn Error>> {
///     let client = quinn011::endpoint(UdpChannel::bind("0.0.0.0:0").await?, Default::default(), None)?;
///     let connection = client.connect_with(config, server, "localhost")?.await?;
///     let (mut send, mut receive) = connection.open_bi().await?;
///     send.write_all(b"hello").await?;
///     send.finish()?;
///     let answer = receive.read_to_end(1024).await?;
///     connection.close(0u8.into(), b"");
///     client.wait_idle().await;
///     Ok(answer)
/// }
/// ```
///
/// In a simulation quinn's choices follow the seed. For a run to repeat, the packets' sizes must too, so use
/// an Ed25519 or RSA key there: ECDSA signatures differ in length.
///
/// # Errors
///
/// Fails if the system refuses an option that QUIC needs.
pub fn endpoint(
    socket: UdpChannel,
    config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    start(QuicSocket::new(socket, None)?, config, server)
}

pub(super) fn start(
    socket: QuicSocket,
    mut config: EndpointConfig,
    server: Option<ServerConfig>,
) -> io::Result<Endpoint> {
    if let Some(seed) = sys::simulated_seed() {
        config.rng_seed(Some(seed));
    }
    let runtime = Arc::new(OnLoop(socket.channel.event_loop().clone()));
    Endpoint::new_with_abstract_socket(config, server, Arc::new(socket), runtime)
}

/// The current loop as a runtime for quinn, for code that calls `Endpoint::new` itself. It must do so on this loop.
/// The result is then the same as that of [`endpoint`], except that it cannot be simulated.
///
/// # Errors
///
/// Fails if the calling thread runs no loop.
pub fn runtime() -> io::Result<Arc<dyn Runtime>> {
    let here = local::check("making a runtime for quinn")?;
    Ok(Arc::new(OnLoop(here)))
}

#[derive(Debug)]
struct OnLoop(EventLoop);

impl Runtime for OnLoop {
    fn new_timer(&self, deadline: Instant) -> Pin<Box<dyn AsyncTimer>> {
        Box::pin(QuicTimer(time::sleep_until(deadline)))
    }

    fn spawn(&self, driver: Pin<Box<dyn Future<Output = ()> + Send>>) {
        // quinn could not be told of a refusal, so a limit on pending tasks must not apply.
        NewTask::runtime(TaskInfo::here().in_background()).spawn(&self.0, driver);
    }

    fn wrap_udp_socket(&self, socket: std::net::UdpSocket) -> io::Result<Arc<dyn AsyncUdpSocket>> {
        if !self.0.in_event_loop() {
            let name = self.0.name();
            return Err(io::Error::other(format!(
                "this QUIC runtime belongs to event loop {name}: make or rebind its endpoint there"
            )));
        }
        let channel = UdpChannel::from_std(socket)?;
        Ok(Arc::new(QuicSocket::new(channel, None)?))
    }

    fn now(&self) -> Instant {
        time::now()
    }
}

#[derive(Debug)]
struct QuicTimer(Sleep);

impl AsyncTimer for QuicTimer {
    fn reset(mut self: Pin<&mut Self>, deadline: Instant) {
        self.0.reset(deadline);
    }

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        Pin::new(&mut self.0).poll(cx)
    }
}
