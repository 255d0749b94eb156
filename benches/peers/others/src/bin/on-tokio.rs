//! tokio. The variant `mt` takes the multi-thread scheduler. Given lines, `send` flushes after
//! each one, `small` does so with buffers of 512 B, and `raw` echoes the bytes without looking for any.

use std::{future, io, thread};

use bytes::Bytes;
use contestant::{Job, Order, server, workload};
use futures::{FutureExt, SinkExt, StreamExt};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Builder;
use tokio::sync::broadcast;
use tokio_util::codec::{Framed, FramedRead, FramedWrite, LinesCodec, LinesCodecError};

fn main() {
    contestant::run(|order| {
        let runtime = match order.variant.as_str() {
            "mt" => Builder::new_multi_thread()
                .worker_threads(order.loops)
                .enable_all()
                .build()?,
            _ => Builder::new_current_thread().enable_all().build()?,
        };
        if order.job == Job::RemoteSpawn {
            let handle = runtime.handle().clone();
            thread::spawn(move || runtime.block_on(future::pending::<()>()));
            return workload::spawn_remotely(&order, |task| drop(handle.spawn(task)));
        }
        // Inside a task, spawns and wakes take the scheduler's local path.
        runtime.block_on(runtime.spawn(work(order)))?
    })
}

async fn work(order: Order) -> io::Result<()> {
    let size = order.size;
    let spawn = |task| tokio::spawn(task).map(Result::unwrap);
    match order.job {
        Job::Echo => serve(|stream| echo(stream, size, |_| ())).await,
        Job::Compute => serve(|stream| echo(stream, size, server::compute)).await,
        Job::Lines if order.variant == "raw" => serve(|stream| echo(stream, size, |_| ())).await,
        Job::Lines if order.variant == "send" => {
            serve(|stream| send_each_line(stream, 8 * 1024)).await
        }
        Job::Lines if order.variant == "small" => serve(|stream| send_each_line(stream, 512)).await,
        Job::Lines => serve(forward_lines).await,
        Job::Broadcast => {
            let room = broadcast::Sender::new(1024);
            serve(|stream| chat(stream, room.clone())).await
        }
        Job::Http => serve(|stream| server::hello(TokioIo::new(stream))).await,
        Job::Spawn => workload::spawn_and_join(&order, spawn).await,
        Job::Wake => workload::wake_and_poll(&order, spawn).await,
        Job::Timers => workload::arm_and_cancel(&order, tokio::time::sleep).await,
        Job::OldTimers => workload::replace_oldest(&order, tokio::time::sleep).await,
        Job::Lateness => workload::lateness(&order, tokio::time::sleep).await,
        Job::WebSocket | Job::Room | Job::Datagrams | Job::Quic => order.unsupported(),
        Job::RemoteSpawn => unreachable!("this job runs outside the runtime"),
    }
}

async fn serve<F>(handler: impl Fn(TcpStream) -> F) -> io::Result<()>
where
    F: Future<Output: Send> + Send + 'static,
{
    let listener = server::listen()?;
    listener.set_nonblocking(true)?;
    let listener = TcpListener::from_std(listener)?;
    server::announce(listener.local_addr()?);
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        tokio::spawn(handler(stream));
    }
}

async fn echo(mut stream: TcpStream, size: usize, work: impl Fn(&[u8])) -> io::Result<()> {
    let mut buffer = vec![0; size];
    loop {
        let read = stream.read(&mut buffer).await?;
        if read == 0 {
            return Ok(());
        }
        work(&buffer[..read]);
        stream.write_all(&buffer[..read]).await?;
    }
}

fn codec() -> LinesCodec {
    LinesCodec::new_with_max_length(server::MAX_LINE)
}

/// `Framed::new` has a `capacity` of 8 KiB for each of its two buffers.
async fn send_each_line(stream: TcpStream, capacity: usize) -> Result<(), LinesCodecError> {
    let mut lines = Framed::with_capacity(stream, codec(), capacity);
    while let Some(line) = lines.next().await {
        lines.send(line?).await?;
    }
    Ok(())
}

/// `forward` flushes only when the input would wait.
async fn forward_lines(mut stream: TcpStream) -> Result<(), LinesCodecError> {
    let (reader, writer) = stream.split();
    let sink = FramedWrite::new(writer, codec());
    FramedRead::new(reader, codec()).forward(sink).await
}

async fn chat(mut stream: TcpStream, room: broadcast::Sender<Bytes>) -> io::Result<()> {
    let (reader, mut writer) = stream.split();
    let mut lines = FramedRead::new(reader, codec()).map(|line| match line {
        Ok(line) => Ok(Bytes::from(line + "\n")),
        Err(error) => Err(io::Error::other(error)),
    });
    let Some(first) = lines.next().await else {
        return Ok(());
    };
    let mut inbox = room.subscribe();
    writer.write_all(&first?).await?;
    loop {
        tokio::select! {
            biased;
            line = inbox.recv() => writer.write_all(&line.map_err(io::Error::other)?).await?,
            line = lines.next() => {
                let Some(line) = line else { return Ok(()) };
                room.send(line?).map_err(io::Error::other)?;
            }
        }
    }
}
