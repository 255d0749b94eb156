//! Writing to a connection from another thread, beside a bounded channel and a task that writes in batches.

use std::{io, thread};

use bytes::Bytes;
use futures_util::{AsyncRead, AsyncReadExt};
use loopgroup::codec::BytesCodec;
use loopgroup::pipeline::{ChannelHandle, Pipeline, TryWriteError};
use tokio::io::{AsyncWriteExt, BufWriter};
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{mpsc, oneshot};
use tokio_util::compat::TokioAsyncReadCompatExt;

use crate::Row;
use crate::lap::{Lap, Stopwatch};
use crate::runtimes::{Loopgroup, Runtime, Tokio};

/// What a mailbox holds by default.
const LIMIT: usize = 4 << 20;
const BUFFER: usize = 64 * 1024;

/// A message, and who waits until it has been taken.
type Mail = (Bytes, Option<oneshot::Sender<()>>);

pub const ROWS: &[Row] = &[
    row(
        "Handle, `try_write` beside `try_send`",
        [
            |size, times| on_loopgroup(size, times, try_write),
            |size, times| on_tokio(size, times, try_send),
        ],
    ),
    row(
        "Handle, `write` beside `send` and a receipt",
        [
            |size, times| on_loopgroup(size, times, write),
            |size, times| {
                on_tokio(size, times, |sender, message, times| {
                    send(sender, message, times, true)
                })
            },
        ],
    ),
    row(
        "Handle, `write` beside `send` alone",
        [
            |size, times| on_loopgroup(size, times, write),
            |size, times| {
                on_tokio(size, times, |sender, message, times| {
                    send(sender, message, times, false)
                })
            },
        ],
    ),
];

const fn row(name: &'static str, sides: [crate::Side; 2]) -> Row {
    Row {
        name,
        unit: "B",
        sizes: [32, 2000],
        sides,
    }
}

fn try_write(handle: ChannelHandle<Bytes>, message: Bytes, times: usize) -> io::Result<()> {
    for _ in 0..times {
        while let Err(TryWriteError::Full(_)) = handle.try_write(message.clone()) {
            thread::yield_now();
        }
    }
    Ok(())
}

fn try_send(sender: mpsc::Sender<Mail>, message: Bytes, times: usize) -> io::Result<()> {
    for _ in 0..times {
        while let Err(TrySendError::Full(_)) = sender.try_send((message.clone(), None)) {
            thread::yield_now();
        }
    }
    Ok(())
}

fn write(handle: ChannelHandle<Bytes>, message: Bytes, times: usize) -> io::Result<()> {
    Loopgroup::run(async move {
        for _ in 0..times {
            handle.write(message.clone()).await?;
        }
        Ok(())
    })
}

fn send(
    sender: mpsc::Sender<Mail>,
    message: Bytes,
    times: usize,
    wants_receipts: bool,
) -> io::Result<()> {
    Tokio::run(async move {
        for _ in 0..times {
            let (receipt, taken) = wants_receipts.then(oneshot::channel).unzip();
            sender
                .send((message.clone(), receipt))
                .await
                .map_err(io::Error::other)?;
            if let Some(taken) = taken {
                taken.await.map_err(io::Error::other)?;
            }
        }
        Ok(())
    })
}

type Producer<H> = fn(H, message: Bytes, times: usize) -> io::Result<()>;

fn on_loopgroup(
    size: usize,
    times: usize,
    produce: Producer<ChannelHandle<Bytes>>,
) -> io::Result<Lap> {
    Loopgroup::run_local(async move {
        let (near, far) = Loopgroup::tcp_pair()?;
        let pipeline = Pipeline::new(near).codec(BytesCodec::new());
        let handle = pipeline.handle();
        loopgroup::task::spawn_local(pipeline.run(async |_, _| Ok(())));
        loopgroup::task::yield_now().await;
        receive(far, size, times, handle, produce).await
    })
}

fn on_tokio(size: usize, times: usize, produce: Producer<mpsc::Sender<Mail>>) -> io::Result<Lap> {
    Tokio::run(async move {
        let (near, far) = Tokio::native_tcp_pair()?;
        let (sender, mut receiver) = mpsc::channel::<Mail>(LIMIT / (size + size_of::<Mail>()));
        tokio::spawn(async move {
            let (mut output, mut batch) = (BufWriter::with_capacity(BUFFER, near), Vec::new());
            while receiver.recv_many(&mut batch, 1024).await > 0 {
                for (message, receipt) in batch.drain(..) {
                    output.write_all(&message).await?;
                    receipt.map(|it| it.send(()));
                }
                output.flush().await?;
            }
            io::Result::Ok(())
        });
        receive(far.compat(), size, times, sender, produce).await
    })
}

/// Starts the producer's thread, and reads all that it sends.
async fn receive<H: Send + 'static>(
    mut far: impl AsyncRead + Unpin,
    size: usize,
    times: usize,
    handle: H,
    produce: Producer<H>,
) -> io::Result<Lap> {
    // Its clones count no references, for which the two threads would contend.
    static FILLER: [u8; BUFFER] = [b'm'; BUFFER];
    let (mut buf, mut left, watch) = (vec![0; BUFFER], size * times, Stopwatch::start());
    let producer =
        thread::spawn(move || produce(handle, Bytes::from_static(&FILLER[..size]), times));
    while left > 0 {
        let count = far.read(&mut buf).await?;
        assert!(count > 0 && buf[count - 1] == b'm');
        left -= count;
    }
    let lap = watch.stop(times);
    producer
        .join()
        .expect("the producer does not panic")
        .map(|()| lap)
}
