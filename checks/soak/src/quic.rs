//! The soak of a QUIC server. Its clients echo streams through a path that loses packets and changes their
//! port, and then close or vanish. QUIC needs no descriptors, so both sides are in this process.

use std::cell::Cell;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::{try_join, try_join_all};
use loopgroup::interop::quinn011::{self, QuicChannel, QuicSettings};
use loopgroup::net::{CloseReason, UdpChannel};
use loopgroup::task::{JoinSet, spawn_local};
use loopgroup::time::{sleep, timeout};
use loopgroup::{EventLoopGroup, Server, ServerBootstrap};
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    ClientConfig, Connection, EndpointConfig, RecvStream, SendStream, ServerConfig, TransportConfig,
};

use crate::protocol::byte_at;
use crate::{PATIENCE, ensure, heap, https};

const LOOPBACK: &str = "127.0.0.1:0";
const LOSS: f64 = 0.03;
/// So many connections share a client's socket and its path.
const PER_PATH: u32 = 50;
const LONGEST_MESSAGE: u64 = 20_000;
/// A vanished client is given up after this. The others keep their connections alive.
const IDLE_TIMEOUT: Duration = Duration::from_secs(15);
/// Tables keep the capacity of their peak, which differs a little from one wave to the next.
const SPARE_BLOCKS: u64 = 256;
const SPARE_BYTES: u64 = 4 << 20;

#[derive(Default)]
struct Tally {
    opened: Cell<u64>,
    vanished: Cell<u64>,
    bytes_checked: Cell<u64>,
    packets_lost: Cell<u64>,
    moves: Cell<u64>,
}

fn add(count: &Cell<u64>, more: u64) {
    count.update(|count| count + more);
}

pub async fn soak(length: Duration, connections: u32) -> io::Result<()> {
    let (acceptor, certificate) = https::acceptor().map_err(io::Error::other)?;
    let mut transport = TransportConfig::default();
    transport
        .max_idle_timeout(IDLE_TIMEOUT.try_into().ok())
        .keep_alive_interval(Some(IDLE_TIMEOUT / 5));
    let transport = Arc::new(transport);
    let crypto = QuicServerConfig::try_from(acceptor.config().clone()).map_err(io::Error::other)?;
    let mut config = ServerConfig::with_crypto(Arc::new(crypto));
    config
        .transport_config(transport.clone())
        .retry_token_lifetime(PATIENCE);
    let mut tls = (**https::connector(&certificate)?.config()).clone();
    tls.resumption = rustls::client::Resumption::disabled();
    let mut client = ClientConfig::new(Arc::new(
        QuicClientConfig::try_from(tls).map_err(io::Error::other)?,
    ));
    client.transport_config(transport);

    let workers = EventLoopGroup::new(2)?;
    let settings = QuicSettings::new(EndpointConfig::default(), config).handshake_timeout(PATIENCE);
    let bootstrap = ServerBootstrap::new(&workers, &workers);
    let bootstrap = bootstrap
        .child_handler(async |connection: QuicChannel| connection.serve_streams(echo).await);
    let server = bootstrap.bind(LOOPBACK, settings).await?;

    let (tally, mut readings) = (Rc::<Tally>::default(), Vec::new());
    for length in [Duration::ZERO, length] {
        let (mut paths, end) = (JoinSet::new(), Instant::now() + length);
        for _ in 0..connections.div_ceil(PER_PATH) {
            paths.spawn_local(use_path(
                server.local_addr(),
                client.clone(),
                end,
                tally.clone(),
            ));
            // One thread runs all clients and paths. Faster arrivals would fill it on a slow machine, and its
            // delays would pass for round trips so long that a few losses outlast the idle timeout.
            sleep(Duration::from_millis(100)).await;
        }
        let mut peak = 0;
        while !paths.is_empty() {
            peak = peak.max(server.metrics().open);
            if let Ok(Some(ended)) = timeout(Duration::from_millis(100), paths.join_next()).await {
                ended??;
            }
        }
        let reading = at_rest(&server, &workers).await?;
        println!(
            "{peak} were open at once, and {} blocks of {} bytes are left",
            reading.0, reading.1
        );
        ensure(
            peak >= u64::from(connections) / 2,
            "too few were open at once",
        )?;
        readings.push(reading);
    }

    let metrics = server.metrics();
    for (name, count) in [
        ("connections", tally.opened.get()),
        ("vanished", tally.vanished.get()),
        ("bytes checked", tally.bytes_checked.get()),
        ("packets lost", tally.packets_lost.get()),
        ("changes of port", tally.moves.get()),
    ] {
        println!("{name:<32}{count:>12}");
        ensure(count > 0, format_args!("the count of {name} is 0"))?;
    }
    // A close may be lost, and then its connection times out too, or the client's endpoint resets it.
    let (closed, timed_out) = (
        metrics.closes(CloseReason::PeerClosed) + metrics.closes(CloseReason::PeerReset),
        metrics.closes(CloseReason::Idle),
    );
    ensure(
        timed_out >= tally.vanished.get() && closed + timed_out == tally.opened.get(),
        format_args!("the server counts otherwise: {metrics:?}"),
    )?;
    let [warm, end] = [readings[0], readings[1]];
    ensure(
        end.0 <= warm.0 + SPARE_BLOCKS && end.1 <= warm.1 + SPARE_BYTES,
        "memory is not back at its level",
    )?;
    let report = workers.shutdown_gracefully().await;
    ensure(report.is_clean(), report)
}

async fn echo(send: &mut SendStream, receive: &mut RecvStream) -> io::Result<()> {
    while let Some(chunk) = receive.read_chunk(usize::MAX, true).await? {
        send.write_chunk(chunk.bytes).await?;
    }
    Ok(())
}

