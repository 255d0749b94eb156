//! Sends back whatever arrives on each QUIC stream. Clients must offer the ALPN protocol `echo`.
//!
//! Make a certificate as for the `https` example, then
//! `cargo run --release --features quinn,rustls --example quic 127.0.0.1:4433 cert.pem key.pem`.

use std::error::Error;
use std::net::UdpSocket;
use std::sync::Arc;
use std::{env, io};

use futures::StreamExt;
use loopgroup::EventLoopGroup;
use loopgroup::interop::quinn011;
use loopgroup::interop::rustls023::{Acceptor, rustls};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{Endpoint, EndpointConfig, Incoming, RecvStream, SendStream, ServerConfig};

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
        let arrivals = futures::stream::unfold((), async |()| Some((endpoint.accept().await?, ())));
        arrivals
            .take_until(stop)
            .for_each(async |incoming| drop(workers.spawn(serve(incoming))))
            .await;

        endpoint.close(0u8.into(), b"shutting down");
        endpoint.wait_idle().await;
        workers.shutdown_gracefully().await;
        Ok(())
    })
}

async fn serve(incoming: Incoming) -> io::Result<()> {
    let connection = incoming.await?;
    loop {
        let (send, receive) = connection.accept_bi().await?;
        loopgroup::task::spawn_local(echo(send, receive));
    }
}

async fn echo(mut send: SendStream, mut receive: RecvStream) -> io::Result<()> {
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        send.write_chunk(chunk.bytes).await?;
    }
    Ok(send.finish()?)
}
