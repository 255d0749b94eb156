//! A server and its clients in one process: `cargo run --release --example hello`.
//!
//! The boss accepts six connections and deals them round three workers.

use std::io;

use futures::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, ServerBootstrap};

fn main() -> io::Result<()> {
    let boss = EventLoopGroup::builder().name("boss").size(1).build()?;
    let workers = EventLoopGroup::builder().name("worker").size(3).build()?;
    loopgroup::block_on(async {
        let server = ServerBootstrap::new(&boss, &workers)
            .child_handler(greet)
            .bind("127.0.0.1:0")
            .await?;
        println!("listening on {}", server.local_addr());

        for number in 1..=6 {
            let mut client = TcpChannel::connect(server.local_addr()).await?;
            let mut greeting = String::new();
            client.read_to_string(&mut greeting).await?;
            println!("client {number}: {greeting}");
        }

        println!("{}", boss.shutdown_gracefully().await);
        println!("{}", workers.shutdown_gracefully().await);
        Ok(())
    })
}

async fn greet(mut channel: TcpChannel) -> io::Result<()> {
    let greeting = format!("hello from {}", channel.event_loop().name());
    channel.write_all(greeting.as_bytes()).await
}
