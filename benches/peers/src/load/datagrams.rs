//! Load over UDP: plain datagrams, and QUIC.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use contestant::server::{ADDRESS, LARGE_BODY};
use quinn::crypto::rustls::QuicClientConfig;
use quinn::{ClientConfig, Connection, Endpoint};
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

use super::{PATIENCE, client_config};

const MESSAGE: [u8; 64] = [b'x'; 64];

/// Until `end`, has each of the `clients` send `window` datagrams, and then reads all the echoes. Gives their number.
pub fn datagrams(
    server: SocketAddr,
    clients: usize,
    window: usize,
    end: Instant,
) -> io::Result<u64> {
    let connect = |_| {
        let socket = UdpSocket::bind(ADDRESS)?;
        socket.set_read_timeout(Some(PATIENCE))?;
        socket.connect(server).map(|()| socket)
    };
    let sockets = (0..clients).map(connect).collect::<io::Result<Vec<_>>>()?;
    let each = || {
        sockets
            .iter()
            .flat_map(|socket| std::iter::repeat_n(socket, window))
    };
    let (mut echoed, mut buf) = (0, [0; 2048]);
    while echoed == 0 || Instant::now() < end {
        each().try_for_each(|socket| socket.send(&MESSAGE).map(drop))?;
        for socket in each() {
            let len = socket.recv(&mut buf)?;
            check(buf[..len] == MESSAGE)?;
            echoed += 1;
        }
    }
    Ok(echoed)
}

fn check(is_right: bool) -> io::Result<()> {
    is_right
        .then_some(())
        .ok_or_else(|| io::Error::other("a reply is wrong"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum QuicWork {
    /// Four connections download 1 MiB at a time.
    Download,
    /// Sixteen connections keep 16 streams of 64 B each in flight.
    Streams,
    /// Sixteen clients connect, use one stream and close.
    Handshakes,
}

/// quinn on tokio, for every contestant. Each client has a socket of its own.
pub struct QuicClients {
    clients: Vec<(Endpoint, Connection)>,
    runtime: Runtime,
}

impl QuicClients {
    pub fn open(server: SocketAddr, work: QuicWork) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let crypto =
            Arc::new(QuicClientConfig::try_from(client_config()).map_err(io::Error::other)?);
        let open = async || {
            let socket = UdpSocket::bind(ADDRESS)?;
            socket2::SockRef::from(&socket).set_recv_buffer_size(2 << 20)?;
            let mut endpoint = Endpoint::new(
                Default::default(),
                None,
                socket,
                Arc::new(quinn::TokioRuntime),
            )?;
            endpoint.set_default_client_config(ClientConfig::new(crypto.clone()));
            connect(&endpoint, server)
                .await
                .map(|connection| (endpoint, connection))
        };
        let count = if work == QuicWork::Download { 4 } else { 16 };
        let clients = (0..count)
            .map(|_| runtime.block_on(open()))
            .collect::<io::Result<_>>()?;
        Ok(Self { clients, runtime })
    }

    /// Makes requests until `end`, and gives their number.
    pub fn drive(&self, work: QuicWork, end: Instant) -> io::Result<u64> {
        self.runtime.block_on(async {
            let (mut tasks, at_once) = (
                JoinSet::new(),
                if work == QuicWork::Streams { 16 } else { 1 },
            );
            for client in self
                .clients
                .iter()
                .flat_map(|client| std::iter::repeat_n(client, at_once))
            {
                tasks.spawn(repeat(client.clone(), work, end));
            }
            let answered = tokio::time::timeout(PATIENCE, tasks.join_all()).await?;
            // A client delays its last acknowledgement by up to 25 ms, and must not be stopped with that unsent.
            tokio::time::sleep(Duration::from_millis(35)).await;
            answered.into_iter().sum()
        })
    }
}

async fn connect(endpoint: &Endpoint, server: SocketAddr) -> io::Result<Connection> {
    Ok(endpoint
        .connect(server, "localhost")
        .map_err(io::Error::other)?
        .await?)
}

async fn repeat(
    (endpoint, kept): (Endpoint, Connection),
    work: QuicWork,
    end: Instant,
) -> io::Result<u64> {
    let mut answered = 0;
    while answered == 0 || Instant::now() < end {
        let connection = match work {
            QuicWork::Handshakes => connect(&endpoint, kept.remote_address()).await?,
            _ => kept.clone(),
        };
        let (mut send, mut receive) = connection.open_bi().await?;
        if work != QuicWork::Download {
            send.write_all(&MESSAGE).await?;
        }
        send.finish()?;
        let reply = receive
            .read_to_end(LARGE_BODY)
            .await
            .map_err(io::Error::other)?;
        check(match work {
            QuicWork::Download => {
                reply.len() == LARGE_BODY && reply.iter().fold(0, |all, byte| all | byte) == 0
            }
            _ => reply == MESSAGE,
        })?;
        answered += 1;
    }
    Ok(answered)
}
