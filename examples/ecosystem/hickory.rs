//! Connects to a host whose name hickory looks up, at a name server of your choice.
//!
//! `cargo run --release --features tokio-runtime --example hickory 127.0.0.53:53 example.com:80`

use std::net::SocketAddr;
use std::{env, io};

use hickory_resolver::Resolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use loopgroup::Bootstrap;

fn main() -> io::Result<()> {
    let (Some(Ok(name_server)), Some(target)) = (
        env::args().nth(1).map(|addr| addr.parse::<SocketAddr>()),
        env::args().nth(2),
    ) else {
        return Err(io::Error::other(
            "usage: hickory NAME_SERVER_IP:PORT HOST:PORT",
        ));
    };
    let mut server = NameServerConfig::udp(name_server.ip());
    server.connections[0].port = name_server.port();
    let config = ResolverConfig::from_parts(None, Vec::new(), vec![server]);

    // hickory's sockets and timers are tokio's. On a group, build that `with_tokio`.
    loopgroup::interop::tokio1::block_on(async {
        let hickory = Resolver::builder_with_config(config, TokioRuntimeProvider::default());
        let hickory = hickory.build().map_err(io::Error::other)?;
        // An HTTP client takes this too: `hyper1::Connector::new().bootstrap(bootstrap)`.
        let bootstrap = Bootstrap::new().resolver(move |host, port| {
            let hickory = hickory.clone();
            async move {
                let found = hickory.lookup_ip(host).await.map_err(io::Error::other)?;
                Ok(found.iter().map(|ip| SocketAddr::new(ip, port)).collect())
            }
        });
        println!(
            "connected to {}",
            bootstrap.connect(target).await?.peer_addr()
        );
        Ok(())
    })
}
