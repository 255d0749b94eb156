//! A pool of 16 connections, beside deadpool with no timeouts and the cheapest check for a close.

use std::io;

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use futures_util::future::try_join_all;
use futures_util::{AsyncReadExt, AsyncWriteExt};
use loopgroup::net::TcpChannel;
use loopgroup::task::spawn_local;
use loopgroup::{Lease, Pool};

use crate::Row;
use crate::lap::{Lap, Stopwatch};
use crate::runtimes::{Duplex, Loopgroup, Runtime, Tokio, at_once};
use crate::sockets::echo;

const CONNECTIONS: usize = 16;

pub const ROWS: &[Row] = &[
    Row {
        name: "Pool, a lease for one request",
        unit: "callers",
        sizes: [1, 200],
        sides: [on_loopgroup::<true>, on_tokio::<true>],
    },
    Row {
        name: "Pool, a lease that is not used",
        unit: "callers",
        sizes: [1, 200],
        sides: [on_loopgroup::<false>, on_tokio::<false>],
    },
];

fn on_loopgroup<const IS_USED: bool>(size: usize, times: usize) -> io::Result<Lap> {
    Loopgroup::run_local(async move {
        let pool = Pool::builder(async |()| connect::<Loopgroup>());
        let pool = pool.max_connections(CONNECTIONS).build();
        let leases = try_join_all((0..CONNECTIONS).map(|_| pool.acquire(()))).await?;
        leases.into_iter().for_each(Lease::release);
        let watch = Stopwatch::start();
        let caller = |pool: Pool<(), TcpChannel>| async move {
            for _ in 0..times {
                let mut lease = pool.acquire(()).await?;
                if IS_USED {
                    request(&mut *lease).await?;
                }
                lease.release();
            }
            io::Result::Ok(())
        };
        for caller in Vec::from_iter((0..size).map(|_| spawn_local(caller(pool.clone())))) {
            caller.await??;
        }
        assert_eq!(pool.metrics().connected, CONNECTIONS as u64);
        Ok(watch.stop(size * times))
    })
}

fn on_tokio<const IS_USED: bool>(size: usize, times: usize) -> io::Result<Lap> {
    Tokio::run(async move {
        let pool = managed::Pool::<Connector>::builder(Connector).max_size(CONNECTIONS);
        let pool = pool.build().map_err(io::Error::other)?;
        drop(
            try_join_all((0..CONNECTIONS).map(|_| pool.get()))
                .await
                .map_err(io::Error::other)?,
        );
        let watch = Stopwatch::start();
        let caller = |_| {
            let pool = pool.clone();
            async move {
                for _ in 0..times {
                    let mut lease = pool.get().await.map_err(io::Error::other)?;
                    if IS_USED {
                        request(&mut *lease).await?;
                    }
                }
                Ok(())
            }
        };
        at_once::<Tokio, _>(size, caller).await?;
        Ok(watch.stop(size * times))
    })
}

fn connect<R: Runtime>() -> io::Result<R::Tcp> {
    let (near, far) = R::tcp_pair()?;
    drop(R::spawn(echo(far, 64)));
    Ok(near)
}

async fn request(connection: &mut impl Duplex) -> io::Result<()> {
    let mut reply = [0; 64];
    connection.write_all(b"ping").await?;
    let len = connection.read(&mut reply).await?;
    assert_eq!(&reply[..len], b"ping");
    Ok(())
}

struct Connector;

impl managed::Manager for Connector {
    type Type = <Tokio as Runtime>::Tcp;
    type Error = io::Error;

    async fn create(&self) -> io::Result<Self::Type> {
        connect::<Tokio>()
    }

    async fn recycle(&self, idle: &mut Self::Type, _: &Metrics) -> RecycleResult<io::Error> {
        match idle.get_ref().try_read(&mut [0]) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            _ => Err(RecycleError::message("the connection is not quiet")),
        }
    }
}
