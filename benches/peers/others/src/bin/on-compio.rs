//! compio, on io_uring.

use std::io;

use compio::BufResult;
use compio::driver::ProactorBuilder;
use compio::io::{AsyncRead, AsyncWriteExt};
use compio::net::{TcpListener, TcpStream};
use compio::runtime::Runtime;
use contestant::{Job, Order, server, workload};
use futures::FutureExt;

fn main() {
    contestant::run(|order| {
        let mut ring = ProactorBuilder::new();
        // Completions are processed when the loop asks for them, instead of interrupting it.
        ring.coop_taskrun(true)
            .single_issuer(true)
            .defer_taskrun(true);
        let runtime = Runtime::builder().with_proactor(ring).build()?;
        runtime.block_on(async { runtime.spawn(work(order)).await.expect("the job panicked") })
    })
}

async fn work(order: Order) -> io::Result<()> {
    let spawn = |task| compio::runtime::spawn(task).map(Result::unwrap);
    match order.job {
        Job::Echo => serve_echo(order.size).await,
        Job::Spawn => workload::spawn_and_join(&order, spawn).await,
        Job::Wake => workload::wake_and_poll(&order, spawn).await,
        Job::Lateness => workload::lateness(&order, compio::time::sleep).await,
        _ => order.unsupported(),
    }
}

async fn serve_echo(size: usize) -> io::Result<()> {
    let listener = TcpListener::from_std(server::listen()?)?;
    server::announce(listener.local_addr()?);
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        compio::runtime::spawn(echo(stream, size)).detach();
    }
}

async fn echo(mut stream: TcpStream, size: usize) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(size);
    loop {
        let BufResult(read, filled) = stream.read(buffer).await;
        if read? == 0 {
            return Ok(());
        }
        let BufResult(written, emptied) = stream.write_all(filled).await;
        written?;
        buffer = emptied;
        buffer.clear();
    }
}
