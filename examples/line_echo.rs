//! Sends back each line. A line of more than 8 KiB closes the connection.
//!
//! `cargo run --release --example line_echo 127.0.0.1:7000`, then `nc 127.0.0.1 7000`.

use std::{env, io};

use loopgroup::codec::LinesCodec;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::Pipeline;

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    loopgroup::run(async |groups| {
        let server = groups
            .server()
            .child_handler(async |channel: TcpChannel| {
                Pipeline::new(channel)
                    .codec(LinesCodec::new(8 * 1024))
                    .run(async |line, ctx| ctx.write(line).await)
                    .await
            })
            .bind(addr)
            .await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}
