//! monoio, on io_uring.

use std::io;

use contestant::{Job, Order, server, workload};
use monoio::io::{AsyncReadRent, AsyncWriteRentExt};
use monoio::net::{TcpListener, TcpStream};
use monoio::{IoUringDriver, RuntimeBuilder};

fn main() {
    contestant::run(|order| {
        let mut ring = monoio_uring::IoUring::builder();
        // Completions are processed when the loop asks for them, instead of interrupting it.
        ring.setup_coop_taskrun()
            .setup_single_issuer()
            .setup_defer_taskrun();
        let builder = RuntimeBuilder::<IoUringDriver>::new().uring_builder(ring);
        builder
            .with_entries(1024)
            .build()?
            .block_on(async { monoio::spawn(work(order)).await })
    })
}

async fn work(order: Order) -> io::Result<()> {
    match order.job {
        Job::Echo => serve_echo(order.size).await,
        Job::Spawn => workload::spawn_and_join(&order, monoio::spawn).await,
        Job::Wake => workload::wake_and_poll(&order, monoio::spawn).await,
        _ => order.unsupported(),
    }
}

async fn serve_echo(size: usize) -> io::Result<()> {
    let listener = TcpListener::from_std(server::listen()?)?;
    server::announce(listener.local_addr()?);
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        monoio::spawn(echo(stream, size));
    }
}

async fn echo(mut stream: TcpStream, size: usize) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(size);
    loop {
        let (read, filled) = stream.read(buffer).await;
        if read? == 0 {
            return Ok(());
        }
        let (written, emptied) = stream.write_all(filled).await;
        written?;
        buffer = emptied;
    }
}
