//! Relays each connection to an upstream server. Both of its sides are on the same loop.
//!
//! `cargo run --release --example proxy 127.0.0.1:7001 localhost:7000`

use std::time::Duration;
use std::{env, io};

use loopgroup::net::{TcpChannel, relay};
use loopgroup::{Bootstrap, EventLoopGroup, ServerBootstrap};

fn main() -> io::Result<()> {
    let (Some(addr), Some(upstream)) = (env::args().nth(1), env::args().nth(2)) else {
        return Err(io::Error::other("usage: proxy LISTEN UPSTREAM"));
    };
    let boss = EventLoopGroup::new(1)?;
    let workers = EventLoopGroup::new(0)?;
    let dialer = Bootstrap::new().connect_timeout(Duration::from_secs(10));
    loopgroup::block_on(async {
        let server = ServerBootstrap::new(&boss, &workers)
            .child_handler(async move |client: TcpChannel| {
                let server = dialer
                    .connect(upstream)
                    .await
                    .inspect_err(|error| eprintln!("{error}"))?;
                relay(client, server).await?;
                Ok(())
            })
            .bind(addr)
            .await?;
        let stop = loopgroup::signal::shutdown()?;
        println!("listening on {}", server.local_addr());
        stop.await;
        boss.shutdown_gracefully().await;
        // A relay cannot tell where a message ends, so connections get some time to finish.
        println!("{}", workers.shutdown_within(Duration::from_secs(3)).await);
        Ok(())
    })
}
