//! Sends each datagram back to where it came from.
//!
//! `cargo run --release --example udp_echo 127.0.0.1:7000`, then `nc -u 127.0.0.1 7000`.

use std::{env, io};

use futures::future::{Either, select};
use loopgroup::net::UdpChannel;
use loopgroup::{EventLoopGroup, task};

fn main() -> io::Result<()> {
    let addr = env::args()
        .nth(1)
        .unwrap_or_else(|| "127.0.0.1:7000".into());
    let workers = EventLoopGroup::new(0)?;
    loopgroup::block_on(async {
        // A channel belongs to the loop that makes it, so it is bound and served on the same one.
        let worker = workers.next();
        let channel = worker.spawn(UdpChannel::bind(addr)).await??;
        let stop = loopgroup::signal::shutdown()?;
        println!("listening on {}", channel.local_addr()?);

        let serving = task::Builder::new()
            .background(true)
            .spawn(&worker, echo(channel));
        if let Either::Right((ended, _)) = select(stop, serving).await {
            ended??;
        }
        workers.shutdown_gracefully().await;
        Ok(())
    })
}

async fn echo(channel: UdpChannel) -> io::Result<()> {
    let mut buf = vec![0; 65_535];
    loop {
        let (len, sender) = channel.recv_from(&mut buf).await?;
        if let Err(error) = channel.send_to(&buf[..len], sender).await {
            eprintln!("cannot answer {sender}: {error}");
        }
    }
}
