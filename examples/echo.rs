//! Sends back whatever it receives.
//!
//! `cargo run --release --example echo 127.0.0.1:7000`, then `nc 127.0.0.1 7000`.

use std::{env, io};

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;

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

/// Ends at EOF, or between two reads once the server is shutting down.
async fn echo(mut channel: TcpChannel) -> io::Result<()> {
    let mut shutting_down = loopgroup::shutting_down();
    let mut buf = vec![0; 16 * 1024];
    while let Some(read) = shutting_down.race(channel.read(&mut buf)).await {
        match read? {
            0 => break,
            len => channel.write_all(&buf[..len]).await?,
        }
    }
    Ok(())
}
