//! Relays each connection to an upstream server. Both of its sides are on the same loop.
//!
//! `cargo run --release --example proxy 127.0.0.1:7001 localhost:7000`

use std::time::Duration;
use std::{env, io};

use loopgroup::Bootstrap;
use loopgroup::net::{TcpChannel, relay};

fn main() -> io::Result<()> {
    let (Some(addr), Some(upstream)) = (env::args().nth(1), env::args().nth(2)) else {
        return Err(io::Error::other("usage: proxy LISTEN UPSTREAM"));
    };
    let dialer = Bootstrap::new().connect_timeout(Duration::from_secs(10));
    let forward = async move |client: TcpChannel| {
        let server = dialer.connect(upstream).await;
        let server = server.inspect_err(|error| eprintln!("{error}"))?;
        // A relay cannot tell where a message ends, so at a shutdown it gets some time to finish.
        let relay = relay(client, server).shutdown_grace(Duration::from_secs(3));
        relay.await.map(drop)
    };
    loopgroup::run(async |groups| {
        let server = groups.server().child_handler(forward).bind(addr).await?;
        println!("listening on {}", server.local_addr());
        Ok(())
    })
}
