//! Echo servers on threads of their own, by their CPU time for each request, and tasks on two threads.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::thread;

use loopgroup::net::TcpChannel;
use loopgroup::{EventLoopGroup, GroupBuilder, ServerBootstrap};
use tokio::runtime::Builder;
use tokio::sync::oneshot;
use tokio_util::compat::TokioAsyncReadCompatExt;

use crate::Row;
use crate::lap::{Lap, Stopwatch};
use crate::runtimes::{ANY_PORT, Loopgroup, Runtime, Tokio, at_once};
use crate::sockets::echo;

const MESSAGE: [u8; 64] = [b'm'; 64];
const BUFFER: usize = 1024;

pub const ROWS: &[Row] = &[
    Row {
        name: "One loop, CPU for an echo",
        unit: "clients",
        sizes: [1, 100],
        sides: [
            |size, times| on_loopgroup(EventLoopGroup::builder().size(1), size, times),
            |size, times| on_tokio(&mut Builder::new_current_thread(), size, times),
        ],
    },
    Row {
        name: "One loop `with_tokio`, CPU for an echo",
        unit: "clients",
        sizes: [1, 100],
        sides: [
            |size, times| on_loopgroup(EventLoopGroup::builder().size(1).with_tokio(), size, times),
            |size, times| on_tokio(&mut Builder::new_current_thread(), size, times),
        ],
    },
    Row {
        name: "Two loops beside two workers, CPU for an echo",
        unit: "clients",
        sizes: [10, 200],
        sides: [
            |size, times| on_loopgroup(EventLoopGroup::builder().size(2), size, times),
            |size, times| on_tokio(Builder::new_multi_thread().worker_threads(2), size, times),
        ],
    },
    Row {
        name: "Two loops beside two workers, spawn and join",
        unit: "tasks",
        sizes: [10, 1000],
        sides: [
            |size, times| {
                let group = EventLoopGroup::new(2)?;
                let lap = on_both(size, times, || {
                    group.spawn(fan_out::<Loopgroup>(size, times))
                });
                loopgroup::block_on(group.shutdown_now());
                lap
            },
            |size, times| {
                let runtime = Builder::new_multi_thread().worker_threads(2).build()?;
                on_both(size, times, || runtime.spawn(fan_out::<Tokio>(size, times)))
            },
        ],
    },
];

fn on_loopgroup(group: GroupBuilder, clients: usize, times: usize) -> io::Result<Lap> {
    let group = group.build()?;
    let bootstrap = ServerBootstrap::new(&group, &group)
        .child_handler(async |channel: TcpChannel| echo(channel, BUFFER).await);
    let server = loopgroup::block_on(bootstrap.bind(ANY_PORT))?;
    let lap = load(server.local_addr(), clients, times);
    loopgroup::block_on(group.shutdown_now());
    lap
}

fn on_tokio(runtime: &mut Builder, clients: usize, times: usize) -> io::Result<Lap> {
    let runtime = runtime.enable_io().build()?;
    let listener = runtime.block_on(tokio::net::TcpListener::bind(ANY_PORT))?;
    let (addr, (stop, stopped)) = (listener.local_addr()?, oneshot::channel::<()>());
    runtime.spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            stream.set_nodelay(true)?;
            tokio::spawn(echo(stream.compat(), BUFFER));
        }
        io::Result::Ok(())
    });
    thread::scope(|scope| {
        scope.spawn(|| runtime.block_on(stopped));
        let _stops_when_dropped = stop;
        load(addr, clients, times)
    })
}

/// Keeps a message in flight on every connection: each reply is followed by the next message.
fn load(addr: SocketAddr, clients: usize, times: usize) -> io::Result<Lap> {
    let exchange = |mut client: &TcpStream| {
        let mut reply = [0; MESSAGE.len()];
        client.read_exact(&mut reply)?;
        assert_eq!(reply, MESSAGE);
        client.write_all(&MESSAGE)
    };
    let connect = |_| {
        let mut client = TcpStream::connect(addr)?;
        client.set_nodelay(true)?;
        client.write_all(&MESSAGE)?;
        exchange(&client).map(|()| client)
    };
    let clients = (0..clients).map(connect).collect::<io::Result<Vec<_>>>()?;
    let watch = Stopwatch::of_other_threads();
    (0..times).try_for_each(|_| clients.iter().try_for_each(exchange))?;
    Ok(watch.stop(times * clients.len()))
}

/// Starts two tasks, each of which spawns `size` others so many `times`.
fn on_both<F, E>(size: usize, times: usize, start: impl Fn() -> F) -> io::Result<Lap>
where
    F: Future<Output = Result<io::Result<()>, E>>,
    io::Error: From<E>,
{
    loopgroup::block_on(async {
        let watch = Stopwatch::start();
        for task in [start(), start()] {
            task.await??;
        }
        Ok(watch.stop(2 * size * times))
    })
}

async fn fan_out<R: Runtime>(size: usize, times: usize) -> io::Result<()> {
    for _ in 0..times {
        at_once::<R, _>(size, |_| async { Ok(()) }).await?;
    }
    Ok(())
}