/// Waits until each worker has only its endpoint's two tasks, and the clients' loop none. Gives the heap's blocks and bytes.
async fn at_rest(server: &Server, workers: &EventLoopGroup) -> io::Result<(u64, u64)> {
    let here = loopgroup::EventLoop::current().expect("this runs on a loop");
    let state = || {
        (
            server.metrics().open,
            workers.metrics().tasks_live,
            workers.metrics().timers,
            here.metrics().channels,
        )
    };
    let began = Instant::now();
    while state() != (0, 4, 0, 0) {
        ensure(
            began.elapsed() < PATIENCE,
            format_args!("it does not come to rest: {:?}", state()),
        )?;
        sleep(Duration::from_millis(50)).await;
    }
    Ok((heap::live_blocks(), heap::live_bytes()))
}

/// Until `end`, opens a path's connections, uses them, and has them all close or all vanish in mid-stream.
async fn use_path(
    server: SocketAddr,
    config: ClientConfig,
    end: Instant,
    tally: Rc<Tally>,
) -> io::Result<()> {
    loop {
        let endpoint = quinn011::endpoint(
            UdpChannel::bind(LOOPBACK).await?,
            EndpointConfig::default(),
            None,
        )?;
        let (entrance, may_move) = (UdpChannel::bind(LOOPBACK).await?, Rc::new(Cell::new(false)));
        let addr = entrance.local_addr()?;
        let path = spawn_local(lossy_path(
            entrance,
            server,
            may_move.clone(),
            tally.clone(),
        ));
        let connect = async |_| {
            // All at once, they would overflow the path's socket, and lose far more than `LOSS`.
            sleep(Duration::from_millis(fastrand::u64(..3000))).await;
            let connection = endpoint
                .connect_with(config.clone(), addr, "localhost")
                .map_err(io::Error::other)?
                .await?;
            add(&tally.opened, 1);
            exchange(&connection, &tally).await.map(|()| connection)
        };
        let connections = try_join_all((0..PER_PATH).map(connect)).await?;
        may_move.set(true);
        let converse = async |connection| {
            for _ in 0..3 {
                sleep(Duration::from_millis(fastrand::u64(..3000))).await;
                exchange(connection, &tally).await?;
            }
            io::Result::Ok(())
        };
        try_join_all(connections.iter().map(converse)).await?;

        if fastrand::u8(..4) == 0 {
            let begin = async |connection: &Connection| {
                let (mut send, mut receive) = connection.open_bi().await?;
                send.write_all(b"half").await?;
                receive
                    .read_exact(&mut [0; 4])
                    .await
                    .map_err(io::Error::other)?;
                io::Result::Ok((send, receive))
            };
            let _unfinished = try_join_all(connections.iter().map(begin)).await?;
            path.abort();
            let _ = path.await;
            add(&tally.vanished, PER_PATH.into());
            endpoint.close(0u8.into(), b"");
        } else {
            endpoint.close(0u8.into(), b"");
            endpoint.wait_idle().await;
            path.abort();
        }
        if Instant::now() >= end {
            return Ok(());
        }
    }
}

async fn exchange(connection: &Connection, tally: &Tally) -> io::Result<()> {
    let id = fastrand::u64(..);
    let message = Vec::from_iter((0..fastrand::u64(..LONGEST_MESSAGE)).map(|at| byte_at(id, at)));
    let (mut send, mut receive) = connection.open_bi().await?;
    let write = async {
        send.write_all(&message).await?;
        io::Result::Ok(send.finish()?)
    };
    let read = async {
        receive
            .read_to_end(usize::MAX)
            .await
            .map_err(io::Error::other)
    };
    let ((), echoed) = (timeout(PATIENCE, try_join(write, read)).await?).map_err(|error| {
        let (reason, stats) = (connection.close_reason(), connection.stats());
        io::Error::other(format!("{error}: {reason:?}, {stats:?}"))
    })?;
    add(&tally.bytes_checked, message.len() as u64);
    ensure(echoed == message, "an echo is wrong")
}

/// Relays between one client and the server. Once it `may_move`, it now and then goes on from a new port, as a NAT does.
async fn lossy_path(
    entrance: UdpChannel,
    server: SocketAddr,
    may_move: Rc<Cell<bool>>,
    tally: Rc<Tally>,
) -> io::Result<()> {
    let (entrance, mut buf) = (Rc::new(entrance), vec![0; 2048]);
    let (mut exit, mut returns) = (None, JoinSet::new());
    // A loss in the handshake makes the first round trip seem seconds long, and two more then outlast the
    // idle timeout. Among so many connections that would happen, so only packets with a short header are lost.
    let survives = |packet: &[u8], tally: &Tally| {
        let is_lost = packet[0] & 0x80 == 0 && fastrand::f64() < LOSS;
        add(&tally.packets_lost, is_lost.into());
        !is_lost
    };
    loop {
        let (len, client) = entrance.recv_from(&mut buf).await?;
        if may_move.get() && fastrand::u32(..1000) == 0 {
            may_move.set(false);
            exit = None;
            add(&tally.moves, 1);
        }
        if exit.is_none() {
            let exit = exit
                .insert(Rc::new(UdpChannel::bind(LOOPBACK).await?))
                .clone();
            let (entrance, tally) = (entrance.clone(), tally.clone());
            returns.spawn_local(async move {
                let mut buf = vec![0; 2048];
                while let Ok(len) = exit.recv(&mut buf).await {
                    if survives(&buf, &tally) {
                        let _ = entrance.send_to(&buf[..len], client).await;
                    }
                }
            });
        }
        if let Some(exit) = exit.as_ref().filter(|_| survives(&buf, &tally)) {
            exit.send_to(&buf[..len], server).await?;
        }
    }
}
