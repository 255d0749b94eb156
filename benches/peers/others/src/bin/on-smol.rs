//! smol, with one executor on one thread.

use std::{future, io, thread};

use contestant::{Job, Order, server, workload};
use smol::{Async, Executor, Timer};

static EXECUTOR: Executor<'_> = Executor::new();

fn main() {
    contestant::run(|order| {
        if order.job == Job::RemoteSpawn {
            thread::spawn(|| smol::block_on(EXECUTOR.run(future::pending::<()>())));
            return workload::spawn_remotely(&order, |task| EXECUTOR.spawn(task).detach());
        }
        smol::block_on(EXECUTOR.run(EXECUTOR.spawn(work(order))))
    })
}

async fn work(order: Order) -> io::Result<()> {
    let spawn = |task| EXECUTOR.spawn(task);
    match order.job {
        Job::Echo => serve_echo(order.size).await,
        Job::Spawn => workload::spawn_and_join(&order, spawn).await,
        Job::Wake => workload::wake_and_poll(&order, spawn).await,
        Job::Timers => workload::arm_and_cancel(&order, Timer::after).await,
        Job::OldTimers => workload::replace_oldest(&order, Timer::after).await,
        Job::Lateness => workload::lateness(&order, Timer::after).await,
        _ => order.unsupported(),
    }
}

async fn serve_echo(size: usize) -> io::Result<()> {
    let listener = Async::new(server::listen()?)?;
    server::announce(listener.get_ref().local_addr()?);
    loop {
        let (stream, _) = listener.accept().await?;
        stream.get_ref().set_nodelay(true)?;
        EXECUTOR.spawn(server::echo(stream, size, |_| ())).detach();
    }
}
