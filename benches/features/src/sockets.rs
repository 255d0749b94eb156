//! `Framed`, Unix sockets, rate limits, connects and lookups. Both ends of a connection are on one thread.

use std::fmt::Debug;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;
use std::{env, fs, io, process};

use bytes::Bytes;
use futures_util::{AsyncReadExt, AsyncWriteExt, Sink, SinkExt, Stream, StreamExt};
use leaky_bucket::RateLimiter;
use loopgroup::codec::{LengthFieldCodec, LinesCodec};
use loopgroup::net::socket2::{SockRef, TcpKeepalive};
use loopgroup::net::{RateLimit, TcpChannel, Throttled, UnixChannel};
use loopgroup::pipeline::Framed;
use tokio_util::codec as theirs;

use crate::Row;
use crate::lap::{Lap, Stopwatch};
use crate::runtimes::{ANY_PORT, Duplex, Loopgroup, Runtime, Tokio, at_once};

const MAX: usize = 1 << 20;
/// A rate in bytes a second that is never reached, so that only the bookkeeping is timed.
const HIGH_RATE: usize = 1 << 40;

pub const ROWS: &[Row] = &[
    Row {
        name: "`Framed`, echo of short lines",
        unit: "at once",
        sizes: [1, 100],
        sides: [
            |size, times| {
                Loopgroup::run(async move {
                    let (near, far) = Loopgroup::tcp_pair()?;
                    let ends = [near, far].map(|end| Framed::new(end, LinesCodec::new(MAX)));
                    echo_frames(ends, "m".repeat(32), size, times).await
                })
            },
            |size, times| {
                Tokio::run(async move {
                    let (near, far) = Tokio::native_tcp_pair()?;
                    let ends =
                        [near, far].map(|end| theirs::Framed::new(end, theirs::LinesCodec::new()));
                    echo_frames(ends, "m".repeat(32), size, times).await
                })
            },
        ],
    },
    Row {
        name: "`Framed`, echo of a frame with a length",
        unit: "B",
        sizes: [1000, 50_000],
        sides: [
            |size, times| {
                Loopgroup::run(async move {
                    let (near, far) = Loopgroup::tcp_pair()?;
                    let ends = [near, far].map(|end| Framed::new(end, LengthFieldCodec::new(MAX)));
                    echo_frames(ends, Bytes::from(vec![b'm'; size]), 1, times).await
                })
            },
            |size, times| {
                Tokio::run(async move {
                    let (near, far) = Tokio::native_tcp_pair()?;
                    let ends = [near, far]
                        .map(|end| theirs::Framed::new(end, theirs::LengthDelimitedCodec::new()));
                    echo_frames(ends, Bytes::from(vec![b'm'; size]), 1, times).await
                })
            },
        ],
    },
    Row {
        name: "Unix socket, echo",
        unit: "B",
        sizes: [64, 50_000],
        sides: [unix_echo::<Loopgroup>, unix_echo::<Tokio>],
    },
    Row {
        name: "Rate limit on writes, beside leaky-bucket",
        unit: "B",
        sizes: [64, 50_000],
        sides: [
            |size, times| throttled(size, times, Throttled::write_limit),
            leaky_bucket,
        ],
    },
    Row {
        name: "Rate limit on reads, beside leaky-bucket",
        unit: "B",
        sizes: [64, 50_000],
        sides: [
            |size, times| throttled(size, times, Throttled::read_limit),
            leaky_bucket,
        ],
    },
    Row {
        name: "TCP connect and close",
        unit: "at once",
        sizes: [1, 50],
        sides: [
            |size, times| tcp_connects::<Loopgroup, _, _>(size, times, TcpChannel::connect),
            |size, times| {
                tcp_connects::<Tokio, _, _>(size, times, |addr| connect_on_tokio(addr, false))
            },
        ],
    },
    Row {
        name: "TCP connect and close, with keep-alive on tokio too",
        unit: "at once",
        sizes: [1, 50],
        sides: [
            |size, times| tcp_connects::<Loopgroup, _, _>(size, times, TcpChannel::connect),
            |size, times| {
                tcp_connects::<Tokio, _, _>(size, times, |addr| connect_on_tokio(addr, true))
            },
        ],
    },
    Row {
        name: "Unix connect and close",
        unit: "at once",
        sizes: [1, 50],
        sides: [
            |size, times| unix_connects::<Loopgroup, _, _>(size, times, UnixChannel::connect),
            |size, times| {
                unix_connects::<Tokio, _, _>(size, times, tokio::net::UnixStream::connect)
            },
        ],
    },
    Row {
        name: "Lookup of `localhost`",
        unit: "at once",
        sizes: [1, 50],
        sides: [lookups::<Loopgroup>, lookups::<Tokio>],
    },
];

/// Sends `burst` frames from each end in turn. Each burst fits in the socket's buffer.
async fn echo_frames<F, M, T, E>(
    mut ends: [F; 2],
    message: M,
    burst: usize,
    times: usize,
) -> io::Result<Lap>
where
    F: Stream<Item = Result<T, E>> + Sink<M, Error = E> + Unpin,
    M: AsRef<[u8]> + Clone,
    T: AsRef<[u8]>,
    E: Debug,
{
    let watch = Stopwatch::start();
    for _ in 0..2 * times {
        let [sender, receiver] = &mut ends;
        for _ in 0..burst {
            sender
                .feed(message.clone())
                .await
                .expect("a frame is taken");
        }
        sender.flush().await.expect("the frames are sent");
        for _ in 0..burst {
            let frame = receiver
                .next()
                .await
                .expect("a frame comes")
                .expect("it is whole");
            assert_eq!(frame.as_ref().len(), message.as_ref().len());
        }
        ends.swap(0, 1);
    }
    Ok(watch.stop(times * burst))
}

