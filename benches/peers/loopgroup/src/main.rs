//! loopgroup. The variant `busy` polls before it sleeps, `boss` accepts on a second loop, and
//! `tokio` gives each loop a tokio runtime.

use std::time::Duration;
use std::{env, fs, io};

use bytes::Bytes;
use contestant::{Job, Order, server, workload};
use futures::FutureExt;
use loopgroup::codec::{ByteLinesCodec, LinesCodec};
use loopgroup::interop::hyper1;
use loopgroup::net::TcpChannel;
use loopgroup::pipeline::{ChannelSet, Pipeline};
use loopgroup::{EventLoopGroup, ServerBootstrap, task, time};

fn main() {
    contestant::run(|order| {
        let builder = EventLoopGroup::builder().size(order.loops);
        let group = match order.variant.as_str() {
            "busy" => builder.busy_poll(Duration::from_micros(200)).build()?,
            "tokio" => builder.with_tokio().build()?,
            _ => builder.build()?,
        };
        if env::var("LOOPGROUP_BACKEND").is_ok_and(|backend| backend == "io-uring") {
            loopgroup::block_on(group.spawn(async { find_ring() }))??;
        }
        if order.job == Job::RemoteSpawn {
            return workload::spawn_remotely(&order, |task| drop(group.spawn(task)));
        }
        let workers = group.clone();
        loopgroup::block_on(group.spawn_with(async move || work(&order, &workers).await))?
    })
}

/// Keeps a build that ignores `LOOPGROUP_BACKEND` from passing mio's figures off as io_uring's.
fn find_ring() -> io::Result<()> {
    let mut files = fs::read_dir("/proc/self/fd")?.flat_map(|file| fs::read_link(file?.path()));
    if files.any(|file| file.as_os_str() == "anon_inode:[io_uring]") {
        return Ok(());
    }
    Err(io::Error::other(
        "no ring was opened: is the feature `io-uring` on in loopgroup/Cargo.toml?",
    ))
}

async fn work(order: &Order, group: &EventLoopGroup) -> io::Result<()> {
    let size = order.size;
    let spawn = |task| task::spawn_local(task).map(Result::unwrap);
    match order.job {
        Job::Echo => {
            serve(order, group, async move |channel| {
                server::echo(channel, size, |_| ()).await
            })
            .await
        }
        Job::Compute => {
            serve(order, group, async move |channel| {
                server::echo(channel, size, server::compute).await
            })
            .await
        }
        Job::Lines => serve(order, group, echo_lines).await,
        Job::Broadcast => {
            let room = ChannelSet::new();
            serve(order, group, async move |channel| chat(channel, room).await).await
        }
        Job::Http => {
            serve(order, group, async |channel| {
                server::hello(hyper1::Io::new(channel)).await
            })
            .await
        }
        Job::Spawn => workload::spawn_and_join(order, spawn).await,
        Job::Wake => workload::wake_and_poll(order, spawn).await,
        Job::Timers => workload::arm_and_cancel(order, time::sleep).await,
        Job::OldTimers => workload::replace_oldest(order, time::sleep).await,
        Job::Lateness => workload::lateness(order, time::sleep).await,
        Job::WebSocket | Job::Room | Job::Datagrams | Job::Quic => order.unsupported(),
        Job::RemoteSpawn => unreachable!("this job runs outside the runtime"),
    }
}

async fn serve(
    order: &Order,
    workers: &EventLoopGroup,
    handler: impl AsyncFnOnce(TcpChannel) -> io::Result<()> + Clone + Send + 'static,
) -> io::Result<()> {
    let boss = if order.variant == "boss" {
        EventLoopGroup::new(1)?
    } else {
        workers.clone()
    };
    let listening = ServerBootstrap::new(&boss, workers)
        .backlog(server::BACKLOG.into())
        .child_handler(handler)
        .bind(server::ADDRESS)
        .await?;
    server::announce(listening.local_addr());
    std::future::pending().await
}

/// As in the `line_echo` example.
async fn echo_lines(channel: TcpChannel) -> io::Result<()> {
    Pipeline::new(channel)
        .codec(LinesCodec::new(server::MAX_LINE))
        .run(async |line, ctx| ctx.write(line).await)
        .await
}

async fn chat(channel: TcpChannel, room: ChannelSet<Bytes>) -> io::Result<()> {
    let mut joined = false;
    Pipeline::new(channel)
        .codec(ByteLinesCodec::new(server::MAX_LINE))
        .run(async |line, ctx| {
            if std::mem::replace(&mut joined, true) {
                room.broadcast(line).await;
                return Ok(());
            }
            room.insert(ctx.handle());
            ctx.write(line).await
        })
        .await
}
