//! Peers, addresses and checks that several topics use.

use std::fmt::Debug;
use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;
use std::{env, fs, process};

use futures::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use loopgroup::net::mio::{self, Interest};
use loopgroup::net::socket2::{Domain, Socket, Type};
use loopgroup::net::{Channel, SourceChannel, TcpChannel, TcpListener};
use loopgroup::{EventLoop, EventLoopGroup, ServerBootstrap, task, time};

pub(crate) use crate::support::pattern;

pub(crate) const ANY_PORT: &str = "127.0.0.1:0";

pub(crate) fn group(name: &str, size: usize) -> EventLoopGroup {
    EventLoopGroup::builder()
        .name(name)
        .size(size)
        .shutdown_timeout(crate::support::NEVER)
        .build()
        .unwrap()
}

/// A bootstrap on groups of its own, which end with its last server.
pub(crate) fn bootstrap(workers: usize) -> ServerBootstrap {
    ServerBootstrap::new(&group("boss", 1), &group("worker", workers))
}

pub(crate) fn this_loop() -> EventLoop {
    EventLoop::current().unwrap()
}

/// Holds a loop inside one poll until the result is dropped.
pub(crate) async fn block(event_loop: &EventLoop) -> std::sync::mpsc::Sender<()> {
    let (enter, entered) = futures::channel::oneshot::channel();
    let (release, released) = std::sync::mpsc::channel();
    event_loop.submit(move || (enter.send(()), released.recv()));
    entered.await.unwrap();
    release
}

pub(crate) async fn echo<C: AsyncRead + AsyncWrite + Unpin>(mut channel: C) -> io::Result<()> {
    let mut buf = [0; 1024];
    loop {
        match channel.read(&mut buf).await? {
            0 => return Ok(()),
            len => channel.write_all(&buf[..len]).await?,
        }
    }
}

/// A handler that sends its loop's index, and then echoes.
pub(crate) async fn introduce<C: Channel + AsyncRead + AsyncWrite + Unpin>(
    mut channel: C,
) -> io::Result<()> {
    let index = channel.info().event_loop().index() as u16;
    channel.write_all(&index.to_be_bytes()).await?;
    echo(channel).await
}

/// Connects to [`introduce`], and learns which loop serves the connection.
pub(crate) async fn visit(addr: SocketAddr) -> (TcpChannel, usize) {
    let mut client = connect(addr).await;
    let index = introduction(&mut client).await;
    (client, index)
}

pub(crate) async fn introduction(client: &mut (impl AsyncRead + Unpin)) -> usize {
    let mut index = [0; 2];
    client.read_exact(&mut index).await.unwrap();
    u16::from_be_bytes(index).into()
}

pub(crate) async fn connect(addr: SocketAddr) -> TcpChannel {
    TcpChannel::connect(addr).await.unwrap()
}

pub(crate) async fn tcp_pair(addr: &str) -> (TcpChannel, TcpChannel) {
    let listener = TcpListener::bind(addr).await.unwrap();
    let client = connect(listener.local_addr().unwrap()).await;
    (client, listener.accept().await.unwrap().0)
}

pub(crate) async fn assert_echoes(channel: &mut (impl AsyncRead + AsyncWrite + Unpin)) {
    channel.write_all(b"ping").await.unwrap();
    assert_reads(channel, b"ping").await;
}

pub(crate) async fn assert_reads(channel: &mut (impl AsyncRead + Unpin), expected: &[u8]) {
    let mut read = vec![0; expected.len()];
    channel.read_exact(&mut read).await.unwrap();
    assert_eq!(read, expected);
}

pub(crate) async fn rest(mut channel: impl AsyncRead + Unpin) -> Vec<u8> {
    // Unoptimised, `read_to_end` takes minutes for a large transfer under a sanitizer.
    let (mut rest, mut buf) = (Vec::new(), vec![0; 64 << 10]);
    loop {
        match channel.read(&mut buf).await.unwrap() {
            0 => return rest,
            count => rest.extend_from_slice(&buf[..count]),
        }
    }
}

pub(crate) async fn assert_is_reset(mut channel: impl AsyncRead + Unpin) {
    assert_fails(
        channel.read(&mut [0]).await,
        ErrorKind::ConnectionReset,
        &[],
    );
}

/// A reset that comes right behind the handshake may fail the connect itself.
pub(crate) async fn assert_is_reset_on_arrival(addr: SocketAddr) {
    let visit = async { TcpChannel::connect(addr).await?.read(&mut [0]).await };
    assert_fails(visit.await, ErrorKind::ConnectionReset, &[]);
}

#[track_caller]
pub(crate) fn assert_fails<T: Debug>(result: io::Result<T>, kind: ErrorKind, words: &[&str]) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "no {word:?} in: {error}");
    }
}

/// Returns once the current loop has asked its selector again and delivered the events.
pub(crate) async fn next_turn() {
    let turns = || this_loop().metrics().turns;
    let start = turns();
    while turns() < start + 2 {
        task::yield_now().await;
    }
}

pub(crate) use crate::support::until;

/// Waits until a loop polls next to nothing during a pause, which one that spins never does.
pub(crate) async fn until_quiet(event_loop: &EventLoop) {
    let activity = || event_loop.metrics().turns + event_loop.metrics().polls;
    loop {
        let before = activity();
        time::sleep(Duration::from_millis(20)).await;
        if activity() - before <= 6 {
            return;
        }
    }
}

/// A port that refuses connections until the socket listens, and that nothing else can take while it lives.
pub(crate) fn bound_socket() -> (Socket, SocketAddr) {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket
        .bind(&ANY_PORT.parse::<SocketAddr>().unwrap().into())
        .unwrap();
    let addr = socket.local_addr().unwrap().as_socket().unwrap();
    (socket, addr)
}

/// A port that never answers, because its backlog is full.
pub(crate) async fn silent_port() -> (impl Sized, SocketAddr) {
    let (socket, addr) = bound_socket();
    socket.listen(0).unwrap();
    let listener = SourceChannel::new(
        mio::net::TcpListener::from_std(socket.into()),
        Interest::READABLE,
    )
    .unwrap();
    let filler = connect(addr).await;
    listener.readable().await.unwrap();
    ((listener, filler), addr)
}

/// Any port of a loopback address that only this process uses, for a test that frees a port and
/// counts on its staying free. Such a test is also `isolated`: a process that another test is
/// starting holds a copy of every socket for a moment.
pub(crate) fn private_addr() -> SocketAddr {
    (Ipv4Addr::from_bits(0x7f40_0000 | process::id()), 0).into()
}

/// A directory that is removed with this value.
pub(crate) struct Scratch(PathBuf);

impl Scratch {
    pub(crate) fn new() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        let name = format!(
            "loopgroup-{}-{}",
            process::id(),
            MADE.fetch_add(1, Ordering::Relaxed)
        );
        let path = env::temp_dir().join(name);
        let _ = fs::remove_dir_all(&path);
        fs::create_dir(&path).unwrap();
        Self(path)
    }

    pub(crate) fn file(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}
