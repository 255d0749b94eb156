//! glommio, on io_uring.

use std::io;

use contestant::{Job, Order, server, workload};
use glommio::{LocalExecutorBuilder, net::TcpListener, spawn_local};

fn main() {
    contestant::run(|order| {
        // The default is more registered memory than the usual limit on locked memory allows.
        let executor = LocalExecutorBuilder::default().io_memory(1 << 20).make()?;
        executor.run(work(order))
    })
}

async fn work(order: Order) -> io::Result<()> {
    match order.job {
        Job::Echo => serve_echo(order.size).await,
        Job::Spawn => workload::spawn_and_join(&order, spawn_local).await,
        Job::Wake => workload::wake_and_poll(&order, spawn_local).await,
        Job::Lateness => workload::lateness(&order, glommio::timer::Timer::new).await,
        _ => order.unsupported(),
    }
}

async fn serve_echo(size: usize) -> io::Result<()> {
    let listener = TcpListener::bind(server::ADDRESS)?;
    server::announce(listener.local_addr()?);
    loop {
        let stream = listener.accept().await?;
        stream.set_nodelay(true)?;
        spawn_local(server::echo(stream, size, |_| ())).detach();
    }
}
