//! Sends PostgreSQL several queries at once, through tokio-postgres on a channel.
//!
//! `cargo run --features tokio --example postgres 127.0.0.1:5432 'user=postgres password=secret'`

use std::env;
use std::error::Error;

use futures::future::try_join_all;
use loopgroup::net::TcpChannel;
use loopgroup::task::Builder;
use tokio_postgres::{Config, NoTls};

fn main() -> Result<(), Box<dyn Error>> {
    let argument = |index, default: &str| env::args().nth(index).unwrap_or_else(|| default.into());
    let config: Config = argument(2, "user=postgres").parse()?;
    loopgroup::block_on(async {
        let channel = TcpChannel::connect(argument(1, "127.0.0.1:5432")).await?;
        let (client, connection) = config.connect_raw(channel, NoTls).await?;
        // In the background, so that a client which is kept for good does not hold up a shutdown.
        let connection = Builder::new().background(true).spawn_local(connection);

        let upper = client.prepare("SELECT upper($1)").await?;
        let queries = ["boss", "worker", "channel"]
            .map(async |word| client.query_one(&upper, &[&word]).await);
        for row in try_join_all(queries).await? {
            println!("{}", row.try_get::<_, &str>(0)?);
        }

        // With its client gone, the connection takes leave of the server and ends.
        drop(client);
        Ok(connection.await??)
    })
}
