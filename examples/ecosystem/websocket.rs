//! Sends back each WebSocket message, over TLS if it is given a certificate and its key.
//!
//! `cargo run --release --features rustls,websocket --example websocket 127.0.0.1:9001 [CERT KEY]`, then
//! `python3 -m websockets ws://127.0.0.1:9001`.

use std::{env, io};

use loopgroup::interop::rustls023::{Acceptor, rustls};
use loopgroup::net::{BoxChannel, TcpChannel};
use loopgroup::websocket::WebSocket;

#[allow(
    deprecated,
    reason = "ring builds quickly, but has no post-quantum key exchange"
)]
fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:9001".into());
    let load =
        |(cert, key)| Acceptor::from_pem_files(rustls::crypto::ring::default_provider(), cert, key);
    let tls = env::args()
        .nth(2)
        .zip(env::args().nth(3))
        .map(load)
        .transpose()?;
    let settings = WebSocket::new().deflate(true);
    let echo = async move |channel: TcpChannel| {
        let channel = match tls {
            Some(tls) => BoxChannel::new(tls.accept(channel).await?),
            None => BoxChannel::new(channel),
        };
        let pipeline = settings.accept(channel).await?;
        pipeline
            .run(async |message, ctx| ctx.write(message).await)
            .await
    };
    loopgroup::run(async |groups| {
        let server = groups.server().child_handler(echo).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}
