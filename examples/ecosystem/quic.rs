//! Sends back whatever arrives on each QUIC stream, on every core. Clients must offer the ALPN protocol `echo`.
//!
//! Make a certificate as for the `https` example, then
//! `cargo run --release --features quinn,rustls --example quic 127.0.0.1:4433 cert.pem key.pem`.
//! SIGUSR2 restarts it, and the old process finishes its streams.

use std::sync::Arc;
use std::{env, io};

use loopgroup::interop::quinn011::{QuicChannel, QuicSettings};
use loopgroup::interop::rustls023::{Acceptor, rustls};
use quinn::crypto::rustls::QuicServerConfig;
use quinn::{EndpointConfig, RecvStream, SendStream, ServerConfig};

fn main() -> io::Result<()> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    #[allow(
        deprecated,
        reason = "ring builds quickly, but has no post-quantum key exchange"
    )]
    let provider = rustls::crypto::ring::default_provider();
    let tls = Acceptor::from_pem_files(provider, argument(2, "cert.pem"), argument(3, "key.pem"))?
        .alpn(["echo"]);
    let crypto = QuicServerConfig::try_from(tls.config().clone()).map_err(io::Error::other)?;
    let settings = QuicSettings::new(
        EndpointConfig::default(),
        ServerConfig::with_crypto(Arc::new(crypto)),
    );

    let runner = loopgroup::Runner::new();
    #[cfg(unix)]
    let runner = runner.restart_on(loopgroup::signal::Signal::USER_2);
    runner.run(async |groups| {
        let server = groups
            .server()
            .child_handler(async |connection: QuicChannel| connection.serve_streams(echo).await)
            .bind(argument(1, "127.0.0.1:4433"), settings)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn echo(send: &mut SendStream, receive: &mut RecvStream) -> io::Result<()> {
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        send.write_chunk(chunk.bytes).await?;
    }
    Ok(())
}