/// Sends back what arrives, until the peer closes.
pub async fn echo(mut stream: impl Duplex, room: usize) -> io::Result<()> {
    let mut buf = vec![0; room];
    while let len @ 1.. = stream.read(&mut buf).await? {
        stream.write_all(&buf[..len]).await?;
    }
    Ok(())
}

/// Times round trips to an echo, each of which first pays the `limiter`.
async fn round_trips<R: Runtime>(
    (mut near, far): (impl Duplex, impl Duplex),
    size: usize,
    times: usize,
    limiter: Option<RateLimiter>,
) -> io::Result<Lap> {
    let server = R::spawn(echo(far, 2 * size));
    let (message, mut reply, watch) = (vec![b'm'; size], vec![0; 2 * size], Stopwatch::start());
    for _ in 0..times {
        if let Some(limiter) = &limiter {
            limiter.acquire(size).await;
        }
        near.write_all(&message).await?;
        let mut received = 0;
        while received < size {
            let count = near.read(&mut reply[received..]).await?;
            assert!(count > 0);
            received += count;
        }
    }
    let lap = watch.stop(times);
    assert_eq!(reply[..size], message);
    drop(near);
    server.await.map(|()| lap)
}

fn unix_pair<R: Runtime>() -> io::Result<(R::Unix, R::Unix)> {
    let (near, far) = UnixStream::pair()?;
    Ok((R::unix(near)?, R::unix(far)?))
}

fn unix_echo<R: Runtime>(size: usize, times: usize) -> io::Result<Lap> {
    R::run(async move { round_trips::<R>(unix_pair::<R>()?, size, times, None).await })
}

type Limited = Throttled<TcpChannel>;

fn throttled(
    size: usize,
    times: usize,
    limit: fn(Limited, RateLimit) -> Limited,
) -> io::Result<Lap> {
    Loopgroup::run(async move {
        let (near, far) = Loopgroup::tcp_pair()?;
        let near = limit(Throttled::new(near), RateLimit::new(HIGH_RATE as u64));
        round_trips::<Loopgroup>((near, far), size, times, None).await
    })
}

fn leaky_bucket(size: usize, times: usize) -> io::Result<Lap> {
    let limiter = RateLimiter::builder()
        .max(HIGH_RATE)
        .initial(HIGH_RATE)
        .build();
    Tokio::run(
        async move { round_trips::<Tokio>(Tokio::tcp_pair()?, size, times, Some(limiter)).await },
    )
}

/// With `keeps_alive`, it sets all the options that loopgroup does by default.
async fn connect_on_tokio(
    addr: SocketAddr,
    keeps_alive: bool,
) -> io::Result<tokio::net::TcpStream> {
    let stream = tokio::net::TcpStream::connect(addr).await?;
    stream.set_nodelay(true)?;
    if keeps_alive {
        let probes = TcpKeepalive::new()
            .with_time(Duration::from_secs(30))
            .with_retries(9);
        SockRef::from(&stream).set_tcp_keepalive(&probes.with_interval(Duration::from_secs(10)))?;
    }
    Ok(stream)
}

fn tcp_connects<R: Runtime, C: 'static, F>(
    size: usize,
    times: usize,
    connect: fn(SocketAddr) -> F,
) -> io::Result<Lap>
where
    F: Future<Output = io::Result<C>> + Send + 'static,
{
    let listener = TcpListener::bind(ANY_PORT)?;
    let addr = listener.local_addr()?;
    // A reset leaves no port in TIME_WAIT.
    SockRef::from(&listener).set_linger(Some(Duration::ZERO))?;
    connects::<R, _, _>(
        size,
        times,
        move || connect(addr),
        move || listener.accept().map(drop),
    )
}

fn unix_connects<R: Runtime, C: 'static, F>(
    size: usize,
    times: usize,
    connect: fn(PathBuf) -> F,
) -> io::Result<Lap>
where
    F: Future<Output = io::Result<C>> + Send + 'static,
{
    let path = env::temp_dir().join(format!("features-bench-{}", process::id()));
    let (listener, target) = (UnixListener::bind(&path)?, path.clone());
    let lap = connects::<R, _, _>(
        size,
        times,
        move || connect(target.clone()),
        move || listener.accept().map(drop),
    );
    fs::remove_file(path).and(lap)
}

/// The listener is the system's own on both sides, and its accept proves that a connection was made.
fn connects<R: Runtime, C, F>(
    size: usize,
    times: usize,
    connect: impl Fn() -> F + Send + Sync + 'static,
    accept: impl Fn() -> io::Result<()> + Send + Sync + 'static,
) -> io::Result<Lap>
where
    F: Future<Output = io::Result<C>> + Send + 'static,
{
    let ends = Arc::new((connect, accept));
    R::run(async move {
        let watch = Stopwatch::start();
        let client = |_| {
            let ends = ends.clone();
            async move {
                for _ in 0..times {
                    drop(ends.0().await?);
                    ends.1()?;
                }
                Ok(())
            }
        };
        at_once::<R, _>(size, client).await?;
        Ok(watch.stop(size * times))
    })
}

fn lookups<R: Runtime>(size: usize, times: usize) -> io::Result<Lap> {
    R::run(async move {
        let watch = Stopwatch::start();
        let client = |_| async move {
            for _ in 0..times {
                assert!(R::resolve("localhost:80").await?[0].ip().is_loopback());
            }
            Ok(())
        };
        at_once::<R, _>(size, client).await?;
        Ok(watch.stop(size * times))
    })
}
