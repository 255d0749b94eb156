//! Sends back each WebSocket message. async-tungstenite runs on a channel as it is.
//!
//! `cargo run --release --example websocket 127.0.0.1:9001`, then
//! `python3 -m websockets ws://127.0.0.1:9001`.

use std::time::Duration;
use std::{env, io};

use async_tungstenite::tungstenite::protocol::frame::{CloseFrame, coding::CloseCode};
use futures::StreamExt;
use loopgroup::net::TcpChannel;
use loopgroup::time::timeout;
use loopgroup::until_shutdown;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:9001".into());
    loopgroup::run(async |groups| {
        let server = groups.server().child_handler(echo).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

async fn echo(channel: TcpChannel) -> io::Result<()> {
    let handshake = async_tungstenite::accept_async(channel);
    let Some(accepted) = until_shutdown(timeout(Duration::from_secs(10), handshake)).await else {
        return Ok(());
    };
    let mut socket = accepted?.map_err(io::Error::other)?;

    // Pings and closes are answered by the library.
    while let Some(next) = until_shutdown(socket.next()).await {
        let Some(message) = next.transpose().map_err(io::Error::other)? else {
            return Ok(());
        };
        if message.is_text() || message.is_binary() {
            socket.send(message).await.map_err(io::Error::other)?;
        }
    }
    let farewell = CloseFrame {
        code: CloseCode::Away,
        reason: "shutting down".into(),
    };
    socket.close(Some(farewell)).await.map_err(io::Error::other)
}
