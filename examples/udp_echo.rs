//! Sends each datagram back to where it came from, on every core.
//!
//! `cargo run --release --example udp_echo 127.0.0.1:7000`, then `nc -u 127.0.0.1 7000`.

use std::{env, io};

use loopgroup::codec::BytesCodec;
use loopgroup::net::UdpChannel;
use loopgroup::pipeline::Pipeline;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    loopgroup::run(async |groups| {
        let server = groups.server().child_handler(echo).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}

/// Each worker has a socket of its own.
async fn echo(socket: UdpChannel) -> io::Result<()> {
    Pipeline::datagrams(socket, BytesCodec::new())
        .run(async |datagram, ctx| ctx.write(datagram).await)
        .await
}
