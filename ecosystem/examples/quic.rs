//! Sends back whatever arrives on each QUIC stream. Clients must offer the ALPN protocol `echo`.
//!
//! Make a certificate as for the `https` example, then
//! `cargo run --release --features quinn,rustls --example quic 127.0.0.1:4433 cert.pem key.pem`.

use std::error::Error;
use std::net::UdpSocket;
use std::pin::pin;
use std::sync::Arc;
use std::{env, io};

use futures::StreamExt;
use futures::future::{Either, select};
use futures::stream::FuturesUnordered;
use loopgroup::interop::quinn011;
use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::task::spawn_local;
use loopgroup::{EventLoopGroup, State};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, EndpointConfig, Incoming, RecvStream, SendStream, ServerConfig, VarInt};

/// The error code of a stream or a connection that has been given up.
const CUT: VarInt = VarInt::from_u32(1);

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = Acceptor::from_pem_files(provider, argument(2, "cert.pem"), argument(3, "key.pem"))?
        .alpn(["echo"]);
    let config =
        ServerConfig::with_crypto(Arc::new(QuicServerConfig::try_from(tls.config().clone())?));
    let socket = UdpSocket::bind(argument(1, "127.0.0.1:4433"))?;

    // This loop drives the endpoint, and the workers run what is done with its connections.
    let workers = EventLoopGroup::new(0)?;
    loopgroup::block_on(async {
        let endpoint = Endpoint::new(
            EndpointConfig::default(),
            Some(config),
            socket,
            quinn011::runtime()?,
        )?;
        let stop = loopgroup::signal::shutdown()?;
        println!("listening on {}", endpoint.local_addr()?);
        // This goes on during the drain, so that a new client is refused and need not time out.
        let (accepting, spawner) = (endpoint.clone(), workers.clone());
        spawn_local(async move {
            while let Some(incoming) = accepting.accept().await {
                match spawner.state() >= State::ShuttingDown {
                    true => incoming.refuse(),
                    false => drop(spawner.spawn(serve(incoming))),
                }
            }
        });

        stop.await;
        let drain = workers.shutdown_gracefully();
        println!("draining");
        let report = drain.await;
        endpoint.close(CUT, b"the shutdown has timed out");
        endpoint.wait_idle().await;
        report.is_clean().then_some(()).ok_or(report.into())
    })
}

/// At a shutdown it closes the connection once no stream is open.
async fn serve(incoming: Incoming) -> io::Result<()> {
    let connection = incoming.await?;
    let (mut streams, mut shutting_down) = (FuturesUnordered::new(), loopgroup::shutting_down());
    loop {
        if streams.is_empty() {
            let (accept, stop) = (pin!(connection.accept_bi()), &mut shutting_down);
            let Either::Left((stream, _)) = select(accept, stop).await else {
                connection.close(0u8.into(), b"shutting down");
                return Ok(());
            };
            streams.push(echo(stream?));
        }
        let arrived = match select(pin!(connection.accept_bi()), streams.next()).await {
            Either::Left((stream, _)) => Some(stream?),
            Either::Right(_) => None,
        };
        streams.extend(arrived.map(echo));
        if shutting_down.has_begun() {
            connection.set_max_concurrent_bi_streams(0u8.into());
        }
    }
}

/// Ends when the peer has the last byte.
async fn echo((send, mut receive): (SendStream, RecvStream)) -> io::Result<()> {
    let mut reply = ResetIfDropped(send);
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        reply.0.write_chunk(chunk.bytes).await?;
    }
    reply.0.finish()?;
    reply.0.stopped().await?;
    Ok(())
}

/// quinn finishes a stream that is dropped, so a reply that was cut would look whole.
struct ResetIfDropped(SendStream);

impl Drop for ResetIfDropped {
    fn drop(&mut self) {
        let _ = self.0.reset(CUT);
    }
}
