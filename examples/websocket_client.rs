//! Connects to a WebSocket server, sends back each of its messages, and prints why it has closed.
//!
//! `cargo run --features websocket --example websocket_client ws://127.0.0.1:9001/path`

use std::{env, io};

use loopgroup::net::{Channel, TcpChannel};
use loopgroup::websocket::{Close, WebSocket, http::Uri};

fn main() -> io::Result<()> {
    let url = env::args().nth(1).unwrap_or_default();
    let parsed = url.parse::<Uri>().unwrap_or_default();
    let (Some("ws"), Some(host)) = (parsed.scheme_str(), parsed.host()) else {
        return Err(io::Error::other(
            "usage: websocket_client ws://HOST[:PORT]/PATH",
        ));
    };
    let addr = format!("{host}:{}", parsed.port_u16().unwrap_or(80));
    loopgroup::block_on(async {
        let channel = TcpChannel::connect(addr).await?;
        let info = channel.info().clone();
        let settings = WebSocket::new().deflate(true);
        let (pipeline, _response) = settings.connect(&url, channel).await?;
        pipeline
            .run(async |message, ctx| ctx.write(message).await)
            .await?;
        match info.attributes().get::<Close>() {
            Some(close) => println!("the server has closed with {} {}", close.code, close.reason),
            None => println!("the server has hung up"),
        }
        Ok(())
    })
}
